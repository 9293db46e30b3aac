"""Numbers and labels in the forms that people hold them, as checked NumPy arrays."""

from typing import TYPE_CHECKING, Any

import numpy as np

from conceptlens.core.errors import ConceptLensError

if TYPE_CHECKING:
    import pandas as pd


def to_numpy(values: Any) -> np.ndarray:
    """An array from a list, an array or a tensor on any device. It may share their memory."""
    if hasattr(values, "detach"):  # A tensor, perhaps in a type that NumPy lacks.
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy(force=True)
    return np.asarray(values)


def finite_numbers(what: str, values: Any) -> np.ndarray:
    """A float64 copy of ``values``, which messages call ``what``."""
    try:
        numbers = np.array(to_numpy(values), dtype=np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConceptLensError(
            f"Cannot read {what} as an array of numbers. Give numbers, in rows of equal length."
        ) from error
    check_finite(what, numbers)
    return numbers


def check_finite(what: str, values: np.ndarray) -> None:
    """Refuse an array that holds NaN or infinity, and say where."""
    if not np.isfinite(values).all():
        place = tuple(map(int, np.argwhere(~np.isfinite(np.atleast_1d(values)))[0]))
        raise ConceptLensError(
            f"There is NaN or infinity in {what}, first at index {place}. Fill it in, or remove it."
        )


def column_of(what: str, values: Any, count: int) -> "pd.Series":
    """A number or a name for each input, or a gap. Every reader of labels starts here."""
    import pandas as pd

    if isinstance(values, pd.Series):
        values = values.astype(object)  # Or a gap would turn pandas' whole numbers into floats.
    column = to_numpy(values) if hasattr(values, "dtype") else np.array(values, dtype=object)
    if column.shape not in ((count,), (count, 1)):
        raise ConceptLensError(
            f"The {what} have shape {column.shape}. Give one for each of the {count:,} inputs."
        )
    return pd.Series(column.ravel()).infer_objects()


def one_each(what: str, values: Any, count: int) -> np.ndarray:
    """``(count,)``: a number or a name for each input, with none missing."""
    series = column_of(what, values, count)
    missing = series.isna() | series.isin([np.inf, -np.inf])
    if missing.any():
        raise ConceptLensError(
            f"In the {what}, the value for input {missing.argmax()} is missing or infinite. "
            "Fill it in, or remove the input."
        )
    return np.asarray(series.to_numpy())


def is_continuous(labels: np.ndarray) -> bool:
    """Whether the labels are quantities. Whole numbers and text are classes."""
    return labels.dtype.kind == "f" and bool((labels % 1).any())


def class_labels(labels: Any, count: int) -> list[Any]:
    """One label an example. Whole floats, as a table's column gives them, become indices."""
    given = one_each("labels", labels, count).tolist()
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in given]
