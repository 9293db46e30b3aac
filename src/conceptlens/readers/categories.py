"""A table's categories, spelt as a fitted scikit-learn or LightGBM model knows them.

An encoder fitted on ``" Private"`` or ``"?"`` would take the tidied ``"Private"`` or NaN for an
unknown category, and most are told to ignore those without a word.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from conceptlens.readers.cells import MISSING
from conceptlens.readers.headers import fold

# The attributes under which scikit-learn's wrappers and ensembles keep what they fitted.
_INNER = ("best_estimator_", "_preprocessor", "regressor_", "estimator_", "estimator")
_SEVERAL = ("calibrated_classifiers_", "estimators_", "transformers_", "transformer_list")


def fitted_columns(model: Any) -> list[Any] | None:
    """The columns that an estimator was fitted on, in order, if it had their names."""
    names = getattr(model, "feature_names_in_", None)
    if names is None and hasattr(model, "pandas_categorical"):  # A LightGBM Booster.
        names = model.feature_name()
        return None if names[0] == "Column_0" else names
    return None if names is None else list(names)


def as_fitted(estimator: Any, batch: Any) -> Any:
    """A batch of rows in the form that the estimator was fitted on."""
    if hasattr(batch, "detach"):
        batch = batch.numpy(force=True)
    if isinstance(batch, pd.DataFrame) and lightgbm_categories(estimator):
        # It takes text only as categories, and maps those to the ones it was trained on.
        batch = batch.astype(dict.fromkeys(text_columns(batch), "category"))
    columns = fitted_columns(estimator)
    unnamed = columns is None and hasattr(estimator, "n_features_in_")
    if unnamed and isinstance(batch, pd.DataFrame):
        return batch.to_numpy()
    if columns is not None and isinstance(batch, np.ndarray) and batch.ndim == 2:
        return pd.DataFrame(batch, columns=columns) if batch.shape[1] == len(columns) else batch
    return batch


def with_fitted_categories(frame: pd.DataFrame, model: Any, *, respell: bool) -> pd.DataFrame:
    """Mark the numbers that ``model`` takes for categories, so that none is ever averaged.

    With ``respell``, replace each value that it does not know, if it knows just one that is alike.
    """
    frame = frame.copy(deep=False)
    for name, known in (*_fitted_categories(model, []), *_of_lightgbm(model, frame)):
        columns = [name] if name in frame else [c for c in frame if fold(c) == fold(name)]
        if len(columns) == 1 and isinstance(column := frame[columns[0]], pd.Series):
            column = _respelt(column, known) if respell else column
            is_code = pd.api.types.is_numeric_dtype(column)
            frame[columns[0]] = column.astype("category") if is_code else column
    return frame


def lightgbm_categories(model: Any) -> list[list[Any]]:
    """The categories of each categorical column that a LightGBM model was trained on, in order."""
    return getattr(_booster(model), "pandas_categorical", None) or []


def text_columns(frame: pd.DataFrame) -> list[Any]:
    """The names of the columns that hold text or categories."""
    return [name for name, kind in frame.dtypes.items() if not pd.api.types.is_numeric_dtype(kind)]


def _booster(model: Any) -> Any:
    return getattr(model, "booster_", model)


def _of_lightgbm(model: Any, frame: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Its categories have no names. They go to the positions that it noted, or else to text."""
    if not (known := lightgbm_categories(model)) or not (columns := fitted_columns(model)):
        return
    settings = _booster(model).params
    places = settings.get("categorical_column") or settings.get("categorical_feature") or ()
    names = [name for place, name in enumerate(columns) if place in list(places)]
    if len(names) != len(known):
        texts = set(map(fold, text_columns(frame)))
        names = [name for name in columns if fold(name) in texts]
        known = [each for each in known if any(isinstance(value, str) for value in each)]
    if len(names) == len(known):
        yield from zip(names, (np.array(each, dtype=object) for each in known), strict=True)


def _respelt(column: pd.Series, known: np.ndarray) -> pd.Series:
    alike, exact = defaultdict(list), set(known)
    for category in known:
        alike[_likeness(category)].append(category)
    codes, values = pd.factorize(column, use_na_sentinel=False)
    spelt = [
        alike[_likeness(value)][0]
        if value not in exact and len(alike[_likeness(value)]) == 1
        else value
        for value in values
    ]
    if pd.Index(spelt, dtype=object).equals(values.astype(object)):
        return column
    return pd.Series(spelt).take(codes).set_axis(column.index)


def _likeness(value: object) -> str:
    text = "" if pd.isna(value) else str(value).strip()
    if text.isascii() and text.isdigit():  # A code such as 00010 was read as a number.
        return str(int(text))
    # pandas.read_csv, which most models were trained through, takes None for missing.
    return "" if text in MISSING or text == "None" else normalize("NFKC", text).casefold()


def _fitted_categories(model: Any, names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Each column that reaches an encoder within ``model``, with the categories that it saw."""
    names = list(getattr(model, "feature_names_in_", names))
    if hasattr(model, "categories_"):
        if len(names) == len(model.categories_):
            yield from zip(names, model.categories_, strict=True)
    elif steps := getattr(model, "steps", None):
        for _, step in steps:
            yield from _fitted_categories(step, names)
            # Only an imputer passes a column on with its values as they were.
            if not hasattr(step, "statistics_"):
                break
    elif hasattr(model, "get_params") or hasattr(model, "calibrators"):
        # The parts of a ColumnTransformer take only some of its columns.
        passed = [] if hasattr(model, "transformers_") else names
        for part in _parts(model):
            yield from _fitted_categories(part, passed)


def _parts(model: Any) -> list[Any]:
    parts = [vars(model).get(name) for name in _INNER]
    for name in _SEVERAL:
        if isinstance(several := vars(model).get(name), list):
            parts += [each[1] if isinstance(each, tuple) else each for each in several]
    # A forest's hundreds of trees hold no encoder.
    return [each for each in parts if each is not None and not hasattr(each, "tree_")]
