"""Local operations on tables. Each reads a window of source positions for each of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from conceptlens.network.fast import kernels
from conceptlens.network.fast.tables import PADDING, Fixed, Layout, Table, Workspace

# Roughly what moving one value through memory costs, in multiply-adds. It only chooses between
# ways to the same result.
_MOVE = 40
# In values, 64 MB. For products by taps, no rearranged copy of a larger weight is kept.
_LARGEST_COPIED_WEIGHT = 2**24
# A wider product still gets as many rows at once, or reading its weights would dominate.
_WIDEST_PRODUCT = 2048

Pieces = Iterator[tuple[slice, torch.Tensor]]


class Operation(ABC):
    """``sources`` is ``(positions, taps)``: what each position reads, or ``PADDING``."""

    def __init__(self, sources: np.ndarray) -> None:
        self.sources = sources

    def players_seen(self, inputs: Sequence[Layout], fixed: Fixed) -> np.ndarray:
        """The free players that each position of the result sees."""
        seen = np.bitwise_or.reduce([layout.players_seen for layout in inputs])
        return np.asarray(
            np.bitwise_or.reduce(np.append(seen, 0)[self.sources], axis=1) & ~fixed.players
        )

    def pays(self, inputs: Sequence[Layout], layout: Layout, masks: int) -> bool:
        """Whether this is cheaper on tables than on ``masks`` dense feature maps."""
        return layout.rows <= masks * len(self.sources)

    def saving(self, inputs: Sequence[Layout], layout: Layout, masks: int) -> float:
        """By how many multiply-adds, for an operation that has any."""
        return 0

    @abstractmethod
    def compute(
        self, inputs: Sequence[Table], result: Table, fixed: Fixed, space: Workspace
    ) -> Pieces:
        """Yield slices of the result's rows with their values, which the caller may change."""


class Pointwise(Operation):
    """A function of each position's channels alone, on tensors ``(rows, channels, 1, 1)``."""

    def __init__(self, positions: int, function: Callable[..., torch.Tensor]) -> None:
        super().__init__(np.arange(positions)[:, None])
        self._function = function

    def compute(
        self, inputs: Sequence[Table], result: Table, fixed: Fixed, space: Workspace
    ) -> Pieces:
        indices = [space.index(table, result.layout, self.sources, fixed) for table in inputs]
        for rows in space.pieces(0, result.layout.rows, 4 * result.values.shape[1]):
            copies = [t.gather(index[rows, 0]) for t, index in zip(inputs, indices, strict=True)]
            yield rows, self._function(*(copy[..., None, None] for copy in copies)).flatten(1)


class Maximum(Operation):
    """Max pooling."""

    def __init__(self, sources: np.ndarray) -> None:
        # Padding must not win, and a repeat of a real source changes no maximum.
        super().__init__(np.where(sources == PADDING, sources.max(axis=1, keepdims=True), sources))

    def compute(
        self, inputs: Sequence[Table], result: Table, fixed: Fixed, space: Workspace
    ) -> Pieces:
        (table,) = inputs
        index = space.index(table, result.layout, self.sources, fixed)
        for rows in space.pieces(0, len(index), index.shape[1] * table.values.shape[1]):
            yield rows, table.gather(index[rows].T).amax(dim=0)


class Sum(Operation):
    """Each window's sum times that position's ``scale``: average pooling, padding, subsampling."""

    def __init__(self, sources: np.ndarray, scale: torch.Tensor | None = None) -> None:
        super().__init__(sources)
        self._scale = scale

    def compute(
        self, inputs: Sequence[Table], result: Table, fixed: Fixed, space: Workspace
    ) -> Pieces:
        (table,) = inputs
        layout = result.layout
        index = space.index(table, layout, self.sources, fixed)
        scales = space.planned((Sum, layout), lambda: self._of_each_row(layout, table.values))
        for rows in space.pieces(0, len(index), index.shape[1] + table.values.shape[1]):
            sums = _sum_rows(table, index[rows])
            yield rows, sums if scales is None else sums.mul_(scales[rows])

    def _of_each_row(self, layout: Layout, like: torch.Tensor) -> torch.Tensor | None:
        if self._scale is None:
            return None
        return self._scale[np.repeat(layout.order, layout.states[layout.order]), None].to(like)


