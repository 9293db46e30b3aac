"""A last layer before and after a repair, on inputs that the refit never saw."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.refit import Weights
from conceptlens.auditing.reliance import Reliance, gap_of
from conceptlens.auditing.verdicts import THRESHOLD
from conceptlens.core.notes import note_doubt
from conceptlens.core.text import listed
from conceptlens.edits.base import EDITED
from conceptlens.edits.trial import Trial
from conceptlens.inputs.runner import Outputs

# The accuracy on inputs without the concept that a repair may cost. This limit and the next two
# are judgements, which docs/audit.md states.
ALLOWED_FALL = 0.05
# Inputs that the concept helped get harder without it, so only a large fall of a class is harm.
_LARGE_FALL = 1 / 3
# Beyond the control's flips, this share shows that the concept still decides.
_STILL_FLIPS = 1 / 3
# A smaller group would be the worst by chance.
_SMALLEST_GROUP = 5
# The conventional level.
_SIGNIFICANCE = 0.05


class Row(NamedTuple):
    """One row of ``Repair.to_frame``."""

    measure: str
    group: str
    inputs: int
    before: float
    after: float


@dataclass(frozen=True)
class HeldOutTrial:
    """A concept of ``target`` on held-out inputs, with the last layer's inputs as the features.

    Attributes:
        own_trial: the same edit on inputs of the target itself, which shows its drift.
        classes: the true ones of the inputs in ``trial``, where those are known.
    """

    name: str
    target: int
    trial: Trial
    own_trial: Trial | None = None
    classes: np.ndarray | None = None


@dataclass(frozen=True)
class Correctness:
    """For each cross-validated input, whether it is classified correctly.

    Attributes:
        old: by the old model.
        old_clean: by the old model, once the removed concepts are taken out of their own classes.
        old_aided: by the old model, as it is or once the concepts agree with its label.
        new: by a refit that never saw it. That is blind to the concepts, so one answer serves.
    """

    classes: np.ndarray
    old: np.ndarray
    old_clean: np.ndarray
    old_aided: np.ndarray
    new: np.ndarray


@dataclass(frozen=True)
class Comparison:
    """The old and the new weights on the held-out inputs, of which some hold a removed concept."""

    data: Labelled
    both: tuple[Weights, Weights]
    rows: np.ndarray
    classes: np.ndarray
    holds: np.ndarray
    right: Correctness

    def accuracies(self, removed: list[HeldOutTrial]) -> Iterator[Row]:
        right = self._are_right(self.rows, self.classes)
        yield _accuracy("all", right)
        yield self._clean
        groups = []
        for target in np.unique(self.classes).tolist():
            label, is_own = self.data.label_of(target), self.classes == target
            yield _accuracy(f"class {label}", right[:, is_own])
            for word, side in (("with", self.holds), ("without", ~self.holds)):
                if (is_own & side).any():
                    row = _accuracy(f"class {label}, {word} it", right[:, is_own & side])
                    groups.append(row)
                    if row.inputs < is_own.sum():
                        yield row
        for test in removed:
            if test.classes is not None:
                edited = self._are_right(test.trial.outputs[EDITED].features, test.classes)
                groups.append(_accuracy(f"other classes, {test.name} added", edited))
                yield groups[-1]
        groups = [row for row in groups if row.inputs >= _SMALLEST_GROUP]
        if groups:
            worst_before = min(groups, key=lambda row: row.before)
            worst_after = min(row.after for row in groups)
            yield worst_before._replace(group="worst group", after=worst_after)

    def reliances(self, tests: list[HeldOutTrial]) -> Iterator[Row]:
        for test in tests:
            before, after = self._reliances(test)
            yield Row("reliance", test.name, len(test.trial), before.value, after.value)
            movable = int(before.trial.movable(test.target).sum())
            yield Row("flips", test.name, movable, before.flips, after.flips)

    def failures(self, removed: list[HeldOutTrial]) -> Iterator[str]:
        """A sentence for each concept that still acts."""
        for test in removed:
            _, new = self._reliances(test)
            if new.value > THRESHOLD:
                yield (
                    f"The repair did not work: adding {test.name} still closes "
                    f"{new.value:.0%} of the gap in log-odds between its class and the others."
                )
            elif new.flips > _STILL_FLIPS + new.control_flips:
                yield (
                    f"The repair did not work: {test.name} still flips {new.flips:.0%} of the "
                    "inputs."
                )

    def harms(self) -> Iterator[str]:
        """A sentence for each loss of accuracy that the loss of a shortcut does not excuse."""
        before, after = self._clean.before, self._clean.after
        if before - after > ALLOWED_FALL:
            yield (
                "The repair did harm: on inputs without the concept, accuracy fell from "
                f"{before:.0%} to {after:.0%}. Give more inputs, and if the model was trained on "
                "these, which flatters it, give others."
            )
            return
        falls = []
        for target in np.unique(self.right.classes).tolist():
            old = self.right.old[self.right.classes == target]
            new = self.right.new[self.right.classes == target]
            if old.mean() - new.mean() > _LARGE_FALL and is_worse(old, new):
                label = self.data.label_of(target)
                falls.append(f"on “{label}” from {old.mean():.0%} to {new.mean():.0%}")
        if falls:
            yield (
                f"The repair did harm: accuracy fell {listed(falls)}. The last layer has too "
                "little else to go by."
            )

    def note_risen(self, others: list[HeldOutTrial]) -> None:
        """Name the concepts that took over from those that were removed."""
        for test in others:
            old, new = self._reliances(test)
            if new.value > old.value + THRESHOLD:
                change = f"from {old.value:.0%} to {new.value:.0%}"
                note_doubt(f"The model's reliance on {test.name} rose {change}.")

    @cached_property
    def _clean(self) -> Row:
        right = np.array([self.right.old_clean, self.right.new])
        return _accuracy("all, with it taken out", right)

    def _are_right(self, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.array([weights.predicted(rows) == classes for weights in self.both])

    def _reliances(self, test: HeldOutTrial) -> list[Reliance]:
        """Under the old weights, and under the new."""
        reliances = []
        for weights in self.both:
            gap = gap_of(self._outputs(weights, self.rows), self.classes, test.target)
            trial = self._under(weights, test.trial)
            own_trial = None if test.own_trial is None else self._under(weights, test.own_trial)
            reliances.append(Reliance(test.target, gap, trial, own_trial))
        return reliances

    def _under(self, weights: Weights, trial: Trial) -> Trial:
        """The trial as it would go with these weights. The features before them stay the same."""
        versions = trial.outputs.items()
        return Trial({name: self._outputs(weights, each.features) for name, each in versions})

    def _outputs(self, weights: Weights, features: np.ndarray) -> Outputs:
        return self.data.outputs_of(weights.logits(features), features)


def is_worse(before: np.ndarray, after: np.ndarray) -> bool:
    """McNemar's exact test, one-sided, on which inputs were right."""
    lost = int((before & ~after).sum())
    won = int((after & ~before).sum())
    if lost <= won:
        return False
    return bool(binomtest(lost, lost + won, alternative="greater").pvalue < _SIGNIFICANCE)


def _accuracy(group: str, right: np.ndarray) -> Row:
    return Row("accuracy", group, right.shape[1], float(right[0].mean()), float(right[1].mean()))
