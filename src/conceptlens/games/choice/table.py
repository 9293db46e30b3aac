"""A few AND and OR concepts, refitted to all 2ⁿ values of a game.

The largest dividends do not reproduce a real network, because the many small ones do not cancel.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from conceptlens.games.choice.evidence import NEGLIGIBLE, SLIGHT, WORTHWHILE, Evidence, by_chance
from conceptlens.games.choice.policy import choose, within_limit
from conceptlens.games.choice.selection import (
    Pool,
    Selection,
    Term,
    neighbours,
    singles_of,
    term,
    term_of,
)
from conceptlens.games.terms import InteractiveConcept, expanded
from conceptlens.games.transform import (
    bitmask_of,
    indices_of,
    mobius,
    orders,
    subset_sums,
    superset_sums,
)

_CANDIDATES_OF_A_KIND = 4096
_ROUNDS = 6
_MOST_EXACT = 2 / 3


def fit_table(
    values: np.ndarray, names: Sequence[str], *, limit: int, rounding: float = 0.0
) -> tuple[InteractiveConcept, ...]:
    """At most ``limit`` concepts that fit ``values`` ``(2ⁿ,)``, exactly at ∅ and at N."""
    active = _active_players(values, 4 * rounding)
    if not active:
        return ()
    target = _without_others(values, active) - values[0]
    selection = choose(Table(target, noise=rounding**2), limit)
    concepts = (
        term(bitmask_of(active[k] for k in indices_of(each.bitmask)), each.is_or).concept(
            weight, names
        )
        for each, weight in zip(selection.terms, selection.weights, strict=True)
    )
    return within_limit(concepts, limit)


def tabulate_concepts(concepts: Iterable[InteractiveConcept], players: int) -> np.ndarray:
    """The concepts' sum on all 2ⁿ coalitions."""
    return tabulate_terms(((term_of(each), each.effect) for each in expanded(concepts)), players)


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


class Table(Evidence):
    """``target`` is v − v(∅) on every coalition, and ``noise`` the variance of its rounding."""

    def __init__(self, target: np.ndarray, *, noise: float) -> None:
        self.target, self.variance = target, float(target.var())
        self.players = len(target).bit_length() - 1
        self.floor = max(NEGLIGIBLE * self.variance, min(4 * noise, WORTHWHILE * self.variance))
        self.base = singles_of(len(target) - 1)
        self._moments = _correlations(target)

    def pool(self, terms: Iterable[Term]) -> Pool:
        return _pool(set(terms), self.target, self._moments)

    def residual(self, fit: Selection) -> np.ndarray:
        terms = zip(fit.terms, fit.weights, strict=True)
        return self.target - tabulate_terms(terms, self.players)

    def chance(self, error: float) -> float:
        # No mask is missing, so only a slight error is taken for noise.
        is_noise = error < SLIGHT * self.variance
        return by_chance(error, len(self.target), self.players) if is_noise else 0.0

    def price(self, error: float) -> float:
        return self.floor if error <= self.floor else WORTHWHILE * self.variance

    def search(self, limit: int, *, beyond: bool = False) -> Selection:
        starts = _starts(self.target, limit + beyond * self.players)
        best = min(
            (self._refine(start, limit, self.floor, beyond) for start in starts),
            key=lambda selection: selection.objective(self.floor),
        )
        # Nearly as many terms as masks fit even noise, which only a place for each one asks for.
        room = len(self.target) - 1
        if best.error <= self.floor and (limit >= room or len(best.terms) <= _MOST_EXACT * room):
            return best
        return self._refine(best.terms, limit, WORTHWHILE * self.variance, beyond)

    def _refine(self, start: list[Term], limit: int, penalty: float, beyond: bool) -> Selection:
        base = self.base if beyond else []

        def improved(pool: Pool) -> Selection:
            selection = Selection(pool.beyond(base) if beyond else pool, start)
            selection.improve(limit=limit, penalty=penalty)
            return selection

        if len(self.target) <= _CANDIDATES_OF_A_KIND:
            return improved(self._everything)
        best, residual = None, self.left_by([*base, *start]) if beyond else self.target
        for _ in range(_ROUNDS):
            nearby = neighbours([*start, Term(0)], self.players)
            selection = improved(self.pool(_promising(residual) | nearby))
            if best and selection.objective(penalty) > best.objective(penalty) - penalty:
                break
            best, start = selection, selection.terms
            residual = self.left_by([*base, *start]) if beyond else self.residual(selection)
        return best or selection

    @cached_property
    def _everything(self) -> Pool:
        masks = range(1, len(self.target))
        return self.pool(term(mask, is_or) for mask in masks for is_or in (False, True))


def _starts(target: np.ndarray, limit: int) -> Iterator[list[Term]]:
    """Greedy search from nothing can miss a sparse game, whose dividends give it away."""
    yield []
    for is_or, table in ((False, target), (True, target[::-1])):
        strengths = np.abs(mobius(table)[1:])
        clear = np.flatnonzero(strengths > 1e-3 * strengths.max()) + 1
        if len(clear) <= 4 * limit:
            yield [term(bitmask, is_or) for bitmask in clear.tolist()]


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
        mean=float(target.mean()),
    )
