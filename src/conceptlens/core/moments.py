"""Means and standard deviations of more rows than are kept in memory."""

from typing import Any

import numpy as np


class RunningMoments:
    """Of rows that arrive in batches along axis 0, by Chan et al.'s update."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        total = self.count + len(rows)
        mean = rows.mean(axis=0, dtype=np.float64)
        gap = mean - self.mean
        between = gap**2 * self.count * len(rows) / total
        self._squares = self._squares + ((rows - mean) ** 2).sum(axis=0) + between
        self.mean = self.mean + gap * len(rows) / total
        self.count = total

    @property
    def deviation(self) -> np.ndarray:
        """The population standard deviation."""
        return np.asarray(np.sqrt(self._squares / self.count))

    @property
    def standard_error(self) -> np.ndarray:
        """Of the mean."""
        return np.asarray(self.deviation / np.sqrt(self.count - 1))
