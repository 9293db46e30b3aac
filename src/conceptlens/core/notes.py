"""Assumptions made on the way to a result, which reach its ``notes`` from wherever they arise."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from conceptlens.core.text import printable

_P = ParamSpec("_P")
_R = TypeVar("_R")

_NOTES: ContextVar[dict[str, None] | None] = ContextVar("notes", default=None)


def note(text: str) -> None:
    """Say ``text`` once in the result that is being made, or as a warning if there is none."""
    if (notes := _NOTES.get()) is None:
        warnings.warn(printable(text), stacklevel=3)
    else:
        notes[text] = None


@contextmanager
def collecting(notes: dict[str, None]) -> Iterator[None]:
    """Keep what the block notes as the keys of ``notes``."""
    outer = _NOTES.set(notes)
    try:
        yield
    finally:
        _NOTES.reset(outer)


def with_notes(call: Callable[_P, _R]) -> Callable[_P, _R]:
    """Add what ``call`` notes to its result. If that keeps no notes, they go to the caller."""

    @wraps(call)
    def noting(*arguments: _P.args, **options: _P.kwargs) -> _R:
        notes: dict[str, None] = {}
        try:
            with collecting(notes):
                result: Any = call(*arguments, **options)
        except Exception as error:
            for text in notes:  # A wrong assumption may be the cause.
                error.add_note(text)
            raise
        if notes and is_dataclass(result) and "notes" in vars(result):
            result = replace(result, notes=tuple(dict.fromkeys([*vars(result)["notes"], *notes])))  # type: ignore[type-var]
        else:
            for text in notes:
                note(text)
        return result

    return noting
