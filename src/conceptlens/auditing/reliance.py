"""How far a model relies on a concept, from a trial that adds it to inputs of other classes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from conceptlens.auditing.labelled import Labelled
from conceptlens.edits.base import CONTROL, EDITED, Edit
from conceptlens.edits.trial import Trial, paired_trial
from conceptlens.inputs.runner import Outputs, Runner

# Only so that a model whose output never changes is not divided by zero.
_LEAST_GAP = 1e-6


@dataclass(frozen=True)
class Reliance:
    """The share of a class's gap that an edit closes, less what any edit like it would close.

    Attributes:
        gap: as ``gap_of`` gives it.
        trial: of the edit, on inputs of other classes than ``target``.
        own_trial: of the edit, on the target's own inputs.
    """

    target: int
    gap: float
    trial: Trial
    own_trial: Trial | None = None

    @property
    def value(self) -> float:
        return self._net_gain[0] / self.gap

    @property
    def standard_error(self) -> float:
        return self._net_gain[1] / self.gap

    @property
    def flips(self) -> float:
        """The share of the inputs, of those not already there, that move to the target."""
        return self.trial.flips(EDITED, self.target)

    @property
    def control_flips(self) -> float:
        """The same under the control, or 0 if the edit has none."""
        return self.trial.flips(CONTROL, self.target) if CONTROL in self.trial.outputs else 0.0

    @cached_property
    def _net_gain(self) -> tuple[float, float]:
        """The gain in log-odds less the drift, and its standard error.

        An edit that hides evidence moves every input towards the boundary, in any model: other
        classes up, and the target's own down. The control and the own trial each measure that
        drift. The larger is taken off, and neither if it points the other way.
        """
        gain = self.trial.effect(EDITED, self.target)
        estimates = [(gain.mean, gain.standard_error)]
        if CONTROL in self.trial.outputs:
            beyond_control = self.trial.effect(EDITED, self.target, against=CONTROL)
            estimates.append((beyond_control.mean, beyond_control.standard_error))
        if self.own_trial is not None:
            own = self.own_trial.effect(EDITED, self.target)
            if own.mean < 0:
                # Drift can explain a gain away, but not reverse it.
                share = np.clip(gain.mean / -own.mean, 0, 1)
                error = np.asarray(math.hypot(gain.standard_error, share * own.standard_error))
                estimates.append((gain.mean + share * own.mean, error))
        mean, error = min(estimates, key=lambda each: each[0])
        return float(mean), float(error)


@dataclass(frozen=True)
class OtherClasses:
    """Inputs of other classes than ``target``, on which its concepts are tried."""

    runner: Runner
    target: int
    gap: float
    inputs: Any
    plain: Outputs

    @classmethod
    def drawn(
        cls, data: Labelled, runner: Runner, outputs: Outputs, target: int, count: int
    ) -> Self:
        """``outputs`` are the runner's, for all the inputs."""
        rows = data.drawn_to_edit(count, "hosts", data.classes != target)
        gap = gap_of(outputs, data.classes, target)
        return cls(runner, target, gap, data.take(rows), outputs[rows])

    def reliance_on(self, edit: Edit, own_trial: Trial | None = None) -> Reliance:
        trial = paired_trial(self.runner, edit, self.inputs, plain=self.plain)
        return Reliance(self.target, self.gap, trial, own_trial)


def gap_of(outputs: Outputs, classes: np.ndarray, target: int) -> float:
    """The target's mean log-odds on its own inputs, less that on the other classes'.

    For a model that cannot tell the class, the spread of its log-odds stands in.
    """
    odds = outputs.scores[:, target]
    is_own = classes == target
    return float(max(odds[is_own].mean() - odds[~is_own].mean(), odds.std(), _LEAST_GAP))
