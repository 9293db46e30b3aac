"""Spending a budget of evaluations on a game: most to fit concepts, the rest to test them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.games.indices import player_values
from conceptlens.games.sampled.fit import Sample, Trial, fit_sample, try_directly
from conceptlens.games.sampled.sampling import Sampler
from conceptlens.games.terms import InteractiveConcept, concept_sum, expanded, r_squared
from conceptlens.games.transform import full_and_empty

SMALLEST_BUDGET = 64

_UNIFORM_TEST_SHARE = 0.08
_SHAPLEY_TEST_SHARE = 0.06
_FEWEST_TESTS = 10
_MOST_FLAGS = 10**8
_SMALLEST_STAGE = 600
_GOOD_ENOUGH = 0.01
_NO_REAL_GAIN = 0.001
# With every place for a concept taken, their number limits the fit more than the sample does.
_SMALL_GAIN = 0.03
NEAR_FULL = 0.8


@dataclass(frozen=True, eq=False, kw_only=True)
class Sampling:
    """The masks that were run, and what those that the fit never saw say of it.

    Attributes:
        coalitions, values: every mask that was run ``(m, n)``, and its score ``(m,)``.
        held_out: ``(m,)``, true for the masks that the fit never saw.
        local_fidelity, local_error: R² and root-mean-square error on the held-out masks that keep
            at least 80% of the players. The R² can be far below 0 where the model is nearly flat.
        shapley, shapley_errors: unbiased estimates ``(n,)`` of the game's Shapley values, and
            their standard errors.
    """

    coalitions: np.ndarray
    values: np.ndarray
    held_out: np.ndarray
    local_fidelity: float
    local_error: float
    shapley: np.ndarray
    shapley_errors: np.ndarray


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
        remedy = f"at least {least}, and {10 * players + 200:,} or more for a useful answer"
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
) -> Estimate:
    """Fit at most ``limit`` concepts from at most ``budget`` evaluations, the two ends included.

    ``run`` scores new coalitions and returns all scores so far: v(N), v(∅), then the others in the
    order run. The sample is doubled twice, unless a smaller one already settles the fit.
    """
    n, budget = len(names), min(budget, 1 << len(names))
    sampler = Sampler(n, seed)
    # Drawn first, so that the masks for fitting avoid them.
    draws = sampler.for_shapley(max(int(_SHAPLEY_TEST_SHARE * budget), _FEWEST_TESTS))
    extremes, drawn = np.unique(draws, axis=0, return_inverse=True)
    uniform = sampler.uniform(max(int(_UNIFORM_TEST_SHARE * budget), _FEWEST_TESTS))
    tests = np.vstack([uniform, extremes])
    available = budget - 2 - len(tests)

    fitted, trial = np.empty((0, n), dtype=bool), None
    for size in (available // 4, available // 2, available):
        if size < min(_SMALLEST_STAGE, available):
            continue
        new = sampler.for_fitting(size - len(fitted))
        scores = run(new if len(fitted) else np.vstack([tests, new]))
        fitted = np.vstack([fitted, new])
        sample = Sample(fitted, scores[2 + len(tests) :] - scores[1], scores[0] - scores[1])
        if sample.variance == 0:
            break
        earlier, trial = (
            trial,
            try_directly(sample, limit=limit, start=trial.terms if trial else ()),
        )
        if _is_settled(earlier, trial, sample.variance, limit):
            break
    concepts = () if trial is None else fit_sample(sample, trial, names, limit=limit, seed=seed)

    truth, predicted = scores[2 : 2 + len(tests)], concept_sum(scores[1], concepts, tests)
    sizes = tests.sum(axis=1)
    near = sizes >= min(NEAR_FULL * n, sizes.max())
    correction, errors = _shapley_of_residual(
        draws, (truth - predicted)[len(uniform) :][drawn.ravel()]
    )
    sampling = Sampling(
        coalitions=np.vstack([full_and_empty(n), tests, fitted]),
        values=scores,
        held_out=np.repeat([False, True, False], [2, len(tests), len(fitted)]),
        local_fidelity=r_squared(truth[near], predicted[near]),
        local_error=float(np.sqrt(np.mean((truth - predicted)[near] ** 2))),
        shapley=player_values(expanded(concepts), n, "SV") + correction,
        shapley_errors=errors,
    )
    fidelity = r_squared(truth[: len(uniform)], predicted[: len(uniform)])
    if np.isnan(fidelity):  # The uniform masks all scored alike, so they set no scale.
        fidelity = float(1 - np.mean((truth - predicted) ** 2) / scores.var())
    return Estimate(concepts, fidelity, sampling)


def _is_settled(earlier: Trial | None, trial: Trial, variance: float, limit: int) -> bool:
    """Whether more masks would not help: the fit is exact, or doubling them has gained little."""
    if trial.is_exact or earlier is None:
        return trial.is_exact and trial.is_supported
    gain = (earlier.error - trial.error) / variance
    if trial.error < _GOOD_ENOUGH * variance:
        return abs(gain) < _NO_REAL_GAIN and trial.is_supported
    return len(trial.terms) == limit and gain < _SMALL_GAIN


def _shapley_of_residual(draws: np.ndarray, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """φₖ = 2·Hₙ₋₁·E[r(S)·(zₖ − |S|/n)] over Shapley-kernel draws, as r is 0 at both ends."""
    harmonic = np.sum(1 / np.arange(1, draws.shape[1]))
    terms = 2 * harmonic * residual[:, None] * (draws - draws.mean(axis=1, keepdims=True))
    return terms.mean(axis=0), terms.std(axis=0, ddof=1) / np.sqrt(len(draws))
