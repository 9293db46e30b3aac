"""Spending a budget of evaluations on a game: most to fit concepts, the rest to test them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.games.attribution.indices import player_values
from conceptlens.games.sampled.ends import beside_end, is_rare
from conceptlens.games.sampled.fit import Sample, Trial, fit_sample, try_directly
from conceptlens.games.sampled.sampling import Sampler
from conceptlens.games.terms import InteractiveConcept, concept_sum, expanded, r_squared
from conceptlens.games.transform import full_and_empty

# The two sets of tests and the two ends take a third of this.
SMALLEST_BUDGET = 64
# A mask is near the full input if it keeps this share of the players. The manual states it.
NEAR_FULL = 0.8

# Tests take masks from the fit, so they get just enough for a rough figure at a budget of 1,000:
# 80 masks for the fidelity, and 60 for the correction of the Shapley values.
_UNIFORM_TEST_SHARE = 0.08
_SHAPLEY_TEST_SHARE = 0.06
# A variance from fewer masks says next to nothing.
_FEWEST_TESTS = 10
# The mean of fewer draws adds more noise to the Shapley values than it takes out bias. On games of
# nine players and up to 100 masks, it had three times the error of a regression on all the masks.
_FEWEST_FOR_A_MEAN = 30
_MASKS_FOR_A_SLOPE = 3  # A rule of thumb, for each player of that regression.
# Masks times players. The fit holds them as floats, which is 800 MB.
_MOST_FLAGS = 10**8
# The budget that an error advises: the usual ten observations for each single player, and some for
# the tests and the interactions.
_ADVISED_MASKS_PER_PLAYER = 10
_ADVISED_FURTHER_MASKS = 200
# A trial is tested on a small part of its sample, which below this is too noisy to stop on.
_SMALLEST_STAGE = 600
# The next three are shares of the variance, and conventions that the manual states.
# A fit with less error is good enough to stop on, once it no longer improves.
_GOOD_ENOUGH = 0.01
# A smaller change does not show in a fidelity of three decimals.
_NO_REAL_GAIN = 0.001
# With every place for a concept taken, their number limits the fit more than the sample does.
_SMALL_GAIN = 0.03
# No standard error is under this share of the largest score, since solving the fit rounds.
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False, kw_only=True)
class Sampling:
    """The masks that were evaluated, and how well the concepts predict those held out of the fit.

    Attributes:
        coalitions: ``(m, n)``: every mask that was evaluated.
        values: ``(m,)``: the score of each mask.
        held_out: ``(m,)``: true for the masks that the fit never saw.
        uniform_tests: how many of the first held-out masks were drawn uniformly; 0 if unknown.
        local_fidelity: R² on the held-out masks that keep at least 80% of the players. It can be
            far below 0 if the score hardly changes among those masks.
        local_error: the root-mean-square error on the same masks.
        shapley: ``(n,)``: estimates of the game's Shapley values, unbiased from 500 masks up.
        shapley_errors: ``(n,)``: the standard errors of those estimates.
        is_estimated: whether the ``values`` that were fitted are estimates, and only the held-out
            ones are the model's own.
    """

    coalitions: np.ndarray
    values: np.ndarray
    held_out: np.ndarray
    local_fidelity: float
    local_error: float
    shapley: np.ndarray
    shapley_errors: np.ndarray
    uniform_tests: int = 0
    is_estimated: bool = False


@dataclass(frozen=True)
class Estimate:
    """``fidelity`` is R² on uniform masks that the fit never saw."""

    concepts: tuple[InteractiveConcept, ...]
    fidelity: float
    sampling: Sampling


def check_budget(budget: int, players: int) -> None:
    """Refuse a budget that could not support any fit, or whose masks would not fit in memory."""
    if min(budget, 1 << players) * players > _MOST_FLAGS:
        raise ConceptLensError(
            f"A budget of {budget:,} evaluations is too large for {players:,} players. "
            f"Give at most {_MOST_FLAGS // players:,}."
        )
    least = max(SMALLEST_BUDGET, players // 2)
    if budget < least:
        advised = _ADVISED_MASKS_PER_PLAYER * players + _ADVISED_FURTHER_MASKS
        remedy = f"at least {least}, and {advised:,} or more for a useful answer"
        if 1 << players <= 2 * least:
            remedy = f"{1 << players}, which covers every mask"
        raise ConceptLensError(
            f"A budget of {budget} evaluations is too small for {players} players. Give {remedy}."
        )


def estimate(
    run: Callable[[np.ndarray], np.ndarray],
    names: Sequence[str],
    *,
    budget: int,
    limit: int,
    seed: int,
    known: np.ndarray | None = None,
) -> Estimate:
    """Fit at most ``limit`` concepts from at most ``budget`` evaluations, the two ends included.

    ``run`` scores new coalitions and returns all scores so far: v(N), v(∅), then the others in the
    order run. The sample is doubled twice, unless a smaller one already settles the fit. Where
    something large happens only near an end, every mask beside that end is run. The ``known``
    coalitions have been paid for already, and join the sample.
    """
    n = len(names)
    budget = min(budget, 1 << n)
    sampler = Sampler(n, seed)
    # Drawn first, so that the masks for fitting avoid them.
    draws = sampler.for_shapley(max(int(_SHAPLEY_TEST_SHARE * budget), _FEWEST_TESTS))
    extremes, drawn = np.unique(draws, axis=0, return_inverse=True)
    uniform = sampler.uniform(max(int(_UNIFORM_TEST_SHARE * budget), _FEWEST_TESTS))
    tests = np.vstack([uniform, extremes])
    record = _Record(run, tests)
    if known is not None:
        record.add(sampler.unused(known))
    trial = _sample_in_stages(record, sampler, available=budget - 2 - len(tests), limit=limit)
    concepts: tuple[InteractiveConcept, ...] = ()
    if trial is not None:
        concepts = fit_sample(record.sample, trial, names, limit=limit, seed=seed)

    scores = record.scores
    test_rows = slice(2, 2 + len(tests))
    unseen = record.held_out[test_rows]
    truth = scores[test_rows]
    predicted = concept_sum(scores[1], concepts, tests)
    residual_of_draws = (truth - predicted)[len(uniform) :][drawn.ravel()]
    correction, errors = _shapley_of_residual(draws, residual_of_draws)
    if len(draws) < _FEWEST_FOR_A_MEAN and len(scores) > _MASKS_FOR_A_SLOPE * n:
        residual = scores - concept_sum(scores[1], concepts, record.coalitions)
        correction, errors = _shapley_by_regression(record.coalitions[2:], residual[2:])
    misplaced = _misplaced(concepts, record.sample, record.probed_ends)
    least_error = max(misplaced, _ROUNDING * np.abs(scores).max())
    sampling = Sampling(
        coalitions=record.coalitions,
        values=scores,
        held_out=record.held_out,
        **near_the_full_input(tests[unseen], truth[unseen], predicted[unseen]),
        shapley=player_values(expanded(concepts), n, "SV") + correction,
        shapley_errors=errors.clip(min=least_error),
        uniform_tests=int(unseen[: len(uniform)].sum()),
    )
    typical = np.flatnonzero(unseen[: len(uniform)])
    fidelity = r_squared(truth[typical], predicted[typical])
    if np.isnan(fidelity):  # The uniform masks all scored alike, so they set no scale.
        fidelity = float(1 - np.mean((truth - predicted)[unseen] ** 2) / scores.var())
    return Estimate(concepts, fidelity, sampling)


class _Record:
    """The masks so far: the full one, the empty one, those held out, then those for fitting."""

    def __init__(self, run: Callable[[np.ndarray], np.ndarray], tests: np.ndarray) -> None:
        self._run = run
        self.scores = np.zeros(2)
        self.spent = 0
        # True stands for the full end.
        self.probed_ends: set[bool] = set()
        self.coalitions = np.vstack([full_and_empty(tests.shape[1]), tests])
        self.held_out = np.arange(len(self.coalitions)) >= 2
        self._released: set[bytes] = set()

    def add(self, coalitions: np.ndarray) -> None:
        self.coalitions = np.vstack([self.coalitions, coalitions])
        self.held_out = np.pad(self.held_out, (0, len(coalitions)))
        self.spent += len(coalitions)
        if len(self.coalitions) > len(self.scores):
            self.scores = self._run(self.coalitions[len(self.scores) :])

    def release(self, coalitions: np.ndarray) -> None:
        """Let the fit see these masks, even if they were drawn to test it."""
        self._released.update(map(bytes, coalitions))
        self.held_out &= [bytes(row) not in self._released for row in self.coalitions]

    @property
    def sample(self) -> Sample:
        # Released masks go last, since a trial leaves out the first rows.
        rows = np.flatnonzero(~self.held_out)[2:]
        is_late = [bytes(row) in self._released for row in self.coalitions[rows]]
        rows = rows[np.argsort(is_late, kind="stable")]
        full, empty = self.scores[:2]
        return Sample(self.coalitions[rows], self.scores[rows] - empty, full - empty)


def _sample_in_stages(
    record: _Record, sampler: Sampler, *, available: int, limit: int
) -> Trial | None:
    """Run up to ``available`` masks for fitting. The last trial; None if all scored alike."""
    n = record.coalitions.shape[1]
    last = available - _kept_for_ends(n, available)
    stages = [size for size in (available // 4, available // 2) if _SMALLEST_STAGE <= size < last]
    trial = None
    for size in (*stages, last):
        record.add(sampler.for_fitting(max(size - record.spent, 0)))
        if record.sample.variance == 0:
            return trial
        earlier = trial
        trial = try_directly(record.sample, limit=limit, start=earlier.terms if earlier else ())
        while trial.unsettled - record.probed_ends and record.spent + n <= available:
            is_full = max(trial.unsettled - record.probed_ends)
            probes = beside_end(n, is_full=is_full)
            record.add(sampler.unused(probes))
            record.release(probes)
            record.probed_ends.add(is_full)
            trial = try_directly(record.sample, limit=limit, start=trial.terms)
        if size < last and _is_settled(earlier, trial, record.sample.variance, limit):
            return trial
    record.add(sampler.for_fitting(max(available - record.spent, 0)))
    return trial


def _kept_for_ends(players: int, available: int) -> int:
    """The masks that the last trial leaves, so that those beside the ends can follow it.

    Both ends may take a third of the masks, and one end half of them.
    """
    if 2 * players <= available / 3:
        return 2 * players
    return players if players <= available / 2 else 0


def _misplaced(concepts: Sequence[InteractiveConcept], sample: Sample, probed: set[bool]) -> float:
    """Half a player's part of a concept that fires too seldom to tell who belongs to it."""
    parts = (
        abs(each.effect) / len(each.indices) / 2
        for each in concepts
        if not each.shares
        and (each.kind == "and") not in probed
        and is_rare(each.is_active(sample.coalitions))
    )
    return max(parts, default=0.0)


