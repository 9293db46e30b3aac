"""The error for bad input, and the checks that many functions share."""

import difflib
import importlib.metadata
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral
from types import ModuleType

from conceptlens.core.text import listed

# Stricter than difflib's 0.6, by judgement, since a far-fetched suggestion hides the list of names.
_LEAST_SIMILARITY = 0.7
# These keep a message to a line or two.
_MOST_SUGGESTED = 3
_MOST_LISTED = 8


class ConceptLensError(Exception):
    """Base of every error caused by the user's input. The message gives cause and remedy."""


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence with the known names nearest to ``name``, or else with the first few."""
    names = [str(candidate) for candidate in known]
    wanted = str(name).casefold()
    by_folded = {candidate.casefold(): candidate for candidate in names}
    matches = difflib.get_close_matches(wanted, by_folded, cutoff=_LEAST_SIMILARITY)
    near = [by_folded[match] for match in matches]
    near = near or [candidate for candidate in names if wanted in candidate.casefold()]
    if near:
        return f"Did you mean {' or '.join(map(repr, near[:_MOST_SUGGESTED]))}?"
    return f"Choose from {listed([*map(repr, names)], limit=_MOST_LISTED)}."


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Refuse a ``value`` that is not one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ConceptLensError(f"Unknown {option} {value!r}. {suggest(value, choices)}")


def position(kind: str, name: object, names: Sequence[str]) -> int:
    """Where ``name`` stands among ``names``."""
    if not isinstance(name, str) or name not in names:
        raise ConceptLensError(f"There is no {kind} {name!r}. {suggest(name, names)}")
    return names.index(name)


def check_count(option: str, value: object, *, least: int = 1) -> int:
    """Return ``value`` as an int, refusing anything but a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConceptLensError(f"{option} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def check_names(option: str, names: object) -> None:
    """Refuse one string where several are meant, since each letter would pass for a name."""
    if isinstance(names, str | bytes):
        raise ConceptLensError(
            f'{option} is the single string {names!r}. Give a list of names, as in ["a", "b"].'
        )


def import_extra(module: str, *, extra: str | None = None, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it: by its ``extra``, if it has one."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # By name only once it is installed, or pip would look for it in a public index.
        is_installed = any(importlib.metadata.distributions(name="conceptlens"))
        if not extra:
            remedy = f"Run: pip install {module}"
        elif is_installed:
            remedy = f'Run: pip install "conceptlens[{extra}]"'
        else:
            remedy = f'In its clone: pip install ".[{extra}]"'
        raise ConceptLensError(
            f"{purpose} needs {error.name or module}, which is not installed. {remedy}"
        ) from error
