"""Batches of any form."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError

# What a model is called on: a tensor or array with the examples along axis 0, a DataFrame, a list
# of strings, a tuple of positional arguments, or a dictionary of keyword arguments.
Batch = Any


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Apply ``function`` to every argument in a batch, keeping its structure."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, value) for value in batch)
    return function(batch)


def leaves(batch: Batch) -> list[Any]:
    """Every argument in a batch, in order."""
    found: list[Any] = []
    map_leaves(found.append, batch)
    return found


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def is_text(batch: Batch) -> bool:
    """Whether a batch is a list of strings."""
    return isinstance(batch, list) and bool(batch) and isinstance(batch[0], str)


def is_pairs(batch: Batch) -> bool:
    """Whether a batch holds pairs of texts, as a list of first ones and a list of second ones."""
    return isinstance(batch, tuple) and len(batch) == 2 and all(map(is_text, batch))


def length(batch: Batch) -> int:
    """The number of examples in a batch, on which all its arguments must agree."""
    sizes = {len(leaf) if isinstance(leaf, list) or np.ndim(leaf) else -1 for leaf in leaves(batch)}
    if len(sizes) != 1 or -1 in sizes:
        raise ConceptLensError(
            "The parts of a set of examples differ in length. "
            "Give each part one row for every example."
        )
    return sizes.pop()


def pick(batch: Batch, rows: int | slice) -> Batch:
    """Some rows of every argument in a batch."""
    return map_leaves(lambda leaf: getattr(leaf, "iloc", leaf)[rows], batch)


def in_order(parts: Sequence[tuple[np.ndarray, torch.Tensor]]) -> torch.Tensor:
    """One tensor from pieces that each come with their rows in it."""
    rows, pieces = zip(*parts, strict=True)
    return torch.cat(pieces)[np.argsort(np.concatenate(rows))]


def concatenate(batches: Sequence[Batch]) -> Batch:
    """One batch from several of the same form."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: concatenate([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(concatenate, zip(*batches, strict=True)))
    if isinstance(first, pd.DataFrame):
        return pd.concat(batches, ignore_index=True)
    if isinstance(first, list):
        return [text for batch in batches for text in batch]
    return torch.cat(list(batches)) if torch.is_tensor(first) else np.concatenate(batches)


def split(batch: Batch) -> list[Any]:
    """The examples of a batch, as views."""
    if isinstance(batch, pd.DataFrame):
        return [row for _, row in batch.iterrows()]
    return [pick(batch, row) for row in range(length(batch))]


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


def _stack(items: list[Any]) -> Batch:
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _stack([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(list(parts)) for parts in zip(*items, strict=True))
    if isinstance(first, pd.Series):
        return pd.DataFrame(items).infer_objects()
    return torch.stack(items) if isinstance(first, torch.Tensor) else items
