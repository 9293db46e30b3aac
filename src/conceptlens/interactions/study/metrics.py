"""The metrics of Liu et al., sections 3.2 and 4.1, from one sample at a time, with intervals.

For a concept S, with I its dividend, x a sample, ε noise, δ an attack and c a class:

    mean          E(S) = Eₓ |E_ε I(x + ε)|
    variance      V(S) = Eₓ Var_ε I(x + ε), unbiased over the draws
    consistency   β(S) = E_c |Eₓ I(x)| / Stdₓ I(x), with the population Std within the class
    instability   κ(S) = Eₓ E_ε |I(x + ε) − I(x)| / Eₓ |I(x)|
    adversarial   α(S) = Eₓ |I(x + δ) − I(x)| / Eₓ |I(x)|

An order's value is the mean over its concepts. Its stability is E/√V, and its similarity is the
weighted Jaccard similarity to the final model's dividends, averaged over the samples.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from conceptlens.core.seeding import generator
from conceptlens.games.transform import orders
from conceptlens.interactions.study.plan import Plan
from conceptlens.interactions.study.result import HISTOGRAM_BINS, METRICS

# A denominator within this many rounding floors of zero is taken for zero.
# The floor is a typical error and not a bound, hence the margin.
_FLOORS = 2
# Five resamples then lie beyond each end of an interval. A judgement: each costs a pass over all
# the concepts.
_RESAMPLES = 200
_QUANTILES = (0.025, 0.5, 0.975)  # The ends and the middle of a 95% interval.
# The weights are in single precision, so a deviation below this share of the mean is their error.
_WEIGHT_ROUNDING = 1e-7
# These bound memory: 8 MB for each metric of some resamples,
_VALUES_AT_ONCE = 2**20
# and the samples whose dividends are held together.
_SAMPLES_AT_ONCE = 16
# One point for each concept of the paper's 12 players. Larger games are interpolated.
_CURVE_POINTS = 2**12 - 1


@dataclass(frozen=True)
class Dividends:
    """One sample's dividends ``(2ⁿ,)``; ``noisy`` and ``attacked`` have a row for each game."""

    clean: np.ndarray
    final: np.ndarray
    noisy: np.ndarray
    attacked: np.ndarray
    rounding: float

    @cached_property
    def floor(self) -> np.ndarray:
        sizes = orders(len(self.clean).bit_length() - 1)
        return np.asarray(self.rounding * np.exp2(sizes / np.float64(2)))

    @cached_property
    def terms(self) -> dict[str, np.ndarray]:
        """The quantities of each concept whose means over samples make the metrics."""
        agree = np.sign(self.clean) == np.sign(self.final)
        shared = agree * np.minimum(np.abs(self.clean), np.abs(self.final))
        terms = {
            "strength": np.abs(self.clean),
            "mean": np.abs(self.noisy.mean(axis=0) if len(self.noisy) else self.clean),
            "shared": shared,
            "either": np.abs(self.clean) + np.abs(self.final) - shared,
            "floor": self.floor,
        }
        if len(self.noisy):
            terms["variance"] = self.noisy.var(axis=0, ddof=1)
            terms["instability"] = np.abs(self.noisy - self.clean).mean(axis=0)
        if len(self.attacked):
            terms["adversarial"] = np.abs(self.attacked - self.clean).mean(axis=0)
        return terms

    def terms_about(self, origin: np.ndarray) -> dict[str, np.ndarray]:
        """With two moments about a like sample, so that a small deviation does not cancel away."""
        return self.terms | {"first": self.clean - origin, "second": (self.clean - origin) ** 2}

    def by_order(self, width: int) -> dict[str, np.ndarray]:
        """This sample's own values for the orders 1 to ``width``; NaN where it has none."""
        means = {name: _order_means(values, width) for name, values in self.terms.items()}
        means["similarity"] = _ratio(means["shared"], means["either"], means["floor"])
        kept = ("strength", "mean", "variance", "similarity", "floor")
        return {name: means[name] for name in kept if name in means}


def summarise(read: Callable[[int], Dividends], plan: Plan) -> dict[str, Any]:
    """The arrays of ``Study`` for one checkpoint. ``read(k)`` gives sample k."""
    classes = plan.classes
    sizes = plan.sizes
    width = int(sizes.max())
    weights = _resample_weights(classes, len(sizes), plan.protocol.seed)
    histogram = np.zeros(HISTOGRAM_BINS)
    curve = np.zeros(min(2**width - 1, _CURVE_POINTS))
    rows = []
    for index in range(len(sizes)):
        sample = read(index)
        rows.append(sample.by_order(width))
        shares = np.sort(sample.terms["strength"][1:])[::-1]
        shares /= shares[0] or 1
        histogram += np.histogram(shares, HISTOGRAM_BINS, (0, 1))[0] / len(shares)
        curve += np.interp(np.linspace(0, 1, len(curve)), np.linspace(0, 1, len(shares)), shares)
    by_sample = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    resampled = {
        name: _ratio(weights @ np.nan_to_num(values), weights @ np.isfinite(values))
        for name, values in by_sample.items()
    }
    if "variance" in resampled:
        resampled["stability"] = _stability(resampled)
    by_concept: dict[str, np.ndarray] = {}
    if sizes.min() == width:
        by_concept, by_resample = _over_concepts(read, classes, weights, width)
        resampled = by_resample | resampled
    has_order = sizes[:, None] > np.arange(width)
    undefined = {"similarity": (np.isnan(by_sample["similarity"]) & has_order).sum(axis=0)}
    by_order = {"floor": resampled["floor"][0]}
    for name in METRICS:
        if name not in plan.omitted and name in resampled:
            by_order |= _columns(name, resampled[name], by_concept.get(name), undefined.get(name))
    by_concept = {name: values for name, values in by_concept.items() if name not in plan.omitted}
    return {
        "by_order": by_order,
        "by_concept": by_concept,
        "by_sample": by_sample,
        "histogram": histogram / len(sizes),
        "curve": curve / len(sizes),
    }


