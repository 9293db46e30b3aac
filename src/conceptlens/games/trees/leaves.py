"""Every dividend of a sum of trees, with absent players averaged over a reference.

A row *fails* a leaf at the players whose splits send it elsewhere. If the explained row fails at B
and a reference row at A, their mixture S reaches the leaf just when A ⊆ S and S ∩ B = ∅. That term
has the dividend (−1)^|T| at A ∪ T for each T ⊆ B, and no other. A game is the sum of such terms
over the leaves and the reference, so its cost does not grow as 2ⁿ.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import beta

from conceptlens.core.seeding import generator
from conceptlens.games.attribution.sparse import bitmasks_of, numbered
from conceptlens.games.transform import subset_sums

# These bound the memory: leaves times rows in one step,
_CELLS_AT_ONCE = 2**22
# the different players on the way to one leaf, which are the bits of an integer,
_MOST_ON_A_PATH = 32
# and one row's dividends before equal groups are added up.
_MOST_DIVIDENDS = 2**26


class TooDeep(Exception):
    """The dividends are too many to hold."""


class _Terms(NamedTuple):
    """Sets are bitmasks over the places of a leaf's own path."""

    leaves: np.ndarray
    needed: np.ndarray  # A
    barred: np.ndarray  # B


class _Level(NamedTuple):
    """The inner nodes at one depth, with the bit of each one's player on its path."""

    nodes: np.ndarray
    bits: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Leaves:
    """Trees, and the way that each row of a reference goes through them.

    A row is given by its *turns*: a bit for each split, set if it goes left, packed into bytes.

    Attributes:
        left, right: ``(nodes,)``, each node's children, or −1 for a leaf.
        splits: ``(nodes,)``, the split that an inner node makes.
        values: ``(leaves, outputs)``, in the order of the nodes.
        owners: ``(splits,)``, the player that each split reads.
        reference: ``(r, bytes)``, the turns of its rows.
    """

    left: np.ndarray
    right: np.ndarray
    splits: np.ndarray
    values: np.ndarray
    owners: np.ndarray
    players: int
    reference: np.ndarray
    is_shared: ClassVar[bool] = True  # The explanations of many rows hold one, and save it once.

    @property
    def rows_at_once(self) -> int:
        return max(_CELLS_AT_ONCE // len(self.values), 1)

    def outputs(self, turns: np.ndarray) -> np.ndarray:
        """``(m, outputs)``: the sum of the leaves that each row reaches."""
        return np.vstack([(self._failures(part) == 0) @ self.values for part in self._parts(turns)])

    def shapley(self, turns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """``(m, n)``, of the game ``outputs @ weights``.

        A term gives each player of A the share B(|A|, |B| + 1), where B is the beta function, and
        takes B(|A| + 1, |B|) from each player of B.
        """
        sizes = np.arange(_MOST_ON_A_PATH + 1)
        shares = beta(sizes[:, None].clip(min=1), sizes + 1)
        found = []
        for part in self._parts(turns):
            patterns, amounts, terms = self._terms(part, weights)
            needed, barred = np.bitwise_count(terms.needed), np.bitwise_count(terms.barred)
            counts = amounts.astype(bool) @ np.exp2(barred, dtype=float)
            if (patterns @ counts).max() > _MOST_DIVIDENDS:
                raise TooDeep
            gains = self._members(terms.leaves, terms.needed, shares[needed, barred])
            losses = self._members(terms.leaves, terms.barred, shares[barred, needed])
            table = amounts @ gains - amounts @ losses
            # A dense table is faster, unless it has many times as many columns as a path.
            is_narrow = self.players <= _MOST_ON_A_PATH
            found.append(patterns @ table.toarray() if is_narrow else (patterns @ table).toarray())
        return np.vstack(found)

    def dividends(
        self, turns: np.ndarray, weights: np.ndarray
    ) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
        """For a few rows at a time: padded groups ``(k, width)``, and dividends ``(m, k)``."""
        for part in self._parts(turns):
            patterns, amounts, terms = self._terms(part, weights)
            merging, groups, signs = self._expanded(terms)
            yield groups, patterns @ (amounts @ merging) @ signs

    def tables(self, turns: np.ndarray) -> Iterator[np.ndarray]:
        """``(2ⁿ, outputs)`` for each reference row: the outputs of its mixtures with one row."""
        (own,) = self._failures(turns[None])
        for part in self._parts(self.reference):
            failures = self._failures(part)
            rows, leaves = np.nonzero(failures & own == 0)
            merging, groups, signs = self._expanded(
                _Terms(leaves, failures[rows, leaves], own[leaves])
            )
            bitmasks = bitmasks_of(groups, np.arange(self.players))
            ends = np.searchsorted(rows, np.arange(len(part) + 1))
            for start, end in pairwise(ends):
                amounts = sparse.csr_array(self.values[leaves[start:end]].T)
                table = np.zeros((self.values.shape[1], 1 << self.players))
                table[:, bitmasks] = (amounts @ merging[start:end] @ signs).toarray()
                yield subset_sums(table).T

    def _parts(self, turns: np.ndarray) -> Iterator[np.ndarray]:
        return (turns[k : k + self.rows_at_once] for k in range(0, len(turns), self.rows_at_once))

    @cached_property
    def _layout(self) -> tuple[list[_Level], np.ndarray]:
        """The levels, and ``(leaves, width)``: the players on each leaf's path, padded with −1."""
        paths = np.full((len(self.left), min(self.players, _MOST_ON_A_PATH)), -1, dtype=np.int16)
        nodes = np.setdiff1d(np.arange(len(self.left)), np.r_[self.left, self.right])
        levels = []
        while (self.left[nodes] >= 0).any():
            nodes = nodes[self.left[nodes] >= 0]
            players = self.owners[self.splits[nodes]]
            path = paths[nodes]
            fits = (path == players[:, None]) | (path < 0)
            if not fits.any(axis=1).all():
                raise TooDeep
            places = fits.argmax(axis=1)
            path[np.arange(len(nodes)), places] = players
            paths[self.left[nodes]] = paths[self.right[nodes]] = path
            levels.append(_Level(nodes, 1 << places))
            nodes = np.r_[self.left[nodes], self.right[nodes]]
        width = max(int((paths >= 0).any(axis=0).sum()), 1)
        return levels, paths[self.left < 0, :width]

    def _failures(self, turns: np.ndarray) -> np.ndarray:
        """``(m, leaves)``: the places on each leaf's path at which a row fails."""
        levels, paths = self._layout
        kind = np.min_scalar_type((1 << paths.shape[1]) - 1)
        goes_left = np.unpackbits(turns, axis=1).T.copy()
        failures = np.zeros((len(self.left), len(turns)), dtype=kind)
        for nodes, bits in levels:
            bit = bits.astype(kind)[:, None]
            if_right = goes_left[self.splits[nodes]] * bit
            above = failures[nodes]
            failures[self.right[nodes]] = above | if_right
            failures[self.left[nodes]] = above | (if_right ^ bit)
        return failures[self.left < 0].T

    def _distinct(self, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct pairs of a leaf and a failure, by leaf, and ``(m, leaves)`` their places."""
        failures = self._failures(turns).T
        keys = np.arange(len(failures))[:, None] << _MOST_ON_A_PATH | failures
        places, distinct = pd.factorize(keys.ravel())
        leaves, masks = np.divmod(distinct, 1 << _MOST_ON_A_PATH)
        return leaves, masks, places.reshape(failures.shape).T

    @cached_property
    def _of_reference(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each leaf's entries start, their failures, and the shares of the reference."""
        parts = []
        for leaves, masks, places in map(self._distinct, self._parts(self.reference)):
            parts.append((leaves << _MOST_ON_A_PATH | masks, np.bincount(places.ravel("K"))))
        keys, counts = map(np.concatenate, zip(*parts, strict=True))
        keys, places = np.unique(keys, return_inverse=True)
        leaves, masks = np.divmod(keys, 1 << _MOST_ON_A_PATH)
        starts = np.searchsorted(leaves, np.arange(len(self.values) + 1))
        return starts, masks, np.bincount(places, counts) / len(self.reference)

    def _terms(
        self, turns: np.ndarray, weights: np.ndarray
    ) -> tuple[sparse.csr_array, sparse.csr_array, _Terms]:
        """Rows that fail a leaf alike share its terms, so their amounts come in two factors.

        The first gives each row's patterns of failure, and the second each pattern's terms.
        """
        leaves, barred, places = self._distinct(turns)
        starts, needed, shares = self._of_reference
        worth = self.values @ weights
        counts = np.diff(starts)[leaves] * (worth[leaves] != 0)
        patterns = np.repeat(np.arange(len(leaves)), counts)
        entries = np.arange(len(patterns)) + np.repeat(
            starts[leaves] - counts.cumsum() + counts, counts
        )
        is_reachable = needed[entries] & barred[patterns] == 0
        patterns, entries = patterns[is_reachable], entries[is_reachable]
        terms = _Terms(leaves[patterns], needed[entries], barred[patterns])
        amounts = shares[entries] * worth[terms.leaves]
        by_row = (
            np.ones(places.size),
            places.ravel(),
            np.arange(0, places.size + 1, places.shape[1]),
        )
        return (
            sparse.csr_array(by_row, (len(turns), len(leaves))),
            _matrix(amounts, patterns, np.arange(len(patterns)), (len(leaves), len(patterns))),
            terms,
        )

    def _members(
        self, leaves: np.ndarray, masks: np.ndarray, values: np.ndarray
    ) -> sparse.csr_array:
        """``(t, n)``: each set's value, for the players in it."""
        paths = self._layout[1]
        sizes = np.bitwise_count(masks)
        players = paths[leaves][_bits(masks, paths.shape[1])]
        by_row = np.repeat(values, sizes), players, np.r_[0, sizes.cumsum(dtype=np.int64)]
        return sparse.csr_array(by_row, (len(leaves), self.players))

    def _expanded(self, terms: _Terms) -> tuple[sparse.csr_array, np.ndarray, sparse.csr_array]:
        """A matrix that adds up equal terms, the groups, and each distinct term's dividends.

        Sets of different leaves are told apart by the sum of a random number for each player.
        """
        paths = self._layout[1]
        width = paths.shape[1]
        numbers = generator(0, "groups").integers(2**63, size=(2, self.players + 1))
        of_needed, of_barred = np.zeros((2, len(terms.leaves)), dtype=np.int64)
        for place in range(width):
            players = paths[terms.leaves, place]
            of_needed += numbers[0, players] * (terms.needed >> place & 1)
            of_barred += numbers[1, players] * (terms.barred >> place & 1)
        same, firsts = numbered(of_needed + of_barred)
        merging = _matrix(np.ones(len(same)), np.arange(len(same)), same, (len(same), len(firsts)))

        leaves, needed, barred = (each[firsts] for each in terms)
        sources = np.arange(len(firsts))
        sets = needed
        digests = of_needed[firsts]
        for place in range(width):
            doubled = np.flatnonzero(barred[sources] >> place & 1)
            added = numbers[0, paths[leaves[sources[doubled]], place]]
            sources = np.r_[sources, sources[doubled]]
            sets = np.r_[sets, sets[doubled] | 1 << place]
            digests = np.r_[digests, digests[doubled] + added]
        signs = 1.0 - 2 * (np.bitwise_count(sets & barred[sources]) % 2)
        same, firsts = numbered(digests)
        members = np.where(_bits(sets[firsts], width), paths[leaves[sources[firsts]]], self.players)
        groups = np.sort(members, axis=1)
        groups[groups == self.players] = -1
        return merging, groups, _matrix(signs, sources, same, (len(leaves), len(groups)))


def _bits(masks: np.ndarray, width: int) -> np.ndarray:
    """Boolean ``(t, width)``."""
    in_bytes = masks.astype("<u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(in_bytes, axis=1, count=width, bitorder="little").view(bool)


def _matrix(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    return sparse.csr_array((values, (rows, columns)), shape)
