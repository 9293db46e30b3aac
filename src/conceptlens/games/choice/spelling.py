"""Whether a pair is written as an AND or as an OR: (a AND b) = a + b − (a OR b)."""

import numpy as np

from conceptlens.games.choice.selection import Selection, Term, singles_of

# With as many single players either way, the spelling changes only for a clear fall in their
# effects, to this share. A slight one would let noise decide.
_CLEARLY_SMALLER = 1 / 3


def respelt(fit: Selection, least_gain: float) -> list[Term]:
    """The fit's terms, with each pair in the spelling that needs less of its two single players.

    8a + 8b − 7(a AND b) is 7(a OR b) + a + b, which says the same without cancelling. A single
    player counts as needed if it gains ``least_gain``.
    """
    weights = dict(zip(fit.terms, fit.weights, strict=True))
    least_effects = dict(zip(fit.terms, np.sqrt(least_gain * fit.variances()), strict=True))
    terms = fit.terms
    for place, pair in enumerate(fit.terms):
        players = singles_of(pair.bitmask)
        if len(players) != 2 or not all(each in weights for each in players):
            continue
        least = np.array([least_effects[each] for each in players])
        before = np.abs([weights[each] for each in players])
        after = np.abs([weights[each] + weights[pair] for each in players])
        saved = np.count_nonzero(before > least) - np.count_nonzero(after > least)
        if saved > 0 or (saved == 0 and after.sum() < _CLEARLY_SMALLER * before.sum()):
            terms[place] = pair.twin
            for each in players:
                weights[each] += weights[pair]
    return terms
