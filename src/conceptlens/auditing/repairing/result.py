"""The result of ``repair``."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from conceptlens.auditing.measures import THRESHOLD
from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.text import listed, printable
from conceptlens.core.version import versions

# Up to this reliance, a repair does not claim to have removed one.
_LITTLE_RELIANCE = THRESHOLD / 2
_REJECTED = "The repair was rejected, so no weights were written."
# The measures, and the groups that the summary quotes.
ACCURACY = "accuracy"
EDITED_ACCURACY = "accuracy when edited"
CONTRADICTING = "all that contradict the shortcut"
WORST_GROUP = "worst group"
_COLUMNS = ["measure", "group", "inputs", "before", "after"]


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
        is_proved: whether accuracy rose clearly on real inputs that contradict the shortcut.
        has_test: whether those inputs are of ``test``, and not held out in turn.
    """

    candidate: Any = field(default=None, metadata={"stored": False})
    _unchanged: Any = field(default=None, metadata={"stored": False})
    original: str
    removed: tuple[str, ...]
    layer: str
    rows: tuple[tuple[str, str, int, float, float], ...]
    problems: tuple[str, ...]
    is_proved: bool = False
    has_test: bool = False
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

        ``accuracy`` and mean ``confidence`` are on real inputs. ``accuracy when edited``, and
        ``reliance`` and ``flips`` as in ``check``, are on edits like those that were fitted.
        """
        return pd.DataFrame(self.rows, columns=_COLUMNS)

    def summary(self) -> str:
        sentences = [_REJECTED, *self.problems] if self.problems else [self._verdict()]
        real = "test" if self.has_test else "held-out"
        subjects = {
            CONTRADICTING: f"the {{:,}} real {real} inputs that contradict the shortcut",
            WORST_GROUP: "the worst group",
            "all": f"all {{:,}} real {real} inputs",
        }
        for group, subject in subjects.items():
            for _, _, count, before, after in self._rows(ACCURACY, group):
                change = f"accuracy went from {before:.1%} to {after:.1%}"
                sentences.append(f"On {subject.format(count)}, {change}.")
        for *_, before, after in self._rows("confidence", "all"):
            sentences.append(f"Its mean confidence went from {before:.0%} to {after:.0%}.")
        flips = [row for row in self.rows if row[0] == "flips" and self._is_removed(row[1])]
        if flips:
            _, name, _, before, after = max(flips, key=lambda row: row[3])
            sentences.append(
                f"On held-out edits like those that it was fitted to, {name} flipped {before:.0%} "
                f"of the inputs before, and flips {after:.0%} now."
            )
        return " ".join(sentences)

    def _is_removed(self, name: str) -> bool:
        """A row of an edit that takes a concept out says so after a comma."""
        return name in self.removed or name.rpartition(", ")[0] in self.removed

    def _rows(self, measure: str, group: str) -> list[tuple[str, str, int, float, float]]:
        return [row for row in self.rows if row[:2] == (measure, group)]

    def _verdict(self) -> str:
        if self.is_proved:
            return "The repair worked on real inputs."
        reliances = [row for row in self.rows if row[0] == "reliance"]
        own = [before for _, name, _, before, _ in reliances if self._is_removed(name)]
        names = listed(self.removed)
        if own and max(own) <= _LITTLE_RELIANCE:
            shift = f"moved the log-odds by {max(own):z.0%} of the gap"
            opening = f"There was little to repair in the edits: {names} {shift}."
        elif own:
            opening = f"The repair worked on edits of {names}, but is unproven on real inputs."
        else:
            opening = "The repair is unproven."
        cause = "No real input is known to contradict the shortcut."
        if self._rows(ACCURACY, CONTRADICTING):
            cause = "Any gain on real inputs that contradict the shortcut could be chance."
        return (
            f"{opening} {cause} To prove it, give test= (--test) real inputs of the class without "
            "the shortcut, or of other classes with it."
        )

    def _accepted(self) -> Any:
        if self._unchanged is None:
            return self.candidate
        causes = printable(" ".join(self.problems))
        warnings.warn(f"This model is not repaired: it has the old weights. {causes}", stacklevel=3)
        return self._unchanged
