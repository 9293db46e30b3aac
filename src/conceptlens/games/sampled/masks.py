"""Sampled masks as evidence, which unlike a whole table leaves room for chance."""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from conceptlens.games.choice.evidence import NEGLIGIBLE_ERROR, Evidence, by_chance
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

# All the single players are fitted if that leaves a tenth of the masks to measure the error.
_MOST_PLAYERS_PER_MASK = 0.9
# Otherwise only the strongest are. They were picked on these masks, so they must leave most free.
_MASKS_PER_PICKED_PLAYER = 4
# A fit takes time in the cube of its terms.
_MOST_SINGLES = 1000
# Of so few players, every term is a candidate: there are about 500.
_FEW_PLAYERS = 8
# Noise hardly ever moves the score of an end by so many of its standard deviations.
_DEVIATIONS_OF_A_CLEAR_EFFECT = 4


class Masks(Evidence):
    """``target`` is v − v(∅) on ``coalitions`` ``(m, n)``, and ``total`` is v(N) − v(∅).

    A search begins with the terms of ``start``.
    """

    def __init__(
        self, coalitions: np.ndarray, target: np.ndarray, total: float, start: Sequence[Term] = ()
    ) -> None:
        self.design = Design(coalitions)
        self.target = target
        self.players = coalitions.shape[1]
        self.variance = float(np.append(target, [0, total]).var())
        self.floor = NEGLIGIBLE_ERROR * self.variance
        self._total = total
        self._start = start

        room = self.players
        if self.players >= _MOST_PLAYERS_PER_MASK * len(target):
            room = len(target) // _MASKS_PER_PICKED_PLAYER
        slopes = np.abs((target - target.mean()) @ coalitions)
        strongest = np.argsort(-slopes)[: min(room, _MOST_SINGLES)]
        self.singles = singles_of(bitmask_of(strongest))

    def pool(self, terms: Iterable[Term]) -> Pool:
        return self.design.pools(sorted(terms), self.target[None], self._total)[0]

    def residual(self, fit: Selection) -> np.ndarray:
        return np.asarray(self.target - fit.weights @ self.design.columns(fit.terms))

    def search(self, limit: int, *, beyond_singles: bool = False) -> Selection:
        """Grow the terms that beat chance, and then make each pay its price.

        Beyond the singles, chance alone decides: among hundreds of players, a real interaction
        explains too little of the variance to pay.
        """
        given = self.singles if beyond_singles else []
        start = self._start
        if len(start) > limit:  # It is mostly single players, which are quickly found again.
            start = [each for each in start if not each.is_single]
        # What the given terms take from the error does not make the noise any smaller.
        inflation = len(self.target) / (len(self.target) - len(given))
        selection = search(
            self.design,
            self.target,
            self._total,
            limit=limit,
            penalty=lambda error: self.chance(inflation * error),
            start=start,
            given=given,
        )
        if beyond_singles:
            return selection
        selection.improve(limit=limit, penalty=self.price(selection.error))
        return self._among_read_players(selection, limit)

    def _among_read_players(self, selection: Selection, limit: int) -> Selection:
        """Search again among the players that demonstrably matter, if any other was used.

        An unread player makes a term fire less often, which helps a poor fit to meet the ends.
        """
        terms = selection.terms
        read = self._read_players(terms, self.least_gain_of_player(selection.error))
        if not read or not players_in(terms) & ~read:
            return selection

        everyone = (1 << self.players) - 1
        clear = _DEVIATIONS_OF_A_CLEAR_EFFECT * np.sqrt(max(selection.error, self.floor))
        # Who belongs to such a term is not known, and leaving it out would distort the rest.
        unlocated = {
            each
            for each, weight in zip(terms, selection.weights, strict=True)
            if each.bitmask == everyone and abs(weight) > clear
        }
        allowed = set(_within([*selection.pool.terms, Term(read), Term(read, True)], read))
        if read.bit_count() <= _FEW_PLAYERS:
            for single in singles_of(read):
                allowed |= {term(each.bitmask | single.bitmask, each.is_or) for each in allowed}
            allowed |= {each.twin for each in allowed}
        unread = set(singles_of(everyone & ~read))
        pool = self.pool(allowed | unlocated | unread).without(unread)
        other = Selection(pool, [*_within(terms, read), *unlocated])
        other.improve(limit=limit, penalty=self.price(selection.error))
        other.improve(limit=limit, penalty=self.price(other.error))
        return other

    def _read_players(self, terms: list[Term], least_gain: float) -> int:
        """The bitmask of the players that gain enough, within the terms or beside them."""
        everyone = (1 << self.players) - 1
        terms = [each for each in terms if each.bitmask != everyone]
        read = players_in(terms)
        error = self.free_fit(terms).error
        # One at a time, since two unread players can each seem needed to undo the other.
        for single in singles_of(read):
            fewer = _within(terms, read ^ single.bitmask)
            error_without = self.free_fit(fewer).error
            if error_without <= error + least_gain:
                terms = fewer
                error = error_without
                read ^= single.bitmask
        fit = free_fit(self.pool({*singles_of(everyone), *terms}), terms)
        return read | players_in(compress(fit.pool.terms, fit.gains() > least_gain))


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

    def least_gain_of_player(self, error: float) -> float:
        # However many masks it scores, the model knows no more of a player than its sample did.
        return max(by_chance(self._noise, self.players), self.floor)


def _within(terms: Iterable[Term], players: int) -> list[Term]:
    """The terms, with only the players of a bitmask left in each."""
    shortened = (term(each.bitmask & players, each.is_or) for each in terms)
    return list(dict.fromkeys(each for each in shortened if each.bitmask))
