"""The answer to "what do these regions or words express?"."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept
from conceptlens.interactions.single.explanation import Explanation


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InteractionLabels(Result):
    """The human concepts that the players of an explanation express.

    Attributes:
        names: the k human concepts.
        strengths: ``(players, k)``: how many standard deviations a player's concept activation lies
            above the mean for comparable places in the reference inputs and this one.
        p_values: ``(players, k)``, corrected for all players and concepts at once.
        level: a player is labelled with each concept whose p-value is at most this.
        references: how many reference inputs there were.
    """

    explanation: Explanation
    names: tuple[str, ...]
    strengths: np.ndarray
    p_values: np.ndarray
    level: float
    layer: str
    references: int
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def by_player(self) -> dict[str, tuple[str, ...]]:
        """Each player's labels, strongest first."""
        return {name: self._of([k]) for k, name in enumerate(self.explanation.players)}

    @property
    def labels(self) -> tuple[tuple[str, ...], ...]:
        """For each of ``explanation.concepts``, the labels of its players, strongest first."""
        return tuple(self._of(list(each.indices)) for each in self.explanation.concepts)

    def reading(self, concept: InteractiveConcept) -> str:
        """A concept's name with labels, such as ``cell 3 (striped) AND cell 7``."""
        if concept.shares or len(concept.indices) > LONGEST_NAME:
            return concept.name
        return f" {concept.kind.upper()} ".join(map(self._labelled_player, concept.indices))

    def _labelled_player(self, index: int) -> str:
        """A player's name, with its labels in brackets."""
        name, labels = self.explanation.players[index], self._of([index])
        return f"{name} ({', '.join(labels)})" if labels else name

    def to_frame(self) -> pd.DataFrame:
        """One row per interactive concept: ``concept``, ``effect``, ``labels``, ``reading``."""
        rows = [
            (each.name, each.effect, ", ".join(labels), self.reading(each))
            for each, labels in zip(self.explanation.concepts, self.labels, strict=True)
        ]
        return pd.DataFrame(rows, columns=["concept", "effect", "labels", "reading"])

    def summary(self) -> str:
        count = sum(map(bool, self.by_player.values()))
        players = len(self.explanation.players)
        beyond = (
            f"significantly more than the {self.references:,} reference inputs do "
            f"(p ≤ {self.level:g})"
        )
        if not count:
            return f"No player expresses any of the human concepts {beyond}."
        verb = "expresses" if count == 1 else "express"
        finding = f"{count} of {players} players {verb} a human concept {beyond}."
        for each, labels in zip(self.explanation.concepts, self.labels, strict=True):
            if labels and not each.shares and len(each.indices) <= LONGEST_NAME:
                return (
                    f"{finding} The strongest labelled concept is “{self.reading(each)}”, with an "
                    f"effect of {each.effect:+.3g} on {self.explanation.subject}."
                )
        return finding

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame()[["reading", "effect"]]

    def _of(self, players: list[int]) -> tuple[str, ...]:
        found = np.where(self.p_values[players] <= self.level, self.strengths[players], 0)
        best = found.max(axis=0, initial=0)
        return tuple(self.names[k] for k in np.argsort(-best, kind="stable") if best[k] > 0)
