"""The answer to "why this prediction?"."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import numpy.typing as npt
import pandas as pd

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.result import ScoreResult
from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.attribution.exports import Attributions, Decomposition
from conceptlens.games.brief.shortener import (
    BRIEF_CONCEPTS,
    Fit,
    Shortener,
)
from conceptlens.games.brief.sources import SampleShortener, TableShortener
from conceptlens.games.game import MOST_EXACT_PLAYERS
from conceptlens.games.sampled.estimate import Sampling, near_the_full_input
from conceptlens.games.terms import (
    InteractiveConcept,
    concept_sum,
    expanded,
    renumbered,
)
from conceptlens.games.transform import indices_of
from conceptlens.inputs.views import TextView, View
from conceptlens.interactions.single import wording


@dataclass(frozen=True, eq=False, kw_only=True)
class AnswerParts:
    """The k words of an answer, each with its log-probability given the words before it.

    Log-probabilities add, so the value of any stretch of the answer is the sum over its words.

    Attributes:
        words: the pieces of the answer; joined, they give its text.
        log_probabilities: ``(k,)``, with every player present.
        effects: ``(k, n)``: Shapley values or, if masks were sampled, a linear fit's slopes.
        pairs: ``(k, n, n)``: Shapley interaction indices, if every mask was evaluated.
    """

    words: tuple[str, ...]
    log_probabilities: np.ndarray
    effects: np.ndarray
    pairs: np.ndarray | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation(Attributions, ScoreResult):
    """A few AND and OR concepts that reproduce the model on masked versions of one input.

    Attributes:
        concepts: strongest first. The intercept plus all their effects is ``prediction``.
        players: a unique name for each part of the input.
        intercept: the score of the fully masked input.
        prediction: the score with every player present. Any cell that ``Patches`` leaves out is
            masked in it, as in every score.
        fidelity: R² of the concepts' sum against the model, over all masks or, when they were
            sampled, over uniform ones that the fit never saw.
        evaluations: how many masked inputs were evaluated. For a model with two encoders, such as
            CLIP, the forward passes of both are counted.
        active_interactions: the exact dividends among the players that are not ``inert``; None
            when masks were sampled.
        sampling: when masks were sampled, those masks, the fidelity near the full input, and
            Shapley values with standard errors.
        method: ``"exact"`` or ``"sampled"``.
        path: ``"shared"`` if work was shared between masks, otherwise ``"plain"``.
        inert: the positions of the players that equal their baseline, and so can have no effect.
        baseline: what replaced a masked player, in words.
        view: what a report needs in order to draw the input.
        against: the class that the target is compared with, if one was given.
        leading: the model's likeliest classes for the input, as names and probabilities.
        rounding: the rounding error of one score if the model computes in half precision, else 0.
        answer: for a language model's answer of several words, each player's effect on each word.
        closer_look: a second explanation, by word, of a long text's strongest sentences, which
            ``players="auto"`` makes.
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
    answer: AnswerParts | None = None
    closer_look: "Explanation | None" = None

    @property
    def subject(self) -> str:
        if self.against is None:
            return super().subject
        joint = "against" if self.score == "log_odds" else "minus that of"
        return f"{super().subject} {joint} “{self.against}”"

    @cached_property
    def interactions(self) -> Interactions | None:
        """The exact dividends of all players; None if masks were sampled, or past 25 players."""
        active = self.active_interactions
        n = len(self.players)
        if active is None or n > MOST_EXACT_PLAYERS:
            return None
        active = replace(active, view=self.view)
        if not self.inert:
            return active
        dividends = np.zeros((2,) * n)
        without_inert = tuple(0 if k in self.inert else slice(None) for k in reversed(range(n)))
        dividends[without_inert] = active.dividends.reshape((2,) * len(active.players))
        return replace(active, dividends=dividends.reshape(-1), players=self.players)

    def brief(self, *, max_concepts: int = BRIEF_CONCEPTS) -> Self:
        """The fewest concepts that reach R² 0.9, refitted, with their own ``fidelity``.

        If ``max_concepts`` concepts cannot reach it, this gives the best fit with that many. The
        model is not run again. Each concept has a ``stability``; below 0.5 it is marked "not firm".
        """
        check_count("max_concepts", max_concepts)
        shortener = self._shortener
        if shortener is None:
            return self
        return self._with(*shortener.with_stability([shortener.shortest(max_concepts)]))

    def predict(self, coalitions: npt.ArrayLike) -> np.ndarray:
        """The concepts' sum for boolean coalitions ``(m, n)``; it does not run the model."""
        present = np.atleast_2d(np.asarray(coalitions, dtype=bool))
        if present.ndim != 2 or present.shape[1] != len(self.players):
            raise ConceptLensError(
                f"The coalitions have shape {present.shape}. "
                f"Give one row of {len(self.players)} booleans per coalition."
            )
        return concept_sum(self.intercept, self.concepts, present)

    def shapley(self) -> np.ndarray:
        """Shapley values ``(n,)``. If sampled, see also ``sampling.shapley_errors``."""
        if self.active_interactions is None or not self.inert:
            return super().shapley() if self.sampling is None else self.sampling.shapley
        values = np.zeros(len(self.players))
        if self.active_interactions.players:
            values[self._active] = self.active_interactions.shapley()
        return values

    def _decomposition(self) -> Decomposition:
        if self.interactions is not None:
            return self.interactions._decomposition()
        active = self.active_interactions
        if active is not None:
            places = self._active
            terms = tuple(
                InteractiveConcept._of(places[list(indices_of(mask))], "and", value, self.players)
                for mask, value in enumerate(active.dividends.tolist())
                if mask and value
            )
            return Decomposition(self.intercept, terms)
        terms = tuple(expanded(self.concepts))
        return Decomposition(self.intercept, terms, self.fidelity, self.evaluations)

    def to_frame(self) -> pd.DataFrame:
        """One row per concept: ``concept``, ``kind``, ``order``, ``effect``.

        Sampled masks add ``standard_error`` and ``stability``, and ``brief`` adds ``stability``.
        """
        columns = ["concept", "kind", "order", "effect"]
        rows = [(each.name, each.kind, len(each.indices), each.effect) for each in self.concepts]
        frame = pd.DataFrame(rows, columns=columns)
        frame.loc[frame["kind"] == "others", "order"] = 1
        for name in ("standard_error", "stability"):
            column = [getattr(each, name) for each in self.concepts]
            if self.sampling is not None or any(each is not None for each in column):
                frame[name] = pd.Series(column, dtype=float)
        return frame

    def summary(self) -> str:
        whole = self._labelled
        shortener = whole._shortener  # The summary needs no stabilities, which cost ten refits.
        brief = whole if shortener is None else whole._with(shortener.shortest())
        return wording.summary(whole, brief)

    def _shown_frame(self) -> pd.DataFrame:
        return wording.table(self._labelled.brief())

    def _lines(self, *, width: int | None) -> list[str]:
        return super()._lines(width=width) + [
            line for part in self._parts for line in ("", *part._lines(width=width))
        ]

    @property
    def _parts(self) -> tuple["Explanation", ...]:
        """What a report shows after it."""
        return () if self.closer_look is None else (self.closer_look,)

    @cached_property
    def _labelled(self) -> Self:
        """As a person reads it: whole sentences and sources go by their numbers."""
        unit = self.view.unit if isinstance(self.view, TextView) else ""
        names = tuple(f"{unit} {k + 1}" for k in range(len(self.players)))
        if not unit or names == self.players:
            return self
        active = self.active_interactions
        if active is not None:
            active = replace(active, players=tuple(names[k] for k in self._active))
        concepts = tuple(
            replace(each, players=tuple(names[k] for k in each.indices)) for each in self.concepts
        )
        return replace(self, players=names, concepts=concepts, active_interactions=active)

    @property
    def _active(self) -> np.ndarray:
        return np.delete(np.arange(len(self.players)), self.inert)

    @cached_property
    def _shortener(self) -> Shortener | None:
        """None if there is nothing to refit, or no scores to refit it to."""
        if not self.concepts or (self.sampling or self.active_interactions) is None:
            return None
        places = np.searchsorted(self._active, np.arange(len(self.players)))
        whole = Fit(renumbered(self.concepts, places), self.fidelity)
        if self.active_interactions is not None:
            return TableShortener(whole, self.active_interactions)
        assert self.sampling is not None
        names = [self.players[k] for k in self._active]
        return SampleShortener(whole, names, self.sampling, self._active)

    def _ladder(self) -> list[Self]:
        """An explanation of each length, from one concept to all. The brief is among them."""
        shortener = self._shortener
        if shortener is None:
            return [self]
        return [*map(self._with, shortener.with_stability(shortener.ladder()))]

    def _with(self, fit: Fit) -> Self:
        """The same game, explained by other concepts."""
        short = replace(
            self, concepts=renumbered(fit.concepts, self._active), fidelity=fit.fidelity
        )
        sampling = self.sampling
        if sampling is None:
            return short
        masks = sampling.coalitions[sampling.held_out]
        truth = sampling.values[sampling.held_out]
        local = near_the_full_input(masks[:, self._active], truth, short.predict(masks))
        return replace(short, sampling=replace(sampling, **local))
