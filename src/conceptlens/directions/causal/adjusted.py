"""The effects of several labelled concepts, each adjusted for the others by one regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.arrays import column_of
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import listed, unique_names
from conceptlens.directions.causal.estimates import MOST_VALUES, Estimate
from conceptlens.edits.trial import against_the_rest
from conceptlens.readers.frames import as_table

# Each concept's columns add up to 1, so some singular values are 0 but for rounding.
_ROUNDING = 1e-8


@dataclass(frozen=True)
class Design:
    """One column for each value of each concept, and the comparisons among those columns.

    Attributes:
        columns: boolean ``(m, p)``.
        weights: ``(V, p)``.
        comparisons: for each of the V, its concept, its value, and the value that it is set
            against, which is empty for the mean of all the others.
    """

    columns: np.ndarray
    weights: np.ndarray
    comparisons: tuple[tuple[str, str, str], ...]

    def adjusted(self, scores: np.ndarray) -> Estimate:
        """Least squares on all the concepts, with the robust standard errors HC3.

        MacKinnon and White (1985): Var = Σᵢ (aᵢ eᵢ / (1 − hᵢ))², for an estimate Σᵢ aᵢ yᵢ with
        residuals e and leverages h.
        """
        inverse = np.linalg.pinv(self.columns.astype(float), rcond=_ROUNDING)
        shares = self.weights @ inverse
        residuals = scores - self.columns @ (inverse @ scores)
        leverages = np.einsum("ip,pi->i", self.columns, inverse)
        left_out = residuals / np.maximum(1 - leverages, _ROUNDING)[:, None]
        effects = shares @ scores
        effects[np.abs(effects) <= _ROUNDING * np.abs(scores).max(axis=0)] = 0
        return Estimate(effects, np.sqrt(shares**2 @ left_out**2), previews={})

    def observed(self, scores: np.ndarray) -> Estimate:
        """The differences between the mean scores of the inputs with each value."""
        groups = [scores[column] for column in self.columns.T]
        means = np.array([each.mean(axis=0) for each in groups])
        variances = np.array([each.var(axis=0) / max(len(each) - 1, 1) for each in groups])
        return Estimate(self.weights @ means, np.sqrt(self.weights**2 @ variances), previews={})


def are_several(concept_labels: object) -> bool:
    """Whether the labels are those of named concepts, and not one concept's values."""
    table = as_table(concept_labels)
    return isinstance(table, Mapping) or (isinstance(table, pd.DataFrame) and table.shape[1] > 1)


def design_of(concept_labels: Any, values: Sequence[Any] | None, count: int) -> Design:
    """Every value is adjusted for, also those that are not compared. A gap counts as one more."""
    given = list(as_table(concept_labels).items())
    if not given:
        raise ConceptLensError("concept_labels names no concept. Give a column for each.")
    blocks: list[np.ndarray] = []
    comparisons: list[tuple[str, str, str]] = []
    rows: list[tuple[np.ndarray, np.ndarray]] = []
    for name, (_, labels) in zip(unique_names(name for name, _ in given), given, strict=True):
        codes, known = pd.factorize(column_of(f"labels of “{name}”", labels, count), sort=True)
        compared = known.tolist() if values is None else list(values)
        places = _places(name, codes, known.tolist(), compared)
        if (codes < 0).any():
            note_assumption(
                f"{(codes < 0).sum():,} inputs have no label for “{name}”. That counts as a value "
                "of its own in the adjustment."
            )
        first = sum(block.shape[1] for block in blocks)
        blocks.append(codes[:, None] == np.r_[: len(known), [-1] * int((codes < 0).any())])
        rows += [(first + places, weights) for weights in against_the_rest(len(places))]
        if len(compared) == 2:
            comparisons.append((name, str(compared[1]), str(compared[0])))
        else:
            comparisons += [(name, str(each), "") for each in compared]
    columns = np.hstack(blocks)
    weights = np.zeros((len(rows), columns.shape[1]))
    for row, (places, own) in enumerate(rows):
        weights[row, places] = own
    _check_separable(columns.astype(float), weights, [name for name, _, _ in comparisons])
    return Design(columns, weights, tuple(comparisons))


def _places(name: str, codes: np.ndarray, known: list[Any], compared: list[Any]) -> np.ndarray:
    """The positions among ``known`` of the values that are compared."""
    if len(known) > MOST_VALUES or len(set(compared)) < max(len(compared), 2):
        raise ConceptLensError(
            f"“{name}” has {len(known):,} distinct values. Give 2 to {MOST_VALUES}, and compare at "
            "least 2, each once; cut a continuous measure into a few bins."
        )
    for value in compared:
        holders = int((codes == known.index(value)).sum()) if value in known else 0
        if holders < 2:
            raise ConceptLensError(
                f"Only {holders} of the inputs have the value {value!r} of “{name}”. Give at least "
                "2, or choose the values to compare with values=."
            )
    return np.array([known.index(value) for value in compared])


def _check_separable(columns: np.ndarray, weights: np.ndarray, names: list[str]) -> None:
    determined = weights @ np.linalg.pinv(columns, rcond=_ROUNDING) @ columns
    is_tied = np.abs(determined - weights).max(axis=1) > _ROUNDING
    tied = [f"“{name}”" for name in dict.fromkeys(np.array(names)[is_tied])]
    if tied:
        raise ConceptLensError(
            f"The labels of {listed(tied)} follow from those of the other concepts, so no data can "
            "tell their effects apart. Leave one out, or add inputs that break the pattern."
        )
    if len(columns) <= np.linalg.matrix_rank(columns):
        raise ConceptLensError(
            f"{len(columns)} inputs are too few for so many concepts and values. Give more."
        )
