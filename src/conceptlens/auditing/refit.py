"""A classifier's last linear layer, and a new one that is blind to a concept."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax
from torch.nn import functional

from conceptlens.auditing.labelled import Labelled
from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import listed
from conceptlens.layers.calls import trace
from conceptlens.layers.hooks import hooked
from conceptlens.layers.naming import module_of
from conceptlens.network.batches import Batch
from conceptlens.network.outputs import Output
from conceptlens.readers.bundle import ModelBundle

# The cost, in nats, of moving a logit by 1 when the concept is added.
_INVARIANCE = 1.0
# Validation would set the ridge too low on inputs that hold the shortcut, so this one serves there.
_RIDGE = 0.3
# Where it is deleted, these are tried. A saturated layer keeps the class in its faintest features.
_RIDGES = _RIDGE / 10.0 ** np.arange(6)
# The ridge pulls towards this share of the old weights, since they lean on the shortcut.
_KEPT = 0.5
# The inputs on which the layer is shown to give the model's outputs: before a refit, where a few
# tell the poolings apart, and after it, in the copy.
_IDENTIFYING = 3
_VERIFIED = 8
# Those log-probabilities may differ by this and by the rounding of the model's type, and by ten
# times as much near zero. Another order of summing does less, and another layer far more.
_TOLERANCE = 1e-3
# Lower log-probabilities are not compared, since a model that ends in a softmax rounds them away.
_LEAST_LOG_PROBABILITY = -12
# L-BFGS on a convex loss: the most steps, and how many it remembers. They bound time and memory.
_MOST_STEPS = 300
_HISTORY = 20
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
        logits = features @ self.matrix.T + self.bias
        return np.asarray(np.c_[-logits, logits] / 2 if len(self.bias) == 1 else logits)

    def predicted(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self.logits(features).argmax(axis=1))

    def for_each_class(self) -> "Weights":
        """The same classifier, with two rows in place of a lone one."""
        if len(self.bias) > 1:
            return self
        return Weights(np.r_[-self.matrix, self.matrix] / 2, np.r_[-self.bias, self.bias] / 2)


@dataclass(frozen=True)
class TrainingSet:
    """What a refit learns from, as inputs of the last layer.

    Attributes:
        rows: ``(n, d)``, the inputs as they are.
        deleted: the same with the concepts deleted, if they could be. Those have no shortcut to
            teach, so they are fitted in place of ``rows``.
        shifts: for each concept ``(pairs, d)``, what adding it does.
    """

    rows: np.ndarray
    deleted: np.ndarray | None
    classes: np.ndarray
    shifts: list[np.ndarray]

    def __getitem__(self, chosen: np.ndarray) -> "TrainingSet":
        deleted = None if self.deleted is None else self.deleted[chosen]
        return TrainingSet(self.rows[chosen], deleted, self.classes[chosen], self.shifts)

    @property
    def fitted(self) -> np.ndarray:
        return self.rows if self.deleted is None else self.deleted

    @property
    def all_shifts(self) -> np.ndarray:
        """Those of adding the concepts, and those that the inputs' own concepts made."""
        own = self.rows - self.fitted
        return np.vstack([*self.shifts, own[own.any(axis=1)]])


