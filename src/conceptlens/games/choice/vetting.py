"""Terms that lower the error but mislead a reader, and the fit without them."""

from itertools import combinations, compress

import numpy as np

from conceptlens.games.choice.evidence import SLIGHT_ERROR, Evidence
from conceptlens.games.choice.selection import Selection, Term, free_fit, players_in, singles_of
from conceptlens.games.choice.spelling import respelt
from conceptlens.games.terms import LONGEST_NAME

# The share of the variance that a truer list may cost: it hardly shows in a fidelity of 0.99.
TOLERATED_LOSS = 3e-3
# Each round is another search. A fit that is still false after so many has too few places.
_ROUNDS = 4
# An interaction that keeps less than this share of its effect beside its players stood in for them.
_LEAST_KEPT_EFFECT = 1 / 3
# Two effects that cancel mislead if each reaches this share of the scores' range.
_LARGE_EFFECT = 1 / 3
# They cancel if they fire with this correlation. That of "a" and "a AND b" is 0.58, and passes.
_CANCELLING_CORRELATION = 0.6


def vetted(selection: Selection, evidence: Evidence, limit: int) -> Selection | None:
    """The selection with misleading terms replaced; None if false interactions keep coming."""
    price = evidence.price(selection.error)
    was_exact = selection.error <= evidence.floor
    most_error = selection.error + TOLERATED_LOSS * evidence.variance
    large = _LARGE_EFFECT * float(np.ptp(evidence.target))
    false = _false_interactions(selection)
    for _ in range(_ROUNDS):
        if false:
            selection = _without(selection, false, limit, price)
            false = _false_interactions(selection)
            continue
        cancelling = _cancelling(selection, large)
        if was_exact or not cancelling:
            break
        other = _without(selection, cancelling, limit, price)
        if other.error > most_error or _false_interactions(other):
            break
        selection = other
    if false or (was_exact and selection.error > evidence.floor):
        return None

    terms = respelt(selection, evidence.least_gain_of_player(selection.error))
    if terms == selection.terms or not all(each in selection.pool.positions for each in terms):
        return selection
    return Selection(selection.pool, terms)


def without_fillers(selection: Selection, evidence: Evidence) -> Selection:
    """Drop the terms of a close fit that only help it to meet two noisy ends."""
    if not evidence.floor < selection.error < SLIGHT_ERROR * evidence.variance:
        return selection
    fit = free_fit(selection.pool, selection.terms)
    needed = list(compress(fit.terms, fit.losses() > evidence.least_gain_of_player(fit.error)))
    if len(needed) in (0, len(selection.terms)):
        return selection
    other = Selection(selection.pool, needed)
    most_error = selection.error + TOLERATED_LOSS * evidence.variance
    return other if other.error < most_error else selection


def _without(selection: Selection, terms: set[Term], limit: int, price: float) -> Selection:
    """Ban some terms, and search on from their single players."""
    kept = [each for each in selection.terms if each not in terms]
    other = Selection(selection.pool.without(terms), [*kept, *singles_of(players_in(terms))])
    other.improve(limit=limit, penalty=price)
    return other


def _false_interactions(selection: Selection) -> set[Term]:
    """Those that stand in for single players, as "a OR b" does, alone or beside "a AND b"."""
    weights = dict(zip(selection.terms, selection.weights, strict=True))
    interactions = [each for each in weights if not each.is_single]
    false = set()
    for each in interactions:
        if each.is_or and each.order == 2 and weights[each] * weights.get(each.twin, 0) > 0:
            false.add(each)

    # The players of a very wide term are not what it stands for, and may be too many to fit.
    narrow = [each for each in interactions if each.order <= LONGEST_NAME]
    beside = Selection(selection.pool, [*singles_of(players_in(narrow)), *selection.terms])
    for each, weight in zip(beside.terms, beside.weights, strict=True):
        if not each.is_single and weight * weights[each] < _LEAST_KEPT_EFFECT * weights[each] ** 2:
            false.add(each)
    return false


def _cancelling(selection: Selection, large: float) -> set[Term]:
    """The longer term of each large pair that mostly fires together, with opposite effects."""
    pool = selection.pool
    weights = dict(zip(selection.terms, selection.weights, strict=True))
    strong = [each for each in weights if abs(weights[each]) >= large]
    found = set()
    for first, second in combinations(strong, 2):
        if weights[first] * weights[second] > 0:
            continue
        places = [pool.positions[first], pool.positions[second]]
        shares = pool.norms[places]
        covariance = pool.products(places[0])[places[1]] - shares.prod()
        if covariance > _CANCELLING_CORRELATION * np.sqrt((shares * (1 - shares)).prod()):
            found.add(max(first, second, key=lambda each: each.cost))
    return found
