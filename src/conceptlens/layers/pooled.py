"""One row of activations, or of gradients, for each example of a set."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from conceptlens.core.batching import is_out_of_memory
from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.inputs.examples import Examples
from conceptlens.layers import ENDS, POOLINGS
from conceptlens.layers.activations import refuse_nan
from conceptlens.layers.axes import Activation
from conceptlens.layers.hooks import HookedLayers, no_gradient
from conceptlens.network.batches import Batch, fingerprints, in_order, is_tokenized, pick
from conceptlens.network.devices import batch_values, memory_of
from conceptlens.network.outputs import Output, ScoreFunction
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer

_BYTES_IN_MEMORY = 2**30
_T = TypeVar("_T")


@dataclass(frozen=True)
class Activations:
    """A matrix ``(examples, width)`` for each layer, and a digest of each example."""

    rows: dict[str, torch.Tensor]
    fingerprints: list[int]

    def folds(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Each example's fold. Copies share one, so that none tests what its original formed."""
        groups = {digest: k for k, digest in enumerate(dict.fromkeys(self.fingerprints))}
        return random.permutation(len(groups))[[groups[each] for each in self.fingerprints]] % count


@dataclass(frozen=True)
class Gradients:
    """A matrix ``(examples, width)`` for each layer, and which examples get the target.

    ``zeros`` counts the rows that are zero, at each layer. ``sample`` holds some examples'
    activations by layer and pooling, in no set order.
    """

    rows: dict[str, torch.Tensor]
    scorer: Scorer
    chosen: np.ndarray
    zeros: dict[str, int]
    sample: dict[tuple[str, str], torch.Tensor]


