"""What every kind of input offers to a game."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from conceptlens.inputs.views import View
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network


class Masker(ABC):
    """One input, its players and their baseline.

    Attributes:
        players: unique names.
        baseline: a description of what replaces a masked player.
        inert: for each player, whether it equals its baseline, so that masking it changes nothing.
        notes: assumptions that the reader should know of.
        deviation: the unit of noise for each value: the reference's deviation, or else 1.
        inner: for players inside the model, a digest of what the inputs do not show.
    """

    players: tuple[str, ...]
    baseline: str
    inert: np.ndarray
    notes: tuple[str, ...] = ()
    deviation: np.ndarray | float = 1.0
    takes_noise = False
    inner = b""

    @abstractmethod
    def __call__(self, coalitions: np.ndarray) -> Batch:
        """The model's input for boolean coalitions ``(m, n)``."""

    def output(self, network: Network, coalitions: np.ndarray) -> Any:
        """The model's output for boolean coalitions ``(m, n)``."""
        return network(self(coalitions))

    def of_input(self) -> "Masker":
        """The masker that holds the input itself, which an attack moves."""
        return self

    def moved_to(self, values: np.ndarray) -> Self:
        """The same players and baseline for a changed input, if this masker ``takes_noise``."""
        raise NotImplementedError

    def view(self) -> View | None:
        """What a report needs in order to draw the input."""
        return None

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        """The same baseline under an input with Gaussian noise, if this masker ``takes_noise``."""
        raise NotImplementedError

    def has_players_of(self, other: "Masker") -> bool:
        """Whether each player means the same here as in another sample."""
        return self.players == other.players


class InnerPlayers(ABC):
    """Players that are no parts of the input, and so bring their own masker."""

    @abstractmethod
    def _settled_baseline(self, network: Network, baseline: Any, reference: Any) -> Any:
        """A baseline that needs no further look at ``reference``, to share among many inputs."""

    @abstractmethod
    def _masker(self, network: Network, x: Any, *, baseline: Any, reference: Any) -> Masker:
        """The masker of one sample."""


def presence(coalitions: np.ndarray) -> np.ndarray:
    """Coalitions with two more columns, which the owners ``KEPT`` and ``MASKED`` index."""
    return np.hstack([coalitions, np.tile([True, False], (len(coalitions), 1))])
