"""One example: its form, and its numbers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.network.batches import Batch, is_array, map_leaves
from conceptlens.network.network import Network
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.chats import Chat
from conceptlens.readers.images import (
    is_image_file,
    knows_preprocessing,
    picture_to_input,
    read_image,
)
from conceptlens.readers.inspection import comes_from, takes_ids

_LONGEST_FILE_NAME = 200  # Only this much of a string's end is parsed, as it may be a long text.
_MOST_BYTES_KEPT = 2**29  # Of decoded images: 890 photos at 224 pixels.


def is_picture(value: object) -> bool:
    """Whether it is an image or its path, as opposed to an array of pixels."""
    return isinstance(value, Image | os.PathLike)


def is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(s, str) for s in value)


def is_image_and_text(value: object, network: Network) -> bool:
    """Whether it is a dictionary of the two sides that an image-text model compares."""
    return isinstance(value, Mapping) and network.towers is not None and network.towers.takes(value)


def is_record(value: object) -> bool:
    """Whether it is a dictionary that could be a table's row. To pandas, a tensor is a scalar."""
    return isinstance(value, Mapping) and all(
        pd.api.types.is_scalar(cell) and not torch.is_tensor(cell) for cell in value.values()
    )


def takes_images(network: Network) -> bool:
    """Whether the model is known to read images. A convolution after an embedding reads text."""
    if network.takes_text:
        return False
    has_convolution = network.takes_pixels and not takes_ids(network.module)
    return has_convolution or knows_preprocessing(network.bundle)


def are_files(network: Network, strings: Sequence[str]) -> bool:
    """Whether a set's strings are paths. They all are, or none is: a text is never opened.

    For a model that does not say what it reads, all must be images' names, and one must exist.
    """
    if network.takes_text or not strings:
        return False
    are_named = (is_image_file(each[-_LONGEST_FILE_NAME:]) for each in strings)
    exist = (os.path.isfile(each) for each in strings)  # noqa: PTH113 (Path raises on a long text.)
    if takes_images(network):
        return all(are_named) or any(exist)
    return all(are_named) and any(exist)


def as_path(network: Network, value: Any) -> Any:
    """A lone string as a path, if it is one."""
    return Path(value) if isinstance(value, str) and are_files(network, [value]) else value


def decode(network: Network, example: Any) -> Any:
    """One example as tensors or text. Images are read and preprocessed here.

    A set has made paths of its strings by now, except among several arguments.
    """
    is_text = isinstance(example, str) or Chat.of(example) is not None
    if is_text or (is_pair(example) and not are_files(network, example)):
        return example

    def leaf(value: Any) -> Any:
        value = _pixels(as_path(network, value), network.bundle)
        return value if isinstance(value, str | pd.Series) else as_tensor(value)

    return map_leaves(leaf, example)


class DecodedFiles:
    """Keeps the first images that are decoded for one model, until its budget is spent."""

    def __init__(self) -> None:
        self._images: dict[os.PathLike[str], torch.Tensor] = {}
        self._bytes = 0

    def decoded(self, network: Network, file: os.PathLike[str]) -> torch.Tensor:
        """A copy, which the model is free to overwrite."""
        if file in self._images:
            return self._images[file].clone()
        image: torch.Tensor = decode(network, file)
        if self._bytes + image.nbytes <= _MOST_BYTES_KEPT:
            self._bytes += image.nbytes
            self._images[file] = image.clone()
        return image


def as_array(value: Any, bundle: ModelBundle, what: str) -> np.ndarray:
    """A tensor, array, list or image as an array of numbers."""
    value = _pixels(value, bundle)
    if isinstance(value, torch.Tensor):
        return to_numpy(value)
    try:
        keeps_type = isinstance(value, np.ndarray) or takes_ids(bundle.model)
        keeps_type = keeps_type and np.asarray(value).dtype.kind in "biuf"
        return np.asarray(value, dtype=None if keeps_type else np.float64)
    except (TypeError, ValueError) as error:
        raise ConceptLensError(
            f"The {what}, a {type(value).__name__}, is not an array of numbers. "
            "Give a tensor, an array or an image; give a table with text as a DataFrame."
        ) from error


def as_tensor(value: Any) -> torch.Tensor:
    """A copy of numbers of any kind, which the model is free to overwrite."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError) as error:
        raise ConceptLensError(
            f"An example contains a {type(value).__name__}, which is not an array of numbers. Give "
            "tensors, arrays, images, paths of images, sentences or a table."
        ) from error


def as_tensors(batch: Batch) -> Batch:
    """A batch with each of its arrays copied as a tensor."""
    return map_leaves(lambda leaf: as_tensor(leaf) if is_array(leaf) else leaf, batch)


def refuse_graph(value: object) -> None:
    """Name what is not supported, before NumPy trips over it."""
    if comes_from(value, "torch_geometric") or comes_from(value, "dgl"):
        raise ConceptLensError(
            "Graphs are not supported as inputs. For explain, write a function that puts a batch "
            "of node features into one fixed graph, and give one graph's features. For concepts, "
            "give the pooled vectors to the part of the model that follows the pooling."
        )


def _pixels(value: Any, bundle: ModelBundle) -> Any:
    if isinstance(value, os.PathLike):
        value = read_image(value)
    return picture_to_input(bundle, value) if isinstance(value, Image) else value