class LayerReader:
    """Reads any number of sets of examples at the same layers, pooled in the same way.

    Args:
        given: for layers whose directions are given, their width and pooling.

    Attributes:
        poolings: what ``"auto"`` came to at each layer that has been read.
    """

    def __init__(
        self,
        hooks: HookedLayers,
        *,
        pooling: str = "auto",
        given: Mapping[str, tuple[int, str]] | None = None,
        progress: bool = True,
    ) -> None:
        check_choice("pooling", pooling, POOLINGS)
        self.hooks, self._progress = hooks, progress
        self._widths = {name: width for name, (width, _) in (given or {}).items()}
        self._wanted = {layer.name: pooling for layer in hooks.layers}
        if given and pooling == "auto":
            self._wanted |= {name: own for name, (_, own) in given.items()}
        self._ends: dict[str, torch.Tensor] = {}
        self.poolings: dict[str, str] = {}
        self._device = torch.device("cpu")

    def on_device(self, work: Callable[[], _T]) -> _T:
        """``work()``, with rows kept on the model's device; again without, if memory runs out."""
        if (device := self.hooks.network.device).type not in ("cpu", "mps"):  # MPS has no float64.
            self._device = device
            try:
                return work()
            except (RuntimeError, ConceptLensError) as error:
                if not is_out_of_memory(error.__cause__ or error):
                    raise
            finally:
                self._device = torch.device("cpu")
        return work()

    def activations(
        self, examples: Examples, *, watch: Callable[[Batch], None] = lambda _: None
    ) -> Activations:
        """Each example passes once, as far as the deepest layer. ``watch`` sees each batch."""
        self._meet_longest(examples)
        matrices: dict[str, torch.Tensor] = {}
        digests = []

        def work(rows: np.ndarray, batch: Batch) -> None:
            own = fingerprints(batch, self.hooks.network.device)
            watch(batch)
            found = self.hooks.read(batch, lambda seen: self._pool(seen, examples))
            self._store(matrices, found, rows, len(examples))
            digests.append((rows, own))

        with self.hooks.network.running():
            examples.each_batch(work, progress=self._progress)
        for name, matrix in matrices.items():
            refuse_nan(matrix, "activations", name, examples, np.arange(len(matrix)))
        return Activations(matrices, in_order(digests).tolist())

    def gradients(
        self, examples: Examples, *, target: Target | None, score: Score, sample: int = 0
    ) -> Gradients:
        """With no ``target``, the class that is predicted most often is differentiated.

        The same pass keeps the activations of up to ``sample`` examples, evenly spread.
        """
        self._meet_longest(examples)
        score = _differentiable(score) if callable(score) else score
        # A target of several tokens must be known before the first pass, which appends it.
        is_text = self.hooks.network.outputs == "next_token" and isinstance(target, str)
        known = [self.hooks.scorer(examples.first(), target=target, score=score)] if is_text else []
        found, firsts = self._gradients(examples, score, target, sample, *known)
        # The first batch's vote usually stands, which saves a pass just to count votes.
        elected = found.scorer.elected(firsts)
        if target is None and elected.target != found.scorer.target:
            found, _ = self._gradients(examples, score, None, sample, elected)
        for layer in self.hooks.layers:
            if found.zeros[layer.name] == len(examples):
                raise no_gradient(layer)
        for name, ends in self._ends.items():
            # A mean over positions that the model never reads would hide the concept.
            if ends.sum() == 1 and self.poolings[name] == "mean":
                self.poolings[name] = ENDS[int(ends.nonzero())]
        return found

    def _gradients(
        self, examples: Examples, score: Score, target: Target | None, sample: int, *settled: Scorer
    ) -> tuple[Gradients, np.ndarray]:
        """With each example's first choice of class. The first batch may settle the scorer."""
        network, scorers = self.hooks.network, list(settled)
        choose = partial(choose_scorer, network, target=target, score=score)
        matrices: dict[str, torch.Tensor] = {}
        firsts, chosen = np.zeros(len(examples), dtype=int), np.zeros(len(examples), dtype=bool)
        waiting: list[tuple[np.ndarray, torch.Tensor]] = []

        def fetch() -> None:
            rows = np.concatenate([some for some, _ in waiting])
            matrix = torch.cat([part for _, part in waiting])
            scorers[0].of_matrix(matrix)  # It refuses NaN.
            firsts[rows], chosen[rows] = matrix.argmax(dim=1).cpu(), scorers[0].chooses(matrix)
            waiting.clear()

        def scores(rows: np.ndarray, output: Output) -> torch.Tensor:
            if not scorers:
                scorers.append(choose(output, len(rows)))
            task, name, column = scorers[0].task, scorers[0].name, scorers[0].target or 0
            matrix = task.matrix(output, len(rows))
            # Outputs are fetched together, since each fetch stalls an accelerator.
            if waiting and len(waiting) * matrix.numel() > batch_values(matrix.device):
                fetch()
            waiting.append((rows, matrix.detach().clone()))
            return task.scores(task.widened(matrix), name, column)

        kept: dict[tuple[str, str], list[torch.Tensor]] = defaultdict(list)
        stride, done = -(-len(examples) // max(sample, 1)), 0

        def work(rows: np.ndarray, batch: Batch) -> None:
            nonlocal done
            seen: dict[tuple[str, str], torch.Tensor] = {}

            def watch(activation: Activation) -> None:
                seen.update(self._every_pooling(activation, examples) if sample else {})

            slopes = self.hooks.gradients(batch, partial(scores, rows), watch=watch)
            found = {at: self._pool(each, examples, gradient=True) for at, each in slopes.items()}
            self._store(matrices, found, rows, len(examples))
            for key, part in seen.items():
                kept[key].append(
                    part[-done % stride : len(rows) : stride].to(self._device, copy=True)
                )
            done += len(rows)

        custom = score if callable(score) else None
        with network.running(gradients=True):
            examples.each_batch(work, progress=self._progress, score=custom)
        fetch()
        zeros = {}
        for name, matrix in matrices.items():
            refuse_nan(matrix, "gradients", name, examples, np.arange(len(matrix)))
            zeros[name] = int(((matrix.amax(dim=1) == 0) & (matrix.amin(dim=1) == 0)).sum())
        joined = {key: torch.cat(parts) for key, parts in kept.items()}
        return Gradients(matrices, scorers[0], chosen, zeros, joined), firsts

    def _every_pooling(
        self, activation: Activation, examples: Examples
    ) -> dict[tuple[str, str], torch.Tensor]:
        """Only the last gradient settles whether a sequence is pooled at one end."""
        name, rows = activation.layer, self._pool(activation, examples)
        is_open = activation.is_sequence and self._wanted[name] == "auto"
        ends = {(name, end): activation.rows(end) for end in ENDS if is_open}
        return ends | {(name, self.poolings[name]): rows}

    def _meet_longest(self, examples: Examples) -> None:
        """A flattened text is followed by zeros, up to the length of the first set's longest."""
        network = self.hooks.network
        if self._widths or not is_tokenized(first := network.prepare(examples.first())):
            return

        def look(seen: Activation) -> None:
            if seen.length and seen.pooling(self._wanted[seen.layer], None) == "flatten":
                self._widths[seen.layer] = seen.values[0].numel()

        self.hooks.read(first, look)
        if self._widths:
            batches = map(network.prepare, examples.batches(slice(0, len(examples))))
            longest = max(batches, key=lambda batch: batch["input_ids"].shape[1])
            self.hooks.read(pick(longest, slice(0, 1)), look)

    def _pool(
        self, activation: Activation, examples: Examples, gradient: bool = False
    ) -> torch.Tensor:
        if (name := activation.layer) not in self.poolings:
            self.poolings[name] = activation.pooling(self._wanted[name], self._widths.get(name))
        if gradient and self._wanted[name] == "auto":
            self._ends[name] = activation.ends_that_hold() & self._ends.get(name, True)
        if activation.of_text:
            activation = activation.padded(self._widths.get(name, 0))
        rows = activation.rows(self.poolings[name], gradient=gradient)
        width = self._widths.setdefault(name, rows.shape[1])
        if rows.shape[1] != width:
            raise ConceptLensError(
                f"The layer {name!r} is {rows.shape[1]:,} wide for some of {examples.name}, and "
                f"{width:,} wide for earlier examples. Give examples of one size, "
                'or average over positions with pooling="mean".'
            )
        return rows

    def _store(
        self,
        matrices: dict[str, torch.Tensor],
        found: dict[str, torch.Tensor],
        rows: np.ndarray,
        count: int,
    ) -> None:
        """A set may fill a quarter of an accelerator. A larger one stays in memory, or on disk."""
        size = count * sum(part[0].nbytes for part in found.values())
        stays = self._device.type != "cpu" and size <= memory_of(self._device) // 4
        # Unlike an array of rows, a slice need not be sent to the device.
        places = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        for name, part in found.items():
            part = part.to(self._device if stays else "cpu")
            if name not in matrices:
                make = (
                    part.new_empty if stays or size <= _BYTES_IN_MEMORY else partial(_on_disk, part)
                )
                matrices[name] = make((count, part.shape[1]))
            matrices[name][places] = part


def read_each(
    hooks: HookedLayers, examples: Examples, reduce: Callable[[Activation], _T], *, progress: bool
) -> list[tuple[np.ndarray, _T]]:
    """Each batch's rows, and ``reduce`` of its activation at one layer, which must be finite."""
    found: list[tuple[np.ndarray, _T]] = []

    def work(rows: np.ndarray, batch: Batch) -> None:
        def keep(seen: Activation) -> None:
            refuse_nan(seen.values, "activations", seen.layer, examples, rows)
            found.append((rows, reduce(seen)))

        hooks.read(batch, keep)

    with hooks.network.running():
        examples.each_batch(work, progress=progress)
    return found


def _differentiable(function: ScoreFunction) -> ScoreFunction:
    def score(output: Output) -> Any:
        try:
            return function(output)
        except RuntimeError as error:
            if "requires grad" not in str(error):
                raise
            raise ConceptLensError(
                "The score function turns the output into a NumPy array, which has no gradient. "
                "Write it with PyTorch operations alone, without numpy() or detach()."
            ) from error

    return score


def _on_disk(like: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """A matrix in a file with no name, which vanishes with the matrix or the process."""
    size = shape[0] * shape[1] * like.itemsize
    if shutil.disk_usage(tempfile.gettempdir()).free < size:
        raise ConceptLensError(
            f"The activations take {size / 1e9:.1f} GB, which is more than is free in "
            f'{tempfile.gettempdir()}. Use pooling="mean" or fewer examples, or set TMPDIR.'
        )
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, like.numpy().dtype, "w+", shape=shape))
