"""A table's columns, spelt and typed as a fitted estimator knows them.

An encoder fitted on ``" Private"`` or ``"?"`` would take the tidied ``"Private"`` or NaN for an
unknown category, and most are told to ignore those without a word.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.fitted import Categories, fitted_categories, fitted_columns, matched
from conceptlens.readers.frames import as_given, is_sparse
from conceptlens.readers.grids import MISSING
from conceptlens.readers.inspection import comes_from


def as_fitted(estimator: Any, batch: Any) -> Any:
    """A batch of rows in the form that the estimator was fitted on."""
    if hasattr(batch, "detach"):
        batch = batch.numpy(force=True)
    columns = fitted_columns(estimator)
    if isinstance(batch, np.ndarray) and batch.shape[1:] == (len(columns or ()),):
        batch = pd.DataFrame(batch, columns=columns).infer_objects()
    if is_sparse(batch):
        return as_given(batch)
    return _fitted_frame(estimator, batch, columns) if isinstance(batch, pd.DataFrame) else batch


def as_argument(estimator: Any, batch: Any) -> Any:
    """Fitted rows as a method takes them. XGBoost's booster needs a matrix of its own."""
    if comes_from(estimator, "xgboost") and not hasattr(estimator, "fit"):
        from xgboost import DMatrix

        return DMatrix(batch, feature_names=estimator.feature_names, enable_categorical=True)
    return batch


def with_fitted_categories(frame: pd.DataFrame, model: Any, *, respell: bool) -> pd.DataFrame:
    """Hold the numbers that ``model`` takes for categories as objects, which are never averaged.

    With ``respell``, replace each value that it does not know, if it knows just one that is alike.
    """
    frame = frame.copy(deep=False)
    for name, known, form in fitted_categories(model, frame):
        column = _respelt(frame[name], known) if respell else frame[name]
        if column.dtype.kind in "iuf":
            column = column.astype(object)
        elif form == "category" and len(known):
            column = column.astype("category")  # So that a single row knows of the others.
        frame[name] = column
    return frame


def unknown_categories(frame: pd.DataFrame, model: Any) -> Iterator[tuple[Any, Any]]:
    """Each column and value that ``model`` was not fitted on, as far as it tells."""
    for name, known, _ in fitted_categories(model, frame):
        if len(known):
            values = frame[name].dropna()
            yield from ((name, value) for value in values[~values.isin(known)] if _likeness(value))


def text_columns(frame: pd.DataFrame) -> list[Any]:
    """The names of the columns that hold text or categories."""
    return [name for name, kind in frame.dtypes.items() if not pd.api.types.is_numeric_dtype(kind)]


def _fitted_frame(estimator: Any, frame: pd.DataFrame, columns: list[Any] | None) -> Any:
    if columns:
        names = matched(columns, frame)
        if None not in names:
            frame = frame[names].set_axis(columns, axis="columns")
    found = fitted_categories(estimator, frame)
    frame = frame.copy(deep=False)
    # Where the members of an ensemble differ, they all take pandas' categories.
    for each in sorted(found, key=lambda each: each.form == "category"):
        frame[each.column] = _typed(frame[each.column], each)
    if columns or not hasattr(estimator, "n_features_in_"):
        # Only the user's own step in a pipeline may need Polars.
        takes_any = hasattr(estimator, "steps") and not any(each.form for each in found)
        return as_given(frame) if takes_any else frame
    has_objects = text_columns(frame) or any(
        form == "label" or getattr(known, "dtype", None) == "O" for _, known, form in found
    )
    if not has_objects:
        array = frame.to_numpy()
        if array.dtype != object:
            return array
    array = frame.astype(object).where(frame.notna(), np.nan).to_numpy()
    return array if has_objects else array.astype(float)


def _typed(column: pd.Series, categories: Categories) -> pd.Series:
    name, known, form = categories
    if form == "category" and len(known):
        return column.astype(object).where(column.isin(known)).astype(pd.CategoricalDtype(known))
    if form == "label" and column.isna().any():
        raise ConceptLensError(
            f"The column {name!r} has a missing value, which CatBoost does not accept in a "
            "categorical column. Fill it in as you did for training."
        )
    if column.dtype == "category" and form in (None, "category"):
        return column
    values = column.astype(object).where(column.notna(), np.nan).infer_objects()
    if values.dtype.kind in "biuf" and (form is not None or values.notna().any()):
        is_whole = form == "label" and values.dtype.kind == "f" and (values % 1 == 0).all()
        return values.astype(int) if is_whole else values
    if form == "category":
        raise ConceptLensError(
            f"XGBoost has not kept the categories of {name!r}, so their codes are unknown. Give "
            "the column pandas' category type as in training; a Parquet file keeps it."
        )
    return column


def _respelt(column: pd.Series, known: Sequence[Any]) -> pd.Series:
    alike = defaultdict(list)
    exact = set(known)
    for category in known:
        alike[_likeness(category)].append(category)
    codes, values = pd.factorize(column, use_na_sentinel=False)
    spelt = []
    for value in values:
        candidates = [] if value in exact else alike[_likeness(value)]
        spelt.append(candidates[0] if len(candidates) == 1 else value)
    if pd.Index(spelt, dtype=object).equals(values.astype(object)):
        return column
    return pd.Series(spelt).take(codes).set_axis(column.index)


def _likeness(value: object) -> str:
    text = "" if pd.isna(value) else str(value).strip()
    if text.isascii() and text.isdigit():  # A code such as 00010 was read as a number.
        return str(int(text))
    # pandas.read_csv, which most models were trained through, takes None for missing.
    return "" if text in MISSING or text == "None" else normalize("NFKC", text).casefold()
