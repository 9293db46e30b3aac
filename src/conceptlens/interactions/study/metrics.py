"""The metrics of Liu et al., sections 3.2 and 4.1, from one sample at a time.

For a concept S, with I its dividend, x a sample, ε noise, δ an attack and c a class:

    mean          E(S) = Eₓ |E_ε I(x + ε)|
    variance      V(S) = Eₓ Var_ε I(x + ε), unbiased over the draws
    consistency   β(S) = E_c |Eₓ I(x)| / Stdₓ I(x), with the population deviation in the class
    instability   κ(S) = Eₓ E_ε |I(x + ε) − I(x)| / Eₓ |I(x)|
    adversarial   α(S) = Eₓ |I(x + δ) − I(x)| / Eₓ |I(x)|

An order's value is the mean over its concepts. Its stability is E/√V, and its similarity is the
weighted Jaccard similarity to the final model's dividends, averaged over the samples.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from conceptlens.games.transform import orders

# A denominator within this many rounding floors of zero is taken for zero.
_FLOORS = 2


@dataclass(frozen=True)
class Dividends:
    """One sample's dividends ``(2ⁿ,)``; ``noisy`` and ``attacked`` have a row for each game."""

    clean: np.ndarray
    final: np.ndarray
    noisy: np.ndarray
    attacked: np.ndarray
    rounding: float

    @cached_property
    def players(self) -> int:
        return len(self.clean).bit_length() - 1

    @cached_property
    def floor(self) -> np.ndarray:
        return np.asarray(self.rounding * np.exp2(orders(self.players) / np.float64(2)))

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

    def by_order(self, width: int) -> dict[str, np.ndarray]:
        """This sample's own values for the orders 1 to ``width``; NaN where it has none."""
        means = {name: order_means(values, width) for name, values in self.terms.items()}
        means["similarity"] = ratio(means["shared"], means["either"], means["floor"])
        kept = ("strength", "mean", "variance", "similarity", "floor")
        return {name: means[name] for name in kept if name in means}


def concept_metrics(
    classes: Iterable[Iterable[tuple[Dividends, np.ndarray]]],
) -> dict[str, np.ndarray]:
    """Each concept's metrics ``(resamples, 2ⁿ)``, given each sample's weight in each resample."""
    totals = _Mean()
    consistency: Any = 0.0  # The sum over classes, and the number in which it is defined.
    for members in classes:
        moments, origin, size = _Mean(), None, 0
        for sample, weights in members:
            totals.add(sample.terms, weights)
            # About the class's first sample, so that a small deviation does not cancel away.
            origin, size = sample.clean if origin is None else origin, size + 1
            offset = sample.clean - origin
            moments.add({"first": offset, "second": offset**2, "floor": sample.floor}, weights)
        if size > 1:
            deviation = np.sqrt((moments["second"] - moments["first"] ** 2).clip(min=0))
            noise = moments["floor"] + 1e-7 * np.abs(moments["first"])
            found = ratio(np.abs(origin + moments["first"]), deviation, noise)
            consistency += np.array([np.nan_to_num(found), np.isfinite(found)])
    floor = totals["floor"]
    metrics = {
        "mean": totals["mean"],
        "similarity": ratio(totals["shared"], totals["either"], floor),
    }
    if np.ndim(consistency):
        metrics["consistency"] = ratio(*consistency)
    if "variance" in totals:
        metrics["variance"] = totals["variance"]
        metrics["stability"] = ratio(totals["mean"], np.sqrt(totals["variance"]), floor)
    for name in ("instability", "adversarial"):
        if name in totals:
            metrics[name] = ratio(totals[name], totals["strength"], floor)
    return metrics


def ratio(top: np.ndarray, bottom: np.ndarray, floor: np.ndarray | float = 0.0) -> np.ndarray:
    """NaN where the denominator is zero, or is only rounding error."""
    return np.asarray(top / np.where(bottom > _FLOORS * floor, bottom, np.nan))


def order_means(values: np.ndarray, width: int) -> np.ndarray:
    """Means ``(..., width)`` over the concepts of the orders 1 to ``width``, leaving out NaN."""
    return ratio(order_sums(np.nan_to_num(values), width), order_sums(np.isfinite(values), width))


def order_sums(values: np.ndarray, width: int) -> np.ndarray:
    """Sums ``(..., width)`` over the concepts of the orders 1 to ``width``."""
    size = values.shape[-1]
    members = (np.ones(size), orders(size.bit_length() - 1), np.arange(size + 1))
    return np.asarray(values @ sparse.csr_array(members, shape=(size, width + 1)))[..., 1:]


class _Mean:
    """Running weighted means ``(resamples, 2ⁿ)`` of named quantities."""

    _WAITING = 16

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._weight: np.ndarray | float = 0.0
        self._waiting: list[tuple[dict[str, np.ndarray], np.ndarray]] = []

    def add(self, terms: dict[str, np.ndarray], weights: np.ndarray) -> None:
        self._waiting.append((terms, weights))
        if len(self._waiting) == self._WAITING:
            self._flush()

    def __contains__(self, name: str) -> bool:
        self._flush()
        return name in self._sums

    def __getitem__(self, name: str) -> np.ndarray:
        self._flush()
        return np.asarray(self._sums[name] / self._weight)

    def _flush(self) -> None:
        if not self._waiting:
            return
        terms, weights = zip(*self._waiting, strict=True)
        matrix, self._waiting = np.array(weights).T, []
        self._weight = self._weight + matrix.sum(axis=1, keepdims=True)
        for name in terms[0]:
            added = matrix @ np.array([each[name] for each in terms])
            self._sums[name] = self._sums.get(name, 0) + added
