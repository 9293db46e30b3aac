"""Batches of any form."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator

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


def is_tokenized(batch: Batch) -> bool:
    """Whether a batch is what a tokenizer makes of texts."""
    return isinstance(batch, Mapping) and {"input_ids", "attention_mask"} <= batch.keys()


def length(batch: Batch) -> int:
    """The number of examples in a batch, on which all its arguments must agree."""
    sizes = {len(leaf) if isinstance(leaf, list) or np.ndim(leaf) else -1 for leaf in leaves(batch)}
    if len(sizes) != 1 or -1 in sizes:
        raise ConceptLensError(
            "The parts of a set of examples differ in length. Give each part one row per example."
        )
    return sizes.pop()


def pick(batch: Batch, rows: int | slice | np.ndarray) -> Batch:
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


def fingerprints(batch: Batch, device: torch.device) -> torch.Tensor:
    """For each example of a prepared batch, a digest ``(m,)`` that only equal examples share.

    It is a random linear form of the example's bits, modulo 2⁶⁴, so the device can compute it.
    """
    if is_tokenized(batch):
        is_real = batch["attention_mask"] != 0
        factors = _factors(is_real.shape[1] + 1, 0, device)[is_real.cumsum(dim=1)]
        return ((batch["input_ids"] + 1) * is_real * factors).sum(dim=1)
    digests = torch.zeros(length(batch), dtype=torch.long, device=device)
    for place, leaf in enumerate(leaves(batch)):
        if not isinstance(leaf, torch.Tensor):
            leaf = digests.new_tensor([hash(ascii(row)) for row in leaf])
        kind = torch.int16 if leaf.element_size() > 1 else torch.uint8
        bits = leaf.contiguous().view(-1).view(kind).reshape(len(leaf), -1)
        digests += (
            bits.long().mul_(_factors(bits.shape[1], place, device)).sum(dim=1) + bits.shape[1]
        )
    return digests


@lru_cache(4)
def _factors(count: int, place: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(generator(place, "digests").integers(2**63, size=count)).to(device)


def _stack(items: list[Any]) -> Batch:
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _stack([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(list(parts)) for parts in zip(*items, strict=True))
    if isinstance(first, pd.Series):
        return pd.DataFrame(items).infer_objects()
    return torch.stack(items) if isinstance(first, torch.Tensor) else items
