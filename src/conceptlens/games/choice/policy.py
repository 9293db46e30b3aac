"""Which terms to show: those that fit best, provided that they say nothing false.

Least squares alone would save a place by writing a + b as "a OR b", and would explain noise by
interactions. So an interaction must hold up beside its own players. Where the places do not
suffice for that, every single player is fitted, and the weakest are summed as the others.
"""

from collections.abc import Iterable
from itertools import combinations, compress

import numpy as np

from conceptlens.games.choice.additive import is_plain, singles_first, that_matter
from conceptlens.games.choice.evidence import SLIGHT, Evidence
from conceptlens.games.choice.selection import (
    Selection,
    Term,
    free_fit,
    players_in,
    singles_of,
    strongest_first,
)
from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept, the_others

_ROUNDS = 4
# An interaction is false if it keeps less than this share of its effect beside single players.
_KEPT = 1 / 3
# A pair cancels if both effects reach this share of the scores' range, with opposite signs, and
# the two fire with this correlation. It stays if the fit would lose this share of the variance.
_LARGE, _TOGETHER, _NEEDED = 1 / 3, 0.6, 3e-3
# A list with one place names one player if that leaves less than this share of the variance.
_ALONE = 0.1
# A long list is crowded if this share of it is single players.
_CROWDED, _FEW = 0.8, 8


def choose(evidence: Evidence, limit: int) -> Selection:
    """The terms to show. They exceed ``limit`` only by single players; see ``within_limit``."""
    is_slight = evidence.left_by(evidence.base).var() < SLIGHT * evidence.variance
    if is_slight and len(that_matter(evidence, [])) > limit > 1:
        return singles_first(evidence, limit) or evidence.search(limit)
    best = evidence.search(limit)
    if (
        is_slight
        and not all(each.is_single for each in best.terms)
        and not is_plain(evidence, best)
    ):
        return singles_first(evidence, limit) or best
    sound = vetted(best, evidence, limit)
    if sound and not _lacks_singles(sound, evidence, limit):
        return _without_fillers(sound, evidence)
    # Terms that beat all the single players together do more than stand in for some.
    rival, other = sound or best, singles_first(evidence, limit)
    slack = 0 if sound else _NEEDED * evidence.variance
    return other if other and other.error <= rival.error + slack else rival


def within_limit(
    concepts: Iterable[InteractiveConcept], limit: int
) -> tuple[InteractiveConcept, ...]:
    """Strongest first, with the single players that find no place summed as the others."""
    ranked = strongest_first(each for each in concepts if each.effect != 0)
    if len(ranked) <= limit:
        return ranked
    summed = [each for each in ranked if len(each.indices) == 1][limit - 1 - len(ranked) :]
    left_out = {each.indices for each in summed}
    return (*(each for each in ranked if each.indices not in left_out), the_others(summed))


def _lacks_singles(selection: Selection, evidence: Evidence, limit: int) -> bool:
    """Whether most of the error is that of single players who were left out."""
    error, masks = selection.error, len(evidence.target)
    if error <= evidence.floor or (limit == 1 and error < _ALONE * evidence.variance):
        return False
    fit = free_fit(selection.pool, [*selection.terms, *evidence.base])
    # Where single players fill the list, they also keep out the interactions that would help.
    is_crowded = sum(each.is_single for each in selection.terms) > max(_CROWDED * limit, _FEW)
    share = _CROWDED if is_crowded and len(selection.terms) == limit else 1 / 2
    return fit.error * (masks - len(selection.terms)) < share * error * (masks - len(fit.terms))


def _without_fillers(selection: Selection, evidence: Evidence) -> Selection:
    """Drop the terms of a close fit that only help it to meet two noisy ends."""
    if not evidence.floor < selection.error < SLIGHT * evidence.variance:
        return selection
    fit = free_fit(selection.pool, selection.terms)
    least = max(evidence.chance(fit.error), evidence.floor)
    needed = list(compress(fit.terms, fit.losses() > least))
    if len(needed) in (0, len(selection.terms)):
        return selection
    other = Selection(selection.pool, needed)
    return other if other.error < selection.error + _NEEDED * evidence.variance else selection


def vetted(selection: Selection, evidence: Evidence, limit: int) -> Selection | None:
    """The selection with misleading terms replaced; None if false interactions keep coming."""
    price, span = evidence.price(selection.error), float(np.ptp(evidence.target))
    exact = selection.error <= evidence.floor
    most_error = selection.error + _NEEDED * evidence.variance
    for _ in range(_ROUNDS):
        if false := _false_interactions(selection):
            selection = _without(selection, false, limit, price)
            continue
        pair = set() if exact else _cancelling(selection, _LARGE * span)
        if not pair or (other := _without(selection, pair, limit, price)).error > most_error:
            break
        if not _false_interactions(other):
            selection = other
    is_wrong = _false_interactions(selection) or (exact and selection.error > evidence.floor)
    return None if is_wrong else _respelt(selection)


def _respelt(selection: Selection) -> Selection:
    """8a + 8b − 7(a AND b) is 7(a OR b) + a + b, which says the same without cancelling."""
    for pair in [each for each in selection.terms if each.bitmask.bit_count() == 2]:
        weights, twin = (
            dict(zip(selection.terms, selection.weights, strict=True)),
            Term(pair.bitmask, not pair.is_or),
        )
        own = np.array([weights.get(each, 0) for each in singles_of(pair.bitmask)])
        is_smaller = own.all() and np.abs(own + weights[pair]).sum() < _KEPT * np.abs(own).sum()
        if is_smaller and twin in selection.pool.positions:
            selection = Selection(selection.pool, [twin if t == pair else t for t in weights])
    return selection


def _without(selection: Selection, terms: set[Term], limit: int, price: float) -> Selection:
    kept = [each for each in selection.terms if each not in terms]
    other = Selection(selection.pool.without(terms), [*kept, *singles_of(players_in(terms))])
    other.improve(limit=limit, penalty=price)
    return other


def _false_interactions(selection: Selection) -> set[Term]:
    """Those that stand in for single players, as "a OR b" does, alone or beside "a AND b"."""
    weights = dict(zip(selection.terms, selection.weights, strict=True))
    groups = [each for each in weights if not each.is_single]
    pairs = (each for each in groups if each.is_or and each.bitmask.bit_count() == 2)
    twins = {each for each in pairs if weights[each] * weights.get(Term(each.bitmask), 0) > 0}
    # The players of a very wide term are not what it stands for, and may be too many to fit.
    narrow = (each for each in groups if each.bitmask.bit_count() <= LONGEST_NAME)
    singles = singles_of(players_in(narrow))
    beside = Selection(selection.pool, [*singles, *selection.terms])
    return twins | {
        each
        for each, weight in zip(beside.terms, beside.weights, strict=True)
        if not each.is_single and weight * weights[each] < _KEPT * weights[each] ** 2
    }


def _cancelling(selection: Selection, large: float) -> set[Term]:
    """The longer term of each large pair that mostly fires together, with opposite effects."""
    pool, found = selection.pool, set()
    strong = [
        (pool.positions[each], weight)
        for each, weight in zip(selection.terms, selection.weights, strict=True)
        if abs(weight) >= large
    ]
    for (first, one), (second, other) in combinations(strong, 2):
        shares = pool.norms[[first, second]]
        covariance = pool.products(first)[second] - shares.prod()
        if one * other < 0 and covariance > _TOGETHER * np.sqrt((shares * (1 - shares)).prod()):
            found.add(max(pool.terms[first], pool.terms[second], key=lambda each: each.cost))
    return found
