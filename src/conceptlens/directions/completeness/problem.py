"""A model, a layer and labelled inputs, read once for any number of decoders."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError
from conceptlens.directions.completeness.decoder import Moments
from conceptlens.directions.completeness.scoring import Scoring
from conceptlens.layers.activations import LayerActivations

_MOST_ROWS = 4096


class Problem(ABC):
    """Activations by part, and the way from decoded ones to outputs.

    Attributes:
        parts: ``(n, p, d)``. Directions as wide as the whole layer have one part.
        is_real: ``(n, p, 1)``, 0 on padding and otherwise 1.
        rows_at_once: how many decoded examples suit one call of ``outputs``.
    """

    parts: torch.Tensor
    is_real: torch.Tensor
    scoring: Scoring
    rows_at_once: int = _MOST_ROWS

    def scores(self, directions: np.ndarray) -> torch.Tensor:
        """Standardised scores ``(n, p, f)``, in which score j belongs to direction j mod k.

        They are plain dot products: least-squares coefficients would let one concept's score
        carry what only another direction sees.
        """
        products = self._arranged(self.parts @ self.parts.new_tensor(directions).T).double()
        is_real = self.is_real[:, : products.shape[1]]
        seen = products[self.scoring.fitting][is_real[self.scoring.fitting, :, 0] > 0]
        # A score that varies by rounding alone must not be magnified into a signal.
        size = max(float(self.parts.max()), -float(self.parts.min()), 1e-30)
        varies = seen.std(dim=0) > 8 * torch.finfo(self.parts.dtype).eps * size
        scale = torch.where(varies, 1 / seen.std(dim=0), 0)
        return ((products - seen.mean(dim=0)) * scale * is_real).float()

    @abstractmethod
    def moments(self, scores: torch.Tensor) -> Moments:
        """Where decoders of these scores start."""

    @abstractmethod
    def outputs(self, decoded: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """``(g, rows, outputs)`` from decoded parts ``(g, rows, p, d)``. Call it in ``running``."""

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Gradients on, and the model frozen."""

    @abstractmethod
    def _arranged(self, products: torch.Tensor) -> torch.Tensor:
        """What a decoder reads, from each part's products with the directions."""


class ModelProblem(Problem):
    """Decoded activations pass through the model's own head."""

    def __init__(self, layer: LayerActivations, scoring: Scoring) -> None:
        self._layer, self.scoring, self.parts = layer, scoring, layer.values
        if not layer.head.is_cut:
            raise ConceptLensError(
                f"The model's output also depends on paths that bypass the layer {layer.name!r}, "
                "such as a skip connection, so even no concepts at all could look complete. Find "
                "the concepts at a layer that everything passes through, such as a whole block."
            )
        self.rows_at_once = min(layer.head.batch_size, _MOST_ROWS)
        self.is_real = (layer.is_real | layer.activation.reads_padding)[..., None].float()
        self._is_padded = not self.is_real.all()

    def moments(self, scores: torch.Tensor) -> Moments:
        return Moments.of(scores, self.parts, self.is_real, self.scoring.fitting)

    def outputs(self, decoded: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        decoded = decoded * self.is_real[rows] if self._is_padded else decoded
        size, matrix = self._layer.head.batch_size, self.scoring.answers.task.matrix
        pairs = zip(
            decoded.flatten(0, 1).split(size), rows.repeat(len(decoded)).split(size), strict=True
        )
        found = torch.cat([self._layer.output(*pair, matrix) for pair in pairs])
        if decoded.requires_grad and not found.requires_grad:
            raise ConceptLensError(
                "No gradient passes from the model's output to the concepts' layer, so a decoder "
                "cannot be fitted. Choose a layer after any hard threshold, detach or no_grad."
            )
        return found.cpu().float().unflatten(0, (len(decoded), len(rows)))

    def running(self) -> AbstractContextManager[None]:
        return self._layer.network.running(gradients=True)

    def _arranged(self, products: torch.Tensor) -> torch.Tensor:
        if products.shape[1] == 1:
            return products
        # Equation 1 lets a part depend on all the others; their mean is a cheap view of them.
        total = (products * self.is_real).sum(dim=1, keepdim=True)
        mean = total / self.is_real.sum(dim=1, keepdim=True).clamp(min=1)
        return torch.cat([products, mean.expand_as(products)], dim=2)


class DataProblem(Problem):
    """The inputs are their own activations, and a decoder gives the logits."""

    def __init__(self, parts: torch.Tensor, scoring: Scoring) -> None:
        self.parts, self.is_real, self.scoring = parts, torch.ones(*parts.shape[:2], 1), scoring

    def moments(self, scores: torch.Tensor) -> Moments:
        return Moments.none(scores.shape[2], len(self.scoring.answers.classes))

    def outputs(self, decoded: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return decoded[:, :, 0]

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad():
            yield

    def _arranged(self, products: torch.Tensor) -> torch.Tensor:
        return products.flatten(1)[:, None]


def data_parts(inputs: Any, width: int) -> torch.Tensor:
    """An array of inputs as ``(n, p, width)``; channels are last of three axes, else on axis 1."""
    values = torch.from_numpy(finite_numbers("the inputs", inputs))
    if values.ndim < 2 or not values.numel():
        raise ConceptLensError("Without a model, give the inputs as rows of numbers.")
    if values[0].numel() != width:
        axis = -1 if values.ndim == 3 and values.shape[-1] == width else 1
        if values.shape[axis] != width:
            raise ConceptLensError(
                f"The directions are {width:,} wide, and an input has shape "
                f"{tuple(values.shape[1:])}. Without a model, give directions among the inputs."
            )
        values = values.movedim(axis, -1)
    return values.reshape(len(values), -1, width)
