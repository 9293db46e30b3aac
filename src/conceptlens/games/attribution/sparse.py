"""The dividends that are not zero, for games with too many players to list them all."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

_FLAGS_AT_ONCE = 2**22  # Groups times coalitions, which are 32 MB as floats.


@dataclass(frozen=True)
class SparseDividends:
    """``groups`` ``(k, width)`` holds each one's players in ascending order, padded with −1."""

    groups: np.ndarray
    values: np.ndarray

    @property
    def orders(self) -> np.ndarray:
        return np.asarray((self.groups >= 0).sum(axis=1))

    def sums(self, coalitions: np.ndarray) -> np.ndarray:
        """``(m,)``: the dividends within each of the boolean coalitions ``(m, n)``, added up."""
        # Eight coalitions to a byte. The last row, which the padding picks, is always present.
        present = np.packbits(np.vstack([coalitions.T, np.ones(len(coalitions), bool)]), axis=1)
        total = np.zeros(len(coalitions))
        step = max(_FLAGS_AT_ONCE // len(coalitions), 1)
        for start in range(0, len(self.values), step):
            is_within = np.bitwise_and.reduce(present[self.groups[start : start + step]], axis=1)
            flags = np.unpackbits(is_within, axis=1, count=len(coalitions))
            total += self.values[start : start + step] @ flags
        return total


def bitmasks_of(groups: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each padded group's bitmask, in which player k has the bit ``places[k]``."""
    return np.asarray(np.append(1 << places, 0)[groups].sum(axis=1))


def numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each key that only equal ones share, and a position of each number."""
    numbers, distinct = pd.factorize(keys)
    positions = np.empty(len(distinct), dtype=np.intp)
    positions[numbers] = np.arange(len(keys))
    return numbers, positions
