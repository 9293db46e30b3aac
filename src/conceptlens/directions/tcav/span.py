"""Examples in coordinates of their own span, where every linear probe is cheap.

X stacks a concept's examples on the negatives, N rows of width d, and is centred. With V an
orthonormal basis of its principal axes, Z = XV has shape (N, r) for r ≤ min(N, d), and ZᵀZ = Λ is
diagonal. A probe with an L2 penalty lies in this span, so fitting w on Z and taking Vw is exact.
The work is in float64, on the device that holds the negatives.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conceptlens.core.errors import ConceptLensError
from conceptlens.network.devices import batch_values

_BLOCK = 64  # Matrix products are fastest on multiples of this.
_FEWEST_BLOCKS = 4  # In a chunk, so that Python's own time does not count with many rows.
# A float64 matrix of this side takes 1.2 GB, and the time to factorise it grows with the cube.
_LARGEST_FACTORISATION = 12_000
# Of the largest. Eigenvalues are only accurate to about the side times float64's precision.
_NEGLIGIBLE_VARIANCE = 1e-11
# A judgement: how many times their precision two passes over one example may differ by.
ACTIVATION_ROUNDINGS = 8


def column_chunks(*matrices: Tensor) -> Iterator[list[Tensor]]:
    """The same few columns of each in float64, on the first one's device, to change at will.

    They suit a CPU's cache, and overwrite the ones before: fresh memory would cost more than they.
    """
    first = matrices[0]
    width = first.shape[1]
    values_in_block = 2 * _BLOCK * sum(map(len, matrices))  # A float64 counts as two values.
    step = _BLOCK * max(_FEWEST_BLOCKS, batch_values(first.device) // values_in_block)
    buffers = [first.new_empty(len(m), min(step, width), dtype=torch.float64) for m in matrices]
    for start in range(0, width, step):
        yield [
            buffer[:, : width - start].copy_(matrix[:, start : start + step])
            for buffer, matrix in zip(buffers, matrices, strict=True)
        ]


def mean_row(rows: Tensor) -> Tensor:
    """In float64, without a float64 copy of the rows."""
    return torch.cat([chunk.mean(dim=0) for (chunk,) in column_chunks(rows)])


def root_mean_square(rows: Tensor) -> float:
    """Of the rows' lengths."""
    squares = sum(chunk.square_().sum() for (chunk,) in column_chunks(rows))
    return float(squares / len(rows)) ** 0.5


def products(rows: Tensor, vectors: Tensor | np.ndarray) -> np.ndarray:
    """``rows @ vectors.T`` in float64, without a float64 copy of either."""
    vectors = vectors if isinstance(vectors, Tensor) else torch.tensor(vectors, device=rows.device)
    total = rows.new_zeros(len(rows), len(vectors), dtype=torch.float64)
    for left, right in column_chunks(rows, vectors):
        total.addmm_(left, right.T)
    return total.numpy(force=True)


class Pool:
    """The negatives at one layer. Their Gram matrix is computed once, for all concepts."""

    def __init__(self, rows: Tensor | np.ndarray) -> None:
        self.rows = torch.as_tensor(rows)
        self.origin = mean_row(self.rows)

    @cached_property
    def gram(self) -> Tensor:
        """PyTorch has no symmetric product, so bands of rows each stop at the diagonal.

        The rows are centred first, so that a large offset costs no precision.
        """
        total = self.origin.new_zeros(len(self.rows), len(self.rows))
        for chunk, origin in column_chunks(self.rows, self.origin[None]):
            chunk -= origin
            for end in range(_BLOCK, len(chunk) + _BLOCK, _BLOCK):
                total[end - _BLOCK : end, :end].addmm_(chunk[end - _BLOCK : end], chunk[:end].T)
        return total.tril_() + total.tril(-1).T


