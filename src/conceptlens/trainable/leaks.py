"""What concept activations reveal beyond the concepts (Mahinpei et al., 2021), and a penalty."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from conceptlens.core.arrays import is_continuous, one_each
from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
from conceptlens.core.progress import Advance, track
from conceptlens.core.seeding import generator, random_state
from conceptlens.trainable.annotations import (
    ConceptLabels,
    class_codes,
    read_columns,
)
from conceptlens.trainable.leakage_result import HARD, SOFT, TRUE, Leakage

_FOLDS = 5  # The customary number.
_TREES = 40  # Fewer than usual, since fifteen forests are fitted and large leaves vary little.
_LEAVES_A_CLASS = 8  # A leaf is at most an eighth of an average class, which it must still resolve.
_FEWEST_EXAMPLES = 50  # Ten to a fold.
_MOST_KERNEL_VALUES = 2**28  # 1 GB in float32, before the gradient's copies.
_ZERO_LENGTH = 1e-20  # A squared length whose root would give an enormous gradient.


@with_notes
def leakage(
    concept_activations: ConceptLabels,
    concept_labels: ConceptLabels,
    labels: ArrayLike,
    *,
    threshold: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Leakage:
    """Measure what a model's concept activations reveal about the label beyond the true concepts.

    A random forest predicts the label, with five-fold cross-validation: from the true concepts
    alone, with the (soft) activations added, and with the hard activations added, which are rounded
    to yes or no. Leakage is the gain in held-out accuracy.

    Args:
        concept_activations: ``(n, any)``, or a dictionary as from ``predict_concepts``, for
            examples that the model was not trained on.
        concept_labels: true values ``(n, k)``. An example with a missing one (NaN) is left out.
        labels: the class of each example.
        threshold: above which an activation means yes. For concepts of 0 and 1 the default is 0.5,
            or 0 if any activation lies outside [0, 1]. Other concepts get hard activations only if
            it is given.

    Examples:
        The concept says nothing about the label, but the model's confidence gives it away.

        >>> activations = np.tile([0.1, 0.4, 0.6, 0.9], 50)
        >>> striped, labels = np.tile([0, 0, 1, 1], 50), np.tile([1, 0, 0, 1], 50)
        >>> result = cl.leakage(activations, striped, labels)
        >>> result.score > 0.3, result.hard_score < 0.2
        (True, True)
    """
    names, truth = read_columns(concept_labels, "concept labels")
    _, soft = read_columns(concept_activations, "concept activations")
    if len(soft) != len(truth):
        raise ConceptLensError(
            f"The concept activations have shape {soft.shape}, and the concept labels "
            f"{truth.shape}. Give both one row per example."
        )
    if np.isnan(soft).any():
        raise ConceptLensError(
            "The concept activations contain NaN. Check the model, or remove those examples."
        )
    labels = one_each("labels", labels, len(truth))
    if is_continuous(labels):
        raise ConceptLensError("The labels are continuous. Give classes, such as their quartiles.")
    known = ~np.isnan(truth).any(axis=1)
    if known.sum() < _FEWEST_EXAMPLES:
        raise ConceptLensError(
            f"Only {known.sum()} examples have all their concepts annotated. "
            f"Give at least {_FEWEST_EXAMPLES}; a few thousand work well."
        )
    truth, soft = truth[known], soft[known]
    codes = class_codes(labels[known])
    if threshold is None and np.isin(truth, (0, 1)).all():
        threshold = 0.5 if soft.min() >= 0 and soft.max() <= 1 else 0.0
    features = {TRUE: _ranks(np.hstack([truth, _expected(soft, truth)]))}
    if threshold is not None:
        features[HARD] = np.hstack([features[TRUE], soft > threshold])
    features[SOFT] = np.hstack([features[TRUE], _ranks(soft)])
    with track("Measuring leakage", _FOLDS * len(features), enabled=progress) as advance:
        correct = {name: _held_out(x, codes, seed, advance) for name, x in features.items()}
    for name, column in zip(names, truth.T, strict=True):
        if np.ptp(column) == 0:
            note_doubt(
                f"The concept “{name}” {'never varies' if column.any() else 'never occurs'} here, "
                "so whatever its activation reveals is leakage."
            )
    if not known.all():
        note_assumption(f"Examples left out for a missing concept: {(~known).sum():,}.")
    return Leakage(
        correct=correct,
        names=names,
        threshold=None if threshold is None else float(threshold),
        folds=_FOLDS,
        seed=seed,
    )


def _expected(soft: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The part of the concept activations that is a linear function of the true concepts.

    It holds nothing new, but a forest cannot form sums, so it would pass for a leak.
    """
    patterns, rows = np.unique(truth, axis=0, return_inverse=True)
    return np.asarray(LinearRegression().fit(truth, soft).predict(patterns)[rows.ravel()])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Trees merge values within 1e-7, which would hide what saturated probabilities reveal."""
    return np.asarray(pd.DataFrame(values).rank(method="dense"))


def _held_out(features: np.ndarray, codes: np.ndarray, seed: int, advance: Advance) -> np.ndarray:
    """Whether each example's class is predicted by a forest that did not see it."""
    random = generator(seed, "leakage")
    size = len(codes)
    folds = np.empty(size, dtype=int)
    folds[np.lexsort((random.random(size), codes))] = np.arange(size) % _FOLDS
    # Large leaves, or noise in the activations would cost accuracy and so mask a leak.
    class_size = size / (codes.max() + 1)
    leaf = max(1, int(min(np.sqrt(size) / 2, class_size / _LEAVES_A_CLASS)))
    forest = RandomForestClassifier(
        _TREES, min_samples_leaf=leaf, max_features=None, random_state=random_state(seed, "forest")
    )
    predicted = cross_val_predict(forest, features, codes, cv=PredefinedSplit(folds))
    advance(_FOLDS)
    return np.asarray(predicted == codes)


