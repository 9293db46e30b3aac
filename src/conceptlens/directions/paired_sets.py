"""The one reader of ``pairs=``: the same examples without a concept and with it."""

import os
from collections.abc import Mapping
from pathlib import Path

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import unique_names
from conceptlens.directions.sets import beside
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs

Pairs = tuple[Inputs, Inputs] | Mapping[str, tuple[Inputs, Inputs]]


def paired_sets(
    inputs: Examples, pairs: Pairs, seed: int, *, unnamed: str, fewest: int
) -> dict[str, tuple[Examples, Examples]]:
    """Each concept's examples without it and with it, checked before any of them is run.

    Args:
        unnamed: what to call a concept that is given with no name.
    """
    named = pairs if isinstance(pairs, Mapping) else {unnamed: pairs}
    found = {}
    for name, both in zip(unique_names(named), named.values(), strict=True):
        if not isinstance(both, list | tuple) or len(both) != 2:
            raise ConceptLensError(
                f"The pairs of {name!r} are not two sets of examples. "
                "Give (without, with_it), each set in the same order."
            )
        without, with_it = (
            beside(inputs, source, f"the examples {side} {name!r}", seed, labelled=True)
            for side, source in zip(("without", "with"), both, strict=True)
        )
        if len(without) != len(with_it) or len(without) < fewest:
            raise ConceptLensError(
                f"There are {len(without):,} examples without {name!r} and {len(with_it):,} with "
                f"it. Give equally many, in the same order, and at least {fewest}. "
                "About 100 work well."
            )
        if all(isinstance(each, str | os.PathLike) and Path(each).is_dir() for each in both):
            with_it = _matched_files(name, without, with_it)
        found[name] = without, with_it
    return found


def _matched_files(name: str, without: Examples, with_it: Examples) -> Examples:
    """The second folder's files, each in the place of its partner in the first.

    Sorted names need not line up: 1 sorts before 10, but 1_marked after 10_marked.
    """
    if not without.holds_pictures:
        return with_it
    first = _file_names(without)
    second = _file_names(with_it)
    own = _distinct_parts(first)
    others = _distinct_parts(second)
    if own == others:
        return with_it
    places = {part: k for k, part in enumerate(others)}
    if len(places) == len(others) and set(own) == set(others):
        reordered = [with_it[places[part]] for part in own]
        return Examples(with_it.network, reordered, name=with_it.name)
    a, b = next((a, b) for a, b in zip(first, second, strict=True) if a != b)
    if not (set(first).isdisjoint(second) and set(own).isdisjoint(others)):
        raise ConceptLensError(
            f"The folders of {name!r} share some of their files' names, but {a!r} would be paired "
            f"with {b!r}. Give the two files of each pair the same name."
        )
    note_assumption(
        f"The files of “{name}” were paired in the order of their names, as in {a} with {b}."
    )
    return with_it


def _file_names(examples: Examples) -> list[str]:
    return [Path(examples.label(k) or "").stem for k in range(len(examples))]


def _distinct_parts(names: list[str]) -> list[str]:
    """The names, without the start and the end that they all share."""
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    rests = [name[start:] for name in names]
    end = os.path.commonprefix([rest[::-1] for rest in rests])[::-1]  # noqa: RUF071
    return [rest.removesuffix(end) for rest in rests]
