"""The labelled rows of a table, as a DataFrame."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from conceptlens.auditing.findings import Previews
from conceptlens.auditing.labelled import Labelled
from conceptlens.core.arrays import to_numpy
from conceptlens.edits.base import Edit
from conceptlens.edits.kinds.refill import Refill
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds.row import named_row
from conceptlens.inputs.masking.players import short_text
from conceptlens.network.batches import Batch, concatenate, pick
from conceptlens.readers.inspection import estimator_of


class LabelledRows(Labelled):
    """Vectors count as rows too, and reach the model as arrays again."""

    @cached_property
    def table(self) -> pd.DataFrame:
        return self._table_of(self.examples)

    def take(self, rows: np.ndarray) -> pd.DataFrame:
        return self.table.iloc[rows]

    def as_given(self, rows: np.ndarray) -> Batch:
        """Some rows, as ``explain`` takes them for this model."""
        inputs = self.examples.as_inputs()
        return self.take(rows) if isinstance(inputs, list) else pick(inputs, rows)

    def edit_for(self, edit: Edit, rows: np.ndarray) -> Edit:
        return edit.among(self.table) if isinstance(edit, Refill) else edit

    def has_column(self, name: str) -> bool:
        return name in map(str, self.table.columns)

    def may_hold(self, edit: Edit, target: int) -> np.ndarray:
        assert isinstance(edit, Refill)
        if not self.has_column(edit.condition.column):
            return np.zeros(len(self.table), dtype=bool)
        return edit.condition(self.table)

    def previews(self, inputs: list[pd.Series], plain: list[pd.Series]) -> Previews:
        """The cells that differ."""
        lines = []
        for new, old in zip(inputs, plain, strict=True):
            cells = zip(old.index, map(short_text, old), map(short_text, new), strict=True)
            changes = [
                f"{name}: {before} → {after}" for name, before, after in cells if before != after
            ]
            lines.append("; ".join(changes) or "no change")
        return tuple(lines)

    def properties(self) -> dict[str, np.ndarray]:
        return {}

    def copies(self, sets: Sequence[Examples]) -> np.ndarray:
        """Rows with few columns repeat by chance, so only the other splits are compared."""
        own, *others = (
            pd.util.hash_pandas_object(self._table_of(each), index=False).to_numpy()
            for each in sets
        )
        own = np.where(
            pd.Series(own).duplicated(keep=False), np.arange(len(own), dtype=own.dtype), own
        )
        return np.concatenate([own, *others])

    def _table_of(self, examples: Examples) -> pd.DataFrame:
        rows = concatenate(examples.batches(slice(0, len(examples))))
        if isinstance(rows, pd.DataFrame):
            return rows.reset_index(drop=True)
        values = to_numpy(rows)
        names = named_row(values[0], estimator_of(self.network.bundle.model), None).index
        return pd.DataFrame(values, columns=names)

    @cached_property
    def _first(self) -> Batch:
        return self.examples.first()

    def _accepted(self, edited: pd.DataFrame) -> Batch:
        if not torch.is_tensor(self._first):
            return edited
        return torch.tensor(edited.to_numpy()).to(self._first)
