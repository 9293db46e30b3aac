"""A row whose absent columns come from each row of a reference in turn."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Notes, collecting, note_assumption, pass_on
from conceptlens.core.seeding import generator
from conceptlens.core.text import listed
from conceptlens.inputs.decoding import as_array
from conceptlens.inputs.kinds.base import Masking
from conceptlens.inputs.kinds.row import (
    MOST_SPARSE_PLAYERS,
    RowMasker,
    aligned,
    named_row,
    note_unknown_categories,
    stacked_on,
)
from conceptlens.inputs.masking.baselines import is_average
from conceptlens.inputs.masking.players import describe_players, short_text
from conceptlens.inputs.masking.references import stack_reference
from conceptlens.inputs.sets import sources
from conceptlens.inputs.views import MEAN, TableView
from conceptlens.network.batches import Batch, is_array
from conceptlens.network.network import Network
from conceptlens.network.outputs import main_tensor
from conceptlens.readers.inspection import takes_ids

# Each row multiplies the passes. A reference up to this size is taken to be chosen, and kept whole.
MOST_AVERAGED_ROWS = 1000
DRAWN_ROWS = 100  # From a larger one, as many as SHAP's maskers draw by default.
_TAKES_GAPS = "takes missing values"


class AveragedRow(RowMasker):
    """``baseline="average"``, for a row or a vector.

    A mask may be followed by the binary digits of a reference row's number, as ``paired`` writes
    them, so that evaluators treat the pair as one more mask. With no digits the number is 0.
    """

    def __init__(self, x: Any, network: Network, masking: Masking) -> None:
        if masking.reference is None:
            raise ConceptLensError(
                'baseline="average" needs rows to average over. '
                "Give reference= (--reference) a table of typical rows."
            )
        self._dtype: np.dtype | None = None
        self._model = network.bundle.model
        self._takes_gaps = network.plans.get(_TAKES_GAPS, True)
        self._device = x.device if torch.is_tensor(x) else None
        if not RowMasker.takes(x, network, masking):
            x, reference = _as_frames(x, network, masking.reference)
            self._dtype = x.dtypes.iloc[0]
            masking = replace(masking, reference=reference)
        notes: Notes = {}
        with collecting(notes):
            super().__init__(x, network, masking)
        if self._pairs[:-1].isna().any(axis=None) and _TAKES_GAPS not in network.plans:
            self._takes_gaps = network.plans[_TAKES_GAPS] = self._answers_on_gaps(network)
            if not self._takes_gaps:
                notes = {}
                super().__init__(x, network, masking)
        pass_on(notes)
        self.inputs_a_mask = len(self._pairs) - 1
        self.takes_noise = False
        self.hidden_state = hashlib.sha256(ascii(self._pairs.to_numpy().tolist()).encode()).digest()
        gaps = [f"“{name}”" for name in self._pairs.columns[self._pairs[:-1].isna().any()]]
        if gaps:
            note_assumption(
                f"Some reference rows have no value in {listed(gaps)}; the model got NaN."
            )

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        return is_average(masking.baseline) and _is_row(x, network, masking)

    def __call__(self, coalitions: np.ndarray) -> Batch:
        digits = coalitions[:, len(self.players) :]
        return self.mixed(coalitions, -1, digits @ (1 << np.arange(digits.shape[1])))

    def mixed(self, coalitions: np.ndarray, rows: np.ndarray | int, others: np.ndarray) -> Batch:
        """Present players come from ``rows`` of its ``table``, and absent ones from ``others``."""
        batch = self._mixed(coalitions, others, rows)
        if self._dtype is None:
            return batch
        array = np.array(batch, dtype=self._dtype, order="C")
        return array if self._device is None else torch.from_numpy(array).to(self._device)

    @property
    def table(self) -> pd.DataFrame:
        """The reference's rows, and then those that are explained."""
        return self._pairs

    def with_rows(self, rows: pd.DataFrame) -> Self:
        """The same reference for all of ``rows``, the last of which is this masker's own."""
        columns = list(self._pairs.columns)
        is_named = not rows.columns.equals(pd.RangeIndex(len(columns)))
        rows = aligned(rows, columns) if is_named else rows.set_axis(columns, axis="columns")
        above = {
            name: [*self._pairs[name][:-1], *rows[name].iloc[:-1].tolist()] for name in columns
        }
        many = copy.copy(self)
        vars(many).pop("_digests", None)
        many._set_pairs(stacked_on(above, self._pairs[-1:]))
        gaps = [f"“{name}”" for name in rows.columns[rows.isna().any()]]
        if gaps:
            note_assumption(f"Some rows have no value in {listed(gaps)}; the model got NaN.")
        note_unknown_categories(many._pairs, self._model)
        return many

    def views(self) -> list[TableView]:
        """One for each row that is explained."""
        texts = []
        for _, column in self._pairs[self.inputs_a_mask :].items():
            codes, values = pd.factorize(column, use_na_sentinel=False)
            texts.append(np.array([*map(short_text, values)], dtype=object)[codes])
        rows = np.column_stack(texts)
        if not np.array_equal(self._partition.owners, np.arange(len(texts))):
            rows = np.array([describe_players(row, self._partition) for row in rows], dtype=object)
        view = self.view()
        return [replace(view, values=tuple(row)) for row in rows.tolist()]

    def inert_of_rows(self) -> list[tuple[int, ...]]:
        """For each row that is explained, the players in which the whole reference equals it."""
        reference, rows = np.split(self._digests, [self.inputs_a_mask])
        rows = np.vstack([rows, np.zeros_like(reference[:1])])
        is_inert = (reference == reference[0]).all(axis=0) & (rows == reference[0])
        return [tuple(np.flatnonzero(row).tolist()) for row in is_inert]

    def view(self) -> TableView:
        return replace(super().view(), is_averaged=True)

    def paired(self, coalitions: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The distinct inputs that ``m`` coalitions make with ``r`` reference rows, as masks.

        Also gives ``(m, r)``, the place of each pair among them. Tables repeat their values, so
        most pairs make an input that another has made too.
        """
        digests = ~coalitions @ self._digests[rows].T
        _, firsts, places = np.unique(digests.ravel(), return_index=True, return_inverse=True)
        masks, numbers = np.divmod(firsts, digests.shape[1])
        return self._numbered(coalitions[masks], numbers + rows.start), places.reshape(
            digests.shape
        )

    def one_to_one(self, coalitions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As ``paired``, where each coalition has one reference row of its own."""
        digests = np.einsum("mn,mn->m", ~coalitions, self._digests[rows])
        _, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
        return self._numbered(coalitions[firsts], rows[firsts]), places

    def _numbered(self, coalitions: np.ndarray, rows: np.ndarray) -> np.ndarray:
        powers = 1 << np.arange(self.inputs_a_mask.bit_length(), dtype=np.int16)
        return np.hstack([coalitions, rows.astype(np.int16)[:, None] & powers > 0])

    @property
    def distinct_masks(self) -> float:
        return float(np.mean(2.0 ** np.count_nonzero(self._digests, axis=1)))

    @cached_property
    def _digests(self) -> np.ndarray:
        """``(r, n)``: a random number for each value that a player takes, and 0 for the row's own.

        Their sum over the absent players, modulo 2⁶⁴, is shared by equal inputs only.
        """
        rng = generator(0, "digests of values")
        digests = np.zeros((len(self._pairs), len(self.players)), dtype=np.uint64)
        for (_, column), owner in zip(self._pairs.items(), self._partition.owners, strict=True):
            codes, values = pd.factorize(column, use_na_sentinel=False)
            digests[:, owner] += rng.integers(2**64, size=len(values), dtype=np.uint64)[codes]
        return digests[:-1] - digests[-1]

    def _answers_on_gaps(self, network: Network) -> bool:
        """Only trying tells whether a model takes the reference's missing values."""
        rows = np.flatnonzero(self._pairs[:-1].isna().any(axis=1))
        batch = self.mixed(np.zeros((len(rows), len(self.players)), dtype=bool), -1, rows)
        try:
            with network.running():
                output = network(batch)
        except ConceptLensError:
            return False
        with suppress(ConceptLensError):  # A score function may be needed to read the output.
            return not main_tensor(output).isnan().any()
        return True

    def _stand_ins(
        self, row: pd.DataFrame, reference: pd.DataFrame | None, masking: Masking
    ) -> dict[Any, list[Any]]:
        if reference is None or not len(reference):
            raise ConceptLensError("The reference has no rows. Give a table of typical ones.")
        has_gaps = reference.isna().any(axis=1)
        if has_gaps.all() and not self._takes_gaps:
            raise ConceptLensError(
                "Every reference row has a missing value, which the model does not take. "
                "Fill them in."
            )
        if has_gaps.any() and not self._takes_gaps:
            note_assumption(
                f"{has_gaps.sum():,} reference rows were left out, since the model does not take "
                "their missing values."
            )
            reference = reference[~has_gaps]
        total = len(reference)
        noun = "row" if total == 1 else "rows"
        self.baseline = f"average over {total:,} reference {noun}"
        if total > MOST_AVERAGED_ROWS:
            drawn = generator(masking.seed, "reference rows").choice(
                total, DRAWN_ROWS, replace=False
            )
            reference = reference.iloc[np.sort(drawn)]
            self.baseline = f"average over {DRAWN_ROWS} of {total:,} reference rows"
            note_assumption(
                f"Scores are averaged over {DRAWN_ROWS} rows drawn at random from the reference's "
                f"{total:,}, so they vary a little with the seed. A reference of up to "
                f"{MOST_AVERAGED_ROWS:,} rows is used whole."
            )
        return {name: reference[name].tolist() for name in row}

    def _shown_baseline(self) -> np.ndarray:
        quantities = set(self._quantities)

        def typical(column: pd.Series) -> str:
            if column.nunique(dropna=False) == 1:
                return short_text(column.iloc[0])
            if column.name in quantities:
                return MEAN + short_text(column.mean())
            return f"most often {short_text(column.value_counts(dropna=False).index[0])}"

        return np.array(
            [typical(column) for _, column in self._pairs[: self.inputs_a_mask].items()],
            dtype=object,
        )


def default_baseline(x: Any, network: Network, masking: Masking) -> Any:
    """The one that was given; else ``"average"`` for a row with a reference, or the kind's own.

    A very wide row keeps the mean, since its mixtures with real rows would not fit in memory.
    """
    if masking.baseline is not None or masking.reference is None:
        return masking.baseline
    if masking.players is not None and not isinstance(masking.players, Mapping | Sequence):
        return None
    if isinstance(masking.players, str) and masking.players not in ("columns", "auto"):
        return None
    x = sources.one_example(network, x)
    if network.takes_text or not _is_row(x, network, masking):
        return None
    if takes_ids(network.module) and not RowMasker.takes(x, network, masking):
        return None  # They are tokens.
    width = x.shape[1] if isinstance(x, pd.DataFrame) else len(x)
    return "average" if width <= MOST_SPARSE_PLAYERS else None


def _is_row(x: Any, network: Network, masking: Masking) -> bool:
    is_numbers = is_array(x) or (isinstance(x, list | tuple) and all(map(np.isscalar, x)))
    return RowMasker.takes(x, network, masking) or (is_numbers and np.ndim(x) == 1)


def _as_frames(x: Any, network: Network, reference: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A vector and its reference, in the vector's type unless that would round the reference."""
    values = as_array(x, network.bundle, "input")
    rows = stack_reference(reference, network, 1, whole=True)
    if rows.shape[1:] != values.shape:
        raise ConceptLensError(
            f"The reference has shape {rows.shape}, and the input {values.shape}. Give a set of "
            "examples of the input's shape, stacked along the first axis."
        )
    if values.dtype.kind != "f" and (rows % 1 != 0).any():
        values = values.astype(np.float32 if torch.is_tensor(x) else np.float64)
    names = named_row(values, network.bundle.model, reference).index
    return pd.DataFrame(values[None], columns=names), pd.DataFrame(rows, columns=names)
