"""What every way of running the masked inputs offers to a game."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from conceptlens.inputs.kinds.base import Masker
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.network.oracle import rounding
from conceptlens.network.outputs import Output

Outputs = Iterator[tuple[np.ndarray, Output]]


@dataclass(frozen=True)
class Evaluator(ABC):
    """Gives the model's outputs. The game scores them, and checks them against the model itself.

    Attributes:
        completed: adds what the task needs to a batch.
        path: what results call it.
        checked_once: whether a check on one game holds for all the games of a network.
    """

    network: Network
    masker: Masker
    completed: Callable[[Batch], Batch] = lambda batch: batch
    path: ClassVar[str] = "plain"
    checked_once: ClassVar[bool] = True

    @abstractmethod
    def applies(self, masks: int, path: str) -> bool:
        """Whether it can run this many masks, and should under the user's ``path``."""

    @abstractmethod
    def outputs(self, coalitions: np.ndarray) -> Outputs:
        """Yield positions in boolean ``coalitions`` ``(m, n)``, in any order, with their output."""

    @abstractmethod
    def give_way(self, cause: Exception) -> None:
        """Note why the next evaluator takes over, or raise ``cause`` if none could do better."""

    def tolerance(self, scores: np.ndarray, precision: float) -> float:
        """How far its scores may lie from the model's own."""
        return rounding(scores, precision)


class Disagreement(Exception):
    """An evaluator's scores are not those of the model's own call on each input alone."""
