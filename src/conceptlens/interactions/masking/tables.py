"""Masking a row of a table, whose columns may hold numbers or categories."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, check_choice, suggest
from conceptlens.games.game import player_names
from conceptlens.inputs.baselines import Tau
from conceptlens.inputs.players import Partition
from conceptlens.inputs.views import TableView
from conceptlens.interactions.masking.base import Masker
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.categories import text_columns, unknown_categories, with_fitted_categories
from conceptlens.readers.fitted import fitted_columns, has_xgboost
from conceptlens.readers.frames import as_table, is_sparse
from conceptlens.readers.headers import fold
from conceptlens.readers.inspection import estimator_of
from conceptlens.readers.tables import align_columns

_SHOWN_VALUES = 6
_MOST_SPARSE_PLAYERS = 1000
_FLOATS = {np.dtype(np.float32)}, {np.dtype(np.float64)}


class RowMasker(Masker):
    """Builds DataFrames in which the columns of absent players hold their baseline."""

    def __init__(
        self, x: Any, bundle: ModelBundle, *, players: Any, baseline: Any, reference: Any
    ) -> None:
        model, row = bundle.model, _as_row(x)
        is_filled = is_sparse(row) or is_sparse(reference)
        follows_reference = is_sparse(reference) and has_xgboost(estimator_of(model))
        self._attrs = (reference if follows_reference else row).attrs
        if expected := fitted_columns(model):
            row = _aligned(row, expected)
        if reference is not None:
            if not expected and _differs_in_order(row, reference):
                self.notes += (
                    "The row and the reference have their columns in different orders, and the "
                    "model does not name them. It got the row's order, so check that it is right.",
                )
            reference = with_fitted_categories(_as_reference(reference, row), model, respell=False)
            if not isinstance(x, pd.DataFrame):
                row = _with_types_of(row, reference)
            elif expected:
                untyped = [name for name in text_columns(row) if row[name].dtype != "category"]
                row = _with_types_of(row, reference[untyped])
        if players is None and is_filled and row.shape[1] > _MOST_SPARSE_PLAYERS:
            zeros = np.flatnonzero(row.to_numpy()[0] == 0)
            players = {"the zeros": zeros} if len(zeros) else None
        self._partition = column_partition(list(row.columns), players)
        self.players = self._partition.names
        replacement, self.baseline = _row_baseline(row, as_table(baseline), reference)
        self._set_pairs(_pairs(replacement, row))
        self._quantities = _quantities(with_fitted_categories(self._pairs, model, respell=False))
        self.takes_noise = bool(self._quantities)
        if reference is not None:
            deviations = reference.std(ddof=0, numeric_only=True)
            self.deviation = deviations.reindex(self._quantities).fillna(0).to_numpy(dtype=float)
        missing = list(map(str, row.columns[row.isna().iloc[0]]))
        if missing and hasattr(model, "state_dict"):
            raise ConceptLensError(f"The row has no value (NaN) in {missing[0]!r}. Fill it in.")
        if missing:
            self.notes += (f"The row has no value in {', '.join(missing)}; the model got NaN.",)
        self.notes += tuple(
            f"The model was not fitted on {value!r} in {name}, and so cannot know that category."
            for name, value in dict.fromkeys(unknown_categories(self._pairs, model))
        )

    def __call__(self, coalitions: np.ndarray) -> pd.DataFrame:
        present = coalitions[:, self._partition.owners]
        if self._block is not None:
            masked, kept = self._block
            batch = pd.DataFrame(np.where(present, kept, masked), columns=self._pairs.columns)
        else:
            columns = zip(self._pairs.items(), present.T.astype(np.intp), strict=True)
            batch = pd.DataFrame({name: pair.array.take(rows) for (name, pair), rows in columns})
        batch.attrs = self._attrs
        return batch

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        """Numbers move; categories stay."""
        noisy, pairs = copy.copy(self), self._pairs.copy()
        shifts = size * self.deviation * rng.normal(size=len(self._quantities))
        pairs[self._quantities] = pairs[self._quantities].astype(float) + np.outer([0, 1], shifts)
        noisy._set_pairs(pairs)
        return noisy

    def _set_pairs(self, pairs: pd.DataFrame) -> None:
        """Row 0 holds the baseline and row 1 the input, so presence is an index."""
        self._pairs, is_block = pairs, set(pairs.dtypes) in _FLOATS
        self._block = pairs.to_numpy() if is_block else None
        masked, kept = pairs.astype(object).where(pairs.notna(), None).to_numpy()
        self.inert = ~np.isin(np.arange(len(self.players)), self._partition.owners[masked != kept])

    def view(self) -> TableView:
        masked, kept = self._pairs.astype(object).to_numpy()
        return TableView(*(describe_players(side, self._partition) for side in (kept, masked)))


def is_cell(value: object) -> bool:
    """Whether a dictionary's value could stand in a table. To pandas, a tensor is a scalar."""
    return bool(pd.api.types.is_scalar(value)) and not hasattr(value, "detach")


