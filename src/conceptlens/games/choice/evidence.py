"""What is known of a game, all its values or a sample, as the choice of concepts asks for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from conceptlens.games.choice.selection import Pool, Selection, Term, free_fit

# A concept must explain this share of the variance for each unit of its cost, unless
# it completes an exact fit.
WORTHWHILE = 3e-4
NEGLIGIBLE = 1e-9
# A model is nearly additive if single players leave less than this share of its variance.
SLIGHT = 5e-3


class Evidence(ABC):
    """The target y = v − v(∅) on some coalitions. Errors are mean squares over them.

    Attributes:
        floor: a fit with no more error than this is exact.
        base: the single players; the strongest, if the coalitions are too few to fit them all.
    """

    target: np.ndarray
    players: int
    variance: float
    floor: float
    base: list[Term]

    @abstractmethod
    def pool(self, terms: Iterable[Term]) -> Pool:
        """Any terms, with their inner products."""

    @abstractmethod
    def residual(self, fit: Selection) -> np.ndarray:
        """The target minus the weighted terms, on each coalition."""

    @abstractmethod
    def search(self, limit: int, *, beyond: bool = False) -> Selection:
        """The best ``limit`` terms for the target, or for what lies ``beyond`` the base."""

    @abstractmethod
    def price(self, error: float) -> float:
        """What a term must gain for each unit of its cost, in a fit with this error."""

    @abstractmethod
    def chance(self, error: float) -> float:
        """The most that a player without any effect would seem to gain, in such a fit."""

    def left_by(self, terms: Sequence[Term]) -> np.ndarray:
        """The residual of least squares on ``terms`` and a constant."""
        residual = self.residual(free_fit(self.pool({*self.base, *terms}), terms))
        return np.asarray(residual - residual.mean())


def by_chance(error: float, masks: int, players: int) -> float:
    """A gain that noise gives to one of the players in fewer than 1 of 200 games."""
    return float(2 * np.log(100 * players) * error / masks)
