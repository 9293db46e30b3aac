"""A game's concepts, with the scores that they were fitted to."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.exact.fit import fit_table, tabulate_concepts
from conceptlens.games.sampled.estimate import Estimate, Sampling
from conceptlens.games.terms import InteractiveConcept, r_squared, renumbered
from conceptlens.games.transform import mobius


@dataclass(frozen=True)
class Roster:
    """All the players, and the positions of those that can have an effect."""

    players: tuple[str, ...]
    active: np.ndarray

    @property
    def names(self) -> tuple[str, ...]:
        """Of the active ones."""
        return tuple(self.players[k] for k in self.active)

    def spread(self, values: np.ndarray, *, others: float | bool) -> np.ndarray:
        """From values of the active players, along the last axis, to those of all."""
        whole = np.full((*values.shape[:-1], len(self.players)), others, dtype=values.dtype)
        whole[..., self.active] = values
        return whole


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    """See ``Explanation`` for the fields."""

    concepts: tuple[InteractiveConcept, ...]
    fidelity: float
    active_interactions: Interactions | None = None
    sampling: Sampling | None = None

    @classmethod
    def to_table(cls, table: np.ndarray, roster: Roster, *, limit: int, rounding: float) -> Self:
        """From the values of all coalitions of the active players."""
        names = roster.names
        concepts = fit_table(table, names, limit=limit, rounding=rounding)
        exact = Interactions(dividends=mobius(table), players=roster.names, rounding=rounding)
        return cls(
            concepts=renumbered(concepts, roster.active),
            fidelity=r_squared(table, table[0] + tabulate_concepts(concepts, len(names))),
            active_interactions=exact,
        )

    @classmethod
    def to_sample(cls, found: Estimate, roster: Roster) -> Self:
        """From an estimate among the active players."""
        sampling = replace(
            found.sampling,
            coalitions=roster.spread(found.sampling.coalitions, others=True),
            shapley=roster.spread(found.sampling.shapley, others=0),
            shapley_errors=roster.spread(found.sampling.shapley_errors, others=0),
        )
        concepts = renumbered(found.concepts, roster.active)
        return cls(concepts=concepts, fidelity=found.fidelity, sampling=sampling)
