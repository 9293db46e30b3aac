"""From a folder of classes, a table or a dataset, to inputs with their labels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from PIL.Image import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from conceptlens.core.arrays import one_each
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.progress import track
from conceptlens.core.text import decoded
from conceptlens.discovery.searched import is_unread_picture
from conceptlens.inputs.labels import texts_in
from conceptlens.readers.frames import as_table
from conceptlens.readers.images import images_by_class, is_image_file, list_images, read_image
from conceptlens.readers.tables import read_table
from conceptlens.readers.text import read_sentences, read_text


@dataclass(frozen=True)
class Read:
    """``origins`` are the inputs' files or rows, where the inputs do not show those themselves."""

    inputs: Any
    labels: Any
    origins: Sequence[str | int] | None = None


def with_labels(inputs: Any, labels: Any) -> Read:
    """The labels come from a folder's subfolders, a table's column or a dataset, unless given."""
    if isinstance(inputs, str | os.PathLike):
        if (path := Path(inputs).expanduser()).is_dir():
            return _folder(path, labels)
        inputs = read_table(path) if path.suffix else list_images(path)
    if isinstance(table := as_table(inputs), pd.DataFrame):
        return _table(table.reset_index(drop=True), labels)
    dataset = inputs.dataset if isinstance(inputs, DataLoader) and labels is None else inputs
    if isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset):
        return _dataset(dataset, labels)
    if labels is None:
        raise ConceptLensError("Give labels=, or a folder with one subfolder per class.")
    return Read(inputs, labels)


def check_files(inputs: Any, progress: bool) -> None:
    """Refuse damaged images, all at once."""
    pictures = filter(is_unread_picture, inputs if isinstance(inputs, list) else [])
    files, faults = [each for each in pictures if not isinstance(each, Image)], []
    with track("Checking the files", len(files), enabled=progress) as advance:
        for file in files:
            try:
                read_image(file)
            except ConceptLensError as error:
                faults.append(str(error))
            advance(1)
    if faults:
        raise ConceptLensError(
            f"{len(faults):,} of {len(files):,} files are unreadable. {' '.join(faults[:3])}"
        )


def _folder(path: Path, labels: Any) -> Read:
    if isinstance(labels, str):
        raise ConceptLensError(
            f"{path} is a folder, so it has no column {labels!r}. Its subfolders name the classes."
        )
    if labels is not None:
        return Read(list_images(path), labels)
    folders = {each: sorted(each.rglob("[!.]*.txt")) for each in sorted(path.glob("[!.]*/"))}
    if not any(folders.values()) or any(map(is_image_file, path.rglob("[!.]*"))):
        return Read(*images_by_class(path))
    rows = [
        (text, decoded(folder.name), decoded(str(file)))
        for folder, files in folders.items()
        for file in files
        # A class's only file holds one text a line.
        for text in (read_sentences(file) if len(files) == 1 else [read_text(file).strip()])
    ]
    return Read(*map(list, zip(*rows, strict=True)))


def _table(table: pd.DataFrame, labels: Any) -> Read:
    if labels is None or isinstance(labels, str):
        name = labels or "label"
        if not (found := [each for each in table if str(each).casefold() == name.casefold()]):
            raise ConceptLensError(
                f"The table has no column {name!r}. Name the column of labels with labels= "
                f"(--label-column). {suggest(name, table.columns)}"
            )
        labels, table = table[found[0]], table.drop(columns=found[0])
    texts = texts_in(table)
    return Read(texts.tolist(), one_each("labels", labels, len(table))[texts.index], [*texts.index])


def _dataset(dataset: Any, labels: Any) -> Read:
    if labels is None:
        labels = [_label_of(dataset[k]) for k in range(len(dataset))]
    samples = getattr(dataset, "samples", ())  # As torchvision's ImageFolder lists its files.
    files = [each[0] for each in samples if isinstance(each, tuple) and isinstance(each[0], str)]
    return Read(dataset, labels, files if len(files) == len(dataset) else None)


def _label_of(item: Any) -> Any:
    label = item.get("label") if isinstance(item, Mapping) else None
    label = item[-1] if isinstance(item, tuple | list) and len(item) > 1 else label
    if label is None:
        raise ConceptLensError("The dataset's items have no labels. Give (x, y), or labels=.")
    return label.tolist() if hasattr(label, "tolist") else label
