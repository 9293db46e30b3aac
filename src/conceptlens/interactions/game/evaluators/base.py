"""What every way of running the masked inputs offers to a game."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from conceptlens.inputs.kinds.base import Masker
from conceptlens.network.network import Network
from conceptlens.network.oracle import rounding
from conceptlens.network.outputs import Output
from conceptlens.network.tasks import Scorer

Outputs = Iterator[tuple[np.ndarray, Output]]


@dataclass(frozen=True)
class Evaluator(ABC):
    """Gives the model's outputs. The game scores them, and checks them against the model itself.

    Attributes:
        scorer: None until a first output has shown what the task is.
        path: what results call it.
        checked_once: whether a check on one game holds for all the games of a network.
        checked_masks: how many masks run alone in one check. A few suffice, since a fault of
            batching or sharing spoils most masks.
    """

    network: Network
    masker: Masker
    scorer: Scorer | None = None
    path: ClassVar[str] = "plain"
    checked_once: ClassVar[bool] = True
    checked_masks: ClassVar[int] = 4

    @abstractmethod
    def applies(self, coalitions: np.ndarray, path: str) -> bool:
        """Whether it can run these masks, and should under the user's ``path``."""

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
