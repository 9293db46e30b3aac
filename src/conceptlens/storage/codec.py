"""Results as a JSON tree with their arrays set apart.

Null, booleans, finite numbers and strings stand for themselves, and a JSON list for a tuple.
Anything else is an object with one of the keys ``float``, ``array``, ``bytes``, ``dict``, ``kind``,
``assumption`` and ``doubt``.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Note
from conceptlens.core.stored_notes import decode_note, encode_note
from conceptlens.storage.kinds import class_of, kind_of
from conceptlens.storage.migrations import migrated

Arrays = dict[str, np.ndarray]


class UnknownContent(Exception):
    """The tree holds a kind or a field that this version does not know."""


def encode(value: Any, arrays: Arrays) -> Any:
    """The JSON tree of ``value``. Its arrays are added to ``arrays``."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, Note):
        return encode_note(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"dict": [encode(pair, arrays) for pair in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": _set_apart(np.frombuffer(value, np.uint8), arrays)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _set_apart(value, arrays)}
    kind = kind_of(type(value))
    if kind is not None:
        names = [f.name for f in dataclasses.fields(value) if f.metadata.get("stored", True)]
        fields = {name: encode(getattr(value, name), arrays) for name in names}
        return {"kind": kind, "fields": fields}
    raise ConceptLensError(
        f"A {type(value).__name__} cannot be saved. Give a result that conceptlens returned."
    )


def decode(tree: Any, arrays: Arrays) -> Any:
    """The inverse of ``encode``. A field that an older file lacks takes its default.

    Each array is taken out of ``arrays``, so a small file cannot use one over and over.
    """
    match tree:
        case list():
            return tuple(decode(item, arrays) for item in tree)
        case {"float": text}:
            return float(text)
        case {"dict": pairs}:
            return dict(decode(pairs, arrays))
        case {"bytes": key}:
            return arrays.pop(key).tobytes()
        case {"array": key}:
            return arrays.pop(key)
        case {"assumption": str()} | {"doubt": str()}:
            return decode_note(tree)
        case {"kind": kind, "fields": fields}:
            return _build(kind, {name: decode(item, arrays) for name, item in fields.items()})
        case dict():
            raise UnknownContent(", ".join(tree))
    return tree


def _set_apart(array: np.ndarray, arrays: Arrays) -> str:
    key = str(len(arrays))
    arrays[key] = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
    return key


def _build(kind: str, fields: dict[str, Any]) -> Any:
    found = class_of(kind)
    if found is None:
        raise UnknownContent(kind)
    fields = migrated(kind, fields)
    unknown = fields.keys() - {field.name for field in dataclasses.fields(found)}
    if unknown:
        raise UnknownContent(f"{kind}.{min(unknown)}")
    return found(**fields)
