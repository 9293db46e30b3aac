"""The answer to "why this prediction?"."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpy.typing as npt
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import ScoreResult
from conceptlens.core.text import listed
from conceptlens.games.dividends import Interactions
from conceptlens.games.exports import Attributions, Decomposition
from conceptlens.games.game import MOST_EXACT_PLAYERS
from conceptlens.games.sampled.estimate import Sampling
from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept, concept_sum, expanded
from conceptlens.games.transform import indices_of
from conceptlens.inputs.views import TableView, View

GOOD_FIDELITY = 0.8
_SHOWN_VALUES = 4
_LONGEST_HEADLINE = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation(Attributions, ScoreResult):
    """A few AND and OR concepts that reproduce the model on masked versions of one input.

    Attributes:
        concepts: strongest first. The intercept plus all their effects is ``prediction``.
        players: a unique name for each part of the input.
        intercept: the score of the fully masked input.
        prediction: the score with every player present.
        fidelity: R² of the concepts' sum against the model, over all masks or, when they were
            sampled, over uniform ones that the fit never saw.
        evaluations: how many masked inputs were scored.
        active_interactions: the exact dividends among the players that are not ``inert``; None
            when masks were sampled.
        sampling: when masks were sampled, those masks, the fidelity near the full input, and
            Shapley values with standard errors.
        method: ``"exact"`` or ``"sampled"``.
        path: ``"shared"`` if a convolutional network's work was shared, otherwise ``"plain"``.
        inert: the positions of the players that equal their baseline, and so can have no effect.
        baseline: what replaced a masked player, in words.
        view: what a report needs in order to draw the input.
        against: the class that the target is compared with, if one was given.
        leading: the model's likeliest classes for the input, as names and probabilities.
        rounding: the error of one score if the model computes in half precision, else 0.
    """

    concepts: tuple[InteractiveConcept, ...]
    players: tuple[str, ...]
    intercept: float
    prediction: float
    fidelity: float
    evaluations: int
    active_interactions: Interactions | None
    sampling: Sampling | None = None
    method: str
    path: str = "plain"
    inert: tuple[int, ...] = ()
    baseline: str
    view: View | None = None
    against: str | None = None
    leading: tuple[tuple[str, float], ...] = ()
    rounding: float = 0.0

    @property
    def subject(self) -> str:
        if self.against is None:
            return super().subject
        joint = "against" if self.score == "log_odds" else "minus that of"
        return f"{super().subject} {joint} “{self.against}”"

    @cached_property
    def interactions(self) -> Interactions | None:
        """The exact dividends of all players; None if masks were sampled, or past 25 players."""
        active, n = self.active_interactions, len(self.players)
        if active is None or n > MOST_EXACT_PLAYERS:
            return None
        active = replace(active, view=self.view)
        if not self.inert:
            return active
        dividends = np.zeros((2,) * n)
        without_inert = tuple(0 if k in self.inert else slice(None) for k in reversed(range(n)))
        dividends[without_inert] = active.dividends.reshape((2,) * len(active.players))
        return replace(active, dividends=dividends.reshape(-1), players=self.players)

    def predict(self, coalitions: npt.ArrayLike) -> np.ndarray:
        """The concepts' sum for boolean coalitions ``(m, n)``; it does not run the model."""
        present = np.atleast_2d(np.asarray(coalitions, dtype=bool))
        if present.ndim != 2 or present.shape[1] != len(self.players):
            raise ConceptLensError(
                f"The coalitions have shape {present.shape}. "
                f"Give one row of {len(self.players)} booleans for each."
            )
        return concept_sum(self.intercept, self.concepts, present)

    def shapley(self) -> np.ndarray:
        """Shapley values ``(n,)``. Sampled ones have errors in ``sampling.shapley_errors``."""
        if self.active_interactions is None or not self.inert:
            return super().shapley() if self.sampling is None else self.sampling.shapley
        values = np.zeros(len(self.players))
        if self.active_interactions.players:
            values[np.delete(np.arange(len(values)), self.inert)] = (
                self.active_interactions.shapley()
            )
        return values

    def _decomposition(self) -> Decomposition:
        if self.interactions is not None:
            return self.interactions._decomposition()
        if (active := self.active_interactions) is not None:
            places = np.delete(np.arange(len(self.players)), self.inert)
            terms = tuple(
                InteractiveConcept._of(places[list(indices_of(mask))], "and", value, self.players)
                for mask, value in enumerate(active.dividends.tolist())
                if mask and value
            )
            return Decomposition(self.intercept, terms)
        terms = tuple(expanded(self.concepts))
        return Decomposition(self.intercept, terms, self.fidelity, self.evaluations)

    def to_frame(self) -> pd.DataFrame:
        """One row a concept: ``concept``, ``kind``, ``order``, ``effect``.

        Sampled masks add ``standard_error`` and ``stability``.
        """
        columns = ["concept", "kind", "order", "effect"]
        rows = [(each.name, each.kind, len(each.indices), each.effect) for each in self.concepts]
        frame = pd.DataFrame(rows, columns=columns)
        frame.loc[frame["kind"] == "others", "order"] = 1
        for name in () if self.sampling is None else ("standard_error", "stability"):
            frame[name] = pd.Series([getattr(each, name) for each in self.concepts])
        return frame

    def summary(self) -> str:
        if not self.concepts:
            constant = f"No player changes {self.subject}, which stays at {self.prediction:.3g}."
            return constant + self._unmaskable()
        # A concept of very many players only meets one of the two ends, and tells a reader nothing.
        strongest = min(self.concepts, key=lambda each: len(each.indices) > LONGEST_NAME)
        verb = "raises" if strongest.effect > 0 else "lowers"
        name = f"“{strongest.name}”"
        if len(name) > _LONGEST_HEADLINE and len(strongest.indices) > 3:
            name = f"an {strongest.kind.upper()} of {len(strongest.indices)} players"
        finding = (
            f"The strongest concept, {name}, {verb} {self.subject} by "
            f"{abs(strongest.effect):.3g}. {self._ends()}"
        )
        concepts = "1 concept" if len(self.concepts) == 1 else f"{len(self.concepts)} concepts"
        masks = "masked inputs" if self.sampling is None else "unseen masks"
        fit = f"With {concepts}, fidelity to the model on {masks} is {self.fidelity:.3f} (R²)"
        if self.fidelity >= GOOD_FIDELITY:
            return f"{finding} {fit}.{self._how_sampled()}{self._unmaskable()}"
        remedy = "more concepts" if self.sampling is None else "more concepts, a larger budget"
        return (
            f"This explanation is poor. {fit}, so much is missing: try {remedy} or fewer, larger "
            f"players. {finding}{self._how_sampled()}{self._unmaskable()}"
        )

    def _shown_frame(self) -> pd.DataFrame:
        frame, view = self.to_frame().drop(columns=["kind", "order"]), self.view
        if isinstance(view, TableView):
            for column, texts in (("value", view.values), ("baseline", view.baselines)):
                frame[column] = [
                    "; ".join(texts[k] for k in each.indices[:_SHOWN_VALUES])
                    + "; …" * (len(each.indices) > _SHOWN_VALUES)
                    for each in self.concepts
                ]
        return frame

    def _ends(self) -> str:
        here = f"{self.prediction:.3g}"
        if self.score == "log_odds":
            here += f" (probability {(1 + np.tanh(self.prediction / 2)) / 2:.3f})"
        return (
            f"The score is {here} for this input, and {self.intercept:.3g} with all of it masked."
        )

    def _unmaskable(self) -> str:
        if not self.inert:
            return ""
        names = listed([f"“{self.players[k]}”" for k in self.inert], limit=8)
        return f" Whatever equals its baseline shows no effect, even if the model uses it: {names}."

    def _how_sampled(self) -> str:
        if self.sampling is None:
            return ""
        return (
            f" Masks were sampled: {len(self.sampling.values):,} of 2^{len(self.players)}. Near "
            "the full input the concepts miss the model's score by about "
            f"{self.sampling.local_error:.2g}."
        )
