"""From a labelled set in any form to its inputs, labels, class names and origins."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.inputs.sets.columns import read_columns
from conceptlens.inputs.sets.contents import Contents
from conceptlens.inputs.sets.datasets import is_hub_dataset, read_dataset, read_hub_dataset
from conceptlens.inputs.sets.folders import (
    read_class_folders,
    read_folder,
    splits_beside,
    table_of_labels,
)
from conceptlens.inputs.sets.labels import is_group
from conceptlens.inputs.sets.sources import as_frame
from conceptlens.network.network import Network
from conceptlens.readers.frames import as_table
from conceptlens.readers.hub_datasets import open_hub_dataset
from conceptlens.readers.paths import path_hint
from conceptlens.readers.tables import is_table_file, read_table


def read_labelled(
    network: Network, source: Any, labels: Any, hidden: Sequence[str] = ()
) -> Contents:
    """``labels`` holds one for each input, names a column, or is None for the set's own."""
    if isinstance(source, str | os.PathLike):
        return _at_path(network, Path(source).expanduser(), labels, hidden)
    is_own = labels is None or isinstance(labels, str)
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        return _of_loader(network, source, labels) if is_own else Contents(source, labels)
    if is_hub_dataset(source):
        return _of_hub(network, source, labels, hidden)
    table = as_table(source)
    if isinstance(table, pd.DataFrame):
        return read_columns(network, as_frame(network, table), labels, hidden=hidden)
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        return read_dataset(source, labels)
    first = source[0] if isinstance(source, list) and source else None
    if is_own and (is_group(first) or isinstance(first, dict)):
        return read_dataset(source, labels)
    if is_own:
        raise ConceptLensError(
            "Give one label for each input as labels=, or a folder with one subfolder per class."
        )
    return Contents(source, labels)


def _at_path(network: Network, path: Path, labels: Any, hidden: Sequence[str]) -> Contents:
    is_own = labels is None or isinstance(labels, str)
    if not path.exists():
        raise ConceptLensError(f"There is no file or folder {path}. {path_hint(path)}")
    dataset = open_hub_dataset(path)
    if dataset is not None:
        return _of_hub(network, dataset, labels, hidden)
    if path.is_dir() and not is_own:
        return replace(read_folder(network, path), labels=labels)
    if path.is_dir():
        table = table_of_labels(path, is_asked_for=labels is not None)
        if table is None and labels is not None:
            raise ConceptLensError(
                f"{path} is a folder, so it has no column {labels!r}. Its subfolders name the "
                "classes."
            )
        if table is None:
            return read_class_folders(network, path)
        note_assumption(f"The labels were read from {table.relative_to(path).as_posix()}.")
        found = _at_path(network, table, labels, hidden)
        return replace(found, other_splits=splits_beside(table, path))
    if not is_own and not is_table_file(path):
        return Contents(path, labels)
    frame = read_table(path, model=network.bundle.model)
    return read_columns(network, frame, labels, file=path, hidden=hidden)


def _of_loader(network: Network, loader: DataLoader[Any], labels: str | None) -> Contents:
    """Its data set, less the items that its sampler leaves out. The order does not matter."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    indices = getattr(sampler, "indices", sampler if isinstance(sampler, list | range) else None)
    if indices is None:
        return read_labelled(network, loader.dataset, labels)
    return read_dataset(Subset(loader.dataset, sorted(map(int, indices))), labels)


def _of_hub(network: Network, source: Any, labels: Any, hidden: Sequence[str]) -> Contents:
    """One that holds only texts and numbers is a table."""
    found = read_hub_dataset(source, labels)
    table = as_table(found.inputs)
    if not isinstance(table, pd.DataFrame):
        return found
    rows = read_columns(network, as_frame(network, table), found.labels, hidden=hidden)
    origins = rows.origins or range(len(table))
    if found.origins is not None:
        origins = [each if isinstance(each, str) else found.origins[each] for each in origins]
    return replace(rows, class_names=found.class_names, origins=origins)
