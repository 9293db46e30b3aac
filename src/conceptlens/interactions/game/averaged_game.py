"""The game in which a mask's score is its mean over the rows of a reference."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.progress import Advance
from conceptlens.games.transform import full_and_empty
from conceptlens.inputs.kinds.average import AveragedRow
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.game.model_game import CERTAINTY, ModelGame
from conceptlens.network.network import Network
from conceptlens.network.tasks.base import CERTAIN, Scorer
from conceptlens.readers.inspection import estimator_of
from conceptlens.readers.trees.libraries import averages_trees

# Each mask is paired with each reference row. These bound the memory of one step: its pairs, whose
# scores take 8 MB,
_PAIRS_AT_ONCE = 2**20
# and their boolean masks, which take 32 MB.
_FLAGS_AT_ONCE = 2**25


class InfiniteAverage(ConceptLensError):
    """Some log-odds are infinite. Unlike single scores, their mean gives no mean probability."""


class AveragedGame(ModelGame):
    """v(S) = mean over reference rows b of f(x_S, b_rest), the interventional game of shap."""

    masker: AveragedRow

    def __init__(self, network: Network, masker: Masker, **options: Any) -> None:
        super().__init__(network, masker, **options)
        is_default = options["score"] is None and self.scorer.allows_certainty
        if is_default and averages_trees(estimator_of(network.bundle.model)):
            note_assumption("A tree's leaves hold probabilities, so the probability is explained.")
            self._take_probabilities()
        try:
            self._average_the_ends()
        except InfiniteAverage:
            if isinstance(options["score"], Scorer):  # It must stay on another game's scale.
                raise
            self.give_up_log_odds()

    def give_up_log_odds(self) -> None:
        """From here on the probability is averaged. Values that were given before are void."""
        note_assumption(CERTAINTY)
        self._take_probabilities()
        self._average_the_ends()

    def of_pairs(self, coalitions: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The score of each coalition with one reference row of its own."""
        distinct, places = self.masker.one_to_one(self.masker.with_inert(coalitions), rows)
        progress = _Progress(self._advance, len(rows) / len(distinct) / self.masker.inputs_a_mask)
        scores = super()._scored(distinct, progress)
        self._refuse_certainty(scores)
        return np.asarray(scores[places])

    def _take_probabilities(self) -> None:
        self.scorer = replace(self.scorer, name="probability")
        self.ends = expit(self.ends)

    def _average_the_ends(self) -> None:
        empty = self.masker.with_inert(full_and_empty(len(self.players))[1:])
        self._refuse_certainty(self.ends)
        # With no active player the two ends are one mask, and must not differ by rounding.
        self.ends[1] = self._scored(empty, lambda steps: None)[0] if self.players else self.ends[0]

    def _scored(self, masks: np.ndarray, advance: Advance) -> np.ndarray:
        rows = self.masker.inputs_a_mask
        totals = np.zeros(len(masks))
        step = max(1, min(_PAIRS_AT_ONCE // len(masks), _FLAGS_AT_ONCE // masks.size))
        progress = _Progress(advance)
        try:
            for start in range(0, rows, step):
                distinct, places = self.masker.paired(masks, slice(start, start + step))
                progress.masks_an_input = places.size / rows / len(distinct)
                scores = super()._scored(distinct, progress)
                self._refuse_certainty(scores)
                # From the row's own score, so that a constant model stays exactly constant.
                totals += (scores - self.ends[0])[places].sum(axis=1)
        except InfiniteAverage:
            advance(-round(progress.masks))
            raise
        return self.ends[0] + totals / rows

    def _refuse_certainty(self, scores: np.ndarray) -> None:
        if self.scorer.allows_certainty and np.abs(scores).max() >= CERTAIN:
            raise InfiniteAverage(
                "The model gives probabilities of exactly 0 or 1, whose log-odds are infinite and "
                'cannot be averaged. Use score="probability".'
            )


@dataclass
class _Progress:
    """Counts the inputs that are scored, and tells ``advance`` of whole masks."""

    advance: Advance
    masks_an_input: float = 1.0
    masks: float = 0.0

    def __call__(self, inputs: int) -> None:
        before = self.masks
        self.masks += inputs * self.masks_an_input
        self.advance(round(self.masks) - round(before))


def game_of(network: Network, masker: Masker, **options: Any) -> ModelGame:
    """The game that suits ``masker``. The options are those of ``ModelGame``."""
    kind = AveragedGame if isinstance(masker, AveragedRow) else ModelGame
    return kind(network, masker, **options)
