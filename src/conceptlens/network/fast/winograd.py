"""3 × 3 convolutions on small, wide feature maps with a third of the multiplications.

This is the minimal filtering of Lavin and Gray (2016), in float32. The last layers of a deep
network see every player, so they dominate once the earlier ones are shared.
"""

import math
from functools import cache
from itertools import product

import numpy as np
import torch

from conceptlens.network.fast import kernels
from conceptlens.network.fast.trace import Step

# Small points of both signs keep the rounding error near that of a direct convolution.
_POINTS = (np.inf, 0.0, 1.0, -1.0, 0.5, -2.0)
_TILE = len(_POINTS) - 2
SPEED_UP = 2  # For the cost model. The transforms use up part of the threefold saving.

# The layers that take this path, chosen for the last stages of the usual image networks.
_LEAST_CHANNELS = 384  # The products grow as its square and the transforms only as itself.
_MOST_CHANNELS = 1024  # The transformed weights take four times the memory.
_LEAST_SIDE = 3  # A smaller map saves few multiplications.
_MOST_SIDE = 16  # The transforms are dense matrices, whose cost per position grows with the side.


def suits_winograd(step: Step) -> bool:
    """Whether a step is a plain 3 × 3 convolution, wide enough to repay the transforms."""
    if step.name != "conv2d" or step.inputs != [step.args[0]] or step.result.shape is None:
        return False
    options = step.options
    weight = step.args[1]
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.shape[2:] == (3, 3)
        and all(set(options[key]) == {1} for key in ("stride", "padding", "dilation"))
        and options["groups"] == 1
        and _LEAST_CHANNELS <= min(weight.shape[:2]) <= max(weight.shape[:2]) <= _MOST_CHANNELS
        and _LEAST_SIDE <= min(step.result.shape[1:]) <= max(step.result.shape[1:]) <= _MOST_SIDE
    )


class Winograd:
    """``conv2d(x, weight, bias, padding=1)``, for ``x`` of shape ``(batch, channels, h, w)``."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        powers = torch.from_numpy(_powers(len(_POINTS), 3)).to(weight.dtype)
        at_points = torch.kron(powers, powers) @ weight.flatten(0, 1).flatten(1).T
        self._products = [kernels.packed_linear(each.view(weight.shape[:2])) for each in at_points]
        self._outputs = len(weight)
        self._bias = bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        into_h, out_of_h, rows = _transforms(x.shape[2])
        into_w, out_of_w, columns = _transforms(x.shape[3])
        spectrum = _both_axes(into_h, into_w, x.permute(0, 2, 3, 1))
        same_width = self._outputs == x.shape[1]
        products = (
            spectrum if same_width else spectrum.new_empty(*spectrum.shape[:3], self._outputs)
        )
        for (p, row), (q, column) in product(enumerate(rows), enumerate(columns)):
            products[:, row, column] = self._products[p * len(_POINTS) + q](
                spectrum[:, row, column]
            )
        maps = _both_axes(out_of_h, out_of_w, products)
        return (maps if self._bias is None else maps.add_(self._bias)).permute(0, 3, 1, 2)


def _both_axes(down: torch.Tensor, across: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    batch, _, width, channels = maps.shape
    maps = torch.bmm(down.expand(batch, -1, -1), maps.flatten(2)).view(-1, width, channels)
    return torch.bmm(across.expand(len(maps), -1, -1), maps).view(batch, len(down), -1, channels)


def _powers(points: int, count: int) -> np.ndarray:
    """Evaluates a polynomial of ``count`` coefficients; at infinity that is its leading one."""
    return np.vstack([np.eye(count)[-1], np.vander(_POINTS[1:points], count, increasing=True)])


@cache
def _transforms(length: int) -> tuple[torch.Tensor, torch.Tensor, list[slice]]:
    """For a padded axis: the matrices into and out of the points, and each point's rows."""
    into = []
    out_of = []
    points: list[int] = []
    for tile in np.array_split(np.arange(length), math.ceil(length / _TILE)):
        size = len(tile) + 2
        window = np.eye(length + 2)[tile[0] : tile[0] + size, 1:-1]
        into.append(np.linalg.inv(_powers(size, size)).T @ window)
        out_of.append(_powers(size, len(tile)) @ np.eye(length)[tile])
        points += range(size)
    order = np.argsort(points, kind="stable")
    ends = np.append(0, np.cumsum(np.bincount(points))).tolist()
    return (
        torch.tensor(np.vstack(into)[order], dtype=torch.float32),
        torch.tensor(np.vstack(out_of)[order].T, dtype=torch.float32).contiguous(),
        list(map(slice, ends, ends[1:])),
    )
