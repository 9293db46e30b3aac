"""From chosen terms to the list of concepts that a reader sees."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conceptlens.games.choice.selection import Selection, Term, term_of
from conceptlens.games.terms import InteractiveConcept, expanded, the_others


def concepts_of(
    selection: Selection, names: Sequence[str], limit: int, *, noise: float | None = None
) -> tuple[InteractiveConcept, ...]:
    """Strongest first, with the single players that find no place summed as the others.

    ``noise`` is the variance of one sampled score over the number of masks. It gives each concept
    a standard error.
    """
    weights = dict(zip(selection.terms, selection.weights, strict=True))
    concepts = [each.concept(weight, names) for each, weight in weights.items() if weight != 0]
    concepts.sort(key=lambda each: (-abs(each.effect), each.indices))
    if len(concepts) > limit:
        excess = len(concepts) - (limit - 1)
        summed = [each for each in concepts if len(each.indices) == 1][-excess:]
        left_out = {each.indices for each in summed}
        concepts = [each for each in concepts if each.indices not in left_out]
        concepts.append(the_others(summed))
    if noise is None:
        return tuple(concepts)

    def with_error(concept: InteractiveConcept) -> InteractiveConcept:
        own = terms_of([concept])
        variance = selection.variance_of_sum(np.array([each in own for each in weights]))
        return replace(concept, standard_error=float(np.sqrt(noise * variance)))

    return tuple(map(with_error, concepts))


def with_stabilities(
    concepts: Sequence[InteractiveConcept], stabilities: Mapping[Term, float]
) -> tuple[InteractiveConcept, ...]:
    """Each concept with the stability of its term; the others with the mean of theirs."""
    found = []
    for concept in concepts:
        shares = [stabilities.get(each, 0.0) for each in terms_of([concept])]
        found.append(replace(concept, stability=float(np.mean(shares))))
    return tuple(found)


def terms_of(concepts: Sequence[InteractiveConcept]) -> set[Term]:
    """The terms of some concepts, with those that the others sum."""
    return {term_of(each) for each in expanded(concepts)}
