"""Effects that need no edit of ours: within given pairs, or from labels of several concepts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import unique_names
from conceptlens.directions.causal.adjusted import design_of
from conceptlens.directions.causal.estimates import (
    Estimate,
    paired,
    result_of,
)
from conceptlens.directions.causal.result import CausalEffect
from conceptlens.directions.paired_sets import Pairs, paired_sets
from conceptlens.inputs.runner import Runner

_SEVERAL = "each concept"


def first_side(pairs: Any) -> Any:
    """The first concept's examples without it, which show what the model's outputs mean."""
    both = next(iter(pairs.values()), None) if isinstance(pairs, Mapping) else pairs
    if not isinstance(both, list | tuple) or len(both) != 2:
        raise ConceptLensError(
            "The pairs are not two sets of examples. Give (without, with_it), each set in the same "
            "order."
        )
    return both[0]


def of_pairs(runner: Runner, pairs: Pairs, name: str, values: Sequence[Any] | None) -> CausalEffect:
    sides = unique_names(("absent", "present") if values is None else values)
    if len(sides) != 2:
        raise ConceptLensError("Pairs have two sides. Give two values= to name them, or none.")
    sets = paired_sets(runner.examples, pairs, runner.examples.seed, unnamed=str(name), fewest=2)
    found = []
    for concept, (without, with_it) in sets.items():
        titles = [f"{concept}: {side}" for side in sides] if len(sets) > 1 else sides
        own = Runner(without, runner.scorer, progress=runner.progress)
        found.append(paired(own, with_it, titles))
    estimate = Estimate(
        np.vstack([each.effects for each in found]),
        np.vstack([each.standard_errors for each in found]),
        previews={title: shown for each in found for title, shown in each.previews.items()},
    )
    result = result_of(runner, {"intervention": estimate}, concept=next(iter(sets)), values=sides)
    if len(sets) == 1:
        return result
    return replace(
        result,
        concept=_SEVERAL,
        values=(),
        several=tuple((concept, sides[1], sides[0]) for concept in sets),
        inputs=min(len(without) for without, _ in sets.values()),
    )


def of_several(runner: Runner, concept_labels: Any, values: Sequence[Any] | None) -> CausalEffect:
    design = design_of(concept_labels, values, len(runner.examples))
    scores = runner(runner.examples).scores
    return result_of(
        runner,
        {"adjusted": design.adjusted(scores), "observed": design.observed(scores)},
        concept=_SEVERAL,
        values=(),
        several=design.comparisons,
    )
