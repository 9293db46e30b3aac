"""Tables of other libraries as pandas holds them, and back again for the model."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, issparse

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.readers.inspection import comes_from

_MOST_DENSE_CELLS = 2**27  # 1 GiB of float64.
# In a DataFrame's attrs, which its rows inherit.
_ORIGIN = "conceptlens_origin"


def as_table(source: Any) -> Any:
    """Another library's frame or column, or a sparse matrix, as a dense one of pandas.

    Anything else comes back as it is, and so does a Hugging Face data set that holds images or
    tensors, or has a transform.
    """
    if issparse(source):
        return _dense(source)
    if comes_from(source, "datasets") and _gives_raw_pixels(source):
        source = source.with_format(None, columns=source.format["columns"])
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
    table = frame.to_pandas().astype(dict.fromkeys(decimals, float))
    table.attrs[_ORIGIN] = str(frame.implementation)
    return table


def is_sparse(table: Any) -> bool:
    """Whether ``table`` holds rows of a sparse matrix."""
    return isinstance(table, pd.DataFrame) and table.attrs.get(_ORIGIN) == "sparse"


def as_given(batch: Any) -> Any:
    """Rows that came from Polars or a sparse matrix, in that form again."""
    if is_sparse(batch):
        return csr_matrix(batch.infer_objects().to_numpy())
    if isinstance(batch, pd.DataFrame) and batch.attrs.get(_ORIGIN) == "polars":
        return nw.dependencies.get_polars().from_pandas(batch)
    return batch


def _gives_raw_pixels(dataset: Any) -> bool:
    """As tensors, its images would skip the model's preprocessing."""
    form = getattr(dataset, "format", None)
    if not isinstance(form, dict) or form.get("type") not in ("torch", "numpy"):
        return False
    return any(type(dataset.features[name]).__name__ == "Image" for name in form["columns"])


def _has_plain_columns(dataset: Any) -> bool:
    form = getattr(dataset, "format", None)
    table_formats = (None, "pandas", "polars", "arrow")
    if not isinstance(form, dict) or form.get("type", "") not in table_formats:
        return False
    kinds = {type(dataset.features[name]).__name__ for name in form["columns"]}
    return kinds <= {"Value", "ClassLabel"}


def _dense(matrix: Any) -> pd.DataFrame:
    rows, columns = (1, *matrix.shape)[-2:]
    if rows * columns > _MOST_DENSE_CELLS:
        raise ConceptLensError(
            f"The sparse matrix of {rows:,} rows and {columns:,} columns is too large to make "
            f"dense. Give fewer rows, as matrix[:{max(_MOST_DENSE_CELLS // columns, 1)}]."
        )
    values = matrix.astype(np.result_type(matrix.dtype, np.float32)).toarray().reshape(rows, -1)
    table = pd.DataFrame(values, columns=[f"x{k}" for k in range(columns)], copy=False)
    table.attrs[_ORIGIN] = "sparse"
    return table
