"""Examples in coordinates of their own span, where every linear probe is cheap.

X stacks a concept's examples on the negatives, N rows of width d, and is centred. With V an
orthonormal basis of its principal axes, Z = XV has shape (N, r) for r ≤ min(N, d), and ZᵀZ = Λ is
diagonal. A probe with an L2 penalty lies in this span, so fitting w on Z and taking Vw is exact.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from conceptlens.core.errors import ConceptLensError

_VALUES_IN_A_CHUNK = 2**19  # Small enough to stay in the cache, and to reuse freed memory.
_LARGEST_FACTORISATION = 12_000
_NEGLIGIBLE_VARIANCE = 1e-11


def column_chunks(*matrices: np.ndarray) -> Iterator[slice]:
    """Slices of columns that are small enough to hold in float64."""
    step = max(256, _VALUES_IN_A_CHUNK // sum(map(len, matrices)))
    return (slice(start, start + step) for start in range(0, matrices[0].shape[1], step))


def products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """``left @ right.T`` in float64, without a float64 copy of either."""
    total = np.zeros((len(left), len(right)))
    for columns in column_chunks(left, right):
        total += left[:, columns].astype(np.float64) @ right[:, columns].astype(np.float64).T
    return total


class Pool:
    """The negatives at one layer. Their Gram matrix is computed once, for all concepts."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.origin = np.asarray(rows.mean(axis=0, dtype=np.float64))

    def centred(self, rows: np.ndarray, columns: slice) -> np.ndarray:
        """Float64 values about the pool's mean, so that a large offset costs no precision."""
        chunk = rows[:, columns].astype(np.float64)
        chunk -= self.origin[columns]
        return chunk

    @cached_property
    def gram(self) -> np.ndarray:
        total = np.zeros((len(self.rows), len(self.rows)))
        for columns in column_chunks(self.rows):
            chunk = self.centred(self.rows, columns)
            total += chunk @ chunk.T
        return total


class Span:
    """A concept's examples, followed by the rows ``kept`` of the pool.

    Attributes:
        coordinates: Z, ``(N, r)``.
        spectrum: the diagonal of Λ, ``(r,)``.
    """

    def __init__(self, positives: np.ndarray, pool: Pool, kept: np.ndarray) -> None:
        self._positives, self._pool, self._kept = positives, pool, kept
        count, width = len(positives) + len(kept), positives.shape[1]
        if min(count, width) > _LARGEST_FACTORISATION:
            raise ConceptLensError(
                f"{count:,} examples of a layer {width:,} wide are too many to fit a CAV to. "
                f'Give at most {_LARGEST_FACTORISATION:,}, or narrow it with pooling="mean".'
            )
        self._is_primal = count > width
        if self._is_primal:
            rows = np.concatenate([positives, pool.rows[kept]], dtype=np.float64)
            rows -= rows.mean(axis=0)
            self.spectrum, self._basis = _principal_axes(rows.T @ rows)
            self.coordinates = rows @ self._basis
        else:
            # V = Xᵀ·basis is as large as X, and is never formed.
            self.spectrum, axes = _principal_axes(self._centred_gram())
            axes -= axes.mean(axis=0)
            self.coordinates = axes * np.sqrt(self.spectrum)
            self._basis = axes / np.sqrt(self.spectrum)

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        """That of one set of examples."""
        return cls(rows[:0], Pool(rows), np.arange(len(rows)))

    def is_rounding(self, length: float) -> bool:
        """Equal examples in batches of different sizes are rounded differently, by this much."""
        size = np.linalg.norm(self._pool.origin) + self.spread
        return bool(length <= 8 * np.finfo(self._positives.dtype).eps * size)

    @property
    def spread(self) -> float:
        """The root mean square length of a centred example."""
        return float(np.sqrt(self.spectrum.sum() / len(self.coordinates)))

    @property
    def standard(self) -> np.ndarray:
        """The coordinates, in units of the mean variance along a principal axis."""
        return np.asarray(self.coordinates / np.sqrt(self.spectrum.mean()))

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """The coordinates ``(m, r)`` of vectors ``(m, d)``, such as gradients."""
        if self._is_primal:
            return vectors @ self._basis
        negatives = products(vectors, self._pool.rows)[:, self._kept]
        return np.hstack([products(vectors, self._positives), negatives]) @ self._basis

    def direction(self, weights: np.ndarray) -> np.ndarray:
        """The vector ``(d,)`` that has these coordinates ``(r,)``."""
        mixture = self._basis @ weights
        if self._is_primal:
            return mixture
        pool, count = self._pool, len(self._positives)
        negative = np.zeros(len(pool.rows))
        negative[self._kept] = mixture[count:]
        return np.concatenate(
            [
                mixture[:count] @ pool.centred(self._positives, columns)
                + negative @ pool.centred(pool.rows, columns)
                for columns in column_chunks(self._positives, pool.rows)
            ]
        )

    def _centred_gram(self) -> np.ndarray:
        pool, count = self._pool, len(self._positives)
        own, cross = np.zeros((count, count)), np.zeros((count, len(pool.rows)))
        for columns in column_chunks(self._positives, pool.rows) if count else ():
            chunk = pool.centred(self._positives, columns)
            own += chunk @ chunk.T
            cross += chunk @ pool.centred(pool.rows, columns).T
        cross = cross[:, self._kept]
        gram = np.block([[own, cross], [cross.T, pool.gram[np.ix_(self._kept, self._kept)]]])
        gram -= gram.mean(axis=0)
        gram -= gram.mean(axis=1, keepdims=True)
        return gram


def _principal_axes(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    kept = values > max(values[-1], 0) * _NEGLIGIBLE_VARIANCE
    return values[kept], vectors[:, kept]
