"""What a reader should know before trusting a TCAV result."""

import numpy as np

from conceptlens.core.notes import note_assumption, note_doubt
from conceptlens.core.text import by_cause, listed
from conceptlens.directions.checks import note_overlap
from conceptlens.directions.standard_errors import MOST_NAMED
from conceptlens.directions.tcav.readings import Findings
from conceptlens.directions.tcav.result import (
    ALIKE,
    FEW_DIRECTIONS,
    LINEAR,
    POOR_ACCURACY,
    TESTS,
    TCAVResult,
)
from conceptlens.directions.tcav.rounding import note_rounded
from conceptlens.layers.reader import Gradients

# With fewer than a concept's usual 50 examples, the random ones are most of a CAV's error.
_FEW_RANDOM = 50
_USE_PAIRS = (
    "To check, give pairs that differ only in the concept (pairs=, or --with and --without)."
)


def note_doubts(
    result: TCAVResult,
    gradients: Gradients,
    found: Findings,
    rounded: list[str],
    *,
    chose_target: bool,
) -> None:
    """``rounded`` names the layers whose gradient is only rounding."""
    _on_target(result, gradients, chose_target)
    _on_test(result)
    _on_pairs(result, found)
    _on_style(found.styles)
    _on_overlap(result, found)
    _on_saturation(result, gradients)
    if rounded:
        note_rounded(rounded)
    poor = [
        f"“{result.names[row]}” at {result.layers[column]}"
        for row, column in np.argwhere(result.accuracies < POOR_ACCURACY)
    ]
    if poor:
        note_doubt(
            f"Held-out accuracy is under {POOR_ACCURACY} (chance is 0.5) for {listed(poor)}. "
            "Either the layer barely encodes the concept, or many of the examples that it is "
            "compared with contain it too. Its direction then says little."
        )


def _on_pairs(result: TCAVResult, found: Findings) -> None:
    """A steady change can be significant and yet slight, so its size is given."""
    sizes = [
        f"{np.median([trial.change for trial in row]):+.2g} for “{name}”"
        for name, row, passes in zip(result.names, found.table, result.significant, strict=True)
        if name in result.paired and passes.any()
    ]
    if sizes:
        note_assumption(f"To first order, the edit changes {result.subject} by {listed(sizes)}.")


def _on_style(styles: dict[str, list[str]]) -> None:
    traits = by_cause((name, word) for name, words in styles.items() for word in words)
    if traits:
        note_doubt(
            f"Some examples differ from the random ones in style ({'; '.join(traits)}). Unless "
            "that is the concept, the effect may be that of their source. Take the random "
            "examples from the same source, or compare concepts with relative=True (--relative)."
        )


def _on_overlap(result: TCAVResult, found: Findings) -> None:
    if not result.sizes:
        for concepts in result.cavs.values():
            note_overlap(concepts)
    if not found.comparisons:
        return
    names = [f"“{name}”" for name in found.styles]
    cosines = np.array([each.overlaps() for each in found.comparisons])
    among = np.abs(cosines[:, :-1, :-1]).max(axis=0)
    order = sorted(np.argwhere(among).tolist(), key=lambda pair: -among[*pair])
    pairs = [f"{names[a]} with {names[b]} ({among[a, b]:.1f})" for a, b in order]
    if pairs:
        note_doubt(
            f"Some concepts overlap, by their estimated cosine: {listed(pairs, limit=MOST_NAMED)}"
            ". One may be credited with another's effect; the conditional effect holds the others "
            "fixed."
        )
    like = [names[k] for k in np.flatnonzero((cosines[:, :-1, -1] > 0).any(axis=0))]
    if like:
        note_doubt(
            f"The examples of {listed(like)} differ from the random ones much as the inputs do. "
            "Anything correlated with the class shows an effect, even if the model never uses it. "
            f"{_USE_PAIRS}"
        )


def _on_target(result: TCAVResult, gradients: Gradients, chose_target: bool) -> None:
    if result.target is None or not gradients.scorer.task.has_classes:
        return
    agreeing = gradients.chosen.sum()
    count = len(gradients.chosen)
    name = f"“{result.target_name}”" if result.target_name else f"class {result.target}"
    if chose_target:
        note_assumption(
            f"No target was given, so it is {name}, predicted for {agreeing} of {count} inputs."
        )
    elif 2 * agreeing < count:
        note_doubt(f"The model predicts {name} for {agreeing} of the {count} inputs.")


def _on_test(result: TCAVResult) -> None:
    if result.test != "permutation":
        note_doubt(f"The p-values come from {TESTS[result.test]}.")
    if result.relative:
        note_assumption(
            "Each CAV compares one concept with the others, so every number depends on them all."
        )
    if 0 < result.random_size < _FEW_RANDOM:
        note_doubt(
            f"There are only {result.random_size} random examples, so their own quirks are part of "
            "every concept. Several hundred work well."
        )
    shuffles = result.null.shape[-1]
    tests = result.p_values.size
    if result._has_too_few_shuffles:
        note_doubt(
            f"With {shuffles:,} shuffles, a single real effect among {tests:,} tests cannot reach "
            f"q = {result.level:g}. Ask for at least {round(tests / result.level):,} shuffles."
        )
    assert result.ranks is not None
    narrow = [result.layers[k] for k in np.flatnonzero(result.ranks < FEW_DIRECTIONS)]
    if narrow:
        note_doubt(
            f"At {listed(narrow)} the examples vary in under {FEW_DIRECTIONS} directions. "
            "A random CAV then often points the right way, so the test has little power."
        )


def _on_saturation(result: TCAVResult, gradients: Gradients) -> None:
    for layer in result.layers:
        flat = gradients.zeros[layer]
        if flat:
            note_doubt(
                f"At {layer} the gradient is zero for {flat} inputs, which count as not positive."
            )
    reasons = {
        LINEAR: "the model is linear from there on, so every direction gets 0 or 1",
        ALIKE: "all the inputs respond with the same sign, as they may to a random direction",
    }
    for kind, reason in reasons.items():
        layers = [result.layers[k] for k in np.flatnonzero(result._saturation == kind)]
        if layers:
            note_doubt(
                f"The TCAV scores at {listed(layers)} are saturated: {reason}. "
                "The effects and their tests still hold."
            )