class Span:
    """A concept's examples, followed by the rows ``kept`` of the pool.

    Attributes:
        coordinates: Z, ``(N, r)``.
        spectrum: the diagonal of Λ, ``(r,)``.
    """

    def __init__(self, positives: Tensor | np.ndarray, pool: Pool, kept: np.ndarray) -> None:
        self._positives = torch.as_tensor(positives)
        self._pool = pool
        self._kept = torch.as_tensor(kept, device=pool.rows.device)
        count = len(positives) + len(kept)
        width = positives.shape[1]
        if min(count, width) > _LARGEST_FACTORISATION:
            raise ConceptLensError(
                f"{count:,} examples of a layer {width:,} wide are too many to fit a CAV to. "
                f'Give at most {_LARGEST_FACTORISATION:,}, or narrow it with pooling="mean".'
            )
        self._is_primal = count > width
        if self._is_primal:
            rows = torch.cat([self._positives.to(pool.origin), pool.rows[self._kept]])
            rows -= rows.mean(dim=0)
            self.spectrum, self._basis = _principal_axes(rows.T @ rows)
            self.coordinates = (self._basis.T @ rows.T).T  # The faster layout for long columns.
        else:
            # V = Xᵀ·basis is as large as X, and is never formed.
            self.spectrum, axes = _principal_axes(self._centred_gram())
            axes -= axes.mean(dim=0)
            self.coordinates = axes * self.spectrum.sqrt()
            self._basis = axes / self.spectrum.sqrt()

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        """That of one set of examples."""
        return cls(rows[:0], Pool(rows), np.arange(len(rows)))

    def is_rounding(self, length: float) -> bool:
        """Equal examples in batches of different sizes are rounded differently, by this much."""
        size = self._pool.origin.norm() + self.spread
        return bool(length <= ACTIVATION_ROUNDINGS * torch.finfo(self._positives.dtype).eps * size)

    @property
    def spread(self) -> float:
        """The root mean square length of a centred example."""
        return float((self.spectrum.sum() / len(self.coordinates)).sqrt())

    @property
    def standard(self) -> np.ndarray:
        """The coordinates, in units of the mean variance along a principal axis."""
        return (self.coordinates / self.spectrum.mean().sqrt()).numpy(force=True)

    def project(self, vectors: Tensor) -> Tensor:
        """The coordinates ``(m, r)`` of vectors ``(m, d)``, such as gradients."""
        if self._is_primal:
            return vectors.to(self._basis) @ self._basis
        own = self._basis.new_tensor(products(self._positives, vectors))
        negatives = self._basis.new_tensor(products(self._pool.rows, vectors))
        return torch.cat([own, negatives[self._kept]]).T @ self._basis

    def direction(self, weights: Tensor | np.ndarray) -> np.ndarray:
        """The vector ``(d,)`` that has these coordinates ``(r,)``."""
        mixture = self._basis @ torch.as_tensor(weights).to(self._basis)
        if self._is_primal:
            return mixture.numpy(force=True)
        pool = self._pool
        count = len(self._positives)
        negative = mixture.new_zeros(len(pool.rows))
        negative[self._kept] = mixture[count:]
        parts = [  # The mixture sums to 0, so the rows need no centring.
            mixture[:count] @ positives + negative @ negatives
            for negatives, positives in column_chunks(pool.rows, self._positives)
        ]
        return torch.cat(parts).numpy(force=True)

    def _centred_gram(self) -> Tensor:
        pool = self._pool
        kept = self._kept
        count = len(self._positives)
        own = pool.origin.new_zeros(count, count)
        cross = pool.origin.new_zeros(count, len(pool.rows))
        chunks = column_chunks(pool.rows, self._positives, pool.origin[None]) if count else ()
        for negatives, chunk, origin in chunks:
            chunk -= origin
            own.addmm_(chunk, chunk.T)
            cross.addmm_(chunk, negatives.T)
        cross -= cross.mean(dim=1, keepdim=True)  # As if the pool had been centred.
        upper = torch.hstack([own, cross[:, kept]])
        lower = torch.hstack([cross[:, kept].T, pool.gram[kept[:, None], kept]])
        gram = torch.vstack([upper, lower])
        gram -= gram.mean(dim=0)
        gram -= gram.mean(dim=1, keepdim=True)
        return gram


def _principal_axes(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    kept = values > values[-1].clamp(min=0) * _NEGLIGIBLE_VARIANCE
    return values[kept], vectors[:, kept]
