"""A column's values in a few levels: ranges of numbers, or categories, and the missing ones."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from conceptlens.edits.kinds.refill import Condition

_RANGES = 10  # Deciles, as in a plot of partial dependence.
_CATEGORIES = 20  # The commonest. The rest are one level, as are the values of an identifier.
_FEWEST_OF_A_CATEGORY = 5  # A rarer one would name single rows.
_NEARLY = 0.9  # A simple condition is preferred if it has this share of the best one's effect.


@dataclass(frozen=True)
class Levels:
    """One column's levels.

    Attributes:
        codes: ``(n,)``, each row's level. The last level is that of the missing values.
        cuts: for numbers, the upper ends of all the ranges but the last.
        categories: otherwise, the names of the levels before that of the rare ones.
    """

    column: str
    codes: np.ndarray
    cuts: np.ndarray | None = None
    categories: tuple[str, ...] = ()

    @classmethod
    def of(cls, column: pd.Series) -> Self:
        name = str(column.name)
        is_missing = column.isna().to_numpy()
        if column.dtype.kind not in "iuf":
            counts = column.dropna().astype(str).value_counts()
            categories = counts.index[counts >= _FEWEST_OF_A_CATEGORY][:_CATEGORIES]
            codes = categories.get_indexer(column.astype(str))
            codes[codes < 0] = len(categories)
            return cls(name, np.where(is_missing, len(categories) + 1, codes), None, (*categories,))
        numbers = column.to_numpy(float, na_value=np.nan)
        cuts = _cuts(numbers[np.isfinite(numbers)])
        return cls(name, np.where(is_missing, len(cuts) + 1, np.searchsorted(cuts, numbers)), cuts)

    @property
    def count(self) -> int:
        return len(self.categories if self.cuts is None else self.cuts) + 2

    def condition(self, chosen: np.ndarray) -> Condition:
        """For boolean ``(count,)``. Of numbers, the chosen ranges must adjoin."""
        takes_missing = bool(chosen[-1]) and self.count - 1 in self.codes
        if not chosen[:-1].any():
            return Condition(column=self.column, categories=(), takes_missing=True)
        if self.cuts is None:
            has_rare = len(self.categories) in self.codes
            is_most = 2 * chosen[:-2].sum() > len(self.categories)
            is_negated = bool(chosen[-2] and (has_rare or is_most))
            names = (
                name
                for name, flag in zip(self.categories, chosen, strict=False)
                if flag != is_negated
            )
            return Condition(
                column=self.column,
                categories=(*names,),
                is_negated=is_negated,
                takes_missing=takes_missing,
            )
        ends = [-math.inf, *self.cuts.tolist(), math.inf]
        places = np.flatnonzero(chosen[:-1])
        return Condition(
            column=self.column,
            above=ends[places[0]],
            most=ends[places[-1] + 1],
            takes_missing=takes_missing,
        )

    def highest(self, excess: np.ndarray) -> np.ndarray:
        """Boolean ``(count,)``: the levels that one condition can join, with the largest sum."""
        chosen = excess > 0
        if self.cuts is not None:
            sums = np.r_[0, excess[:-1].cumsum()]
            start, end = np.unravel_index(np.triu(sums - sums[:, None]).argmax(), (len(sums),) * 2)
            chosen[:-1] = False
            chosen[start:end] = True
        simple = max(self.simple(), key=lambda each: excess[each].sum())
        return simple if excess[simple].sum() >= _NEARLY * excess[chosen].sum() else chosen

    def simple(self) -> list[np.ndarray]:
        """The levels of each condition with one bound, one category, or none but the missing."""
        places = np.arange(self.count)
        has_value = places < self.count - 1
        found = [~has_value, has_value]
        for k in range(self.count - 2):
            chosen = places == k if self.cuts is None else places <= k
            found += [chosen, has_value & ~chosen]
        return found


def _cuts(numbers: np.ndarray) -> np.ndarray:
    """Real values. A column that is mostly one value also gets a few cuts among the others."""
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(distinct) <= _RANGES:
        return distinct[:-1]
    cuts = np.quantile(numbers, np.arange(1, _RANGES) / _RANGES, method="lower")
    if counts.max() > len(numbers) / 2:
        others = numbers[numbers != distinct[counts.argmax()]]
        cuts = np.r_[cuts, np.quantile(others, [0.25, 0.5, 0.75], method="lower")]
    return np.unique(cuts[cuts < distinct[-1]])
