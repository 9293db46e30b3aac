"""A classifier's last linear layer, and a new one that is blind to a concept."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from conceptlens.auditing.labelled import Labelled, Seen
from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.layers.calls import trace
from conceptlens.layers.hooks import hooked
from conceptlens.layers.naming import module_of
from conceptlens.network.batches import Batch
from conceptlens.network.outputs import Output

# The cost, in nats, of moving a logit by 1 when the concept is added.
_INVARIANCE = 1.0
# Cross-validation would set the ridge too low, since every fold holds the shortcut too.
_RIDGE, _KEPT = 0.3, 0.5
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

    def __call__(self, rows: np.ndarray) -> Seen:
        logits = rows @ self.matrix.T + self.bias
        return Seen(np.c_[-logits, logits] / 2 if len(self.bias) == 1 else logits, rows)


class LastLayer:
    """The linear layer, or 1 × 1 convolution, whose outputs are the model's logits."""

    def __init__(self, data: Labelled) -> None:
        if data.network.module is None:
            raise ConceptLensError(
                f"{data.network.bundle.name} is not a PyTorch module, so it has no layer to refit. "
                "Train it again without the inputs or the words that the audit lists."
            )
        self._network, self._root = data.network, module_of(data.network)
        calls = [call for _, call in trace(data.network, data.examples.first()).walk()]
        last = next((c for c in reversed(calls) if c.has_weights and not c.children), None)
        if last is not None and isinstance(last.module, torch.nn.Linear | torch.nn.Conv2d):
            self.name, self.module = last.name, last.module
            if not isinstance(last.module.weight, torch.nn.Parameter):
                raise ConceptLensError(
                    f"The weights of {last.name!r} are computed from others, as after pruning or "
                    "weight normalisation, so new ones would be overwritten. Make them permanent "
                    "first, as with torch.nn.utils.prune.remove."
                )
            matrix = to_numpy(last.module.weight)
            bias = np.zeros(len(matrix)) if last.module.bias is None else to_numpy(last.module.bias)
            self.weights = Weights(
                matrix.reshape(len(matrix), -1).astype(float), bias.astype(float)
            )
            some = data.take(np.arange(3))
            for self._pooling in _POOLINGS:
                if self._gives(data.run(some, self.capture)):
                    return
        raise ConceptLensError(
            "A repair refits the model's last linear layer, and this model's outputs are not those "
            "of such a layer. Give the part of the model that ends in it, before any scaling or "
            "choice of classes, and merge any adapter first."
        )

    def capture(self, batch: Batch) -> tuple[Output, torch.Tensor]:
        """The model's output, and the layer's input with its positions pooled."""
        seen: list[torch.Tensor] = []
        with hooked(
            self._root, [], [(self.module, lambda _, given: seen.append(given[0].clone()))]
        ):
            output = self._network(batch)
        values = seen[-1].movedim(1, -1) if isinstance(self.module, torch.nn.Conv2d) else seen[-1]
        return output, _POOLINGS[self._pooling](values.reshape(len(values), -1, values.shape[-1]))

    def _gives(self, seen: Seen) -> bool:
        if seen.rows.shape[1] != self.weights.matrix.shape[1]:
            return False
        own, found = (torch.from_numpy(each.logits) for each in (seen, self.weights(seen.rows)))
        loose = 1e-3 + 8 * torch.finfo(self._network.dtype or torch.float32).eps
        own, found = (each.log_softmax(dim=1).clamp(min=-12) for each in (own, found))
        return own.shape == found.shape and torch.allclose(own, found, loose, 10 * loose)


def refitted(
    old: Weights, rows: np.ndarray, classes: np.ndarray, shifts: list[np.ndarray], *, has_bias: bool
) -> Weights:
    """Project each concept's mean shift out, and fit the labelled classes again.

    The loss is the cross-entropy, plus a ridge penalty towards the old weights, plus the
    mean square of what the remaining ``shifts`` ``(pairs, d)`` do to the logits. Classes with no
    inputs are only projected, and compete in the cross-entropy as they are.
    """
    means = np.array([each.mean(axis=0) for each in shifts])
    projection = np.eye(rows.shape[1]) - np.linalg.pinv(means) @ means
    centre = rows.mean(axis=0) * has_bias
    scale = float(np.sqrt(np.square((rows - centre) @ projection).sum(axis=1).mean())) or 1.0
    x, moves = (
        torch.from_numpy(each @ projection / scale) for each in (rows - centre, np.vstack(shifts))
    )
    present, y = np.unique(classes, return_inverse=True)
    whole = (
        Weights(np.r_[-old.matrix, old.matrix] / 2, np.r_[-old.bias, old.bias] / 2)
        if len(old.bias) == 1
        else old
    )
    matrix, level = whole.matrix @ projection, whole.matrix @ centre + whole.bias
    others = np.delete((rows - centre) @ matrix.T + level, present, axis=1)
    start = torch.from_numpy(np.c_[matrix[present] * scale, level[present]])
    # The old weights lean on the shortcut, but classes that are not refitted hold them to scale.
    start = start if others.size else _KEPT * start
    fitted = _solved(x, torch.from_numpy(y), moves, start, torch.from_numpy(others), has_bias)
    matrix[present], level[present] = fitted[:, :-1] @ projection / scale, fitted[:, -1]
    bias = level - matrix @ centre
    return (
        Weights(np.diff(matrix, axis=0), np.diff(bias))
        if len(old.bias) == 1
        else Weights(matrix, bias)
    )


def _solved(
    x: torch.Tensor,
    y: torch.Tensor,
    moves: torch.Tensor,
    start: torch.Tensor,
    others: torch.Tensor,
    has_bias: bool,
) -> np.ndarray:
    """The labelled classes' weights, with their biases last. ``others`` are the other logits."""
    change = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [change], max_iter=300, history_size=20, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        weights, biases = (start + change)[:, :-1], (start + change)[:, -1] * has_bias
        total = functional.cross_entropy(torch.cat([x @ weights.T + biases, others], dim=1), y)
        moved = moves @ (weights - weights.mean(dim=0)).T
        total = total + _INVARIANCE * moved.square().sum(dim=1).mean()
        # Nothing else stops the labelled classes from rising together above the others.
        ridge = change[:, :-1].square().sum() + change[:, -1].sum().square()
        total = total + _RIDGE / len(x) * ridge
        torch.autograd.backward(total)
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return (start + change).numpy(force=True)
