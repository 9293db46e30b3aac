"""What a fitted estimator takes: its columns, and which of them hold categories.

It reads scikit-learn, XGBoost, LightGBM and CatBoost, also within pipelines and wrappers.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import pandas as pd

from conceptlens.readers.headers import fold
from conceptlens.readers.inspection import comes_from, estimator_of

# The attributes under which scikit-learn's wrappers and ensembles keep what they fitted.
_INNER = ("best_estimator_", "_preprocessor", "regressor_", "estimator_", "estimator")
_SEVERAL = ("calibrated_classifiers_", "estimators_", "transformer_list")


class Categories(NamedTuple):
    """A column that a model takes for categories.

    Attributes:
        known: the values that it was fitted on, in the order of their codes, if it keeps them.
        form: what it needs: pandas' ``category`` type, numbers, or integers and text.
    """

    column: Any
    known: Sequence[Any] = ()
    form: Literal["category", "number", "label"] | None = None


def fitted_columns(model: Any) -> list[Any] | None:
    """The columns that an estimator was fitted on, in order, if it had their names."""
    estimator = estimator_of(model)
    if estimator is not None:
        model = estimator
    steps = getattr(model, "steps", None)
    if steps:
        return fitted_columns(next((step for _, step in steps if hasattr(step, "fit")), None))
    found = filter(None, [_own_columns(model), *map(fitted_columns, _parts(model))])
    # An ensemble repeats the names of its first member, and LightGBM replaces their spaces.
    return max(found, key=lambda names: (len(names), " " in "".join(map(str, names))), default=None)


def fitted_categories(model: Any, frame: pd.DataFrame) -> list[Categories]:
    """The columns of ``frame`` that ``model`` takes for categories. Others may stand among them."""
    estimator = estimator_of(model)
    if estimator is None or not frame.columns.is_unique:
        return []
    fitted = fitted_columns(estimator)
    names = list(frame.columns) if fitted is None else matched(fitted, frame)
    return list(_within(estimator, names, frame))


def takes_categories(model: Any, width: int) -> bool:
    """Whether ``model`` takes any of an array's ``width`` columns for categories."""
    columns = fitted_columns(model) or range(width)
    return bool(fitted_categories(model, pd.DataFrame(columns=columns, dtype=float)))


def has_xgboost(model: Any) -> bool:
    """Whether XGBoost is within ``model``. It alone takes a sparse row's zeros for missing."""
    return comes_from(model, "xgboost") or any(has_xgboost(part) for part, _ in _members(model, []))


def _own_columns(model: Any) -> list[Any] | None:
    booster = _booster(model)
    if comes_from(model, "catboost"):
        names = model.feature_names_
    elif booster is not None:
        is_xgboost = comes_from(booster, "xgboost")
        names = booster.feature_names if is_xgboost else booster.feature_name()
    else:
        return list(getattr(model, "feature_names_in_", ()))
    is_numbered = all(name in (str(k), f"Column_{k}") for k, name in enumerate(names or ()))
    return None if is_numbered else list(names)


def _booster(model: Any) -> Any:
    if comes_from(model, "xgboost") or comes_from(model, "lightgbm"):
        return getattr(model, "_Booster", None) if hasattr(model, "fit") else model
    return None


def _parts(model: Any) -> list[Any]:
    """The members of a wrapper or an ensemble, which are given its columns."""
    if not hasattr(model, "get_params") and not hasattr(model, "calibrators"):
        return []
    parts = [vars(model).get(name) for name in _INNER]
    for name in _SEVERAL:
        several = vars(model).get(name)
        if isinstance(several, list):
            parts += [each[1] if isinstance(each, tuple) else each for each in several]
    # A forest's hundreds of trees hold no encoder.
    return [each for each in parts if each is not None and not hasattr(each, "tree_")]


def matched(fitted: Sequence[Any], frame: pd.DataFrame) -> list[Hashable]:
    """The frame's name for each of a model's columns, or None."""
    if set(fitted) <= set(frame.columns):
        return list(fitted)
    alike = {fold(name): name for name in frame.columns}
    return [name if name in frame else alike.get(fold(name)) for name in fitted]


def _within(model: Any, names: list[Hashable], frame: pd.DataFrame) -> Iterator[Categories]:
    """``names`` has, for each column that ``model`` gets, the frame's that it equals, or None."""
    for part, given in _members(model, names):
        yield from _within(part, given, frame)
    width = _width(model)
    if not width:
        return
    if len(names) != width:
        names = [None] * width
    for place, known, form in _own_categories(model, names, frame):
        if names[place] is not None:
            yield Categories(names[place], known, form)
            continue
        own = _own_columns(model)
        if not own:
            continue
        # Another step came first. It has kept a column whose name and codes are the same.
        (name,) = matched([own[place]], frame)
        if name is not None and frame[name].dtype.kind in "iuf":
            values = frame[name].dropna()
            are_codes = values.isin(known) if len(known) else values % 1 == 0
            if are_codes.all():
                yield Categories(name)


