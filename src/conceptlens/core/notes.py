"""Notes: what a result says of how it was made, and of how far to trust it.

Call ``note_assumption`` or ``note_doubt`` wherever the matter arises. The nearest call that is
decorated ``with_notes`` puts the note in its result's ``notes``.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any, ClassVar, ParamSpec, TypeVar

from conceptlens.core.text import printable

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Note(str):
    """A sentence or two for the reader of a result. It is a string, with a ``kind``."""

    kind: ClassVar[str]


class Assumption(Note):
    """How the model or the inputs were read, or what was chosen for the user."""

    kind = "assumption"


class Doubt(Note):
    """Something found in this run, because of which the result may mislead or lacks a part."""

    kind = "doubt"


Notes = dict[Note, None]  # A set that keeps its order.

_COLLECTED: ContextVar[Notes | None] = ContextVar("notes", default=None)


def note_assumption(text: str) -> None:
    """Say how something was read or chosen, where nothing suggests that it was wrong."""
    _add(Assumption(text))


def note_doubt(text: str) -> None:
    """Give a reason, found in this run, to trust the result less."""
    _add(Doubt(text))


def pass_on(notes: Iterable[Note], *, prefix: str = "") -> None:
    """Repeat the notes of a part of the work, each with its own kind."""
    for note in notes:
        _add(type(note)(prefix + note))


def _add(note: Note) -> None:
    """Say it once in the result that is being made, or as a warning if there is none."""
    collected = _COLLECTED.get()
    if collected is None:
        warnings.warn(printable(note), stacklevel=4)  # Where the function that noted was called.
    else:
        collected[note] = None


@contextmanager
def collecting(notes: Notes) -> Iterator[None]:
    """Keep what the block notes in ``notes``, to pass on later, in another thread, or never."""
    outer = _COLLECTED.set(notes)
    try:
        yield
    finally:
        _COLLECTED.reset(outer)


def annotated(result: _R, notes: Iterable[Note]) -> _R:
    """A copy of a finished result, with ``notes`` as well. Each stands once, and doubts first."""
    original: Any = result
    distinct = dict.fromkeys([*notes, *original.notes])
    ordered = sorted(distinct, key=lambda note: isinstance(note, Assumption))
    copy: _R = replace(original, notes=tuple(ordered))
    return copy


def with_notes(call: Callable[_P, _R]) -> Callable[_P, _R]:
    """Add what ``call`` notes to its result. If that keeps no notes, they go to the caller."""

    @wraps(call)
    def noting(*arguments: _P.args, **options: _P.kwargs) -> _R:
        notes: Notes = {}
        try:
            with collecting(notes):
                result = call(*arguments, **options)
        except Exception as error:
            for note in notes:  # A wrong assumption may be the cause.
                error.add_note(str(note))
            raise
        if notes and "notes" in getattr(result, "__dataclass_fields__", ()):
            return annotated(result, notes)
        pass_on(notes)
        return result

    return noting


def by_kind(result: object) -> tuple[list[str], list[str]]:
    """A result's doubts and its assumptions. A plain string that a user added is a doubt."""
    notes = getattr(result, "notes", ())
    doubts = [note for note in notes if not isinstance(note, Assumption)]
    assumptions: list[str] = [note for note in notes if isinstance(note, Assumption)]
    return doubts, assumptions
