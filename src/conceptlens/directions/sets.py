"""The forms in which inputs and concepts are given."""

import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conceptlens.core.arrays import column_of
from conceptlens.core.errors import ConceptLensError, check_count, suggest
from conceptlens.core.files import PathLike
from conceptlens.core.text import unique_names
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.sets.columns import column_named
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.naming import find_layers, module_of
from conceptlens.network.batches import pick
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model
from conceptlens.readers.frames import as_table
from conceptlens.readers.tables import read_table

# Sets of examples by name, or the folders and files that hold them.
ConceptSets = Mapping[str, Inputs] | Sequence[PathLike] | PathLike
# Those, or directions: of one layer, or of several.
ConceptsLike = ConceptSets | Concepts | Sequence[Concepts] | Mapping[str, Concepts]

# A column with more values is likelier to hold identifiers or measurements than concepts.
_MOST_LABELS = 100


def open_inputs(
    model: Model,
    inputs: Inputs,
    tokenizer: Tokenizer | None,
    batch_size: int | None,
    seed: int = 0,
    *,
    labelled: bool = False,
    labels: Any = None,
    name: str = "the inputs",
) -> Examples:
    """The inputs of a public call, for a model whose layers can be read, with any ``labels``."""
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    module_of(network)
    seed = check_count("seed", seed, least=0)
    if labels is not None:
        return Examples.with_labels(network, inputs, labels, name=name, seed=seed)
    return Examples(network, inputs, name=name, seed=seed, labelled=labelled)


def beside(
    inputs: Examples, source: Inputs, name: str, seed: int, *, labelled: bool = False
) -> Examples:
    """Another set for the same model. A table is cut to the columns of the ``inputs``."""
    return Examples(
        inputs.network,
        source,
        name=name,
        columns=inputs.columns,
        seed=seed,
        labelled=labelled,
        texts=inputs.kind in ("text", "pair"),
    )


def concepts_by_label(examples: Inputs, labels: str | ArrayLike) -> dict[str, Inputs]:
    """Group examples by a label, as the ``concepts`` of ``tcav``.

    Args:
        examples: a DataFrame or a table's file; or a tensor, an array or a list.
        labels: the name of a column of the table, or one label for each example. A column of
            booleans, or of 0 and 1, makes one concept; any other makes one for each value.

    Examples:
        >>> sentences = ["so good", "awful", "lovely"]
        >>> cl.concepts_by_label(sentences, ["praise", "blame", "praise"])
        {'blame': ['awful'], 'praise': ['so good', 'lovely']}
    """
    table = as_table(examples)
    given = as_table(labels)
    if isinstance(table, str | os.PathLike):
        table = read_table(table)
    if isinstance(labels, str):
        columns = list(getattr(table, "columns", ()))
        found = column_named(columns, labels)
        if found is None:
            hint = suggest(labels, columns) if columns else "Give one label for each example."
            raise ConceptLensError(f"The examples have no column {labels!r}. {hint}")
        given = table[found]
    column = column_of("labels", given, len(table))
    values = column.dropna().unique().tolist()
    if not 0 < len(values) <= _MOST_LABELS:
        raise ConceptLensError(
            f"The labels have {len(values):,} distinct values. Give from 1 to {_MOST_LABELS}."
        )
    names: dict[Hashable, str] = {value: str(value) for value in sorted(values, key=str)}
    title = getattr(given, "name", None)
    if title is not None and set(values) == {0, 1}:
        names = {1: str(title)}
    elif title is not None:
        names = {value: f"{title}={value}" for value in names}
    groups = {}
    for value, name in names.items():
        rows: Any = np.flatnonzero(column.eq(value).to_numpy(dtype=bool, na_value=False))
        groups[name] = pick(table, rows) if hasattr(table, "shape") else [table[k] for k in rows]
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
        sets[name] = beside(inputs, source, f"the concept {name!r}", seed)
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
    missing = [layer for layer in wanted if layer not in given]
    if missing:
        raise ConceptLensError(
            f"The directions lie in {', '.join(map(repr, given))}, not in {missing[0]!r}. "
            "Leave out layers, or give examples to fit new CAVs."
        )
    return {layer: given[layer] for layer in wanted}
