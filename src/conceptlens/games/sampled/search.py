"""The search for terms on given coalitions, when there are too many candidates to list."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from conceptlens.games.choice.selection import Pool, Selection, Term, free_fit, term
from conceptlens.games.sampled.ends import Ends, is_rare, is_wide
from conceptlens.games.transform import indices_of

_EXTENSIONS = 800
_PROMISING_PARENTS = 60
_LONGEST_PARENT = 12
_ROUNDS = 16


class Design:
    """Coalitions ``(m, n)`` as one bitset for each player, so that a product is a bit count."""

    def __init__(self, coalitions: np.ndarray) -> None:
        self.size, self.players = coalitions.shape
        self._signs = np.where(coalitions, np.float32(1), np.float32(-1))
        padded = np.pad(coalitions.T, ((0, 0), (0, -self.size % 64)))
        self._present = np.ascontiguousarray(np.packbits(padded, axis=1)).view(np.uint64)
        self.ends = Ends(coalitions)
        self._known: dict[Term, np.ndarray] = {}

    def columns(self, terms: Sequence[Term]) -> np.ndarray:
        """Where each term fires, ``(terms, m)``."""
        return np.unpackbits(self._bits(terms).view(np.uint8), axis=1, count=self.size)

    def pools(self, terms: Sequence[Term], targets: np.ndarray, total: float) -> list[Pool]:
        """A pool of ``terms`` for each row of ``targets``; they share their inner products."""
        words = np.ascontiguousarray(self._bits(terms).T)
        pieces = (terms[start : start + 64] for start in range(0, len(terms), 64))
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
            if each not in self._known:
                combine = np.bitwise_or if each.is_or else np.bitwise_and
                self._known[each] = combine.reduce(self._present[list(indices_of(each.bitmask))])
        bits = np.array([self._known[each] for each in terms], dtype=np.uint64)
        return bits.reshape(len(terms), self._present.shape[1])


def search(
    design: Design,
    target: np.ndarray,
    total: float,
    *,
    limit: int,
    penalty: Callable[[float], float],
    start: Sequence[Term],
    base: Sequence[Term],
) -> Selection:
    """Grow terms player by player towards ``target`` ``(m,)``, with weights that sum to ``total``.

    ``penalty`` maps the present mean squared error to the price of a term. With ``base``, the terms
    fit only what those single players and a constant cannot, and their weights are free.
    """
    singles = [Term(1 << player) for player in range(design.players)]
    # Between the ends these two are constants, which free the fit from the ends' extreme scores.
    whole = [term((1 << design.players) - 1, is_or) for is_or in (False, True)]
    chosen, promising = list(start), singles[:0]
    residual, of_narrow, error = target, target, float(target.var())
    for turn in range(_ROUNDS):
        parents = _parents([*chosen, *promising])
        grown = design.extensions(parents, residual) if parents else []
        turned = [term(each.bitmask, not each.is_or) for each in (*chosen, *grown[:200])]
        wide = design.ends.wide_terms(residual) | design.ends.wide_terms(of_narrow)
        terms = {*singles, *whole, *chosen, *(term(*each) for each in parents), *grown, *turned}
        pool = design.pools(sorted(terms | wide), target[None], total)[0]
        selection = Selection(pool.beyond(base) if base else pool, chosen)
        price = penalty(error)
        before = selection.objective(price)
        # Room to spare, since a long term is reached by way of several shorter ones.
        selection.improve(
            limit=limit if turn >= _ROUNDS // 2 else 2 * limit + 20, penalty=price, swaps=turn > 2
        )
        chosen, error = selection.terms, selection.error
        fit = free_fit(pool, [*base, *chosen]) if base else selection
        columns = design.columns(fit.terms)
        residual = target - fit.weights @ columns
        is_narrow = [not is_wide(each) for each in fit.terms]
        of_narrow = target - (fit.weights * is_narrow * ~is_rare(columns)) @ columns
        promising = grown[:_PROMISING_PARENTS] or singles[:: -(-len(singles) // 200)]
        if turn > 2 and selection.objective(price) > before - price and penalty(error) > price / 2:
            break
    selection.improve(limit=limit, penalty=penalty(error))
    return selection


def _parents(terms: Iterable[Term]) -> list[Term]:
    """The terms, and each with one player fewer. A single player can grow into either kind."""
    parents = set()
    for each in terms:
        if each.bitmask.bit_count() <= _LONGEST_PARENT:
            shorter = {each.bitmask & ~(1 << k) for k in indices_of(each.bitmask)} - {0}
            for bitmask in {each.bitmask, *shorter}:
                kinds = (False, True) if bitmask.bit_count() == 1 else (each.is_or,)
                parents |= {Term(bitmask, is_or) for is_or in kinds}
    return sorted(parents)
