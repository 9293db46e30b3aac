"""Result files: safetensors, with a checksum in the header, and the JSON tree too if it fits."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike, write_atomically
from conceptlens.core.result import Result
from conceptlens.core.text import printable
from conceptlens.storage.codec import Arrays, UnknownContent, decode, encode
from conceptlens.storage.packing import packed, unpacked

FORMAT_VERSION = 2
_LARGEST_HEADER = 90_000_000  # safetensors refuses one of over 100 MB.
_HEADER_PER_ARRAY = 150  # More bytes than an array's key, type, shape and offsets take there.
_LONGEST_QUOTE = 200  # Of a file's own text in an error, which it could otherwise flood.
_OTHER_WRITERS = {
    ".csv": "result.to_frame().to_csv(path)",
    ".json": "result.to_frame().to_json(path)",
    ".html": "report(result).save(path)",
    ".png": "plot(result).savefig(path)",
}
_UPGRADE = "Upgrade conceptlens to open it."
_GIVE_A_RESULT = "Give a file that save or a conceptlens command wrote."


def save(result: Result, path: PathLike) -> Path:
    """Write a result to one file, atomically and without pickle, and return its path.

    Examples:
        >>> result = cl.harsanyi([0, 0, 0, 3], players=["a", "b"])
        >>> cl.save(result, "dividends.conceptlens").name
        'dividends.conceptlens'
    """
    if not isinstance(result, Result):
        raise ConceptLensError(
            f"A {type(result).__name__} cannot be saved. Call save(result, path) with a result "
            "that conceptlens returned."
        )
    writer = _OTHER_WRITERS.get(Path(path).suffix.lower())
    if writer:
        raise ConceptLensError(
            f"save writes its own binary format, so the name {Path(path).name} would mislead. "
            f"End the name in .conceptlens, or call {writer}."
        )
    arrays: Arrays = {}
    tree = json.dumps(encode(result, arrays), allow_nan=False, separators=(",", ":"))
    header = {"sha256": _checksum(tree, arrays)}
    if len(json.dumps(tree)) + _HEADER_PER_ARRAY * len(arrays) <= _LARGEST_HEADER:
        header |= {"conceptlens": "1", "tree": tree}
    else:
        header |= {"conceptlens": "2"}
        arrays = packed(tree, arrays)
    return write_atomically(path, safetensors.numpy.save(arrays, metadata=header))


def load(path: PathLike) -> Any:
    """Read a result that ``save`` or a command wrote. No code in the file is ever run.

    Examples:
        >>> path = cl.save(cl.harsanyi([0, 0, 0, 3], players=["a", "b"]), "dividends.conceptlens")
        >>> cl.load(path)["a", "b"]
        3.0
    """
    file = Path(path)
    tree, arrays = _read(file)
    try:
        result = decode(json.loads(tree), arrays)
        if not isinstance(result, Result):
            raise TypeError(f"it contains a value of type {type(result).__name__}")
        repr(result)  # A checksum cannot tell whether the fields fit together.
    except UnknownContent as error:
        raise ConceptLensError(
            f"{file} contains “{_quoted(error)}”, from a newer conceptlens. {_UPGRADE}"
        ) from error
    except Exception as error:  # Anyone can write a checksum, and nonsense can fail in any way.
        raise ConceptLensError(
            f"{file} is undamaged, but its content is not a valid result ({_quoted(error)}). "
            f"{_GIVE_A_RESULT}"
        ) from error
    return result


def _read(file: Path) -> tuple[str, Arrays]:
    """The tree and the arrays, once their version and checksum are known to be right."""
    try:
        if not file.is_file():
            cause = f"{file} is a folder" if file.is_dir() else f"There is no file {file}"
            raise ConceptLensError(f"{cause}. Give a saved result, such as result.conceptlens.")
        _check_start(file)
        with safetensors.safe_open(file, framework="numpy") as opened:
            header = opened.metadata() or {}
            _check_version(file, header.get("conceptlens"))
            keys = opened.keys()
            arrays = {key: opened.get_tensor(key) for key in keys}
        if header["conceptlens"] == "1":
            tree = header["tree"]
        else:
            tree, arrays = unpacked(arrays)
        if header["sha256"] != _checksum(tree, arrays):
            raise ValueError("its checksum does not match")
    except (ConceptLensError, MemoryError):
        raise
    except OSError as error:
        raise ConceptLensError(f"Cannot read {file}: {error}. Check its permissions.") from error
    except Exception as error:  # Damage can make any step fail, in any way.
        raise ConceptLensError(
            f"{file} is truncated or damaged ({_quoted(error)}). "
            "Copy it again, or repeat the run that made it."
        ) from error
    return tree, arrays


def _check_start(file: Path) -> None:
    """A safetensors file opens with the 8 bytes of its header's length, and then that JSON."""
    with file.open("rb") as opened:
        start = opened.read(9)
    if start[4:] != b"\0\0\0\0{":
        cause = "is not a conceptlens result" if start else "is empty"
        raise ConceptLensError(f"{file} {cause}. {_GIVE_A_RESULT}")


def _check_version(file: Path, version: str | None) -> None:
    if version is None:
        raise ConceptLensError(
            f"{file} is a safetensors file, but not a conceptlens result. {_GIVE_A_RESULT}"
        )
    if int(version) > FORMAT_VERSION:
        raise ConceptLensError(
            f"{file} has format version {int(version)}, newer than version {FORMAT_VERSION}, "
            f"which this conceptlens reads. {_UPGRADE}"
        )
    if int(version) < 1:
        raise ValueError("no format has its version")


def _checksum(tree: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(tree.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key}:{array.dtype.name}:{array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def _quoted(error: Exception) -> str:
    """An error's text, which may repeat anything that the file holds."""
    return printable(str(error)[:_LONGEST_QUOTE])