class _TapGroup(NamedTuple):
    """The products of some ``taps``, whose rows begin at ``starts``.

    Attributes:
        sources: ``(products, 1)``, the position of the input that each product multiplies.
        entries: ``(positions, taps)``, the products that each position of the result sums.
    """

    taps: list[int]
    starts: list[int]
    layout: Layout
    sources: np.ndarray
    entries: np.ndarray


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
        self._weight = weight
        self._bias = bias
        self._groups = groups
        self._dense_cost = weight.numel() / dense_speed_up + 2 * _MOVE * len(weight)

    def pays(self, inputs: Sequence[Layout], layout: Layout, masks: int) -> bool:
        return self.sources.shape[1] == 1 or self.saving(inputs, layout, masks) > 0

    def saving(self, inputs: Sequence[Layout], layout: Layout, masks: int) -> float:
        return masks * len(self.sources) * self._dense_cost - min(self._costs(inputs[0], layout))

    def compute(
        self, inputs: Sequence[Table], result: Table, fixed: Fixed, space: Workspace
    ) -> Pieces:
        (table,) = inputs
        layout = result.layout
        by_windows, by_taps = space.planned(
            (Convolution, layout), lambda: self._costs(table.layout, layout)
        )
        if by_windows <= by_taps:
            return self._by_windows(table, space.index(table, layout, self.sources, fixed), space)
        return self._by_taps(table, result, fixed, space)

    def _costs(self, source: Layout, layout: Layout) -> tuple[float, float]:
        """By windows and by taps."""
        outputs, group_inputs, taps = self._weight.shape
        product = outputs * group_inputs
        inputs = group_inputs * self._groups
        by_windows = layout.rows * taps * (product + _MOVE * inputs)
        if self._groups > 1 or taps == 1:
            return by_windows, np.inf
        read = float(np.append(source.states, 0)[self.sources].sum())
        moves = read * (inputs + 3 * outputs) + layout.rows * taps * outputs / 2
        return by_windows, read * product + _MOVE * moves

    @cached_property
    def _window_weight(self) -> torch.Tensor:
        return self._weight.transpose(1, 2).contiguous()

    def _tap_weight(self, tap: int) -> torch.Tensor:
        small = self._weight.numel() <= _LARGEST_COPIED_WEIGHT
        return (self._window_weight[:, tap] if small else self._weight[..., tap]).contiguous()

    def _by_windows(self, table: Table, index: torch.Tensor, space: Workspace) -> Pieces:
        weight = self._window_weight
        for rows in space.pieces(0, len(index), max(weight[0].numel() * self._groups, len(weight))):
            if self._groups == 1:
                windows = table.gather(index[rows]).flatten(1)
                yield rows, kernels.linear(windows, weight.flatten(1), self._bias)
            else:
                # As one image that is a window high, with a column for each row.
                picture = table.gather(index[rows].T)[None].permute(0, 3, 1, 2)
                kernel = weight[:, :, None].permute(0, 3, 1, 2)
                maps = functional.conv2d(picture, kernel, self._bias, groups=self._groups)
                yield rows, maps[0, :, 0].T

    def _by_taps(self, table: Table, result: Table, fixed: Fixed, space: Workspace) -> Pieces:
        outputs = len(self._weight)
        tap_groups = space.planned(
            (_TapGroup, result.layout),
            lambda: self._tap_groups(table.layout, fixed, space.sizes.products),
        )
        for tap_group in tap_groups:
            products = space.table(tap_group.layout, outputs)
            factors = space.index(table, tap_group.layout, tap_group.sources, fixed)[:, 0]
            for tap, (start, stop) in zip(tap_group.taps, pairwise(tap_group.starts), strict=True):
                weight = self._tap_weight(tap)
                for rows in space.pieces(start, stop, min(max(weight.shape), _WIDEST_PRODUCT)):
                    products.values[rows] = kernels.linear(table.gather(factors[rows]), weight)
            index = space.index(products, result.layout, tap_group.entries, fixed)
            for rows in space.pieces(0, len(index), 4 * outputs):
                sums = _sum_rows(products, index[rows])
                if tap_group is not tap_groups[0]:
                    sums += result.values[rows]
                if tap_group is not tap_groups[-1]:
                    result.values[rows] = sums
                else:
                    yield rows, sums if self._bias is None else sums.add_(self._bias)
            del products

    def _tap_groups(self, source: Layout, fixed: Fixed, room: int) -> list[_TapGroup]:
        """The taps in groups whose products fit in ``room`` values."""
        seen = np.append(source.players_seen & ~fixed.players, 0)[self.sources]
        states = (1 << np.bitwise_count(seen).astype(np.int64)) * (self.sources != PADDING)
        sizes = states.sum(axis=0)
        tap_groups = []
        numbers = np.cumsum(sizes) * len(self._weight) // room
        for number in np.unique(numbers):
            taps = np.flatnonzero(numbers == number)
            read = self.sources[:, taps].T
            is_real = read != PADDING
            if is_real.any():
                # Grouped by tap, so that each tap's products are consecutive rows.
                layout = Layout(seen[:, taps].T[is_real], is_real.nonzero()[0])
                entries = np.where(is_real, is_real.cumsum().reshape(read.shape) - 1, PADDING)
                starts = np.cumsum([0, *sizes[taps]]).tolist()
                tap_groups.append(
                    _TapGroup(taps.tolist(), starts, layout, read[is_real, None], entries.T)
                )
        return tap_groups


def _sum_rows(table: Table, rows: torch.Tensor) -> torch.Tensor:
    return functional.embedding_bag(rows, table.values, mode="sum")
