"""Local operations on tables. Each reads a window of source positions for each of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional

from conceptlens.network.fast import kernels
from conceptlens.network.fast.tables import CHUNK, PADDING, Arena, Chunk, Fixed, Layout, Table

# What moving one value through memory costs, in multiply-adds.
_MOVE = 40
# Values of the products that a convolution keeps before it sums them.
_PRODUCTS = 2**23
_LARGEST_COPIED_WEIGHT = 2**24

Pieces = Iterator[tuple[slice, torch.Tensor]]


class Operation(ABC):
    """``sources`` is ``(positions, taps)``: what each position reads, or ``PADDING``."""

    def __init__(self, sources: np.ndarray) -> None:
        self.sources = sources

    def sights(self, inputs: Sequence[Table], fixed: Fixed) -> np.ndarray:
        """The free players that each position of the result sees."""
        seen = np.bitwise_or.reduce([table.layout.sights for table in inputs])
        return np.asarray(
            np.bitwise_or.reduce(np.append(seen, 0)[self.sources], axis=1) & ~fixed.players
        )

    def pays(self, inputs: Sequence[Table], layout: Layout, masks: int) -> bool:
        """Whether this is cheaper on tables than on ``masks`` dense feature maps."""
        return layout.rows <= masks * len(self.sources)

    @abstractmethod
    def compute(self, inputs: Sequence[Table], result: Table, fixed: Fixed, arena: Arena) -> Pieces:
        """Yield slices of the result's rows with their values, which the caller may change."""

    def _rows(self, table: Table, chunk: Chunk, fixed: Fixed) -> np.ndarray:
        return table.layout.rows_for(chunk, self.sources[chunk.positions], fixed)


class Pointwise(Operation):
    """A function of each position's channels alone, on tensors ``(rows, channels, 1, 1)``."""

    def __init__(self, positions: int, function: Callable[..., torch.Tensor]) -> None:
        super().__init__(np.arange(positions)[:, None])
        self._function = function

    def compute(self, inputs: Sequence[Table], result: Table, fixed: Fixed, arena: Arena) -> Pieces:
        for chunk in result.layout.chunks(4 * result.values.shape[1]):
            copies = [table.gather(self._rows(table, chunk, fixed)[:, 0]) for table in inputs]
            yield chunk.rows, self._function(*(rows[..., None, None] for rows in copies)).flatten(1)


class Maximum(Operation):
    """Max pooling."""

    def __init__(self, sources: np.ndarray) -> None:
        # Padding must not win, and a repeat of a real source changes no maximum.
        super().__init__(np.where(sources == PADDING, sources.max(axis=1, keepdims=True), sources))

    def compute(self, inputs: Sequence[Table], result: Table, fixed: Fixed, arena: Arena) -> Pieces:
        (table,) = inputs
        for chunk in result.layout.chunks(self.sources.shape[1] * table.values.shape[1]):
            yield chunk.rows, table.gather(self._rows(table, chunk, fixed).T).amax(dim=0)


class Sum(Operation):
    """Each window's sum times that position's ``scale``: average pooling, padding, subsampling."""

    def __init__(self, sources: np.ndarray, scale: torch.Tensor | None = None) -> None:
        super().__init__(sources)
        self._scale = scale

    def compute(self, inputs: Sequence[Table], result: Table, fixed: Fixed, arena: Arena) -> Pieces:
        (table,) = inputs
        for chunk in result.layout.chunks(self.sources.shape[1] + table.values.shape[1]):
            sums = _sum_rows(table, self._rows(table, chunk, fixed))
            if self._scale is not None:
                scale = self._scale[chunk.positions].to(sums)
                sums.view(len(scale), -1).mul_(scale[:, None])
            yield chunk.rows, sums


