"""New weights for a last layer, by weighted logistic regression that is blind to some shifts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.linalg import orth
from scipy.special import log_softmax, softmax

from conceptlens.auditing.repairing.last_layer import Weights

# The cost, in nats, of moving a logit by 1 when a concept is edited.
_INVARIANCE = 1.0
# L-BFGS on a convex loss: the most steps, and how many it remembers. They bound time and memory.
_MOST_STEPS = 400
_HISTORY = 20
# Under a weak ridge the loss is nearly flat, and SciPy's tolerances would let rounding decide.
# Counts of words have no rounding from a device, and each of their steps is dear.
_TOLERANCES = {"ftol": 1e-12, "gtol": 1e-8}
# Steps are taken in whitened coordinates, or faint features would need thousands of them. That
# costs the width cubed, so wider features, which are counts of words, are only scaled.
_WIDEST_WHITENED = 4096
_SPARSE_BELOW = 0.1  # The share of values that are not zero, under which products are faster so.
_TEMPERATURES = (1e-2, 1e2)  # Bounds on the factor that calibrates the logits.


@dataclass(frozen=True, eq=False)
class Recipe:
    """One way to refit.

    Attributes:
        weights: ``(n,)``, how much each input counts.
        ridge: the penalty on the distance from ``kept`` × the old weights.
    """

    weights: np.ndarray
    uses_edits: bool
    ridge: float
    kept: float


class Refitter:
    """Refits on some of n inputs.

    Args:
        rows: ``(n, d)``, the layer's inputs.
        deleted: the same with the concepts deleted, if they could be. Those have no shortcut to
            teach, so a recipe that uses the edits fits them in place of ``rows``.
        shifts: for each edit ``(pairs, d)``, what it does to the layer's input.
        is_held: the inputs whose deletions are kept for the test, and so count as no edits.
    """

    def __init__(
        self,
        old: Weights,
        classes: np.ndarray,
        rows: np.ndarray,
        deleted: np.ndarray | None,
        shifts: list[np.ndarray],
        *,
        is_held: np.ndarray,
        has_bias: bool,
    ) -> None:
        self._old = old
        self._has_bias = has_bias
        self.classes = classes
        self._is_sparse = np.count_nonzero(rows) < _SPARSE_BELOW * rows.size
        self._rows = self._matrix(rows)
        self._deleted = self._rows if deleted is None else self._matrix(deleted)
        moves = [self._matrix(each) for each in shifts]
        if deleted is not None:
            moves.append((self._rows - self._deleted)[(rows != deleted).any(axis=1) & ~is_held])
        stack = sparse.vstack if self._is_sparse else np.vstack
        self._moves = stack(moves) if moves else self._rows[:0]
        means = np.array([each.mean(axis=0, dtype=float) for each in shifts])
        self._erased = orth(means.T) if shifts else np.empty((rows.shape[1], 0))

    def logits(self, weights: Weights, recipe: Recipe, among: np.ndarray) -> np.ndarray:
        """For some inputs, in the form in which the recipe fits them."""
        return weights.logits((self._deleted if recipe.uses_edits else self._rows)[among])

    def fitted(self, recipe: Recipe, among: np.ndarray) -> Weights:
        """Project each edit's mean shift out, and fit every class again.

        The loss is the weighted cross-entropy, plus the ridge penalty, plus the mean square of what
        the remaining shifts do to the logits.
        """
        x = (self._deleted if recipe.uses_edits else self._rows)[among]
        moves = self._moves if recipe.uses_edits else self._moves[:0]
        erased = self._erased if recipe.uses_edits else self._erased[:, :0]
        old = self._old.for_each_class()
        count = x.shape[0]
        truth = np.eye(len(old.bias))[self.classes[among]]
        shares = (recipe.weights[among] / recipe.weights[among].sum())[:, None]
        centre = np.asarray(x.mean(axis=0)).ravel() * self._has_bias
        # Features are scaled to a mean square of 1, so that one ridge suits any layer.
        along = x @ erased - centre @ erased
        power = _squares(x).sum() / count - centre @ centre - np.square(along).sum() / count
        ridge = recipe.ridge * max(power, 1e-12) / count

        def projected(matrix: np.ndarray) -> np.ndarray:
            return np.asarray(matrix - matrix @ erased @ erased.T)

        start = recipe.kept * projected(old.matrix)
        start_bias = recipe.kept * (old.matrix @ centre + old.bias) * self._has_bias

        def unpacked(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            steps = steps.reshape(len(start), -1)
            change = projected(self._whitened(steps[:, :-1], ridge, recipe.uses_edits))
            return change, start_bias + steps[:, -1] * self._has_bias

        def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
            change, bias = unpacked(steps)
            matrix = start + change
            logs = log_softmax(x @ matrix.T - matrix @ centre + bias, axis=1)
            errors = shares * (np.exp(logs) - truth)
            moved = moves @ (matrix - matrix.mean(axis=0)).T
            invariance = _INVARIANCE / max(moves.shape[0], 1)
            total = -(shares * truth * logs).sum() + invariance * np.square(moved).sum()
            total += ridge * np.square(change).sum()
            slope = (x.T @ errors + 2 * invariance * (moves.T @ moved)).T
            slope += 2 * ridge * change - np.outer(errors.sum(axis=0), centre)
            slope = self._whitened(projected(slope), ridge, recipe.uses_edits)
            return total, np.c_[slope, errors.sum(axis=0) * self._has_bias].ravel()

        options: dict[str, float] = {"maxiter": _MOST_STEPS, "maxcor": _HISTORY}
        options |= {} if self._is_sparse else _TOLERANCES
        steps = np.zeros(start.size + len(start))
        solution = optimize.minimize(loss, steps, jac=True, method="L-BFGS-B", options=options)
        change, bias = unpacked(solution.x)
        matrix = start + change
        bias = bias - matrix @ centre
        if len(self._old.bias) == 1:
            return Weights(np.diff(matrix, axis=0), np.diff(bias))
        return Weights(matrix, bias)

    def _matrix(self, values: np.ndarray) -> Any:
        return sparse.csr_array(values).astype(float) if self._is_sparse else values.astype(float)

    def _whitened(self, steps: np.ndarray, ridge: float, uses_edits: bool) -> np.ndarray:
        variances, axes = self._spreads[uses_edits]
        scales = 1 / np.sqrt(variances + ridge)
        return np.asarray(steps * scales if axes is None else (steps @ axes * scales) @ axes.T)

    @cached_property
    def _spreads(self) -> dict[bool, tuple[np.ndarray, np.ndarray | None]]:
        """By whether edits are used: the variances of what is fitted, and their axes."""
        return {
            False: self._spread_of(self._rows, self._moves[:0], self._erased[:, :0]),
            True: self._spread_of(self._deleted, self._moves, self._erased),
        }

    def _spread_of(
        self, x: Any, moves: Any, erased: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        count, width = x.shape
        pairs = max(moves.shape[0], 1)
        if width > _WIDEST_WHITENED:
            return _squares(x) / count + _squares(moves) / pairs, None
        centre = np.asarray(x.mean(axis=0)).ravel() * self._has_bias
        moments = x.T @ x / count + moves.T @ moves / pairs - np.outer(centre, centre)
        projection = np.eye(width) - erased @ erased.T
        # The erased directions get a large variance, so that no step strays along them.
        moments = projection @ moments @ projection + np.trace(moments) * erased @ erased.T
        variances, axes = np.linalg.eigh(moments)
        return variances.clip(min=0), axes


def cross_entropy(
    logits: np.ndarray, classes: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """The mean, in nats."""
    losses = -log_softmax(logits, axis=1)[np.arange(len(classes)), classes]
    return float(np.average(losses, weights=weights))


def calibrating_factor(logits: np.ndarray, classes: np.ndarray) -> float:
    """The factor on held-out logits that fits their labels best (Guo et al., 2017).

    As in Platt's scaling, the labels are smoothed by one error, so that it stays finite.
    """
    count, width = logits.shape
    truth = (count * np.eye(width)[classes] + 1 / width) / (count + 1)

    def loss(log_factor: float) -> float:
        return float(-(truth * log_softmax(np.exp(log_factor) * logits, axis=1)).sum())

    return float(np.exp(optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES)).x))


def confidence(logits: np.ndarray) -> np.ndarray:
    """``(m,)``: the probability of the predicted class."""
    return np.asarray(softmax(logits, axis=1).max(axis=1))


def _squares(x: Any) -> np.ndarray:
    """Each column's sum of squares, of a dense or a sparse array."""
    return np.asarray((x * x).sum(axis=0)).ravel()
