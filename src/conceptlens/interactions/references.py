"""Reference data read and summarised once, for a call that builds many maskers."""

import os
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.inputs.baselines import Tau
from conceptlens.interactions.conversion import as_array, stack_reference
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.categories import with_fitted_categories
from conceptlens.readers.fitted import takes_categories
from conceptlens.readers.frames import as_table
from conceptlens.readers.inspection import takes_ids
from conceptlens.readers.tables import is_table_file, read_table


def opened(source: Any, bundle: ModelBundle) -> Any:
    """A table's file as a DataFrame, and a table's categories marked as such."""
    if isinstance(source := as_table(source), pd.DataFrame):
        return with_fitted_categories(source, bundle.model, respell=False)
    is_file = isinstance(source, str | os.PathLike) and is_table_file(source)
    return read_table(source, model=bundle.model) if is_file else source


def loaded(reference: Any, x: Any, bundle: ModelBundle, *, whole: bool) -> Any:
    """A folder, list or loader of inputs like ``x`` as one array; anything else as it is."""
    reference = opened(reference, bundle)
    is_whole = isinstance(x, str | tuple | dict | pd.Series | pd.DataFrame)
    if reference is None or is_whole or isinstance(reference, pd.DataFrame | np.ndarray):
        return reference
    return stack_reference(reference, bundle, as_array(x, bundle, "input").ndim, whole=whole)


def condensed(reference: Any, x: Any, bundle: ModelBundle, baseline: Any) -> Any:
    """One or two rows that give the same ``baseline`` as all of ``reference``.

    The rows μ − σ and μ + σ have mean μ and population deviation σ. A reference that a masker
    would refuse is left as it is, for the masker to say why.
    """
    kind = "mean" if baseline is None and not takes_ids(bundle.model) else baseline
    if not (isinstance(kind, Tau) or (isinstance(kind, str) and kind in ("mean", "mode"))):
        return reference
    # A Series takes its columns' types from the whole reference.
    if isinstance(reference, pd.DataFrame) and not isinstance(x, pd.Series):
        columns = {name: _of_column(column.dropna(), kind) for name, column in reference.items()}
        is_sound = len(columns) == reference.shape[1] and all(map(len, columns.values()))
        return pd.DataFrame(columns).__finalize__(reference) if is_sound else reference
    if not isinstance(reference, np.ndarray) or reference.dtype.kind not in "biuf":
        return reference
    if reference.ndim == 2 and takes_categories(bundle.model, reference.shape[1]):
        return reference
    if not reference.size or not np.isfinite(reference).all():
        return reference
    if kind != "mode":
        return _moments(reference.astype(np.float64), kind)
    from scipy.stats import mode

    # The mode of a cloud is over all its points, which the modes of each point do not give.
    return reference if reference.ndim == 3 else mode(1 * reference, axis=0, keepdims=True).mode


def _of_column(known: pd.Series, kind: str | Tau) -> Any:
    is_quantity = known.dtype.kind in "iuf"
    if known.empty or (is_quantity and np.isinf(known).any()):
        return ()
    if is_quantity and kind != "mode":
        return _moments(known.to_numpy(dtype=np.float64), kind)
    return known.mode().iloc[[0] * (1 + isinstance(kind, Tau))].reset_index(drop=True)


def _moments(values: np.ndarray, kind: str | Tau) -> np.ndarray:
    mean = values.mean(axis=0, keepdims=True)
    if not isinstance(kind, Tau):
        return np.asarray(mean)
    deviation = values.std(axis=0)
    return np.concatenate([mean - deviation, mean + deviation])
