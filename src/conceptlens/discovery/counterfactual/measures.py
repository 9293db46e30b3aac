"""Measures of trajectories, none of which uses a network that the generator was trained with.

Shapes use n held-out inputs, K concepts, S steps after the input itself, and D values an input.
"""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import balanced_accuracy_score, pairwise_distances_argmin_min
from sklearn.model_selection import GroupKFold, cross_val_predict

from conceptlens.core.seeding import generator, random_state

_USUAL = 0.95  # The share of real inputs that count as realistic, so that outliers set no limit.
_FEWEST_PAIRS = 20  # With fewer, an accuracy has a standard error above 0.08.
# Edits aim at probabilities up to 0.95, so surer real inputs have no generated one like them.
_LOWEST_PAIRED = 0.05
_HIGHEST_PAIRED = 0.99
# The forests only have to be fair judges, and quick.
_TREES = 50
_FOLDS = 3
_NO_SPREAD = 1e-9  # Keeps 0 / 0 at 0.
_ROUNDING = 1e-6  # Of a distance, so that an input which is exactly at the limit counts.


def influence(requested: np.ndarray, reached: np.ndarray) -> np.ndarray:
    """``(K,)``: the correlation of ``requested (n, S)`` with ``reached (n, K, S)``.

    Both are centred on each input's own mean, or inputs that merely start at different
    probabilities would earn a correlation with no edit at all. It is 0 if nothing moves.
    """
    asked = (requested - requested.mean(-1, keepdims=True))[:, None]
    given = reached - reached.mean(-1, keepdims=True)
    spread = np.sqrt((asked**2).sum() * (given**2).sum((0, 2)))
    return np.asarray((asked * given).sum((0, 2)) / np.maximum(spread, _NO_SPREAD))


def distinctness(edits: np.ndarray, seed: int) -> np.ndarray:
    """``(K,)``: how often a fresh classifier names the concept behind ``edits (n, K, S, D)``."""
    count, concepts, _, values = edits.shape
    if concepts == 1:
        return np.full(1, np.nan)
    inputs, truth, _ = np.indices(edits.shape[:3]).reshape(3, -1)
    right = _fresh_guesses(edits.reshape(-1, values), truth, inputs, seed) == truth
    return np.asarray(right.reshape(count, concepts, -1).mean((0, 2)))


def realism(edited: np.ndarray, held_out: np.ndarray, training: np.ndarray) -> np.ndarray:
    """``(K,)``: the share of ``edited (n, K, S, D)`` with a ``training`` input nearby.

    Nearby is as near as 95% of the real ``held_out`` inputs have one, so these score 0.95.
    """
    limit = np.quantile(pairwise_distances_argmin_min(held_out, training)[1], _USUAL)
    distances = pairwise_distances_argmin_min(edited.reshape(-1, edited.shape[-1]), training)[1]
    return np.asarray((distances <= limit + _ROUNDING).reshape(edited.shape[:3]).mean((0, 2)))


def detectability(
    edited: np.ndarray, reached: np.ndarray, held_out: np.ndarray, chances: np.ndarray, seed: int
) -> float:
    """The accuracy of a fresh classifier of real against generated; NaN with too few pairs.

    Each real input is paired with a generated one of like probability, from an input of its own,
    or the classifier would only need to learn the model's decision.
    """
    unsure = np.flatnonzero((chances > _LOWEST_PAIRED) & (chances < _HIGHEST_PAIRED))
    count, concepts, steps = reached.shape
    if min(len(unsure), count) < _FEWEST_PAIRS:
        return math.nan
    random = generator(seed, "pairs")
    rows = np.arange(count)
    chosen = (rows, random.integers(concepts, size=count), random.integers(steps, size=count))
    first, second = linear_sum_assignment((chances[unsure, None] - reached[chosen]) ** 2)
    features = np.concatenate([held_out[unsure[first]], edited[chosen][second]])
    truth, pairs = np.indices((2, len(first))).reshape(2, -1)
    return float(np.mean(_fresh_guesses(features, truth, pairs, seed) == truth))


def substitutability(
    edited: np.ndarray, requested: np.ndarray, held_out: np.ndarray, log_odds: np.ndarray, seed: int
) -> float:
    """How well a classifier of generated inputs alone repeats the model's decisions on real ones.

    It learns which side of 0.5 was ``requested (n, S)`` of ``edited (n, K, S, D)``. The result is
    its balanced accuracy on the ``held_out`` inputs.
    """
    sides = np.broadcast_to(requested[:, None] >= 0.5, edited.shape[:3]).ravel()
    forest = ExtraTreesClassifier(_TREES, random_state=random_state(seed, "substitute"))
    guesses = forest.fit(edited.reshape(len(sides), -1), sides).predict(held_out)
    return float(balanced_accuracy_score(log_odds >= 0, guesses))


def _fresh_guesses(
    features: np.ndarray, truth: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """Each row's label, from a forest that saw no row of its group."""
    state = random_state(seed, "fresh classifier")
    forest = ExtraTreesClassifier(_TREES, random_state=state)
    return np.asarray(
        cross_val_predict(forest, features, truth, groups=groups, cv=GroupKFold(_FOLDS))
    )
