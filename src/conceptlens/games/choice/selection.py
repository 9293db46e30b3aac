"""Choosing a few terms whose weighted sum fits a game, by local search over a pool.

Every term is 0 on the empty coalition and 1 on the full one, and the target is y = v − v(∅). The
fit is therefore exact on both once the weights sum to y(N), which a Lagrange multiplier enforces.
The search minimises the mean squared error plus ``penalty`` times the cost of the chosen terms.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from scipy import linalg

from conceptlens.games.terms import InteractiveConcept, Kind
from conceptlens.games.transform import bitmask_of, indices_of

# A candidate with less than this share of its norm outside the chosen terms' span adds nothing:
# that much is what rounding leaves of a projection.
_IN_SPAN = 1e-9
# An inverse with entries so large has lost twelve of float64's sixteen digits.
_SINGULAR = 1e12
# A swap is sought among so many of the best candidates, which bounds its time.
_SWAP_CANDIDATES = 1024
# A swap must gain this share of the penalty: half of what an OR costs more than an AND, so that
# an equal AND replaces an OR, but rounding swaps nothing.
_LEAST_SWAP_GAIN = 0.005
# Rounding could make the moves cycle, so each place gets at most so many.
_MOVES_PER_PLACE = 4
# Some terms pay only together, so the search first overshoots its limit by at least so many.
_LEAST_OVERSHOOT = 8
# When a term is rewritten as a sum of others, smaller coefficients are rounding.
_LEAST_COEFFICIENT = 1e-4
# So is a weight that the rewriting shrinks to this share.
_VANISHED_SHARE = 1e-5
# Costs are sums of decimal fractions, which can differ by rounding alone.
_COST_TOLERANCE = 1e-9

# A convention: a term of four players is about twice as hard to read as a single player.
_COST_PER_PLAYER = 0.3
# Wider terms are shown by their size alone, so they cost no more.
_MOST_CHARGED_PLAYERS = 10
# Only enough to break a tie in favour of the AND.
_COST_OF_OR = 0.01


class Term(NamedTuple):
    """The AND, or the OR, of the players in a bitmask."""

    bitmask: int
    is_or: bool = False

    @property
    def order(self) -> int:
        """The number of players."""
        return self.bitmask.bit_count()

    @property
    def cost(self) -> float:
        """How hard it is to read: more for each player, and a little more for an OR."""
        cost = 1 + _COST_PER_PLAYER * min(self.bitmask.bit_count() - 1, _MOST_CHARGED_PLAYERS)
        return cost + _COST_OF_OR if self.is_or else cost

    @property
    def is_single(self) -> bool:
        return self.bitmask.bit_count() == 1

    @property
    def twin(self) -> "Term":
        """The term of the other kind with the same players."""
        return term(self.bitmask, not self.is_or)

    def concept(self, effect: float, names: Sequence[str]) -> InteractiveConcept:
        """The term with its effect and its players' names."""
        kind: Kind = "or" if self.is_or else "and"
        return InteractiveConcept._of(indices_of(self.bitmask), kind, effect, names)


def term(bitmask: int, is_or: bool = False) -> Term:
    """A term in its one spelling: a single player is an AND."""
    return Term(int(bitmask), bool(is_or) and int(bitmask).bit_count() > 1)


def term_of(concept: InteractiveConcept) -> Term:
    """The term of an AND or OR concept."""
    return term(bitmask_of(concept.indices), concept.kind == "or")


@dataclass(frozen=True)
class Pool:
    """Candidate terms t and their inner products, as means over coalitions.

    Attributes:
        norms: ⟨t, t⟩ for each term.
        correlations: ⟨t, y⟩ for each term.
        products: from one term's position to its ⟨t, ·⟩ with every term.
        energy: ⟨y, y⟩.
        total: y(N); None leaves the sum of the weights free.
        mean: ⟨1, y⟩.
        banned: terms that are not to be chosen.
    """

    terms: Sequence[Term]
    norms: np.ndarray
    correlations: np.ndarray
    products: Callable[[int], np.ndarray]
    energy: float
    total: float | None
    mean: float
    banned: frozenset[Term] = frozenset()

    @cached_property
    def costs(self) -> np.ndarray:
        costs = np.array([candidate.cost for candidate in self.terms])
        costs[[self.positions[each] for each in self.banned]] = np.inf
        return costs

    @cached_property
    def positions(self) -> dict[Term, int]:
        return {candidate: position for position, candidate in enumerate(self.terms)}

    def without(self, terms: Iterable[Term]) -> "Pool":
        return replace(self, banned=self.banned.union(terms))

    def beyond(self, given: Sequence[Term] = ()) -> "Pool":
        """What a constant and ``given`` leave of each term and of y (Frisch and Waugh, 1933)."""
        places = [self.positions[each] for each in given]
        # A term is 0 or 1, so its mean is its norm.
        rows = np.array([self.norms, *map(self.products, places)])
        gram = np.column_stack([np.append(1, self.norms[places]), rows[:, places]])
        kept = _independent(gram)
        factor = np.linalg.cholesky(gram[np.ix_(kept, kept)])
        right = np.column_stack([rows, np.append(self.mean, self.correlations[places])])[kept]
        within = linalg.solve_triangular(factor, right, lower=True, check_finite=False)
        parts = within[:, :-1]
        explained = within[:, -1]
        return replace(
            self,
            norms=self.norms - np.einsum("km,km->m", parts, parts),
            correlations=self.correlations - explained @ parts,
            products=cache(lambda position: self.products(position) - parts[:, position] @ parts),
            energy=self.energy - float(explained @ explained),
            total=None,
        )


