"""The model's own call on one example is the truth. Batches and fast paths are held to it."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt
from conceptlens.network.batches import Batch, length, map_leaves, pick
from conceptlens.network.network import ModelFailure, Network
from conceptlens.network.outputs import ScoreFunction, custom_scores, main_tensor

_CHECKED_ROWS = 4  # Enough for a first and a last row to have neighbours, and cheap to run.

# The tolerance is a judgement. It must exceed the rounding that another order of summation adds up
# over a deep network, and stay far below what a model that mixes its rows does.
_FLOAT32_EPSILON = 2.0**-23
_EPSILONS = 8  # This decides in half precision.
_LEAST_RELATIVE_TOLERANCE = 1e-4  # This decides in single precision.
_ABSOLUTE_TOLERANCE = 1e-6  # For scores that are all near zero.
# Two equal calls should agree far more closely than a batch does with one call.
_REPEAT_TOLERANCE_SHARE = 1 / 8


def rounding(values: np.ndarray, precision: float) -> float:
    """How far the size of a batch may move numbers like these."""
    precision = max(precision, _FLOAT32_EPSILON)  # An output in float64 may come from float32.
    relative = max(_LEAST_RELATIVE_TOLERANCE, _EPSILONS * precision)
    scale = np.abs(values).max() + np.ptp(values)
    return float(relative * scale + _ABSOLUTE_TOLERANCE)


def disagreement(
    network: Network, found: np.ndarray, alone: Callable[[], np.ndarray], tolerance: float
) -> float:
    """How far ``found`` is from what ``alone`` gives, or 0 if rounding or chance explains it."""
    truth = alone()
    gap = float(np.abs(found - truth).max())
    if gap <= tolerance:
        return 0
    if network.is_random or np.abs(alone() - truth).max() > _REPEAT_TOLERANCE_SHARE * tolerance:
        network.is_random = True
        note_doubt(
            "The model is random: the same input gave two different scores, so this result is "
            "noisy and may change between runs."
        )
        return 0
    return gap


def give_up_batches(network: Network, *, failed: bool) -> None:
    """From here on, each example runs alone."""
    network.given_batch_size = 1
    cause = "fails on a batch" if failed else "gives a score that depends on the rest of its batch"
    note_assumption(f"The model {cause}, so each input ran alone.")


def check_batches(network: Network, batch: Batch, score: ScoreFunction | None = None) -> None:
    """Once for a network, run a few rows of ``batch`` together and alone, and compare them."""
    count = min(length(batch), _CHECKED_ROWS, network.given_batch_size or _CHECKED_ROWS)
    key = ("batches", score)
    if key in network.plans or (count < 2 and network.given_batch_size != 1):
        return
    network.plans[key] = None
    ends = sorted({0, count - 1})

    def numbers(start: int, stop: int) -> np.ndarray:
        output = network(map_leaves(_own_copy, pick(batch, slice(start, stop))))
        values = custom_scores(score, output, stop - start) if score else main_tensor(output)
        if values.numel() % (stop - start):
            raise ConceptLensError("The output is not one row per example.")
        return values.detach().cpu().double().reshape(stop - start, -1).nan_to_num(0, 0, 0).numpy()

    def alone() -> np.ndarray:
        return np.concatenate([numbers(row, row + 1) for row in ends])

    # A model that fails alone too is left to the work itself, which names the example.
    with network.running(), suppress(ConceptLensError, ValueError):
        try:
            together = numbers(0, count)
        except ModelFailure:
            for row in range(count):  # One bad row would fail the batch too.
                numbers(row, row + 1)
            give_up_batches(network, failed=True)
            return
        tolerance = rounding(together, torch.finfo(network.dtype or torch.float32).eps)
        if disagreement(network, together[ends], alone, tolerance):
            give_up_batches(network, failed=False)


def _own_copy(leaf: object) -> object:
    """A model may change its input in place."""
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
