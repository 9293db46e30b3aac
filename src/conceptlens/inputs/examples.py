"""A set of examples in any form, as batches for the model."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import cpu_count
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from conceptlens.core.batching import in_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import track
from conceptlens.core.seeding import seeded_torch
from conceptlens.core.text import decoded
from conceptlens.inputs import sources
from conceptlens.inputs.decoding import as_path, as_tensors, decode, is_pair
from conceptlens.inputs.kinds import preview
from conceptlens.inputs.labels import holds_text, is_class, is_group, texts_in, without_labels
from conceptlens.network.batches import Batch, join, leaves, length, pick
from conceptlens.network.network import Network
from conceptlens.network.oracle import check_batches
from conceptlens.network.outputs import ScoreFunction
from conceptlens.readers.frames import as_table
from conceptlens.readers.tables import align_columns

_LONGEST_TITLE = 60
_TEXTS_SORTED_TOGETHER = 2048


class Examples:
    """Examples by position. Pictures and the items of a dataset are read only when needed.

    Args:
        source: a tensor, array or DataFrame; a tuple or dictionary of them; a list or dataset of
            examples; a loader or an iterator; a folder; a picture, sentence or table file.
        name: what messages call the set, such as ``the inputs``.
        columns: for a table, the columns that the model takes. Others are dropped.
        seed: fixes a loader's shuffling and a dataset's random transforms.
        labelled: whether something is given apart for each example, so that their order matters.
        itemised: whether a list or an iterator holds what ``explain`` takes, and never batches.
    """

    def __init__(
        self,
        network: Network,
        source: Any,
        *,
        name: str,
        columns: Sequence[Hashable] | None = None,
        seed: int = 0,
        labelled: bool = False,
        itemised: bool = False,
    ) -> None:
        if labelled:
            _check_order(source, name)
        self.network, self.name, self._seed = network, name, seed
        if isinstance(source, str | os.PathLike):
            source = sources.read_source(network, source, columns, lines=itemised)
        source = sources.as_frame(network, source) if itemised else as_table(source)
        self._rows = source.index if isinstance(source, pd.DataFrame) else None
        if self._rows is not None and network.bundle.tokenizer is not None and not source.empty:
            source = texts_in(source)
            self._rows = source.index
        elif self._rows is not None and columns is not None:
            source = align_columns(source, columns)
        self.columns = list(source.columns) if isinstance(source, pd.DataFrame) else None
        self._stacked = sources.stacked(network, source, itemised=itemised)
        self._items: Any = None
        if self._stacked is None:
            with seeded_torch(seed, "examples"):
                self._items = sources.listed(network, source, name, itemised=itemised)
        self._are_whole = itemised and not isinstance(source, Dataset | DataLoader)
        self._length = length(self._stacked) if self._items is None else len(self._items)
        if self._length == 0:
            raise ConceptLensError(f"There are no examples in {name}. Give some.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        """One decoded example, without its label or a batch axis."""
        with seeded_torch(self._seed, "examples"):
            return self._decode(index)

    def given(self, index: int) -> Any:
        """One example in the user's own form, without its label. A table's row stays a table."""
        if self._items is None:
            return pick(self._stacked, index if self.columns is None else slice(index, index + 1))
        with seeded_torch(self._seed, "examples"):
            return self._unlabelled(index)

    def first(self) -> Batch:
        """A batch that holds the first example."""
        with seeded_torch(self._seed, "examples"):
            return self.batches(slice(0, 1))[0]

    def batches(self, rows: slice) -> list[Batch]:
        """``rows`` before tokenizing, in one batch for each run of equal shapes."""
        if self._items is not None:
            return join([self._decode(index) for index in range(rows.start, rows.stop)])
        batch = pick(self._stacked, rows)
        return [batch.copy() if isinstance(batch, pd.DataFrame) else as_tensors(batch)]

    def preview(self, index: int) -> bytes | str:
        """A JPEG thumbnail or a line of text."""
        return preview(self.network, self[index])

    def label(self, index: int) -> str | None:
        """The path or the text, for an example that has one."""
        item = self._source_of(index)
        return None if item is None else decoded(str(item))

    def title(self, index: int) -> str:
        """A short name for a list of results: the file's, the text's start, or the row's."""
        if isinstance(item := self._source_of(index), os.PathLike):
            return "/".join(Path(item).parts[-2:]).lstrip("/")
        if item and item.strip():
            return item if len(item) <= _LONGEST_TITLE else f"{item[: _LONGEST_TITLE - 1]}…"
        return f"input {index}" if self._rows is None else f"row {self._rows[index]}"

    def describe(self, index: int) -> str:
        """How a message names an example."""
        label = self.label(index)
        return f"example {index} of {self.name}" + (f" ({label[-80:]})" if label else "")

    def each_batch(
        self,
        work: Callable[[np.ndarray, Batch], None],
        *,
        progress: bool,
        score: ScoreFunction | None = None,
    ) -> None:
        """Call ``work(rows, prepared batch)`` until every example has been in one batch.

        Texts are gathered by length and never padded, so ``rows`` come in no set order. When memory
        runs out, ``work`` is called again on fewer of the same rows.

        Args:
            score: the user's function, if it is to be checked on a batch as the model is.
        """
        network, first = self.network, self.first()
        is_text = network.bundle.tokenizer is not None
        size = _TEXTS_SORTED_TOGETHER if is_text else network.batch_size(first)
        windows = [slice(k, min(k + size, len(self))) for k in range(0, len(self), size)]

        def step(rows: np.ndarray, batch: Batch, part: slice) -> int:
            work(rows[part], self._checked(network.prepare(pick(batch, part)), rows[part]))
            return len(rows[part])

        with (
            seeded_torch(self._seed, "examples"),
            track(f"Reading {self.name}", len(self), enabled=progress) as advance,
        ):
            for window, batches in zip(windows, self._decoded(windows), strict=True):
                starts = np.cumsum([window.start, *map(length, batches)])
                for start, whole in zip(starts, batches, strict=False):
                    for rows, batch in network.unpadded(whole):
                        check_batches(network, batch, score)
                        fitting = network.batch_size(pick(batch, slice(0, 1)))
                        for done in in_batches(
                            len(rows), fitting, partial(step, start + rows, batch)
                        ):
                            advance(done)

    def _decoded(self, windows: list[slice]) -> Iterator[list[Batch]]:
        """Each window's batches, decoded one window ahead if a core is free."""
        # With no core to spare, a decoding thread and its OpenMP team stall the model's threads.
        if self.network.device.type == "cpu" and torch.get_num_threads() >= cpu_count():
            yield from map(self.batches, windows)
            return
        with ThreadPoolExecutor(1) as thread:
            submitted = (thread.submit(copy_context().run, self.batches, each) for each in windows)
            for ready, _ in pairwise(chain(submitted, [None])):
                yield ready.result()  # type: ignore[union-attr]

    def _decode(self, index: int) -> Any:
        is_listed = self._items is not None
        return decode(
            self.network, self._unlabelled(index) if is_listed else pick(self._stacked, index)
        )

    def _unlabelled(self, index: int) -> Any:
        item = self._items[index]
        has_class = isinstance(item, tuple) and is_group(item) and is_class(item[-1])
        has_class = has_class and not self.network.caller.accepts(*item)
        is_whole = self._are_whole and not has_class
        if is_whole or (is_pair(item) and holds_text(self.network, item)):
            return item
        return without_labels(self.network, item, batched=False)

    def _source_of(self, index: int) -> str | os.PathLike[str] | None:
        item = self._items[index] if isinstance(self._items, list) else None
        if isinstance(item, tuple) and item:
            item = " | ".join(item) if is_pair(item) and holds_text(self.network, item) else item[0]
        return as_path(self.network, item) if isinstance(item, str | os.PathLike) else None

    def _checked(self, batch: Batch, rows: np.ndarray) -> Batch:
        for leaf in leaves(batch):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.sum().isnan():
                missing = leaf.isnan().reshape(len(leaf), -1).any(dim=1).nonzero()
                if len(missing):
                    raise ConceptLensError(
                        f"There is a NaN in {self.describe(rows[int(missing[0])])}. "
                        "Fill in the missing values, or remove the example."
                    )
        return batch


def _check_order(source: Any, name: str) -> None:
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        sampler = getattr(source.batch_sampler, "sampler", source.sampler)
        if not isinstance(sampler, SequentialSampler):
            raise ConceptLensError(
                f"The loader shuffles or samples {name}, so they would not match their labels. "
                "Give its dataset, or a loader with shuffle=False."
            )
