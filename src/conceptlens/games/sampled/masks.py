"""Sampled masks as evidence, which unlike a whole table leaves room for chance."""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from conceptlens.games.choice.evidence import NEGLIGIBLE, WORTHWHILE, Evidence, by_chance
from conceptlens.games.choice.selection import (
    Pool,
    Selection,
    Term,
    free_fit,
    players_in,
    singles_of,
    term,
)
from conceptlens.games.sampled.search import Design, search
from conceptlens.games.transform import bitmask_of

_MOST_SINGLES = 1000
# Of so few players, every term is a candidate.
_FEW_PLAYERS = 8
# An effect of this many times the error shows at an end that some player does matter.
_CLEAR = 4


class Masks(Evidence):
    """``target`` is v − v(∅) on ``coalitions`` ``(m, n)``, and ``total`` is v(N) − v(∅).

    A search begins with the terms of ``start``.
    """

    def __init__(
        self, coalitions: np.ndarray, target: np.ndarray, total: float, start: Sequence[Term] = ()
    ) -> None:
        self.design, self.target, self.players = Design(coalitions), target, coalitions.shape[1]
        self.variance = float(np.append(target, [0, total]).var())
        self.floor = NEGLIGIBLE * self.variance
        self._total, self._start = total, start
        room = self.players if self.players < 0.9 * len(target) else len(target) // 4
        slopes = np.abs((target - target.mean()) @ coalitions)
        self.base = singles_of(bitmask_of(np.argsort(-slopes)[: min(room, _MOST_SINGLES)]))

    def pool(self, terms: Iterable[Term]) -> Pool:
        return self.design.pools(sorted(terms), self.target[None], self._total)[0]

    def residual(self, fit: Selection) -> np.ndarray:
        return np.asarray(self.target - fit.weights @ self.design.columns(fit.terms))

    def chance(self, error: float) -> float:
        return by_chance(error, len(self.target), self.players)

    def price(self, error: float) -> float:
        worthwhile = self.floor if error <= self.floor else WORTHWHILE * self.variance
        return max(self._price_in_search(error, ()), worthwhile)

    def search(self, limit: int, *, beyond: bool = False) -> Selection:
        base = self.base if beyond else []
        # A start with more terms than places is mostly single players, which are quickly found.
        start = [each for each in self._start if len(self._start) <= limit or not each.is_single]
        selection = search(
            self.design,
            self.target,
            self._total,
            limit=limit,
            penalty=lambda error: self._price_in_search(error, base),
            start=start,
            base=base,
        )
        if beyond:
            return selection
        selection.improve(limit=limit, penalty=self.price(selection.error))
        return self._of_read_players(selection, limit)

    def _price_in_search(self, error: float, base: Sequence[Term]) -> float:
        """A term must beat what the best of all the candidates would gain from noise alone."""
        masks = len(self.target) - len(base)
        return max(float(2 * np.log(10 * self.players)) * error / masks, self.floor)

    def _of_read_players(self, selection: Selection, limit: int) -> Selection:
        """Search again among the players that demonstrably matter, if any other was used.

        An unread player makes a term fire less often, which helps a poor fit to meet the ends.
        """
        terms, everyone = selection.terms, (1 << self.players) - 1
        read = self._read(terms, max(self.chance(selection.error), self.floor))
        clear = _CLEAR * np.sqrt(max(selection.error, self.floor))
        # Who belongs to such a term is not known, and leaving it out would distort the rest.
        unlocated = {
            each
            for each, weight in zip(terms, selection.weights, strict=True)
            if each.bitmask == everyone and abs(weight) > clear
        }
        if not read or not players_in(terms) & ~read:
            return selection
        allowed = {*_within([*selection.pool.terms, Term(read), Term(read, True)], read)}
        if read.bit_count() <= _FEW_PLAYERS:
            for single in singles_of(read):
                allowed |= {term(each.bitmask | single.bitmask, each.is_or) for each in allowed}
            allowed |= {term(each.bitmask, not each.is_or) for each in allowed}
        unread = {*singles_of(everyone & ~read)}
        pool = self.pool(allowed | unlocated | unread).without(unread)
        other = Selection(pool, [*_within(terms, read), *unlocated])
        other.improve(limit=limit, penalty=self.price(selection.error))
        other.improve(limit=limit, penalty=self.price(other.error))
        return other

    def _read(self, terms: list[Term], least: float) -> int:
        """The bitmask of the players that gain ``least``, within the terms or beside them."""
        everyone = (1 << self.players) - 1
        terms = [each for each in terms if each.bitmask != everyone]
        singles, read = singles_of(everyone), players_in(terms)
        # One at a time, since two unread players can each seem needed to undo the other.
        for single in singles_of(read):
            fewer = _within(terms, read ^ single.bitmask)
            if self._error(fewer) <= self._error(terms) + least:
                terms, read = fewer, read ^ single.bitmask
        fit = free_fit(self.pool({*singles, *terms}), terms)
        return read | players_in(compress(fit.pool.terms, fit.gains() > least))

    def _error(self, terms: list[Term]) -> float:
        return free_fit(self.pool({self.base[0], *terms}), terms).error


class Smoothed(Masks):
    """Masks scored by a smooth model. ``noise`` is its squared error over its number of samples."""

    def __init__(
        self,
        coalitions: np.ndarray,
        target: np.ndarray,
        total: float,
        start: Sequence[Term],
        *,
        noise: float,
    ) -> None:
        super().__init__(coalitions, target, total, start)
        self._noise = noise

    def chance(self, error: float) -> float:
        return by_chance(self._noise, 1, self.players)

    def price(self, error: float) -> float:
        return WORTHWHILE * self.variance / 2

    def _price_in_search(self, error: float, base: Sequence[Term]) -> float:
        return self.price(error)


def _within(terms: Iterable[Term], players: int) -> list[Term]:
    """The terms, with only the players of a bitmask left in each."""
    shortened = (term(each.bitmask & players, each.is_or) for each in terms)
    return list(dict.fromkeys(each for each in shortened if each.bitmask))
