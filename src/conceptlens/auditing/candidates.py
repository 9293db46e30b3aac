"""What a search for concepts offers an audit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import Reliance
from conceptlens.edits.base import Edit
from conceptlens.inputs.runner import Outputs
from conceptlens.layers.naming import LayerSpec

# Two judgements of what a reader will look at, which docs/audit.md states.
MOST_IN_A_CLASS = 5
LEAST_IMPORTANCE = 0.03


@dataclass(frozen=True)
class Candidate:
    """A tested concept of one class.

    Attributes:
        kind: a key of ``KINDS`` in ``result.py``.
        strengths: ``(n,)``; an input holds the concept from ``cut_off`` on.
    """

    kind: str
    importance: float
    edit: Edit
    reliance: Reliance
    strengths: np.ndarray
    cut_off: float
    names: tuple[str, ...] = ()


class Search(ABC):
    """Finds the concepts of one kind of input, a class at a time.

    Attributes:
        needs_names: whether an image-text model must name its concepts.
        outputs: the model's, for all the inputs.
        layer: the layer that it reads, if any.
        width: that layer's channels.
    """

    needs_names: ClassVar[bool] = False
    outputs: Outputs
    layer: str | None = None
    width: int = 0

    def __init__(self, data: Labelled, layer: LayerSpec | None) -> None:
        self._data = data

    @abstractmethod
    def candidates(self, target: int) -> list[Candidate]:
        """The concepts of a class that it has tested."""


def strongest(candidates: list[Candidate]) -> list[Candidate]:
    """As many as matter, and at least one if there is any."""
    ranked = sorted(candidates, key=lambda each: -each.importance)[:MOST_IN_A_CLASS]
    return ranked[:1] + [each for each in ranked[1:] if each.importance >= LEAST_IMPORTANCE]
