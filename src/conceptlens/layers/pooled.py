"""One row of activations, or of gradients, for each example of a set."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.items import fingerprints
from conceptlens.layers.axes import Activation, choose_pooling, ends_that_hold
from conceptlens.layers.hooks import Taps
from conceptlens.layers.naming import Layer
from conceptlens.layers.poolings import ENDS, POOLINGS
from conceptlens.network.batches import Batch
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer

_BYTES_IN_MEMORY = 2**30
_T = TypeVar("_T")


@dataclass(frozen=True)
class Activations:
    """A matrix ``(examples, width)`` for each layer, and a digest of each example."""

    rows: dict[str, np.ndarray]
    fingerprints: list[bytes]


@dataclass(frozen=True)
class Gradients:
    """A matrix ``(examples, width)`` for each layer, and the classes that the model predicted."""

    rows: dict[str, np.ndarray]
    scorer: Scorer
    predictions: np.ndarray


class LayerReader:
    """Reads any number of sets of examples at the same layers, pooled in the same way.

    Args:
        given: for layers whose directions are given, their width and pooling.

    Attributes:
        poolings: what ``"auto"`` came to at each layer that has been read.
    """

    def __init__(
        self,
        taps: Taps,
        *,
        pooling: str = "auto",
        given: Mapping[str, tuple[int, str]] | None = None,
        progress: bool = True,
    ) -> None:
        check_choice("pooling", pooling, POOLINGS)
        self._taps, self._progress, given = taps, progress, given or {}
        self._widths = {name: width for name, (width, _) in given.items()}
        self._wanted = {
            layer.name: given[layer.name][1]
            if pooling == "auto" and layer.name in given
            else pooling
            for layer in taps.layers
        }
        self._ends = {name: set(ENDS) for name, wanted in self._wanted.items() if wanted == "auto"}
        self.poolings: dict[str, str] = {}

    def activations(self, examples: Examples) -> Activations:
        """Each example passes once, as far as the deepest layer."""
        matrices: dict[str, np.ndarray] = {}
        digests = [b""] * len(examples)

        def work(rows: np.ndarray, batch: Batch) -> None:
            found = {}

            def read(layer: Layer, activation: Activation) -> None:
                found[layer.name] = self._pool(layer.name, activation, examples, gradient=False)

            for row, digest in zip(rows, fingerprints(batch), strict=True):
                digests[row] = digest
            self._taps.run(batch, len(rows), read, stop=True)
            _store(matrices, found, rows, examples, "activations")

        with self._taps.network.running():
            examples.each_batch(work, progress=self._progress)
        return Activations(matrices, digests)

    def gradients(self, examples: Examples, *, target: Target | None, score: Score) -> Gradients:
        """With no ``target``, the class that is predicted most often is differentiated."""
        found = self._gradients(examples, target, score, [])
        if target is None and found.scorer.target is not None:
            # The first batch's vote usually stands, which saves a pass just to count votes.
            winner = int(np.bincount(found.predictions).argmax())
            if winner != found.scorer.target:
                found = self._gradients(
                    examples, None, score, [replace(found.scorer, target=winner)]
                )
        for layer in self._taps.layers:
            if not found.rows[layer.name].any():
                raise _no_gradient(layer)
        for name, ends in self._ends.items():
            # A mean over positions that the model never reads would hide the concept.
            if len(ends) == 1 and self.poolings[name] == "mean":
                (self.poolings[name],) = ends
        return found

    def _gradients(
        self, examples: Examples, target: Target | None, score: Score, scorers: list[Scorer]
    ) -> Gradients:
        network = self._taps.network
        matrices: dict[str, np.ndarray] = {}
        predictions = np.zeros(len(examples), dtype=int)
        score = _differentiable(score) if callable(score) else score

        def work(rows: np.ndarray, batch: Batch) -> None:
            count = len(rows)

            def scores(output: Any) -> torch.Tensor:
                if not scorers:
                    scorers.append(
                        choose_scorer(network, output, count, target=target, score=score)
                    )
                if scorers[0].target is not None:
                    predictions[rows] = (
                        scorers[0].task.matrix(output, count).argmax(dim=1).cpu().numpy()
                    )
                return scorers[0](output, count)

            found = {
                name: self._pool(name, gradient, examples, gradient=True)
                for name, gradient in self._taps.gradients(batch, count, scores).items()
            }
            _store(matrices, found, rows, examples, "gradients")

        with network.running(gradients=True):
            examples.each_batch(
                work, progress=self._progress, score=score if callable(score) else None
            )
        return Gradients(matrices, scorers[0], predictions)

    def _pool(
        self, name: str, activation: Activation, examples: Examples, *, gradient: bool
    ) -> np.ndarray:
        if name not in self.poolings:
            wanted, width = self._wanted[name], self._widths.get(name)
            self.poolings[name] = choose_pooling(activation, name, wanted, width)
        if gradient and self._ends.get(name):
            self._ends[name] &= ends_that_hold(activation)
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
    taps: Taps, examples: Examples, reduce: Callable[[Activation], _T], *, progress: bool
) -> list[tuple[np.ndarray, _T]]:
    """Each batch's rows, and ``reduce`` of its activation at one layer, where the pass stops."""
    found: list[tuple[np.ndarray, _T]] = []

    def work(rows: np.ndarray, batch: Batch) -> None:
        taps.run(batch, len(rows), lambda _, seen: found.append((rows, reduce(seen))), stop=True)

    with taps.network.running():
        examples.each_batch(work, progress=progress)
    return found


def _differentiable(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def score(output: Any) -> Any:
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
        if not (finite := np.isfinite(part).all(axis=1)).all():
            where = examples.describe(rows[finite.argmin()])
            raise ConceptLensError(
                f"The {kind} at the layer {name!r} hold NaN or infinity for {where}. "
                "Check the model's weights, and that it can take this example."
            )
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


def _no_gradient(layer: Layer) -> ConceptLensError:
    remedy = 'Choose another layer, or score="logit" if a probability has saturated.'
    if isinstance(layer.module, torch.nn.RNNBase) and layer.part == 0:
        remedy = f"If the model reads the final hidden state, choose '{layer.name}[1]'."
    return ConceptLensError(
        f"The gradient at the layer {layer.name!r} is zero for every input: the score does not "
        f"depend on it, or passes through detach, no_grad or dead units. {remedy}"
    )
