"""What is known of a game, all its values or a sample, and the price that a term must pay on it.

Thresholds on errors are shares of the variance of the scores. Unless a comment derives one, it is
a judgement, which ``benchmarks.planted`` and ``benchmarks.fidelity`` check.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from conceptlens.games.choice.selection import Pool, Selection, Term, free_fit

# A term that explains less for each unit of its cost is not worth reading.
WORTHWHILE_GAIN = 3e-4
# Errors are differences of sums of squares, so rounding blurs anything smaller.
NEGLIGIBLE_ERROR = 1e-9
# A fit that leaves less is taken for the model itself, and its error for noise or a slight bend.
SLIGHT_ERROR = 5e-3
# Noise alone may pass one of the players as significant in at most this share of games.
_FALSE_ALARMS = 0.01


class Evidence(ABC):
    """The target y = v − v(∅) on some coalitions. Errors are mean squares over them.

    Attributes:
        floor: a fit with no more error than this is exact.
        singles: the single players; the strongest, if the coalitions are too few to fit them all.
    """

    target: np.ndarray
    players: int
    variance: float
    floor: float
    singles: list[Term]

    @abstractmethod
    def pool(self, terms: Iterable[Term]) -> Pool:
        """Any terms, with their inner products."""

    @abstractmethod
    def residual(self, fit: Selection) -> np.ndarray:
        """The target minus the weighted terms, on each coalition."""

    @abstractmethod
    def search(self, limit: int, *, beyond_singles: bool = False) -> Selection:
        """The best ``limit`` terms for the target, or for what the singles leave of it."""

    def chance(self, error: float) -> float:
        """The most that a term without any effect would seem to gain, in a fit with this error."""
        return max(by_chance(error / len(self.target), self.players), self.floor)

    def price(self, error: float) -> float:
        """What a term must gain for each unit of its cost, in a fit with this error.

        It must beat chance and be worth reading, unless it completes an exact fit.
        """
        if error <= self.floor:
            return self.floor
        return max(self.chance(error), WORTHWHILE_GAIN * self.variance)

    def least_gain_of_player(self, error: float) -> float:
        """What shows that the model reads a player. A weak one pays no price: it is summed."""
        return self.chance(error)

    @cached_property
    def is_nearly_additive(self) -> bool:
        return self.free_fit(self.singles).error < SLIGHT_ERROR * self.variance

    def free_fit(self, terms: Sequence[Term]) -> Selection:
        """Least squares on ``terms`` and a constant, which need not meet the two ends."""
        # A pool cannot be empty, though a fit can.
        return free_fit(self.pool({self.singles[0], *terms}), terms)


def by_chance(variance_of_mean: float, players: int) -> float:
    """The largest of the players' gains under pure noise, by Bonferroni's bound.

    Each gain is z² times the variance of the noise's mean, and P(z² > 2 ln(1/p)) < p.
    """
    return float(2 * np.log(players / _FALSE_ALARMS) * variance_of_mean)
