"""The old and the new last layer on edits of held-out inputs. Such edits were also fitted."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.measures import THRESHOLD
from conceptlens.auditing.reliance import Reliance, gap_of
from conceptlens.auditing.repairing.last_layer import Weights
from conceptlens.auditing.repairing.real_inputs import Row, accuracy_row
from conceptlens.auditing.repairing.result import EDITED_ACCURACY
from conceptlens.core.notes import note_doubt
from conceptlens.edits.base import EDITED
from conceptlens.edits.trial import Trial
from conceptlens.inputs.runner import Outputs

# Beyond the control's flips, this share shows that the concept still decides. It is a judgement.
_STILL_FLIPS = 1 / 3
# Of a reliance. Further digits are rounding error, once a concept is projected out.
_DECIMALS = 4


@dataclass(frozen=True)
class HeldOutTrial:
    """A concept of ``target`` on held-out inputs, with the last layer's inputs as the features.

    Attributes:
        own_trial: the same edit on inputs of the target itself, which shows its drift.
        away: whether the edit takes the concept out.
        classes: the true ones of the inputs in ``trial``, where those are known.
        is_mark: whether the audit saw it recur pixel for pixel, as a part of a class seldom does.
    """

    name: str
    target: int
    trial: Trial
    own_trial: Trial | None = None
    classes: np.ndarray | None = None
    is_mark: bool = False
    away: bool = False


@dataclass(frozen=True)
class EditedInputs:
    """``rows`` and ``classes`` are those of the held-out inputs, which give the gap."""

    data: Labelled
    both: tuple[Weights, Weights]
    rows: np.ndarray
    classes: np.ndarray

    def accuracies(self, removed: list[HeldOutTrial]) -> Iterator[Row]:
        for test in removed:
            if test.classes is not None:
                features = test.trial.outputs[EDITED].features
                right = np.array([each.predicted(features) == test.classes for each in self.both])
                yield accuracy_row(EDITED_ACCURACY, test.name, right)

    def reliances(self, tests: list[HeldOutTrial]) -> Iterator[Row]:
        for test in tests:
            before, after = self._reliances(test)
            values = (round(each.value, _DECIMALS) for each in (before, after))
            yield Row("reliance", test.name, len(test.trial), *values)
            movable, *flips = _flips(before, after)
            yield Row("flips", test.name, movable, *flips)

    def failure(self, removed: list[HeldOutTrial]) -> str | None:
        """A sentence on the edit that still acts most, if any does."""
        sentences = {}
        for test in removed:
            old, new = self._reliances(test)
            _, _, flips = _flips(old, new)
            if new.value > THRESHOLD:
                sentences[new.value] = (
                    f"{test.name} still moves the log-odds by {new.value:.0%} of the gap."
                )
            elif flips > _STILL_FLIPS + new.control_flips:
                sentences[new.value] = f"{test.name} still flips {flips:.0%} of the inputs."
        return sentences[max(sentences)] if sentences else None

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

    def _reliances(self, test: HeldOutTrial) -> list[Reliance]:
        """Under the old weights, and under the new."""
        reliances = []
        for weights in self.both:
            gap = gap_of(self._outputs(weights, self.rows), self.classes, test.target)
            trial = self._under(weights, test.trial)
            own_trial = None if test.own_trial is None else self._under(weights, test.own_trial)
            reliances.append(Reliance(test.target, gap, trial, own_trial, test.away))
        return reliances

    def _under(self, weights: Weights, trial: Trial) -> Trial:
        """The trial as it would go with these weights. The features before them stay the same."""
        versions = trial.outputs.items()
        return Trial({name: self._outputs(weights, each.features) for name, each in versions})

    def _outputs(self, weights: Weights, features: np.ndarray) -> Outputs:
        return self.data.outputs_of(weights.logits(features), features)


def _flips(old: Reliance, new: Reliance) -> tuple[int, float, float]:
    """The inputs that could flip, and the share that does under each of the weights.

    The larger count serves both. Once a repair has put all but one on the right side, a flip of
    that one is not 100%.
    """
    counts = [int(each.trial.movable(each.target, away=each.away).sum()) for each in (old, new)]
    most = max(*counts, 1)
    return max(counts), old.flips * counts[0] / most, new.flips * counts[1] / most
