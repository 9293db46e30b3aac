"""The causal test: add a concept to inputs of other classes, and see what the model does."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conceptlens.auditing.edits import Edit
from conceptlens.auditing.labelled import Capture, Labelled, Seen


@dataclass(frozen=True)
class Trial:
    """The model on some hosts as they are, with a concept of ``target``, and with its control.

    Attributes:
        gap: the target's mean log-odds on its own inputs, less that on the other classes'.
        losses: the fall in those log-odds when the target's own inputs get the edit.
    """

    target: int
    gap: float
    plain: Seen
    edited: Seen
    control: Seen
    losses: np.ndarray | None = None

    @property
    def reliance(self) -> float:
        """The share of the gap that the edit closes, less what any edit like it would close."""
        return float(sum(each.mean() for each in self._parts()))

    @property
    def standard_error(self) -> float:
        return float(sum(each.var(ddof=1) / len(each) for each in self._parts()) ** 0.5)

    def flips(self, seen: Seen) -> float:
        """The share of the hosts, of those not already there, that move to the target."""
        elsewhere = self.plain.predicted != self.target
        return float((seen.predicted == self.target)[elsewhere].sum() / max(elsewhere.sum(), 1))

    def _parts(self) -> list[np.ndarray]:
        """Independent samples, whose means add up to the reliance.

        An edit that hides evidence moves every input towards the boundary, in any model: other
        classes up, and the target's own down. The control and the losses each measure that drift.
        The larger is taken off, and neither if it points the other way.
        """
        plain, edited, control = (
            each.log_odds(self.target) / self.gap
            for each in (self.plain, self.edited, self.control)
        )
        gains = edited - plain
        ways = [[gains], [edited - control]]
        if self.losses is not None and (loss := self.losses.mean() / self.gap) > 0:
            # Drift can explain a gain away, but not reverse it.
            share = np.clip(gains.mean() / loss, 0, 1)
            ways.append([gains, -share * self.losses / self.gap])
        return min(ways, key=lambda parts: sum(each.mean() for each in parts))


@dataclass(frozen=True)
class Hosts:
    """Inputs of other classes than ``target``, on which its concepts are tried."""

    data: Labelled
    target: int
    gap: float
    inputs: Any
    plain: Seen
    capture: Capture | None

    @classmethod
    def of(
        cls, data: Labelled, seen: Seen, target: int, count: int, capture: Capture | None = None
    ) -> "Hosts":
        """``seen`` is the model on all the inputs."""
        rows = data.hosts(data.classes != target, count, "hosts")
        gap = gap_of(seen, data.classes, target)
        return cls(data, target, gap, data.take(rows), seen[rows], capture)

    def tried(self, edit: Edit) -> Trial:
        edited, control = (self.data.run(each, self.capture) for each in edit(self.inputs))
        return Trial(self.target, self.gap, self.plain, edited, control)


def gap_of(seen: Seen, classes: np.ndarray, target: int) -> float:
    """For a model that cannot tell the class, the spread of its log-odds stands in."""
    odds, is_own = seen.log_odds(target), classes == target
    return float(max(odds[is_own].mean() - odds[~is_own].mean(), odds.std(), 1e-6))
