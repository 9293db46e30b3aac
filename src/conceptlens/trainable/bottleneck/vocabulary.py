"""The concepts of a bottleneck, and the checks on their labels.

There are k concepts and u units: one for a binary or continuous concept, and one for each option
of a group. Labels are ``(m, k)``: a probability, an option's position, a number, or NaN if unknown.
"""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, check_choice, position
from conceptlens.trainable.annotations import check_varies, read_numbers

Kind = str | tuple[str, ...]


class Vocabulary:
    """Names of binary concepts, or each name with "binary", "continuous" or its options."""

    def __init__(self, concepts: Sequence[str] | Mapping[str, str | Sequence[str]]) -> None:
        self.names = _distinct_names("concepts", concepts, least=1)
        given = concepts.values() if isinstance(concepts, Mapping) else ["binary"] * len(self.names)
        self.kinds = {name: _kind(name, kind) for name, kind in zip(self.names, given, strict=True)}
        self.options = [_options(kind) for kind in self.kinds.values()]
        sizes = [1 if isinstance(kind, str) else len(kind) for kind in self.kinds.values()]
        ends = np.cumsum(sizes).tolist()
        self.units = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
        self.groups = [units for units in self.units if units.stop - units.start > 1]
        self.owner = np.repeat(np.arange(len(sizes)), sizes)
        self.continuous = np.array([not self.options[k] for k in self.owner])
        self.grouped = np.array(sizes)[self.owner] > 1
        self._option = np.concatenate([np.arange(size) for size in sizes])

    def labels(self, given: Any, rows: int | None = None) -> np.ndarray:
        """Checked labels ``(m, k)`` from a matrix, or from a table or dictionary by name."""
        if isinstance(given, Mapping | pd.DataFrame):
            table = self._by_name(given, rows)
        else:
            table = read_numbers(given, "concept labels")
        if table.ndim != 2 or table.shape[1] != len(self.names) or rows not in (None, len(table)):
            raise ConceptLensError(
                f"The concept labels have shape {table.shape}, not ({rows or 'examples'}, "
                f"{len(self.names)}). Give one row per example and one column per concept. A "
                "group has one column, with the position of its option."
            )
        counts = np.array([len(options) for options in self.options])
        binary = np.array([kind == "binary" for kind in self.kinds.values()])
        is_option = (table >= 0) & (table <= counts - 1) & (binary | (table == table.round()))
        allowed = np.isnan(table) | np.where(counts > 0, is_option, np.isfinite(table))
        if not allowed.all():
            row, k = np.argwhere(~allowed)[0]
            if binary[k]:
                wanted = "0, 1 or a probability"
            elif counts[k]:
                wanted = f"a whole number from 0 to {counts[k] - 1}"
            else:
                wanted = "a finite number"
            raise ConceptLensError(
                f"The concept {self.names[k]!r} is {table[row, k]:g} for example {row}. "
                f"Give {wanted}, or NaN where it is unknown."
            )
        return table

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Labels ``(m, k)`` as units ``(m, u)``: groups are one-hot, and NaN stays NaN."""
        spread = labels[:, self.owner]
        return np.where(self.grouped & ~np.isnan(spread), spread == self._option, spread)

    def check_learnable(self, labels: np.ndarray) -> None:
        """Refuse a concept, or an option, of which the labels hold no example."""
        for (name, kind), column in zip(self.kinds.items(), labels.T, strict=True):
            if isinstance(kind, str) or np.isnan(column).all():
                check_varies(name, column)
                continue
            unseen = [option for k, option in enumerate(kind) if k not in column]
            if unseen:
                raise ConceptLensError(
                    f"The concept {name!r} never occurs as {unseen[0]!r} in these examples, so it "
                    "cannot be learned. Add such examples, or leave the option out."
                )

    def _by_name(self, given: Any, rows: int | None) -> np.ndarray:
        columns = {}
        for name, values in given.items():
            k = position("concept", name, self.names)
            columns[k] = read_numbers(values, f"values of {name!r}", self.options[k])
        if rows is None:
            rows = max((column.size for column in columns.values()), default=1)
        table = np.full((rows, len(self.names)), np.nan)
        for k, column in columns.items():
            if column.shape not in ((), (rows,)):
                raise ConceptLensError(
                    f"The values of {self.names[k]!r} have shape {column.shape}. "
                    f"Give one value, or one for each of the {rows} examples."
                )
            table[:, k] = column
        return table


def choice_names(what: str, given: Any) -> tuple[str, ...]:
    """The names of classes or options. Labels give those by position too, so numbers must agree."""
    names = _distinct_names(what, given, least=2)
    if any(isinstance(name, Number) and name != k for k, name in enumerate(given)):
        raise ConceptLensError(
            f"The {what} are numbers, which labels would confuse with their positions. "
            "Give them as text, here and in the labels."
        )
    return names


def _distinct_names(what: str, given: Any, *, least: int) -> tuple[str, ...]:
    """``given`` as at least ``least`` names with no repeats."""
    is_list = hasattr(given, "__iter__") and not isinstance(given, str)
    names = tuple(map(str, given)) if is_list else ()
    if len(names) < least or len(set(names)) < len(names):
        raise ConceptLensError(f"Give the {what} as a list of {least} or more distinct names.")
    return names


def _kind(name: str, kind: str | Sequence[str]) -> Kind:
    if not isinstance(kind, str):
        return choice_names(f"options of {name!r}", kind)
    check_choice("kind of concept", kind, ("binary", "continuous"))
    return kind


def _options(kind: Kind) -> tuple[str, ...]:
    if isinstance(kind, tuple):
        return kind
    return ("no", "yes") if kind == "binary" else ()
