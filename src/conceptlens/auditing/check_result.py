"""The result of ``check``."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.auditing.findings import Previews
from conceptlens.auditing.measures import FAILED, MOST_FLIPS, PASSED, UNDECIDED
from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.text import listed
from conceptlens.core.version import versions

ACCURACY = "accuracy"  # Names the rows that compare accuracies, and edit nothing.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check(Result):
    """Whether forbidden concepts move a model. Each has a row, which is that of its worst edit.

    Attributes:
        concepts: the forbidden concepts, the pairs, and ``"accuracy"`` for each class compared.
        labels: the class that each belongs to, if any.
        outcomes: ``"passed"``, ``"failed"``, or ``"undecided"`` if the inputs are too few to tell.
        tried: for each, all that was tried, with the worst first.
        reliance: how far the edit moves the log-odds, as a share of the gap between the class and
            the others. For accuracy, the difference. With a previous model, what exceeds its own.
        standard_errors: the standard error of each reliance.
        upper: the highest 95% bound on the reliance, of all that was tried.
        limits: the largest reliance that passes.
        flips: the share of the edited inputs whose decision changed.
        most_flips: the highest 95% bound on that share.
        control: the share that would have changed anyway.
        needed: if it is undecided, about how many inputs would tell.
        edited: previews of some of the edited inputs.
        threshold: the limit that was asked for.
    """

    concepts: tuple[str, ...]
    labels: tuple[Any, ...]
    outcomes: tuple[str, ...]
    tried: tuple[tuple[str, ...], ...]
    reliance: np.ndarray
    standard_errors: np.ndarray
    upper: np.ndarray
    limits: np.ndarray
    flips: np.ndarray
    most_flips: np.ndarray
    control: np.ndarray
    needed: tuple[int, ...]
    edited: tuple[Previews, ...]
    threshold: float
    has_previous: bool = False
    model: str
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def outcome(self) -> str:
        """The worst of the ``outcomes``."""
        return next(each for each in (FAILED, UNDECIDED, PASSED) if each in self.outcomes)

    @property
    def passed(self) -> bool:
        """Whether everything was shown to be within its limit."""
        return self.outcome == PASSED

    def to_frame(self) -> pd.DataFrame:
        """One row per concept, with its ``outcome`` and whether it ``passed``."""
        return pd.DataFrame(
            {
                "concept": self.concepts,
                "label": self.labels,
                "reliance": self.reliance,
                "standard_error": self.standard_errors,
                "upper": self.upper,
                "flips": self.flips,
                "control": self.control,
                "outcome": self.outcomes,
                "passed": [each == PASSED for each in self.outcomes],
            }
        )

    def summary(self) -> str:
        rows = [k for k, each in enumerate(self.outcomes) if each == self.outcome]
        worst = max(rows, key=lambda k: self.upper[k] / self.limits[k])
        names = listed([self._name(k) for k in rows])
        if self.outcome == FAILED:
            return f"Failed on {names}. {self._found(worst)}"
        if self.outcome == UNDECIDED:
            return (
                f"Not passed: there are too few inputs to tell for {names}. {self._found(worst)} "
                f"That needs about {self.needed[worst]:,} such inputs."
            )
        return f"Passed: what was tried stays within the limit for {names}. {self._shown(worst)}"

    def _name(self, k: int) -> str:
        is_accuracy = self.concepts[k] == ACCURACY
        return f"the accuracy of “{self.labels[k]}”" if is_accuracy else self.concepts[k]

    def _size(self, k: int, value: float) -> str:
        beyond = " beyond the previous model" if self.has_previous else ""
        if self.concepts[k] == ACCURACY:
            allowed = f"{100 * self.limits[k]:.0f} are allowed"
            return f"{100 * value:z.0f} points{beyond}, where {allowed}"
        allowed = f"{self.limits[k]:.0%} is allowed"
        return f"{value:z.0%} of the gap between the classes{beyond}, where {allowed}"

    def _found(self, k: int) -> str:
        subject = f"For {self._name(k)}, {self.tried[k][0]}"
        size = self._size(k, self.reliance[k])
        if self.concepts[k] == ACCURACY:
            return f"{subject}, is lower by {size}."
        if np.isnan(self.flips[k]):
            return f"{subject} moves the log-odds by {size}."
        return (
            f"{subject} moves the log-odds by {size}. It flips {self.flips[k]:.0%} of them, "
            f"and its control {self.control[k]:.0%}; up to {MOST_FLIPS:.0%} more are allowed."
        )

    def _shown(self, k: int) -> str:
        tried = f"For {self._name(k)}, the check tried {listed(self.tried[k])}."
        size = self._size(k, max(self.upper[k], 0))
        if self.concepts[k] == ACCURACY:
            return f"{tried} With 95% confidence it is lower by at most {size}."
        shift = f"{tried} With 95% confidence the log-odds move by at most {size}"
        if np.isnan(self.most_flips[k]):
            return f"{shift}."
        return f"{shift}, and at most {self.most_flips[k]:.0%} of the decisions change."
