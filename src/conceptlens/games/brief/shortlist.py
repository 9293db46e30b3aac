"""The terms that a shorter explanation may use: those of the whole one, and their like."""

from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np

from conceptlens.games.choice.concepts import terms_of
from conceptlens.games.choice.evidence import Evidence
from conceptlens.games.choice.selection import (
    Pool,
    Selection,
    Term,
    neighbours,
    players_in,
    singles_of,
)
from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept

# A few concepts that fit this well are the game itself, and nothing like them is needed.
_FIDELITY_OF_THE_GAME_ITSELF = 0.9999


def candidates_near(
    concepts: Sequence[InteractiveConcept], fidelity: float, players: int
) -> set[Term]:
    """Only what resembles one of the concepts, or a sum could pass for an interaction."""
    own = terms_of(concepts)
    is_sparse = 2 * len(own) <= 1 << players
    if fidelity >= _FIDELITY_OF_THE_GAME_ITSELF and is_sparse:
        return own
    interactions = [each for each in own if 1 < each.order <= LONGEST_NAME]
    named = players_in(terms_of([each for each in concepts if each.kind != "others"]))
    return own | {each for each in neighbours(interactions, players) if not each.bitmask & ~named}


class Shortlist(Evidence):
    """Other evidence, of which only some terms and their single players may be chosen."""

    def __init__(self, evidence: Evidence, terms: set[Term], whole: list[Term]) -> None:
        self.target = evidence.target
        self.players = evidence.players
        self.variance = evidence.variance
        self.floor = evidence.floor
        self.singles = singles_of(players_in(terms))
        self.candidates = evidence.pool({*terms, *self.singles})
        self._evidence = evidence
        self._start: list[Term] = []
        self._error_of_whole = Selection(self.candidates, whole).error

    def starting_from(self, terms: list[Term]) -> "Shortlist":
        """The same evidence, whose search begins with ``terms``."""
        other = copy(self)
        other._start = terms
        return other

    def pool(self, terms: Iterable[Term]) -> Pool:
        return self._evidence.pool(terms)

    def residual(self, fit: Selection) -> np.ndarray:
        return self._evidence.residual(fit)

    def chance(self, error: float) -> float:
        # What the whole explains is no noise, though a short list leaves it in the error.
        return self._evidence.chance(min(error, self._error_of_whole))

    def search(self, limit: int, *, beyond_singles: bool = False) -> Selection:
        if beyond_singles:
            selection = Selection(self.candidates.beyond(self.singles))
        else:
            selection = Selection(self.candidates, self._start)
        selection.improve(limit=limit, penalty=self.price(self._error_of_whole))
        return selection
