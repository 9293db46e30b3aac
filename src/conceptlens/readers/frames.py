"""Tables held by other libraries, as pandas and NumPy hold them."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.readers.inspection import comes_from

_MOST_DENSE_CELLS = 2**27


def as_table(source: Any) -> Any:
    """Another library's frame or column in pandas, and a sparse matrix as a dense array.

    Anything else comes back as it is, and so does a Hugging Face data set that holds pictures or
    tensors, or has a transform.
    """
    if issparse(source):
        return _dense(source)
    if comes_from(source, "datasets") and _has_plain_columns(source):
        source = source.select_columns(source.format["columns"]).with_format("arrow")[:]
    if comes_from(source, "pandas"):
        return source
    frame = nw.from_native(source, pass_through=True, allow_series=True)
    if frame is source:
        return source
    import_extra("pyarrow", extra="tables", purpose=f"Reading a {type(source).__name__}")
    if isinstance(frame, nw.Series):
        return frame.to_pandas().rename(frame.name or None)
    frame = frame.lazy().collect()
    decimals = [name for name, kind in frame.schema.items() if kind == nw.Decimal]
    return frame.to_pandas().astype(dict.fromkeys(decimals, float))


def _has_plain_columns(dataset: Any) -> bool:
    form = getattr(dataset, "format", None)
    if not isinstance(form, dict) or form.get("type", "") not in (
        None,
        "pandas",
        "polars",
        "arrow",
    ):
        return False
    kinds = {type(dataset.features[name]).__name__ for name in form["columns"]}
    return kinds <= {"Value", "ClassLabel"}


def _dense(matrix: Any) -> np.ndarray:
    if np.prod(matrix.shape) > _MOST_DENSE_CELLS:
        rows, columns = matrix.shape
        raise ConceptLensError(
            f"The sparse matrix of {rows:,} rows and {columns:,} columns is too large to fill in. "
            f"Give fewer rows, as matrix[:{max(_MOST_DENSE_CELLS // columns, 1)}]."
        )
    return np.asarray(matrix.toarray())
