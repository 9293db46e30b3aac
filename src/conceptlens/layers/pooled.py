"""One row of activations, or of gradients, for each example of a set."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.inputs.examples import Examples
from conceptlens.layers import ENDS, POOLINGS
from conceptlens.layers.activations import refuse_nan
from conceptlens.layers.axes import Activation, is_tokenized
from conceptlens.layers.hooks import HookedLayers, no_gradient
from conceptlens.network.batches import Batch, fingerprints, pick
from conceptlens.network.outputs import Output, ScoreFunction
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer

_BYTES_IN_MEMORY = 2**30
_T = TypeVar("_T")


@dataclass(frozen=True)
class Activations:
    """A matrix ``(examples, width)`` for each layer, and a digest of each example."""

    rows: dict[str, np.ndarray]
    fingerprints: list[bytes]

    def folds(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Each example's fold. Copies share one, so that none tests what its original formed."""
        groups = {digest: k for k, digest in enumerate(dict.fromkeys(self.fingerprints))}
        return random.permutation(len(groups))[[groups[each] for each in self.fingerprints]] % count


@dataclass(frozen=True)
class Gradients:
    """A matrix ``(examples, width)`` for each layer, and which examples get the target."""

    rows: dict[str, np.ndarray]
    scorer: Scorer
    chosen: np.ndarray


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
        self._ends = {name: set(ENDS) for name, wanted in self._wanted.items() if wanted == "auto"}
        self.poolings: dict[str, str] = {}

    def activations(self, examples: Examples) -> Activations:
        """Each example passes once, as far as the deepest layer."""
        self._meet_longest(examples)
        matrices: dict[str, np.ndarray] = {}
        digests = [b""] * len(examples)

        def work(rows: np.ndarray, batch: Batch) -> None:
            for row, digest in zip(rows, fingerprints(batch), strict=True):
                digests[row] = digest
            found = self.hooks.read(batch, lambda seen: self._pool(seen, examples))
            _store(matrices, found, rows, examples, "activations")

        with self.hooks.network.running():
            examples.each_batch(work, progress=self._progress)
        return Activations(matrices, digests)

    def gradients(self, examples: Examples, *, target: Target | None, score: Score) -> Gradients:
        """With no ``target``, the class that is predicted most often is differentiated."""
        self._meet_longest(examples)
        score = _differentiable(score) if callable(score) else score
        found, firsts = self._gradients(examples, score, target)
        # The first batch's vote usually stands, which saves a pass just to count votes.
        elected = found.scorer.elected(firsts)
        if target is None and elected.target != found.scorer.target:
            found, _ = self._gradients(examples, score, None, elected)
        for layer in self.hooks.layers:
            if not found.rows[layer.name].any():
                raise no_gradient(layer)
        for name, ends in self._ends.items():
            # A mean over positions that the model never reads would hide the concept.
            if len(ends) == 1 and self.poolings[name] == "mean":
                (self.poolings[name],) = ends
        return found

    def _gradients(
        self, examples: Examples, score: Score, target: Target | None, *settled: Scorer
    ) -> tuple[Gradients, np.ndarray]:
        """With each example's first choice of class. The first batch may settle the scorer."""
        network, scorers = self.hooks.network, list(settled)
        choose = partial(choose_scorer, network, target=target, score=score)
        matrices: dict[str, np.ndarray] = {}
        firsts, chosen = np.zeros(len(examples), dtype=int), np.zeros(len(examples), dtype=bool)

        def scores(rows: np.ndarray, output: Output) -> torch.Tensor:
            if not scorers:
                scorers.append(choose(output, len(rows)))
            matrix = scorers[0].task.matrix(output, len(rows))
            firsts[rows] = matrix.argmax(dim=1).cpu().numpy()
            chosen[rows] = scorers[0].chooses(matrix)
            return scorers[0].of_matrix(matrix)

        def work(rows: np.ndarray, batch: Batch) -> None:
            slopes = self.hooks.gradients(batch, partial(scores, rows))
            found = {at: self._pool(each, examples, gradient=True) for at, each in slopes.items()}
            _store(matrices, found, rows, examples, "gradients")

        custom = score if callable(score) else None
        with network.running(gradients=True):
            examples.each_batch(work, progress=self._progress, score=custom)
        return Gradients(matrices, scorers[0], chosen), firsts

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
    ) -> np.ndarray:
        if (name := activation.layer) not in self.poolings:
            self.poolings[name] = activation.pooling(self._wanted[name], self._widths.get(name))
        if gradient and self._ends.get(name):
            self._ends[name] &= activation.ends_that_hold()
        if activation.of_text:
            activation = activation.padded(self._widths.get(name, 0))
        rows = activation.rows(self.poolings[name], gradient=gradient).cpu().numpy()
        width = self._widths.setdefault(name, rows.shape[1])
        if rows.shape[1] != width:
            raise ConceptLensError(
                f"The layer {name!r} is {rows.shape[1]:,} wide for some of {examples.name}, and "
                f"{width:,} wide for earlier examples. Give examples of one size, "
                'or average over positions with pooling="mean".'
            )
        return rows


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


def _store(
    matrices: dict[str, np.ndarray],
    found: dict[str, np.ndarray],
    rows: np.ndarray,
    examples: Examples,
    kind: str,
) -> None:
    spill = len(examples) * sum(part[0].nbytes for part in found.values()) > _BYTES_IN_MEMORY
    for name, part in found.items():
        refuse_nan(torch.from_numpy(part), kind, name, examples, rows)
        if name not in matrices:
            shape = (len(examples), part.shape[1])
            matrices[name] = _on_disk(shape, part.dtype) if spill else np.empty(shape, part.dtype)
        matrices[name][rows] = part


def _on_disk(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """A matrix in a file with no name, which vanishes with the matrix or the process."""
    size = shape[0] * shape[1] * dtype.itemsize
    if shutil.disk_usage(tempfile.gettempdir()).free < size:
        raise ConceptLensError(
            f"The activations take {size / 1e9:.1f} GB, which is more than is free in "
            f'{tempfile.gettempdir()}. Use pooling="mean" or fewer examples, or set TMPDIR.'
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype=dtype, mode="w+", shape=shape)
