"""Feature maps that hold each position once for each state of the players that it sees."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.utils import _pytree as pytree

from conceptlens.network.devices import batch_values

PADDING = -1
_FEWEST_ROWS = 256  # In a piece of work, however wide. By judgement, fewer do not repay a call.
_T = TypeVar("_T")


@dataclass(frozen=True)
class Sizes:
    """How many values to handle at once. The defaults suit a processor and its cache.

    Attributes:
        piece: in one piece of an operation's work.
        products: that a convolution keeps before it sums them.
        table: in one table. A larger one is halved by fixing a player, which bounds memory.
        dense: in the widest feature maps of a dense batch.
        plan: in the indices that are kept for the next game.
    """

    piece: int = 2**20
    products: int = 2**23
    table: int = 2**24
    dense: int = 2**22
    plan: int = 2**25

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """On an accelerator, multiples of a batch, so that they follow its memory."""
        if device.type == "cpu":
            return cls()
        unit = batch_values(device)
        return cls(piece=unit, products=2 * unit, table=2 * unit, dense=2 * unit, plan=12 * unit)

    def halved(self) -> Self:
        return type(self)(*(size // 2 for size in astuple(self)))


@dataclass(frozen=True)
class Fixed:
    """Players whose state is settled for now, and which of them are present, as bitmasks."""

    players: int = 0
    present: int = 0


class Layout:
    """Where each position's rows lie. A position that sees k players has 2ᵏ, one for each state.

    Positions are stored by ``groups``, and within each by how many players they see.

    Attributes:
        players_seen: for each position, the bitmask of the players that it sees.
        states: for each position, its number of rows.
        order: the positions as they are stored.
        offsets: each position's first row. The last entry, at ``PADDING``, is a row of zeros.
    """

    def __init__(self, players_seen: np.ndarray, groups: np.ndarray | int = 0) -> None:
        counts = np.bitwise_count(players_seen).astype(np.int64)
        self.players_seen = players_seen
        self.states = 1 << counts
        self._sort_keys = 64 * groups + counts  # A count of bits is under 64.
        self.order = np.argsort(self._sort_keys, kind="stable")
        starts = np.append(0, np.cumsum(self.states[self.order]))
        self.rows = int(starts[-1])
        self.offsets = np.full(len(players_seen) + 1, self.rows)
        self.offsets[self.order] = starts[:-1]

    def rows_for(
        self, reader: "Layout", sources: np.ndarray, fixed: Fixed, device: torch.device
    ) -> torch.Tensor:
        """For each row of ``reader``, the rows here of its ``sources`` ``(positions, taps)``."""
        index = torch.empty(reader.rows, sources.shape[1], dtype=torch.int32, device=device)
        players_seen = np.append(self.players_seen, 0)
        changes = np.diff(reader._sort_keys[reader.order])
        for positions in np.split(reader.order, np.flatnonzero(changes) + 1):
            read = sources[positions]
            free = reader.players_seen[positions, None]
            seen = players_seen[read]
            moves = [self.offsets[read]]
            for bit in _bits(fixed.present):
                moves[0] += _stride(seen, bit)
            while free.any():
                moves.append(_stride(seen, free & -free))
                free = free & (free - 1)
            first, *strides = torch.from_numpy(np.array(moves, np.int32)).to(device)[:, :, None]
            rows = index[reader.offsets[positions[0]] :][: len(positions) << len(strides)]
            rows = rows.view(len(positions), -1, sources.shape[1])
            rows[:, :1] = first
            # Each further player doubles the states: the same rows, moved by that player's stride.
            for k, stride in enumerate(strides):
                torch.add(rows[:, : 1 << k], stride, out=rows[:, 1 << k : 2 << k])
        return index

    def states_under(self, bitmasks: np.ndarray, device: torch.device) -> list[torch.Tensor]:
        """A position's row under a mask is ``states[mask, column[position]] + first[position]``."""
        distinct, column = np.unique(self.players_seen, return_inverse=True)
        states = np.zeros((len(bitmasks), len(distinct)), dtype=np.int32)
        for bit in _bits(int(np.bitwise_or.reduce(distinct))):
            states[bitmasks & bit != 0] += _stride(distinct, bit).astype(np.int32)
        return [torch.from_numpy(each).to(device) for each in (states, column, self.offsets[:-1])]


def _bits(bitmask: int) -> list[int]:
    return [1 << player for player in range(bitmask.bit_length()) if bitmask >> player & 1]


def _stride(players_seen: np.ndarray, bit: int | np.ndarray) -> np.ndarray:
    """How many rows further on the state lies in which the player ``bit`` is present."""
    return np.asarray(
        (players_seen & bit != 0).astype(np.int64) << np.bitwise_count(players_seen & (bit - 1))
    )


@dataclass(frozen=True, eq=False)
class Table:
    """``values`` is ``(layout.rows + 1, channels)``."""

    layout: Layout
    values: torch.Tensor

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """A copy of ``rows``, with the channels as a new last axis."""
        return self.values.index_select(0, rows.reshape(-1)).view(*rows.shape, -1)


class Workspace:
    """The memory for tables, and the plan: what depends on the partition but not on the image."""

    def __init__(self, like: torch.Tensor, sizes: Sizes) -> None:
        self._like = like
        self.device = like.device
        self.sizes = sizes
        self._free: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        self._plan: dict[Hashable, Any] = {}
        self._room = sizes.plan

    def planned(self, key: Hashable, build: Callable[[], _T]) -> _T:
        """``build()``, which later games reuse, as far as there is room."""
        if key not in self._plan:
            built = build()
            parts = pytree.tree_leaves(built)
            size = sum(
                8 * len(p.players_seen) if isinstance(p, Layout) else _values_in(p) for p in parts
            )
            if size > self._room:
                self._room = 0  # What follows may be keyed by this, and would never be found.
                return built
            self._plan[key] = built
            self._room -= size
        found: _T = self._plan[key]
        return found

    def forget_plan(self) -> None:
        self._plan = {}
        self._room = self.sizes.plan

    def index(
        self, table: Table, reader: Layout, sources: np.ndarray, fixed: Fixed
    ) -> torch.Tensor:
        """The planned ``rows_for`` of a table's layout."""
        own = table.layout
        return self.planned(
            (own, reader), lambda: own.rows_for(reader, sources, fixed, self.device)
        )

    def pieces(self, start: int, stop: int, width: int) -> Iterator[slice]:
        """Runs of rows to work on, at ``width`` values a row."""
        step = max(self.sizes.piece // width, _FEWEST_ROWS)
        return (slice(first, min(first + step, stop)) for first in range(start, stop, step))

    def table(self, layout: Layout, channels: int) -> Table:
        """Its rows are yet to be written. Touching fresh pages would cost more than the sums do."""
        size = (layout.rows + 1) * channels
        if not self._like.is_cpu:  # An accelerator's allocator reuses memory by itself.
            table = Table(layout, self._like.new_empty(size).view(-1, channels))
        else:
            # Memory comes in powers of two. A free block of the next size up will do.
            power = (size - 1).bit_length()
            free = self._free[power] or self._free[power + 1] or self._free[power]
            memory = free.pop() if free else self._like.new_empty(1 << power)
            table = Table(layout, memory[:size].view(-1, channels))
            weakref.finalize(table, free.append, memory)
        table.values[-1].zero_()
        return table


def _values_in(part: object) -> int:
    """In units of four bytes."""
    return int(getattr(part, "nbytes", 4)) // 4
