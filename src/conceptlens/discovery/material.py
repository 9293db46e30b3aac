"""The inputs at one layer, read once for finding concepts and for judging them.

Shapes: n inputs, p positions, d channels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from conceptlens.core.batching import in_batches
from conceptlens.inputs.examples import Examples
from conceptlens.layers.activations import Unpooled
from conceptlens.layers.axes import Activation
from conceptlens.layers.head import Head
from conceptlens.layers.pooled import read_each
from conceptlens.network.batches import in_order
from conceptlens.network.tasks import Scorer


@dataclass(frozen=True)
class Pieces:
    """Patches or phrases.

    Attributes:
        vectors: float32 ``(N, d)``.
        owners: ``(N,)``, the input that each comes from.
        show: a piece's preview, from its number.
        spread: from an input and a value for each of its pieces, to a map and the input's words.
    """

    vectors: torch.Tensor
    owners: np.ndarray
    show: Callable[[int], bytes | str]
    spread: Callable[[int, np.ndarray], tuple[np.ndarray, tuple[str, ...]]] | None = None


@dataclass(eq=False)
class Material:
    """What a method may use. Index it by the rows that the method is given.

    Attributes:
        found: the pass over the inputs, with ``examples``, ``outputs`` and ``taps.network``.
        parts: ``(n, p, d)``; p is 1 for a layer without positions.
        real: boolean ``(n, p)``: false on padding, and on tokens that the model never reads.
        kind: ``"pictures"``, ``"text"`` or ``"other"``.
        scorer: from the model's output to the target's score.
        random: the pass over the user's ``random`` examples, if any.
        pooling: how an example becomes one vector: the ``"mean"`` of its positions, its
            ``"first"`` token, or with ``"flatten"`` all its values.
        cache: for work that a method shares between its runs.
    """

    found: Unpooled
    parts: torch.Tensor
    real: torch.Tensor
    kind: str
    scorer: Scorer
    seed: int
    progress: bool
    random: Unpooled | None = None
    pooling: str = "mean"
    cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def layer(self) -> str:
        return self.found.taps.layers[0].name

    @cached_property
    def head(self) -> Head:
        return Head(self.found)

    def outputs(self, parts: torch.Tensor, rows: torch.Tensor) -> Any:
        """The model's output when ``(m, p, d)`` replaces the layer of the inputs ``rows``.

        It is differentiable. Call it inside ``Network.running``, on ``head.batch_size`` at most.
        """
        activation = self.found.activation
        axis = -1 if self.pooling == "flatten" else activation.channel_axis
        shape = activation.values.movedim(axis, -1).shape[1:]
        return self.head(parts.reshape(len(parts), *shape).movedim(-1, axis), rows)

    def gradients(self, rows: np.ndarray) -> Iterator[torch.Tensor]:
        """The score's gradient at these inputs' parts, a batch ``(m, p, d)`` at a time."""

        def work(batch: slice) -> torch.Tensor:
            with self.found.taps.network.running(gradients=True):
                some = torch.from_numpy(rows[batch])
                parts = self.parts[some].clone().requires_grad_()
                total = self.scorer(self.outputs(parts, some), len(some)).sum()
                if not total.requires_grad:
                    return torch.zeros_like(parts)
                return torch.autograd.grad(total, parts, materialize_grads=True)[0]

        return in_batches(len(rows), self.head.batch_size, work)

    def vectors(self, source: Any, *, name: str, progress: bool = False) -> torch.Tensor:
        """Run other examples, such as crops, as far as the layer: ``(m, d)``."""
        taps = self.found.taps

        def read(activation: Activation) -> torch.Tensor:
            parts, real = parts_of(activation, self.pooling)
            return (parts * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)

        examples = Examples(taps.network, source, name=name)
        return in_order(read_each(taps, examples, read, progress=progress)).float()

    def pieces(self, rows: np.ndarray) -> Pieces:
        """The inputs' phrases, feature-map positions or crops; for other inputs, their parts."""
        from conceptlens.discovery.pieces import pieces_of

        return pieces_of(self, rows)


def parts_of(activation: Activation, pooling: str) -> tuple[torch.Tensor, torch.Tensor]:
    """An activation as parts ``(m, p, d)`` on the CPU, and which of them are real ``(m, p)``."""
    values = activation.values.detach().cpu()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if pooling == "flatten" or values.ndim < 3:
        return values.reshape(len(values), 1, -1), torch.ones(len(values), 1, dtype=torch.bool)
    parts = values.movedim(activation.channel_axis, -1).flatten(1, -2)
    real = torch.ones(parts.shape[:2], dtype=torch.bool)
    if activation.real is not None:
        real &= activation.real.cpu()
    if pooling == "first":
        real[:, 1:] = False
    return parts, real
