"""A set's whole activations at one layer, and the rest of the model as a function of them.

Shapes: n examples in the set, m in a batch, p positions, d channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from conceptlens.core.batching import map_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import Activation, widened
from conceptlens.layers.head import Head, Read
from conceptlens.layers.hooks import HookedLayers, no_gradient
from conceptlens.layers.naming import tensors_in
from conceptlens.network.batches import Batch, in_order
from conceptlens.network.outputs import Output, ScoreFunction, output_matrix
from conceptlens.network.tasks import Score, Target

# From the values and the rows of a batch, to some tensors.
Work = Callable[[torch.Tensor, np.ndarray], Sequence[torch.Tensor]]


class LayerActivations:
    """Reads the examples once. Outputs, scores and gradients then come from any other values.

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
        expected, lengths: each example's ``read``, and its length before it was padded.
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
        self.hooks, self.examples, self.progress = hooks, examples, progress
        self.network, self.name, self.traces = hooks.network, hooks.name, traces
        self.read = read or _digest
        if score is not None:
            self.scorer = hooks.scorer(examples.first(), target=target, score=score)
            self.traces = traces and hooks.completed is None
            self.read = self._score_and_digest if callable(score) else self.scorer.task.matrix
        batches, self.expected = self._run(score if callable(score) else None)
        self.activation, self.lengths = _joined(batches, examples)
        self.pooling = self.activation.pooling("mean", width)
        self.activation = self.activation.padded(width or 0)
        self.values, self.is_real = self.activation.by_position(self.pooling)
        self.outputs = self.expected[:, :1] if callable(score) else self.expected
        if score is not None and target is None:
            self.scorer = self.scorer.elected(self.outputs.argmax(dim=1).numpy())

    @cached_property
    def head(self) -> Head:
        return Head(self)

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

        size, progress = self.head.batch_size, self.progress and bool(title)
        with self.network.running(gradients=True):
            found = map_batches(title, len(chosen), size, step, progress=progress)
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def _score_and_digest(self, output: Output, rows: int) -> torch.Tensor:
        digest = _digest(output, rows)
        return torch.cat([self.scorer.task.matrix(output, rows).to(digest), digest], dim=1)

    def _run(
        self, score: ScoreFunction | None
    ) -> tuple[list[tuple[np.ndarray, Activation]], torch.Tensor]:
        batches, outputs = [], []

        def work(rows: np.ndarray, batch: Batch) -> None:
            seen = []

            def keep(activation: Activation) -> None:
                seen.append(replace(activation, values=_kept(activation.values)))
                refuse_nan(seen[-1].values, "activations", self.name, self.examples, rows)

            outputs.append((rows, _kept(self.read(self.hooks.run(batch, keep), len(rows)))))
            batches.append((rows, seen[-1]))

        with self.network.running():
            self.examples.each_batch(work, progress=self.progress, score=score)
        return batches, in_order(outputs)


def refuse_nan(
    values: torch.Tensor, kind: str, layer: str, examples: Examples, rows: np.ndarray
) -> None:
    """Name the first of the examples ``rows`` whose ``values`` are not all finite."""
    for place in (~values.reshape(len(values), -1).sum(dim=1).isfinite()).nonzero():
        if not values[place].isfinite().all():  # A sum may also overflow.
            raise ConceptLensError(
                f"The {kind} at the layer {layer!r} contain NaN or infinity for "
                f"{examples.describe(int(rows[int(place)]))}. Check the model's weights, and that "
                "it can take this example."
            )


def _digest(output: Output, rows: int) -> torch.Tensor:
    """A row of numbers an example, by which outputs of any form can be compared."""
    try:
        return _kept(output_matrix(output, rows))
    except ConceptLensError:
        first = next((each for each in tensors_in(output) if len(each) == rows), None)
        if first is None:
            raise
        return _kept(first).reshape(rows, -1).norm(dim=1, keepdim=True)


def _kept(values: torch.Tensor) -> torch.Tensor:
    return widened(values).to("cpu", copy=True)


def _joined(
    batches: list[tuple[np.ndarray, Activation]], examples: Examples
) -> tuple[Activation, torch.Tensor]:
    """One activation, and each example's length before it was padded."""
    largest = max((each for _, each in batches), key=lambda each: each.values[0].numel())
    values = largest.values.new_empty(len(examples), *largest.values.shape[1:])
    lengths = torch.zeros(len(examples), dtype=torch.long)
    is_real = torch.ones(len(examples), largest.length, dtype=torch.bool)
    while batches:  # Each is freed once it is copied.
        rows, part = batches.pop()
        lengths[rows] = part.length
        part = part.padded(values[0].numel())
        if part.values.shape[1:] != values.shape[1:]:
            raise ConceptLensError(
                f"The layer {part.layer!r} has shape {tuple(part.values.shape[1:])} for "
                f"{examples.describe(rows[0])}, and {tuple(values.shape[1:])} for other "
                "examples. Give examples of one size."
            )
        values[rows] = part.values
        if part.is_real is not None:
            is_real[rows] = part.is_real.cpu()
    return replace(largest, values=values, is_real=None if is_real.all() else is_real), lengths
