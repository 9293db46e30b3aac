"""Tables with a column of labels, beside texts, the names of images, or a model's features."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from conceptlens.core.arrays import one_each
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.inputs.decoding import takes_images
from conceptlens.inputs.sets.contents import Contents, relative_names
from conceptlens.inputs.sets.labels import LABEL_KEYS, texts_in
from conceptlens.network.network import ModelFailure, Network
from conceptlens.readers.categories import text_columns
from conceptlens.readers.fitted import fitted_columns
from conceptlens.readers.headers import fold
from conceptlens.readers.images import is_image_file
from conceptlens.readers.paths import list_files


def read_columns(
    network: Network,
    table: pd.DataFrame,
    labels: Any,
    *,
    file: Path | None = None,
    hidden: Sequence[str] = (),
) -> Contents:
    """The inputs of a table, with ``labels`` or else the column that it names.

    Args:
        file: where the table lies, which is where the names of its images start.
        hidden: columns to set aside, which the model gets only if it was fitted on them.
    """
    found = {name: column_named(table, name) for name in hidden}
    taken = {fold(name) for name in fitted_columns(network.bundle.model) or ()}
    unread = [each for each in found.values() if each is not None and fold(each) not in taken]
    aside = {name: table[each].to_numpy() for name, each in found.items() if each is not None}
    if labels is None or isinstance(labels, str):
        name = label_column(table.columns, labels)
        labels = one_each(f"column {name!r} of {file or 'the table'}", table[name], len(table))
        unread.append(name)
    labels = one_each("labels", labels, len(table))
    table = table.drop(columns=unread)
    images = images_in(network, table, file)
    if images is not None:
        names = relative_names(images, file and file.parent)
        return Contents(images, labels, origins=names, hidden=aside)
    if not _holds_texts(network, table):
        return Contents(table, labels, hidden=aside)
    texts = texts_in(table.reset_index(drop=True))
    aside = {name: values[texts.index] for name, values in aside.items()}
    return Contents(
        texts.tolist(),
        labels[texts.index],
        origins=texts.index.tolist(),
        hidden=aside,
        rows_given=len(table),
    )


def column_named(columns: Iterable[Hashable], name: str) -> Hashable | None:
    """The column with this name, or else with this name in another case."""
    alike = [each for each in columns if str(each).casefold() == name.strip().casefold()]
    return name if name in alike else next(iter(alike), None)


def label_column(columns: Iterable[Hashable], name: str | None) -> Hashable:
    """The column ``name``, or by default the first with a usual name for labels."""
    columns = list(columns)
    names = [*LABEL_KEYS, "class"] if name is None else [name]
    for wanted in names:
        found = column_named(columns, wanted)
        if found is not None:
            return found
    name = name or "label"
    raise ConceptLensError(
        f"The table has no column {name!r}. Name the column of labels with labels= "
        f"(--label-column). {suggest(name, columns)}"
    )


def images_in(network: Network, table: pd.DataFrame, file: Path | None) -> list[Path] | None:
    """The images that a column names, or None if the table is not a list of images.

    A name starts at the table's folder. Failing that it may be the end of the path of one image
    below that folder, with or without its extension.
    """
    if network.takes_text or network.estimator is not None or table.empty:
        return None
    must_be_images = takes_images(network)
    if not must_be_images and column_named(table, "text") is not None:
        return None
    folder = Path() if file is None else file.parent
    columns = [[str(cell).replace("\\", "/") for cell in table[name]] for name in table]
    with_extension = [names for names in columns if is_image_file(names[0])]
    for names in with_extension:
        if all(map(is_image_file, names)) and all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    if not must_be_images and not with_extension:
        return None
    below = {} if file is None else _by_ending(file)
    for names in with_extension or columns:
        if any(name in below or _is_at(folder, name) for name in names):
            return [_one_image(name, row, below, folder) for row, name in enumerate(names)]
    if must_be_images and with_extension:
        raise _no_image(with_extension[0][0], 0, folder)
    return None


def _is_at(folder: Path, name: str) -> bool:
    return is_image_file(name) and (folder / name).is_file()


def _by_ending(table: Path) -> dict[str, list[Path]]:
    """The images below a table's folder, under each ending of their paths."""
    found = defaultdict(list)
    for image in filter(is_image_file, list_files(table.parent)):
        parts = image.relative_to(table.parent).parts
        for start in range(len(parts)):
            ending = PurePosixPath(*parts[start:])
            found[str(ending)].append(image)
            found[str(ending.with_suffix(""))].append(image)
    # train.csv lists the images of train/, whose names test/ may use again.
    own = table.with_suffix("")
    return {
        name: [image for image in images if image.is_relative_to(own)] or images
        for name, images in found.items()
    }


def _one_image(name: str, row: int, below: dict[str, list[Path]], folder: Path) -> Path:
    if _is_at(folder, name):
        return folder / name
    if name not in below:
        raise _no_image(name, row, folder)
    if len(below[name]) > 1:
        raise ConceptLensError(
            f"Row {row} of the table names {name!r}, which could be {below[name][0]} or "
            f"{below[name][1]}. Write each image's path from the table's folder."
        )
    return below[name][0]


def _no_image(name: str, row: int, folder: Path) -> ConceptLensError:
    return ConceptLensError(
        f"Row {row} of the table names the image {name!r}, which is not in {folder.absolute()}. "
        "Write each image's path from that folder, or remove the row."
    )


def _holds_texts(network: Network, table: pd.DataFrame) -> bool:
    """Without a tokenizer, only a call tells a model of texts from a model of rows."""
    if network.takes_text:
        return True
    if not text_columns(table) or fitted_columns(network.bundle.model) or table.empty:
        return False
    words = table[text_columns(table)].to_numpy().ravel()
    text = next((cell for cell in words if isinstance(cell, str)), None)
    batch = ([text], [text]) if network.caller.required_arguments == 2 else [text]
    try:
        with network.running():
            return text is not None and network(batch) is not None
    except ModelFailure:
        return False
