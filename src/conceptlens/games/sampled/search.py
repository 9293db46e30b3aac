"""The search for terms on given coalitions, when there are too many candidates to list."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import ceil

import numpy as np

from conceptlens.games.choice.selection import Pool, Selection, Term, free_fit, term
from conceptlens.games.sampled.ends import Ends, is_rare, is_wide
from conceptlens.games.transform import indices_of

# These sizes trade the reach of a round against its time. They are judgements.
# The candidates that a round gains by adding one player to a term.
_EXTENSIONS = 800
# The best of those are also tried in the other kind, AND for OR.
_TWINS = 200
# The very best are extended in the next round even if not chosen, as a step to a longer term.
_PROMISING_PARENTS = 60
# The first round has no terms to extend, and hands on this many single players, evenly spaced.
_FIRST_PARENTS = 200
# A longer term fires on under one uniform mask in 4,096, too seldom to show whom it lacks.
_LONGEST_PARENT = 12
# A term grows by one player in a round, so this leaves a few rounds beyond the longest.
_ROUNDS = 16
# The first rounds only gather pairs and triples, so they neither swap terms nor end the search.
_GATHERING_ROUNDS = 3
# A long term is reached by way of several shorter ones, so early rounds have twice the places
# and so many more.
_SPARE_PLACES = 20
# Terms are unpacked so many at a time, which bounds the memory.
_TERMS_AT_ONCE = 64
_WORD_BITS = 64


class Design:
    """Coalitions ``(m, n)`` as one bitset for each player, so that a product is a bit count."""

    def __init__(self, coalitions: np.ndarray) -> None:
        self.size, self.players = coalitions.shape
        self._signs = np.where(coalitions, np.float32(1), np.float32(-1))
        padded = np.pad(coalitions.T, ((0, 0), (0, -self.size % _WORD_BITS)))
        self._present = np.ascontiguousarray(np.packbits(padded, axis=1)).view(np.uint64)
        self.ends = Ends(coalitions)
        self._bits_of: dict[Term, np.ndarray] = {}

    def columns(self, terms: Sequence[Term]) -> np.ndarray:
        """Where each term fires, ``(terms, m)``."""
        return np.unpackbits(self._bits(terms).view(np.uint8), axis=1, count=self.size)

    def pools(self, terms: Sequence[Term], targets: np.ndarray, total: float) -> list[Pool]:
        """A pool of ``terms`` for each row of ``targets``; they share their inner products."""
        words = np.ascontiguousarray(self._bits(terms).T)
        starts = range(0, len(terms), _TERMS_AT_ONCE)
        pieces = (terms[start : start + _TERMS_AT_ONCE] for start in starts)
        correlations = np.vstack([self.columns(piece) @ targets.T for piece in pieces]) / self.size
        norms = np.bitwise_count(words).sum(axis=0, dtype=np.uint32) / self.size

        @cache
        def products(position: int) -> np.ndarray:
            shared = np.bitwise_count(words & words[:, position, None])
            return np.asarray(shared.sum(axis=0, dtype=np.uint32) / self.size)

        return [
            Pool(terms, norms, column, products, float(np.mean(target**2)), total, target.mean())
            for column, target in zip(correlations.T, targets, strict=True)
        ]

    def extensions(self, parents: Sequence[Term], residual: np.ndarray) -> list[Term]:
        """Parents with one more player, by how much of the residual that player explains."""
        # A further player changes an AND where it fires, and an OR where it is silent.
        affected = self.columns(parents) ^ np.array([[each.is_or] for each in parents], np.uint8)
        sums = (affected * (residual - residual.mean()).astype(np.float32)) @ self._signs
        gains = sums**2 / (affected.sum(axis=1, keepdims=True) + 1)
        for row, parent in zip(gains, parents, strict=True):
            row[list(indices_of(parent.bitmask))] = -1
        best = np.argsort(-gains, axis=None)[: min(_EXTENSIONS, int((gains >= 0).sum()))]
        return [
            term(parents[row].bitmask | 1 << player, parents[row].is_or)
            for row, player in (divmod(place, self.players) for place in best.tolist())
        ]

    def _bits(self, terms: Sequence[Term]) -> np.ndarray:
        for each in terms:
            if each not in self._bits_of:
                combine = np.bitwise_or if each.is_or else np.bitwise_and
                self._bits_of[each] = combine.reduce(self._present[list(indices_of(each.bitmask))])
        bits = np.array([self._bits_of[each] for each in terms], dtype=np.uint64)
        return bits.reshape(len(terms), self._present.shape[1])


def search(
    design: Design,
    target: np.ndarray,
    total: float,
    *,
    limit: int,
    penalty: Callable[[float], float],
    start: Sequence[Term],
    given: Sequence[Term],
) -> Selection:
    """Grow terms player by player towards ``target`` ``(m,)``, with weights that sum to ``total``.

    ``penalty`` maps the present mean squared error to the price of a term. The terms fit only what
    the ``given`` ones and a constant cannot, if there are any, and then their weights are free.
    """
    singles = [Term(1 << player) for player in range(design.players)]
    # Between the ends these two are constants, which free the fit from the ends' extreme scores.
    whole = [term((1 << design.players) - 1, is_or) for is_or in (False, True)]
    chosen = list(start)
    promising: list[Term] = []
    residual = residual_of_narrow = target
    error = float(target.var())
    for turn in range(_ROUNDS):
        parents = _parents([*chosen, *promising])
        grown = design.extensions(parents, residual) if parents else []
        terms = {*singles, *whole, *chosen, *grown}
        terms |= {term(*each) for each in parents}
        terms |= {each.twin for each in (*chosen, *grown[:_TWINS])}
        terms |= design.ends.wide_terms(residual) | design.ends.wide_terms(residual_of_narrow)
        pool = design.pools(sorted(terms), target[None], total)[0]

        selection = Selection(pool.beyond(given) if given else pool, chosen)
        price = penalty(error)
        before = selection.objective(price)
        places = limit if turn >= _ROUNDS // 2 else 2 * limit + _SPARE_PLACES
        is_gathering = turn < _GATHERING_ROUNDS
        selection.improve(limit=places, penalty=price, swaps=not is_gathering)
        chosen = selection.terms
        error = selection.error
        has_gained = selection.objective(price) <= before - price
        has_price_halved = penalty(error) <= price / 2
        if not (is_gathering or has_gained or has_price_halved):
            break

        fit = free_fit(pool, [*given, *chosen]) if given else selection
        columns = design.columns(fit.terms)
        residual = target - fit.weights @ columns
        is_narrow = np.array([not is_wide(each) for each in fit.terms], dtype=bool)
        narrow_weights = np.where(is_narrow & ~is_rare(columns), fit.weights, 0)
        residual_of_narrow = target - narrow_weights @ columns
        promising = grown[:_PROMISING_PARENTS] or singles[:: ceil(len(singles) / _FIRST_PARENTS)]
    selection.improve(limit=limit, penalty=penalty(error))
    return selection


def _parents(terms: Iterable[Term]) -> list[Term]:
    """The terms, and each with one player fewer. A single player can grow into either kind."""
    parents = set()
    for each in terms:
        if each.order <= _LONGEST_PARENT:
            shorter = {each.bitmask & ~(1 << k) for k in indices_of(each.bitmask)} - {0}
            for bitmask in {each.bitmask, *shorter}:
                kinds = (False, True) if bitmask.bit_count() == 1 else (each.is_or,)
                parents |= {Term(bitmask, is_or) for is_or in kinds}
    return sorted(parents)
