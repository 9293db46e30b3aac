"""What the functions that fit a module share."""

import math
from collections.abc import Callable
from numbers import Real

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch, in_order, join, pick
from conceptlens.network.network import Network


def batches_at(examples: Examples, rows: torch.Tensor | np.ndarray) -> list[Batch]:
    """The examples at ``rows``, in order: one batch, unless their shapes differ.

    Call it inside ``train``, which seeds a dataset's random transforms anew for every draw.
    """
    singles = (examples.batches(slice(row, row + 1))[0] for row in rows.tolist())
    return join([pick(single, 0) for single in singles])


def unpadded(network: Network, batch: Batch, run: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
    """``run`` on each part of a batch that needs no padding, with the rows back in their order.

    Batch norm cannot learn from a part of one example, so while it trains the batch stays whole.
    """
    modules = () if network.module is None else network.module.modules()
    if any(each.training and isinstance(each, _BatchNorm) for each in modules):
        return run(network.prepare(batch))
    return in_order([(rows, run(network.prepare(part))) for rows, part in network.unpadded(batch)])


def check_positive(option: str, value: object) -> None:
    """Refuse anything but a finite number above zero."""
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ConceptLensError(f"{option} is {value!r}. Give a positive number.")
