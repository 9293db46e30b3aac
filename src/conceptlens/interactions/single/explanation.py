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
from conceptlens.games.fitted import Fitted, Roster
from conceptlens.games.game import MOST_EXACT_PLAYERS
from conceptlens.games.holding import holds, probabilities
from conceptlens.games.sampled.estimate import Sampling, near_the_full_input
from conceptlens.games.sampled.walks import Walks
from conceptlens.games.sets import Sets, minimal_in_sample, minimal_in_table
from conceptlens.games.terms import (
    InteractiveConcept,
    concept_sum,
    expanded,
    renumbered,
)
from conceptlens.games.transform import indices_of
from conceptlens.games.trees.game import TreeGame
from conceptlens.inputs.views import TextView, View
from conceptlens.interactions.single import wording
from conceptlens.interactions.single.grounds import Grounds


@dataclass(frozen=True, eq=False, kw_only=True)
class AnswerParts:
    """The k words of an answer, each with its log-probability given the words before it.

    Log-probabilities add, so the value of any stretch of the answer is the sum over its words.

    Attributes:
        words: the pieces of the answer; joined, they give its text.
        log_probabilities: ``(k,)``, with every player present.
        with_none: the same with none.
        effects: ``(k, n)``: Shapley values or, if masks were sampled, a linear fit's slopes.
        pairs: ``(k, n, n)``: Shapley interaction indices, if every mask was evaluated.
    """

    words: tuple[str, ...]
    log_probabilities: np.ndarray
    effects: np.ndarray
    pairs: np.ndarray | None = None
    with_none: np.ndarray | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation(Attributions, ScoreResult):
    """A few AND and OR concepts that reproduce the model on masked versions of one input.

    Attributes:
        fit: the concepts, unless they are fitted to ``game`` when they are first asked for.
        game: for a table's row, the leaves of a tree model, or a few masks for each reference row.
        max_concepts: the most that are fitted to ``game``.
        players: a unique name for each part of the input.
        intercept: the score of the fully masked input.
        prediction: the score with every player present. Any cell that ``Patches`` leaves out is
            masked in it, as in every score.
        evaluations: how many masked inputs were evaluated. For a model with two encoders, such as
            CLIP, the forward passes of both are counted.
        method: ``"exact"`` or ``"sampled"``.
        path: ``"trees"`` if a model's leaves were read, ``"shared"`` if work was shared between
            masks, and otherwise ``"plain"``.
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

    fit: Fitted | None = None
    game: TreeGame | Walks | None = None
    max_concepts: int = 30
    players: tuple[str, ...]
    intercept: float
    prediction: float
    evaluations: int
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
    def concepts(self) -> tuple[InteractiveConcept, ...]:
        """Strongest first. The intercept plus all their effects is ``prediction``."""
        return self._fitted.concepts

    @property
    def fidelity(self) -> float:
        """R² of the concepts' sum against the model, over all masks or over held-out ones."""
        return self._fitted.fidelity

    @property
    def sampling(self) -> Sampling | None:
        """If the concepts were fitted to sampled masks: those, and Shapley values with errors."""
        return self._fitted.sampling

    @property
    def active_interactions(self) -> Interactions | None:
        """The exact dividends of the players that are not ``inert``, if every mask was fitted."""
        return self._fitted.active_interactions

    @cached_property
    def _fitted(self) -> Fitted:
        if self.fit is not None:
            return self.fit
        assert self.game is not None
        if isinstance(self.game, Walks):
            return self.game.fitted(self._roster, limit=self.max_concepts, seed=self.seed)
        test = None if self._chance is None else self._holds
        return self.game.fitted(self._roster, limit=self.max_concepts, seed=self.seed, holds=test)

    @property
    def _roster(self) -> Roster:
        return Roster(self.players, self._active)

    @property
    def subject(self) -> str:
        if self.against is None:
            return super().subject
        joint = "against" if self.score == "log_odds" else "minus that of"
        return f"{super().subject} {joint} “{self.against}”"

    @cached_property
    def interactions(self) -> Interactions | None:
        """The exact dividends of all players; None if masks were sampled, or past 25 players."""
        n = len(self.players)
        if n > MOST_EXACT_PLAYERS or isinstance(self.game, Walks):
            return None
        active = self.game.interactions(self._roster) if self.game else self.active_interactions
        if active is None:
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

    def sufficient(self) -> Sets:
        """The minimal sets of players with which the answer holds, as indices, smallest first.

        It holds if the target keeps at least half its probability. ``[()]`` says that it needs no
        player. If masks were sampled, these are the sets that were run and seen to fail without
        each of their players, and there may be others.
        """
        self._check_sets()
        return self._sets(are_necessary=False)

    def necessary(self) -> Sets:
        """The minimal sets of players without which the answer does not hold, as ``sufficient``."""
        self._check_sets()
        return self._sets(are_necessary=True)

    def _check_sets(self) -> None:
        if isinstance(self.game, Walks):
            raise ConceptLensError(
                "The masks of this row were not run on the whole reference, so they confirm no "
                "set. Explain the row alone, with a budget."
            )
        if not self._has_sets:
            raise ConceptLensError(
                f"Sets are defined by a probability, and this explains {self.subject}. Use "
                'score="log_odds" or "probability", or say what the outputs are with outputs=.'
            )

    @property
    def _has_sets(self) -> bool:
        known = None if isinstance(self.game, Walks) else self.sampling or self.active_interactions
        is_difference = self.against is not None and self.score != "log_odds"
        return (
            known is not None
            and not is_difference
            and probabilities(self.score, known.values) is not None
        )

    @property
    def _chance(self) -> float | None:
        """The target's probability, as far as the two ends show that the score is one."""
        chances = probabilities(self.score, np.array([self.prediction, self.intercept]))
        return None if chances is None else float(chances[0])

    def _holds(self, values: np.ndarray) -> np.ndarray:
        return holds(self.score, values, self.prediction, self.intercept)

    def _sets(self, *, are_necessary: bool) -> Sets:
        if self.sampling is not None:
            coalitions = self.sampling.coalitions[:, self._active] ^ are_necessary
            found = minimal_in_sample(coalitions, self._holds(self.sampling.values) ^ are_necessary)
        elif self.active_interactions is not None:
            table = self._holds(self.active_interactions.values)
            found = minimal_in_table(~table[::-1] if are_necessary else table)
        else:
            found = []
        active = self._active.tolist()
        return [tuple(active[k] for k in each) for each in found]

    @property
    def _grounds(self) -> list[str]:
        """For sources or sentences, what the answer rests on."""
        if not isinstance(self.view, TextView) or not self.view.unit:
            return []
        is_text = self.target_name is not None and not self.leading
        return Grounds(
            view=self.view,
            sufficient=self._sets(are_necessary=False),
            necessary=self._sets(are_necessary=True),
            chance=self._chance if self._has_sets else None,
            length=max(len(str(self.target_name).split()), 1) if is_text else 1,
            answer=self.answer,
        ).sentences()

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
        if isinstance(self.game, Walks):
            return self._roster.spread(self.game.shapley, others=0)
        if self.game is not None:
            return self.game.shapley
        if self.active_interactions is None or not self.inert:
            return super().shapley() if self.sampling is None else self.sampling.shapley
        values = np.zeros(len(self.players))
        if self.active_interactions.players:
            values[self._active] = self.active_interactions.shapley()
        return values

    def _decomposition(self) -> Decomposition:
        if isinstance(self.game, TreeGame):
            return Decomposition(self.intercept, self.game.dividends())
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
        return wording.summary(whole, brief, self._grounds)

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
        return replace(
            self,
            players=names,
            fit=replace(self._fitted, concepts=concepts, active_interactions=active),
        )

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
        concepts = renumbered(fit.concepts, self._active)
        sampling = self.sampling
        if sampling is not None:
            masks = sampling.coalitions[sampling.held_out]
            truth = sampling.values[sampling.held_out]
            predicted = concept_sum(self.intercept, concepts, masks)
            sampling = replace(
                sampling, **near_the_full_input(masks[:, self._active], truth, predicted)
            )
        short = replace(self._fitted, concepts=concepts, fidelity=fit.fidelity, sampling=sampling)
        return replace(self, fit=short)
