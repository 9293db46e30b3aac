"""A sampled game's scores, with the coalitions that confirm its sufficient and necessary sets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conceptlens.games.sampled.estimate import Estimate
from conceptlens.games.sets import OutOfPasses, search
from conceptlens.games.transform import full_and_empty

# From all the values so far, of which the first two are the ends, to whether the answer holds.
Holds = Callable[[np.ndarray], np.ndarray]


class Scores:
    """Runs each coalition once. ``values`` starts with those of the full and the empty one."""

    def __init__(self, game: Callable[[np.ndarray], np.ndarray], players: int) -> None:
        self._game = game
        self._places: dict[bytes, int] = {}
        self.coalitions = np.empty((0, players), dtype=bool)
        self.values = np.empty(0)
        self.places_of(full_and_empty(players))

    def places_of(self, coalitions: np.ndarray, budget: float = np.inf) -> np.ndarray:
        """Where their values are, once the new ones have been run within the ``budget``."""
        keys = [row.tobytes() for row in coalitions]
        new = {key: row for row, key in enumerate(keys) if key not in self._places}
        if new and len(self.values) + len(new) > budget:
            raise OutOfPasses
        if new:
            rows = coalitions[list(new.values())]
            self.values = np.append(self.values, self._game(rows))
            self._places |= {key: len(self.coalitions) + k for k, key in enumerate(new)}
            self.coalitions = np.vstack([self.coalitions, rows])
        return np.array([self._places[key] for key in keys], dtype=int)

    def in_turn(self, scaled: Callable[[], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        """The ``run`` that ``estimate`` takes. ``scaled`` gives the ``values`` on its scale."""
        asked = [0, 1]

        def run(coalitions: np.ndarray) -> np.ndarray:
            asked.extend(self.places_of(coalitions).tolist())
            return np.asarray(scaled()[asked])

        return run

    def losses(self) -> np.ndarray:
        """``(n,)``: what the score loses without each player alone."""
        places = self.places_of(~np.eye(self.coalitions.shape[1], dtype=bool))
        return np.asarray(self.values[0] - self.values[places])

    def confirm_sets(self, holds: Holds, strengths: np.ndarray, budget: int) -> None:
        """Search with the strongest players first, until there are ``budget`` values."""

        def test(coalitions: np.ndarray) -> np.ndarray:
            places = self.places_of(coalitions, budget)
            return np.asarray(holds(self.values)[places])

        search(test, np.argsort(-strengths, kind="stable"))

    def added_to(self, found: Estimate, values: np.ndarray) -> Estimate:
        """With the coalitions that the estimate lacks. ``values`` are these, on its own scale."""
        sampling = found.sampling
        more = np.setdiff1d(np.arange(len(values)), self.places_of(sampling.coalitions))
        sampling = replace(
            sampling,
            coalitions=np.vstack([sampling.coalitions, self.coalitions[more]]),
            values=np.append(sampling.values, values[more]),
            held_out=np.pad(sampling.held_out, (0, len(more))),
        )
        return replace(found, sampling=sampling)
