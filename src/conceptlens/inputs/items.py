"""Single examples and batches: telling them apart, splitting, joining and recognising them."""

import hashlib
import inspect
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image

from conceptlens.core.errors import ConceptLensError
from conceptlens.network.batches import Batch, leaves, length, map_leaves, pick
from conceptlens.network.network import Network
from conceptlens.network.outputs import output_matrix
from conceptlens.readers.images import is_image_file, picture_to_input, read_image

_LABEL_KEYS = ("label", "labels", "target", "targets")


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def without_labels(network: Network, item: Any, *, batched: bool) -> Any:
    """The model's arguments in ``(x, y)``, ``(a, b, y)`` or a dictionary with labels."""
    takes = inspect.signature(getattr(network.module, "forward", network)).parameters
    if isinstance(item, Mapping):
        needed = [name for name, each in takes.items() if each.default is each.empty]
        return {key: part for key, part in item.items() if key not in _LABEL_KEYS or key in needed}
    if not _is_group(item):
        return item
    count = network.caller.required_arguments
    # An optional argument, such as a mask, has more axes than a label.
    while count < min(len(item), len(takes)) and getattr(item[count], "ndim", 0) > batched:
        count += 1
    parts = tuple(item[:count])
    return parts if len(parts) > 1 else _only(network, parts[0], batched)


def is_batch(network: Network, item: Any, *, default: bool) -> bool:
    """Whether something that a list or an iterator holds is a batch rather than one example."""
    if isinstance(item, pd.DataFrame):
        return True
    if _is_group(item):
        if np.isscalar(item[-1]) and not isinstance(item[-1], str):
            return False
        if getattr(item[-1], "ndim", None) == 0:
            return False
        if len(item) > network.caller.required_arguments and getattr(item[-1], "ndim", None) == 1:
            default = default or len(item[-1]) == len(item[0])
        if isinstance(item[0], str):
            return default and all(isinstance(part, str) for part in item)
        if isinstance(item[0], tuple | list) and isinstance(item[0][0], str):
            return default
        return is_batch(network, item[0], default=default)
    if isinstance(item, Mapping):
        if "input_ids" in item:
            return np.ndim(item["input_ids"]) == 2
        return bool(item) and is_batch(network, next(iter(item.values())), default=default)
    if not is_array(item) or item.ndim < 2:
        return False
    if item.ndim in (3, 4) and is_picture(network, item.shape[-3:]):
        return item.ndim == 4
    return default


def is_picture(network: Network, shape: tuple[int, ...]) -> bool:
    """Whether the model opens with a convolution that takes one example of this shape."""
    first = _first_with_weights(network)
    return isinstance(first, torch.nn.Conv2d) and len(shape) == 3 and shape[0] == first.in_channels


def is_one_example(network: Network, shape: tuple[int, ...]) -> bool:
    """Whether an array is a lone picture or vector, rather than examples along axis 0."""
    if len(shape) != 1:
        return is_picture(network, shape)
    return shape[0] > 0 and getattr(_first_with_weights(network), "in_features", None) != 1


def scores_each_row(network: Network, item: Any) -> bool:
    """Whether the model takes an array's rows as separate examples, rather than as a sequence.

    A shape cannot tell, so the last row is run alone and beside its neighbour.
    """
    if not is_array(item) or item.ndim < 2 or len(item) < 2 or is_picture(network, item.shape[-3:]):
        return False
    modules = network.module.modules() if network.module is not None else ()
    # These also take a sequence without a batch axis, and may all but ignore its past.
    sequential = torch.nn.RNNBase | torch.nn.MultiheadAttention
    is_steps = item.ndim == 2 and as_tensor(item[-1]).is_floating_point()
    if is_steps and any(isinstance(each, sequential) for each in modules):
        return False
    try:
        with network.running():
            alone, beside = (output_matrix(network(as_tensor(item[-n:])), n) for n in (1, 2))
    except ConceptLensError:
        return False
    return alone.shape[1] == beside.shape[1] and torch.allclose(alone[0], beside[1], 1e-4, 1e-5)


def split(batch: Batch) -> list[Any]:
    """The examples of a batch, as views."""
    if isinstance(batch, pd.DataFrame):
        return [row for _, row in batch.iterrows()]
    return [pick(batch, row) for row in range(length(batch))]


def decode(network: Network, item: Any) -> Any:
    """One example as tensors or text. Pictures are read and preprocessed here."""

    def leaf(value: Any) -> Any:
        if isinstance(value, os.PathLike) or _names_picture(network, value):
            value = read_image(value)
        if isinstance(value, Image):
            return picture_to_input(network.bundle, value)
        return value if isinstance(value, str | pd.Series) else as_tensor(value)

    return map_leaves(leaf, item)


def as_tensor(value: Any) -> torch.Tensor:
    """A copy of numbers of any kind, which the model is free to overwrite."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError) as error:
        raise ConceptLensError(
            f"An example holds a {type(value).__name__} that is not an array of numbers. "
            "Give tensors, arrays, pictures, paths of pictures, sentences or a table."
        ) from error


def as_tensors(batch: Batch) -> Batch:
    """A batch with each of its arrays copied as a tensor."""
    return map_leaves(lambda leaf: as_tensor(leaf) if is_array(leaf) else leaf, batch)


def join(items: list[Any]) -> list[Batch]:
    """Stack decoded examples, starting a new batch wherever their shapes change."""

    def shapes(item: Any) -> list[object]:
        return [getattr(leaf, "shape", None) for leaf in leaves(item)]

    return [_stack(list(run)) for _, run in itertools.groupby(items, shapes)]


def fingerprints(batch: Batch) -> list[bytes]:
    """For each example of a prepared batch, a digest that only equal examples share."""
    if isinstance(batch, Mapping) and {"input_ids", "attention_mask"} <= batch.keys():
        pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        batch = [str(tokens[mask != 0].tolist()) for tokens, mask in pairs]
    digests = [hashlib.sha1(usedforsecurity=False) for _ in range(length(batch))]
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.cpu().reshape(len(leaf), -1).contiguous().view(torch.uint8).numpy()
        for digest, row in zip(digests, leaf, strict=True):
            digest.update(row.data if is_array(row) else ascii(row).encode())
    return [digest.digest() for digest in digests]


def _first_with_weights(network: Network) -> torch.nn.Module | None:
    modules = network.module.modules() if network.module is not None else ()
    return next((each for each in modules if getattr(each, "weight", None) is not None), None)


def _is_group(item: Any) -> bool:
    """Whether ``item`` is a tuple or a list of arguments, as opposed to a row of numbers."""
    if not isinstance(item, tuple | list) or not item:
        return False
    first = item[0]
    while isinstance(first, list) and first:
        first = first[0]
    return not isinstance(first, int | float | np.number) or (
        isinstance(item, tuple) and isinstance(item[0], list)
    )


def _only(network: Network, part: Any, batched: bool) -> Any:
    if isinstance(part, Mapping):
        return without_labels(network, part, batched=batched)
    if not _is_group(part):
        return part
    # A loader gathers sentences into a tuple, and nested arguments into a list.
    return list(part) if isinstance(part[0], str) else tuple(part)


def _names_picture(network: Network, value: Any) -> bool:
    return isinstance(value, str) and network.bundle.tokenizer is None and is_image_file(value)


def _stack(items: list[Any]) -> Batch:
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _stack([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(list(parts)) for parts in zip(*items, strict=True))
    if isinstance(first, pd.Series):
        return pd.DataFrame(items).infer_objects()
    return torch.stack(items) if isinstance(first, torch.Tensor) else items
