"""The one policy that chooses terms: for exact and sampled games, long lists and brief ones.

Least squares alone would save a place by writing a + b as "a OR b", and would explain noise by
interactions. So the best terms are vetted. Where single players need more places than there are,
each is fitted all the same, and the weakest are summed as the others.
"""

from typing import Literal

from conceptlens.games.choice.evidence import Evidence
from conceptlens.games.choice.selection import Selection, free_fit
from conceptlens.games.choice.singles_first import singles_first
from conceptlens.games.choice.vetting import TOLERATED_LOSS, vetted, without_fillers

Others = Literal["never", "if needed", "if better"]

# The others hide effects from the reader, so they are needed only if they halve the error.
_GAIN_OF_OTHERS = 0.5
# Single players that crowd a list also keep out the interactions that would help, so the gain
# that they show by themselves understates the whole.
_GAIN_OF_OTHERS_IF_CROWDED = 0.2
# A full list is crowded if more than this share of it is single players.
_CROWDED_SHARE = 0.8
# A short list is often all single players, since they are the strongest terms of most models.
_LONGEST_UNCROWDED = 8
# "The others" alone says nothing, so a list of one names a term that leaves less than this share.
_ERROR_OF_A_DOMINANT_TERM = 0.1


def choose(evidence: Evidence, limit: int, *, others: Others = "if needed") -> Selection:
    """The terms to show. They exceed ``limit`` only by single players, to be summed as the others.

    1. A nearly additive model gets all its single players first.
    2. Any other gets the best terms that say nothing false.
    3. If those leave out too many single players, or cannot be vetted, it is treated as in 1.
    """
    if others != "never" and limit > 1 and evidence.is_nearly_additive:
        additive = singles_first(evidence, limit)
        if additive is not None:
            return additive

    best = evidence.search(limit)
    named = vetted(best, evidence, limit)
    if others == "never":
        return named or _singles_only(best, evidence, limit)
    if named and others == "if needed" and not _needs_others(named, evidence, limit):
        return without_fillers(named, evidence)

    # Terms that fit clearly better than all the single players do more than stand in for some.
    rival = named or best
    most_error = named.error if named else best.error + TOLERATED_LOSS * evidence.variance
    additive = singles_first(evidence, limit)
    return additive if additive and additive.error <= most_error else rival


def _singles_only(selection: Selection, evidence: Evidence, limit: int) -> Selection:
    interactions = [each for each in selection.pool.terms if not each.is_single]
    singles = Selection(selection.pool.without(interactions))
    singles.improve(limit=limit, penalty=evidence.price(selection.error))
    return singles


def _needs_others(named: Selection, evidence: Evidence, limit: int) -> bool:
    """Whether much of the error is that of single players who were left out."""
    if named.error <= evidence.floor:
        return False
    if limit == 1 and named.error < _ERROR_OF_A_DOMINANT_TERM * evidence.variance:
        return False
    singles = sum(each.is_single for each in named.terms)
    is_full = len(named.terms) == limit
    is_crowded = is_full and singles > max(_CROWDED_SHARE * limit, _LONGEST_UNCROWDED)
    gain = _GAIN_OF_OTHERS_IF_CROWDED if is_crowded else _GAIN_OF_OTHERS

    # Each error counts for each degree of freedom, since more terms always fit better.
    wider = free_fit(named.pool, [*named.terms, *evidence.singles])
    free_in_named = len(evidence.target) - len(named.terms)
    free_in_wider = len(evidence.target) - len(wider.terms)
    return wider.error * free_in_named < (1 - gain) * named.error * free_in_wider
