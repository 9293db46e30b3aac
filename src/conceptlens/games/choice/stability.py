"""How often a chosen term is chosen again, when the evidence is disturbed."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from conceptlens.games.choice.evidence import Evidence
from conceptlens.games.choice.selection import Pool, Selection, Term, free_fit
from conceptlens.games.choice.vetting import vetted

# Enough to tell "mostly" from "seldom", which is all that a stability is read for.
REFITS = 10
# About what a bootstrap sample leaves out (1/e), without its repeated masks.
_LEFT_OUT_SHARE = 1 / 3


def left_out_rows(size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """For each refit of a sample, the rows that it does without."""
    return [rng.permutation(size)[: int(_LEFT_OUT_SHARE * size)] for _ in range(REFITS)]


def stabilities(
    selection: Selection, evidence: Evidence, disturbed: Sequence[Pool], limit: int
) -> dict[Term, float]:
    """For each term, the share of the refits that hold it, as itself or as a sum of their terms.

    Each of the ``disturbed`` pools has the candidates that the selection was chosen from.
    """
    held = Counter[Term]()
    for pool in disturbed:
        held.update(_refit(selection, evidence, pool, limit))
    return {each: held[each] / len(disturbed) for each in selection.terms}


def _refit(first: Selection, evidence: Evidence, pool: Pool, limit: int) -> set[Term]:
    """Search from nothing at the same price, and vet. What was banned at first stays banned."""
    pool = pool.without(first.pool.banned)
    price = evidence.price(first.error)
    if len(first.terms) <= limit:
        refit = Selection(pool)
        refit.improve(limit=limit, penalty=price)
        return set((vetted(refit, evidence, limit) or refit).expressed())

    # Beside the others, single players compete for no place and need only beat chance.
    singles = [each for each in first.terms if each.is_single]
    fit = free_fit(pool, first.terms)
    significant = compress(fit.terms, fit.losses() > evidence.least_gain_of_player(first.error))
    held = {each for each in significant if each.is_single}
    interactions = len(first.terms) - len(singles)
    if interactions:
        refit = Selection(pool.beyond(singles))
        refit.improve(limit=interactions, penalty=price)
        held |= set(refit.expressed()).difference(singles)
    return held
