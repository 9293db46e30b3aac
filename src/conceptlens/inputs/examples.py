"""A set of examples in any form, with its kind and its labels, as batches for the model."""

import copy
import os
import pickle
import random
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, cached_property, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from joblib import cpu_count
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler, Subset

from conceptlens.core.arrays import class_labels
from conceptlens.core.batching import in_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Notes, collecting, note_assumption, pass_on
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator, seeded_torch
from conceptlens.core.text import decoded
from conceptlens.inputs.decoding import DecodedFiles, as_tensors, decode, is_pair, is_picture
from conceptlens.inputs.kinds import preview
from conceptlens.inputs.sets import sources
from conceptlens.inputs.sets.contents import relative_names
from conceptlens.inputs.sets.kind import SetKind, kind_of_set
from conceptlens.inputs.sets.labels import holds_text, is_class, is_group, texts_in, without_labels
from conceptlens.inputs.sets.reading import read_labelled
from conceptlens.network.batches import Batch, join, leaves, length, pick
from conceptlens.network.network import Network
from conceptlens.network.oracle import check_batches
from conceptlens.network.outputs import ScoreFunction
from conceptlens.network.tokens import cut_to_fit
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.frames import as_table
from conceptlens.readers.images import without_pillows_warnings
from conceptlens.readers.tables import align_columns

_LONGEST_TITLE = 60  # In characters, so that it fits beside a result on one line.
_LONGEST_QUOTED_LABEL = 80  # In characters: a line of a message.
_MOST_THREADS = 8  # A judgement: Python's lock leaves little for more threads to gain.
# Enough that texts of one length fill a batch, and few enough to tokenize at once.
_TEXTS_SORTED_TOGETHER = 2048


