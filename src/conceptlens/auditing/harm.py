"""Whether a refit loses accuracy that the removed concepts did not give."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import binomtest

from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.presence import Presence
from conceptlens.auditing.refit import Weights
from conceptlens.core.text import listed

# The share of all inputs that a repair may cost, beyond those that the concept decided. This limit
# and the next are judgements, which docs/audit.md states.
ALLOWED_FALL = 0.05
# A refit moves the boundaries between classes, so only a large fall of one group is harm.
_LARGE_FALL = 1 / 3
# The conventional level.
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class CrossValidation:
    """Each input's fold, and a refit without each of the first few folds."""

    folds: np.ndarray
    refits: list[Weights]

    @property
    def is_tested(self) -> np.ndarray:
        return self.folds < len(self.refits)

    def predicted(self, rows: np.ndarray) -> np.ndarray:
        """By the refit that never saw each input, or -1 if there is none."""
        predicted = np.full(len(rows), -1)
        for fold, weights in enumerate(self.refits):
            predicted[self.folds == fold] = weights.predicted(rows[self.folds == fold])
        return predicted


@dataclass(frozen=True)
class Correctness:
    """For each cross-validated input, whether it is classified correctly.

    Attributes:
        inputs: their positions among all the inputs.
        old: by the old model.
        new: by a refit that never saw it.
        old_clean: by the old model, without the help of the removed concepts.
        new_clean: by the refit, likewise.
        is_measured: whether ``old_clean`` is the model's own answer, and not an estimate.
        is_helped: whether it holds a removed concept of its own class.
        old_aided: by the old model, as it is or, by estimate, once the concepts suit its label.
    """

    inputs: np.ndarray
    old: np.ndarray
    new: np.ndarray
    old_clean: np.ndarray
    new_clean: np.ndarray
    is_measured: np.ndarray
    is_helped: np.ndarray
    old_aided: np.ndarray

    @classmethod
    def of(
        cls,
        old: Weights,
        new: CrossValidation,
        classes: np.ndarray,
        rows: np.ndarray,
        deleted: np.ndarray | None,
        removed: list[Presence],
    ) -> Self:
        """``deleted`` are the ``rows`` with the concepts really deleted, if they could be.

        An estimate puts a concept in, or takes it out, by its mean shift of the features.
        """
        inputs = np.flatnonzero(new.is_tested)

        def right(model: Weights | CrossValidation, features: np.ndarray) -> np.ndarray:
            return np.asarray(model.predicted(features) == classes)[inputs]

        lessened = rows.astype(float)
        aided = rows.astype(float)
        is_helped = np.zeros(len(rows), dtype=bool)
        for each in removed:
            is_own = classes == each.target
            shift = each.shifts.mean(axis=0)
            lessened -= np.outer(np.where(is_own, each.amounts, 0), shift)
            aided += np.outer(is_own - each.amounts, shift)
            is_helped |= is_own & each.holds
        if deleted is None:
            old_clean = right(old, lessened) & right(old, rows)
            new_clean = right(new, rows)
            is_measured = ~is_helped[inputs]
        else:
            old_clean = right(old, deleted)
            new_clean = right(new, deleted)
            is_measured = np.ones(len(inputs), dtype=bool)
        return cls(
            inputs=inputs,
            old=right(old, rows),
            new=right(new, rows),
            old_clean=old_clean,
            new_clean=new_clean,
            is_measured=is_measured,
            is_helped=is_helped[inputs],
            old_aided=right(old, rows) | right(old, aided),
        )


def harms(data: Labelled, right: Correctness, remaining: dict[str, Presence]) -> Iterator[str]:
    """At most one sentence on lost accuracy. ``remaining`` are the other concepts, by name."""
    harm = _overall_harm(right) or _harm_to_groups(data, right, remaining)
    if harm is not None:
        yield f"The repair did harm: {harm}"


def is_worse(before: np.ndarray, after: np.ndarray) -> bool:
    """McNemar's exact test, one-sided, on which inputs were right."""
    lost = int((before & ~after).sum())
    won = int((after & ~before).sum())
    if lost <= won:
        return False
    return bool(binomtest(lost, lost + won, alternative="greater").pvalue < _SIGNIFICANCE)


def _overall_harm(right: Correctness) -> str | None:
    """An estimated gain never offsets a measured loss.

    Where a concept shifts the features as its class does, its probe finds the whole class, and the
    estimate says that the old model knew nothing else.
    """
    lost = right.old_clean.astype(int) - right.new_clean
    measured = lost[right.is_measured].sum()
    estimated = max(lost[~right.is_measured].sum(), 0)
    allowed = ALLOWED_FALL * len(lost)
    if measured + estimated <= allowed:
        return None
    if measured > allowed:
        fall = _fall(right.old_clean[right.is_measured], right.new_clean[right.is_measured])
        cause = f"on inputs that the concept does not help, accuracy fell {fall}."
    else:
        cause = f"accuracy fell {_fall(right.old, right.new)}, more than the concept explains."
    return (
        f"{cause} Give more inputs, and if the model was trained on these, which flatters it, "
        "give others."
    )


def _harm_to_groups(
    data: Labelled, right: Correctness, remaining: dict[str, Presence]
) -> str | None:
    """In a class, or in the part of it where no other concept can hide the loss."""
    classes = data.classes[right.inputs]
    groups = {f"“{data.label_of(k)}”": classes == k for k in np.unique(classes).tolist()}
    for name, each in remaining.items():
        is_unhelped = ~each.holds[right.inputs] & ~right.is_helped
        group = f"“{data.label_of(each.target)}” without {name}"
        groups[group] = (classes == each.target) & is_unhelped
    falls = []
    for group, members in groups.items():
        old = right.old[members]
        new = right.new[members]
        if is_worse(old, new) and old.mean() - new.mean() > _LARGE_FALL:
            falls.append(f"on {group} {_fall(old, new)}")
    if not falls:
        return None
    return f"accuracy fell {listed(falls)}. The last layer has too little else to go by."


def _fall(before: np.ndarray, after: np.ndarray) -> str:
    return f"from {before.mean():.0%} to {after.mean():.0%}"
