"""A command's output folder, in which a run replaces only the files of an earlier run like it."""

import errno
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path

import conceptlens as cl
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import staged, write_atomically
from conceptlens.core.result import Result

RESULT_FILE = "result.conceptlens"
REPORT_FILE = "report.html"
RECORD_FILE = ".conceptlens-run.json"
_DEFAULT_PARENT = Path("conceptlens-out")


@dataclass(frozen=True)
class Record:
    """What wrote a folder's files. It holds no path and none of the user's data.

    Attributes:
        subject: a digest of what the run worked on, or "" if any run of the command may replace it.
        files: the SHA-256 of each file, by its name.
    """

    command: str
    subject: str = ""
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputFolder:
    """Where one run writes.

    Attributes:
        names: the files that the run may write.
        inputs: the files that it was given.
    """

    path: Path
    record: Record
    names: Sequence[str]
    inputs: Sequence[Path]

    def keep(
        self, results: Mapping[str, Result], exports: Callable[[Path], None] | None = None
    ) -> None:
        """Write results by their files' names, what ``exports`` adds, and their report.

        If one cannot be written, none is, and an earlier run's files stay as they were.
        """
        undrawn = None
        with staged(self.path) as place:
            for name, result in results.items():
                cl.save(result, place / name)
            if exports is not None:
                exports(place)
            try:
                report = cl.report(*results.values())
            except (Exception, KeyboardInterrupt) as error:
                undrawn = error  # The work is still kept, since `report` can draw it later.
            else:
                report.save(place / REPORT_FILE)
            files = {file.name: _digest(file) for file in place.iterdir()}
            _write_record(place, replace(self.record, files=files))
            try:
                earlier = self.replaceable(files)
            except ConceptLensError as error:
                aside = _new_folder(self.path, self.record.command)
                for file in [*place.iterdir()]:
                    file.replace(aside / file.name)
                raise ConceptLensError(
                    f"{self.path} changed during the run, so this run's files are in {aside}."
                ) from error
        for name in earlier - files.keys():
            (self.path / name).unlink(missing_ok=True)
        if undrawn is not None:
            raise undrawn

    def keep_report(self, result: Result) -> None:
        """Write only the report, of the result that is in this folder."""
        with staged(self.path) as place:
            file = cl.report(result).save(place / REPORT_FILE)
            earlier = _read_record(self.path) or self.record
            files = earlier.files | {REPORT_FILE: _digest(file)}
            _write_record(place, replace(earlier, files=files))

    def replaceable(self, names: Iterable[str]) -> set[str]:
        """The files that give way to a run that writes ``names``. Refuses if any may not."""
        command = self.record.command
        earlier = _read_record(self.path) or self.record
        # A report on its own is made from the result beside it, whichever command wrote that.
        is_redrawn = [*self.names] == [REPORT_FILE]
        is_rerun = earlier.command == command and not is_redrawn
        wanted = dict.fromkeys([*self.names, *names, *(earlier.files if is_rerun else ())])
        present = [name for name in wanted if os.path.lexists(self.path / name)]

        def refusal(lost: str, remedy: str = ", or move that away first") -> ConceptLensError:
            return ConceptLensError(f"{command} would replace {lost}. Give another --out{remedy}.")

        if earlier.files.keys() & present and not (is_rerun or is_redrawn):
            raise refusal(f"the {earlier.command} result in {self.path}")
        for file in (self.path / name for name in present):
            if any(_is_read_from(file, given) for given in self.inputs):
                raise refusal(f"{file}, which is one of its inputs", remedy="")
            if file.name not in earlier.files:
                raise refusal(f"{file}, which it has no record of writing")
            if not file.is_file() or _digest(file) != earlier.files[file.name]:
                raise refusal(f"{file}, which has been changed since it was written")
        if present and is_rerun and earlier.subject != self.record.subject:
            raise refusal(f"the {command} result in {self.path}, which was made from other inputs")
        return set(present)


@contextmanager
def output_folder(
    command: str,
    out: Path | None,
    names: Sequence[str],
    *,
    inputs: Sequence[Path] = (),
    subject: Mapping[str, object] | None = None,
) -> Iterator[OutputFolder]:
    """A folder where ``names`` may be written. One made here is removed again if it stays empty.

    With a ``subject``, which is some of the command's arguments, the run replaces only a run that
    had the same ones.
    """
    existed = out is not None and out.exists()
    try:
        path = _new_folder(_DEFAULT_PARENT, command) if out is None else out
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        if any((path / name).is_dir() for name in names):
            raise IsADirectoryError(errno.EISDIR, "a folder there has the name of an output")
    except OSError as error:
        raise ConceptLensError(
            f"Cannot write in {out or _DEFAULT_PARENT}: {error.strerror}. "
            "Give --out a writable folder."
        ) from error
    try:
        record = Record(command, "" if subject is None else _subject_digest(subject, path))
        folder = OutputFolder(path, record, names, inputs)
        folder.replaceable(names)
        yield folder
    finally:
        if not existed:
            with suppress(OSError):
                path.rmdir()
                if out is None:
                    path.parent.rmdir()


def result_file(path: Path, remedy: str = "Give the folder that a command wrote.") -> Path:
    """The result in a command's output folder, or else the path itself."""
    if not path.is_dir():
        return path
    if (path / RESULT_FILE).is_file():
        return path / RESULT_FILE
    names = sorted(file.name for file in path.glob("*.conceptlens"))
    if names:
        remedy = f"Give one of its files: {', '.join(names)}."
    raise ConceptLensError(f"The folder {path} has no {RESULT_FILE}. {remedy}")


def is_same_file(first: Path, second: Path) -> bool:
    """Through any links. False if either does not exist."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def _is_read_from(file: Path, given: Path) -> bool:
    """An argument may name a file, or weights as ``FILE:KEY``."""
    given = given.expanduser()
    meanings = given, Path(str(given).rpartition(":")[0])
    return any(is_same_file(file, each) for each in meanings)


def _read_record(folder: Path) -> Record | None:
    file = folder / RECORD_FILE
    if not os.path.lexists(file):
        return None
    try:
        record = Record(**json.loads(file.read_bytes()))
        # Its names get deleted, so none may lead out of the folder.
        files = {name: record.files[name] for name in record.files if Path(name).name == name}
    except (OSError, ValueError, TypeError) as error:
        raise ConceptLensError(
            f"{file} is not the record of a run. Give another --out, or move that away first."
        ) from error
    return replace(record, files=files)


def _write_record(folder: Path, record: Record) -> None:
    text = json.dumps(asdict(record), indent=2, sort_keys=True)
    write_atomically(folder / RECORD_FILE, text.encode())


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _subject_digest(subject: Mapping[str, object], folder: Path) -> str:
    def spelt(path: Path) -> str:
        """As seen from the folder, so that the whole project can be moved."""
        try:
            return os.path.relpath(path.expanduser(), folder)
        except ValueError:  # It is on another of Windows' drives.
            return str(path)

    return hashlib.sha256(json.dumps(subject, sort_keys=True, default=spelt).encode()).hexdigest()


def _new_folder(parent: Path, command: str) -> Path:
    stem = f"{command}-{datetime.now():%Y%m%d-%H%M%S}"
    parent.mkdir(exist_ok=True)
    for repeat in itertools.count(1):
        folder = parent / (stem if repeat == 1 else f"{stem}-{repeat}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