class Examples:
    """Examples by position. Images and the items of a dataset are read only when needed.

    Args:
        source: a tensor, array or DataFrame; a tuple or dictionary of them; a list or dataset of
            examples; a loader or an iterator; a folder; an image, sentence or table file.
        name: what messages call the set, such as ``the inputs``.
        columns: for a table, the columns that the model takes. Others are dropped.
        seed: fixes a loader's shuffling and a dataset's random transforms.
        labelled: whether something is given apart for each example, so that their order matters.
        itemised: whether a list or an iterator holds what ``explain`` takes, and never batches.
        texts: whether a file or a table holds texts, though the model has no tokenizer.

    Attributes:
        labels: each example's, in a set that was read ``with_labels``. They are names wherever the
            set has names.
        class_names: those names in the set's own order, if it numbers its classes.
        hidden: the values of the columns that ``with_labels`` set aside.
        rows_given: the length of its table, before rows with no text were left out.
        other_splits: the folders or tables beside the split that it read.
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
        texts: bool = False,
    ) -> None:
        if labelled:
            _check_order(source, name)
        self.network = network
        self.name = name
        self.seed = seed
        self.labels: list[Any] = []
        self.class_names: tuple[str, ...] | None = None
        self.hidden: dict[str, Any] = {}
        self.rows_given: int | None = None
        self._label_column: str | None = None
        self.other_splits: tuple[Path, ...] = ()
        self._kept: DecodedFiles | None = None
        self._origins: Sequence[str | int] | None = None
        texts = texts or network.takes_text
        if isinstance(source, str | os.PathLike):
            source = sources.read_source(network, source, columns, lines=itemised or texts)
        source = sources.as_frame(network, source) if itemised else as_table(source)
        self._rows = source.index if isinstance(source, pd.DataFrame) else None
        if self._rows is not None and texts and not source.empty:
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

    @classmethod
    def with_labels(
        cls,
        network: Network,
        source: Any,
        labels: Any = None,
        *,
        name: str = "the inputs",
        seed: int = 0,
        hidden: Sequence[str] = (),
        columns: Sequence[Hashable] | None = None,
    ) -> Self:
        """A labelled set. A text that is too long for the model is cut, as it is in use.

        Args:
            labels: one for each example, or the name of a column. By default the set's own: its
                subfolders, its column of labels, or the last part of each item.
            hidden: further columns of a table that the model does not take.
        """
        found = read_labelled(network, source, labels, hidden)
        examples = cls(network, found.inputs, name=name, columns=columns, seed=seed, labelled=True)
        examples.labels = class_labels(found.labels, len(examples))
        examples.class_names = found.class_names
        examples._origins = found.origins
        examples.hidden = found.hidden
        examples.rows_given = found.rows_given
        examples._label_column = labels if isinstance(labels, str) else None
        examples.other_splits = found.other_splits
        examples._cut_long_texts()
        return examples

    @cached_property
    def kind(self) -> SetKind:
        """What the examples are."""
        return "image" if self.holds_pictures else kind_of_set(self.network, self[0])

    @cached_property
    def holds_pictures(self) -> bool:
        """Whether they are files or Pillow's images, which have yet to be preprocessed."""
        return self._items is not None and is_picture(self.given(0))

    @property
    def origins(self) -> Sequence[str | int]:
        """Each example's file, by a relative name, or else its position among those given."""
        if self._origins is not None:
            return self._origins
        sources = [self._source_of(index) for index in range(len(self))]
        files = [each for each in sources if isinstance(each, os.PathLike)]
        return relative_names(files) if len(files) == len(self) else range(len(self))

    def some_of_each_class(self, most: int) -> list[int]:
        """The rows of up to ``most`` random examples of each label, in their own order."""
        taken: Counter[Any] = Counter()
        rows = []
        for row in generator(self.seed, "samples").permutation(len(self)).tolist():
            taken[self.labels[row]] += 1
            if taken[self.labels[row]] <= most:
                rows.append(row)
        return sorted(rows)

    def subset(self, rows: Sequence[int]) -> Self:
        """Some of the examples, with their labels and origins."""
        some = copy.copy(self)
        origins = self.origins
        some._length = len(rows)
        some._origins = [origins[row] for row in rows]
        some.labels = [self.labels[row] for row in rows] if self.labels else []
        some._rows = None if self._rows is None else self._rows[list(rows)]
        if self._items is None:
            some._stacked = pick(self._stacked, np.array(rows))
        elif isinstance(self._items, list):
            some._items = [self._items[row] for row in rows]
        else:
            some._items = Subset(self._items, rows)
        return some

    def for_bundle(self, bundle: ModelBundle) -> Self:
        """The same set, for other weights or other preprocessing."""
        same = copy.copy(self)
        same.network = Network(bundle, batch_size=self.network.given_batch_size)
        if self._kept is not None:
            same.keep_decoded()
        if self.labels:
            same._cut_long_texts()
        return same

    def split_at(self, path: Path) -> Self:
        """One of the ``other_splits``. A folder of test images often has no labels."""
        if path.is_dir() and self.holds_pictures:
            return type(self)(self.network, path, name=path.name)
        hidden = list(self.hidden)
        return self.with_labels(
            self.network, path, self._label_column, name=path.name, hidden=hidden
        )

    def keep_decoded(self) -> None:
        """For work that reads each image file several times."""
        self._kept = DecodedFiles()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        """One decoded example, without its label or a batch axis."""
        with seeded_torch(self.seed, "examples"):
            return self._decode(index)

    def given(self, index: int) -> Any:
        """One example in the user's own form, without its label. A table's row stays a table."""
        if self._items is None:
            return pick(self._stacked, index if self.columns is None else slice(index, index + 1))
        with seeded_torch(self.seed, "examples"):
            return self._unlabelled(index)

    def as_inputs(self) -> Any:
        """All the examples, without their labels, in a form that any call takes."""
        return self._stacked if self._items is None else list(map(self.given, range(len(self))))

    def first(self) -> Batch:
        """A batch that holds the first example."""
        with seeded_torch(self.seed, "examples"):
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
        item = self._source_of(index)
        if isinstance(item, os.PathLike):
            return "/".join(Path(item).parts[-2:]).lstrip("/")
        if item and item.strip():
            return item if len(item) <= _LONGEST_TITLE else f"{item[: _LONGEST_TITLE - 1]}…"
        return f"input {index}" if self._rows is None else f"row {self._rows[index]}"

    def describe(self, index: int) -> str:
        """How a message names an example."""
        is_file = isinstance(self._source_of(index), os.PathLike)
        label = self.title(index) if is_file else self.label(index)
        origin = index if self._origins is None else self._origins[index]
        place = f"example {origin} of {self.name}"
        return f"{place} ({label[-_LONGEST_QUOTED_LABEL:]})" if label else place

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
        network = self.network
        first = self.first()
        size = _TEXTS_SORTED_TOGETHER if network.takes_text else network.batch_size(first)
        windows = [slice(k, min(k + size, len(self))) for k in range(0, len(self), size)]
        peaks: list[tuple[np.ndarray, torch.Tensor]] = []

        def step(rows: np.ndarray, batch: Batch, part: slice) -> int:
            batch = network.prepare(pick(batch, part))
            for leaf in leaves(batch):
                if torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.numel():
                    peaks.append((rows[part], leaf.reshape(len(leaf), -1).amax(dim=1)))
            work(rows[part], batch)
            return len(rows[part])

        with (
            seeded_torch(self.seed, "examples"),
            track(f"Reading {self.name}", len(self), enabled=progress) as advance,
            closing(self._decoded(windows)) as ready,
            ExitStack() as at_the_end,
        ):
            # Looking at each batch would stall an accelerator. A NaN also explains any other error.
            at_the_end.callback(self._refuse_nan, peaks)
            for window, batches in zip(windows, ready, strict=True):
                starts = np.cumsum([window.start, *map(length, batches)])
                for start, whole in zip(starts, batches, strict=False):
                    for rows, batch in network.unpadded(whole):
                        check_batches(network, batch, score)
                        fitting = network.batch_size(pick(batch, slice(0, 1)))
                        for done in in_batches(
                            len(rows), fitting, partial(step, start + rows, batch)
                        ):
                            advance(done)

    def _decoded(self, windows: list[slice]) -> Generator[list[Batch], None, None]:
        """Each window's batches, decoded one window ahead by the cores that are free."""
        # With no core to spare, a decoding thread stalls the model's threads.
        spare = cpu_count() - (torch.get_num_threads() if self.network.device.type == "cpu" else 0)
        if spare < 1 or self._items is None:
            yield from map(self.batches, windows)
            return
        count = min(spare, _MOST_THREADS) if self._decodes_in_any_order() else 1

        def read(rows: np.ndarray) -> tuple[list[Any], Notes]:
            notes: Notes = {}
            with collecting(notes):
                return [self._decode(index) for index in rows.tolist()], notes

        with without_pillows_warnings(), ThreadPoolExecutor(count, initializer=_one_core) as pool:
            started = (pool.map(read, np.array_split(np.r_[each], count)) for each in windows)
            # Taking them in pairs starts the next window before this one is waited for.
            for ready, _ in pairwise(chain(started, [()])):
                items, notes = zip(*ready, strict=True)
                pass_on(chain(*notes))
                yield join([*chain(*items)])

    def _decodes_in_any_order(self) -> bool:
        """True of files, unless their transforms are random. A dataset may share one open file."""
        is_folder = type(self._items).__module__ == "torchvision.datasets.folder"
        if not is_folder and not isinstance(self._source_of(0), os.PathLike):
            return False

        def states() -> bytes:
            legacy = np.random.get_state()  # noqa: NPY002
            return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), legacy))

        with seeded_torch(self.seed, "examples"):
            before = states()
            self._decode(0)
            return states() == before

    def _decode(self, index: int) -> Any:
        if self._items is None:
            return decode(self.network, pick(self._stacked, index))
        example = self._unlabelled(index)
        if self._kept is not None and isinstance(example, os.PathLike):
            return self._kept.decoded(self.network, example)
        return decode(self.network, example)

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
        return item if isinstance(item, str | os.PathLike) else None

    def _cut_long_texts(self) -> None:
        if not self.network.takes_text or self.kind not in ("text", "pair"):
            return
        whole = self._items
        self._items = cut_to_fit(self.network.bundle, self._items)
        cut = [k for k, text in enumerate(self._items) if text != whole[k]]
        if cut:
            note_assumption(
                f"Texts longer than the model accepts were cut to fit: {len(cut):,} of "
                f"{len(self):,}. The first is input {self.origins[cut[0]]}."
            )

    def _refuse_nan(self, peaks: list[tuple[np.ndarray, torch.Tensor]]) -> None:
        """``peaks`` holds some rows and their largest values, which are NaN if any value is."""
        if not peaks:
            return
        rows = np.concatenate([some for some, _ in peaks])
        values = torch.cat([each.to(self.network.device) for _, each in peaks])
        missing = rows[values.isnan().numpy(force=True)]
        if len(missing):
            raise ConceptLensError(
                f"There is a NaN in {self.describe(missing.min())}. "
                "Fill in the missing values, or remove the example."
            )


_libraries = cache(ThreadpoolController)


def _one_core() -> None:
    """Or each thread would start an OpenMP team. ``torch.set_num_threads`` would reach others."""
    torch.get_num_threads()  # PyTorch sets a thread's limit on first use.
    _libraries().select(prefix=["libgomp", "libiomp", "libomp"]).limit(limits=1)


def _check_order(source: Any, name: str) -> None:
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        sampler = getattr(source.batch_sampler, "sampler", source.sampler)
        if not isinstance(sampler, SequentialSampler):
            raise ConceptLensError(
                f"The loader shuffles or samples {name}, so their order would not match the "
                "labels. Give its dataset, or a loader with shuffle=False."
            )