def column_partition(columns: list[Any], players: Any) -> Partition:
    """Players from columns: one each, renamed by a list, or grouped by ``{name: columns}``.

    A column in no group is a player of its own.
    """
    if players is None or (isinstance(players, Sequence) and not isinstance(players, str)):
        if players is not None and len(players) != len(columns):
            raise ConceptLensError(
                f"There are {len(players)} names for {len(columns)} columns. Give one for each, "
                "or groups as {name: [columns]}."
            )
        names = player_names(columns if players is None else players)
        return Partition(names, np.arange(len(columns)), "table")
    if not isinstance(players, Mapping):
        raise ConceptLensError(
            f"players={players!r} cannot divide a row. Leave it out for one player a column, "
            "or give groups as {name: [columns]}."
        )
    owners, groups = np.full(len(columns), -1), list(players)
    places = {name: k for k, name in enumerate(columns)}
    for group, members in enumerate(players.values()):
        positions = [_position(member, places) for member in np.atleast_1d(members).tolist()]
        if not positions or (owners[positions] >= 0).any():
            raise ConceptLensError(
                f"The group {groups[group]!r} is empty or shares a column with another. "
                "Put each column in one group at most."
            )
        owners[positions] = group
    alone = np.flatnonzero(owners < 0)
    owners[alone] = len(groups) + np.arange(len(alone))
    return Partition(player_names([*groups, *(columns[k] for k in alone)]), owners, "table")


def describe_players(values: np.ndarray, partition: Partition) -> tuple[str, ...]:
    """Each player's values as short text."""
    owners = np.broadcast_to(partition.owners, values.shape)
    groups = (values[owners == player] for player in range(len(partition.names)))
    return tuple(
        ", ".join(map(_text, group[:_SHOWN_VALUES])) + (", …" if len(group) > _SHOWN_VALUES else "")
        for group in groups
    )


def _text(value: Any) -> str:
    if pd.isna(value):
        return "missing"
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return str(value)


def _position(column: Any, columns: dict[Any, int]) -> int:
    if column in columns:
        return columns[column]
    if isinstance(column, Integral) and 0 <= int(column) < len(columns):
        return int(column)
    if len(alike := [k for k, name in enumerate(columns) if fold(name) == fold(column)]) == 1:
        return alike[0]
    raise ConceptLensError(f"There is no column {column!r}. {suggest(column, columns)}")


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
            raise ConceptLensError("The reference does not have the row's columns. Give a table.")
        return pd.DataFrame(np.asarray(reference), columns=row.columns).infer_objects()
    return _aligned(reference, list(row.columns))


def _aligned(table: pd.DataFrame, columns: list[Any]) -> pd.DataFrame:
    if is_sparse(table) and table.shape[1] == len(columns):
        return table.set_axis(columns, axis="columns")
    is_exact = set(columns) <= set(table.columns) and table.columns.is_unique
    return table[columns] if is_exact else align_columns(table, columns)


def _differs_in_order(row: pd.DataFrame, reference: Any) -> bool:
    places = {fold(name): k for k, name in enumerate(getattr(reference, "columns", ()))}
    shared = [places[name] for name in map(fold, row) if name in places]
    return shared != sorted(shared)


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
        if words := list(row.columns.difference(_quantities(row), sort=False)):
            raise ConceptLensError(
                f'The column {words[0]!r} holds categories, not numbers. Use baseline="mean" or '
                '"mode", or give a value for each column.'
            )
        value = 0 if baseline == "zero" else baseline
        return dict.fromkeys(row, value), f"the value {value}"
    if baseline is not None and not isinstance(baseline, str | Tau):
        return _given_row(row, baseline), "given values"
    kind = "mean" if baseline is None else baseline
    if isinstance(kind, str):
        check_choice("baseline for a table", kind, ("mean", "mode", "zero"))
    if reference is None:
        raise ConceptLensError(
            "Masking a row needs values to put in its place. "
            "Give reference= a table of typical rows, or baseline= a value for each column."
        )
    numbers = reference[_quantities(reference)].astype(float)
    empty, infinite = reference.isna().all(), np.isinf(numbers).any()
    if faulty := [*reference.columns[empty], *numbers.columns[infinite]]:
        raise ConceptLensError(
            f"The reference's column {faulty[0]!r} is empty or holds infinity. Fill it in."
        )
    means = numbers.mean()[: 0 if kind == "mode" else None]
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


def _pairs(replacement: dict[Any, Any], row: pd.DataFrame) -> pd.DataFrame:
    if set(row.dtypes) in _FLOATS and all(isinstance(v, Real) for v in replacement.values()):
        # At once, since a sparse row may have a hundred thousand columns.
        values = np.insert(row.to_numpy(), 0, [replacement[name] for name in row], axis=0)
        return pd.DataFrame(values, columns=row.columns)
    return pd.DataFrame({name: _pair(replacement[name], row[name]) for name in row})


def _pair(replacement: Any, column: pd.Series) -> pd.Series:
    """The baseline above the value, in the column's type where that loses nothing."""
    pair = pd.Series([np.nan if each is pd.NA else each for each in (replacement, column.item())])
    if isinstance(column.dtype, pd.CategoricalDtype):
        if not pd.isna(replacement) and replacement not in column.cat.categories:
            column = column.cat.add_categories([replacement])
        return pair.astype(column.dtype)
    holds_gaps = not isinstance(column.dtype, np.dtype)
    known = pair.dropna().infer_objects() if holds_gaps else pair
    is_whole = column.dtype.kind in "iu" and _is_quantity(known) and (known % 1 == 0).all()
    return pair.astype(column.dtype) if is_whole or known.dtype.kind == column.dtype.kind else pair