class Selection:
    """The chosen terms of a pool, with their constrained least-squares weights."""

    def __init__(self, pool: Pool, start: Iterable[Term] = ()) -> None:
        self.pool = pool
        # The costliest step of a move, kept until the chosen terms change.
        self._projected: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        wanted = [pool.positions[each] for each in start]
        if not wanted and pool.total is not None:
            errors = pool.total**2 * pool.norms - 2 * pool.total * pool.correlations
            wanted = [int(np.lexsort((pool.costs, errors, np.isinf(pool.costs)))[0])]
        # Row 0 belongs to the constraint.
        self._pinned = int(pool.total is not None)
        rows = np.array(
            [np.full(len(pool.terms), self._pinned), *map(pool.products, wanted)], float
        )
        # Terms that were distinct on other coalitions may coincide on these. When the weights have
        # a fixed sum, what counts is each one's difference from the first.
        gram = rows[1:, wanted]
        if self._pinned:
            gram = gram - gram[0] - gram[:, :1] + gram[0, 0]
            gram[0, 0] = 1
        kept = _independent(gram)
        self._chosen = [wanted[k] for k in kept]
        self._rows = rows[[0, *(k + 1 for k in kept)]]
        self._solve()

    @property
    def terms(self) -> list[Term]:
        return [self.pool.terms[position] for position in self._chosen]

    @property
    def weights(self) -> np.ndarray:
        return self._solution[1:]

    @property
    def error(self) -> float:
        """The mean squared error of the fit."""
        return max(self.pool.energy - float(self._solution @ self._right), 0.0)

    def objective(self, penalty: float) -> float:
        return self.error + penalty * float(self.pool.costs[self._chosen].sum())

    def improve(self, *, limit: int, penalty: float, swaps: bool = True) -> None:
        """Overshoot, prune, then add, drop and swap terms until no single move helps."""
        self.grow(limit=limit + max(limit // 2, _LEAST_OVERSHOOT), penalty=penalty / 2)
        self.prune(limit=limit, penalty=penalty)
        if not swaps:
            return
        for _ in range(_MOVES_PER_PLACE * limit):
            if not (self._swap(penalty) or self._simplify(penalty)):
                break
            self.prune(limit=limit, penalty=penalty)
            self.grow(limit=limit, penalty=penalty)

    def grow(self, *, limit: int, penalty: float) -> None:
        """Add the term that most lowers the objective, while one does."""
        while len(self._chosen) < limit:
            benefit = self.gains() - penalty * self.pool.costs
            if benefit.max() <= 0:
                return
            self._replace(len(self._chosen), int(benefit.argmax()))

    def prune(self, *, limit: int, penalty: float) -> None:
        """Drop terms that do not pay for themselves, and the weakest beyond ``limit``."""
        while len(self._chosen) > self._pinned:
            worth = self.losses() - penalty * self.pool.costs[self._chosen]
            if worth.min() > 0 and len(self._chosen) <= limit:
                return
            self._replace(int(worth.argmin()), None)

    def expressed(self) -> list[Term]:
        """The chosen terms, and those that are sums of them, as a is of b, a OR b and a AND b."""
        _, outside, _ = self._projections()
        spanned = np.flatnonzero(outside <= _IN_SPAN * (1 + self.pool.norms))
        return [self.pool.terms[position] for position in spanned.tolist()]

    def variances(self) -> np.ndarray:
        """Each weight's variance, for one coalition whose value has unit noise."""
        return np.asarray(self._inverse.diagonal()[1:].clip(min=0))

    def variance_of_sum(self, which: np.ndarray) -> float:
        """Likewise for the sum of the weights where ``which`` is true."""
        return max(float(self._inverse[1:, 1:][np.ix_(which, which)].sum()), 0.0)

    def gains(self) -> np.ndarray:
        """How much the error would fall with each term of the pool added."""
        _, outside, residual = self._projections()
        return self._gains(outside, residual, self.pool.norms)

    def losses(self) -> np.ndarray:
        """How much the error would rise without each chosen term; it needs two terms."""
        return np.asarray(self.weights**2 / self.variances())

    def _swap(self, penalty: float) -> bool:
        if len(self._chosen) < 2:
            return False
        coefficients, outside, residual = self._projections()
        gains = self._gains(outside, residual, self.pool.norms)
        near = np.argsort(-gains)[:_SWAP_CANDIDATES]
        # Dropping term j returns its part of each candidate and of the target (a rank-one update).
        shares = coefficients[1:, near] / self._inverse.diagonal()[1:, None]
        benefit = self._gains(
            outside[near] + shares * coefficients[1:, near],
            residual[near] + shares * self.weights[:, None],
            self.pool.norms[near],
        )
        costs = self.pool.costs
        benefit -= (self.losses() - penalty * costs[self._chosen])[:, None] + penalty * costs[near]
        slot, candidate = np.unravel_index(benefit.argmax(), benefit.shape)
        if benefit[slot, candidate] <= _LEAST_SWAP_GAIN * penalty:
            return False
        self._replace(int(slot), int(near[candidate]))
        return True

    def _simplify(self, penalty: float) -> bool:
        """Rewrite nearly the same function at a lower cost, as a + b − (a AND b) is (a OR b)."""
        coefficients, outside, _ = self._projections()
        costs = self.pool.costs
        negligible = np.maximum(_VANISHED_SHARE * np.abs(self.weights), np.sqrt(penalty))
        spanned = np.flatnonzero(outside <= _IN_SPAN * self.pool.norms)
        for candidate in np.setdiff1d(spanned, self._chosen):
            parts = coefficients[1:, candidate]
            for slot in np.flatnonzero(np.abs(parts) > _LEAST_COEFFICIENT):
                left = self.weights - parts * self.weights[slot] / parts[slot]
                freed = np.abs(left) <= negligible
                if costs[self._chosen][freed].sum() > costs[candidate] + _COST_TOLERANCE:
                    self._replace(int(slot), int(candidate))
                    return True
        return False

    def _projections(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each candidate: its coefficients in the span, its norm outside, ⟨it, residual⟩."""
        if self._projected is not None:
            return self._projected
        rows = self._rows
        coefficients = self._inverse @ rows
        outside = self.pool.norms - np.einsum("km,km->m", rows, coefficients)
        # Known exactly, where rounding could let a term enter twice.
        coefficients[1:, self._chosen] = np.eye(len(self._chosen))
        outside[self._chosen] = 0
        self._projected = coefficients, outside, self.pool.correlations - self._solution @ rows
        return self._projected

    @staticmethod
    def _gains(outside: np.ndarray, residual: np.ndarray, norms: np.ndarray) -> np.ndarray:
        return residual**2 / np.where(outside > _IN_SPAN * (1 + norms), outside, np.inf)

    def _replace(self, slot: int, position: int | None) -> None:
        before = dict(vars(self))
        entering = [] if position is None else [position]
        self._chosen = [*self._chosen[:slot], *entering, *self._chosen[slot + 1 :]]
        rows = self._rows[: slot + 1], *map(self.pool.products, entering), self._rows[slot + 2 :]
        self._rows = np.vstack(rows)
        if position is None:
            self._solve()
            return
        with suppress(np.linalg.LinAlgError):
            self._solve()
            if np.abs(self._inverse).max() < _SINGULAR:
                return
        # Rounding made a sum of the chosen terms look new.
        vars(self).update(before)
        self.pool = self.pool.without([self.pool.terms[position]])

    def _solve(self) -> None:
        self._projected = None
        system = np.zeros((len(self._rows),) * 2)
        system[:, 1:] = self._rows[:, self._chosen]
        system[0, 0] = 1 - self._pinned
        system[1:, 0] = self._pinned
        self._right = np.append(self.pool.total or 0, self.pool.correlations[self._chosen])
        self._inverse = np.linalg.inv(system)
        self._solution = np.linalg.solve(system, self._right)


def _independent(gram: np.ndarray) -> list[int]:
    """The positions of the vectors that lie outside the span of those before them."""
    factor = np.zeros(gram.shape)
    kept = []
    for k in range(len(gram)):
        column = gram[k:, k] - factor[k:, :k] @ factor[k, :k]
        if column[0] > _IN_SPAN * (1 + gram[k, k]):
            factor[k:, k] = column / np.sqrt(column[0])
            kept.append(k)
    return kept


def free_fit(pool: Pool, terms: Iterable[Term]) -> Selection:
    """Least squares on ``terms`` and a constant, which need not meet the two ends."""
    return Selection(pool.beyond(), terms)


def singles_of(bitmask: int) -> list[Term]:
    """A term for each player in a bitmask."""
    return [Term(1 << player) for player in indices_of(bitmask)]


def players_in(terms: Iterable[Term]) -> int:
    """The bitmask of every player that is in one of ``terms``."""
    return reduce(or_, (each.bitmask for each in terms), 0)


def neighbours(terms: Iterable[Term], players: int) -> set[Term]:
    """The terms of either kind that differ from one of ``terms`` by at most one player."""
    flips = [0, *(1 << k for k in range(players))]
    bitmasks = {each.bitmask ^ flip for each in terms for flip in flips}
    return {term(bitmask, is_or) for bitmask in bitmasks - {0} for is_or in (False, True)}
