"""Drawing coalitions that no earlier draw has used."""

from collections.abc import Callable

import numpy as np

from conceptlens.core.seeding import generator

# The share of fitted coalitions that keep any fraction of the players, not about half of them.
# It is small, because fidelity is measured on uniform masks.
_SPREAD_SHARE = 0.1


class Sampler:
    """Boolean coalitions ``(m, n)``, never the empty or the full one."""

    def __init__(self, players: int, seed: int) -> None:
        self._players = players
        self._rng = generator(seed, "coalitions")
        self._used = {np.packbits([state] * players).tobytes() for state in (False, True)}

    def for_shapley(self, count: int) -> np.ndarray:
        """Independent draws, repeats included, whose size s has probability ∝ 1 / (s (n − s))."""
        sizes = np.arange(1, self._players)
        chances = 1 / (sizes * sizes[::-1])
        drawn = self._rng.choice(sizes, count, p=chances / chances.sum())
        ranks = self._rng.permuted(np.tile(np.arange(self._players), (count, 1)), axis=1)
        coalitions = ranks < drawn[:, None]
        self._used |= {row.tobytes() for row in np.packbits(coalitions, axis=1)}
        return coalitions

    def unused(self, coalitions: np.ndarray) -> np.ndarray:
        """Those of some distinct coalitions that were not drawn yet. Later draws avoid them."""
        keys = [row.tobytes() for row in np.packbits(coalitions, axis=1)]
        is_new = [key not in self._used for key in keys]
        self._used.update(keys)
        return coalitions[is_new]

    def uniform(self, count: int) -> np.ndarray:
        """Each player is present with probability ½."""
        return self._new(count, lambda size: self._rng.random((size, self._players)) < 0.5)

    def for_fitting(self, count: int) -> np.ndarray:
        """Mostly uniform, with some of every size so that the fit also holds near the ends."""
        return self._new(count, self.like_fitting)

    def like_fitting(self, count: int) -> np.ndarray:
        """Draws from the same distribution, which may repeat."""
        is_spread = self._rng.random((count, 1)) < _SPREAD_SHARE
        kept = np.where(is_spread, self._rng.random((count, 1)), 0.5)
        return self._rng.random((count, self._players)) < kept

    def _new(self, count: int, draw: Callable[[int], np.ndarray]) -> np.ndarray:
        found: list[np.ndarray] = []
        while len(found) < count:
            drawn = draw(count)
            for coalition, packed in zip(drawn, np.packbits(drawn, axis=1), strict=True):
                if len(found) < count and packed.tobytes() not in self._used:
                    self._used.add(packed.tobytes())
                    found.append(coalition)
        return np.array(found, dtype=bool).reshape(count, self._players)
