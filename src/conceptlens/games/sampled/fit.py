"""Concepts for sampled coalitions, each with its standard error and its stability."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.games.choice.concepts import concepts_of, with_stabilities
from conceptlens.games.choice.evidence import NEGLIGIBLE_ERROR, SLIGHT_ERROR, WORTHWHILE_GAIN
from conceptlens.games.choice.policy import choose
from conceptlens.games.choice.selection import Pool, Term
from conceptlens.games.choice.stability import left_out_rows, stabilities
from conceptlens.games.sampled.ends import beside_end, is_rare, unsettled_ends
from conceptlens.games.sampled.masks import Masks, Smoothed
from conceptlens.games.sampled.sampling import Sampler
from conceptlens.games.sampled.search import Design
from conceptlens.games.sampled.smoother import Smoother
from conceptlens.games.terms import InteractiveConcept

# The share of the sample on which a trial is tested: a conventional size for a validation split.
_TRIAL_SHARE = 0.15
# Several times the usual sample, so that the choice among terms is not left to the draw.
_SMOOTHED_COALITIONS = 8192
# A close fit with so few interactions is the model's own form, which smoothing would only blur.
_FEW_INTERACTIONS = 2


@dataclass(frozen=True)
class Sample:
    """``target`` is v − v(∅) on ``coalitions`` ``(m, n)``; ``total`` is v(N) − v(∅)."""

    coalitions: np.ndarray
    target: np.ndarray
    total: float

    @property
    def variance(self) -> float:
        return float(np.append(self.target, [0, self.total]).var())

    def part(self, rows: slice | np.ndarray) -> "Sample":
        return replace(self, coalitions=self.coalitions[rows], target=self.target[rows])


@dataclass(frozen=True)
class Trial:
    """Terms fitted directly to most of a sample, and their error on its first ``tested`` rows.

    ``unsettled`` holds the ends, True for the full one, near which something large is unexplained.
    ``wide`` holds the weights of the wide terms that the masks beside an end have located.
    """

    terms: list[Term]
    tested: int
    error: float
    is_exact: bool
    is_supported: bool
    unsettled: set[bool]
    wide: dict[Term, float]

    def of_wide(self, coalitions: np.ndarray) -> np.ndarray:
        """The wide terms' sum on coalitions ``(m, n)``."""
        columns = Design(coalitions).columns(list(self.wide))
        return np.asarray(list(self.wide.values()) @ columns)


def try_directly(sample: Sample, *, limit: int, start: Sequence[Term]) -> Trial:
    """A quick fit that tells whether the game is sparse and whether more samples would help."""
    tested = max(int(_TRIAL_SHARE * len(sample.target)), 1)
    rest = sample.part(slice(tested, None))
    selection = choose(Masks(rest.coalitions, rest.target, rest.total, start), limit)
    design = Design(sample.coalitions)
    columns = design.columns(selection.terms)
    weights = dict(zip(selection.terms, selection.weights.tolist(), strict=True))
    residual = sample.target - selection.weights @ columns
    rare = is_rare(columns)
    return Trial(
        selection.terms,
        tested,
        error=float(np.mean(residual[:tested] ** 2)),
        is_exact=bool(np.mean(residual**2) <= NEGLIGIBLE_ERROR * sample.variance),
        is_supported=not rare.any(),
        unsettled=unsettled_ends(sample.coalitions, residual, selection, rare),
        wide={each: weight for each, weight in weights.items() if design.ends.locates(each)},
    )


def fit_sample(
    sample: Sample, trial: Trial, names: Sequence[str], *, limit: int, seed: int
) -> tuple[InteractiveConcept, ...]:
    """Fit the sample itself if that predicts better, and otherwise a smooth model of it."""
    size = len(sample.target)
    left_out = left_out_rows(size, generator(seed, "resamples"))
    # A smooth model would blur a step that only a few masks show.
    smooth = replace(sample, target=sample.target - trial.of_wide(sample.coalitions))
    smoother = _better_smoother(smooth, trial)
    if smoother is None:
        masks = Masks(sample.coalitions, sample.target, sample.total, trial.terms)
        selection = choose(masks, limit)
        parts = (sample.part(np.delete(np.arange(size), rows)) for rows in left_out)
        disturbed = [_pool_of(part, selection.pool.terms) for part in parts]
        error = trial.error
    else:
        ends = {not each.is_or for each in trial.wide}
        drawn = Sampler(len(names), seed + 1).like_fitting(_SMOOTHED_COALITIONS)
        coalitions = np.vstack([drawn, *(beside_end(len(names), is_full=end) for end in ends)])
        targets = smoother.predict(coalitions, left_out) + trial.of_wide(coalitions)
        unseen = _left_out_error(smoother, smooth, size)
        masks = Smoothed(coalitions, targets[0], sample.total, trial.terms, noise=unseen / size)
        selection = choose(masks, limit)
        disturbed = masks.design.pools(selection.pool.terms, targets[1:], sample.total)
        error = selection.error + unseen
    concepts = concepts_of(selection, names, limit, noise=error / size)
    return with_stabilities(concepts, stabilities(selection, masks, disturbed, limit))


def _better_smoother(sample: Sample, trial: Trial) -> Smoother | None:
    if trial.error <= WORTHWHILE_GAIN * sample.variance or np.ptp(sample.target) == 0:
        return None
    interactions = sum(not each.is_single for each in trial.terms)
    if trial.error <= SLIGHT_ERROR * sample.variance and interactions <= _FEW_INTERACTIONS:
        return None
    smoother = Smoother(sample.coalitions, sample.target)
    return smoother if _left_out_error(smoother, sample, trial.tested) < trial.error else None


def _left_out_error(smoother: Smoother, sample: Sample, rows: int) -> float:
    predicted = smoother.left_out[:rows]
    return float(np.mean((predicted - sample.target[: len(predicted)]) ** 2))


def _pool_of(sample: Sample, terms: Sequence[Term]) -> Pool:
    return Design(sample.coalitions).pools(terms, sample.target[None], sample.total)[0]
