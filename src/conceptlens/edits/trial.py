"""The paired trial: run a model on each version of the same inputs, and compare input by input."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from conceptlens.core.moments import RunningMoments
from conceptlens.edits.base import PLAIN, Edit
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import Outputs, Runner
from conceptlens.network.batches import Batch, length

# Is shown an edit's versions before they are run. A trial does not keep them, to spare memory.
Watch = Callable[[Sequence[Batch]], None]


@dataclass(frozen=True)
class Trial:
    """A model's outputs for each version of m inputs, by the version's name."""

    outputs: dict[str, Outputs]

    def __len__(self) -> int:
        return len(next(iter(self.outputs.values())))

    def __getitem__(self, rows: np.ndarray) -> "Trial":
        return Trial({name: each[rows] for name, each in self.outputs.items()})

    def changes(self, version: str, target: int, *, against: str = PLAIN) -> np.ndarray:
        """``(m,)``: each input's score in ``version``, less its score in ``against``."""
        after = self.outputs[version].scores[:, target]
        return np.asarray(after - self.outputs[against].scores[:, target])

    def effect(self, version: str, target: int, *, against: str = PLAIN) -> RunningMoments:
        """The mean of the ``changes``, with its standard error."""
        moments = RunningMoments()
        moments.add(self.changes(version, target, against=against))
        return moments

    def contrasts(self) -> np.ndarray:
        """``(m, V, K)``: each version's scores, less the mean of the other versions'."""
        scores = np.stack([each.scores for each in self.outputs.values()], axis=1)
        return np.asarray(against_the_rest(len(self.outputs)) @ scores)

    def movable(self, target: int, *, away: bool = False) -> np.ndarray:
        """Boolean ``(m,)``: the inputs that could move to ``target``, or ``away`` from it."""
        return np.asarray(self.outputs[PLAIN].chosen[:, target] == away)

    def flips(self, version: str, target: int, *, away: bool = False) -> float:
        """The share of the ``movable`` inputs that do move in ``version``."""
        moved = self.outputs[version].chosen[self.movable(target, away=away), target] != away
        return float(moved.mean()) if len(moved) else 0.0


def paired_trial(
    runner: Runner,
    edit: Edit,
    inputs: Examples | Batch,
    *,
    plain: Outputs | None = None,
    only: Collection[str] | None = None,
    watch: Watch | None = None,
) -> Trial:
    """Edit the inputs all at once, and run each version.

    Args:
        plain: the outputs for the inputs as they are, which become the version ``PLAIN``.
        only: the versions to run, if not all are needed.
    """
    versions = edit(inputs)
    if watch is not None:
        watch(versions)
    outputs = {} if plain is None else {PLAIN: plain}
    for name, version in zip(edit.names, versions, strict=True):
        if only is None or name in only:
            outputs[name] = runner(version)
    return Trial(outputs)


def mean_contrasts(
    runner: Runner,
    edit: Edit,
    title: str,
    *,
    read: Callable[[slice], list[Batch]] | None = None,
    watch: Watch | None = None,
) -> RunningMoments:
    """The mean ``contrasts`` over all the runner's examples, holding one batch at a time.

    Args:
        read: gives some rows as batches, in place of ``Examples.batches``.
    """
    batches_of = read or runner.examples.batches
    moments = RunningMoments()

    def work(window: slice) -> None:
        contrasts = []
        start = window.start
        for batch in batches_of(window):
            rows = np.arange(start, start + length(batch))
            trial = paired_trial(runner, edit.for_rows(rows), batch, watch=watch)
            contrasts.append(trial.contrasts())
            start += len(rows)
        # Only a whole window counts, since it is run again in halves if memory runs out.
        moments.add(np.concatenate(contrasts))

    runner.in_windows(title, work)
    return moments


def against_the_rest(count: int) -> np.ndarray:
    """Weights ``(V, count)`` that take from each of ``count`` scores the mean of the others.

    Of two scores, the first row would only mirror the second, so V is then 1.
    """
    weights = (count * np.eye(count) - 1) / (count - 1)
    return weights[1:] if count == 2 else weights
