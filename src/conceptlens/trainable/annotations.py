"""Concept labels in the forms that people hold them, and the checks on the classes beside them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from conceptlens.core.arrays import one_each, to_numpy
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.text import unique_names

# One column per concept, with NaN where it is unknown.
ConceptLabels = ArrayLike | torch.Tensor | pd.DataFrame | Mapping[str, ArrayLike | torch.Tensor]


def read_numbers(values: Any, what: str, names: Sequence[str] = ()) -> np.ndarray:
    """Float64 values, with each of ``names`` replaced by its position and each gap by NaN."""

    def number(cell: Any) -> Any:
        if not isinstance(cell, str):
            return np.nan if cell is None or cell is pd.NA else cell
        if cell not in names:
            remedy = suggest(cell, names) if names else "Give numbers, with 1 and 0 for yes and no."
            raise ConceptLensError(f"The {what} contain the unknown name {cell!r}. {remedy}")
        return names.index(cell)

    try:
        array = to_numpy(values)
        if array.dtype.kind not in "biuf":
            array = np.frompyfunc(number, 1, 1)(np.array(values, dtype=object))
        return np.array(array, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ConceptLensError(
            f"The {what} are not an array of numbers. Give rows of equal length, "
            "or a DataFrame with one column per concept."
        ) from error


def read_columns(table: Any, what: str) -> tuple[tuple[str, ...], np.ndarray]:
    """The names and values ``(m, k)`` of a table, dictionary or array. NaN is missing."""
    if isinstance(table, pd.Series) and table.name is not None:
        table = table.to_frame()
    if isinstance(table, Mapping | pd.DataFrame):
        parts = [(name, _matrix(part, f"{what} of {name!r}")) for name, part in table.items()]
        if len({len(part) for _, part in parts}) != 1:
            raise ConceptLensError(
                f"The {what} are not columns of one length. Give each a value for every example."
            )
        names = unique_names([name for name, part in parts for _ in part.T])
        return names, np.hstack([part for _, part in parts])
    values = _matrix(table, what)
    return tuple(f"concept {k}" for k in range(values.shape[1])), values


def class_positions(labels: Any, classes: Sequence[str], count: int) -> torch.Tensor:
    """Labels ``(count,)`` that give one of a model's ``classes`` by position or name."""
    values = read_numbers(one_each("labels", labels, count), "labels", classes)
    is_unknown = ~np.isin(values, np.arange(len(classes)))
    if is_unknown.any():
        row = is_unknown.argmax()
        raise ConceptLensError(
            f"The label of example {row} is {values[row]:g}. "
            f"Give a whole number from 0 to {len(classes) - 1}, or the name of a class."
        )
    return torch.from_numpy(values).long()


def class_codes(labels: np.ndarray) -> np.ndarray:
    """Each label's class, counted from 0, where no model fixes their order."""
    codes, classes = pd.factorize(labels)
    if len(classes) < 2:
        raise ConceptLensError("Every example has the same label. Give at least two classes.")
    if len(classes) > len(labels) / 2:
        raise ConceptLensError(
            f"There are {len(classes):,} classes among {len(labels):,} examples. "
            "Give several examples of each class."
        )
    return np.asarray(codes)


def check_varies(name: str, column: np.ndarray) -> None:
    """Refuse a concept whose known labels are all alike."""
    seen = np.unique(column[~np.isnan(column)])
    if len(seen) > 1:
        return
    problem = "has no label"
    if len(seen):
        problem = "never occurs" if seen[0] == 0 else f"is always {seen[0]:g}"
    raise ConceptLensError(
        f"The concept {name!r} {problem} in these examples, so it cannot be learned. "
        "Add examples over which it varies, or leave it out."
    )


def _matrix(given: Any, what: str) -> np.ndarray:
    values = read_numbers(given, what)
    if values.ndim not in (1, 2) or not values.size:
        raise ConceptLensError(
            f"The {what} have shape {values.shape}. Give them as (examples, concepts)."
        )
    if np.isinf(values).any():
        raise ConceptLensError(f"The {what} contain infinity. Give finite numbers.")
    return values.reshape(len(values), -1)
