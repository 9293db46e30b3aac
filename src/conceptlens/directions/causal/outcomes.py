"""A model's scores under each value of a concept, and their running means."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from conceptlens.core.batching import is_out_of_memory, map_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.moments import RunningMoments
from conceptlens.core.seeding import seeded_torch
from conceptlens.inputs.decoding import as_tensors
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import preview
from conceptlens.network.batches import Batch, in_order, leaves, length, pick, split
from conceptlens.network.oracle import check_batches
from conceptlens.network.tasks import Score, Target, choose_scorer, task_of
from conceptlens.readers.frames import as_given, as_table

Previews = tuple[tuple[bytes | str, ...], ...]

_T = TypeVar("_T")
_PREVIEWS = 4


def _against_the_rest(values: int) -> np.ndarray:
    """Weights ``(V, values)`` that take from each value's score the mean of the others'."""
    weights = (values * np.eye(values) - 1) / (values - 1)
    return weights[1:] if values == 2 else weights


class Outcomes:
    """Evaluates batches for one target or, if none is given, for every class."""

    def __init__(
        self,
        examples: Examples,
        *,
        target: Target | None,
        score: Score,
        seed: int,
        progress: bool,
    ) -> None:
        self.examples, self.network = examples, examples.network
        self._seed, self.progress = seed, progress
        few = slice(0, min(len(examples), self.network.given_batch_size or 8))
        _, first = self.network.unpadded(examples.batches(few)[0])[0]
        check_batches(self.network, first, score if callable(score) else None)
        with self.network.running():
            rows, output = length(first), self.network(first)
        if callable(score):
            self.scorer = choose_scorer(self.network, output, rows, target=None, score=score)
        else:  # The probability is only a default here, so it says nothing of a lone output.
            task = task_of(self.network, output, rows)
            self.scorer = task.scorer(output, rows, target=target, score=score)
        self._scorers = [self.scorer]
        is_vocabulary = self.network.outputs == "next_token"
        if target is None and self.scorer.target is not None and not is_vocabulary:
            self._scorers = [replace(self.scorer, target=k) for k in range(self.scorer.task.count)]
        self.targets = tuple(each.target for each in self._scorers)
        self.names = tuple(each.target_name for each in self._scorers)

    def run(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Scores ``(m, K)``, and which classes the model predicts. Call it inside ``each``."""
        task, parts = self.scorer.task, self.network.unpadded(batch)
        parts = (
            [(at, task.completed(self.network.prepare(part))) for at, part in parts]
            if task.lengthens
            else parts
        )
        matrix = in_order([(at, task.matrix(self.network(part), len(at))) for at, part in parts])
        matrix = matrix.cpu().double()
        if len(self._scorers) > 2 and self.scorer.name == "probability" and not task.independent:
            self.scorer.of_matrix(matrix)  # It refuses NaN.
            scores = matrix if task.gives_probabilities else matrix.softmax(1)
        else:
            scores = torch.stack([each.of_matrix(matrix) for each in self._scorers], dim=1)
        return scores.numpy(), task.predicts(matrix).numpy()

    def each(self, title: str, work: Callable[[slice], _T]) -> list[_T]:
        """``work(rows)`` for each batch."""
        count, size = len(self.examples), self.network.batch_size(self.examples.first())
        with self.network.running(), seeded_torch(self._seed, "examples"):
            return map_batches(title, count, size, work, progress=self.progress)

    def changes(
        self, title: str, versions: Callable[[slice], Iterable[Sequence[Batch]]]
    ) -> tuple[RunningMoments, Previews]:
        """Each input's change. ``versions(rows)`` gives each of their batches under every value."""
        changes, shown = RunningMoments(), list[tuple[bytes | str, ...]]()

        def work(rows: slice) -> None:
            parts = []
            for batches in versions(rows):
                if not shown:
                    shown.extend(map(self._previews, batches))
                parts.append(np.stack([self.run(batch)[0] for batch in batches], axis=1))
            changes.add(_against_the_rest(len(shown)) @ np.concatenate(parts))

        self.each(title, work)
        return changes, tuple(shown)

    def _previews(self, batch: Batch) -> tuple[bytes | str, ...]:
        first = split(pick(batch, slice(0, _PREVIEWS)))
        return tuple(preview(self.network, example) for example in first)


def observed(outcomes: Outcomes, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The difference between the mean scores of inputs that happen to have each value."""
    groups = [RunningMoments() for _ in range(codes.max() + 1)]

    def work(rows: slice) -> None:
        scores = np.concatenate([outcomes.run(each)[0] for each in outcomes.examples.batches(rows)])
        for code, group in enumerate(groups):
            group.add(scores[codes[rows] == code])

    outcomes.each("Evaluating the inputs", work)
    weights = _against_the_rest(len(groups))
    variances = weights**2 @ np.array([group.standard_error**2 for group in groups])
    return weights @ np.array([group.mean for group in groups]), np.sqrt(variances)


def intervened(
    outcomes: Outcomes,
    intervene: Callable[[Any, Any], Any],
    values: Sequence[Any],
    *,
    as_arrays: bool,
) -> tuple[RunningMoments, Previews]:
    """Each input's change under the user's own edits."""
    differs = False

    def versions(rows: slice) -> Iterator[list[Batch]]:
        nonlocal differs
        for batch in outcomes.examples.batches(rows):
            edited = [_edited(intervene, batch, value, as_arrays) for value in values]
            differs = differs or not all(_same(edited[0], other) for other in edited[1:])
            yield edited

    found = outcomes.changes("Intervening", versions)
    if not differs:
        raise ConceptLensError(
            "intervene returned the same inputs for every value, so nothing was tested. "
            f"Make it set the concept to its second argument, one of {list(values)!r}."
        )
    return found


def _edited(
    intervene: Callable[[Any, Any], Any], batch: Batch, value: Any, as_arrays: bool
) -> Batch:
    try:
        given = batch.numpy().copy() if as_arrays else as_given(copy.deepcopy(batch))
        edited = as_table(intervene(given, value))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ConceptLensError(
            f"intervene failed for the value {value!r} with {type(error).__name__}: {error}. "
            f"It is called as intervene(batch, value), with {length(batch)} examples at once."
        ) from error
    is_batch = all(isinstance(leaf, list) or getattr(leaf, "ndim", 0) for leaf in leaves(edited))
    if not is_batch or length(edited) != length(batch):
        raise ConceptLensError(
            f"For {length(batch)} examples, intervene returned a {type(edited).__name__} "
            "that does not contain as many. Return the edited batch, in the form in which it came."
        )
    return as_tensors(edited)


def _same(first: Batch, second: Batch) -> bool:
    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, pd.DataFrame):
            return a.equals(b)
        return bool(torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b)

    return all(map(equal, leaves(first), leaves(second)))
