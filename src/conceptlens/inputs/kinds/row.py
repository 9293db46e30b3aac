"""A row of a table, whose columns may hold numbers or categories."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import note_assumption, note_doubt
from conceptlens.core.text import listed
from conceptlens.games.game import player_names
from conceptlens.inputs.decoding import is_record
from conceptlens.inputs.kinds.base import Kind, Masking
from conceptlens.inputs.masking.baselines import Tau
from conceptlens.inputs.masking.players import (
    Players,
    column_partition,
    describe_players,
    short_text,
)
from conceptlens.inputs.masking.references import note_rare_means
from conceptlens.inputs.views import TableView
from conceptlens.network.network import Network
from conceptlens.network.outputs import main_tensor
from conceptlens.readers.categories import text_columns, unknown_categories, with_fitted_categories
from conceptlens.readers.fitted import fitted_columns, has_xgboost
from conceptlens.readers.frames import as_table, is_sparse
from conceptlens.readers.headers import fold
from conceptlens.readers.inspection import estimator_of
from conceptlens.readers.tables import align_columns

# A judgement: a wider sparse row is mostly zeros, and they become one player.
MOST_SPARSE_PLAYERS = 1000
NO_VALUE = "The row has no value in"
_FLOATS = {np.dtype(np.float32)}, {np.dtype(np.float64)}


class RowMasker(Kind):
    """Builds DataFrames in which the columns of absent players hold their baseline."""

    def __init__(self, x: Any, network: Network, masking: Masking) -> None:
        players = masking.players
        reference = masking.reference
        model = network.bundle.model
        row = _as_row(named_row(x, model, reference) if isinstance(x, np.ndarray | list) else x)
        is_filled = is_sparse(row) or is_sparse(reference)
        follows_reference = is_sparse(reference) and has_xgboost(estimator_of(model))
        self._attrs = (reference if follows_reference else row).attrs
        expected = fitted_columns(model)
        if expected:
            row = aligned(row, expected)
        order: list[Any] = []
        if reference is not None:
            order = [] if expected else _other_order(row, reference)
            reference = with_fitted_categories(_as_reference(reference, row), model, respell=False)
            if not isinstance(x, pd.DataFrame):
                row = _with_types_of(row, reference)
            elif expected:
                untyped = [name for name in text_columns(row) if row[name].dtype != "category"]
                row = _with_types_of(row, reference[untyped])
        if players is None and is_filled and row.shape[1] > MOST_SPARSE_PLAYERS:
            zeros = np.flatnonzero(row.to_numpy()[0] == 0)
            players = {"the zeros": zeros} if len(zeros) else None
        self._partition = column_partition(list(row.columns), players)
        self.players = self._partition.names
        self._set_pairs(stacked_on(self._stand_ins(row, reference, masking), row))
        self._quantities = _quantities(with_fitted_categories(self._pairs, model, respell=False))
        self.takes_noise = bool(self._quantities)
        if reference is not None:
            deviations = reference.std(ddof=0, numeric_only=True)
            self.deviation = deviations.reindex(self._quantities).fillna(0).to_numpy(dtype=float)
        missing = list(map(str, row.columns[row.isna().iloc[0]]))
        if missing and hasattr(model, "state_dict"):
            raise ConceptLensError(f"The row has no value (NaN) in {missing[0]!r}. Fill it in.")
        if order and _reads_by_position(network, self._pairs, order):
            raise ConceptLensError(
                "The row and the reference have their columns in different orders, and the model "
                "reads them by position without naming them. Put both in the order that it was "
                "trained on, as in row[list(reference.columns)]."
            )
        if missing:
            note_assumption(f"{NO_VALUE} {', '.join(missing)}; the model got NaN.")
        note_unknown_categories(self._pairs, model)

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        """An estimator's vector is a row too: it has named columns, and may have missing values."""
        if isinstance(x, np.ndarray | list) and network.estimator:
            has_baseline = masking.baseline is not None or masking.reference is not None
            return has_baseline and np.ndim(x) == 1 and not isinstance(masking.players, Players)
        return is_record(x) or isinstance(x, pd.Series | pd.DataFrame)

    @classmethod
    def preview(cls, x: pd.Series, network: Network) -> str:
        return ", ".join(f"{name} = {short_text(value)}" for name, value in x.items())

    def __call__(self, coalitions: np.ndarray) -> pd.DataFrame:
        return self._mixed(coalitions, np.zeros(1, dtype=np.intp))

    def _stand_ins(
        self, row: pd.DataFrame, reference: pd.DataFrame | None, masking: Masking
    ) -> dict[Any, list[Any]]:
        """What replaces each column. This also words the ``baseline``."""
        values, self.baseline = _row_baseline(row, as_table(masking.baseline), reference)
        if reference is not None and self.baseline.startswith("reference mean"):
            numbers = set(_quantities(reference))
            means = {k: (name, values[name]) for k, name in enumerate(row) if name in numbers}
            note_rare_means(means, reference, masking.rare_means)
        return {name: [value] for name, value in values.items()}

    def _mixed(
        self, coalitions: np.ndarray, stand_ins: np.ndarray, own: np.ndarray | int = -1
    ) -> pd.DataFrame:
        """Absent players come from the rows ``stand_ins``, and the others from the rows ``own``."""
        present = coalitions[:, self._partition.owners]
        if self._block is not None:
            values = np.where(present, self._block[own], self._block[stand_ins])
            batch = pd.DataFrame(values, columns=self._pairs.columns)
        else:
            sources = np.where(present.T, own % len(self._pairs), stand_ins)
            columns = zip(self._pairs.items(), sources, strict=True)
            batch = pd.DataFrame({name: pair.array.take(rows) for (name, pair), rows in columns})
        batch.attrs = self._attrs
        return batch

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        """Numbers move; categories stay."""
        noisy = copy.copy(self)
        pairs = self._pairs.copy()
        shifts = size * self.deviation * rng.normal(size=len(self._quantities))
        pairs[self._quantities] = pairs[self._quantities].astype(float) + np.outer([0, 1], shifts)
        noisy._set_pairs(pairs)
        return noisy

    def _set_pairs(self, pairs: pd.DataFrame) -> None:
        """The last row holds the input, and those above it what stands in for it."""
        self._pairs = pairs
        self._block = pairs.to_numpy() if set(pairs.dtypes) in _FLOATS else None
        cells = pairs.astype(object).where(pairs.notna(), None).to_numpy()
        differs = (cells[:-1] != cells[-1]).any(axis=0)
        self.inert = ~np.isin(np.arange(len(self.players)), self._partition.owners[differs])

    def view(self) -> TableView:
        sides = self._pairs.iloc[-1:].astype(object).to_numpy()[0], self._shown_baseline()
        values, baselines = (describe_players(side, self._partition) for side in sides)
        categories = self._partition.owners[~self._pairs.columns.isin(self._quantities)]
        return TableView(values, baselines, tuple(np.unique(categories).tolist()))

    def _shown_baseline(self) -> np.ndarray:
        return np.asarray(self._pairs.astype(object).to_numpy()[0])


