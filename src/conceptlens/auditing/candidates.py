"""What a search offers an audit, and how the inputs that hold a concept are told from the rest."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.covariance import shrunk_covariance

from conceptlens.auditing.edits import Edit
from conceptlens.auditing.trial import Trial

MOST_IN_A_CLASS = 5
LEAST_IMPORTANCE = 0.03
_SHRINKAGE = 0.3
_MOST_ROWS = 4000


@dataclass(frozen=True)
class Candidate:
    """A tested concept of one class.

    Attributes:
        strengths: ``(n,)``; an input holds the concept from ``cut_off`` on.
    """

    kind: str
    importance: float
    edit: Edit
    trial: Trial
    strengths: np.ndarray
    cut_off: float
    names: tuple[str, ...] = ()


def strongest(candidates: list[Candidate]) -> list[Candidate]:
    """As many as matter, and at least one if there is any."""
    ranked = sorted(candidates, key=lambda each: -each.importance)[:MOST_IN_A_CLASS]
    return ranked[:1] + [each for each in ranked[1:] if each.importance >= LEAST_IMPORTANCE]


class Detectors:
    """Linear discriminants between pairs of inputs without and with a concept.

    Pairs differ in nothing else. A probe of real inputs would mostly find the class.
    """

    def __init__(self, rows: np.ndarray, classes: np.ndarray) -> None:
        centred = rows.astype(float)
        for each in np.unique(classes):
            centred[classes == each] -= centred[classes == each].mean(axis=0)
        centred = centred[:: 1 + len(rows) // _MOST_ROWS]
        self._scale = centred.std(axis=0) + 0.1 * centred.std() + 1e-12
        centred /= self._scale
        covariance = shrunk_covariance(centred.T @ centred / len(centred), _SHRINKAGE)
        self._precision = np.linalg.inv(covariance + 1e-9 * np.eye(len(covariance)))

    def of_pairs(
        self, without: np.ndarray, with_it: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """From rows to strengths, which are 0 and 1 on average for the two sides."""
        origin, shift = without.mean(axis=0), (with_it - without).mean(axis=0)
        weights = self._precision @ (shift / self._scale) / self._scale
        return lambda rows: (rows - origin) @ weights / (shift @ weights or 1)


def cut_between(strengths: np.ndarray) -> float:
    """Midway between the two clusters of a detector's strengths, and between its 0 and 1."""
    cut = 0.5
    for _ in range(10):
        if strengths.min() < cut <= strengths.max():
            means = (strengths[side].mean() for side in (strengths < cut, strengths >= cut))
            cut = float(np.clip(sum(means) / 2, 0.3, 0.9))
    return cut
