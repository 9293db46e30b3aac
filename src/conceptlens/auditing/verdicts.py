"""The results of ``check`` and ``repair``."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.auditing.findings import Previews
from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.text import listed, printable
from conceptlens.core.version import versions

# The largest reliance that passes by default. It is a judgement, and the auditing experiment
# shows how often it tells planted models from their controls.
THRESHOLD = 0.2
# Up to this reliance, a repair does not claim to have removed one.
_LITTLE_RELIANCE = THRESHOLD / 2
_REJECTED = "The repair was rejected, so no weights were written."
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
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def passed(self) -> bool:
        """Whether no reliance is above the threshold."""
        return bool((self.reliance <= self.threshold).all())

    def to_frame(self) -> pd.DataFrame:
        """One row per concept, with whether it ``passed``."""
        return pd.DataFrame(
            {
                "concept": self.concepts,
                "label": self.labels,
                "reliance": self.reliance,
                "standard_error": self.standard_errors,
                "flips": self.flips,
                "control": self.control,
                "passed": self.reliance <= self.threshold,
            }
        )

    def summary(self) -> str:
        k = int(self.reliance.argmax())
        if self.passed:
            verdict = f"Passed: the model does not rely on {listed(self.concepts)}."
        else:
            failed = np.array(self.concepts)[self.reliance > self.threshold].tolist()
            verdict = f"Failed: the model relies on {listed(failed)}."
        return (
            f"{verdict} Adding {self.concepts[k]} to inputs of other classes "
            f"closes {self.reliance[k]:z.0%} of the gap in log-odds between them and "
            f"“{self.labels[k]}”, and up to {self.threshold:.0%} is allowed. It flips "
            f"{self.flips[k]:.0%} of them, while a control edit flips {self.control[k]:.0%}."
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repair(Result):
    """A repaired copy of a model, and how it compares on inputs that the refit never saw.

    Attributes:
        candidate: the refitted copy as a ``ModelBundle``, even if it has ``problems``. Use it to
            study a failure, and ``model`` or ``bundle`` otherwise. It is not saved with the result.
        original: the old model's name.
        removed: the concepts that were removed.
        layer: the last linear layer, whose weights alone have changed.
        rows: the rows of ``to_frame``.
        problems: each way in which the repair did not work, or did harm.
    """

    candidate: Any = field(default=None, metadata={"stored": False})
    _unchanged: Any = field(default=None, metadata={"stored": False})
    original: str
    removed: tuple[str, ...]
    layer: str
    rows: tuple[tuple[str, str, int, float, float], ...]
    problems: tuple[str, ...]
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def bundle(self) -> Any:
        """``model`` with the old one's preprocessing, tokenizer and class names, for ``check``."""
        return self._accepted()

    @property
    def model(self) -> Any:
        """The new module, called like the old one. With ``problems``, it has the old weights."""
        bundle = self._accepted()
        model = None if bundle is None else bundle.model
        return getattr(model, "__self__", model)  # The bundle may hold one of its methods.

    def to_frame(self) -> pd.DataFrame:
        """``measure``, ``group``, the number of ``inputs``, and the value ``before`` and ``after``.

        The measures are ``accuracy``, and ``reliance`` and ``flips`` as in ``check``. Pairs
        have no labels and no control, so no drift is subtracted from their reliance.
        """
        return pd.DataFrame(self.rows, columns=_COLUMNS)

    def summary(self) -> str:
        frame = self.to_frame()
        flips = frame[frame["measure"] == "flips"].iloc[0]
        overall = frame[frame["measure"] == "accuracy"].iloc[0]
        verdict = " ".join([_REJECTED, *self.problems]) if self.problems else self._success()
        return (
            f"{verdict} Adding {flips.group} to held-out inputs flipped {flips.before:.0%} of them "
            f"before, and flips {flips.after:.0%} now. Accuracy on the unedited held-out inputs "
            f"went from {overall.before:.1%} to {overall.after:.1%}."
        )

    def _success(self) -> str:
        before = {group: old for measure, group, _, old, _ in self.rows if measure == "reliance"}
        relied = [name for name in self.removed if before[name] > _LITTLE_RELIANCE]
        sentences = [f"The repair removed the reliance on {listed(relied)}."] if relied else []
        sentences += [
            f"Before the repair, adding {name} closed only {before[name]:z.0%} of the gap in "
            "log-odds between its class and the others."
            for name in self.removed
            if name not in relied
        ]
        return " ".join(sentences)

    def _accepted(self) -> Any:
        if self._unchanged is None:
            return self.candidate
        causes = printable(" ".join(self.problems))
        warnings.warn(f"This model is not repaired: it has the old weights. {causes}", stacklevel=3)
        return self._unchanged