def _concept_metrics(
    read: Callable[[int], Dividends], classes: Sequence[np.ndarray], weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Each concept's metrics ``(resamples, 2ⁿ)``, given the weights ``(resamples, samples)``."""
    totals: dict[str, Any] = defaultdict(float)
    consistency: Any = 0.0  # The sum over classes, and the number in which it is defined.
    for members in classes:
        origin = read(members[0]).clean
        share = weights[:, members].sum(axis=1, keepdims=True, dtype=np.float64)
        means: dict[str, Any] = defaultdict(float)
        for part in np.split(members, range(_SAMPLES_AT_ONCE, len(members), _SAMPLES_AT_ONCE)):
            terms = [read(k).terms_about(origin) for k in part]
            for name in terms[0]:
                means[name] += (weights[:, part] / share) @ [each[name] for each in terms]
        for name, mean in means.items():
            totals[name] += mean * share / weights.sum(axis=1, keepdims=True, dtype=np.float64)
        if len(members) > 1:
            deviation = np.sqrt((means["second"] - means["first"] ** 2).clip(min=0))
            noise = means["floor"] + _WEIGHT_ROUNDING * np.abs(means["first"])
            found = _ratio(np.abs(origin + means["first"]), deviation, noise)
            consistency += np.array([np.nan_to_num(found), np.isfinite(found)])
    floor = totals["floor"]
    metrics = {
        "mean": totals["mean"],
        "similarity": _ratio(totals["shared"], totals["either"], floor),
    }
    if np.ndim(consistency):
        metrics["consistency"] = _ratio(*consistency)
    if "variance" in totals:
        metrics["variance"] = totals["variance"]
        metrics["stability"] = _stability(totals)
    for name in ("instability", "adversarial"):
        if name in totals:
            metrics[name] = _ratio(totals[name], totals["strength"], floor)
    return metrics


def _stability(means: dict[str, np.ndarray]) -> np.ndarray:
    return _ratio(means["mean"], np.sqrt(means["variance"]), means["floor"])


def _ratio(top: np.ndarray, bottom: np.ndarray, floor: np.ndarray | float = 0.0) -> np.ndarray:
    """NaN where the denominator is zero, or is only rounding error."""
    return np.asarray(top / np.where(bottom > _FLOORS * floor, bottom, np.nan))


def _order_means(values: np.ndarray, width: int) -> np.ndarray:
    """Means ``(..., width)`` over the concepts of the orders 1 to ``width``, leaving out NaN."""
    return _ratio(
        _order_sums(np.nan_to_num(values), width), _order_sums(np.isfinite(values), width)
    )


def _order_sums(values: np.ndarray, width: int) -> np.ndarray:
    """Sums ``(..., width)`` over the concepts of the orders 1 to ``width``."""
    size = values.shape[-1]
    members = (np.ones(size), orders(size.bit_length() - 1), np.arange(size + 1))
    return np.asarray(values @ sparse.csr_array(members, shape=(size, width + 1)))[..., 1:]


def _resample_weights(classes: Sequence[np.ndarray], samples: int, seed: int) -> np.ndarray:
    """Row 0 is the sample itself. The others are Rubin's bootstrap, class by class.

    Its weights are never zero, so no resample leaves a class without a deviation.
    """
    weights = np.ones((1 + _RESAMPLES, samples), np.float32)
    rng = generator(seed, "bootstrap")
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
    parts = math.ceil((len(weights) << width) / _VALUES_AT_ONCE)
    for part in np.array_split(weights, min(parts, len(weights))):
        metrics = _concept_metrics(read, classes, part)
        by_concept = by_concept or {name: values[0].copy() for name, values in metrics.items()}
        means.append({name: _order_means(values, width) for name, values in metrics.items()})
    return by_concept, {name: np.vstack([part[name] for part in means]) for name in by_concept}


def _columns(
    name: str, resampled: np.ndarray, concepts: np.ndarray | None, undefined: np.ndarray | None
) -> dict[str, np.ndarray]:
    width = resampled.shape[1]
    with warnings.catch_warnings(action="ignore"):  # An order may have no value at all.
        low, middle, high = np.nanquantile(resampled[1:], _QUANTILES, axis=0)
    # Resampling inflates absolute means and ratios, so the interval is centred on the estimate.
    low, high = ((end - middle + resampled[0]).clip(min=0) for end in (low, high))
    spread = np.full(width, np.nan)
    left_out = np.zeros(width)
    if concepts is not None:
        variance = _order_means(concepts**2, width) - _order_means(concepts, width) ** 2
        spread = np.sqrt(variance.clip(min=0))
        if name != "stability":
            left_out = _order_sums(np.isnan(concepts), width)
    return {
        name: resampled[0],
        f"{name} spread": spread,
        f"{name} low": low,
        f"{name} high": high,
        f"{name} left_out": left_out if undefined is None else undefined.astype(float),
    }
