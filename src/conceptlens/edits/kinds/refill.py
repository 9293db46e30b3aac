"""Give a column of some rows the values of other real rows."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.seeding import generator
from conceptlens.core.text import listed
from conceptlens.edits.base import Edit


@dataclass(frozen=True, kw_only=True)
class Condition:
    """Some of a column's values.

    Attributes:
        above, most: a number meets it if ``above`` < x ≤ ``most``.
        categories: for any other column, those that meet it, as text.
        is_negated: whether it is all the other categories that do.
        takes_missing: whether a missing value does.
    """

    column: str
    above: float = -math.inf
    most: float = math.inf
    categories: tuple[str, ...] | None = None
    is_negated: bool = False
    takes_missing: bool = False

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        """Boolean ``(m,)``."""
        values = column_of(table, self.column)
        if self.categories is None:
            numbers = values.to_numpy(float, na_value=np.nan)
            meets = (self.above < numbers) & (numbers <= self.most)
        else:
            meets = values.astype(str).isin(self.categories).to_numpy() != self.is_negated
        return np.where(values.isna(), self.takes_missing, meets)

    def __str__(self) -> str:
        if self.categories == ():
            return f"{self.column} {'has a value' if self.is_negated else 'is missing'}"
        if self.categories is not None:
            verb = ("=", "≠") if len(self.categories) == 1 else ("is one of", "is none of")
            said = f"{self.column} {verb[self.is_negated]} {listed(self.categories, limit=3)}"
        elif math.isinf(self.above) and math.isinf(self.most):
            return f"{self.column} has a value"
        elif math.isinf(self.most):
            said = f"{self.column} > {self.above:.6g}"
        else:
            start = "" if math.isinf(self.above) else f"{self.above:.6g} < "
            said = f"{start}{self.column} ≤ {self.most:.6g}"
        return f"{said} or is missing" if self.takes_missing else said


@dataclass(frozen=True, eq=False)
class Refill(Edit):
    """The new values meet the condition, or else fail it. The control's leave that as it was.

    Attributes:
        table: the real rows that give the values. They are not stored.
    """

    condition: Condition
    meets: bool
    table: pd.DataFrame | None = field(default=None, metadata={"stored": False})

    def among(self, table: pd.DataFrame) -> "Refill":
        return replace(self, table=table)

    def __call__(self, inputs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        assert self.table is not None
        name = self.condition.column
        if name not in map(str, self.table.columns):  # A later model may do without the column.
            return inputs, inputs
        holds = self.condition(self.table)
        rng = generator(0, "donors", name)
        donors = {
            side: rng.choice(np.flatnonzero((holds == side) | (side not in holds)), len(inputs))
            for side in (False, True)
        }
        alike = np.where(self.condition(inputs), donors[True], donors[False])
        values = column_of(self.table, name)
        return with_values(inputs, values, donors[self.meets]), with_values(inputs, values, alike)


def column_of(table: pd.DataFrame, name: str) -> pd.Series:
    """By its name as text, which is how an audit stores it."""
    return table.iloc[:, [*map(str, table.columns)].index(name)]


def with_values(rows: pd.DataFrame, column: pd.Series, donors: Any) -> pd.DataFrame:
    """A copy of ``rows``, with the values at the positions ``donors`` of a table's ``column``."""
    edited = rows.copy()
    edited[column.name] = column.iloc[donors].set_axis(rows.index)
    return edited
