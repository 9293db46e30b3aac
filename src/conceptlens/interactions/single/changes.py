"""The result of ``counterfactuals``."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.text import listed
from conceptlens.core.version import versions
from conceptlens.inputs.masking.players import short_text


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Counterfactuals(Result):
    """Ways to change a decision. The model has confirmed each, in a call on that row alone.

    Attributes:
        changes: for each way, the new value of each column that changes. The nearest is first.
        values: the row's own values in those columns.
        outcomes: the class that each way gives.
        probabilities: of that class, or NaN if the model gives none.
        decision: the row's own class.
        target: the class that was asked for, if one was.
        fixed: the columns that were held.
        searched: every set of up to this many columns was tried.
        rows: the number of real rows that gave the values.
    """

    changes: tuple[dict[str, Any], ...]
    values: dict[str, Any]
    outcomes: tuple[str, ...]
    probabilities: tuple[float, ...]
    decision: str
    target: str | None
    fixed: tuple[str, ...]
    searched: int
    rows: int
    model: str
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def to_frame(self) -> pd.DataFrame:
        """A row for each ``way`` and ``column``, with ``value``, ``new_value`` and the outcome."""
        rows = [
            (way + 1, name, short_text(self.values[name]), short_text(new), *self._outcome(way))
            for way, changes in enumerate(self.changes)
            for name, new in changes.items()
        ]
        columns = ["way", "column", "value", "new_value", "outcome", "probability"]
        return pd.DataFrame(rows, columns=columns)

    def summary(self) -> str:
        held = f" Held fixed: {listed(self.fixed)}." if self.fixed else ""
        if not self.changes:
            goal = "another class" if self.target is None else f"“{self.target}”"
            return (
                f"No change was found that turns “{self.decision}” into {goal}, with the values of "
                f"{self.rows:,} real rows.{held}"
            )
        count = len(self.changes[0])
        steps = [
            f"{name} from {short_text(self.values[name])} to {short_text(new)}"
            for name, new in self.changes[0].items()
        ]
        columns = "one column" if count == 1 else f"{count} columns"
        fewest = ""
        if count > 1:
            tried = min(self.searched, count - 1)
            smaller = "one column" if tried == 1 else f"up to {tried} columns"
            fewest = f" No change of {smaller} that was tried does."
        return (
            f"Changing {columns} turns “{self.decision}” into “{self.outcomes[0]}”: "
            f"{listed(steps, limit=6)}.{fewest}{held} That is what the model would say, and not "
            "what such a change would cause."
        )

    def _outcome(self, way: int) -> tuple[str, float]:
        return self.outcomes[way], self.probabilities[way]
