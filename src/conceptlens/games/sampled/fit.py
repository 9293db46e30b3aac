"""Concepts for sampled coalitions, each with its standard error and its stability."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.games.choice.evidence import NEGLIGIBLE, SLIGHT, WORTHWHILE
from conceptlens.games.choice.policy import choose, within_limit
from conceptlens.games.choice.selection import Pool, Selection, Term, free_fit
from conceptlens.games.sampled.ends import beside_end, is_rare, unsettled_ends
from conceptlens.games.sampled.masks import Masks, Smoothed
from conceptlens.games.sampled.sampling import Sampler
from conceptlens.games.sampled.search import Design
from conceptlens.games.sampled.smoother import Smoother
from conceptlens.games.terms import InteractiveConcept

_RESAMPLES = 10
_DROPPED_SHARE = 1 / 3
_TRIAL_SHARE = 0.15
_SMOOTHED_COALITIONS = 8192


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
        return np.asarray([*self.wide.values()] @ Design(coalitions).columns([*self.wide]))


def try_directly(sample: Sample, *, limit: int, start: Sequence[Term]) -> Trial:
    """A quick fit that tells whether the game is sparse and whether more samples would help."""
    tested = max(int(_TRIAL_SHARE * len(sample.target)), 1)
    rest = sample.part(slice(tested, None))
    selection = choose(Masks(rest.coalitions, rest.target, rest.total, start), limit)
    design = Design(sample.coalitions)
    columns, weights = design.columns(selection.terms), selection.weights.tolist()
    residual, rare = sample.target - selection.weights @ columns, is_rare(columns)
    return Trial(
        selection.terms,
        tested,
        error=float(np.mean(residual[:tested] ** 2)),
        is_exact=bool(np.mean(residual**2) <= NEGLIGIBLE * sample.variance),
        is_supported=not rare.any(),
        unsettled=unsettled_ends(sample.coalitions, residual, selection, rare),
        wide={
            t: w for t, w in zip(selection.terms, weights, strict=True) if design.ends.locates(t)
        },
    )


def fit_sample(
    sample: Sample, trial: Trial, names: Sequence[str], *, limit: int, seed: int
) -> tuple[InteractiveConcept, ...]:
    """Fit the sample itself if that predicts better, and otherwise a smooth model of it."""
    size, rng = len(sample.target), generator(seed, "resamples")
    dropped = [rng.permutation(size)[: int(_DROPPED_SHARE * size)] for _ in range(_RESAMPLES)]
    # A smooth model would blur a step that only a few masks show.
    smooth = replace(sample, target=sample.target - trial.of_wide(sample.coalitions))
    smoother = _better_smoother(smooth, trial)
    if smoother is None:
        masks = Masks(sample.coalitions, sample.target, sample.total, trial.terms)
        selection = choose(masks, limit)
        kept = (sample.part(np.setdiff1d(np.arange(size), rows)) for rows in dropped)
        pools = [_pool_of(part, selection.pool.terms) for part in kept]
        noise = trial.error
    else:
        ends = {not each.is_or for each in trial.wide}
        drawn = Sampler(len(names), seed + 1).like_fitting(_SMOOTHED_COALITIONS)
        coalitions = np.vstack([drawn, *(beside_end(len(names), is_full=end) for end in ends)])
        targets = smoother.predict(coalitions, dropped) + trial.of_wide(coalitions)
        unseen = _left_out_error(smoother, smooth, size)
        masks = Smoothed(coalitions, targets[0], sample.total, trial.terms, noise=unseen / size)
        selection = choose(masks, limit)
        pools = masks.design.pools(selection.pool.terms, targets[1:], sample.total)
        noise = selection.error + unseen
    reappearances = Counter(
        each for pool in pools for each in _chosen_anew(pool, selection, masks, limit)
    )
    errors = np.sqrt(noise * selection.variances() / size)
    concepts = [
        replace(
            each.concept(weight, names),
            standard_error=float(error),
            stability=reappearances[each] / _RESAMPLES,
        )
        for each, weight, error in zip(selection.terms, selection.weights, errors, strict=True)
    ]

    def with_doubts(others: InteractiveConcept) -> InteractiveConcept:
        summed = {Term(1 << k) for k in others.indices}
        which = np.array([each in summed for each in selection.terms])
        counts = [reappearances[each] for each in summed]
        error = float(np.sqrt(noise * selection.variance_of_sum(which) / size))
        return replace(others, standard_error=error, stability=float(np.mean(counts)) / _RESAMPLES)

    return tuple(with_doubts(c) if c.shares else c for c in within_limit(concepts, limit))


def _better_smoother(sample: Sample, trial: Trial) -> Smoother | None:
    if trial.error <= WORTHWHILE * sample.variance or np.ptp(sample.target) == 0:
        return None
    if trial.error <= SLIGHT * sample.variance and sum(not t.is_single for t in trial.terms) <= 2:
        return None
    smoother = Smoother(sample.coalitions, sample.target)
    return smoother if _left_out_error(smoother, sample, trial.tested) < trial.error else None


def _left_out_error(smoother: Smoother, sample: Sample, rows: int) -> float:
    predicted = smoother.left_out[:rows]
    return float(np.mean((predicted - sample.target[: len(predicted)]) ** 2))


def _pool_of(sample: Sample, terms: Sequence[Term]) -> Pool:
    return Design(sample.coalitions).pools(terms, sample.target[None], sample.total)[0]


def _chosen_anew(pool: Pool, first: Selection, masks: Masks, limit: int) -> list[Term]:
    """The terms that a refit holds, among those that ``first`` could choose from."""
    pool, price = pool.without(first.pool.banned), masks.price(first.error)
    if len(first.terms) <= limit:
        selection = Selection(pool)
        selection.improve(limit=limit, penalty=price)
        return selection.expressed()
    singles = [each for each in first.terms if each.is_single]
    selection = Selection(pool.beyond(singles))
    selection.improve(limit=len(first.terms) - len(singles), penalty=price)
    fit = free_fit(pool, first.terms)
    firm = compress(fit.terms, fit.losses() > masks.chance(first.error))
    return [*(each for each in firm if each.is_single), *set(selection.expressed()) - {*singles}]
