"""A model split at one layer: a set's activations there, and the scores of any other values.

Shapes: n examples in the set, m in a batch, p positions, d channels.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from conceptlens.core.batching import map_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import copy_on_cpu
from conceptlens.layers.gathering import refuse_nan
from conceptlens.layers.head import Head, Read
from conceptlens.layers.hooks import HookedLayers, no_gradient
from conceptlens.layers.naming import tensors_in
from conceptlens.layers.reader import LayerReader
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.network.tasks import Score, Target

# From the values and the rows of a batch, to some tensors.
Work = Callable[[torch.Tensor, np.ndarray], Sequence[torch.Tensor]]


class SplitModel:
    """The examples' unpooled activations at a layer, and the head that follows it.

    Args:
        width: that of some directions. If they span the whole layer, it is one position.
        score, target: what ``scores`` gives. With no target, the class predicted most often.
        read: without a score, what is kept of the model's output.
        traces: whether the head will run often enough to repay recording it.

    Attributes:
        values: ``(n, p, d)`` on the CPU, in at least float32. Short sequences end in zeros.
        is_real: boolean ``(n, p)``, false on padding.
        activation: the same in the layer's own shape.
        pooling: ``"flatten"`` if the layer is one position, and otherwise ``"mean"``.
        outputs: ``(n, ...)``; with a score, the ``matrix`` of its task.
        reader: reads other sets at the same layer.
    """

    def __init__(
        self,
        hooks: HookedLayers,
        examples: Examples,
        *,
        width: int | None = None,
        score: Score | None = None,
        target: Target | None = None,
        read: Read | None = None,
        traces: bool = True,
        progress: bool,
    ) -> None:
        self.hooks = hooks
        self.network = hooks.network
        self.name = hooks.name
        self.examples = examples
        self.progress = progress
        self.reader = LayerReader(hooks, progress=progress)
        self._traces = traces
        self._read = read or _digest
        if score is not None:
            self.scorer = hooks.scorer(examples.first(), target=target, score=score)
            self._traces = traces and hooks.completed is None
            self._read = self._score_and_digest if callable(score) else self.scorer.task.matrix
        custom = score if callable(score) else None
        found = self.reader.activations(examples, pooled=False, read=self._read, score=custom)
        tensor = found.tensors[self.name]
        self.pooling = tensor.pooling("mean", width)
        self.activation = tensor.padded(width or 0)
        self.values, self.is_real = self.activation.by_position(self.pooling)
        assert found.outputs is not None
        self._expected = found.outputs
        self.outputs = found.outputs[:, :1] if callable(score) else found.outputs
        if score is not None and target is None:
            self.scorer = self.scorer.elected(self.outputs.argmax(dim=1).numpy())

    @cached_property
    def head(self) -> Head:
        return Head(
            self.hooks,
            self.examples,
            self.activation,
            read=self._read,
            expected=self._expected,
            traces=self._traces,
        )

    @property
    def positions(self) -> tuple[int, ...]:
        """The shape that the p positions have in the layer."""
        shape = self.activation.values.movedim(self.activation.channel_axis, -1).shape
        return () if self.pooling == "flatten" else tuple(shape[1:-1])

    def as_layer(self, values: torch.Tensor) -> torch.Tensor:
        """From ``(m, p, d)`` to the layer's own shape."""
        if not self.positions:
            return values.reshape(len(values), *self.activation.values.shape[1:])
        return values.unflatten(1, self.positions).movedim(-1, self.activation.channel_axis)

    def output(self, values: torch.Tensor, rows: np.ndarray | torch.Tensor, read: Read) -> Output:
        """``read`` of the model's output, when ``values`` replace those of the examples ``rows``.

        It is differentiable. Call it inside ``Network.running``, on ``head.batch_size`` at most.
        """
        return self.head(self.as_layer(values), rows.tolist(), read)

    def scores(self, values: torch.Tensor, rows: np.ndarray | torch.Tensor) -> torch.Tensor:
        """``(m,)``, as ``output``."""
        scores: torch.Tensor = self.output(values, rows, self.scorer)
        return scores

    def gradients(
        self, values: torch.Tensor, rows: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores, and their gradients ``(m, p, d)``."""
        values = values.detach().requires_grad_()
        try:
            scores = self.scores(values, rows)
            (slopes,) = torch.autograd.grad(scores.sum(), values)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("grad", "graph", "not implemented")):
                raise
            raise no_gradient(self.hooks.layers[0]) from error
        refuse_nan(slopes, "gradients", self.name, self.examples, rows)
        return scores.detach(), slopes

    def each_batch(
        self, work: Work, title: str = "", rows: np.ndarray | None = None
    ) -> list[torch.Tensor]:
        """Run all the examples, or ``rows``, with gradients on. Join each of ``work``'s results."""
        chosen = np.arange(len(self.values)) if rows is None else rows

        def step(part: slice) -> Sequence[torch.Tensor]:
            return [each.detach() for each in work(self.values[chosen[part]], chosen[part])]

        size = self.head.batch_size
        progress = self.progress and bool(title)
        with self.network.running(gradients=True):
            found = map_batches(title, len(chosen), size, step, progress=progress)
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def _score_and_digest(self, output: Output, rows: int) -> torch.Tensor:
        digest = _digest(output, rows)
        return torch.cat([self.scorer.task.matrix(output, rows).to(digest), digest], dim=1)


def _digest(output: Output, rows: int) -> torch.Tensor:
    """A row of numbers an example, by which outputs of any form can be compared."""
    try:
        return copy_on_cpu(output_matrix(output, rows))
    except ConceptLensError:
        first = next((each for each in tensors_in(output) if len(each) == rows), None)
        if first is None:
            raise
        return copy_on_cpu(first).reshape(rows, -1).norm(dim=1, keepdim=True)
