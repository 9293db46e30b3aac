"""A few AND and OR concepts, refitted to all 2ⁿ values of a game.

The largest dividends do not reproduce a real network, because the many small ones do not cancel.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from conceptlens.games.choice.concepts import concepts_of
from conceptlens.games.choice.policy import choose
from conceptlens.games.choice.selection import term_of
from conceptlens.games.exact.table import Table, tabulate_terms
from conceptlens.games.terms import InteractiveConcept, expanded, renumbered

# Rounding alone can move the difference of two scores by a few of its standard deviations.
_ROUNDINGS_OF_A_CHANGE = 4
# In half precision that could exceed real effects, so this share of the largest always counts.
_SHARE_THAT_ALWAYS_COUNTS = 1e-3


def fit_table(
    values: np.ndarray, names: Sequence[str], *, limit: int, rounding: float = 0.0
) -> tuple[InteractiveConcept, ...]:
    """At most ``limit`` concepts that fit ``values`` ``(2ⁿ,)``, exactly at ∅ and at N."""
    active = _active_players(values, rounding)
    if not active:
        return ()
    target = _values_among(values, active) - values[0]
    selection = choose(Table(target, noise=rounding**2), limit)
    concepts = concepts_of(selection, [names[k] for k in active], limit)
    return renumbered(concepts, np.array(active))


def tabulate_concepts(concepts: Iterable[InteractiveConcept], players: int) -> np.ndarray:
    """The concepts' sum on all 2ⁿ coalitions."""
    return tabulate_terms(((term_of(each), each.effect) for each in expanded(concepts)), players)


def _active_players(values: np.ndarray, rounding: float) -> list[int]:
    """Leave out players that change nothing, or the search would use them to narrow a term."""
    players = range(len(values).bit_length() - 1)
    changes = [np.abs(np.diff(values.reshape(-1, 2, 1 << k), axis=1)).max() for k in players]
    largest = max(changes, default=0.0)
    tolerance = min(_ROUNDINGS_OF_A_CHANGE * rounding, _SHARE_THAT_ALWAYS_COUNTS * largest)
    return [k for k in players if changes[k] > tolerance]


def _values_among(values: np.ndarray, active: list[int]) -> np.ndarray:
    """The game of the active players, which ends on the score of the full input."""
    players = len(values).bit_length() - 1
    kept = tuple(slice(None) if k in active else 0 for k in reversed(range(players)))
    reduced = values.reshape((2,) * players)[kept].flatten()
    reduced[-1] = values[-1]
    return reduced
