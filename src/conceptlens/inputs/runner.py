"""Running a model on a set or on a batch, and keeping its scores for each input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Self, TypeVar

import numpy as np
import torch

from conceptlens.core.batching import in_batches, map_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import seeded_torch
from conceptlens.inputs.decoding import as_tensors
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch, length, pick
from conceptlens.network.outputs import Output
from conceptlens.network.tasks import Scorer, Task

# Runs a batch, and gives the model's output with one row of features for each input.
Capture = Callable[[Batch], tuple[Output, torch.Tensor]]

_T = TypeVar("_T")


@dataclass(frozen=True)
class Outputs:
    """What a model gives m inputs.

    Attributes:
        scores: ``(m, K)``, with a column for each class, or one for the scorer's target.
        chosen: boolean ``(m, classes)``, the classes that the model predicts.
        values: the task's matrix ``(m, classes)``. It has no columns unless every class is scored,
            since a language model's would fill the memory.
        features: ``(m, d)``, what was captured on the way, if anything.
    """

    scores: np.ndarray
    chosen: np.ndarray
    values: np.ndarray
    features: np.ndarray

    @classmethod
    def of(cls, scorer: Scorer, matrix: torch.Tensor, features: np.ndarray) -> Self:
        """From the task's matrix."""
        matrix = matrix.cpu().double()
        return cls(
            scores=scorer.of_matrix(matrix).reshape(len(matrix), -1).numpy(),
            chosen=scorer.task.predicts(matrix).numpy(),
            values=matrix.numpy() if scorer.every_class else np.empty((len(matrix), 0)),
            features=features,
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray) -> "Outputs":
        return Outputs(self.scores[rows], self.chosen[rows], self.values[rows], self.features[rows])

    @cached_property
    def predicted(self) -> np.ndarray:
        """``(m,)``, each input's class, where classes exclude each other."""
        return np.asarray(self.chosen.argmax(axis=1))


class Runner:
    """Runs the model of ``examples`` on them, or on other inputs of their kind.

    Args:
        capture: runs each batch in place of the model's plain call, to keep features too.
        prepare: applied to a batch that is given apart from a set, such as an edited one.
    """

    def __init__(
        self,
        examples: Examples,
        scorer: Scorer,
        *,
        progress: bool,
        capture: Capture | None = None,
        prepare: Callable[[Batch], Batch] | None = None,
    ) -> None:
        self.examples = examples
        self.network = examples.network
        self.scorer = scorer
        self.progress = progress
        self._capture = capture
        self._prepare = prepare
        self._is_running = False

    def __call__(self, inputs: Examples | Batch) -> Outputs:
        """The outputs for a set, or for a batch of any length, in its own order."""
        with self._running():
            return self._of_set(inputs) if isinstance(inputs, Examples) else self._of_batch(inputs)

    def in_windows(self, title: str, work: Callable[[slice], _T]) -> list[_T]:
        """``work(rows)`` for the examples, as many at a time as one batch holds."""
        size = self.network.batch_size(self.examples.first())
        with self._running():
            return map_batches(title, len(self.examples), size, work, progress=self.progress)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Only the outermost block seeds, or a random model would repeat itself in every window."""
        if self._is_running:
            yield
            return
        self._is_running = True
        try:
            with self.network.running(), seeded_torch(self.examples.seed, "examples"):
                yield
        finally:
            self._is_running = False

    def _of_set(self, examples: Examples) -> Outputs:
        gathered = _Gathered(len(examples))

        def work(rows: np.ndarray, batch: Batch) -> None:
            gathered.add(rows, self._one_pass(batch, len(rows)))

        examples.each_batch(work, progress=self.progress and examples is self.examples)
        return gathered.outputs()

    def _of_batch(self, batch: Batch) -> Outputs:
        if self._prepare is not None:
            batch = self._prepare(batch)
        gathered = _Gathered(length(batch))

        def work(rows: np.ndarray, unpadded: Batch, part: slice) -> None:
            own_copy = as_tensors(pick(unpadded, part))
            gathered.add(rows[part], self._one_pass(own_copy, len(rows[part])))

        for rows, unpadded in self.network.unpadded(batch):
            size = self.network.batch_size(pick(unpadded, slice(0, 1)))
            list(in_batches(len(rows), size, partial(work, rows, unpadded)))
        return gathered.outputs()

    def _one_pass(self, batch: Batch, count: int) -> Outputs:
        task = self.scorer.task
        batch = task.completed(self.network.prepare(batch))
        if self._capture is None:
            output, features = self.network(batch), torch.empty(count, 0)
        else:
            output, features = self._capture(batch)
        return Outputs.of(self.scorer, task.matrix(output, count), features.cpu().float().numpy())


def predictions(examples: Examples, task: Task, *, progress: bool = False) -> np.ndarray:
    """``(n,)``, the largest output for each example. It needs no score, and keeps nothing else."""
    predicted = np.empty(len(examples), dtype=int)

    def work(rows: np.ndarray, batch: Batch) -> None:
        matrix = task.matrix(examples.network(batch), len(rows))
        if matrix.isnan().any():
            raise ConceptLensError(
                "The model's output has NaN or infinity. Check its weights, and that it takes any "
                "missing values in the inputs."
            )
        predicted[rows] = matrix.argmax(dim=1).cpu().numpy()

    with examples.network.running():
        examples.each_batch(work, progress=progress)
    return predicted


class _Gathered:
    """The outputs of ``count`` inputs, copied into place as their parts come, in any order."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._arrays: dict[str, np.ndarray] = {}

    def add(self, rows: np.ndarray, part: Outputs) -> None:
        for field in fields(Outputs):
            array = getattr(part, field.name)
            if field.name not in self._arrays:
                self._arrays[field.name] = np.empty((self._count, array.shape[1]), array.dtype)
            self._arrays[field.name][rows] = array

    def outputs(self) -> Outputs:
        return Outputs(**self._arrays)
