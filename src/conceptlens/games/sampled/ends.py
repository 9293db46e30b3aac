"""Wide terms, which act only near the full or the empty coalition.

Random masks hardly ever keep all 20 players of an AND. The n masks that each lack one player tell
who belongs to it, and the n masks of one player do the same for an OR.
"""

from itertools import combinations

import numpy as np

from conceptlens.games.choice.selection import Selection, Term, term
from conceptlens.games.transform import bitmask_of

# A term that changes on fewer samples is not pinned down by them: the usual rule of thumb.
_LEAST_SUPPORT = 30
# This many median errors are eight standard deviations of normal noise, so no ordinary error.
_STRIKING_ERRORS = 12
# A step between two levels need only be two standard deviations, as it just proposes candidates.
_ERRORS_OF_A_STEP = 3
# Every union of levels is a candidate, so their number doubles with each step.
_MOST_STEPS = 4
# An AND of more players fires on under 1% of uniform masks.
_WIDEST_NARROW = 6
# In an exact fit the median error is 0, and what is under this share of the effects is rounding.
_ROUNDING_SHARE = 1e-5
# A mask is near an end if it is closer to that end than to keeping half the players.
_NEAR_AN_END = 0.25


class Ends:
    """Where coalitions ``(m, n)`` hold all the masks beside an end."""

    def __init__(self, coalitions: np.ndarray) -> None:
        self._rows: dict[bool, np.ndarray] = {}
        players = coalitions.shape[1]
        sizes = coalitions.sum(axis=1)
        for is_or, size in ((False, players - 1), (True, 1)):
            rows = np.flatnonzero(sizes == size)
            odd, first = np.unique((coalitions[rows] == is_or).argmax(axis=1), return_index=True)
            if len(odd) == players:
                self._rows[is_or] = rows[first]

    def locates(self, each: Term) -> bool:
        """Whether a term is wide, and these masks tell who belongs to it."""
        return is_wide(each) and each.is_or in self._rows

    def wide_terms(self, residual: np.ndarray) -> set[Term]:
        """Candidates from the players whose masks share a level of ``residual`` ``(m,)``."""
        found = set()
        for is_or, rows in self._rows.items():
            order = np.argsort(residual[rows])
            gaps = np.diff(residual[rows][order])
            steps = np.argsort(-gaps)[:_MOST_STEPS]
            steps = np.sort(steps[gaps[steps] > _ERRORS_OF_A_STEP * _median_error(residual)])
            levels = [bitmask_of(level) for level in np.split(order, steps + 1)]
            for count in range(1, len(levels)):
                found |= {term(sum(some), is_or) for some in combinations(levels, count)}
        return found


def beside_end(players: int, *, is_full: bool) -> np.ndarray:
    """The masks ``(n, n)`` that differ from the full or the empty one by one player."""
    return np.eye(players, dtype=bool) ^ is_full


def is_wide(each: Term) -> bool:
    return each.order > _WIDEST_NARROW


def is_rare(columns: np.ndarray) -> np.ndarray:
    """For terms' firing ``(..., m)``, whether the samples are too few to pin each one down."""
    fired = columns.sum(axis=-1)
    return np.asarray(np.minimum(fired, columns.shape[-1] - fired) < _LEAST_SUPPORT)


def unsettled_ends(
    coalitions: np.ndarray, residual: np.ndarray, fit: Selection, rare: np.ndarray
) -> set[bool]:
    """The ends, True for the full one, with a striking error or a striking ``rare`` term."""
    rounding = _ROUNDING_SHARE * np.abs(fit.weights).max()
    striking = max(_STRIKING_ERRORS * _median_error(residual), rounding)
    kept = coalitions[np.abs(residual - np.median(residual)) > striking].mean(axis=1)
    wide = np.flatnonzero(rare & (np.abs(fit.weights) > striking))
    is_near_full = kept[np.abs(kept - 0.5) > _NEAR_AN_END] > 0.5
    return {*is_near_full.tolist(), *(not fit.terms[k].is_or for k in wide)}


def _median_error(residual: np.ndarray) -> float:
    return float(np.median(np.abs(residual - np.median(residual))))
