"""Results as a JSON tree with their arrays set apart.

Null, booleans, finite numbers and strings stand for themselves, and a JSON list for a tuple.
Anything else is an object with one of the keys ``float``, ``array``, ``bytes``, ``dict``, ``kind``,
``assumption``, ``doubt`` and ``same``. That last repeats the object with that number as ``shared``.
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
    return _encoded(value, arrays, {})


def decode(tree: Any, arrays: Arrays) -> Any:
    """The inverse of ``encode``. A field that an older file lacks takes its default.

    Each array is taken out of ``arrays``, so a small file cannot use one over and over.
    """
    return _decoded(tree, arrays, {})


def _encoded(value: Any, arrays: Arrays, shared: dict[int, int]) -> Any:
    if id(value) in shared:
        return {"same": shared[id(value)]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, Note):
        return encode_note(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_encoded(item, arrays, shared) for item in value]
    if isinstance(value, dict):
        return {"dict": [_encoded(pair, arrays, shared) for pair in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": _set_apart(np.frombuffer(value, np.uint8), arrays)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _set_apart(value, arrays)}
    kind = kind_of(type(value))
    if kind is not None:
        names = [f.name for f in dataclasses.fields(value) if f.metadata.get("stored", True)]
        fields = {name: _encoded(getattr(value, name), arrays, shared) for name in names}
        if getattr(value, "is_shared", False):
            return {
                "kind": kind,
                "fields": fields,
                "shared": shared.setdefault(id(value), len(shared)),
            }
        return {"kind": kind, "fields": fields}
    raise ConceptLensError(
        f"A {type(value).__name__} cannot be saved. Give a result that conceptlens returned."
    )


def _decoded(tree: Any, arrays: Arrays, shared: dict[int, Any]) -> Any:
    match tree:
        case list():
            return tuple(_decoded(item, arrays, shared) for item in tree)
        case {"float": text}:
            return float(text)
        case {"dict": pairs}:
            return dict(_decoded(pairs, arrays, shared))
        case {"bytes": key}:
            return arrays.pop(key).tobytes()
        case {"array": key}:
            return arrays.pop(key)
        case {"assumption": str()} | {"doubt": str()}:
            return decode_note(tree)
        case {"same": number}:
            return shared[number]
        case {"kind": kind, "fields": fields}:
            built = _build(
                kind, {name: _decoded(item, arrays, shared) for name, item in fields.items()}
            )
            if "shared" in tree and getattr(built, "is_shared", False):
                shared[tree["shared"]] = built
            return built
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
