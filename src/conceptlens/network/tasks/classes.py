"""From the class that a user names to the index of an output."""

import re
from collections.abc import Sequence
from numbers import Integral, Real

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import decoded

Target = int | str

# What Hugging Face and a bottleneck call classes that nobody has named.
_PLACEHOLDER = re.compile(r"(LABEL_|class )\d+")


def class_index(
    target: Target, count: int, names: Sequence[str] | None, labels: Sequence[object] = ()
) -> int:
    """Resolve an estimator's own label, else a name, else an index.

    A label matches however it is typed, so that ``--target 1`` means what ``target=1`` does.
    """
    if hasattr(target, "item"):
        target = target.item()
    if isinstance(target, str):
        target = decoded(target)
    index = own_label(target, labels)
    if index is not None:
        return index
    fitting = names if names and len(names) == count else ()
    index = find_name(target, fitting) if isinstance(target, str) else None
    if index is not None:
        return index
    if isinstance(target, str) and target.strip().isdecimal():
        target = int(target)
    if isinstance(target, Integral) and 0 <= int(target) < count:
        index = int(target)
        if fitting and fitting[index] != str(index) and all(map(str.isdecimal, fitting)):
            note_assumption(
                f"The target {index} was taken as an index, not as a name, so it means the class "
                f"“{fitting[index]}”."
            )
        return index
    if not fitting or not isinstance(target, str):
        reason = "the model has no class names" if isinstance(target, str) else "no such output"
        if isinstance(target, str) and names:
            reason = f"{len(names)} names were given for {count} outputs"
        raise ConceptLensError(
            f"There is no class {target!r} ({reason}). Give an index from 0 to {count - 1}."
        )
    synonyms = [synonym.strip() for name in fitting for synonym in name.split(",")]
    raise ConceptLensError(f"There is no class {target!r}. {suggest(target, synonyms)}")


def real_names(names: Sequence[str] | None) -> Sequence[str] | None:
    """A model's class names, unless they only number its outputs."""
    return None if names is None or all(map(_PLACEHOLDER.fullmatch, map(str, names))) else names


def own_label(target: object, labels: Sequence[object]) -> int | None:
    """The position of ``target`` among an estimator's own labels, if it is one of them."""
    for own in ([target == label for label in labels], [_spells(target, each) for each in labels]):
        if own.count(True) == 1:
            return own.index(True)
    return None


def _spells(target: object, label: object) -> bool:
    """Whether one is a number, and the other that number as text."""
    try:
        is_number = isinstance(target, Real) or isinstance(label, Real)
        return is_number and float(target) == float(label)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False


def find_name(wanted: str, names: Sequence[str]) -> int | None:
    """The class with this name, in any case, or with it among its synonyms."""

    def plain(name: str) -> str:
        return name.strip().casefold().replace("_", " ")

    for found in (
        [index for index, name in enumerate(names) if name == wanted],
        [index for index, name in enumerate(names) if plain(name) == plain(wanted)],
        [index for index, name in enumerate(names) if plain(wanted) in map(plain, name.split(","))],
    ):
        if len(found) > 1:
            options = " or ".join(f"{index} ({names[index]})" for index in found)
            raise ConceptLensError(f"Several classes are called {wanted!r}. Give {options}.")
        if found:
            return found[0]
    return None
