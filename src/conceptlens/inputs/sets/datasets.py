"""The labels, class names and files of PyTorch's and Hugging Face's data sets."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from conceptlens.core.arrays import class_labels
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.inputs.sets.columns import label_column
from conceptlens.inputs.sets.contents import Contents, relative_names
from conceptlens.inputs.sets.labels import LABEL_KEYS, is_group
from conceptlens.readers.inspection import comes_from

_UNLABELLED = -1  # As Hugging Face marks the rows of a test split.


def read_dataset(dataset: Any, labels: Any) -> Contents:
    """A PyTorch data set or a list, with ``labels``, the field that it names, or its own."""
    files, roots = _files_of(dataset)
    origins = relative_names(files, os.path.commonpath(roots)) if files else None
    names = _names_of(dataset)
    if labels is None or isinstance(labels, str):
        own = _labels_of(dataset, labels)
        return Contents(_without_last_part(dataset), own, names, origins)
    found = Contents(dataset, labels, origins=origins)
    targets = _listed_targets(dataset)
    return found if names is None or targets is None else _named_if_own(found, targets, names)


def is_hub_dataset(source: Any) -> bool:
    """Whether it is a data set of Hugging Face, or a dictionary of its splits."""
    is_rows = hasattr(source, "features") and hasattr(source, "__len__")
    return comes_from(source, "datasets") and (is_rows or isinstance(source, Mapping))


def read_hub_dataset(dataset: Any, labels: Any) -> Contents:
    """A data set of Hugging Face. A ``ClassLabel`` gives its labels their names."""
    if isinstance(dataset, Mapping):
        split = "train" if "train" in dataset else next(iter(dataset))
        if len(dataset) > 1:
            note_assumption(
                f"The split {split!r} was read. To read another, give that split alone."
            )
        return read_hub_dataset(dataset[split], labels)
    features = dataset.features
    named = [name for name in features if type(features[name]).__name__ == "ClassLabel"]
    if labels is not None and not isinstance(labels, str):
        found = Contents(dataset, list(labels) if comes_from(labels, "datasets") else labels)
        for name in named:
            found = _named_if_own(found, _column(dataset, name), tuple(features[name].names))
        return found
    is_only = labels is None and len(named) == 1
    column = named[0] if is_only else label_column(features, labels)
    values = _column(dataset, column)
    # A transform may read the labels, so they stay where one is set.
    inputs = dataset if dataset.format["type"] == "custom" else dataset.remove_columns(column)
    if column not in named:
        return Contents(inputs, values)
    rows = [row for row, value in enumerate(values) if value not in (_UNLABELLED, None)]
    if not rows:
        raise ConceptLensError(f"The column {column!r} holds no label. Give a labelled split.")
    if len(rows) < len(values):
        note_assumption(
            f"Rows with no label were left out: {len(values) - len(rows):,} of {len(values):,}."
        )
        inputs = inputs.select(rows)
    names = tuple(features[column].names)
    return Contents(inputs, [names[values[row]] for row in rows], names, rows)


def _without_last_part(dataset: Any) -> Any:
    """Or a text with the name of its class could pass for a pair of texts."""
    first: Any = dataset[0] if len(dataset) else None
    if not is_group(first) or not isinstance(first[0], str):
        return dataset
    items = (dataset[k] for k in range(len(dataset)))
    return [item[0] if len(item) == 2 else tuple(item[:-1]) for item in items]


def _column(dataset: Any, name: Any) -> list[Any]:
    return list(dataset.with_format(None).select_columns(name)[:][name])


def _named_if_own(found: Contents, own: Any, names: tuple[str, ...]) -> Contents:
    """Labels that were copied from the set, such as its ``targets``, count in the set's order."""
    if np.shape(found.labels) != (len(own),) or class_labels(found.labels, len(own)) != own:
        return found
    return replace(found, labels=[names[index] for index in own], class_names=names)


def _labels_of(dataset: Any, field: str | None) -> list[Any]:
    """Each part of a concatenation numbers its own classes, so the names are put in first."""
    if isinstance(dataset, ConcatDataset):
        return [label for part in dataset.datasets for label in _labels_of(part, field)]
    if isinstance(dataset, Subset) and _is_cheap(dataset.dataset):
        labels = _labels_of(dataset.dataset, field)
        return [labels[int(index)] for index in dataset.indices]
    labels = _listed_targets(dataset) or [_label_of(dataset[k], field) for k in range(len(dataset))]
    names = _names_of(dataset)
    if names is None or not all(label in range(len(names)) for label in labels):
        return labels
    return [names[int(label)] for label in labels]


def _is_cheap(dataset: Any) -> bool:
    """Whether all its labels can be had without reading an input."""
    if isinstance(dataset, ConcatDataset):
        return all(map(_is_cheap, dataset.datasets))
    if isinstance(dataset, Subset):
        return _is_cheap(dataset.dataset)
    return _listed_targets(dataset) is not None


def _listed_targets(dataset: Any) -> list[int] | None:
    """torchvision's list of labels, unless the user's own code changes them on the way out."""
    if isinstance(dataset, Subset):
        targets = _listed_targets(dataset.dataset)
        return targets and [targets[int(index)] for index in dataset.indices]
    if not str(getattr(dataset.__getitem__, "__module__", "")).startswith("torchvision."):
        return None
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if hasattr(dataset, "imgs"):  # People filter the samples and leave the targets as they were.
        return [int(target) for _, target in dataset.samples]
    return np.asarray(dataset.targets).tolist() if hasattr(dataset, "targets") else None


def _names_of(dataset: Any) -> tuple[str, ...] | None:
    """The classes in the order in which the set numbers them."""
    if isinstance(dataset, Subset):
        return _names_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        orders = set(map(_names_of, dataset.datasets))
        return orders.pop() if len(orders) == 1 else None
    if is_hub_dataset(dataset):
        features = (dataset.features.get(key) for key in LABEL_KEYS)
        return next((tuple(each.names) for each in features if hasattr(each, "names")), None)
    names = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    return tuple(names) if all(isinstance(name, str) for name in names) else None


def _files_of(dataset: Any) -> tuple[list[str], list[str]]:
    """The files that an ``ImageFolder`` lists, and the folders that they were found in."""
    if isinstance(dataset, Subset):
        files, roots = _files_of(dataset.dataset)
        if not files:
            return [], []
        return [files[int(index)] for index in dataset.indices], roots
    if isinstance(dataset, ConcatDataset):
        parts = list(map(_files_of, dataset.datasets))
        if not all(files for files, _ in parts):
            return [], []
        return [f for files, _ in parts for f in files], [r for _, roots in parts for r in roots]
    samples = getattr(dataset, "samples", None)
    if not isinstance(samples, list) or not hasattr(dataset, "root"):
        return [], []
    files = [each[0] for each in samples if isinstance(each, tuple) and isinstance(each[0], str)]
    root = os.path.abspath(dataset.root)  # noqa: PTH100 (A link keeps its name.)
    return (files, [root]) if len(files) == len(dataset) else ([], [])


def _label_of(item: Any, field: str | None) -> Any:
    label = None
    if isinstance(item, Mapping):
        label = item[label_column(item, field)]
    elif isinstance(item, tuple | list) and len(item) > 1 and field is None:
        label = item[-1]
    if label is None:
        raise ConceptLensError(
            "The inputs have no labels. Give one for each as labels=, or give (x, y) items, a "
            "table, or a folder with one subfolder per class."
        )
    return label.tolist() if hasattr(label, "tolist") else label
