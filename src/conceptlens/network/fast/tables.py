"""Feature maps that hold each position once for each state of the players that it sees."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

PADDING = -1
# Values in a piece of work that should stay in the processor's cache.
CHUNK = 2**20


@dataclass(frozen=True)
class Fixed:
    """Players whose state is settled for now, and which of them are present, as bitmasks."""

    players: int = 0
    present: int = 0


@dataclass(frozen=True)
class Chunk:
    """Consecutive ``rows`` of a table: every state of ``positions``, which see ``sights``."""

    positions: np.ndarray
    sights: np.ndarray
    rows: slice


class Layout:
    """Where each position's rows lie. A position that sees k players has 2ᵏ, one for each state.

    Positions are stored by ``groups``, and within each by how many players they see.

    Attributes:
        sights: for each position, the bitmask of the players that it sees.
        offsets: each position's first row. The last entry, at ``PADDING``, is a row of zeros.
    """

    def __init__(self, sights: np.ndarray, groups: np.ndarray | int = 0) -> None:
        self.sights = sights
        self._counts = np.bitwise_count(sights).astype(np.int64)
        self._kinds = 64 * groups + self._counts
        self._order = np.argsort(self._kinds, kind="stable")
        starts = np.append(0, np.cumsum(1 << self._counts[self._order]))
        self.rows = int(starts[-1])
        self.offsets = np.full(len(sights) + 1, self.rows)
        self.offsets[self._order] = starts[:-1]
        self._padded_sights = np.append(sights, 0)

    def chunks(self, width: int) -> Iterator[Chunk]:
        """Pieces of about ``CHUNK`` values, at ``width`` values a row, in the order of the rows."""
        kinds, most = self._kinds[self._order], max(CHUNK // width, 256)
        for kind in np.unique(kinds).tolist():
            alike, count = self._order[kinds == kind], kind % 64
            step = max(most >> count, 1)
            for start in range(0, len(alike), step):
                positions = alike[start : start + step]
                first = int(self.offsets[positions[0]])
                rows = slice(first, first + (len(positions) << count))
                yield Chunk(positions, self.sights[positions], rows)

    def rows_for(self, chunk: Chunk, sources: np.ndarray, fixed: Fixed) -> np.ndarray:
        """For each row of ``chunk``, the rows here of its ``sources`` ``(positions, taps)``."""
        seen = self._padded_sights[sources]
        states = (chunk.rows.stop - chunk.rows.start) // len(sources)
        rows = np.empty((len(sources), states, sources.shape[1]), dtype=np.int64)
        rows[:, 0] = self.offsets[sources]
        for player in range(fixed.present.bit_length()):
            if fixed.present >> player & 1:
                rows[:, 0] += _stride(seen, 1 << player)
        # Each further player doubles the states: the same rows, moved by that player's stride.
        remaining, filled = chunk.sights[:, None], 1
        while filled < states:
            bit = remaining & -remaining
            np.add(rows[:, :filled], _stride(seen, bit)[:, None], out=rows[:, filled : 2 * filled])
            remaining, filled = remaining ^ bit, 2 * filled
        return rows.reshape(-1, sources.shape[1])

    def rows_at(self, other: "Layout", sources: np.ndarray, fixed: Fixed) -> np.ndarray:
        """For each row of ``other``, the row here of that position's one source."""
        rows = np.empty(other.rows, dtype=np.int64)
        for chunk in other.chunks(1):
            rows[chunk.rows] = self.rows_for(chunk, sources[chunk.positions, None], fixed)[:, 0]
        return rows

    def rows_of_masks(self, bitmasks: np.ndarray) -> np.ndarray:
        """The row of every position under each mask, ``(masks, positions)``."""
        distinct, position_of = np.unique(self.sights, return_inverse=True)
        states = np.zeros((len(bitmasks), len(distinct)), dtype=np.int64)
        for player in range(int(distinct.max()).bit_length()):
            states += (bitmasks[:, None] >> player & 1) * _stride(distinct, 1 << player)
        return np.asarray(states[:, position_of] + self.offsets[:-1])


def _stride(sights: np.ndarray, bit: int | np.ndarray) -> np.ndarray:
    """How many rows further on the state lies in which the player ``bit`` is present."""
    return np.asarray((sights & bit != 0).astype(np.int64) << np.bitwise_count(sights & (bit - 1)))


@dataclass(frozen=True, eq=False)
class Table:
    """``values`` is ``(layout.rows + 1, channels)``."""

    layout: Layout
    values: torch.Tensor

    def gather(self, rows: np.ndarray) -> torch.Tensor:
        """A copy of ``rows``, with the channels as a new last axis."""
        index = torch.from_numpy(rows.reshape(-1)).to(self.values.device)
        return self.values.index_select(0, index).view(*rows.shape, -1)

    def dense(self, bitmasks: np.ndarray, shape: tuple[int, ...]) -> torch.Tensor:
        """The ordinary feature maps ``(masks, *shape)``, in channels-last order."""
        maps = self.gather(self.layout.rows_of_masks(bitmasks))
        if len(shape) == 1:
            return maps[:, 0]
        return maps.view(len(bitmasks), *shape[1:], shape[0]).permute(0, 3, 1, 2)


class Arena:
    """Reuses the memory of dropped tables: touching fresh pages costs more than the arithmetic."""

    def __init__(self, like: torch.Tensor) -> None:
        self._like = like
        self._free: defaultdict[int, list[torch.Tensor]] = defaultdict(list)

    def table(self, layout: Layout, channels: int) -> Table:
        """A table whose rows are yet to be written."""
        size = (layout.rows + 1) * channels
        grade = (size - 1).bit_length()
        free = self._free[grade] or self._free[grade + 1] or self._free[grade]
        memory = free.pop() if free else self._like.new_empty(1 << grade)
        table = Table(layout, memory[:size].view(-1, channels))
        table.values[-1] = 0
        weakref.finalize(table, free.append, memory)
        return table
