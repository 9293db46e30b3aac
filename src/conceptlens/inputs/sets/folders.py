"""Folders of images or texts, with a folder for each class and perhaps for each split."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import decoded
from conceptlens.inputs.decoding import takes_images
from conceptlens.inputs.sets.contents import Contents, relative_names
from conceptlens.network.network import Network
from conceptlens.readers.images import images_among, is_image_file
from conceptlens.readers.paths import is_hidden, list_files
from conceptlens.readers.tables import is_table_file
from conceptlens.readers.text import read_sentences, read_text

# In order of preference. A model learns its shortcuts from the training split, and a repair that
# was fitted on another split would spoil that one as a test.
_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")


def read_folder(network: Network, folder: Path) -> Contents:
    """The images or the texts in a folder and below it, without labels."""
    files = _examples_among(network, folder, list_files(folder))
    return _read(files, [None] * len(files), folder)


def read_class_folders(network: Network, folder: Path) -> Contents:
    """The images or the texts of a folder, each labelled with the name of its subfolder."""
    files = list_files(folder)
    top = _split_of(folder, files)
    files = [file for file in files if file.is_relative_to(top)]
    in_classes = [file for file in files if file.parent != top]
    # A text beside the classes is a README or a list of sources, but an image has lost its class.
    loose = [file for file in files if file.parent == top and is_image_file(file)]
    if loose:
        raise ConceptLensError(f"{loose[0]} has no class. Put it in a folder named after one.")
    if files and not in_classes:
        raise ConceptLensError(
            f"{top} has no subfolders. Give a folder with one subfolder per class, or labels=."
        )
    files = _examples_among(network, top, in_classes)
    found = _read(files, [decoded(file.relative_to(top).parts[0]) for file in files], folder)
    return replace(found, other_splits=splits_beside(top, folder))


def splits_beside(read: Path, folder: Path) -> tuple[Path, ...]:
    """The other splits of ``folder``, if the folder or table that was ``read`` lies in one."""
    if read == folder:
        return ()
    own = folder / read.relative_to(folder).parts[0]
    alike = (each for each in folder.iterdir() if each.suffix == own.suffix)
    splits = _splits_among(alike)
    return tuple(each for each in splits if each != own) if own in splits else ()


def table_of_labels(folder: Path, *, is_asked_for: bool) -> Path | None:
    """The table that labels a folder's inputs, if one ``is_asked_for`` or no subfolders do.

    It is the only table, or one such as ``train.csv`` or ``train/metadata.csv``.
    """
    entries = [entry for entry in sorted(folder.iterdir()) if not is_hidden(entry.name)]
    tables = [entry for entry in entries if is_table_file(entry)]
    subfolders = [entry for entry in entries if entry.is_dir()]
    splits = _splits_among(subfolders)
    if len(subfolders) - len(splits) > 1 and not is_asked_for:
        return None
    if splits and not is_asked_for and sum(each.is_dir() for each in splits[0].iterdir()) > 1:
        return None
    found = _splits_among(tables) or (tables if len(tables) == 1 else [])
    if found:
        return found[0]
    return table_of_labels(splits[0], is_asked_for=is_asked_for) if splits else None


def _splits_among(paths: Iterable[Path]) -> list[Path]:
    """Those that are named after a split, the preferred one first."""
    splits = [path for path in paths if path.stem.casefold() in _SPLITS]
    return sorted(splits, key=lambda path: _SPLITS.index(path.stem.casefold()))


def _split_of(folder: Path, files: list[Path]) -> Path:
    """The folder that holds the classes: a split such as ``train``, or ``folder`` itself."""
    places = [file.relative_to(folder).parts for file in files]
    subfolders = {folder / parts[0] for parts in places if len(parts) > 1}
    nested = {folder / parts[0] for parts in places if len(parts) > 2}
    splits = _splits_among(subfolders)
    # "train" is also a vehicle, so it is a class if it is alone among folders as deep as itself.
    if not nested.intersection(splits) or (len(splits) == 1 and len(nested) > 1):
        return folder
    chosen = next(split for split in splits if split in nested)
    if len(subfolders) > 1:
        note_assumption(f"The split {chosen.name}/ was read. To read another, give its own folder.")
    return chosen


def _examples_among(network: Network, folder: Path, files: list[Path]) -> list[Path]:
    """Texts or images, as the model asks. If it does not say, images wherever there are any."""
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    if network.takes_text and network.towers is None:
        if not texts:
            raise ConceptLensError(
                f"The folder {folder} contains no .txt files. Put the texts in it."
            )
        return texts
    if texts and not takes_images(network) and not any(map(is_image_file, files)):
        return texts
    return images_among(files, folder)


def _read(files: list[Path], labels: list[Any], root: Path) -> Contents:
    names = relative_names(files, root)
    if is_image_file(files[0]):
        return Contents(files, labels, origins=names)
    counts = Counter(labels)
    rows = [
        (text, label, name)
        for file, label, name in zip(files, labels, names, strict=True)
        # A class's only file holds one text a line.
        for text in (read_sentences(file) if counts[label] == 1 else [read_text(file).strip()])
    ]
    texts, labels, names = map(list, zip(*rows, strict=True))
    return Contents(texts, labels, origins=names)