class LastLayer:
    """The linear layer, or 1 × 1 convolution, whose outputs are the model's logits.

    Attributes:
        runner: runs the model, and keeps the layer's input as the features.
    """

    def __init__(self, data: Labelled) -> None:
        if data.network.module is None:
            raise ConceptLensError(
                f"{data.network.bundle.name} is not a PyTorch module, so it has no layer to refit. "
                "Train it again without the inputs or the words that the audit lists."
            )
        self._data = data
        self._network = data.network
        self._root = module_of(data.network)
        self.runner = data.runner(self._capture)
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
            some = data.take(np.arange(_IDENTIFYING))
            for pooling in _POOLINGS:
                self._pooling = pooling
                outputs = self.runner(some)
                if self._gives(self.weights, outputs.features, outputs.values):
                    return
        raise ConceptLensError(
            "A repair refits the model's last linear layer, and this model's outputs are not those "
            "of such a layer. Give the part of the model that ends in it, before any scaling or "
            "choice of classes, and merge any adapter first."
        )

    def _capture(self, batch: Batch) -> tuple[Output, torch.Tensor]:
        """The model's output, and the layer's input with its positions pooled."""
        seen: list[torch.Tensor] = []
        with hooked(
            self._root, [], [(self.module, lambda _, given: seen.append(given[0].clone()))]
        ):
            output = self._network(batch)
        values = seen[-1].movedim(1, -1) if isinstance(self.module, torch.nn.Conv2d) else seen[-1]
        return output, _POOLINGS[self._pooling](values.reshape(len(values), -1, values.shape[-1]))

    def refitted(self, training: TrainingSet, ridge: float) -> Weights:
        """New weights, rounded as the layer will hold them, so that those are what is tested."""
        new = _refitted(self.weights, training, ridge, has_bias=self.module.bias is not None)
        matrix, bias = (
            torch.from_numpy(each).to(self.module.weight.dtype).double().numpy()
            for each in (new.matrix, new.bias)
        )
        return Weights(matrix, bias)

    def best_ridge(self, training: TrainingSet, validation: TrainingSet) -> float:
        """Weaken the ridge for as long as that lowers the cross-entropy of ``validation``."""
        if training.deleted is None:
            return _RIDGE
        best = _RIDGE
        least = np.inf
        for ridge in _RIDGES.tolist():
            weights = self.refitted(training, ridge)
            loss = cross_entropy(weights.logits(validation.fitted), validation.classes)
            if loss >= least:
                break
            best = ridge
            least = loss
        return best

    def copy_with(self, weights: Weights) -> ModelBundle:
        """A copy of the model with these weights, once its own call has been seen to use them."""
        copies: dict[int, Any] = {}
        bundle = self._network.bundle
        bundle = replace(bundle, model=copy.deepcopy(bundle.model, copies))
        layer = copies[id(self.module)]
        with torch.no_grad():
            layer.weight.copy_(torch.from_numpy(weights.matrix).reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(torch.from_numpy(weights.bias))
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


def _place_of(parameter: torch.Tensor) -> int:
    """Equal for tied weights. A tensor that only wraps another has no memory, so its id serves."""
    return parameter.data_ptr() or id(parameter)


def cross_entropy(logits: np.ndarray, classes: np.ndarray) -> float:
    """The mean, in nats."""
    return float(-log_softmax(logits, axis=1)[np.arange(len(classes)), classes].mean())


def _refitted(old: Weights, training: TrainingSet, ridge: float, *, has_bias: bool) -> Weights:
    """Project each concept's mean shift out, and fit every class again.

    The loss is the cross-entropy, plus a ridge penalty towards the old weights, plus the
    mean square of what the remaining shifts do to the logits.
    """
    rows = training.fitted
    means = np.array([each.mean(axis=0) for each in training.shifts])
    projection = np.eye(rows.shape[1]) - np.linalg.pinv(means) @ means
    centre = rows.mean(axis=0) if has_bias else np.zeros_like(rows[0])
    scale = float(np.sqrt(np.square((rows - centre) @ projection).sum(axis=1).mean())) or 1.0
    x = torch.from_numpy((rows - centre) @ projection / scale)
    moves = torch.from_numpy(training.all_shifts @ projection / scale)
    whole = old.for_each_class()
    start = np.c_[whole.matrix @ projection * scale, whole.matrix @ centre + whole.bias]
    fitted = _solved(
        x,
        torch.from_numpy(training.classes).long(),
        moves,
        _KEPT * torch.from_numpy(start),
        ridge,
        has_bias,
    )
    matrix = fitted[:, :-1] @ projection / scale
    bias = fitted[:, -1] - matrix @ centre
    if len(old.bias) == 1:
        return Weights(np.diff(matrix, axis=0), np.diff(bias))
    return Weights(matrix, bias)


def _solved(
    x: torch.Tensor,
    y: torch.Tensor,
    moves: torch.Tensor,
    start: torch.Tensor,
    ridge: float,
    has_bias: bool,
) -> np.ndarray:
    """The classes' weights, with their biases last."""
    # Steps are taken in whitened coordinates, or faint features would need thousands of them.
    stacked = torch.cat([x / len(x) ** 0.5, moves / len(moves) ** 0.5])
    _, spreads, axes = torch.linalg.svd(stacked, full_matrices=False)
    whitening = axes / (spreads.square() + ridge / len(x)).sqrt()[:, None]
    basis = torch.block_diag(whitening, start.new_ones(1, 1))
    steps = start.new_zeros(len(start), len(basis), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [steps], max_iter=_MOST_STEPS, history_size=_HISTORY, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        change = steps @ basis
        weights = (start + change)[:, :-1]
        logits = x @ weights.T
        if has_bias:
            logits = logits + (start + change)[:, -1]
        total = functional.cross_entropy(logits, y)
        moved = moves @ (weights - weights.mean(dim=0)).T
        total = total + _INVARIANCE * moved.square().sum(dim=1).mean()
        # Nothing else stops the biases from rising together.
        distance = change[:, :-1].square().sum() + change[:, -1].sum().square()
        total = total + ridge / len(x) * distance
        torch.autograd.backward(total)
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return (start + steps @ basis).numpy(force=True)