def note_unknown_categories(table: pd.DataFrame, model: Any) -> None:
    unknown: dict[Any, dict[str, None]] = {}
    for name, value in unknown_categories(table, model):
        unknown.setdefault(name, {})[repr(value)] = None
    for name, values in unknown.items():
        note_doubt(
            f"The model was not fitted on {listed([*values])} in {name}, "
            "so that category is unknown to it."
        )


def named_row(x: Any, estimator: Any, reference: Any) -> pd.Series:
    """A vector under the names of the model's columns, or else the reference's."""
    columns = fitted_columns(estimator) or [*getattr(reference, "columns", ())]
    names = columns if len(columns) == len(x) else [f"x{k}" for k in range(len(x))]
    return pd.Series(x, index=names)


def _as_row(x: Any, what: str = "input", remedy: str = "use explain_many") -> pd.DataFrame:
    row = x if isinstance(x, pd.DataFrame) else pd.DataFrame([x]).infer_objects()
    if len(row) != 1:
        raise ConceptLensError(
            f"The {what} has {len(row):,} rows. Give one, as table.iloc[[0]], or {remedy}."
        )
    player_names(row.columns)
    return row.reset_index(drop=True)


def _as_reference(reference: Any, row: pd.DataFrame) -> pd.DataFrame:
    if isinstance(reference, tuple) and np.ndim(as_table(reference[0])) == 2:
        reference = as_table(reference[0])  # (inputs, labels)
    if not isinstance(reference, pd.DataFrame):
        if np.ndim(reference) != 2 or np.shape(reference)[1] != row.shape[1]:
            raise ConceptLensError(
                "The reference does not have the row's columns. Give a table with the same columns."
            )
        return pd.DataFrame(np.asarray(reference), columns=row.columns).infer_objects()
    return aligned(reference, list(row.columns))


def aligned(table: pd.DataFrame, columns: list[Any]) -> pd.DataFrame:
    if is_sparse(table) and table.shape[1] == len(columns):
        return table.set_axis(columns, axis="columns")
    is_exact = set(columns) <= set(table.columns) and table.columns.is_unique
    return table[columns] if is_exact else align_columns(table, columns)


def _other_order(row: pd.DataFrame, reference: Any) -> list[Any]:
    """The row's columns in the reference's order, if that differs."""
    places = {fold(name): k for k, name in enumerate(getattr(reference, "columns", ()))}
    if not all(fold(name) in places for name in row):
        return []
    order = sorted(row.columns, key=lambda name: places[fold(name)])
    return [] if order == list(row.columns) else order


def _reads_by_position(network: Network, rows: pd.DataFrame, order: list[Any]) -> bool:
    """A function may pick its columns by name. One that fails in the other order has shown its."""
    if network.module is not None or network.estimator is not None:
        return True
    with network.running(), suppress(ConceptLensError):
        own, other = (main_tensor(network(each.copy())) for each in (rows, rows[order]))
        return not torch.allclose(own, other, equal_nan=True)
    return False


