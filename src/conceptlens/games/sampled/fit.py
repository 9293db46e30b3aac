"""Concepts for sampled coalitions, each with its standard error and its stability."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.games.exact_fit import NEGLIGIBLE, WORTHWHILE
from conceptlens.games.sampled.sampling import Sampler
from conceptlens.games.sampled.search import Design, search
from conceptlens.games.sampled.smoother import Smoother
from conceptlens.games.selection import Pool, Selection, Term, strongest_first
from conceptlens.games.terms import InteractiveConcept

_RESAMPLES = 10
_DROPPED_SHARE = 1 / 3
_TRIAL_SHARE = 0.15
_SMOOTHED_COALITIONS = 8192
# A term that changes on fewer samples than this is not pinned down by them.
_LEAST_SUPPORT = 30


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
    """Terms fitted directly to most of a sample, and their error on its first ``tested`` rows."""

    terms: list[Term]
    tested: int
    error: float
    is_exact: bool
    is_supported: bool


def try_directly(sample: Sample, *, limit: int, start: Sequence[Term] = ()) -> Trial:
    """A quick fit that tells whether the game is sparse and whether more samples would help."""
    tested = max(int(_TRIAL_SHARE * len(sample.target)), 1)
    selection = _directly(sample.part(slice(tested, None)), limit, start)
    columns = Design(sample.coalitions).columns(selection.terms)
    errors = (sample.target - selection.weights @ columns) ** 2
    fired = columns.sum(axis=1)
    supported = np.minimum(fired, len(errors) - fired).min() >= _LEAST_SUPPORT
    is_exact = errors.mean() <= NEGLIGIBLE * sample.variance
    error = float(errors[:tested].mean())
    return Trial(selection.terms, tested, error, bool(is_exact), bool(supported))


def fit_sample(
    sample: Sample, trial: Trial, names: Sequence[str], *, limit: int, seed: int
) -> tuple[InteractiveConcept, ...]:
    """Fit the sample itself if that predicts better, and otherwise a smooth model of it."""
    size, rng = len(sample.target), generator(seed, "resamples")
    dropped = [rng.permutation(size)[: int(_DROPPED_SHARE * size)] for _ in range(_RESAMPLES)]
    smoother = _better_smoother(sample, trial)
    if smoother is None:
        selection = _directly(sample, limit, trial.terms)
        price = _price(sample, selection.error)
        kept = (sample.part(np.setdiff1d(np.arange(size), rows)) for rows in dropped)
        pools = [_pool_of(part, selection.pool.terms) for part in kept]
        noise = trial.error
    else:
        coalitions = Sampler(len(names), seed + 1).like_fitting(_SMOOTHED_COALITIONS)
        design, targets = Design(coalitions), smoother.predict(coalitions, dropped)
        price = WORTHWHILE * float(targets[0].var()) / 2
        selection = search(
            design,
            targets[0],
            sample.total,
            limit=limit,
            penalty=lambda _: price,
            start=trial.terms,
        )
        pools = design.pools(selection.pool.terms, targets[1:], sample.total)
        noise = selection.error + _left_out_error(smoother, sample, size)
    reappearances = Counter(each for pool in pools for each in _chosen_anew(pool, limit, price))
    errors = np.sqrt(noise * selection.variances() / size)
    return strongest_first(
        replace(
            each.concept(weight, names),
            standard_error=float(error),
            stability=reappearances[each] / _RESAMPLES,
        )
        for each, weight, error in zip(selection.terms, selection.weights, errors, strict=True)
        if weight != 0
    )


def _directly(sample: Sample, limit: int, start: Sequence[Term]) -> Selection:
    design = Design(sample.coalitions)
    selection = search(
        design,
        sample.target,
        sample.total,
        limit=limit,
        penalty=lambda error: _price(sample, error, exact=True),
        start=start,
    )
    selection.improve(limit=limit, penalty=_price(sample, selection.error))
    return selection


def _price(sample: Sample, error: float, *, exact: bool = False) -> float:
    """A term must beat what the best of all the candidates would gain from noise alone."""
    size, players = sample.coalitions.shape
    by_chance = 2 * np.log(10 * players) * error / size
    could_be_exact = exact or error <= NEGLIGIBLE * sample.variance
    return float(max(by_chance, (NEGLIGIBLE if could_be_exact else WORTHWHILE) * sample.variance))


def _better_smoother(sample: Sample, trial: Trial) -> Smoother | None:
    if trial.error <= WORTHWHILE * sample.variance or np.ptp(sample.target) == 0:
        return None
    smoother = Smoother(sample.coalitions, sample.target)
    return smoother if _left_out_error(smoother, sample, trial.tested) < trial.error else None


def _left_out_error(smoother: Smoother, sample: Sample, rows: int) -> float:
    predicted = smoother.left_out[:rows]
    return float(np.mean((predicted - sample.target[: len(predicted)]) ** 2))


def _pool_of(sample: Sample, terms: Sequence[Term]) -> Pool:
    return Design(sample.coalitions).pools(terms, sample.target[None], sample.total)[0]


def _chosen_anew(pool: Pool, limit: int, price: float) -> list[Term]:
    selection = Selection(pool)
    selection.improve(limit=limit, penalty=price)
    return selection.expressed()