class Convolution(Operation):
    """``weight`` is ``(outputs, inputs / groups, taps)``.

    It gathers windows and multiplies them, or multiplies the input by each tap and gathers the
    products. The second is cheaper when the result sees more players than the input.
    """

    def __init__(
        self,
        sources: np.ndarray,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        *,
        groups: int = 1,
        dense_speed_up: float = 1,
    ) -> None:
        super().__init__(sources)
        self._weight, self._bias, self._groups = weight, bias, groups
        self._dense_cost = weight.numel() / dense_speed_up + 2 * _MOVE * len(weight)

    def pays(self, inputs: Sequence[Table], layout: Layout, masks: int) -> bool:
        dense = masks * len(self.sources) * self._dense_cost
        return self.sources.shape[1] == 1 or min(self._costs(inputs[0], layout)) < dense

    def compute(self, inputs: Sequence[Table], result: Table, fixed: Fixed, arena: Arena) -> Pieces:
        (table,) = inputs
        by_windows, by_taps = self._costs(table, result.layout)
        if by_windows <= by_taps:
            return self._by_windows(table, result.layout, fixed)
        return self._by_taps(table, result, fixed, arena)

    def _costs(self, table: Table, layout: Layout) -> tuple[float, float]:
        outputs, group_inputs, taps = self._weight.shape
        product, inputs = outputs * group_inputs, group_inputs * self._groups
        by_windows = layout.rows * taps * (product + _MOVE * inputs)
        if self._groups > 1 or taps == 1:
            return by_windows, np.inf
        states = np.append(1 << np.bitwise_count(table.layout.sights).astype(np.int64), 0)
        read = float(states[self.sources].sum())
        moves = read * (inputs + 3 * outputs) + layout.rows * taps * outputs / 2
        return by_windows, read * product + _MOVE * moves

    @cached_property
    def _window_weight(self) -> torch.Tensor:
        return self._weight.transpose(1, 2).contiguous()

    def _tap_weight(self, tap: int) -> torch.Tensor:
        small = self._weight.numel() <= _LARGEST_COPIED_WEIGHT
        return (self._window_weight[:, tap] if small else self._weight[..., tap]).contiguous()

    def _by_windows(self, table: Table, layout: Layout, fixed: Fixed) -> Pieces:
        weight = self._window_weight
        for chunk in layout.chunks(max(weight[0].numel() * self._groups, len(weight))):
            rows = self._rows(table, chunk, fixed)
            if self._groups == 1:
                windows = table.gather(rows).flatten(1)
                yield chunk.rows, kernels.linear(windows, weight.flatten(1), self._bias)
            else:
                # As one picture that is a window high, with a column for each row.
                picture = table.gather(rows.T)[None].permute(0, 3, 1, 2)
                kernel = weight[:, :, None].permute(0, 3, 1, 2)
                maps = functional.conv2d(picture, kernel, self._bias, groups=self._groups)
                yield chunk.rows, maps[0, :, 0].T

    def _by_taps(self, table: Table, result: Table, fixed: Fixed, arena: Arena) -> Pieces:
        seen = np.append(table.layout.sights & ~fixed.players, 0)[self.sources]
        sizes = len(self._weight) * (1 << np.bitwise_count(seen).astype(np.int64)).sum(axis=0)
        turns = np.cumsum(sizes) // _PRODUCTS
        for turn in np.unique(turns):
            taps = np.flatnonzero(turns == turn)
            products, entries = self._products(table, taps, fixed, arena)
            for chunk in result.layout.chunks(4 * len(self._weight)):
                rows = products.layout.rows_for(chunk, entries[chunk.positions], fixed)
                sums = _sum_rows(products, rows)
                if turn != turns[0]:
                    sums += result.values[chunk.rows]
                if turn != turns[-1]:
                    result.values[chunk.rows] = sums
                else:
                    yield chunk.rows, sums if self._bias is None else sums.add_(self._bias)
            del products

    def _products(
        self, table: Table, taps: np.ndarray, fixed: Fixed, arena: Arena
    ) -> tuple[Table, np.ndarray]:
        """Each tap's weights times the positions that it reads, and where each product lies."""
        read = self.sources[:, taps].T
        real = read != PADDING
        entries = np.where(real, real.cumsum().reshape(read.shape) - 1, PADDING)
        # Grouped by tap, so that each tap's products are consecutive rows.
        layout = Layout(table.layout.sights[read[real]] & ~fixed.players, real.nonzero()[0])
        products = arena.table(layout, len(self._weight))
        sources, start = table.layout.rows_at(layout, read[real], fixed), 0
        states = 1 << np.bitwise_count(layout.sights).astype(np.int64)
        sizes = np.bincount(real.nonzero()[0], states, len(taps)).astype(int)
        for tap, size in zip(taps, sizes, strict=True):
            weight = self._tap_weight(tap)
            step = max(CHUNK // max(weight.shape), 512)
            for first in range(start, start + size, step):
                rows = slice(first, min(first + step, start + size))
                products.values[rows] = kernels.linear(table.gather(sources[rows]), weight)
            start += size
        return products, entries.T


def _sum_rows(table: Table, rows: np.ndarray) -> torch.Tensor:
    index = torch.from_numpy(rows).to(table.values.device)
    return functional.embedding_bag(index, table.values, mode="sum")
