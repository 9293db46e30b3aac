"""A set of examples in any form, as batches for the model."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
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
from PIL.Image import Image
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from conceptlens.core.batching import in_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import track
from conceptlens.core.seeding import seeded_torch
from conceptlens.core.text import decoded
from conceptlens.inputs import items
from conceptlens.inputs.previews import preview
from conceptlens.network.batches import Batch, leaves, length, pick
from conceptlens.network.network import Network
from conceptlens.network.oracle import check_batches
from conceptlens.network.outputs import ScoreFunction
from conceptlens.readers.categories import text_columns
from conceptlens.readers.frames import as_table
from conceptlens.readers.images import is_image_file, list_images
from conceptlens.readers.paths import path_hint
from conceptlens.readers.tables import align_columns, is_table_file, read_table
from conceptlens.readers.text import read_sentences, read_text

_MOST_ARGUMENTS = 4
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
    ) -> None:
        if labelled:
            _check_order(source, name)
        self.network, self.name, self._seed = network, name, seed
        if isinstance(source, str | os.PathLike):
            source = read_source(network, source, columns)
        if isinstance(source := as_table(source), pd.DataFrame):
            source = _model_columns(network, source, columns)
        self.columns = list(source.columns) if isinstance(source, pd.DataFrame) else None
        self._stacked = _stacked(network, source)
        self._items: Any = None
        if self._stacked is None:
            with seeded_torch(seed, "examples"):
                self._items = _listed(network, source, name)
        self._length = length(self._stacked) if self._items is None else len(self._items)
        if self._length == 0:
            raise ConceptLensError(f"There are no examples in {name}. Give some.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        """One decoded example, without its label or a batch axis."""
        with seeded_torch(self._seed, "examples"):
            return self._decode(index)

    def first(self) -> Batch:
        """A batch that holds the first example."""
        with seeded_torch(self._seed, "examples"):
            return self.batches(slice(0, 1))[0]

    def batches(self, rows: slice) -> list[Batch]:
        """``rows`` before tokenizing, in one batch for each run of equal shapes."""
        if self._items is not None:
            return items.join([self._decode(index) for index in range(rows.start, rows.stop)])
        batch = pick(self._stacked, rows)
        return [batch.copy() if isinstance(batch, pd.DataFrame) else items.as_tensors(batch)]

    def preview(self, index: int) -> bytes | str:
        """A JPEG thumbnail or a line of text."""
        return preview(self.network.bundle, self[index])

    def label(self, index: int) -> str | None:
        """The path or the sentence, for an example that has one."""
        item = self._items[index] if isinstance(self._items, list) else None
        return decoded(str(item)) if isinstance(item, str | os.PathLike) else None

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
        if self._items is None:
            return items.decode(self.network, pick(self._stacked, index))
        item = items.without_labels(self.network, self._items[index], batched=False)
        return items.decode(self.network, item)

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


def read_source(
    network: Network, source: str | os.PathLike[str], columns: Sequence[Hashable] | None = None
) -> Any:
    """The pictures' paths, the sentences or the table at a path; or a lone sentence itself."""
    takes_text = network.bundle.tokenizer is not None
    path = Path(source).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long sentence.)
        if takes_text and isinstance(source, str) and " " in source and not path.suffix.strip("."):
            return [source]
        raise ConceptLensError(f"There is no file or folder {source}. {path_hint(path)}")
    if path.is_dir():
        texts = sorted(path.rglob("[!.]*.txt")) if takes_text else []
        if takes_text and not texts:
            raise ConceptLensError(f"The folder {path} holds no .txt files. Put the texts in it.")
        if len(texts) == 1:
            return read_sentences(texts[0])
        return [read_text(file).strip() for file in texts] or list_images(path)
    if is_image_file(path):
        return [path]
    if takes_text and not is_table_file(path):
        return read_sentences(path)
    return read_table(path, columns=columns, model=network.bundle.model)


def _model_columns(
    network: Network, table: pd.DataFrame, columns: Sequence[Hashable] | None
) -> Any:
    if network.bundle.tokenizer is None or table.empty:
        return table if columns is None else align_columns(table, columns)
    texts = [table[name] for name in text_columns(table)]
    if not texts:
        raise ConceptLensError("The model reads text, but the table has none. Give sentences.")
    return max(texts, key=lambda text: text.astype(str).str.len().mean()).dropna().tolist()


def _stacked(network: Network, source: Any) -> Batch | None:
    """``source`` as one large batch, if its examples already lie along an axis."""
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, Mapping):
        arguments = items.without_labels(network, source, batched=True)
        if "input_ids" in arguments and not items.is_array(arguments["input_ids"]):
            return None
        return arguments
    if isinstance(source, tuple) and 0 < len(source) <= _MOST_ARGUMENTS:
        if all(items.is_array(part) and part.ndim > 0 for part in source):
            return items.without_labels(network, source, batched=True)
    elif items.is_array(source) and (torch.is_tensor(source) or source.dtype.kind in "biuf"):
        return source[None] if items.is_one_example(network, tuple(source.shape)) else source
    return None


def _listed(network: Network, source: Any, name: str) -> Any:
    """A sequence of single examples. Whatever can be read only in order is read now."""
    if isinstance(source, Image):
        return [source]
    if isinstance(source, Mapping):
        return items.split(dict(source))
    if isinstance(source, pd.Series | np.ndarray):
        source = source.tolist()
    in_order_only = isinstance(source, DataLoader | IterableDataset | list | tuple)
    if not in_order_only and hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        return source
    if not isinstance(source, Iterable):
        raise ConceptLensError(
            f"A {type(source).__name__} cannot be used as {name}. "
            "Give a tensor, a list, a dataset, a loader, a folder or a file."
        )
    is_loader = isinstance(source, DataLoader) and source.batch_sampler is not None
    usually_batches = not isinstance(source, list | tuple | IterableDataset)
    if isinstance(source, list | tuple) and source:
        usually_batches = items.scores_each_row(network, source[0])
    listed = []
    for item in source:
        if is_loader or items.is_batch(network, item, default=usually_batches):
            is_sentences = isinstance(item, list | tuple) and isinstance(item[0], str)
            batch = list(item) if is_sentences else item
            listed += items.split(
                batch if is_sentences else items.without_labels(network, batch, batched=True)
            )
        else:
            listed.append(item)
    return listed
