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
from conceptlens.readers.categories import fitted_columns
from conceptlens.readers.tables import align_columns

_SHOWN_VALUES = 6


class RowMasker(Masker):
    """Builds DataFrames in which the columns of absent players hold their baseline."""

    def __init__(
        self, x: Any, bundle: ModelBundle, *, players: Any, baseline: Any, reference: Any
    ) -> None:
        row = _as_row(x)
        expected = fitted_columns(bundle.model)
        if expected is not None:
            row = align_columns(row, list(expected))
        if reference is not None:
            reference = _as_reference(reference, row)
            if isinstance(x, pd.Series):
                row = _with_types_of(row, reference)
        self._partition = column_partition(list(row.columns), players)
        self.players = self._partition.names
        replacement, self.baseline = _row_baseline(row, baseline, reference)
        # Row 0 holds the baseline and row 1 the input, so presence is an index.
        self._choices = {name: _pair(replacement[name], row[name]) for name in row}
        self.inert = self._unchanged_players()
        self._quantities = [name for name, pair in self._choices.items() if _is_quantity(pair)]
        self.takes_noise = bool(self._quantities)
        if reference is not None:
            deviations = reference.std(ddof=0, numeric_only=True)
            self.deviation = deviations.reindex(self._quantities).fillna(0).to_numpy(dtype=float)
        missing = [str(name) for name in row if row[name].isna().item()]
        if missing and hasattr(bundle.model, "state_dict"):
            raise ConceptLensError(f"The row has no value (NaN) in {missing[0]!r}. Fill it in.")
        if missing:
            self.notes = (f"The row has no value in {', '.join(missing)}; the model got NaN.",)

    def __call__(self, coalitions: np.ndarray) -> pd.DataFrame:
        present = coalitions[:, self._partition.owners].astype(np.intp)
        choices = enumerate(self._choices.items())
        return pd.DataFrame({name: pair.array.take(present[:, k]) for k, (name, pair) in choices})

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        """Numbers move; categories stay."""
        noisy = copy.copy(self)
        shifts = size * self.deviation * rng.normal(size=len(self._quantities))
        noisy._choices = self._choices | {
            name: self._choices[name].astype(float) + np.array([0, shift])
            for name, shift in zip(self._quantities, shifts, strict=True)
        }
        noisy.inert = noisy._unchanged_players()
        return noisy

    def _unchanged_players(self) -> np.ndarray:
        differs = np.array([pair.nunique(dropna=False) > 1 for pair in self._choices.values()])
        return ~np.isin(np.arange(len(self.players)), self._partition.owners[differs])

    def view(self) -> TableView:
        masked, kept = np.array([list(pair) for pair in self._choices.values()], dtype=object).T
        return TableView(*(describe_players(side, self._partition) for side in (kept, masked)))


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
    for group, members in enumerate(players.values()):
        positions = [_position(member, columns) for member in np.atleast_1d(members).tolist()]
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


def _position(column: Any, columns: list[Any]) -> int:
    if column in columns:
        return columns.index(column)
    if isinstance(column, Integral) and 0 <= int(column) < len(columns):
        return int(column)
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
    if isinstance(reference, tuple) and np.ndim(reference[0]) == 2:
        reference = reference[0]  # (inputs, labels)
    if not isinstance(reference, pd.DataFrame):
        if np.ndim(reference) != 2 or np.shape(reference)[1] != row.shape[1]:
            raise ConceptLensError("The reference does not have the row's columns. Give a table.")
        return pd.DataFrame(np.asarray(reference), columns=row.columns).infer_objects()
    if set(row.columns) <= set(reference.columns):
        return reference[row.columns]
    return align_columns(reference, list(row.columns))


def _with_types_of(row: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """A Series has lost its columns' types; models such as LightGBM need the categories back."""
    typed = row.copy()
    for name, column in reference.items():
        value = row[name].item()
        is_whole = column.dtype.kind in "iu" and isinstance(value, float) and value.is_integer()
        if is_whole or (
            not _is_quantity(column) and (pd.isna(value) or column.isin([value]).any())
        ):
            typed[name] = row[name].astype(column.dtype)
    return typed


def _is_quantity(column: pd.Series) -> bool:
    return bool(column.dtype.kind in "iuf")


def _row_baseline(
    row: pd.DataFrame, baseline: Any, reference: pd.DataFrame | None
) -> tuple[dict[Any, Any], str]:
    if isinstance(baseline, Real) or (isinstance(baseline, str) and baseline == "zero"):
        if words := [name for name in row if not _is_quantity(row[name])]:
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
    values = {name: _typical(row[name].item(), reference[name], kind) for name in row}
    described = f"τ = {kind.tau:g}" if isinstance(kind, Tau) else f"reference {kind}"
    if kind != "mode" and not all(_is_quantity(reference[name]) for name in row):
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


def _typical(value: Any, column: pd.Series, kind: str | Tau) -> Any:
    known = column.dropna()
    if known.empty or (_is_quantity(known) and np.isinf(known).any()):
        raise ConceptLensError(
            f"The reference's column {column.name!r} is empty or holds infinity. Fill it in."
        )
    if kind == "mode" or not _is_quantity(known):
        return known.mode().iloc[0]
    if isinstance(kind, Tau) and not pd.isna(value):
        return float(kind._apply(value, known.mean(), known.std(ddof=0)))
    return float(known.mean())


def _pair(replacement: Any, column: pd.Series) -> pd.Series:
    """The baseline above the value, in the column's type where that loses nothing."""
    pair = pd.Series([replacement, column.item()])
    if isinstance(column.dtype, pd.CategoricalDtype):
        if not pd.isna(replacement) and replacement not in column.cat.categories:
            column = column.cat.add_categories([replacement])
        return pair.astype(column.dtype)
    if _is_quantity(pair) and column.dtype.kind in "iu":
        whole = pair.notna().all() and (pair % 1 == 0).all()
        return pair.astype(column.dtype) if whole else pair
    return pair.astype(column.dtype) if pair.dtype.kind == column.dtype.kind else pair
