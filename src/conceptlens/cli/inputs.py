"""From the files and words on a command line to the library's arguments.

It loads the library, so a command imports it only when it runs.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import conceptlens as cl
from conceptlens.cli.folder import result_file
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.text import decoded
from conceptlens.inputs.classes import Classes, match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.sets.columns import column_named
from conceptlens.inputs.sets.sources import read_source
from conceptlens.network.network import Network
from conceptlens.readers.bundle import IMAGENET, Normalisation
from conceptlens.readers.images import list_images
from conceptlens.readers.tables import read_table
from conceptlens.readers.text import read_sentences


def texts_or_images(texts: list[str], text_file: Path | None, images: list[Path]) -> list[Any]:
    """The texts of a command line and of its file, or its images' files."""
    found: list[Any] = [decoded(text) for text in texts]
    if text_file:
        found += read_sentences(text_file)
    for path in images:
        found += list_images(path) if path.is_dir() else [path]
    return found


def features(
    paths: Sequence[Path], model: Any, labels: Sequence[str], *, required: bool = True
) -> list[pd.DataFrame]:
    """Tables without their label columns. If ``required``, each must be in at least one table."""
    frames = [read_table(path, model=model) for path in paths]
    for label in labels if required else ():
        if not any(named_columns(frame, [label], paths[0], required=False) for frame in frames):
            named_columns(frames[0], [label], paths[0], required=True)
    return [
        frame.drop(columns=named_columns(frame, labels, paths[0], required=False))
        for frame in frames
    ]


def without_columns(
    network: Network, path: Path, labels: Sequence[str], *, required: bool = True
) -> Any:
    """The images, sentences or rows at a path, less a table's label columns."""
    source = read_source(network, path)
    found = named_columns(source, labels, path, required=required)
    return source.drop(columns=found) if found else source


def labelled_classes(
    network: Network, path: Path, labels: Sequence[str], columns: Sequence[Any] | None
) -> Classes:
    """Class folders, or a table whose first label column is the class, matched to the model."""
    examples = Examples.with_labels(
        network,
        path,
        labels[0] if labels and path.is_file() else None,
        name="the labelled set",
        hidden=labels[1:],
        columns=columns,
    )
    return match_classes(examples, progress=True)


def normalisation_in(text: str | None) -> Normalisation | None:
    """The mean and standard deviation in ``--normalisation``."""
    if text is None:
        return None
    if text.casefold() == "imagenet":
        return IMAGENET
    try:
        mean, deviation = (tuple(map(float, part.split(","))) for part in text.split("/"))
    except ValueError as error:
        raise ConceptLensError(
            f"Cannot read --normalisation {text}. Give imagenet, or MEAN/STD: 0/1 for pixels in "
            "[0, 1], or 0.49,0.48,0.45/0.25,0.24,0.26 for each channel."
        ) from error
    return mean, deviation


def saved_concepts(path: Path) -> cl.Concepts:
    """The directions in a file of ``Concepts``, or of a result that holds them."""
    path = result_file(path, "If it is a folder of examples, give it to tcav as --concept.")
    result = cl.load(path)
    concepts = getattr(result, "concepts", result)
    if not isinstance(concepts, cl.Concepts):
        raise ConceptLensError(
            f"{path} is a {type(result).__name__}. Give a result of discover, or saved Concepts."
        )
    return concepts


def array_baseline(text: str, is_image: bool) -> Any:
    """A baseline from ``tau``, ``tau:2``, a number or a name."""
    kind, _, size = text.partition(":")
    usual_tau = 2 if is_image else 1  # As Liu et al. (2023) set it for images and for tables.
    try:
        return cl.Tau(float(size or usual_tau)) if kind == "tau" else float(text)
    except ValueError:
        return text


def named_columns(source: Any, labels: Sequence[str], path: Path, *, required: bool) -> list[Any]:
    """The columns with these names, in any case where none matches exactly."""
    columns = list(getattr(source, "columns", ()))
    found: list[Any] = []
    for label in labels:
        column = column_named(columns, label)
        if required and column is None:
            hint = suggest(label, columns) if columns else "Leave out --label-column."
            raise ConceptLensError(f"{path} has no column {label!r}. {hint}")
        if column is not None:
            found.append(column)
    return found
