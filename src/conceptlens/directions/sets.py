"""The forms in which concepts are given."""

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.text import unique_names
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.layers.naming import find_layers
from conceptlens.network.batches import is_array, pick
from conceptlens.network.network import Network
from conceptlens.readers.frames import as_table
from conceptlens.readers.tables import read_table

_MOST_LABELS = 100


def concepts_by_label(examples: Any, labels: Any) -> dict[str, Any]:
    """Group examples by a label, as the ``concepts`` of ``tcav``.

    Args:
        examples: a DataFrame or a table's file; or a tensor, an array or a list.
        labels: the name of a column of the table, or one label for each example. A column of
            booleans, or of 0 and 1, makes one concept; any other makes one for each value.
    """
    examples, labels = as_table(examples), as_table(labels)
    if isinstance(examples, str | os.PathLike):
        examples = read_table(examples)
    if isinstance(labels, str):
        columns = list(getattr(examples, "columns", ()))
        if labels not in columns:
            hint = suggest(labels, columns) if columns else "Give one label for each example."
            raise ConceptLensError(f"The examples have no column {labels!r}. {hint}")
        labels = examples[labels]
    labels = pd.Series(labels.tolist() if is_array(labels) else labels)
    values = labels.dropna().unique().tolist()
    if len(labels) != len(examples) or not 0 < len(values) <= _MOST_LABELS:
        raise ConceptLensError(
            f"There are {len(labels):,} labels with {len(values):,} distinct values for "
            f"{len(examples):,} examples. Give one label each, with at most {_MOST_LABELS} values."
        )
    names: dict[Hashable, str] = {value: str(value) for value in sorted(values, key=str)}
    if labels.name is not None:
        names = {value: f"{labels.name}={value}" for value in names}
        names = {1: str(labels.name)} if set(values) == {0, 1} else names
    groups = {}
    for value, name in names.items():
        rows: Any = np.flatnonzero(labels.eq(value).to_numpy(dtype=bool, na_value=False))
        has_axis = hasattr(examples, "shape")
        groups[name] = pick(examples, rows) if has_axis else [examples[row] for row in rows]
    return groups


def named_paths(paths: list[Any]) -> dict[str, Any]:
    """Each folder or file under its own name."""
    places = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (Links keep their name.)
    names = unique_names(place.name if place.is_dir() else place.stem for place in places)
    return dict(zip(names, paths, strict=True))


def concept_sets(inputs: Examples, concepts: Any, seed: int) -> dict[str, Examples]:
    """Each concept's examples, checked before any of them is run."""
    concepts = [concepts] if isinstance(concepts, str | os.PathLike) else concepts
    if isinstance(concepts, list | tuple) and all(
        isinstance(each, str | os.PathLike) for each in concepts
    ):
        concepts = named_paths(list(concepts))
    if not isinstance(concepts, Mapping) or not concepts:
        raise ConceptLensError(
            'No concept was named. Give concepts={"striped": examples}, or a list of folders.'
        )
    sets = {}
    for name, source in zip(unique_names(concepts), concepts.values(), strict=True):
        sets[name] = Examples(
            inputs.network, source, name=f"the concept {name!r}", columns=inputs.columns, seed=seed
        )
        if len(sets[name]) < 2:
            raise ConceptLensError(
                f"The concept {name!r} has one example, so its CAV cannot be checked. "
                "Give at least 2; about 50 work well."
            )
    return sets


def given_directions(network: Network, concepts: Any, layers: Any) -> dict[str, Concepts]:
    """The directions by layer, if ``concepts`` holds directions rather than examples."""
    parts = list(concepts.values()) if isinstance(concepts, Mapping) else concepts
    parts = parts if isinstance(parts, list | tuple) else [parts]
    if not any(isinstance(part, Concepts) for part in parts):
        return {}
    given = {part.layer: part for part in parts if isinstance(part, Concepts)}
    if len(given) != len(parts) or len({tuple(part.names) for part in parts}) > 1:
        raise ConceptLensError(
            "Give one Concepts for each layer, all with the same names, and no examples among them."
        )
    wanted = list(given) if layers is None else [each.name for each in find_layers(network, layers)]
    if missing := [layer for layer in wanted if layer not in given]:
        raise ConceptLensError(
            f"The directions lie in {', '.join(map(repr, given))}, not in {missing[0]!r}. "
            "Leave out layers, or give examples to fit new CAVs."
        )
    return {layer: given[layer] for layer in wanted}
