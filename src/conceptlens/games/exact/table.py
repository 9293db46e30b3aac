"""The values of all 2ⁿ coalitions as evidence, and the search for terms on them."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from conceptlens.games.choice.evidence import (
    NEGLIGIBLE_ERROR,
    SLIGHT_ERROR,
    WORTHWHILE_GAIN,
    Evidence,
)
from conceptlens.games.choice.selection import Pool, Selection, Term, neighbours, singles_of, term
from conceptlens.games.transform import mobius, orders, subset_sums, superset_sums

# Up to 12 players every AND and every OR is a candidate. More would slow each step of the search.
_CANDIDATES_OF_A_KIND = 4096
# Beyond that, the candidates are renewed at most so often, which bounds the time.
_ROUNDS = 6
# An error within two standard deviations of the rounding is all rounding.
_ROUNDING_VARIANCES = 4
# An exact fit with more than this share of all possible terms would have fitted noise as well.
_MOST_TERMS_PER_MASK = 2 / 3
# A dividend under this share of the largest is left for the search to find.
_LEAST_DIVIDEND = 1e-3
# One OR of two is three dividends, so a sparse game may have a few dividends for each place.
_DIVIDENDS_PER_PLACE = 4


class Table(Evidence):
    """``target`` is v − v(∅) on every coalition, and ``noise`` the variance of its rounding."""

    def __init__(self, target: np.ndarray, *, noise: float) -> None:
        self.target = target
        self.players = len(target).bit_length() - 1
        self.variance = float(target.var())
        rounding = min(_ROUNDING_VARIANCES * noise, WORTHWHILE_GAIN * self.variance)
        self.floor = max(NEGLIGIBLE_ERROR * self.variance, rounding)
        self.singles = singles_of(len(target) - 1)
        self._moments = _correlations(target)

    def pool(self, terms: Iterable[Term]) -> Pool:
        return _pool(set(terms), self.target, self._moments)

    def residual(self, fit: Selection) -> np.ndarray:
        terms = zip(fit.terms, fit.weights, strict=True)
        return self.target - tabulate_terms(terms, self.players)

    def chance(self, error: float) -> float:
        # No mask is missing, so only a slight error is taken for noise.
        is_noise = error < SLIGHT_ERROR * self.variance
        return super().chance(error) if is_noise else self.floor

    def search(self, limit: int, *, beyond_singles: bool = False) -> Selection:
        """Look for an exact fit first, and failing that make each term pay its price."""
        given = self.singles if beyond_singles else []
        starts = _starts(self.target, limit + len(given))
        fits = [self._refine(start, limit, self.floor, given) for start in starts]
        best = min(fits, key=lambda fit: fit.objective(self.floor))
        possible = len(self.target) - 1
        is_short = limit >= possible or len(best.terms) <= _MOST_TERMS_PER_MASK * possible
        if best.error <= self.floor and is_short:
            return best
        # That fit has taken up the noise, so its error says nothing of chance.
        return self._refine(best.terms, limit, self.price(self.variance), given)

    def _refine(
        self, start: list[Term], limit: int, penalty: float, given: list[Term]
    ) -> Selection:
        """The best terms for what ``given`` leaves, by a search that begins at ``start``."""

        def improved(pool: Pool, terms: list[Term]) -> Selection:
            selection = Selection(pool.beyond(given) if given else pool, terms)
            selection.improve(limit=limit, penalty=penalty)
            return selection

        def candidates(terms: list[Term], residual: np.ndarray) -> Pool:
            # The neighbours of the empty term are the single players.
            return self.pool(_promising(residual) | neighbours([*terms, Term(0)], self.players))

        if len(self.target) <= _CANDIDATES_OF_A_KIND:
            return improved(self._every_term, start)
        residual = self.residual(self.free_fit([*given, *start])) if given else self.target
        best = improved(candidates(start, residual), start)
        for _ in range(_ROUNDS - 1):
            fit = self.free_fit([*given, *best.terms]) if given else best
            selection = improved(candidates(best.terms, self.residual(fit)), best.terms)
            if selection.objective(penalty) > best.objective(penalty) - penalty:
                break
            best = selection
        return best

    @cached_property
    def _every_term(self) -> Pool:
        masks = range(1, len(self.target))
        return self.pool(term(mask, is_or) for mask in masks for is_or in (False, True))


def tabulate_terms(terms: Iterable[tuple[Term, float]], players: int) -> np.ndarray:
    """The weighted sum of terms on all 2ⁿ coalitions."""
    ands, ors = np.zeros((2, 1 << players))
    for each, weight in terms:
        table = ors if each.is_or else ands
        table[each.bitmask] += weight
    # An OR is silent just when all its players lie in the coalition's complement.
    return np.asarray(subset_sums(ands) + ors.sum() - subset_sums(ors)[::-1])


def _starts(target: np.ndarray, places: int) -> Iterator[list[Term]]:
    """Greedy search from nothing can miss a sparse game, whose dividends give it away."""
    yield []
    for is_or, table in ((False, target), (True, target[::-1])):
        strengths = np.abs(mobius(table)[1:])
        clear = np.flatnonzero(strengths > _LEAST_DIVIDEND * strengths.max()) + 1
        if len(clear) <= _DIVIDENDS_PER_PLACE * places:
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
