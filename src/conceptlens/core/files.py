"""Writes that either finish or leave the earlier file whole."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conceptlens.core.errors import ConceptLensError

PathLike = str | os.PathLike[str]
_SCHEMES = re.compile(r"^(?:[\w-]{2,}:)+")  # As in hf:/models/bert. One letter is a drive.


def shareable(path: PathLike) -> str:
    """How a result names a file. An absolute path would tell its readers of the user's machine."""
    given = Path(_SCHEMES.sub("", os.fspath(path)))
    return given.name if given.is_absolute() else os.fspath(path)


def write_atomically(path: PathLike, content: bytes) -> Path:
    """Write ``content`` beside ``path``, flush it to disk, then rename it into place."""
    destination = Path(path)
    partial = destination.parent / f".{uuid.uuid4().hex}.partial"
    with _writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
    return destination


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place for several files, which move into ``folder`` only if the block finishes."""
    with _writing(folder), tempfile.TemporaryDirectory(".partial", ".", folder.absolute()) as place:
        try:
            yield Path(place)
        except ConceptLensError as error:
            raise ConceptLensError(str(error).replace(place, str(folder))) from error
        for file in sorted(Path(place).iterdir()):
            file.replace(folder / file.name)


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConceptLensError(
            f"Cannot write {destination}: {error.strerror or error}. "
            "Choose a writable file on a disk with free space."
        ) from error
