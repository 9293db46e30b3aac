"""Telling the inputs that hold a concept from the rest."""

from collections.abc import Callable

import numpy as np
import torch

from conceptlens.directions.tcav import probes
from conceptlens.directions.tcav.span import Span
from conceptlens.edits.base import EDITED, PLAIN
from conceptlens.edits.trial import Trial

# From features ``(m, d)`` to how strongly each row holds a concept.
Strength = Callable[[np.ndarray], np.ndarray]

# The covariance is shrunk this far towards a multiple of the identity, since there are often fewer
# inputs than features. The share is a judgement.
_SHRINKAGE = 0.3
# More rows would cost time, and barely change a covariance that is shrunk so far.
_MOST_ROWS = 4000
# Added to each feature's scale as a share of the usual one, so that a dead feature is not blown up.
_SCALE_FLOOR = 0.1
# The cut stays in this range, where 0 is without the concept and 1 with it. If nearly no input
# holds the concept, or nearly all do, the two clusters would only split noise.
_LOWEST_CUT = 0.3
_HIGHEST_CUT = 0.9
# Two means on a line settle in a few steps.
_CUT_STEPS = 10


class WithinClasses:
    """How features vary within each class, which is the noise that a concept's probe must ignore.

    A probe is fitted to a trial's pairs, which differ in nothing but the concept. One fitted to
    real inputs would mostly find the class.
    """

    def __init__(self, features: np.ndarray, classes: np.ndarray) -> None:
        centred = features.astype(float)
        for each in np.unique(classes):
            centred[classes == each] -= centred[classes == each].mean(axis=0)
        centred = centred[:: 1 + len(features) // _MOST_ROWS]
        self._scale = centred.std(axis=0) + _SCALE_FLOOR * centred.std() + 1e-12
        self._span = Span.of(torch.from_numpy(centred / self._scale))
        # Shrinking a covariance is, up to a factor, this ridge penalty. It must not be zero.
        mean_eigenvalue = float(self._span.spectrum.sum()) / features.shape[1]
        self._penalty = _SHRINKAGE / (1 - _SHRINKAGE) * mean_eigenvalue + 1e-9

    def probe(self, trial: Trial) -> Strength:
        """Its strengths are 0 on average for the plain inputs, and 1 for the edited ones."""
        origin = trial.outputs[PLAIN].features.mean(axis=0)
        shift = feature_shifts(trial).mean(axis=0)
        weights = probes.ridge_along(self._span, shift / self._scale, self._penalty) / self._scale
        unit = shift @ weights or 1
        return lambda features: (features - origin) @ weights / unit


def feature_shifts(trial: Trial, against: str = PLAIN) -> np.ndarray:
    """``(m, d)``: what the edit does to each input's features."""
    return np.asarray(trial.outputs[EDITED].features - trial.outputs[against].features)


def cut_between(strengths: np.ndarray) -> float:
    """Midway between the two clusters of some strengths, and between their 0 and 1."""
    cut = 0.5
    for _ in range(_CUT_STEPS):
        if strengths.min() < cut <= strengths.max():
            middle = (strengths[strengths < cut].mean() + strengths[strengths >= cut].mean()) / 2
            cut = float(np.clip(middle, _LOWEST_CUT, _HIGHEST_CUT))
    return cut
