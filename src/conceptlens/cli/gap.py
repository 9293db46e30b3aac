"""``--gap``: the groups of a table's rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from conceptlens.cli.inputs import named_columns
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.text import decoded
from conceptlens.inputs.masking.players import short_text
from conceptlens.interactions.many.explanations import Explanations
from conceptlens.interactions.many.gap import lined_up
from conceptlens.readers.fitted import fitted_columns
from conceptlens.readers.headers import fold
from conceptlens.readers.tables import read_table


@dataclass(frozen=True)
class Grouping:
    """Each row's group, and the columns to keep from the model."""

    groups: pd.Series
    hidden: list[str]

    @classmethod
    def read(cls, option: str, table: Path, model: object) -> Self:
        """From ``NAME``, or ``NAME=VALUE`` for one value against the rest."""
        frame, option = read_table(table, model=model), decoded(option)
        name, _, value = (option, "", "") if option in frame else option.partition("=")
        (name,) = named_columns(frame, [name], table, required=True)
        groups = frame[name].astype(object).map(_text, na_action="ignore")
        if value := value.strip():
            if not (groups == value).any():
                hint = suggest(value, groups.dropna().unique())
                raise ConceptLensError(f"The column {name!r} has no value {value!r}. {hint}")
            groups = groups.where(groups.isna() | (groups == value), f"not {value}")
        is_taken = fold(name) in map(fold, fitted_columns(model) or ())
        return cls(groups, [] if is_taken else [str(name)])

    def of(self, rows: pd.Index) -> Self:
        """For these rows. What ``gap`` would refuse after the long work is refused now."""
        lined_up(self.groups[rows].tolist(), [f"row {row}" for row in rows])
        return replace(self, groups=self.groups[rows])

    def added_to(self, result: Explanations, failures: list[str]) -> Explanations:
        """If the gap cannot be had after all, the explanations are still kept."""
        try:
            failed = [position for position, _, _ in result.failed]
            groups = lined_up(self.groups.tolist(), result.names, failed)
            result.gap(groups)
        except ConceptLensError as error:
            failures.append(f"There is no gap to show. {error}")
            return result
        return replace(result, groups=groups, grouped_by=str(self.groups.name))


def _text(value: object) -> str:
    return short_text(value).strip()
