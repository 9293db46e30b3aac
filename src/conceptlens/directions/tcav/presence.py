"""Whether the inputs show a concept at all. A model may respond to one that they lack.

An input's *level* is its place along a ridge probe: 0 at the mean of the examples without the
concept, and 1 at that of the concept's own, both held out.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from conceptlens.directions.tcav import pairs, probes
from conceptlens.directions.tcav.span import Span, products

# These are judgements. They decide only the wording of a headline, and never a p-value.
# The mean level that a concept gives if a fifth of the inputs have it in full.
_LEAST_MEAN = 0.2
# An input beyond this level is nearer to the concept's examples than to the others.
_MIDWAY = 0.5
# A concept that is in only some inputs must be in this share. Fewer may be the probe's errors.
_LEAST_SHARE = 0.05
# For a given direction, in standard deviations of the random examples: Cohen's medium effect.
_STANDS_OUT = 0.5
# Or the upper tail that holds this share of the random examples...
_RANDOM_TAIL = 0.01
# ...holds ten times that share of the inputs.
_INPUTS_IN_TAIL = 0.1


@dataclass(frozen=True)
class Presence:
    """The inputs' mean level, and whether the concept shows in them as a whole, or in a few."""

    level: float = np.nan
    overall: bool = True
    in_some: bool = True


def of_examples(span: Span, positives: Tensor, inputs: Tensor, *, paired: bool) -> Presence:
    """``span`` holds the ``positives`` first."""
    labels = np.arange(len(span.coordinates)) < len(positives)
    weights = probes.fit(span, labels[None], "ridge")[0]
    fitted = (span.coordinates @ weights).numpy(force=True)
    if paired:
        low = fitted[~labels].mean()
        # With balanced labels, ridge weighs half the sum of the differences.
        metric = 0.5 / (span.spectrum + probes.penalty(span))
        gap = pairs.held_out_gaps(pairs.differences(span), metric).mean()
    else:
        left_out = probes.ridge_left_out(span, labels) - labels.mean()
        low = left_out[~labels].mean()
        gap = left_out[labels].mean() - low
    if gap <= 0:
        return Presence(overall=False)
    direction = span.direction(weights)[None]
    offset = fitted[labels].mean() - products(positives, direction).mean()
    levels = (products(inputs, direction)[:, 0] + offset - low) / gap
    return Presence(
        level=levels.mean(),
        overall=levels.mean() >= _LEAST_MEAN,
        in_some=(levels > _MIDWAY).mean() >= _LEAST_SHARE,
    )


def of_direction(inputs: np.ndarray, random: np.ndarray) -> Presence:
    """With no examples to mark level 1, the inputs' projections must exceed the random ones'."""
    overall = inputs.mean() > random.mean() + _STANDS_OUT * random.std()
    in_some = (inputs > np.quantile(random, 1 - _RANDOM_TAIL)).mean() >= _INPUTS_IN_TAIL
    return Presence(np.nan, bool(overall), bool(in_some))


def is_present(found: list[Presence]) -> bool:
    """From several layers. A few inputs that only some layers flag are those probes' errors."""
    return any(each.overall for each in found) or all(each.in_some for each in found)
