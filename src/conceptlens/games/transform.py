"""Sums over subsets and supersets in n·2ⁿ steps.

A table has 2ⁿ entries along its last axis, indexed by a bitmask in which bit k is player k.
"""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

# A block of 2¹⁵ float64 values stays in the processor's cache through all its passes.
_BLOCK_BITS = 15
# NumPy is slow on rows of under eight values, so the first players run down the columns instead.
_PLAYERS_WITH_SHORT_ROWS = 3


def mobius(values: npt.ArrayLike) -> np.ndarray:
    """Harsanyi dividends: I(S) = Σ_{T ⊆ S} (−1)^{|S|−|T|} v(T) (Liu et al., equation 1)."""
    return _transform(values, np.subtract, into=1)


def subset_sums(table: npt.ArrayLike) -> np.ndarray:
    """Σ_{S ⊆ T} table(S) for each T: the inverse of ``mobius`` (Liu et al., Theorem 1)."""
    return _transform(table, np.add, into=1)


def superset_sums(table: npt.ArrayLike) -> np.ndarray:
    """Σ_{T ⊇ S} table(T) for each S."""
    return _transform(table, np.add, into=0)


def orders(players: int) -> np.ndarray:
    """The number of players in each of the 2ⁿ coalitions, as uint8."""
    return np.bitwise_count(np.arange(1 << players, dtype=np.uint32))


def full_and_empty(players: int) -> np.ndarray:
    """Boolean ``(2, players)``: the coalition of all the players, and that of none."""
    return np.repeat([[True], [False]], players, axis=1)


def coalitions_of(bitmasks: npt.ArrayLike, players: int) -> np.ndarray:
    """Boolean coalitions ``(m, n)`` from bitmasks ``(m,)``."""
    return (np.asarray(bitmasks)[:, None] >> np.arange(players)) & 1 == 1


def every_coalition(players: int) -> np.ndarray:
    """Boolean ``(2ⁿ, n)``: all the coalitions, in the order of their bitmasks."""
    return coalitions_of(np.arange(1 << players), players)


def bitmask_of(indices: Iterable[int]) -> int:
    """The bitmask of a set of players."""
    return sum(1 << int(index) for index in set(indices))


def indices_of(bitmask: int) -> tuple[int, ...]:
    """The players in a bitmask, in ascending order."""
    remaining = int(bitmask)
    indices = []
    while remaining:
        indices.append((remaining & -remaining).bit_length() - 1)
        remaining &= remaining - 1
    return tuple(indices)


def _transform(table: npt.ArrayLike, combine: np.ufunc, *, into: int) -> np.ndarray:
    result = np.array(table, dtype=np.float64, order="C")
    players = result.shape[-1].bit_length() - 1
    flat = result.reshape(-1)
    low = min(players, _BLOCK_BITS)
    for start in range(0, flat.size, 1 << _BLOCK_BITS):
        for player in range(low):
            _pass(flat[start : start + (1 << _BLOCK_BITS)], player, combine, into)
    for player in range(low, players):
        _pass(flat, player, combine, into)
    return result


def _pass(flat: np.ndarray, player: int, combine: np.ufunc, into: int) -> None:
    halves = flat.reshape(-1, 2, 1 << player)
    order = "F" if player < _PLAYERS_WITH_SHORT_ROWS else "C"
    combine(halves[:, into], halves[:, 1 - into], out=halves[:, into], order=order)
