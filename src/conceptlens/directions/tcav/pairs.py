"""Concepts given as pairs of examples, without the concept and with it.

Their CAV is the mean difference of the pairs' activations, in which all that a pair shares cancels.
"""

import numpy as np
from torch import Tensor

from conceptlens.core.seeding import generator
from conceptlens.directions.tcav.span import Span

_SIGNS_IN_A_CHUNK = 2**20  # 8 MB of float64.
FEWEST_PAIRS = 6  # With n pairs the least p-value is 2 / 2ⁿ, which is over 0.05 for fewer.


def differences(span: Span) -> Tensor:
    """``(n, r)``, in the span of the examples with the concept followed by those without."""
    with_it, without = span.coordinates.chunk(2)
    return with_it - without


def swapped_means(changes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """``(count,)``: the mean of the pairs' ``changes``, when each is swapped on a coin's toss."""
    random = generator(seed, "swaps")
    step = max(1, _SIGNS_IN_A_CHUNK // len(changes))
    sums = [
        random.choice([-1.0, 1.0], (min(step, count - start), len(changes))) @ changes
        for start in range(0, count, step)
    ]
    return np.concatenate(sums) / len(changes)


def held_out_gaps(steps: Tensor, metric: Tensor | float = 1.0) -> np.ndarray:
    """``(n,)``: each pair's difference along the sum of the others', under a diagonal metric."""
    return (steps * metric * (steps.sum(dim=0) - steps)).sum(dim=1).numpy(force=True)