def _with_types_of(row: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """A Series has lost its columns' types; models such as LightGBM need the categories back."""
    typed = row.copy()
    for name, column in reference.infer_objects().select_dtypes(exclude="floating").items():
        value = row[name].item()
        known = column.cat.categories if column.dtype == "category" else column
        is_whole = column.dtype.kind in "iu" and isinstance(value, float) and value.is_integer()
        is_gap = pd.isna(value) and column.dtype != bool
        if is_whole or (not _is_quantity(column) and (is_gap or known.isin([value]).any())):
            typed[name] = row[name].astype(column.dtype)
    return typed


def _is_quantity(column: pd.Series) -> bool:
    return bool(column.dtype.kind in "iuf")


def _quantities(table: pd.DataFrame) -> list[Any]:
    return [name for name, kind in table.dtypes.items() if kind.kind in "iuf"]


def _row_baseline(
    row: pd.DataFrame, baseline: Any, reference: pd.DataFrame | None
) -> tuple[dict[Any, Any], str]:
    if isinstance(baseline, Real) or (isinstance(baseline, str) and baseline == "zero"):
        words = list(row.columns.difference(_quantities(row), sort=False))
        if words:
            raise ConceptLensError(
                f'The column {words[0]!r} contains categories, not numbers. Use baseline="mean" or '
                '"mode", or give a value for each column.'
            )
        value = 0 if baseline == "zero" else baseline
        return dict.fromkeys(row, value), f"the value {value}"
    if baseline is not None and not isinstance(baseline, str | Tau):
        return _given_row(row, baseline), "given values"
    kind = "mean" if baseline is None else baseline
    if isinstance(kind, str):
        check_choice("baseline for a table", kind, ("mean", "average", "mode", "zero"))
    if reference is None:
        raise ConceptLensError(
            "Masking a row needs values to put in its place. "
            "Give reference= a table of typical rows, or baseline= a value for each column."
        )
    numbers = reference[_quantities(reference)].astype(float)
    empty = reference.isna().all()
    infinite = np.isinf(numbers).any()
    faulty = [*reference.columns[empty], *numbers.columns[infinite]]
    if faulty:
        raise ConceptLensError(
            f"The reference's column {faulty[0]!r} is empty or contains infinity. Fill it with "
            "finite values."
        )
    means = pd.Series(dtype=float) if kind == "mode" else numbers.mean()
    if isinstance(kind, Tau):
        own = row[means.index].astype(float).iloc[0]
        means = means.mask(own.notna(), kind._apply(own, means, numbers.std(ddof=0)))
    values = means.to_dict()
    values |= {name: reference[name].mode().iloc[0] for name in row if name not in values}
    described = f"τ = {kind.tau:g}" if isinstance(kind, Tau) else f"reference {kind}"
    if kind != "mode" and len(means) < len(values):
        described += ", mode for categories"
    return values, described


def _given_row(row: pd.DataFrame, baseline: Any) -> dict[Any, Any]:
    if isinstance(baseline, Mapping | pd.Series | pd.DataFrame):
        given = _as_reference(_as_row(baseline, "baseline", "give the table as reference="), row)
        return {name: given[name].item() for name in row}
    values = np.asarray(baseline, dtype=object)
    if values.shape != (row.shape[1],):
        raise ConceptLensError(
            f"The baseline has shape {values.shape}. Give a value for each of the row's "
            f"{row.shape[1]} columns."
        )
    return dict(zip(row, values, strict=True))


def stacked_on(stand_ins: dict[Any, list[Any]], row: pd.DataFrame) -> pd.DataFrame:
    """A table of the values of each column, with ``row`` below them and in its types."""
    kinds = {type(value) for values in stand_ins.values() for value in values}
    if set(row.dtypes) in _FLOATS and all(issubclass(kind, Real) for kind in kinds):
        # At once, since a sparse row may have a hundred thousand columns.
        own = row.to_numpy()
        above = np.array([stand_ins[name] for name in row], dtype=own.dtype).T
        return pd.DataFrame(np.vstack([above, own]), columns=row.columns)
    return pd.DataFrame({name: _pair(stand_ins[name], row[name]) for name in row})


def _pair(stand_ins: list[Any], column: pd.Series) -> pd.Series:
    """The stand-ins above the value, in the column's type where that loses nothing."""
    pair = pd.Series([np.nan if each is pd.NA else each for each in (*stand_ins, column.item())])
    if isinstance(column.dtype, pd.CategoricalDtype):
        new = [each for each in pair.dropna().unique() if each not in column.cat.categories]
        return pair.astype(column.cat.add_categories(new).dtype if new else column.dtype)
    holds_gaps = not isinstance(column.dtype, np.dtype)
    known = pair.dropna().infer_objects() if holds_gaps else pair
    is_whole = column.dtype.kind in "iu" and _is_quantity(known) and (known % 1 == 0).all()
    return pair.astype(column.dtype) if is_whole or known.dtype.kind == column.dtype.kind else pair
