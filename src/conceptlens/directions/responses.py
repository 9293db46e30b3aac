"""A score as a function of the layer in which some concepts lie.

Activations here are float64 ``(m, T, d)`` on the CPU, for directions of width d: T positions for
directions over channels, and T = 1 for directions as wide as the layer.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from conceptlens.core.batching import in_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import track
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.layers.activations import read_unpooled
from conceptlens.layers.axes import choose_pooling
from conceptlens.layers.head import Head
from conceptlens.layers.hooks import Taps
from conceptlens.network.tasks import Score, Target, choose_scorer

_T = TypeVar("_T")


class Responses:
    """Reads the inputs once. Their scores and gradients then come from any other activations."""

    def __init__(
        self,
        taps: Taps,
        inputs: Examples,
        concepts: Concepts,
        *,
        target: Target | None,
        score: Score,
        progress: bool,
    ) -> None:
        found = read_unpooled(taps, inputs, progress=progress)
        self.network, self.activation = taps.network, found.activation
        self.layer, self.directions = concepts.layer, torch.tensor(concepts.directions)
        self.by_channel = (
            choose_pooling(self.activation, self.layer, "auto", concepts.width) == "mean"
        )
        self._head, self._progress = Head(found), progress
        output, count = found.outputs, len(inputs)
        if callable(score) or not found.has_classes:
            with self.network.running():
                output, count = self._head(self.activation.values[:1]), 1
        self.scorer = choose_scorer(self.network, output, count, target=target, score=score)

    @property
    def precision(self) -> float:
        """The relative error to expect of a score or a gradient."""
        return max(1e-4, 8 * torch.finfo(self.network.dtype or torch.float32).eps)

    @property
    def description(self) -> dict[str, Any]:
        """The fields by which a result says what it is about."""
        return {"layer": self.layer, **self.scorer.about()}

    def each_batch(self, title: str, work: Callable[[slice, torch.Tensor], _T]) -> list[_T]:
        """``work(rows, activations)`` over the inputs. It may call ``scores`` and ``gradients``."""
        values = self.activation.values

        def step(rows: slice) -> _T:
            result = work(rows, self.by_position(values[rows]))
            advance(rows.stop - rows.start)
            return result

        with (
            self.network.running(gradients=True),
            track(title, len(values), enabled=self._progress) as advance,
        ):
            return list(in_batches(len(values), self._head.batch_size, step))

    def scores(self, points: torch.Tensor, rows: slice) -> torch.Tensor:
        """``(m,)``: the scores of the inputs ``rows``, with ``points`` as their activations."""
        output = self._head(self.as_layer(points), torch.arange(rows.start, rows.stop))
        return self.scorer(output, len(points))

    def gradients(self, points: torch.Tensor, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores, and their gradients ``(m, T, d)``."""
        points = points.detach().requires_grad_()
        try:
            scores = self.scores(points, rows)
            (slopes,) = torch.autograd.grad(scores.sum(), points)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("grad", "graph", "not implemented")):
                raise
            raise self.no_gradient() from error
        if not slopes.isfinite().all():
            raise ConceptLensError(
                f"The gradient at the layer {self.layer!r} holds NaN or infinity. "
                "Check the model's weights, or choose a later layer."
            )
        return scores.detach(), slopes

    def no_gradient(self) -> ConceptLensError:
        return ConceptLensError(
            f"The score has no gradient at the layer {self.layer!r}: it does not depend on it, or "
            "passes through detach, no_grad, NumPy or dead units. Choose another layer."
        )

    def by_position(self, values: torch.Tensor) -> torch.Tensor:
        """From the layer's own shape ``(m, ...)`` to ``(m, T, d)``."""
        if self.by_channel and values.ndim > 2:
            values = values.movedim(self.activation.channel_axis, -1)
        return values.reshape(len(values), -1, self.directions.shape[1]).double()

    def as_layer(self, points: torch.Tensor) -> torch.Tensor:
        """The inverse of ``by_position``."""
        like, axis = self.activation.values[:1], self.activation.channel_axis
        if not self.by_channel or like.ndim <= 2:
            return points.reshape(len(points), *like.shape[1:])
        shaped = points.reshape(len(points), *like.movedim(axis, -1).shape[1:])
        return shaped.movedim(-1, axis).contiguous()
