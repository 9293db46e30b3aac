"""From the files and words on a command line to the library's arguments.

It loads the library, so a command imports it only when it runs.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import conceptlens as cl
from conceptlens.cli.folder import result_file
from conceptlens.core.errors import ConceptLensError, check_count, suggest
from conceptlens.core.seeding import generator
from conceptlens.core.text import decoded
from conceptlens.inputs.sources import read_source
from conceptlens.network.network import Network
from conceptlens.readers.images import images_by_class, list_images
from conceptlens.readers.tables import read_table
from conceptlens.readers.text import read_sentences


def texts_or_images(texts: list[str], text_file: Path | None, images: list[Path]) -> list[Any]:
    """The texts of a command line and of its file, or its images' files."""
    files = [file for path in images for file in (list_images(path) if path.is_dir() else [path])]
    return [*map(decoded, texts), *(read_sentences(text_file) if text_file else ()), *files]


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


def labelled(path: Path, labels: Sequence[str], model: Any) -> tuple[Any, list[Any]]:
    """A table's rows and the first of its label columns, or images and their folders' names."""
    if not labels:
        return images_by_class(path)
    frame = read_table(path, model=model)
    (name,) = named_columns(frame, labels[:1], path, required=True)
    if frame[name].isna().any():
        row = int(frame[name].isna().to_numpy().argmax())
        raise ConceptLensError(f"Row {row} of {path} has no {name!r}. Label it or remove it.")
    unread = named_columns(frame, labels, path, required=False)
    return frame.drop(columns=unread), frame[name].tolist()


def some_of_each_class(
    inputs: Any, labels: list[Any], limit: int, *, seed: int
) -> tuple[Any, list[Any]]:
    """Up to ``limit`` random samples of each class, in their own order."""
    taken: Counter[Any] = Counter()
    rows = []
    for row in generator(seed, "samples").permutation(len(labels)).tolist():
        taken[labels[row]] += 1
        if taken[labels[row]] <= check_count("--per-class", limit):
            rows.append(row)
    rows.sort()
    chosen = [inputs[row] for row in rows] if isinstance(inputs, list) else inputs.iloc[rows]
    return chosen, [labels[row] for row in rows]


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
    try:
        # The paper's τ is 2 for images and 1 for tables.
        return cl.Tau(float(size or 1 + is_image)) if kind == "tau" else float(text)
    except ValueError:
        return text


def named_columns(source: Any, labels: Sequence[str], path: Path, *, required: bool) -> list[Any]:
    """The columns with these names, in any case where none matches exactly."""
    columns = list(getattr(source, "columns", ()))
    found: list[Any] = []
    for label in labels:
        alike = [name for name in columns if str(name).casefold() == label.strip().casefold()]
        if required and not alike:
            hint = suggest(label, columns) if columns else "Leave out --label-column."
            raise ConceptLensError(f"{path} has no column {label!r}. {hint}")
        found += [label] if label in alike else alike[:1]
    return found