def near_the_full_input(
    masks: np.ndarray, truth: np.ndarray, predicted: np.ndarray
) -> dict[str, Any]:
    """The ``local_fidelity`` and ``local_error`` of a ``Sampling``, from its held-out masks."""
    sizes = masks.sum(axis=1)
    near = sizes >= min(NEAR_FULL * masks.shape[1], sizes.max())
    return {
        "local_fidelity": r_squared(truth[near], predicted[near]),
        "local_error": float(np.sqrt(np.mean((truth - predicted)[near] ** 2))),
    }


def _is_settled(earlier: Trial | None, trial: Trial, variance: float, limit: int) -> bool:
    """Whether more masks would not help: the fit is exact, or doubling them has gained little."""
    if trial.is_exact or earlier is None:
        return trial.is_exact and trial.is_supported
    gain = (earlier.error - trial.error) / variance
    if trial.error < _GOOD_ENOUGH * variance:
        return abs(gain) < _NO_REAL_GAIN and trial.is_supported
    return len(trial.terms) >= limit and gain < _SMALL_GAIN


def _shapley_of_residual(draws: np.ndarray, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """φₖ = 2·Hₙ₋₁·E[r(S)·(zₖ − |S|/n)] over Shapley-kernel draws, as r is 0 at both ends."""
    harmonic = np.sum(1 / np.arange(1, draws.shape[1]))
    terms = 2 * harmonic * residual[:, None] * (draws - draws.mean(axis=1, keepdims=True))
    # Few draws near an end set a given player apart, so its own scatter can be far too small.
    variances = terms.var(axis=0, ddof=1)
    return terms.mean(axis=0), np.sqrt(variances.clip(min=variances.mean()) / len(draws))


def _shapley_by_regression(
    coalitions: np.ndarray, residual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """KernelSHAP (Lundberg and Lee, 2017), with each size's weight shared among its masks.

    The errors are the jackknife's, each at least the mean, as few masks set a given player apart.
    """
    n = coalitions.shape[1]
    sizes = coalitions.sum(axis=1)
    roots = (sizes * (n - sizes) * np.bincount(sizes)[sizes]) ** -0.5
    design = roots[:, None] * (coalitions - sizes[:, None] / n)
    inverse = np.linalg.pinv(design, rcond=_ROUNDING)
    values = inverse @ (roots * residual)
    leverages = np.einsum("ip,pi->i", design, inverse)
    left_out = (roots * residual - design @ values) / np.maximum(1 - leverages, _ROUNDING)
    variances = inverse**2 @ left_out**2
    return values, np.sqrt(variances.clip(min=variances.mean()))
