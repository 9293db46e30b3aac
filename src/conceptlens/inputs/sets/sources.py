"""From a set of examples in any form, to a table, one large batch, or a sequence of examples."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image
from torch.utils.data import DataLoader, IterableDataset, default_collate

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.decoding import (
    are_files,
    as_path,
    as_tensor,
    is_image_and_text,
    is_picture,
    refuse_graph,
    takes_images,
)
from conceptlens.inputs.sets.columns import images_in
from conceptlens.inputs.sets.folders import read_folder
from conceptlens.inputs.sets.labels import holds_text, is_group, texts_of, without_labels
from conceptlens.network.batches import Batch, is_array, split
from conceptlens.network.network import Network
from conceptlens.network.outputs import output_matrix
from conceptlens.readers.categories import with_fitted_categories
from conceptlens.readers.chats import Chat, are_chats
from conceptlens.readers.frames import as_table
from conceptlens.readers.images import is_image_file
from conceptlens.readers.inspection import first_with_weights
from conceptlens.readers.paths import path_hint
from conceptlens.readers.tables import is_table_file, read_table
from conceptlens.readers.text import read_sentences

# A longer tuple is taken for a list of examples. It is a convention: tokens, a mask, segments and
# labels make four.
_MOST_ARGUMENTS = 4
# One row's outputs differ by float32's rounding between batches of different sizes.
_RELATIVE_ROUNDING = 1e-4
_ABSOLUTE_ROUNDING = 1e-5


def one_example(network: Network, x: Any) -> Any:
    """One example in the form in which its kind recognises it."""
    x = as_table(x)
    refuse_graph(x)
    if is_image_and_text(x, network) or Chat.of(x):
        return x
    if isinstance(x, Mapping) and ("input_ids" in x or any(map(is_picture, x.values()))):
        return without_labels(network, x, batched=False)
    if not network.takes_text:
        return as_path(network, x)
    if isinstance(x, list) and x and all(isinstance(each, str) for each in x):
        raise ConceptLensError(
            "The input is a list of texts. Give one, or a pair as a tuple, or use explain_many."
        )
    rows = split(x) if isinstance(x, pd.DataFrame) else [x]
    is_row = (
        len(rows) == 1 and isinstance(rows[0], Mapping | pd.Series) and holds_text(network, rows[0])
    )
    return next(iter(texts_of(network, rows)), "") if is_row else x


def as_frame(network: Network, source: Any) -> Any:
    """A table or its file as a DataFrame, with its categories marked; anything else as it is."""
    source = as_table(source)
    if isinstance(source, pd.DataFrame):
        return with_fitted_categories(source, network.bundle.model, respell=False)
    is_file = isinstance(source, str | os.PathLike) and is_table_file(source)
    return read_table(source, model=network.bundle.model) if is_file else source


def read_source(
    network: Network,
    source: str | os.PathLike[str],
    columns: Sequence[Hashable] | None = None,
    *,
    lines: bool = False,
) -> Any:
    """The images' paths, the sentences or the table at a path; or a lone sentence itself.

    Any other file holds sentences if the model has a tokenizer, or with ``lines``.
    """
    takes_text = network.takes_text and network.towers is None
    path = Path(source).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long sentence.)
        if takes_text and isinstance(source, str) and " " in source and not path.suffix.strip("."):
            return [source]
        remedy = path_hint(path)
        if takes_text or lines:
            remedy += " Give texts in a list."
        raise ConceptLensError(f"There is no file or folder {source}. {remedy}")
    if path.is_dir():
        return read_folder(network, path).inputs
    if is_image_file(path):
        return [path]
    if (takes_text or lines) and not is_table_file(path):
        return read_sentences(path)
    table = read_table(path, columns=columns, model=network.bundle.model)
    images = images_in(network, table, path) if takes_images(network) else None
    return images or table


def stacked(network: Network, source: Any, *, itemised: bool) -> Batch | None:
    """``source`` as one large batch, if its examples already lie along an axis."""
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, Mapping) and all(map(is_array, source.values())):
        return without_labels(network, source, batched=True)
    if isinstance(source, tuple) and 0 < len(source) <= _MOST_ARGUMENTS:
        if not _are_numbers(source[0]) or not all(is_array(p) and p.ndim for p in source):
            return None
        are_examples = itemised and len({part.ndim for part in source}) == 1
        return None if are_examples else without_labels(network, source, batched=True)
    if _are_numbers(source) and source.ndim:
        return source[None] if not itemised and _is_lone(network, source.shape) else source
    return None


def _are_numbers(value: object) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def listed(network: Network, source: Any, name: str, *, itemised: bool) -> Any:
    """A sequence of single examples. Texts, and what can be read only in order, are read now."""
    if not itemised and are_chats(source):
        return _messages(network, source)
    if isinstance(source, Mapping):
        source = _singles(network, source)
    elif isinstance(source, tuple) and _are_columns(source):
        source = list(zip(*source, strict=True))
    elif isinstance(source, pd.Series | np.ndarray | Image):
        source = [source] if isinstance(source, Image) else source.tolist()
    in_order_only = isinstance(source, DataLoader | IterableDataset | list | tuple)
    if in_order_only or not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        source = list(_each_example(network, source, name, itemised))
    if not len(source):
        return source
    first = source[0]
    refuse_graph(first)
    if not holds_text(network, first):
        return source
    items = [source[k] for k in range(len(source))]
    heads = [item[0] if is_group(item) else item for item in items]
    if are_files(network, [head for head in heads if isinstance(head, str)]):
        return [Path(head) if isinstance(head, str) else head for head in heads]
    return texts_of(network, items)


def _messages(network: Network, source: list[Any]) -> list[Any]:
    chats = [Chat.of(each) for each in source]
    if network.takes_text or not all(chat and chat.tools is None for chat in chats):
        raise ConceptLensError(
            "Here chats must be lists of messages, for a served model or a function. For any other "
            "model, give the texts that tokenizer.apply_chat_template(tokenize=False) makes."
        )
    return [chat.as_given() for chat in chats if chat]


def _each_example(network: Network, source: Any, name: str, itemised: bool) -> Iterator[Any]:
    if not isinstance(source, Iterable) or getattr(source, "ndim", None) == 0:
        raise ConceptLensError(
            f"A {type(source).__name__} cannot be used as {name}. "
            "Give a tensor, a table, a list, a dataset, a loader, a folder or a file."
        )
    is_loader = isinstance(source, DataLoader) and source.batch_sampler is not None
    usually_batches = not isinstance(source, list | tuple | IterableDataset)
    if isinstance(source, list | tuple) and source and not itemised:
        usually_batches = _scores_each_row(network, source[0])
    for item in source:
        refuse_graph(item)
        if is_loader and source.collate_fn is not default_collate and _are_pairs(item):
            yield from item  # The default would have gathered each side apart.
        elif is_loader or (not itemised and _is_batch(network, item, default=usually_batches)):
            yield from _singles(network, item)
        else:
            yield item


def _singles(network: Network, batch: Any) -> list[Any]:
    """The examples of a batch as a loader gathers it. Texts keep their labels, for ``texts_of``."""
    if isinstance(batch, Mapping) and not all(map(is_array, batch.values())):
        sizes = {len(part) if isinstance(part, Sized) else -1 for part in batch.values()}
        if len(sizes) > 1 or -1 in sizes or any(isinstance(part, str) for part in batch.values()):
            raise ConceptLensError(
                "A dictionary of examples needs one value per example under every key. Give a "
                "single example in a list."
            )
        columns = (
            each.tolist() if is_array(each) and each.ndim == 1 else each for each in batch.values()
        )
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    if not is_group(batch) or not holds_text(network, batch):
        return split(without_labels(network, batch, batched=True))
    if isinstance(batch[0], str):
        return list(batch)
    parts = (_singles(network, part) if is_group(part) else part for part in batch)
    return list(zip(*parts, strict=True))


def _are_pairs(batch: object) -> bool:
    """Texts, each in a tuple with a second text or a label."""
    return isinstance(batch, list) and all(
        isinstance(each, tuple) and isinstance(each[0], str) for each in batch
    )


def _are_columns(source: tuple[Any, ...]) -> bool:
    """Such as ``(texts, labels)``, ``(first texts, second texts)`` or ``(paths, labels)``."""
    if not 1 < len(source) <= _MOST_ARGUMENTS:
        return False
    if not isinstance(source[0], list | pd.Series | np.ndarray):
        return False
    is_even = all(isinstance(part, Sized) and len(part) == len(source[0]) for part in source)
    return is_even and all(isinstance(each, str | os.PathLike | Image) for each in source[0])


def _is_batch(network: Network, item: Any, *, default: bool) -> bool:
    """Whether something that a list or an iterator holds is a batch rather than one example."""
    if isinstance(item, pd.DataFrame):
        return True
    if is_group(item):
        if np.isscalar(item[-1]) and not isinstance(item[-1], str):
            return False
        if getattr(item[-1], "ndim", None) == 0:
            return False
        if len(item) > network.caller.required_arguments and getattr(item[-1], "ndim", None) == 1:
            default = default or len(item[-1]) == len(item[0])
        if isinstance(item[0], str):
            is_pair = isinstance(item, tuple) and len(item) <= 3  # Perhaps with a label.
            return default and not is_pair and all(isinstance(part, str) for part in item)
        if isinstance(item[0], tuple | list) and isinstance(item[0][0], str):
            return default
        return _is_batch(network, item[0], default=default)
    if isinstance(item, Mapping):
        if "input_ids" in item:
            return np.ndim(item["input_ids"]) == 2
        return bool(item) and _is_batch(network, next(iter(item.values())), default=default)
    if not is_array(item) or item.ndim < 2:
        return False
    if item.ndim in (3, 4) and _fits_convolution(network, item.shape[-3:]):
        return item.ndim == 4
    return default


def _fits_convolution(network: Network, shape: Sequence[int]) -> bool:
    """Whether the model opens with a convolution that takes one example of this shape."""
    first = first_with_weights(network.module, named="weight")
    return isinstance(first, torch.nn.Conv2d) and len(shape) == 3 and shape[0] == first.in_channels


def _is_lone(network: Network, shape: Sequence[int]) -> bool:
    """Whether an array is one image or vector, rather than examples along axis 0."""
    if len(shape) != 1:
        return _fits_convolution(network, shape)
    first = first_with_weights(network.module, named="weight")
    return shape[0] > 0 and getattr(first, "in_features", None) != 1


def _scores_each_row(network: Network, item: Any) -> bool:
    """Whether the model takes an array's rows as separate examples, rather than as a sequence.

    A shape cannot tell, so the last row is run alone and beside its neighbour.
    """
    if (
        not is_array(item)
        or item.ndim < 2
        or len(item) < 2
        or _fits_convolution(network, item.shape[-3:])
    ):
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
    if alone.shape[1] != beside.shape[1]:
        return False
    return torch.allclose(alone[0], beside[1], rtol=_RELATIVE_ROUNDING, atol=_ABSOLUTE_ROUNDING)