def _members(model: Any, names: list[Hashable]) -> Iterator[tuple[Any, list[Hashable]]]:
    """Each step or part of ``model``, with the columns that it gets."""
    yield from ((part, names) for part in _parts(model))
    for key, part, _ in getattr(model, "transformers_", ()):
        places = model._transformer_to_input_indices[key]
        yield part, [names[k] for k in places] if len(names) == model.n_features_in_ else []
    for _, step in getattr(model, "steps", ()):
        yield step, names
        names = _passed_on(step, names)


def _passed_on(step: Any, names: list[Hashable]) -> list[Hashable]:
    """``names`` after a step. Of those that act, only an imputer keeps a column's values."""
    is_idle = step in ("passthrough", None) or getattr(step, "func", step) is None
    if is_idle or hasattr(step, "statistics_"):
        return names
    passed: list[Hashable] = []
    places = getattr(step, "output_indices_", {}).values()
    for (part, given), place in zip(_members(step, names), places, strict=False):
        kept = _passed_on(part, given)
        width = place.stop - place.start
        passed += kept if len(kept) == width else [None] * width
    return passed


def _width(model: Any) -> int:
    """The columns that a fitted encoder or booster takes; 0 for anything else."""
    booster = _booster(model)
    if booster is not None:
        return booster.num_features() if comes_from(booster, "xgboost") else booster.num_feature()
    if comes_from(model, "catboost"):
        return len(model.feature_names_ or ())
    return len(getattr(model, "categories_", ()))


def _own_categories(model: Any, names: list[Hashable], frame: pd.DataFrame) -> list[Categories]:
    """The categories of an encoder or a booster, with positions for columns."""
    if hasattr(model, "categories_"):
        return [Categories(*each) for each in enumerate(model.categories_)]
    typed = set(frame.select_dtypes("category").columns)
    # A booster would read the codes of such a column where it was fitted on the values.
    found = [Categories(k, (), "number") for k, name in enumerate(names) if name in typed]
    booster = _booster(model)
    if booster is None:
        places = model.get_cat_feature_indices() + model.get_text_feature_indices()
        found += [Categories(k, (), "label") for k in places]
    else:
        read = _of_xgboost if comes_from(booster, "xgboost") else _of_lightgbm
        found += read(booster, names, frame)
    return list({each.column: each for each in found}.values())


def _of_xgboost(booster: Any, names: list[Hashable], frame: pd.DataFrame) -> Iterator[Categories]:
    places = [k for k, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    stored: Any = [None] * len(names)
    with suppress(AttributeError, ImportError):  # It keeps them from 3.1 on, and needs PyArrow.
        if places:
            stored = [each for _, each in booster.get_categories(True).to_arrow()]
    for k in places:
        known: Any = ()
        if stored[k] is not None and stored[k].type != "string":
            known = pd.Index(stored[k].to_numpy())
        elif stored[k] is not None:
            column = None if names[k] is None else frame[names[k]]
            known = _xgboost_texts(stored[k].cast("binary").to_pylist(), column)
        # Types that were declared, as "q" and "c", go with codes and not with pandas' categories.
        is_declared = stored[k] is None and "q" in booster.feature_types
        yield Categories(k, known, "number" if is_declared else "category")


def _xgboost_texts(parts: list[bytes], column: pd.Series | None) -> Any:
    """The categories that XGBoost has stored as ``parts``, or none if they cannot be recovered.

    It keeps one byte for each letter, and so loses the end of any text that is not ASCII. What is
    left tells whether ``column`` has all of the categories, in the same order.
    """
    if not parts:
        return ()
    text = b"".join(parts)
    if text.isascii():
        return pd.Index([part.decode() for part in parts])
    if column is None:
        return ()
    seen = column.astype("category").cat.categories.astype(str)
    is_alike = list(map(len, seen)) == list(map(len, parts))
    is_alike = is_alike or [each.encode() for each in seen] == parts
    return seen if is_alike and "".join(seen).encode().startswith(text) else ()


def _of_lightgbm(booster: Any, names: list[Hashable], frame: pd.DataFrame) -> Iterator[Categories]:
    """It notes where its categories are, and lists those of pandas' type without their columns."""
    aliases = ("categorical_", "cat_feature", "cat_column")
    noted = [value for key, value in booster.params.items() if key.startswith(aliases)]
    places = set(map(int, re.findall(r"\b\d+\b", str(noted[-1:])))) & set(range(len(names)))
    yield from (Categories(k, (), "number") for k in places)
    lists = booster.pandas_categorical or []
    typed = set(frame.select_dtypes(exclude=["number", "bool"])) if lists else ()
    candidates = places | {k for k, name in enumerate(names) if name in typed}

    def likelihood(k: int) -> tuple[bool, float]:
        values = set(frame[names[k]].astype("category").cat.categories)
        overlap = max(len(values & set(known)) / len(values | set(known)) for known in lists)
        return any(isinstance(value, str) for value in values), overlap

    if len(candidates) > len(lists) and None not in [names[k] for k in candidates]:
        candidates = set(sorted(candidates, key=likelihood)[-len(lists) :]) if lists else set()
    if len(candidates) == len(lists):
        for k, known in zip(sorted(candidates), lists, strict=True):
            yield Categories(k, known, "category")
