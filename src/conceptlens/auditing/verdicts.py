"""The results of ``check`` and ``repair``."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.auditing.result import Previews
from conceptlens.core.result import Result
from conceptlens.core.text import listed
from conceptlens.core.version import versions

THRESHOLD = 0.2
_COLUMNS = ["measure", "group", "inputs", "before", "after"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check(Result):
    """Whether a model relies on forbidden concepts, from inputs to which they were added.

    Attributes:
        concepts: the forbidden concepts.
        labels: the class that each belongs to.
        reliance: the share of the gap in log-odds between that class and the others that is
            closed by adding the concept to inputs of the other classes.
        standard_errors: the standard error of each reliance.
        flips: the share of those inputs that the concept moves to the class.
        control: the same share for a control edit.
        edited: previews of some of those inputs, with the concept added.
        threshold: the largest reliance that passes.
    """

    concepts: tuple[str, ...]
    labels: tuple[Any, ...]
    reliance: np.ndarray
    standard_errors: np.ndarray
    flips: np.ndarray
    control: np.ndarray
    edited: tuple[Previews, ...]
    threshold: float
    model: str
    seed: int
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def passed(self) -> bool:
        """Whether no reliance is above the threshold."""
        return bool((self.reliance <= self.threshold).all())

    def to_frame(self) -> pd.DataFrame:
        """One row per concept, with whether it ``passed``."""
        columns = {"concept": self.concepts, "label": self.labels, "reliance": self.reliance}
        more = {
            "standard_error": self.standard_errors,
            "flips": self.flips,
            "control": self.control,
        }
        return pd.DataFrame(columns | more | {"passed": self.reliance <= self.threshold})

    def summary(self) -> str:
        k = int(self.reliance.argmax())
        verdict = (
            "Passed: the model does not rely on" if self.passed else "Failed: the model relies on"
        )
        named = (
            self.concepts
            if self.passed
            else np.array(self.concepts)[self.reliance > self.threshold].tolist()
        )
        return (
            f"{verdict} {listed(named)}. Adding {self.concepts[k]} to inputs of other classes "
            f"closes {self.reliance[k]:z.0%} of the gap in log-odds between them and "
            f"“{self.labels[k]}”, and up to {self.threshold:.0%} is allowed. It flips "
            f"{self.flips[k]:.0%} of them, while a control edit flips {self.control[k]:.0%}."
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repair(Result):
    """A repaired copy of a model, and how it compares on inputs that the refit never saw.

    Attributes:
        model: the new module, called like the old one. It is not saved with the result.
        bundle: that module with the old one's preprocessing, tokenizer and class names, which is
            what ``check`` and the other calls need. It is not saved either.
        original: the old model's name.
        removed: the concepts that were removed.
        layer: the last linear layer, whose weights alone have changed.
        rows: the rows of ``to_frame``.
        problems: each way in which the repair did not work, or did harm.
    """

    model: Any = field(default=None, metadata={"stored": False})
    bundle: Any = field(default=None, metadata={"stored": False})
    original: str
    removed: tuple[str, ...]
    layer: str
    rows: tuple[tuple[str, str, int, float, float], ...]
    problems: tuple[str, ...]
    seed: int
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def to_frame(self) -> pd.DataFrame:
        """``measure``, ``group``, the number of ``inputs``, and the value ``before`` and ``after``.

        The measures are ``accuracy``, and ``reliance`` and ``flips`` as in ``check``, but with no
        correction for the evidence that an edit hides.
        """
        return pd.DataFrame(self.rows, columns=_COLUMNS)

    def summary(self) -> str:
        frame = self.to_frame()
        flips, overall = (frame[frame["measure"] == name].iloc[0] for name in ("flips", "accuracy"))
        verdict = (
            " ".join(self.problems) or f"The repair removed the reliance on {listed(self.removed)}."
        )
        return (
            f"{verdict} Adding {flips.group} to held-out inputs flipped {flips.before:.0%} of them "
            f"before, and flips {flips.after:.0%} now. Accuracy on the unedited held-out inputs "
            f"went from {overall.before:.1%} to {overall.after:.1%}."
        )