def dependence_penalty(concept_activations: torch.Tensor, *, measure: str = "hsic") -> torch.Tensor:
    """The mean dependence between pairs of concept activations, as a loss with a gradient.

    Unlike correlation, it detects nonlinear dependence. Shrinking the activations does not lower
    it, and a constant column gives 0. Time and memory grow as k·m².

    Args:
        concept_activations: ``(m, k)``, of k concepts for m examples.
        measure: ``"hsic"`` is ⟨Kᵢ, Kⱼ⟩ / (‖Kᵢ‖‖Kⱼ‖), from 0 to 1, where Kᵢ is the centred Gaussian
            kernel matrix of standardised column i (Gretton et al., 2005). ``"mutual_information"``
            is the mean of log p(sᵢ, sⱼ) / p(sᵢ)p(sⱼ), in nats, with kernel density estimates.
            For independent columns both are slightly above 0, and approach 0 as m grows.

    Examples:
        >>> copies = torch.arange(10.0)[:, None].repeat(1, 2)
        >>> round(float(cl.dependence_penalty(copies)), 3)
        1.0
        >>> independent = torch.cartesian_prod(torch.arange(10.0), torch.arange(10.0))
        >>> float(cl.dependence_penalty(independent)) < 0.01
        True
    """
    check_choice("measure", measure, ("hsic", "mutual_information"))
    if not isinstance(concept_activations, torch.Tensor):
        raise ConceptLensError(
            f"The concept activations are a {type(concept_activations).__name__}. Give a tensor."
        )
    if concept_activations.ndim != 2 or min(concept_activations.shape) < 2:
        raise ConceptLensError(
            f"The concept activations have shape {tuple(concept_activations.shape)}. "
            "Give them as (examples, concepts), with at least two of each."
        )
    size, count = concept_activations.shape
    if count * size**2 > _MOST_KERNEL_VALUES:
        raise ConceptLensError(
            f"{size:,} examples of {count} concepts need too much memory at once. "
            f"Give batches of at most {int((_MOST_KERNEL_VALUES / count) ** 0.5):,}."
        )
    dtype = torch.promote_types(concept_activations.dtype, torch.float32)
    with torch.autocast(concept_activations.device.type, enabled=False):
        columns = concept_activations.T.to(dtype)
        columns = _unit(columns - columns.mean(dim=1, keepdim=True)) * size**0.5
        halved_squares = (columns[:, :, None] - columns[:, None, :]).square() / 2
        if measure == "mutual_information":
            return _mutual_information(halved_squares)
        kernels = (-halved_squares).exp()
        kernels = kernels - kernels.mean(dim=1, keepdim=True)
        kernels = _unit((kernels - kernels.mean(dim=2, keepdim=True)).flatten(1))
        return (kernels @ kernels.T).triu(1).sum() / (count * (count - 1) / 2)


def _mutual_information(halved_squares: torch.Tensor) -> torch.Tensor:
    """From ``(k, m, m)`` distances. The kernels' width is m^(−1/6), by Scott's rule for a plane."""
    count, size, _ = halved_squares.shape
    kernels = (-halved_squares * size ** (1 / 3)).exp().transpose(0, 1)
    joint = kernels @ kernels.mT / size
    alone = kernels.mean(dim=2)
    pairs = (joint / (alone[:, :, None] * alone[:, None])).log().mean(dim=0)
    return pairs.triu(1).sum() / (count * (count - 1) / 2)


def _unit(rows: torch.Tensor) -> torch.Tensor:
    """Rows of length 1. A zero row stays zero, with a finite gradient."""
    squares = rows.square().sum(dim=1, keepdim=True)
    return rows / squares.masked_fill(squares < _ZERO_LENGTH, 1).sqrt()
