"""Trees whose splits each test one feature, gathered into a ``Forest``."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse


@dataclass(frozen=True)
class Forest:
    """A model whose outputs, before any link function, are a constant plus a sum of leaves.

    Attributes:
        left, right, splits, values: as in ``Leaves``.
        goes_left: from m rows, as the model takes them, to boolean ``(m, splits)``.
    """

    left: np.ndarray
    right: np.ndarray
    splits: np.ndarray
    values: np.ndarray
    goes_left: Callable[[Any], np.ndarray]


class Split(NamedTuple):
    """A value goes left if it is at most ``threshold``, or else by its ``categories``."""

    feature: int
    threshold: float
    missing_left: bool
    categories: tuple[int, ...] | None = None
    categories_left: bool = True


class Tree(NamedTuple):
    """Its nodes' children, or −1; the inner nodes' splits; the leaves' values ``(leaves, K)``."""

    left: np.ndarray
    right: np.ndarray
    splits: Sequence[Any]
    values: np.ndarray


def joined(trees: Iterable[Tree], goes_left: Callable[[list[Any], Any], np.ndarray]) -> Forest:
    """One forest, in which equal splits are one. ``goes_left`` takes those, and the rows."""
    numbers: dict[Any, int] = {}
    parts = []
    count = 0
    for tree in trees:
        is_inner = tree.left >= 0
        splits = np.zeros(len(is_inner), dtype=np.int32)
        splits[is_inner] = [numbers.setdefault(each, len(numbers)) for each in tree.splits]
        children = (np.where(is_inner, each + count, -1).astype(np.int32) for each in tree[:2])
        parts.append((*children, splits, tree.values.astype(float)))
        count += len(is_inner)
    distinct = list(numbers)
    left, right, splits, values = map(np.concatenate, zip(*parts, strict=True))
    return Forest(left, right, splits, values, lambda rows: goes_left(distinct, rows))


def by_features(trees: Iterable[Tree], numbers_of: Callable[[Any], np.ndarray]) -> Forest:
    """The forest of trees with a ``Split`` at each node, given the numbers that they test."""
    return joined(trees, lambda splits, rows: _goes_left(splits, numbers_of(rows)))


def of_one_output(values: Any, output: int, outputs: int) -> np.ndarray:
    """``(leaves, outputs)``, for a tree that adds to one class alone."""
    return np.outer(values, np.arange(outputs) == output)


def numbers_in(rows: Any, kind: type, *, absent: float = 0) -> np.ndarray:
    """Rows as floats of ``kind``. A category is its code, and a sparse matrix's gap ``absent``."""
    if sparse.issparse(rows):
        cells = rows.tocoo()
        numbers = np.full(rows.shape, absent, dtype=kind)
        numbers[cells.row, cells.col] = cells.data
        return numbers
    if isinstance(rows, pd.DataFrame):
        columns = [_codes(column) for _, column in rows.items()]
        return np.column_stack([each.to_numpy(kind, na_value=np.nan) for each in columns])
    return np.asarray(rows, dtype=kind)


def _codes(column: pd.Series) -> pd.Series:
    return column.cat.codes.where(column.notna()) if column.dtype == "category" else column


def _goes_left(splits: list[Split], numbers: np.ndarray) -> np.ndarray:
    features, thresholds, missing_left, *_ = map(list, zip(*splits, strict=True))
    columns = np.ascontiguousarray(numbers.T)
    goes_left = columns[features] <= np.array(thresholds)[:, None]
    for place, split in enumerate(splits):
        if split.categories is not None:
            goes_left[place] = (
                np.isin(columns[split.feature], split.categories) == split.categories_left
            )
    if np.isnan(columns).any():
        goes_left = np.where(
            np.isnan(columns)[features], np.array(missing_left)[:, None], goes_left
        )
    return goes_left.T
