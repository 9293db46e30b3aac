"""Telling a small gradient from one that is nothing but rounding."""

from collections.abc import Mapping

import torch

from conceptlens.core.notes import note_doubt
from conceptlens.core.seeding import seeded_torch
from conceptlens.core.text import listed
from conceptlens.directions.tcav.span import root_mean_square
from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.reader import Gradients

# A layer is checked if a typical step there moves the score by under this many times the model's
# precision: 0.012 in float32. It is generous, as a needless check costs only a few passes.
_SUSPECT_ROUNDINGS = 1e5
# The bound for 16-bit types, in which the rule above would have every layer checked.
_SUSPECT_CHANGE = 0.3
_CHECKED_INPUTS = 6  # Each costs three passes.
# Factors on the score, and nudges to the activations in units of the precision. The factors are
# arbitrary, but no powers of two, which would round exactly as 1 does.
_VARIANTS = ((1, 0), (0.77, -3), (1.37, 3))
# A judgement. A true gradient changes by a few roundings, and mere rounding by
# about its own length.
_LARGEST_ERROR = 0.25


def rounded_layers(
    hooks: HookedLayers, examples: Examples, gradients: Gradients, spreads: Mapping[str, float]
) -> list[str]:
    """The layers whose gradient is rounding, given how far examples spread in each.

    A true gradient, however small, grows in step with the score and ignores the last bits of the
    activations. What is left when terms cancel does neither. Trying that takes more passes, so it
    is done only where the score barely moves.
    """
    network = hooks.network
    precision = torch.finfo(network.dtype or torch.float32).eps
    least = min(_SUSPECT_ROUNDINGS * precision, _SUSPECT_CHANGE)
    suspects = [
        layer
        for layer, spread in spreads.items()
        if root_mean_square(gradients.rows[layer]) * spread < least
    ]
    sizes = dict.fromkeys(suspects, 0.0)
    errors = dict.fromkeys(suspects, 0.0)

    def gradient(index: int, factor: float, nudge: float) -> dict[str, torch.Tensor]:
        with seeded_torch(0, "rounding"), network.running(gradients=True):
            batch = network.prepare(examples.batches(slice(index, index + 1))[0])
            found = hooks.gradients(
                batch, lambda output: factor * gradients.scorer(output, 1), nudge=nudge * precision
            )
        return {layer: found[layer].values.cpu().double() / factor for layer in suspects}

    for index in _steepest(gradients, suspects):
        plain, *scaled = (gradient(index, *variant) for variant in _VARIANTS)
        for layer in suspects:
            sizes[layer] += float(plain[layer].norm())
            errors[layer] += max(float((each[layer] - plain[layer]).norm()) for each in scaled)
    return [layer for layer in suspects if errors[layer] > _LARGEST_ERROR * sizes[layer]]


def note_rounded(layers: list[str]) -> None:
    """Say that the gradient at these layers counts as zero."""
    note_doubt(
        f"The gradient at {listed(layers)} is nothing but rounding error, so it counts as zero: "
        "the score does not respond to small changes there. Choose another layer or score."
    )


def _steepest(gradients: Gradients, layers: list[str]) -> list[int]:
    """The inputs that count most in the mean gradient."""
    if not layers:
        return []
    lengths = torch.stack([gradients.rows[layer].norm(dim=1) for layer in layers]).sum(dim=0)
    return lengths.argsort(descending=True, stable=True)[:_CHECKED_INPUTS].tolist()
