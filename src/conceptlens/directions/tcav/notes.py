"""What a reader should know before trusting a TCAV result."""

import numpy as np

from conceptlens.core.notes import note
from conceptlens.core.text import listed
from conceptlens.directions.tcav.result import ALPHA, TESTS, TCAVResult
from conceptlens.layers.pooled import Gradients

_POOR_ACCURACY = 0.7
_FEW_DIRECTIONS = 8
_FEW_RANDOM = 50


def note_doubts(
    result: TCAVResult,
    gradients: Gradients,
    ranks: np.ndarray,
    rounded: list[str],
    *,
    chose_target: bool,
) -> None:
    """``ranks`` holds, for each layer, the number of directions in which the examples vary."""
    _on_target(result, gradients, chose_target)
    _on_test(result, ranks)
    _on_saturation(result, gradients)
    if rounded:
        note(
            f"The gradient at {listed(rounded)} is nothing but rounding, so it counts as zero: the "
            "score does not respond to small changes there. Choose another layer or score."
        )
    poor = [
        f"“{result.names[row]}” at {result.layers[column]}"
        for row, column in np.argwhere(result.accuracies < _POOR_ACCURACY)
    ]
    if poor:
        note(
            f"Held-out accuracy is under {_POOR_ACCURACY} (chance is 0.5) for {listed(poor)}. "
            "The layer barely tells such a concept apart, so its direction says little."
        )


def _on_target(result: TCAVResult, gradients: Gradients, chose_target: bool) -> None:
    if result.target is None or not gradients.scorer.task.has_classes:
        return
    agreeing, count = gradients.chosen.sum(), len(gradients.chosen)
    name = f"“{result.target_name}”" if result.target_name else f"class {result.target}"
    if chose_target:
        note(f"No target was given, so it is {name}, predicted for {agreeing} of {count} inputs.")
    elif 2 * agreeing < count:
        note(f"The model predicts {name} for {agreeing} of the {count} inputs.")


def _on_test(result: TCAVResult, ranks: np.ndarray) -> None:
    if result.test != "permutation":
        note(f"The p-values come from {TESTS[result.test]}.")
    if result.relative:
        note("Each CAV sets a concept against the others, so every figure depends on them all.")
    if 0 < result.random_size < _FEW_RANDOM:
        note(
            f"There are only {result.random_size} random examples, so their own quirks are part of "
            "every concept. Several hundred work well."
        )
    shuffles, tests = result.null.shape[-1], result.p_values.size
    if result.test in ("permutation", "random_splits") and tests / (shuffles + 1) > ALPHA:
        note(
            f"With {shuffles:,} shuffles, a lone finding among {tests:,} tests cannot reach "
            f"q = {ALPHA}. Ask for at least {round(tests / ALPHA):,}."
        )
    narrow = [
        name for name, rank in zip(result.layers, ranks, strict=True) if rank < _FEW_DIRECTIONS
    ]
    if narrow:
        note(
            f"At {listed(narrow)} the examples vary in under {_FEW_DIRECTIONS} directions. "
            "A meaningless CAV then often points the right way, so the test has little power."
        )


def _on_saturation(result: TCAVResult, gradients: Gradients) -> None:
    linear: list[str] = []
    alike: list[str] = []
    for column, layer in enumerate(result.layers):
        slopes = result.sensitivities[:, column]
        if flat := gradients.zeros[layer]:
            note(f"At {layer} the gradient is zero for {flat} inputs, which count as not positive.")
        if slopes.shape[1] > 1 and slopes.any() and np.isin(result.scores[:, column], (0, 1)).all():
            is_constant = np.ptp(slopes, axis=1).max() <= 1e-4 * np.abs(slopes).max()
            (linear if is_constant else alike).append(layer)
    if linear:
        note(
            f"The scores at {listed(linear)} are saturated: the model is linear from there on, so "
            "any direction scores 0 or 1. Compare the effects instead."
        )
    if alike:
        note(
            f"The scores at {listed(alike)} are saturated at 0 or 1: all the inputs respond with "
            "the same sign, as they may to a meaningless direction. Compare the effects instead."
        )
