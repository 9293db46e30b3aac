"""A game that is a mean over reference rows, from a few masks for each of those rows.

A walk starts at one reference row and brings in the players one by one, in a random order. Each
reference row has orders of its own, so their errors cancel in the mean. Running the same masks on
all the rows would need many times the passes for the same error.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.games.attribution.sparse import SparseDividends
from conceptlens.games.choice.concepts import concepts_of
from conceptlens.games.choice.policy import choose
from conceptlens.games.fitted import Fitted, Roster
from conceptlens.games.sampled.estimate import NEAR_FULL, Estimate, Sampling, near_the_full_input
from conceptlens.games.sampled.fit import Sample
from conceptlens.games.sampled.masks import Masks
from conceptlens.games.sampled.sampling import Sampler
from conceptlens.games.terms import InteractiveConcept, concept_sum, r_squared
from conceptlens.games.transform import full_and_empty

# Each order is also walked backwards, which makes up exactly for interactions of two players.
_ORDERS = 200  # In all. The tables benchmark shows the error that it leaves.
_FEWEST_ORDERS_OF_A_ROW = 2  # For a standard error.
# Masks that test the concepts. Each is run on all the reference's rows, so they are few.
_UNIFORM_TESTS = 16
_TESTS_NEAR_FULL = 4
_FITTED_MASKS = 4096  # As many as a model's default budget.
_STANDARD_ERRORS = 3  # By which a pair must differ from zero.

# From coalitions ``(m, n)`` and the number of a reference row for each, to scores ``(m,)``.
PairScores = Callable[[np.ndarray, np.ndarray], np.ndarray]


def passes_of_walks(players: int, rows: int) -> int:
    """The most that ``Walks.taken`` asks for."""
    return rows * (2 * _orders_of_a_row(rows) * players + _UNIFORM_TESTS + _TESTS_NEAR_FULL)


def _orders_of_a_row(rows: int) -> int:
    return max(math.ceil(_ORDERS / rows), _FEWEST_ORDERS_OF_A_ROW)


@dataclass(frozen=True, eq=False, kw_only=True)
class Walks:
    """Among the n active players.

    Attributes:
        ranks: ``(rows, orders, 2, n)``, the step at which each player comes in, both ways.
        scores: ``(rows, orders, 2, n + 1)``, before the first step and after each.
        tests: ``(t, n)``, masks whose ``tested`` ``(t,)`` scores are means over all the rows.
    """

    ranks: np.ndarray
    scores: np.ndarray
    tests: np.ndarray
    tested: np.ndarray

    @classmethod
    def taken(cls, score: PairScores, players: int, rows: int, seed: int) -> Self:
        rng = generator(seed, "walks")
        steps = np.arange(players, dtype=np.min_scalar_type(players))
        forwards = rng.permuted(np.tile(steps, (rows, _orders_of_a_row(rows), 1)), axis=2)
        ranks = np.stack([forwards, players - 1 - forwards], axis=2)
        walked = _masks(ranks).reshape(rows, -1, players)
        kept = min(math.ceil(NEAR_FULL * players), players - 1)
        near_full = rng.permuted(np.tile(steps < kept, (_TESTS_NEAR_FULL, 1)), axis=1)
        tests = np.vstack([Sampler(players, seed).uniform(_UNIFORM_TESTS), near_full])
        masks = np.hstack([walked, np.broadcast_to(tests, (rows, *tests.shape))])
        numbers = np.repeat(np.arange(rows), masks.shape[1])
        scores = score(masks.reshape(-1, players), numbers).reshape(rows, -1)
        return cls(
            ranks=ranks,
            scores=scores[:, : -len(tests)].reshape(*ranks.shape[:3], players + 1),
            tests=tests,
            tested=scores[:, -len(tests) :].mean(axis=0),
        )

    @property
    def shapley(self) -> np.ndarray:
        """``(n,)``: unbiased, and they add up to the score less the intercept."""
        return np.asarray(self._gains().mean(axis=(0, 1, 2)))

    def dividends(self) -> SparseDividends:
        """Estimates for the single players, and for the pairs that stand out from the noise.

        What a player gains forwards less what it gains backwards is, up to order two, the sum of
        its pairs' dividends, with a plus for those that came before it. That is a regression.
        """
        n = self.ranks.shape[-1]
        gains = self._gains().reshape(-1, 2, n)
        ranks = self.ranks[:, :, 0].reshape(-1, n).astype(int)
        pairs, variances = np.zeros((2, n, n))
        for player in range(n) if len(ranks) > n else ():
            design = np.sign(ranks[:, [player]] - ranks)
            differences = gains[:, 0, player] - gains[:, 1, player]
            inverse = np.linalg.pinv(design.T @ design, hermitian=True)
            pairs[player] = inverse @ (differences @ design)
            noise = np.square(differences - design @ pairs[player]).sum() / (len(ranks) - n + 1)
            variances[player] = noise * inverse.diagonal()
        errors = (np.sqrt(variances) + np.sqrt(variances.T)) / 2
        pairs = (pairs + pairs.T) / 2
        pairs *= np.abs(pairs) > _STANDARD_ERRORS * errors
        found = np.argwhere(np.triu(pairs, 1))
        singles = np.column_stack([np.arange(n), np.full(n, -1)])
        values = np.r_[self.shapley - pairs.sum(axis=1) / 2, pairs[*found.T]]
        return SparseDividends(np.vstack([singles, found]), values)

    def fitted(self, roster: Roster, *, limit: int, seed: int) -> Fitted:
        """The concepts are fitted to the sums of ``dividends``, and tested on true values.

        The walks' own scores each come from one reference row, whose traits a fit would take for
        interactions of many players.
        """
        n = len(roster.active)
        full, empty = self.scores[..., -1].mean(), self.scores[..., 0].mean()
        masks = Sampler(n, seed).like_fitting(_FITTED_MASKS)
        masks = masks[masks.any(axis=1) & ~masks.all(axis=1)]
        sample = Sample(masks, self.dividends().sums(masks), full - empty)
        concepts: tuple[InteractiveConcept, ...] = ()
        if sample.variance > 0:
            selection = choose(Masks(masks, sample.target, sample.total, ()), limit)
            concepts = concepts_of(selection, roster.names, limit)
        predicted = concept_sum(empty, concepts, self.tests)
        by_order = self._gains().mean(axis=2)
        rows, orders, _ = by_order.shape
        sampling = Sampling(
            coalitions=np.vstack([full_and_empty(n), self.tests, sample.coalitions]),
            values=np.r_[full, empty, self.tested, empty + sample.target],
            held_out=np.repeat([False, True, False], [2, len(self.tests), len(masks)]),
            **near_the_full_input(self.tests, self.tested, predicted),
            shapley=self.shapley,
            shapley_errors=np.sqrt(by_order.var(axis=1, ddof=1).sum(axis=0) / orders) / rows,
            uniform_tests=_UNIFORM_TESTS,
            is_estimated=True,
        )
        fidelity = r_squared(self.tested[:_UNIFORM_TESTS], predicted[:_UNIFORM_TESTS])
        return Fitted.to_sample(Estimate(concepts, fidelity, sampling), roster)

    def _gains(self) -> np.ndarray:
        """What each player adds as it comes in, in the shape of ``ranks``."""
        return np.take_along_axis(np.diff(self.scores), self.ranks.astype(np.intp), axis=-1)


def _masks(ranks: np.ndarray) -> np.ndarray:
    """Boolean ``(..., n + 1, n)``: who is present before each step, and after the last."""
    return ranks[..., None, :] < np.arange(ranks.shape[-1] + 1)[:, None]
