"""Concepts given as pairs of examples, without the concept and with it.

Their CAV is the mean difference of the pairs' activations, in which all that a pair shares cancels.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.seeding import generator
from conceptlens.core.text import unique_names
from conceptlens.directions.sets import beside
from conceptlens.directions.tcav.span import Span
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs

Pairs = Mapping[str, tuple[Inputs, Inputs]] | tuple[Inputs, Inputs]

_SIGNS_IN_A_CHUNK = 2**20  # 8 MB of float64.
_FEWEST_PAIRS = 6  # With n pairs the least p-value is 2 / 2ⁿ, which is over 0.05 for fewer.


def paired_sets(inputs: Examples, pairs: Pairs, seed: int) -> dict[str, tuple[Examples, Examples]]:
    """Each concept's examples without it and with it, checked before any of them is run."""
    named = pairs if isinstance(pairs, Mapping) else {"the edit": pairs}
    found = {}
    for name, both in zip(unique_names(named), named.values(), strict=True):
        if not isinstance(both, list | tuple) or len(both) != 2:
            raise ConceptLensError(
                f"The pairs of {name!r} are not two sets of examples. "
                'Give pairs={"watermark": (without, with_it)}, each set in the same order.'
            )
        without, with_it = (
            beside(inputs, source, f"the examples {side} {name!r}", seed, labelled=True)
            for side, source in zip(("without", "with"), both, strict=True)
        )
        if len(without) != len(with_it) or len(without) < _FEWEST_PAIRS:
            raise ConceptLensError(
                f"There are {len(without):,} examples without {name!r} and {len(with_it):,} with "
                f"it. Give equally many, in the same order, and at least {_FEWEST_PAIRS}, since "
                "fewer cannot be significant. About 50 work well."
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


def differences(span: Span) -> Tensor:
    """``(n, r)``, in the span of the examples with the concept followed by those without."""
    with_it, without = span.coordinates.chunk(2)
    return with_it - without


def swapped_means(changes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """``(count,)``: the mean of the pairs' ``changes``, when each is swapped on a coin's toss."""
    random = generator(seed, "swaps")
    step = max(1, _SIGNS_IN_A_CHUNK // len(changes))
    sums = [
        random.choice([-1.0, 1.0], (min(step, count - start), len(changes))) @ changes
        for start in range(0, count, step)
    ]
    return np.concatenate(sums) / len(changes)


def held_out_gaps(steps: Tensor, metric: Tensor | float = 1.0) -> np.ndarray:
    """``(n,)``: each pair's difference along the sum of the others', under a diagonal metric."""
    return (steps * metric * (steps.sum(dim=0) - steps)).sum(dim=1).numpy(force=True)
