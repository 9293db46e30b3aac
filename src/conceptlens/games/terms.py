"""AND and OR concepts: the terms of a sparse model of a game."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

Kind = Literal["and", "or", "others"]

# A concept of more players is named by their number, since a list would not fit on a line.
LONGEST_NAME = 12


@dataclass(frozen=True)
class InteractiveConcept:
    """Players that act together.

    An ``"and"`` concept adds ``effect`` to the score when all its players are present, and an
    ``"or"`` concept when any is. A single player is always ``"and"``.

    The kind ``"others"`` is not an interaction. It is the sum of the single players that did not
    fit in the list of concepts. Each of them adds its own share when it is present.

    Attributes:
        standard_error: the effect's standard error, given the choice of concepts; None unless
            masks were sampled.
        stability: the share of refits that find the concept again. Each refit leaves out a third
            of the sampled masks or, in the ``brief`` of an exact explanation, adds slight noise to
            the players.
        shares: for ``"others"``, each player's own effect; they sum to ``effect``.
    """

    players: tuple[str, ...]
    indices: tuple[int, ...]
    kind: Kind
    effect: float
    standard_error: float | None = None
    stability: float | None = None
    shares: tuple[float, ...] = ()

    @classmethod
    def _of(cls, indices: Iterable[int], kind: Kind, effect: float, names: Sequence[str]) -> Self:
        """The concept of the players at ``indices`` among ``names``."""
        ordered = tuple(sorted(map(int, indices)))
        players = tuple(names[index] for index in ordered)
        return cls(players, ordered, kind if len(ordered) > 1 else "and", float(effect))

    @property
    def name(self) -> str:
        """For example ``not AND bad``."""
        if self.kind == "others":
            return "the others"
        if len(self.players) > LONGEST_NAME:
            return f"{'all' if self.kind == 'and' else 'any'} of {len(self.players)} players"
        return f" {self.kind.upper()} ".join(self.players)

    def is_active(self, coalitions: np.ndarray) -> np.ndarray:
        """Whether the concept fires in each of the boolean coalitions ``(m, n)``."""
        present = coalitions[:, self.indices]
        return np.asarray(present.all(axis=1) if self.kind == "and" else present.any(axis=1))


def renumbered(
    concepts: Iterable[InteractiveConcept], places: np.ndarray
) -> tuple[InteractiveConcept, ...]:
    """The concepts with player k at ``places[k]``."""
    return tuple(replace(c, indices=tuple(places[list(c.indices)].tolist())) for c in concepts)


def the_others(singles: Iterable[InteractiveConcept]) -> InteractiveConcept:
    """Concepts of one player each, as one concept."""
    rows = sorted((each.indices[0], each.players[0], each.effect) for each in singles)
    indices, players, shares = zip(*rows, strict=True)
    return InteractiveConcept(players, indices, "others", float(sum(shares)), shares=shares)


def expanded(concepts: Iterable[InteractiveConcept]) -> list[InteractiveConcept]:
    """The same sum in AND and OR concepts alone: the others become their single players."""
    found = []
    for each in concepts:
        if each.kind == "others":
            rows = zip(each.players, each.indices, each.shares, strict=True)
            found += [InteractiveConcept((name,), (k,), "and", share) for name, k, share in rows]
        else:
            found.append(each)
    return found


def concept_sum(
    intercept: float, concepts: Iterable[InteractiveConcept], coalitions: np.ndarray
) -> np.ndarray:
    """The intercept plus the effects of the concepts that fire, for coalitions ``(m, n)``."""
    total = np.full(len(coalitions), float(intercept))
    for concept in expanded(concepts):
        total += concept.effect * concept.is_active(coalitions)
    return total


def r_squared(values: np.ndarray, fitted: np.ndarray) -> float:
    """1 − Σ(v − fitted)² / Σ(v − mean)²; for constant values, 1 if they are matched, else NaN."""
    if np.ptp(values) == 0:
        return 1.0 if np.allclose(fitted, values, rtol=1e-12, atol=0) else float("nan")
    return float(1 - np.mean((values - fitted) ** 2) / np.var(values))
