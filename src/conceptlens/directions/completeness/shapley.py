"""Shapley values of several games at once, from all coalitions or from a sample.

A design lists boolean ``coalitions`` ``(m, k)``, the full one last. It leaves out the empty one,
which is worth 0. ``shapley`` maps their values ``(m, games)`` to ``(games, k)``, and ``variances``
gives what the choice of coalitions adds to the variance of one game's Shapley values.
"""

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.games.attribution.dividends import harsanyi
from conceptlens.games.sampled.sampling import Sampler
from conceptlens.games.transform import coalitions_of

# The default budget, and the one that an error suggests. It gives eight pairs for each unknown.
COALITIONS_PER_CONCEPT = 16
_ROUNDING = 1e-9  # Far above float64's errors, and far below any true singular value or gap here.


class ExactDesign:
    """Every coalition."""

    def __init__(self, players: int) -> None:
        self.coalitions = coalitions_of(np.arange(1, 1 << players), players)

    def shapley(self, values: np.ndarray) -> np.ndarray:
        return np.array([harsanyi(np.append(0.0, game)).shapley() for game in values.T])

    def variances(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(self.coalitions.shape[1])


class SampledDesign:
    """Kernel regression on coalitions and their complements (Covert and Lee 2021).

    The values add up to that of the full coalition. The variances are the jackknife's over pairs.
    """

    def __init__(self, players: int, budget: int, seed: int) -> None:
        drawn = Sampler(players, seed).for_shapley((budget - 1) // 2)
        self._shares = drawn.mean(axis=1, keepdims=True)
        self._centred = drawn - self._shares
        self._solver = np.linalg.pinv(self._centred, rcond=_ROUNDING)
        self._leverage = np.einsum("ij,ji->i", self._centred, self._solver)
        # Leverages add up to the rank. A pair with leverage 1 cannot be left out by the jackknife.
        rank = round(float(self._leverage.sum()))
        if rank < players - 1 or self._leverage.max() > 1 - _ROUNDING:
            larger = max(COALITIONS_PER_CONCEPT * players, 2 * budget)
            raise ConceptLensError(
                f"A budget of {budget:,} coalitions cannot tell {players} concepts apart. "
                f"Give a larger one, such as {larger:,}."
            )
        distinct, places = np.unique(np.concatenate([drawn, ~drawn]), axis=0, return_inverse=True)
        self.coalitions = np.concatenate([distinct, np.ones((1, players), dtype=bool)])
        self._places = places.reshape(2, -1)

    def shapley(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self._solver @ self._responses(values) + values[-1] / len(self._solver)).T

    def variances(self, values: np.ndarray) -> np.ndarray:
        responses = self._responses(values[:, None])[:, 0]
        residuals = responses - self._centred @ (self._solver @ responses)
        return np.asarray(self._solver**2 @ (residuals / (1 - self._leverage)) ** 2)

    def _responses(self, values: np.ndarray) -> np.ndarray:
        inside, outside = values[self._places]
        return np.asarray((inside - outside + values[-1]) / 2 - self._shares * values[-1])
