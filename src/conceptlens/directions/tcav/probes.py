"""Linear probes that tell a concept's examples from the rest, for many labellings at once.

In the notation of ``span``, λ = max(1, r/100) · trace(Λ)/N, a multiple of the mean squared length
of a centred example. It makes each probe indifferent to the scale of the layer.
"""

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn.functional import embedding_bag

from conceptlens.directions.standard_errors import UPPER_QUANTILE
from conceptlens.directions.tcav.span import Span

METHODS = ("ridge", "logistic", "hinge", "mean_difference")
ITERATIVE = ("logistic", "hinge")

# The r/100 of λ. docs/performance.md compares it with other choices, under "The penalty of a CAV".
_AXES_FOR_A_PENALTY = 100
# Where fewer labels than this are true, their rows are summed in place of a matrix product.
# It affects only speed.
_SPARSE = 0.1
_FOLDS = 5  # The usual number for cross-validation.
_JACKKNIFE_GROUPS = 10  # Of each class. Each is one more fit, and ten leave 9 degrees of freedom.
# A bound on time. The true labels and their shuffles share it, so the test stays fair.
_ADMM_STEPS = 200
_ADMM_TOLERANCE = 1e-3  # On the margins, which are of order 1.
# A judgement. It sets how fast ADMM converges, and not the optimum.
_ADMM_RHO = {"logistic": 0.2, "hinge": 1.0}


def fit(span: Span, labels: np.ndarray, method: str) -> Tensor:
    """Weights ``(s, r)`` for boolean ``labels`` ``(s, N)``, each row with equally many true.

    Each points towards the true class.
    """
    points = span.coordinates
    if method in ITERATIVE:
        flags = torch.as_tensor(labels, device=points.device)
        return _fit_margins(span, flags, torch.ones_like(flags), method)[0]
    if labels[0].mean() < _SPARSE:
        places = torch.as_tensor(np.flatnonzero(labels) % len(points), device=points.device)
        sums = embedding_bag(places.view(len(labels), -1), points, mode="sum")
    else:
        sums = points.new_tensor(labels.view(np.uint8)) @ points
    return sums.div_(span.spectrum + penalty(span)) if method == "ridge" else sums


def ridge_along(span: Span, shift: np.ndarray, strength: float) -> np.ndarray:
    """The ridge probe (XᵀX + λI)⁻¹·shift, ``(d,)``, for a shift of means that was found elsewhere.

    Unlike a difference among the span's own examples, it may have a part outside the span, where
    only the penalty λ = ``strength`` acts.
    """
    inside = span.project(torch.from_numpy(shift)[None])[0]
    correction = inside / (span.spectrum + strength) - inside / strength
    return np.asarray(shift / strength + span.direction(correction))


def held_out_accuracy(
    span: Span, labels: np.ndarray, method: str, random: np.random.Generator
) -> float:
    """The mean of the two classes' accuracies, since the negatives far outnumber the concept.

    Ridge and the difference of means leave out one example at a time, in closed form. The others
    leave out each of five folds.
    """
    flags = torch.as_tensor(labels, device=span.spectrum.device)
    if method == "ridge":
        # Ridge shrinks towards the larger class, so the threshold is midway between the means.
        left_out = torch.as_tensor(ridge_left_out(span, labels), device=flags.device)
        own, other = _class_means(left_out[:, None], flags)
        right = (left_out > (own + other)[:, 0] / 2) == flags
    elif method == "mean_difference":
        right = _means_left_out(span.coordinates, flags)
    else:
        right = _folds_left_out(span, flags, method, random)
    correct = right.numpy(force=True)
    return float(correct[labels].mean() + correct[~labels].mean()) / 2


def sampling_error(
    span: Span, labels: np.ndarray, method: str, gradient: Tensor, random: np.random.Generator
) -> float:
    """The jackknife's standard error of ``gradient`` ``(r,)`` along the unit CAV.

    Ridge and the difference of means leave out one example at a time, in closed form. The others
    leave out a tenth of either class.
    """
    points = span.coordinates
    flags = torch.as_tensor(labels, device=span.spectrum.device)
    sides = labels
    if method == "ridge":
        errors = points.new_tensor(labels - ridge_left_out(span, labels))
        influences = points * errors[:, None] / (span.spectrum + penalty(span))
        weights = fit(span, labels[None], method) - influences
    elif method == "mean_difference":
        own, other = _class_means(points, flags)
        weights = (own - other) * (2 * flags[:, None] - 1)
    else:
        groups = np.empty(len(labels), dtype=int)
        for side in (False, True):
            places = random.permutation((labels == side).sum())
            groups[labels == side] = 2 * (places % _JACKKNIFE_GROUPS) + side
        used = np.unique(groups)
        training = flags.new_tensor(groups != used[:, None])
        weights = _fit_margins(span, flags.expand(len(used), -1), training, method)[0]
        sides = used % 2 == 1
    return float(
        np.hypot(jackknife(weights, gradient, sides), jackknife(weights, gradient, ~sides))
    )


