"""One checkpoint's metrics by order, with their spread and their bootstrap intervals."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.interactions.study.metrics import (
    Dividends,
    concept_metrics,
    order_means,
    order_sums,
    ratio,
)
from conceptlens.interactions.study.result import HISTOGRAM_BINS, METRICS

_RESAMPLES = 200
_VALUES_AT_ONCE = 2**20
_CURVE_POINTS = 4095


@dataclass(frozen=True)
class Summary:
    """The fields of ``Study`` for one checkpoint."""

    by_order: dict[str, np.ndarray]
    by_concept: dict[str, np.ndarray]
    by_sample: dict[str, np.ndarray]
    histogram: np.ndarray
    curve: np.ndarray


def summarise(
    read: Callable[[int], Dividends],
    classes: Sequence[np.ndarray],
    sizes: np.ndarray,
    *,
    skipped: Sequence[str],
    seed: int,
) -> Summary:
    """``read(k)`` gives sample k, of ``sizes[k]`` players; ``classes`` lists each one's samples."""
    width, weights = int(sizes.max()), _resample_weights(classes, len(sizes), seed)
    rows, histogram, curve = (
        [],
        np.zeros(HISTOGRAM_BINS),
        np.zeros(min(2**width - 1, _CURVE_POINTS)),
    )
    for index in range(len(sizes)):
        sample = read(index)
        rows.append(sample.by_order(width))
        shares = np.sort(sample.terms["strength"][1:])[::-1]
        shares /= shares[0] or 1
        histogram += np.histogram(shares, HISTOGRAM_BINS, (0, 1))[0] / len(shares)
        curve += np.interp(np.linspace(0, 1, len(curve)), np.linspace(0, 1, len(shares)), shares)
    by_sample = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    resampled = {
        name: ratio(weights @ np.nan_to_num(values), weights @ np.isfinite(values))
        for name, values in by_sample.items()
    }
    if "variance" in resampled:
        resampled["stability"] = ratio(
            resampled["mean"], np.sqrt(resampled["variance"]), resampled["floor"]
        )
    by_concept: dict[str, np.ndarray] = {}
    if sizes.min() == width:
        by_concept, by_resample = _over_concepts(read, classes, weights, width)
        resampled = by_resample | resampled
    has_order = sizes[:, None] > np.arange(width)
    undefined = {"similarity": (np.isnan(by_sample["similarity"]) & has_order).sum(axis=0)}
    by_order = {"floor": resampled["floor"][0]}
    for name in METRICS:
        if name not in skipped and name in resampled:
            by_order |= _columns(name, resampled[name], by_concept.get(name), undefined.get(name))
    by_concept = {name: values for name, values in by_concept.items() if name not in skipped}
    return Summary(by_order, by_concept, by_sample, histogram / len(sizes), curve / len(sizes))


def _resample_weights(classes: Sequence[np.ndarray], samples: int, seed: int) -> np.ndarray:
    """Row 0 is the sample itself. The others are Rubin's bootstrap, class by class.

    Its weights are never zero, so no resample leaves a class without a deviation.
    """
    weights, rng = np.ones((1 + _RESAMPLES, samples), np.float32), generator(seed, "bootstrap")
    strata = classes if min(map(len, classes)) > 1 else [np.arange(samples)]
    for members in strata:
        weights[1:, members] = len(members) * rng.dirichlet(np.ones(len(members)), _RESAMPLES)
    return weights


def _over_concepts(
    read: Callable[[int], Dividends], classes: Sequence[np.ndarray], weights: np.ndarray, width: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each concept's metrics, and their means by order in every resample."""
    by_concept: dict[str, np.ndarray] = {}
    means = []
    for part in np.array_split(
        weights, min(-(-(len(weights) << width) // _VALUES_AT_ONCE), len(weights))
    ):
        metrics = concept_metrics(_weighted(read, members, part) for members in classes)
        by_concept = by_concept or {name: values[0].copy() for name, values in metrics.items()}
        means.append({name: order_means(values, width) for name, values in metrics.items()})
    return by_concept, {name: np.vstack([part[name] for part in means]) for name in by_concept}


def _weighted(
    read: Callable[[int], Dividends], members: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[Dividends, np.ndarray]]:
    return ((read(k), weights[:, k].astype(np.float64)) for k in members.tolist())


def _columns(
    name: str, resampled: np.ndarray, concepts: np.ndarray | None, undefined: np.ndarray | None
) -> dict[str, np.ndarray]:
    width = resampled.shape[1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # An order may have no value at all.
        low, middle, high = np.nanquantile(resampled[1:], [0.025, 0.5, 0.975], axis=0)
    # Resampling inflates absolute means and ratios, so the interval is centred on the estimate.
    low, high = ((end - middle + resampled[0]).clip(min=0) for end in (low, high))
    spread, left_out = np.full(width, np.nan), np.zeros(width)
    if concepts is not None:
        variance = order_means(concepts**2, width) - order_means(concepts, width) ** 2
        spread = np.sqrt(variance.clip(min=0))
        if name != "stability":
            left_out = order_sums(np.isnan(concepts), width)
    return {
        name: resampled[0],
        f"{name} spread": spread,
        f"{name} low": low,
        f"{name} high": high,
        f"{name} left_out": left_out if undefined is None else undefined.astype(float),
    }
