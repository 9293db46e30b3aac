"""What a command prints."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import conceptlens as cl
from conceptlens.cli.folder import REPORT_FILE
from conceptlens.core.result import LOG_WIDTH, Result, table_lines
from conceptlens.core.text import printable

if TYPE_CHECKING:
    import pandas as pd

_MOST_FITTED_ROWS = 100  # Of a table. Fitting a row's concepts takes up to a second.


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
        content: dict[str, Any] = {
            "concepts": _concepts(result),
            "fidelity": result.fidelity,
            **_values(result),
        }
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
            {"input": name, **_one_of_many(each, len(result))} for name, each in pairs
        ]
        content["importance"] = result._overview.importance.to_dict() if result._is_aligned else {}
        if result._gap:
            content["gap"] = result._gap.frame.to_dict("records")
    if isinstance(result, cl.Check):
        content["passed"] = result.passed
        content["outcome"] = result.outcome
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


def _one_of_many(result: cl.Explanation, count: int) -> dict[str, Any]:
    if result.game is None or count <= _MOST_FITTED_ROWS:
        return as_dictionary(result, with_brief=False)
    ends = {"prediction": result.prediction, "intercept": result.intercept}
    return {"target": result.target, **ends, **_values(result)}


def _values(result: cl.Explanation) -> dict[str, Any]:
    return {"players": result.players, "shapley": result.shapley().tolist()}


def _concepts(result: cl.Explanation) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in asdict(each).items() if value not in (None, ())}
        for each in result.concepts
    ]


def _width() -> int | None:
    return None if sys.stdout.isatty() else LOG_WIDTH


def _as_json(content: dict[str, Any]) -> str:
    # Python writes NaN and Infinity, which JSON lacks. They are read back as null.
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None))
