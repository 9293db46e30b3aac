"""How far a model relies on a concept, from trials that add it to inputs or take it from them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conceptlens.auditing.findings import ADD, TestedEdit
from conceptlens.auditing.labelled import Labelled
from conceptlens.edits.base import CONTROL, EDITED, PLAIN, Edit
from conceptlens.edits.trial import Trial, paired_trial
from conceptlens.inputs.runner import Outputs, Runner

# Only so that a model whose output never changes is not divided by zero.
_LEAST_GAP = 1e-6


@dataclass(frozen=True)
class Reliance:
    """The share of a class's gap that an edit closes, less what any edit like it would close.

    Attributes:
        gap: as ``gap_of`` gives it.
        trial: of the edit, on inputs that it should move.
        drift_trial: of the edit, on inputs from the other side of the class's boundary.
        away: whether it takes the concept out, and so should move inputs away from ``target``.
    """

    target: int
    gap: float
    trial: Trial
    drift_trial: Trial | None = None
    away: bool = False

    @property
    def value(self) -> float:
        return self._net_gain[0] / self.gap

    @property
    def standard_error(self) -> float:
        return self._net_gain[1] / self.gap

    @property
    def flips(self) -> float:
        """The share of the inputs, of those that could, that cross the class's boundary."""
        return self.trial.flips(EDITED, self.target, away=self.away)

    @property
    def control_flips(self) -> float:
        """The same under the control, or 0 if the edit has none."""
        if CONTROL not in self.trial.outputs:
            return 0.0
        return self.trial.flips(CONTROL, self.target, away=self.away)

    @cached_property
    def _net_gain(self) -> tuple[float, float]:
        """The move in log-odds less the drift, and its standard error.

        An edit that hides evidence moves every input towards the boundary, in any model: other
        classes up, and the target's own down. The control and the drift trial each measure that.
        The larger is taken off, and neither if it points the other way.
        """
        gain, error = self._move(self.trial, PLAIN)
        estimates = [(gain, error)]
        if CONTROL in self.trial.outputs:
            estimates.append(self._move(self.trial, CONTROL))
        if self.drift_trial is not None:
            drift, drift_error = self._move(self.drift_trial, PLAIN)
            if drift < 0:
                # Drift can explain a gain away, but not reverse it.
                share = float(np.clip(gain / -drift, 0, 1))
                estimates.append((gain + share * drift, math.hypot(error, share * drift_error)))
        return min(estimates, key=lambda each: each[0])

    def _move(self, trial: Trial, against: str) -> tuple[float, float]:
        effect = trial.effect(EDITED, self.target, against=against)
        return float(-effect.mean if self.away else effect.mean), float(effect.standard_error)


@dataclass(frozen=True)
class TriedEdit:
    """An edit with the whole of its trial on the inputs ``rows``."""

    action: str
    edit: Edit
    rows: np.ndarray
    reliance: Reliance

    def summarised(self) -> TestedEdit:
        return TestedEdit(
            action=self.action,
            edit=self.edit,
            hosts=len(self.rows),
            flips=self.reliance.flips,
            control=self.reliance.control_flips,
            shift=self.reliance.value,
            standard_error=self.reliance.standard_error,
            rows=self.rows,
        )


@dataclass(frozen=True)
class ClassTrials:
    """Tries edits for the class ``target``. ``outputs`` are the runner's, for all the inputs."""

    data: Labelled
    runner: Runner
    outputs: Outputs
    target: int

    @cached_property
    def is_own(self) -> np.ndarray:
        return np.asarray(self.data.classes == self.target)

    @cached_property
    def gap(self) -> float:
        return gap_of(self.outputs, self.data.classes, self.target)

    def trial(self, edit: Edit, rows: np.ndarray, only: Collection[str] | None = None) -> Trial:
        fitted = self.data.edit_for(edit, rows)
        inputs = self.data.take(rows)
        return paired_trial(self.runner, fitted, inputs, plain=self.outputs[rows], only=only)

    def tried(
        self, action: str, edit: Edit, rows: np.ndarray, drift_trial: Trial | None = None
    ) -> TriedEdit:
        trial = self.trial(edit, rows)
        reliance = Reliance(self.target, self.gap, trial, drift_trial, away=action != ADD)
        return TriedEdit(action, edit, rows, reliance)

    def adding(self, edit: Edit, count: int, holds: np.ndarray | None = None) -> TriedEdit:
        """On up to ``count`` inputs of other classes, sparing any that are known to hold it."""
        among = ~self.is_own
        if holds is not None and (among & ~holds).sum() > 1:
            among = among & ~holds
        return self.tried(ADD, edit, self.data.drawn_to_edit(count, "hosts", among))

    def importance(self, tried: TriedEdit, holds: np.ndarray) -> float:
        """The edit's shift × √(the share of the class that holds the concept).

        The share itself would put a common concept that does little above a rare one that decides
        its inputs.
        """
        return tried.reliance.value * math.sqrt(self.share(holds))

    def share(self, holds: np.ndarray) -> float:
        """Among the class's inputs and those that the model takes for it."""
        return float(holds[self.is_own | self.outputs.chosen[:, self.target]].mean())


def hosts_of(
    data: Labelled, target: int, tested: TestedEdit, count: int, among: np.ndarray | bool = True
) -> np.ndarray:
    """Up to ``count`` rows, of those ``among``, on which an edit of a concept can be tried."""
    if tested.action == ADD:
        return data.drawn_to_edit(count, "hosts", among & (data.classes != target))
    return data.drawn(count, "holders", among & data.may_hold(tested.edit, target))


def gap_of(outputs: Outputs, classes: np.ndarray, target: int) -> float:
    """The target's mean log-odds on its own inputs, less that on the other classes'.

    For a model that cannot tell the class, the spread of its log-odds stands in.
    """
    odds = outputs.scores[:, target]
    is_own = classes == target
    gap = odds[is_own].mean() - odds[~is_own].mean() if is_own.any() else 0
    return float(max(gap, odds.std(), _LEAST_GAP))
