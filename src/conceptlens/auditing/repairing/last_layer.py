"""A classifier's last linear layer: its weights, its inputs, and copies with other weights."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.pipeline import Pipeline

from conceptlens.auditing.labelled import Labelled
from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import listed
from conceptlens.layers.calls import trace
from conceptlens.layers.hooks import hooked
from conceptlens.layers.naming import module_of
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output
from conceptlens.readers.bundle import ModelBundle

# The inputs on which the layer is shown to give the model's outputs: before a refit, where a few
# tell the poolings apart, and after it, in the copy.
_IDENTIFYING = 3
_VERIFIED = 8
# Those log-probabilities may differ by this and by the rounding of the model's type, and by ten
# times as much near zero. Another order of summing does less, and another layer far more.
_TOLERANCE = 1e-3
# Lower log-probabilities are not compared, since a model that ends in a softmax rounds them away.
_LEAST_LOG_PROBABILITY = -12
# An estimator's features are held densely, and in a few copies: each is then 1 GB.
_MOST_FEATURE_VALUES = 2**28
_POOLINGS = {
    "mean": lambda values: values.mean(dim=1),
    "last": lambda values: values[:, -1],
    "first": lambda values: values[:, 0],
}


@dataclass(frozen=True)
class Weights:
    """``matrix`` is ``(outputs, d)``. One output is the logit of class 1 against class 0."""

    matrix: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        """``(m, classes)``."""
        # In the features' own type, since widening them all would take more memory than they do.
        logits = features @ self.matrix.T.astype(features.dtype) + self.bias
        return np.asarray(np.c_[-logits, logits] / 2 if len(self.bias) == 1 else logits)

    def predicted(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self.logits(features).argmax(axis=1))

    def scaled(self, factor: float) -> "Weights":
        return Weights(factor * self.matrix, factor * self.bias)

    def for_each_class(self) -> "Weights":
        """The same classifier, with two rows in place of a lone one."""
        if len(self.bias) > 1:
            return self
        return Weights(np.r_[-self.matrix, self.matrix] / 2, np.r_[-self.bias, self.bias] / 2)


class LastLayer(ABC):
    """The linear map whose outputs are the model's logits.

    Attributes:
        runner: runs the model, and keeps the layer's input as the features.
    """

    name: str
    weights: Weights
    has_bias: bool

    def __init__(self, data: Labelled) -> None:
        self._data = data
        self._network = data.network
        self.runner = data.runner(self.capture)

    @abstractmethod
    def capture(self, batch: Batch) -> tuple[Output, torch.Tensor]:
        """The model's output, and the layer's input."""

    @abstractmethod
    def _copy(self, weights: Weights) -> Any:
        """A deep copy of the model, with these weights."""

    def as_held(self, weights: Weights) -> Weights:
        """Rounded as the layer will hold them, so that those are what is tested."""
        return weights

    def copy_with(self, weights: Weights) -> ModelBundle:
        """A copy of the model with these weights, once its own call has been seen to use them."""
        bundle = replace(self._network.bundle, model=self._copy(weights))
        some = self._data.take(self._data.drawn(_VERIFIED, "verified"))
        logits = self._data.runner(bundle=bundle)(some).values
        if not self._gives(weights, self.runner(some).features, logits):
            raise ConceptLensError(
                f"A copy of the model with new weights in {self.name!r} does not give the outputs "
                "that they should. The layer may also be used earlier in the model, or be reached "
                "through a function that still holds the original. Give a plain module that uses "
                "its last layer once."
            )
        return bundle

    def _is_last(self) -> bool:
        outputs = self.runner(self._data.take(np.arange(_IDENTIFYING)))
        return self._gives(self.weights, outputs.features, outputs.values)

    def _gives(self, weights: Weights, rows: np.ndarray, logits: np.ndarray) -> bool:
        if rows.shape[1] != weights.matrix.shape[1]:
            return False
        own, found = (
            torch.from_numpy(each).log_softmax(dim=1).clamp(min=_LEAST_LOG_PROBABILITY)
            for each in (logits, weights.logits(rows))
        )
        tolerance = _TOLERANCE + 8 * torch.finfo(self._network.dtype or torch.float32).eps
        if own.shape != found.shape:
            return False
        return torch.allclose(own, found, rtol=tolerance, atol=10 * tolerance)


def has_last_layer(network: Network) -> bool:
    model = network.bundle.model
    ends_linearly = isinstance(model, Pipeline) and len(model) > 1 and hasattr(model[-1], "coef_")
    return network.module is not None or ends_linearly


def last_layer(data: Labelled) -> LastLayer:
    return _OfPipeline(data) if data.network.module is None else _OfModule(data)


class _OfPipeline(LastLayer):
    """The last step of a pipeline of scikit-learn, such as TF-IDF and logistic regression."""

    def __init__(self, data: Labelled) -> None:
        super().__init__(data)
        self._pipeline = data.network.bundle.model
        self.name, last = self._pipeline.steps[-1]
        matrix = np.atleast_2d(_dense(last.coef_)).astype(float)
        self.weights = Weights(matrix, last.intercept_ + np.zeros(len(matrix)))
        self.has_bias = getattr(last, "fit_intercept", True)
        most = _MOST_FEATURE_VALUES // matrix.shape[1]
        if len(data.classes) > most:
            raise ConceptLensError(
                f"The pipeline has {matrix.shape[1]:,} features, which are too many for "
                f"{len(data.classes):,} inputs. Give at most {most:,}."
            )
        if not self._is_last():
            raise _not_linear()

    def capture(self, batch: Batch) -> tuple[Output, torch.Tensor]:
        features = self._pipeline[:-1].transform(batch).astype(np.float32)
        return self._network(batch), torch.from_numpy(_dense(features))

    def _copy(self, weights: Weights) -> Any:
        pipeline = copy.deepcopy(self._pipeline)
        pipeline[-1].coef_ = weights.matrix.reshape(pipeline[-1].coef_.shape)
        pipeline[-1].intercept_ = weights.bias
        return pipeline


class _OfModule(LastLayer):
    """A linear layer, or a 1 × 1 convolution."""

    def __init__(self, data: Labelled) -> None:
        super().__init__(data)
        self._root = module_of(data.network)
        calls = [call for _, call in trace(data.network, data.examples.first()).walk()]
        last = next((c for c in reversed(calls) if c.has_weights and not c.children), None)
        if last is not None and isinstance(last.module, torch.nn.Linear | torch.nn.Conv2d):
            self.name = last.name
            self.module = last.module
            self._check_own_weights()
            matrix = to_numpy(last.module.weight)
            bias = np.zeros(len(matrix)) if last.module.bias is None else to_numpy(last.module.bias)
            self.weights = Weights(
                matrix.reshape(len(matrix), -1).astype(float), bias.astype(float)
            )
            self.has_bias = last.module.bias is not None
            for pooling in _POOLINGS:
                self._pooling = pooling
                if self._is_last():
                    return
        raise _not_linear()

    def capture(self, batch: Batch) -> tuple[Output, torch.Tensor]:
        """The model's output, and the layer's input with its positions pooled."""
        seen: list[torch.Tensor] = []
        with hooked(
            self._root, [], [(self.module, lambda _, given: seen.append(given[0].clone()))]
        ):
            output = self._network(batch)
        values = seen[-1].movedim(1, -1) if isinstance(self.module, torch.nn.Conv2d) else seen[-1]
        return output, _POOLINGS[self._pooling](values.reshape(len(values), -1, values.shape[-1]))

    def as_held(self, weights: Weights) -> Weights:
        matrix, bias = (
            torch.from_numpy(each).to(self.module.weight.dtype).double().numpy()
            for each in (weights.matrix, weights.bias)
        )
        return Weights(matrix, bias)

    def _copy(self, weights: Weights) -> Any:
        copies: dict[int, Any] = {}
        model = copy.deepcopy(self._network.bundle.model, copies)
        layer = copies[id(self.module)]
        with torch.no_grad():
            layer.weight.copy_(torch.from_numpy(weights.matrix).reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(torch.from_numpy(weights.bias))
        return model

    def _check_own_weights(self) -> None:
        own = [each for each in (self.module.weight, self.module.bias) if each is not None]
        if not all(isinstance(each, torch.nn.Parameter) for each in own):
            raise ConceptLensError(
                f"The weights of {self.name!r} are computed from others, as after pruning or "
                "weight normalisation, so new ones would be overwritten. Make them permanent "
                "first, as with torch.nn.utils.prune.remove."
            )
        places = {_place_of(each) for each in own}
        tied = [
            name or "the model"
            for name, module in self._root.named_modules()
            if module is not self.module
            and any(_place_of(each) in places for each in module.parameters(recurse=False))
        ]
        if tied:
            raise ConceptLensError(
                f"The weights of {self.name!r} are tied to those of {listed(tied)}, so new ones "
                "would change both. Give the layer its own copy where the model is built, as with "
                "layer.weight = torch.nn.Parameter(layer.weight.clone())."
            )


def _place_of(parameter: torch.Tensor) -> int:
    """Equal for tied weights. A tensor that only wraps another has no memory, so its id serves."""
    return parameter.data_ptr() or id(parameter)


def _dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if sparse.issparse(values) else values)


def _not_linear() -> ConceptLensError:
    return ConceptLensError(
        "A repair refits the model's last linear layer, and this model's outputs are not those "
        "of such a layer. Give the part of the model that ends in it, before any scaling or "
        "choice of classes, and merge any adapter first."
    )
