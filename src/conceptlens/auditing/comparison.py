"""A last layer before and after a repair, on inputs that the refit never saw."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.stats import binomtest

from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.refit import Weights
from conceptlens.auditing.trial import Trial, gap_of
from conceptlens.auditing.verdicts import THRESHOLD
from conceptlens.core.notes import note_doubt
from conceptlens.core.text import listed

Row = tuple[str, str, int, float, float]

# The accuracy on inputs without the concept that a repair may cost.
ALLOWED_FALL = 0.05
# Inputs that the concept helped get harder without it, so only a large fall of a class is harm.
_LARGE_FALL = 1 / 3
# Beyond the control's flips, this share shows that the concept still decides.
_STILL_FLIPS = 1 / 3
# A smaller group would be the worst by chance.
_SMALLEST_GROUP = 5
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class EditedHosts:
    """The last layer's inputs for held-out hosts: as they are, edited, and under the control.

    Attributes:
        own: inputs of the target itself, as they are and edited, which show the edit's drift.
        classes: the hosts' true ones, where those are known.
    """

    name: str
    target: int
    plain: np.ndarray
    edited: np.ndarray
    control: np.ndarray
    own: tuple[np.ndarray, np.ndarray] | None = None
    classes: np.ndarray | None = None

    def losses(self, weights: Weights) -> np.ndarray | None:
        """The fall in the target's log-odds when its own inputs get the edit."""
        if self.own is None:
            return None
        plain, edited = (weights(each).log_odds(self.target) for each in self.own)
        return np.asarray(plain - edited)


@dataclass(frozen=True)
class Outcomes:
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
    outcomes: Outcomes

    def accuracies(self, removed: list[EditedHosts]) -> Iterator[Row]:
        right = self._right(self.rows, self.classes)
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
                    if row[2] < is_own.sum():
                        yield row
        for test in removed:
            if test.classes is not None:
                edited = self._right(test.edited, test.classes)
                groups.append(_accuracy(f"other classes, {test.name} added", edited))
                yield groups[-1]
        if groups := [row for row in groups if row[2] >= _SMALLEST_GROUP]:
            worst = [min(groups, key=lambda row: row[column]) for column in (3, 4)]
            yield "accuracy", "worst group", worst[0][2], worst[0][3], worst[1][4]

    def reliances(self, tests: list[EditedHosts]) -> Iterator[Row]:
        for test in tests:
            before, after = self._trials(test)
            yield "reliance", test.name, len(test.plain), before.reliance, after.reliance
            movable = int((before.plain.predicted != test.target).sum())
            flips = before.flips(before.edited), after.flips(after.edited)
            yield "flips", test.name, movable, *flips

    def failures(self, removed: list[EditedHosts]) -> Iterator[str]:
        """A sentence for each concept that still acts."""
        for test in removed:
            _, new = self._trials(test)
            flips = new.flips(new.edited)
            if new.reliance > THRESHOLD:
                yield (
                    f"The repair did not work: adding {test.name} still closes "
                    f"{new.reliance:.0%} of the gap in log-odds between its class and the others."
                )
            elif flips > _STILL_FLIPS + new.flips(new.control):
                yield f"The repair did not work: {test.name} still flips {flips:.0%} of the inputs."

    def harms(self) -> Iterator[str]:
        """A sentence for each loss of accuracy that the loss of a shortcut does not excuse."""
        *_, before, after = self._clean
        if before - after > ALLOWED_FALL:
            yield (
                "The repair did harm: on inputs without the concept, accuracy fell from "
                f"{before:.0%} to {after:.0%}. Give more inputs, and if the model was trained on "
                "these, which flatters it, give others."
            )
            return
        outcomes, falls = self.outcomes, []
        for target in np.unique(outcomes.classes).tolist():
            old, new = (each[outcomes.classes == target] for each in (outcomes.old, outcomes.new))
            if old.mean() - new.mean() > _LARGE_FALL and is_worse(old, new):
                label = self.data.label_of(target)
                falls.append(f"on “{label}” from {old.mean():.0%} to {new.mean():.0%}")
        if falls:
            yield (
                f"The repair did harm: accuracy fell {listed(falls)}. The last layer has too "
                "little else to go by."
            )

    def note_risen(self, others: list[EditedHosts]) -> None:
        """Name the concepts that took over from those that were removed."""
        for test in others:
            old, new = self._trials(test)
            if new.reliance > old.reliance + THRESHOLD:
                change = f"from {old.reliance:.0%} to {new.reliance:.0%}"
                note_doubt(f"The model's reliance on {test.name} rose {change}.")

    @cached_property
    def _clean(self) -> Row:
        right = np.array([self.outcomes.old_clean, self.outcomes.new])
        return _accuracy("all, with it taken out", right)

    def _right(self, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.array([weights(rows).predicted == classes for weights in self.both])

    def _trials(self, test: EditedHosts) -> list[Trial]:
        return [
            Trial(
                test.target,
                gap_of(w(self.rows), self.classes, test.target),
                w(test.plain),
                w(test.edited),
                w(test.control),
                test.losses(w),
            )
            for w in self.both
        ]


def is_worse(before: np.ndarray, after: np.ndarray) -> bool:
    """McNemar's exact test, one-sided, on which inputs were right."""
    lost, won = int((before & ~after).sum()), int((after & ~before).sum())
    if lost <= won:
        return False
    return bool(binomtest(lost, lost + won, alternative="greater").pvalue < _SIGNIFICANCE)


def _accuracy(group: str, right: np.ndarray) -> Row:
    return "accuracy", group, right.shape[1], float(right[0].mean()), float(right[1].mean())
