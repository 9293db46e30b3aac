"""A few AND and OR concepts, refitted to all 2ⁿ values of a game.

The largest dividends do not reproduce a real network, because the many small ones do not cancel.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from conceptlens.games.selection import Pool, Selection, Term, neighbours, strongest_first, term
from conceptlens.games.terms import InteractiveConcept, expanded
from conceptlens.games.transform import bitmask_of, mobius, orders, subset_sums, superset_sums

# A concept must explain this share of the variance for each unit of its cost, unless
# it completes an exact fit.
WORTHWHILE = 3e-4
NEGLIGIBLE = 1e-9

_CANDIDATES_OF_A_KIND = 4096
_ROUNDS = 6


def fit_table(
    values: np.ndarray, names: Sequence[str], *, limit: int, rounding: float = 0.0
) -> tuple[InteractiveConcept, ...]:
    """At most ``limit`` concepts that fit ``values`` ``(2ⁿ,)``, exactly at ∅ and at N."""
    active = _active_players(values, 4 * rounding)
    if not active:
        return ()
    target = _without_others(values, active) - values[0]
    selection = _search(target, limit, noise=rounding**2)
    positions = [1 << player for player in active]
    return strongest_first(
        Term(
            sum(bit for k, bit in enumerate(positions) if each.bitmask >> k & 1), each.is_or
        ).concept(weight, names)
        for each, weight in zip(selection.terms, selection.weights, strict=True)
        if weight != 0
    )


def tabulate_concepts(concepts: Iterable[InteractiveConcept], players: int) -> np.ndarray:
    """The concepts' sum on all 2ⁿ coalitions."""
    terms = [(Term(bitmask_of(c.indices), c.kind == "or"), c.effect) for c in expanded(concepts)]
    return tabulate_terms(terms, players)


def tabulate_terms(terms: Iterable[tuple[Term, float]], players: int) -> np.ndarray:
    """The weighted sum of terms on all 2ⁿ coalitions."""
    ands, ors = np.zeros((2, 1 << players))
    for each, weight in terms:
        (ors if each.is_or else ands)[each.bitmask] += weight
    # An OR is silent just when all its players lie in the coalition's complement.
    return np.asarray(subset_sums(ands) + ors.sum() - subset_sums(ors)[::-1])


def _active_players(values: np.ndarray, tolerance: float) -> list[int]:
    """Leave out players that change nothing, or the search would use them to narrow a term."""
    players = range(len(values).bit_length() - 1)
    changes = [np.abs(np.diff(values.reshape(-1, 2, 1 << k), axis=1)).max() for k in players]
    return [k for k in players if changes[k] > min(tolerance, 1e-3 * max(changes))]


def _without_others(values: np.ndarray, active: list[int]) -> np.ndarray:
    players = len(values).bit_length() - 1
    kept = tuple(slice(None) if k in active else 0 for k in reversed(range(players)))
    reduced = values.reshape((2,) * players)[kept].flatten()
    reduced[-1] = values[-1]
    return reduced


def _search(target: np.ndarray, limit: int, *, noise: float) -> Selection:
    variance = float(target.var())
    slight = max(NEGLIGIBLE * variance, min(4 * noise, WORTHWHILE * variance))
    moments = _correlations(target)
    best = min(
        (_refine(target, moments, start, limit, slight) for start in _starts(target, limit)),
        key=lambda selection: selection.objective(slight),
    )
    if best.error <= slight:
        return best
    return _refine(target, moments, best.terms, limit, WORTHWHILE * variance)


def _starts(target: np.ndarray, limit: int) -> Iterator[list[Term]]:
    """Greedy search from nothing can miss a sparse game, whose dividends give it away."""
    yield []
    for is_or, table in ((False, target), (True, target[::-1])):
        strengths = np.abs(mobius(table)[1:])
        clear = np.flatnonzero(strengths > 1e-3 * strengths.max()) + 1
        if len(clear) <= 4 * limit:
            yield [term(bitmask, is_or) for bitmask in clear.tolist()]


def _refine(
    target: np.ndarray, moments: np.ndarray, start: list[Term], limit: int, penalty: float
) -> Selection:
    players = len(target).bit_length() - 1
    if len(target) <= _CANDIDATES_OF_A_KIND:
        everything = {
            term(mask, is_or) for mask in range(1, len(target)) for is_or in (False, True)
        }
        selection = Selection(_pool(everything, target, moments), start)
        selection.improve(limit=limit, penalty=penalty)
        return selection
    best, residual = None, target
    for _ in range(_ROUNDS):
        candidates = _promising(residual) | neighbours([*start, Term(0)], players)
        selection = Selection(_pool(candidates, target, moments), start)
        selection.improve(limit=limit, penalty=penalty)
        if best is not None and selection.objective(penalty) > best.objective(penalty) - penalty:
            break
        best, start = selection, selection.terms
        residual = target - tabulate_terms(zip(start, selection.weights, strict=True), players)
    return best or selection


def _correlations(table: np.ndarray) -> np.ndarray:
    """⟨t, table⟩ for every AND (row 0) and OR (row 1), by one transform each."""
    moments = np.stack([superset_sums(table), table.sum() - subset_sums(table)[::-1]])
    moments /= len(table)
    return moments


def _promising(residual: np.ndarray) -> set[Term]:
    """The terms that would each explain most of the residual."""
    share = np.exp2(-orders(len(residual).bit_length() - 1)[1:].astype(np.float32))
    found = set()
    for is_or, moments in enumerate(_correlations(residual - residual.mean())):
        explained = moments[1:] ** 2 / (share * (1 - share))
        best = np.argpartition(explained, -_CANDIDATES_OF_A_KIND)[-_CANDIDATES_OF_A_KIND:]
        found |= {term(bitmask, bool(is_or)) for bitmask in best + 1}
    return found


def _pool(candidates: set[Term], target: np.ndarray, moments: np.ndarray) -> Pool:
    """Over all coalitions, two terms' inner product has a closed form."""
    terms = sorted(candidates)
    bitmasks = np.array([each.bitmask for each in terms])
    is_or = np.array([each.is_or for each in terms])
    share = 0.5 ** np.bitwise_count(bitmasks)

    def products(position: int) -> np.ndarray:
        union = 0.5 ** np.bitwise_count(bitmasks | bitmasks[position])
        # An AND fires without an OR only if they share no player.
        apart = union * (bitmasks & bitmasks[position] == 0)
        if is_or[position]:
            return np.where(is_or, 1 - share - share[position] + union, share - apart)
        return np.where(is_or, share[position] - apart, union)

    return Pool(
        terms,
        norms=np.where(is_or, 1 - share, share),
        correlations=moments[is_or.astype(int), bitmasks],
        products=products,
        energy=float(target @ target) / len(target),
        total=float(target[-1]),
    )
