"""Reference data read and summarised once, for a call that builds many maskers."""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.arrays import check_finite
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.moments import RunningMoments
from conceptlens.core.notes import note_doubt
from conceptlens.core.seeding import generator
from conceptlens.core.text import listed
from conceptlens.inputs.decoding import as_array, as_path
from conceptlens.inputs.masking.baselines import Tau
from conceptlens.inputs.masking.players import short_text
from conceptlens.inputs.sets import sources
from conceptlens.inputs.sets.labels import without_labels
from conceptlens.network.batches import is_array, leaves
from conceptlens.network.network import Network
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.fitted import takes_categories
from conceptlens.readers.headers import fold
from conceptlens.readers.images import list_images
from conceptlens.readers.inspection import takes_ids

_MOST_STACKED_VALUES = 2**22  # 32 MiB of float64.
_RARE_SHARE = 0.05  # See ``rare_means``.
_FEWEST_JUDGED_ROWS = 20  # With fewer, that share is less than one row.
# A large table is judged on a sample. On this many rows the share has a standard error of 0.5%,
_MOST_JUDGED_ROWS = 2000
# and on this many, to which a very wide table is cut, of 2%.
_FEWEST_SAMPLED_ROWS = 100


def loaded(reference: Any, x: Any, network: Network, *, whole: bool) -> Any:
    """A folder, list or loader of inputs like ``x`` as one array; anything else as it is."""
    reference = sources.as_frame(network, reference)
    x = sources.one_example(network, x)
    is_whole = isinstance(x, str | tuple | dict | pd.Series | pd.DataFrame)
    if reference is None or is_whole or isinstance(reference, pd.DataFrame | np.ndarray):
        return reference
    return stack_reference(
        reference, network, as_array(x, network.bundle, "input").ndim, whole=whole
    )


def stack_reference(reference: Any, network: Network, axes: int, *, whole: bool) -> np.ndarray:
    """A set of inputs in any form, each with ``axes`` axes, as one array.

    Unless it is needed ``whole``, a large set becomes the two rows μ − σ and μ + σ, which have its
    mean and population deviation. It is then never all in memory.
    """
    whole = whole or takes_ids(network.module)
    kept: list[np.ndarray] = []
    moments = RunningMoments()
    shapes = set()
    values = 0
    for batch in _batches(reference, network, axes):
        shapes.add(batch.shape[1:])
        if len(shapes) > 1:
            break
        kept.append(batch)
        values += batch.size
        while kept and values > _MOST_STACKED_VALUES and not whole:
            check_finite(f"the reference from input {moments.count:,} on", kept[0])
            moments.add(kept.pop(0))
    if len(shapes) != 1:
        raise ConceptLensError(
            "The reference is empty, or its inputs differ in shape. Give inputs of one shape."
        )
    if moments.count:
        return np.stack([moments.mean - moments.deviation, moments.mean + moments.deviation])
    return np.concatenate(kept)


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
    if reference.ndim == 3:
        return reference
    numbers = reference.astype(int) if reference.dtype == bool else reference
    return mode(numbers, axis=0, keepdims=True).mode


def rare_means(reference: Any) -> frozenset[str | int]:
    """The columns whose mean hardly occurs, by position and by folded name.

    Under 5% of such a column lies within half its median distance from the mean. A bell curve
    has 26% there, a column of mostly zeros or of two values none.
    """
    is_table = isinstance(reference, pd.DataFrame | np.ndarray) and reference.ndim == 2
    if not is_table or len(reference) < _FEWEST_JUDGED_ROWS:
        return frozenset()
    table = pd.DataFrame(reference, copy=False)
    places = np.flatnonzero([kind.kind in "iuf" for kind in table.dtypes])
    count = np.clip(
        _MOST_STACKED_VALUES // max(len(places), 1), _FEWEST_SAMPLED_ROWS, _MOST_JUDGED_ROWS
    )
    rows = generator(0, "judged rows").permutation(len(table))[:count]
    numbers = table.iloc[rows, places].astype(float)
    distances = (numbers - table.iloc[:, places].mean().to_numpy(float, na_value=np.nan)).abs()
    near = distances.le(distances.median().to_numpy() / 2).sum()
    is_rare = (near < _RARE_SHARE * numbers.count()) & (numbers.min() < numbers.max())
    rare = places[is_rare.to_numpy()].tolist()
    names = map(fold, table.columns[rare]) if isinstance(reference, pd.DataFrame) else ()
    return frozenset([*rare, *names])


def note_rare_means(
    means: Mapping[int, tuple[Any, Any]], reference: Any, known: frozenset[str | int] | None
) -> None:
    """Note any mean that hardly occurs. ``means`` gives a name and a mean by column position."""
    rare = rare_means(reference) if known is None else known
    has_names = isinstance(reference, pd.DataFrame) and any(isinstance(k, str) for k in rare)
    found = [
        f"“{name}” ({short_text(mean)})"
        for k, (name, mean) in means.items()
        if (fold(name) if has_names else k) in rare
    ]
    if found:
        note_doubt(
            f"The mean is a value that hardly occurs in {listed(found)}, so effects there are "
            "measured against a row unlike any real one, and their signs can mislead. Use "
            'baseline="average" (--baseline average) to measure them against real rows.'
        )


def _batches(reference: Any, network: Network, axes: int) -> Iterator[np.ndarray]:
    """Unlike ``Examples``, this knows the axes of one input, and keeps nothing that it has read."""
    if isinstance(reference, tuple) and reference and getattr(reference[0], "ndim", 0) > axes:
        are_chunks = len({np.shape(part)[1:] for part in reference}) == 1
        if are_chunks and len(reference) == 2:
            raise ConceptLensError(
                "The reference is a tuple of two arrays of one shape, which could be inputs and "
                "their targets, or two sets of inputs. Give the inputs alone, in one array."
            )
        reference = reference if are_chunks else reference[0]
    if isinstance(reference, str | os.PathLike):
        reference = list_images(reference)
    if is_array(reference) or isinstance(reference, pd.DataFrame | pd.Series):
        array = np.atleast_1d(as_array(reference, network.bundle, "reference"))
        yield from np.array_split(array, 1 + min(array.size // _MOST_STACKED_VALUES, len(array)))
        return
    if not isinstance(reference, Iterable) and not hasattr(reference, "__getitem__"):
        raise ConceptLensError(
            f"The reference is a {type(reference).__name__}. Give a set of typical inputs, "
            "or give a single value as baseline=."
        )
    for item in reference:
        if isinstance(item, Mapping):
            item = leaves(without_labels(network, item, batched=False))[0]
        elif isinstance(item, tuple | list) and not isinstance(item[0], Number):
            item = item[0]
        array = as_array(as_path(network, item), network.bundle, "reference")
        yield array if array.ndim > axes else array[None]


def _of_column(known: pd.Series, kind: str | Tau) -> Any:
    is_quantity = known.dtype.kind in "iuf"
    if known.empty or (is_quantity and np.isinf(known).any()):
        return ()
    if is_quantity and kind != "mode":
        return _moments(known.to_numpy(dtype=np.float64), kind)
    rows = 2 if isinstance(kind, Tau) else 1
    return known.mode().iloc[[0] * rows].reset_index(drop=True)


def _moments(values: np.ndarray, kind: str | Tau) -> np.ndarray:
    mean = values.mean(axis=0, keepdims=True)
    if not isinstance(kind, Tau):
        return np.asarray(mean)
    deviation = values.std(axis=0)
    return np.concatenate([mean - deviation, mean + deviation])
