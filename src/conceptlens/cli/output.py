"""What a command prints and writes."""

from __future__ import annotations

import ctypes
import errno
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import conceptlens as cl
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import staged
from conceptlens.core.result import LOG_WIDTH, Result, table_lines
from conceptlens.core.text import printable

if TYPE_CHECKING:
    import pandas as pd

RESULT_FILE = "result.conceptlens"
REPORT_FILE = "report.html"


@contextmanager
def output_diverted() -> Iterator[None]:
    """Whatever the user's model prints, even from C, goes to standard error and spoils no JSON."""
    sys.stdout.flush()
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        with suppress(OSError, TypeError):  # Windows has no such handle on the C library.
            ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def output_folder(name: str, out: Path | None) -> Iterator[Path]:
    """A folder known to be writable. One made here is removed again if nothing is put in it."""
    existed = out is not None and out.exists()
    try:
        folder = _new_folder(name) if out is None else out
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if any((folder / file).is_dir() for file in (RESULT_FILE, REPORT_FILE)):
            raise IsADirectoryError(errno.EISDIR, "a folder there has the name of an output")
    except OSError as error:
        raise ConceptLensError(
            f"Cannot write in {out or 'conceptlens-out'}: {error.strerror}. "
            "Give --out a writable folder."
        ) from error
    try:
        yield folder
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()
                if out is None:
                    folder.parent.rmdir()


def result_file(path: Path, remedy: str = "Give the folder that a command wrote.") -> Path:
    """The result in a command's output folder, or else the path itself."""
    if not path.is_dir():
        return path
    if (path / RESULT_FILE).is_file():
        return path / RESULT_FILE
    if names := sorted(file.name for file in path.glob("*.conceptlens")):
        remedy = f"Give one of its files: {', '.join(names)}."
    raise ConceptLensError(f"The folder {path} has no {RESULT_FILE}. {remedy}")


def keep(
    results: Mapping[str, Result], folder: Path, exports: Callable[[Path], None] | None = None
) -> None:
    """Write results by their files' names, what ``exports`` adds, and their report."""
    # An earlier run's files are replaced only once all the new ones are whole. With none to
    # spare, the results are in place before their report, which can be made again from them.
    replaces = any((folder / name).exists() for name in (*results, REPORT_FILE))
    with staged(folder) if replaces else nullcontext(folder) as place:
        for name, result in results.items():
            cl.save(result, place / name)
        if exports is not None:
            exports(place)
        cl.report(*results.values()).save(place / REPORT_FILE)


def show(result: Result, folder: Path, *, as_json: bool) -> None:
    """Print the finding and a short table, or else one JSON object."""
    from conceptlens.reporting.sections import showing

    if as_json:
        with showing(result):
            text = _as_json({**as_dictionary(result), "report": str(folder / REPORT_FILE)})
        print(text)
        return
    for line in result._lines(width=_width()):
        print_line(line)
    print_line(f"Report: {folder / REPORT_FILE}")


def print_line(text: str) -> None:
    """Print users' text as text, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def print_table(frame: pd.DataFrame) -> None:
    """Print a whole frame."""
    for line in table_lines(frame, width=_width()):
        print_line(line)


def print_json(content: dict[str, Any]) -> None:
    """Print strict JSON, in which a missing number is null."""
    print(_as_json(content))


def as_dictionary(result: Result, *, with_brief: bool = True) -> dict[str, Any]:
    """An explanation's fields, or any other result's rows."""
    if isinstance(result, cl.Explanation):
        content: dict[str, Any] = {"concepts": _concepts(result), "players": result.players}
        if with_brief:
            brief = result.brief()
            content["brief"] = {"concepts": _concepts(brief), "fidelity": brief.fidelity}
        if result.closer_look is not None:
            content["closer_look"] = as_dictionary(result.closer_look)
        if result.sampling is not None:
            content["local_fidelity"] = result.sampling.local_fidelity
            content["local_error"] = result.sampling.local_error
    else:
        content = {"rows": result.to_frame().to_dict("records")}
    if isinstance(result, cl.Explanations):
        pairs = zip(result.names, result, strict=True)
        content["explanations"] = [
            {"input": name, **as_dictionary(each, with_brief=False)} for name, each in pairs
        ]
        content["importance"] = result._overview.importance.to_dict() if result._is_aligned else {}
        if result._gap:
            content["gap"] = result._gap.frame.to_dict("records")
    if isinstance(result, cl.Check):
        content["passed"] = result.passed
    if isinstance(result, cl.Repair):
        content["problems"] = result.problems
    if isinstance(result, cl.BaselineComparison):
        content["fidelities"] = dict(zip(result.baselines, result.fidelities.tolist(), strict=True))
        content["explanation"] = as_dictionary(result.explanation)
    settings = {
        name: value
        for name, value in vars(result).items()
        if isinstance(value, str | int | float) or name in ("target", "notes", "versions")
    }
    return {**settings, **content, "summary": result.summary()}


def _concepts(result: cl.Explanation) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in asdict(each).items() if value not in (None, ())}
        for each in result.concepts
    ]


def _new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    Path("conceptlens-out").mkdir(exist_ok=True)
    for repeat in itertools.count(1):
        folder = Path("conceptlens-out", stem if repeat == 1 else f"{stem}-{repeat}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _width() -> int | None:
    return None if sys.stdout.isatty() else LOG_WIDTH


def _as_json(content: dict[str, Any]) -> str:
    # Python writes NaN and Infinity, which JSON lacks. They are read back as null.
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None))