def jackknife(weights: Tensor, gradient: Tensor, rows: np.ndarray | slice = slice(None)) -> float:
    """A standard error, from ``rows`` of ``weights`` that each leave out one part of a set."""
    lengths = weights.norm(dim=1).clamp(min=torch.finfo(weights.dtype).tiny)
    slopes = (weights @ gradient / lengths).numpy(force=True)[rows]
    return float(slopes.std() * np.sqrt(len(slopes) - 1))


def margin(error: float, count: int, method: str) -> float:
    """Half of a 95% interval, for a ``sampling_error`` with ``count`` in the smaller class."""
    parts = min(count, _JACKKNIFE_GROUPS) if method in ITERATIVE else count
    return float(error * stats.t.ppf(UPPER_QUANTILE, parts - 1))


def penalty(span: Span) -> Tensor:
    """It grows with the rank, or a wide layer's many axes would whiten the concept's own away."""
    strength = max(1, len(span.spectrum) / _AXES_FOR_A_PENALTY)
    return strength * span.spectrum.sum() / len(span.coordinates)


def ridge_left_out(span: Span, labels: np.ndarray) -> np.ndarray:
    """Without example i the fit at i is (ŷᵢ − hᵢyᵢ)/(1 − hᵢ), for the leverage hᵢ."""
    points = span.coordinates
    fitted = (points @ fit(span, labels[None], "ridge")[0]).numpy(force=True) + labels.mean()
    leverage = 1 / len(points) + points**2 @ (1 / (span.spectrum + penalty(span)))
    shares = leverage.numpy(force=True)
    return np.asarray((fitted - shares * labels) / (1 - shares))


def _means_left_out(points: Tensor, labels: Tensor) -> Tensor:
    own, other = _class_means(points, labels)
    return ((points - own) ** 2).sum(dim=1) < ((points - other) ** 2).sum(dim=1)


def _class_means(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each point, the mean of the rest of its class, and the mean of the other class."""
    members = torch.stack([~labels, labels]).double()
    side = labels.long()
    sums = members @ points
    counts = members.sum(dim=1, keepdim=True)
    return (sums[side] - points) / (counts[side] - 1), (sums / counts)[1 - side]


def _folds_left_out(span: Span, labels: Tensor, method: str, random: np.random.Generator) -> Tensor:
    fold = torch.empty_like(labels, dtype=torch.long)
    for members in (labels, ~labels):
        fold[members] = fold.new_tensor(random.permutation(int(members.sum())) % _FOLDS)
    training = fold != torch.arange(_FOLDS, device=fold.device)[:, None]
    weights, intercepts = _fit_margins(span, labels.expand(_FOLDS, -1), training, method)
    decisions = (span.coordinates * weights[fold]).sum(dim=1) + intercepts[fold]
    return (decisions > 0) == labels


def _fit_margins(
    span: Span, labels: Tensor, training: Tensor, method: str
) -> tuple[Tensor, Tensor]:
    """Minimise Σ cᵢ·loss(yᵢ(zᵢ·w + b)) + λ‖w‖²/2, where the weights cᵢ balance the classes.

    ADMM splits off the margins. Its linear step is then the same diagonal solve for every
    labelling, so a thousand shuffles advance together by two matrix products a step.
    """
    points = span.coordinates
    rho = _ADMM_RHO[method]
    signs = 2 * labels.double() - 1
    positives = (labels & training).sum(dim=1, keepdim=True)
    negatives = (~labels & training).sum(dim=1, keepdim=True)
    costs = training.double() * (positives + negatives) / (2 * positives.where(labels, negatives))
    margins = torch.zeros_like(signs)
    dual = torch.zeros_like(signs)
    scaled = points / (span.spectrum + penalty(span) / rho)
    reach = costs / rho
    for _ in range(_ADMM_STEPS):  # In place where possible: each tensor is (shuffles, examples).
        wanted = (margins - dual).mul_(signs)
        weights = wanted @ scaled
        intercepts = wanted.mean(dim=1)
        reached = (weights @ points.T).add_(intercepts[:, None]).mul_(signs)
        before = margins
        free = dual.add_(reached)
        if method == "hinge":
            margins = (1 - free).relu_().clamp_(max=reach).add_(free)
        else:  # One step on the quadratic bound of the logistic loss, whose curvature is 1/4.
            margins = free.addcmul(reach, before / 4 + (-before).sigmoid_()).div_(reach / 4 + 1)
        dual = free.sub_(margins)
        if _has_converged(reached, margins) and _has_converged(before, margins):
            break
    return weights, intercepts


def _has_converged(old: Tensor, margins: Tensor) -> bool:
    """It overwrites ``old``."""
    return bool(old.sub_(margins).abs_().amax() < _ADMM_TOLERANCE)
