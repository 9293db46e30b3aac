"""The smallest sets of players with which an answer holds, and without which it does not.

The two are one problem. A set is necessary if the answer fails on its complement, so a search for
sufficient sets finds those too once both the coalitions and the verdicts are turned round.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from conceptlens.games.transform import indices_of, subset_sums

Sets = list[tuple[int, ...]]
# From boolean coalitions ``(m, n)`` to whether the answer holds in each.
Test = Callable[[np.ndarray], np.ndarray]

_MOST_SEARCHES = 3  # For sets of one kind. A headline names no more.


class OutOfPasses(Exception):
    """A ``Test`` has spent its budget."""


def minimal_in_table(holds: np.ndarray) -> Sets:
    """The coalitions that hold while no part of them does, from boolean ``(2ⁿ,)``."""
    minimal = np.flatnonzero(holds & (subset_sums(holds) == 1))
    return _smallest_first(map(indices_of, minimal.tolist()))


def minimal_in_sample(coalitions: np.ndarray, holds: np.ndarray) -> Sets:
    """Those that hold, fail without any one of their players, and have no part known to hold."""
    failing = {row.tobytes() for row in coalitions[~holds]}
    holding = coalitions[holds]
    found = []
    for row in holding:
        is_confirmed = all(_without(row, k).tobytes() in failing for k in np.flatnonzero(row))
        if is_confirmed and not ((holding <= row).all(axis=1) & (holding != row).any(axis=1)).any():
            found.append(tuple(np.flatnonzero(row).tolist()))
    return _smallest_first(found)


def search(test: Test, order: np.ndarray) -> None:
    """Run the coalitions that find and confirm a few sets of each kind, until the passes run out.

    Args:
        order: the players, from the one that does most for the answer.
    """

    def fails_without(sets: np.ndarray) -> np.ndarray:
        return ~test(~sets)

    searches = [_Search(test, order), _Search(fails_without, order)]
    for _ in range(_MOST_SEARCHES):
        for each in searches:
            with suppress(OutOfPasses):
                each.find_another()


class _Search:
    """Each set after the first is sought without a player of every earlier one."""

    def __init__(self, test: Test, order: np.ndarray) -> None:
        self._test = test
        self._order = order
        self._found: list[np.ndarray] = []

    def find_another(self) -> None:
        allowed = np.ones(len(self._order), dtype=bool)
        for earlier in self._found:
            if (earlier <= allowed).all():
                spared = (k for k in self._members(earlier) if self._holds(_without(allowed, k)))
                player = next(spared, None)
                if player is None:
                    return
                allowed[player] = False
        if self._holds(allowed):
            self._found.append(self._pruned(self._shortest_start(allowed)))

    def _shortest_start(self, allowed: np.ndarray) -> np.ndarray:
        """A start of the order that holds: by doubling its length, and then by bisection."""
        members = self._members(allowed)[::-1]

        def start(length: int) -> np.ndarray:
            return np.isin(np.arange(len(allowed)), members[:length])

        low, high = -1, 0
        while not self._holds(start(high)):
            low, high = high, min(max(2 * high, 1), len(members))
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._holds(start(middle)) else (middle, high)
        return start(high)

    def _pruned(self, coalition: np.ndarray) -> np.ndarray:
        """Drop players, the weakest first, until it fails without any one of the rest."""
        while coalition.any():
            members = self._members(coalition)
            can_go = self._test(np.array([_without(coalition, k) for k in members]))
            if not can_go.any():
                break
            for player in np.array(members)[can_go]:
                if self._holds(_without(coalition, player)):
                    coalition = _without(coalition, player)
        return coalition

    def _members(self, coalition: np.ndarray) -> list[int]:
        """The weakest first."""
        return list(self._order[coalition[self._order]][::-1].tolist())

    def _holds(self, coalition: np.ndarray) -> bool:
        return bool(self._test(coalition[None])[0])


def _without(coalition: np.ndarray, player: int | np.integer) -> np.ndarray:
    fewer = coalition.copy()
    fewer[player] = False
    return fewer


def _smallest_first(sets: Iterable[tuple[int, ...]]) -> Sets:
    return sorted(set(sets), key=lambda each: (len(each), each))
