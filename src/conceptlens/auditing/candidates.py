"""What a search for concepts offers an audit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from conceptlens.auditing.findings import Fact, Previews, Proxy, Slice
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import ClassTrials, TriedEdit
from conceptlens.inputs.runner import Outputs, Runner
from conceptlens.layers.naming import LayerSpec

# Two judgements of what a reader will look at, which docs/audit.md states.
MOST_IN_A_CLASS = 5
LEAST_IMPORTANCE = 0.03

# From rows of the inputs to previews that show where they hold a concept.
Show = Callable[[np.ndarray], Previews]


@dataclass(frozen=True)
class Candidate:
    """A tested concept of one class.

    Attributes:
        kind: a key of ``KINDS`` in ``findings.py``.
        edits: one of which adds it.
        strengths: ``(n,)``; an input holds the concept from ``cut_off`` on.
    """

    kind: str
    importance: float
    edits: tuple[TriedEdit, ...]
    strengths: np.ndarray
    cut_off: float
    show: Show
    names: tuple[str, ...] = ()
    family: str | None = None


class Search(ABC):
    """Finds the concepts of one kind of input, a class at a time.

    Attributes:
        needs_names: whether an image-text model must name its concepts.
        outputs: the ``runner``'s, for all the inputs.
        layer: the layer that it reads, if any.
        width: that layer's channels.
        without_subject: the model's balanced accuracy on backgrounds alone, if that was tested.
        facts: what it found in the inputs themselves.
        previous: ``(n, classes)``, the log-odds that the previous model gives, if there is one.
    """

    needs_names: ClassVar[bool] = False
    runner: Runner
    outputs: Outputs
    layer: str | None = None
    width: int = 0
    without_subject: float | None = None
    facts: tuple[Fact, ...] = ()

    def __init__(self, data: Labelled, layer: LayerSpec | None) -> None:
        self._data = data
        self.previous: np.ndarray | None = None

    def trials(self, target: int) -> ClassTrials:
        return ClassTrials(self._data, self.runner, self.outputs, target)

    def slices(self) -> tuple[Slice, ...]:
        """Where the model errs most, if the inputs have columns to tell that by."""
        return ()

    def proxies(self, groups: tuple[str, ...]) -> tuple[Proxy, ...]:
        """The columns that stand in for known groups."""
        return ()

    @abstractmethod
    def candidates(self, target: int) -> list[Candidate]:
        """The concepts of a class that it has tested."""
