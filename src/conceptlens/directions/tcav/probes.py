"""Linear probes that tell a concept's examples from the rest, for many labellings at once.

In the notation of ``span``, λ = max(1, r/100) · trace(Λ)/N, a multiple of the mean squared length
of a centred example. It makes each probe indifferent to the scale of the layer.
"""

import numpy as np
from scipy.special import expit

from conceptlens.directions.tcav.span import Span

METHODS = ("ridge", "logistic", "hinge", "mean_difference")
ITERATIVE = ("logistic", "hinge")

_AXES_FOR_A_PENALTY = 100
_FOLDS = 5
_ADMM_STEPS = 200
_ADMM_TOLERANCE = 1e-3
_ADMM_RHO = {"logistic": 0.2, "hinge": 1.0}


def fit(span: Span, labels: np.ndarray, method: str) -> np.ndarray:
    """Weights ``(s, r)`` for boolean ``labels`` ``(s, N)``. Each points towards the true class."""
    if method in ITERATIVE:
        return _fit_margins(span, labels, np.ones_like(labels), method)[0]
    difference = labels.astype(np.float64) @ span.coordinates
    return difference / (span.spectrum + _penalty(span)) if method == "ridge" else difference


def held_out_accuracy(
    span: Span, labels: np.ndarray, method: str, random: np.random.Generator
) -> float:
    """The mean of the two classes' accuracies, since the negatives far outnumber the concept.

    Ridge and the difference of means leave out one example at a time, in closed form. The others
    leave out each of five folds.
    """
    if method == "ridge":
        correct = _ridge_left_out(span, labels)
    elif method == "mean_difference":
        correct = _means_left_out(span.coordinates, labels)
    else:
        correct = _folds_left_out(span, labels, method, random)
    return float(correct[labels].mean() + correct[~labels].mean()) / 2


def _penalty(span: Span) -> float:
    # It grows with the rank, or a wide layer's many axes would whiten the concept's own away.
    strength = max(1, len(span.spectrum) / _AXES_FOR_A_PENALTY)
    return float(strength * span.spectrum.sum() / len(span.coordinates))


def _ridge_left_out(span: Span, labels: np.ndarray) -> np.ndarray:
    """Without example i the fit at i is (ŷᵢ − hᵢyᵢ)/(1 − hᵢ), for the leverage hᵢ."""
    points = span.coordinates
    fitted = points @ fit(span, labels[None], "ridge")[0] + labels.mean()
    leverage = 1 / len(points) + points**2 @ (1 / (span.spectrum + _penalty(span)))
    left_out = (fitted - leverage * labels) / (1 - leverage)
    # Ridge shrinks towards the larger class, so the threshold is midway between the classes' means.
    own, other = _class_means(left_out[:, None], labels)
    return np.asarray((left_out > (own + other)[:, 0] / 2) == labels)


def _means_left_out(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    own, other = _class_means(points, labels)
    return np.asarray(((points - own) ** 2).sum(axis=1) < ((points - other) ** 2).sum(axis=1))


def _class_means(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each point, the mean of the rest of its class, and the mean of the other class."""
    sums = np.stack([points[~labels].sum(axis=0), points[labels].sum(axis=0)])
    side = labels.astype(int)
    counts = np.bincount(side)[:, None]
    return (sums[side] - points) / (counts[side] - 1), (sums / counts)[1 - side]


def _folds_left_out(
    span: Span, labels: np.ndarray, method: str, random: np.random.Generator
) -> np.ndarray:
    fold = np.empty(len(labels), dtype=int)
    for members in (labels, ~labels):
        fold[members] = random.permutation(members.sum()) % _FOLDS
    training = fold != np.arange(_FOLDS)[:, None]
    weights, intercepts = _fit_margins(span, np.tile(labels, (_FOLDS, 1)), training, method)
    decisions = (span.coordinates * weights[fold]).sum(axis=1) + intercepts[fold]
    return np.asarray((decisions > 0) == labels)


def _fit_margins(
    span: Span, labels: np.ndarray, training: np.ndarray, method: str
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise Σ cᵢ·loss(yᵢ(zᵢ·w + b)) + λ‖w‖²/2, where the weights cᵢ balance the classes.

    ADMM splits off the margins. Its linear step is then the same diagonal solve for every
    labelling, so a thousand shuffles advance together by two matrix products a step.
    """
    points, rho = span.coordinates, _ADMM_RHO[method]
    signs = np.where(labels, 1.0, -1.0)
    positives, negatives = ((side & training).sum(1, keepdims=True) for side in (labels, ~labels))
    costs = training * (positives + negatives) / (2 * np.where(labels, positives, negatives))
    margins, dual = np.zeros_like(signs), np.zeros_like(signs)
    for _ in range(_ADMM_STEPS):
        wanted = signs * (margins - dual)
        weights = wanted @ points / (span.spectrum + _penalty(span) / rho)
        intercepts = wanted.mean(axis=1)
        reached = signs * (weights @ points.T + intercepts[:, None])
        before, free = margins, reached + dual
        if method == "hinge":
            margins = free + np.clip(1 - free, 0, costs / rho)
        else:  # One step on the quadratic bound of the logistic loss, whose curvature is 1/4.
            margins = (costs * (before / 4 + expit(-before)) + rho * free) / (costs / 4 + rho)
        dual = free - margins
        if max(np.abs(reached - margins).max(), np.abs(margins - before).max()) < _ADMM_TOLERANCE:
            break
    return weights, intercepts
