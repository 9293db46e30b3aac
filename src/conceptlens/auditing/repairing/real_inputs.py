"""The old and the new model on real inputs that the refit never saw."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

from conceptlens.auditing.repairing.refit import confidence
from conceptlens.auditing.repairing.result import ACCURACY, CONTRADICTING, WORST_GROUP
from conceptlens.core.significance import DEFAULT_LEVEL
from conceptlens.core.text import listed

# The share of all inputs that a repair may cost, beyond those that the concept decided. This limit
# and the next two are judgements, which docs/audit.md states.
ALLOWED_FALL = 0.05
# A refit moves the boundaries between classes, so only a large fall of one class is harm.
_LARGE_FALL = 1 / 3
# Where a repair ought to gain, a fall of over one in this many inputs is harm, significant or not.
_NOTICED = 100
# A smaller group would be the worst by chance.
_SMALLEST_GROUP = 5


class Row(NamedTuple):
    """One row of ``Repair.to_frame``."""

    measure: str
    group: str
    inputs: int
    before: float
    after: float


@dataclass(frozen=True)
class RealInputs:
    """Each array has the old model first and the new one second, and then m inputs.

    Attributes:
        logits: on the inputs as they are.
        unaided: boolean; right without the help of the removed concepts.
        is_deleted: whether that was measured on texts without the words, and is no estimate.
        contradicts: boolean ``(m,)``.
        by_class: boolean ``(m,)`` for each class, by its name in the table.
        groups: the same for each class's groups, where those are known.
        unhidden: the same for each class without a concept that remains, which could hide harm.
    """

    classes: np.ndarray
    logits: np.ndarray
    unaided: np.ndarray
    is_deleted: bool
    contradicts: np.ndarray
    by_class: dict[str, np.ndarray]
    groups: dict[str, np.ndarray]
    unhidden: dict[str, np.ndarray]

    @property
    def right(self) -> np.ndarray:
        return np.asarray(self.logits.argmax(axis=2) == self.classes)

    @property
    def is_proved(self) -> bool:
        before, after = self.right[:, self.contradicts]
        return is_worse(after, before)

    def rows(self) -> Iterator[Row]:
        right = self.right
        yield accuracy_row(ACCURACY, "all", right)
        if self.contradicts.any():
            yield accuracy_row(ACCURACY, CONTRADICTING, right[:, self.contradicts])
        if self.is_deleted:
            yield accuracy_row(ACCURACY, "all, with it deleted", self.unaided)
        for name, members in self.by_class.items():
            yield accuracy_row(ACCURACY, name, right[:, members])
        groups = [
            accuracy_row(ACCURACY, name, right[:, each]) for name, each in self.groups.items()
        ]
        yield from groups
        groups = [row for row in groups if row.inputs >= _SMALLEST_GROUP]
        if groups:
            worst_before = min(groups, key=lambda row: row.before)
            yield worst_before._replace(group=WORST_GROUP, after=min(row.after for row in groups))
        before, after = (float(confidence(each).mean()) for each in self.logits)
        yield Row("confidence", "all", len(self.classes), before, after)

    def harms(self) -> Iterator[str]:
        """At most one sentence on lost accuracy."""
        harm = self._harm_where_contradicted() or self._overall_harm() or self._harm_to_classes()
        if harm is not None:
            yield f"The repair did harm: {harm}"

    def _harm_where_contradicted(self) -> str | None:
        before, after = self.right[:, self.contradicts]
        lost = int(before.sum()) - int(after.sum())
        is_noticed = len(before) >= _NOTICED and lost * _NOTICED > len(before)
        if not is_noticed and not is_worse(before, after):
            return None
        return (
            f"on real inputs that contradict the shortcut, accuracy fell {_fall(before, after)}. "
            "Part of what was removed may be real evidence, or the edits may be unlike real inputs."
        )

    def _overall_harm(self) -> str | None:
        before, after = self.unaided
        if before.mean() - after.mean() <= ALLOWED_FALL:
            return None
        cause = f"accuracy fell {_fall(*self.right)}, more than the shortcut explains."
        if self.is_deleted:
            cause = f"with the words deleted, accuracy fell {_fall(before, after)}."
        return f"{cause} Give more inputs."

    def _harm_to_classes(self) -> str | None:
        right = self.unaided if self.is_deleted else self.right
        falls = []
        for name, members in (self.by_class | self.unhidden).items():
            before, after = right[:, members]
            if is_worse(before, after) and before.mean() - after.mean() > _LARGE_FALL:
                falls.append(f"on {name} {_fall(before, after)}")
        if not falls:
            return None
        return f"accuracy fell {listed(falls)}. The last layer has too little else to go by."


def is_worse(before: np.ndarray, after: np.ndarray) -> bool:
    """McNemar's exact test, one-sided, on which inputs were right."""
    lost = int((before & ~after).sum())
    won = int((after & ~before).sum())
    if lost <= won:
        return False
    return bool(binomtest(lost, lost + won, alternative="greater").pvalue < DEFAULT_LEVEL)


def accuracy_row(measure: str, group: str, right: np.ndarray) -> Row:
    return Row(measure, group, right.shape[1], float(right[0].mean()), float(right[1].mean()))


def _fall(before: np.ndarray, after: np.ndarray) -> str:
    return f"from {before.mean():.0%} to {after.mean():.0%}"
