"""Groups that the user knows, such as sites or genders, and the model's accuracy in each."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.frames import as_table

if TYPE_CHECKING:  # A stored audit opens without PyTorch.
    from conceptlens.inputs.examples import Examples

COLUMNS = ["label", "group", "inputs", "accuracy", "low", "high", "error_rate"]
_MISSING = "(missing)"
# A group with fewer inputs would be the worst by chance.
_SMALLEST_GROUP = 10
# A list of this many strings or fewer names columns, as no audited set is so small.
_MOST_COLUMNS = 19


def group_columns(groups: Any) -> Sequence[str]:
    """The table's columns that ``groups`` names, if it is no value for each input."""
    if isinstance(groups, str):
        return [groups]
    is_short = isinstance(groups, list | tuple) and len(groups) <= _MOST_COLUMNS
    return groups if is_short and all(isinstance(each, str) for each in groups) else []


def groups_of(examples: "Examples", groups: Any) -> tuple[str, ...]:
    """Each input's group. Several columns give a group for each combination of their values."""
    names = group_columns(groups)
    absent = [name for name in names if name not in examples.hidden]
    if absent:
        raise ConceptLensError(
            f"The inputs have no column {absent[0]!r} of groups. Name a column of their table, or "
            "in Python give one group for each input."
        )
    table = pd.DataFrame({name: examples.hidden[name] for name in names} or as_table(groups))
    if len(examples) < len(table) == examples.rows_given:
        table = table.iloc[list(examples.origins)]  # Rows with no text were left out.
    if len(table) != len(examples) or table.empty:
        raise ConceptLensError(
            f"There are {len(table):,} groups for {len(examples):,} inputs. Give one for each, in "
            "the same order."
        )
    cells = table.convert_dtypes().astype("string").apply(lambda column: column.str.strip())
    return tuple(cells.replace("", pd.NA).fillna(_MISSING).agg(", ".join, axis=1))


def accuracy_by_group(labels: Sequence[Any], groups: Sequence[str], is_right: np.ndarray) -> Any:
    """A row for each class and group, the worst first, with Wilson's 95% interval.

    Groups that are too small to judge come last.
    """
    inputs = pd.DataFrame({"label": labels, "group": groups, "right": is_right})
    rows = []
    for (label, group), right in inputs.groupby(["label", "group"], sort=False)["right"]:
        interval = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
        rows.append(
            (label, group, len(right), right.mean(), interval.low, interval.high, 1 - right.mean())
        )
    rows.sort(key=lambda row: (row[2] < _SMALLEST_GROUP, row[3]))
    return pd.DataFrame(rows, columns=COLUMNS)
