"""The values that stand in for a masked part of an array."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from conceptlens.core.arrays import check_finite
from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.inputs.players import Partition

ARRAY_BASELINES = ("mean", "mode", "blur", "zero")
_BLUR_SHARE = 1 / 16


@dataclass(frozen=True)
class Tau:
    """Move each value at most ``tau`` deviations towards the reference mean (Liu et al., §3.2).

    b = x − clip(x − μ, −τσ, τσ), with the mean μ and population deviation σ of ``reference=``.
    """

    tau: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.tau, Real) or not self.tau > 0:
            raise ConceptLensError(f"tau is {self.tau!r}. Give a positive number, such as 1 or 2.")

    def _apply(self, x: Any, mean: Any, deviation: Any) -> Any:
        """The baseline of ``x``."""
        return np.clip(mean, x - self.tau * deviation, x + self.tau * deviation)


def array_baseline(
    x: np.ndarray, partition: Partition, baseline: Any, reference: np.ndarray | None
) -> tuple[np.ndarray, str]:
    """The baseline, of the shape of ``x``, and its description. ``reference`` is ``(m, ...)``."""
    if isinstance(baseline, Tau):
        samples = _samples(x, partition, reference, "Tau")
        values = baseline._apply(x, samples.mean(axis=0), samples.std(axis=0))
        return values, f"τ = {baseline.tau:g}"
    if isinstance(baseline, str):
        check_choice("baseline", baseline, ARRAY_BASELINES)
        values, description = _named(x, partition, baseline, reference)
        return np.broadcast_to(values, x.shape), description
    return _given(x, partition, baseline), "given values"


def reference_deviation(x: np.ndarray, partition: Partition, reference: np.ndarray) -> np.ndarray:
    """The population deviation of each element, which broadcasts to the shape of ``x``."""
    return np.asarray(_samples(x, partition, reference, "This").std(axis=0))


def default_baseline(x: np.ndarray, partition: Partition, reference: np.ndarray | None) -> str:
    """The mean, unless nothing tells it."""
    return "zero" if reference is None and partition.modality == "table" else "mean"


def _named(
    x: np.ndarray, partition: Partition, kind: str, reference: np.ndarray | None
) -> tuple[np.ndarray, str]:
    if kind == "zero":
        return np.zeros_like(x), "zero"
    if kind == "blur":
        return _blurred(x, partition), "blur"
    if kind == "mode":
        from scipy.stats import mode

        return mode(_samples(x, partition, reference, "The mode"), axis=0).mode, "reference mode"
    if reference is None and partition.modality != "table":
        return x.mean(axis=_extent(x, partition), keepdims=True), "the input's own mean"
    return _samples(x, partition, reference, "The mean").mean(axis=0), "reference mean"


def _extent(x: np.ndarray, partition: Partition) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != partition.channel_axis)


def _blurred(x: np.ndarray, partition: Partition) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    if partition.modality not in ("image", "series"):
        raise ConceptLensError(
            f'A {partition.modality} cannot be blurred. Use "mean", "mode" or given values.'
        )
    axes = _extent(x, partition)
    sigma = _BLUR_SHARE * max(x.shape[axis] for axis in axes)
    return np.asarray(gaussian_filter(x.astype(np.float64), sigma, axes=axes))


def _samples(
    x: np.ndarray, partition: Partition, reference: np.ndarray | None, needed_by: str
) -> np.ndarray:
    if reference is None:
        raise ConceptLensError(
            f"{needed_by} baseline needs reference data. Give reference= (--reference) a set of "
            "typical inputs, or give the baseline's values."
        )
    axis = partition.channel_axis
    if partition.modality == "cloud" and axis is not None and reference.ndim == 3:
        # Points have no order, so each coordinate's statistics are taken over all of them.
        points = np.moveaxis(reference, axis + 1, -1).reshape(-1, x.shape[axis])
        reference = np.expand_dims(points, 2 - axis)
    elif reference.shape[1:] != x.shape or not len(reference):
        raise ConceptLensError(
            f"The reference has shape {reference.shape}, and the input {x.shape}. "
            "Give a set of inputs like it, stacked along the first axis."
        )
    check_finite("the reference", reference)
    return reference.astype(np.float64, copy=False)


def _given(x: np.ndarray, partition: Partition, baseline: np.ndarray) -> np.ndarray:
    axis = partition.channel_axis
    if axis is not None and baseline.shape == (x.shape[axis],):
        baseline = np.expand_dims(baseline, _extent(x, partition))
    check_finite("the baseline", baseline)
    try:
        return np.broadcast_to(baseline, x.shape)
    except ValueError as error:
        raise ConceptLensError(
            f"The baseline has shape {baseline.shape}, and the input {x.shape}. "
            "Give one value, one for each channel, or an array of the input's shape."
        ) from error
