"""A last layer before and after a repair, on inputs that the refit never saw."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conceptlens.auditing.harm import Correctness
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.refit import Weights
from conceptlens.auditing.reliance import Reliance, gap_of
from conceptlens.auditing.verdicts import THRESHOLD
from conceptlens.core.notes import note_doubt
from conceptlens.edits.base import EDITED
from conceptlens.edits.trial import Trial
from conceptlens.inputs.runner import Outputs

# Beyond the control's flips, this share shows that the concept still decides. It is a judgement.
_STILL_FLIPS = 1 / 3
# A smaller group would be the worst by chance.
_SMALLEST_GROUP = 5
# Of a reliance. Further digits are rounding error, once a concept is projected out.
_DECIMALS = 4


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
        is_mark: whether the audit saw it recur pixel for pixel, as a part of a class seldom does.
    """

    name: str
    target: int
    trial: Trial
    own_trial: Trial | None = None
    classes: np.ndarray | None = None
    is_mark: bool = False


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
        yield from self._without_the_concepts()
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
            values = (round(each.value, _DECIMALS) for each in (before, after))
            yield Row("reliance", test.name, len(test.trial), *values)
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

    def shifts_to_marks(self, others: list[HeldOutTrial]) -> Iterator[str]:
        """A sentence for each mark that the refit leans on more than the old model did.

        The inputs carry that mark, so their accuracy can hold while that of unmarked ones falls.
        Any other concept may be a real part of its class, which ought to take over.
        """
        for test in others:
            old, new = self._reliances(test)
            if test.is_mark and new.value > max(old.value, THRESHOLD):
                yield (
                    f"The repair leans on {test.name}, a mark that remains: its reliance rose from "
                    f"{old.value:.0%} to {new.value:.0%}, which can hide harm to unmarked inputs. "
                    "Remove that concept first, or in the same repair."
                )

    def note_risen(self, others: list[HeldOutTrial]) -> None:
        """Name the other concepts that took over from those that were removed."""
        for test in others:
            old, new = self._reliances(test)
            if not test.is_mark and new.value > old.value + THRESHOLD:
                change = f"from {old.value:.0%} to {new.value:.0%}"
                note_doubt(f"The model's reliance on {test.name} rose {change}.")

    def _without_the_concepts(self) -> Iterator[Row]:
        """Only what was measured, on all the cross-validated inputs."""
        is_measured = self.right.is_measured
        right = np.array([self.right.old_clean, self.right.new_clean])[:, is_measured]
        if is_measured.all() and self.right.is_helped.any():
            yield _accuracy("all, with it deleted", right)
        elif is_measured.any():
            yield _accuracy("all that it does not help", right)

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


def _accuracy(group: str, right: np.ndarray) -> Row:
    return Row("accuracy", group, right.shape[1], float(right[0].mean()), float(right[1].mean()))
