"""``--gap``: the groups of a table's rows."""

from pathlib import Path

import pandas as pd

from conceptlens.cli.inputs import named_columns
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.text import decoded
from conceptlens.inputs.masking.players import short_text
from conceptlens.readers.fitted import fitted_columns
from conceptlens.readers.headers import fold
from conceptlens.readers.tables import read_table


def read_groups(option: str, table: Path, model: object) -> pd.Series:
    """Each row's group, from ``NAME``, or from ``NAME=VALUE`` for one value against the rest."""
    frame = read_table(table, model=model)
    name = decoded(option)
    value = ""
    if name not in frame:  # A column's own name may hold an equals sign.
        name, _, value = name.partition("=")
    (column,) = named_columns(frame, [name], table, required=True)
    groups = frame[column].astype(object).map(_text, na_action="ignore")
    value = value.strip()
    if not value:
        return groups
    if not (groups == value).any():
        hint = suggest(value, groups.dropna().unique())
        raise ConceptLensError(f"The column {column!r} has no value {value!r}. {hint}")
    return groups.where(groups.isna() | (groups == value), f"not {value}")


def is_fitted_on(model: object, column: str) -> bool:
    """Whether the model lists the column among its own, so that it must not be hidden."""
    return fold(column) in map(fold, fitted_columns(model) or ())


def _text(value: object) -> str:
    return short_text(value).strip()
