"""The game that a model plays on the masked versions of one input."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from conceptlens.core.batching import in_batches
from conceptlens.core.progress import Advance
from conceptlens.games.transform import coalitions_of
from conceptlens.interactions.language import PromptMasker
from conceptlens.interactions.masking.arrays import ArrayMasker
from conceptlens.interactions.masking.base import Masker
from conceptlens.interactions.shared_scores import (
    NotShared,
    can_share,
    gains_from_sharing,
    shared_scores,
)
from conceptlens.network.network import Network
from conceptlens.network.tasks.classes import Target
from conceptlens.network.tasks.scores import SaturatedScore, Score, choose_scorer, output_matrix

PATHS = ("auto", "shared", "plain")
CHECKS = 12


class ModelGame:
    """Scores masked inputs and keeps the scores. Use it inside ``network.running()``.

    Its coalitions range over the active players, those that differ from their baseline.

    Attributes:
        active: the positions of the active players among the masker's.
        path: ``"shared"`` once work has been shared between masks, otherwise ``"plain"``.
        classes: how many a classifier has.
        notes: what the reader should know about the scores.
    """

    def __init__(
        self,
        network: Network,
        masker: Masker,
        *,
        target: Target | None,
        score: Score | None,
        path: str = "auto",
    ) -> None:
        self.network, self.masker = network, masker
        self.active = np.flatnonzero(~masker.inert)
        self.path, self._wanted_path = "plain", path
        self.notes: tuple[str, ...] = ()
        self.classes: int | None = None
        self._may_change_score = score is None
        self._scores: list[np.ndarray] = []
        self._score_the_ends(target, score or "log_odds")

    @property
    def scores(self) -> np.ndarray:
        """Every score so far: of the full coalition, of the empty one, then in the order run."""
        return np.concatenate(self._scores)

    @property
    def is_checked(self) -> bool:
        """Whether up to ``CHECKS`` further passes are spent on checking the model."""
        is_image = isinstance(self.masker, ArrayMasker) and self.masker.kept.ndim == 3
        return is_image and self.network.module is not None

    def run(self, coalitions: np.ndarray, advance: Advance) -> None:
        """Score boolean coalitions ``(m, active)``."""
        if self._shares(len(coalitions)) and self._run_shared(
            coalitions @ (1 << np.arange(len(self.active))), advance
        ):
            return
        # By size, since removing words leaves texts of every length, and a batch is padded.
        order, before = np.argsort(-coalitions.sum(axis=1), kind="stable"), len(self._scores)
        self._run_plain(len(coalitions), lambda rows: coalitions[order[rows]], advance)
        self._scores[before:] = [np.concatenate(self._scores[before:])[np.argsort(order)]]

    def tabulate(self, advance: Advance) -> np.ndarray:
        """The values of all the active players' coalitions, indexed by bitmask."""
        players = len(self.active)
        if players == 0:
            return self.scores[:1]
        between = np.arange(1, (1 << players) - 1)
        if not (self._shares(len(between)) and self._run_shared(between, advance)):
            self._run_plain(
                len(between), lambda rows: coalitions_of(between[rows], players), advance
            )
        return np.roll(self.scores, -1)

    def with_inert(self, coalitions: np.ndarray) -> np.ndarray:
        """Coalitions of all the masker's players, in which the inert ones are present."""
        whole = np.ones((len(coalitions), len(self.masker.players)), dtype=bool)
        whole[:, self.active] = coalitions
        return whole

    def _score_the_ends(self, target: Target | None, score: Score) -> None:
        ends = np.repeat([[True], [False]], len(self.active), axis=1)
        self._batch_size = self.network.batch_size(self._inputs(ends[:1]))
        random_state = torch.get_rng_state()

        def score_rows(rows: slice) -> None:
            output, count = self._output(ends[rows]), rows.stop - rows.start
            if rows.start == 0 and isinstance(self.masker, PromptMasker) and not callable(score):
                self.scorer = self.masker.scorer(score)
            elif rows.start == 0:
                bundle = self.network.bundle
                self.scorer = choose_scorer(
                    bundle, output, count, target=target, score=score, voters=1
                )
                if self.scorer.target is not None:
                    self.classes = output_matrix(output, count).shape[1]
            self._keep(self._score(output, count))

        list(in_batches(2, self._batch_size, score_rows))
        is_random = not torch.equal(random_state, torch.get_rng_state())
        if not is_random and self._mixes_examples(ends[:1]):
            self.network.given_batch_size = self._batch_size = 1
            self._scores, self._wanted_path = [], "plain"
            list(in_batches(2, 1, score_rows))
            self.notes += (
                "The model's score depends on the rest of its batch, so each mask ran alone.",
            )
        if is_random:
            self.notes += (
                "The model draws random numbers, so these concepts will not repeat. If a function "
                "wraps a module with dropout, call the module's eval() first.",
            )
        if self.scorer.gives_probabilities and self.scorer.name == "logit":
            self.notes += ("The model gives no logits, so this is the log of its probability.",)

    def _mixes_examples(self, full: np.ndarray) -> bool:
        """Image models sometimes normalise by statistics of the whole batch."""
        if self._batch_size == 1 or not self.is_checked:
            return False
        alone, together = self._score(self._output(full), 1)[0], self.scores
        size = np.abs(together).max()
        return bool(
            abs(alone - together[0])
            > max(1e-4, 8 * self.scorer.precision) * (size + np.ptp(together))
            + 100 * self.scorer.precision
        )

    def _shares(self, masks: int) -> bool:
        return (
            self._wanted_path != "plain"
            and can_share(self.network, self.masker)
            and (
                self._wanted_path == "shared"
                or gains_from_sharing(self.network, self.masker, masks)
            )
        )

    def _run_shared(self, bitmasks: np.ndarray, advance: Advance) -> bool:
        def score(output: Any, rows: int) -> np.ndarray:
            return self.scorer(output, rows).numpy()

        try:
            self._keep(
                shared_scores(self.network, self.masker, bitmasks, score=score, advance=advance)
            )
        except NotShared as reason:
            if isinstance(reason.__cause__, SaturatedScore) and self._explain_the_probability():
                return self._run_shared(bitmasks, advance)
            self._wanted_path = "plain"
            self.notes += (f"No work was shared between masks, which is slower: {reason}.",)
            return False
        self.path = "shared"
        return True

    def _run_plain(
        self, total: int, coalitions: Callable[[slice], np.ndarray], advance: Advance
    ) -> None:
        def score(rows: slice) -> np.ndarray:
            batch = coalitions(rows)
            return self._score(self._output(batch), len(batch))

        for scores in in_batches(total, self._batch_size, score):
            self._keep(scores)
            advance(len(scores))

    def _output(self, coalitions: np.ndarray) -> Any:
        return self.masker.output(self.network, self.with_inert(coalitions))

    def _inputs(self, coalitions: np.ndarray) -> Any:
        return self.masker(self.with_inert(coalitions))

    def _keep(self, scores: np.ndarray) -> None:
        self._scores.append(scores.copy())  # Not a view, which would hold on to the whole output.

    def _score(self, output: Any, rows: int) -> np.ndarray:
        try:
            return self.scorer(output, rows).numpy()
        except SaturatedScore:
            if not self._explain_the_probability():
                raise
            return self.scorer(output, rows).numpy()

    def _explain_the_probability(self) -> bool:
        """Leave the default log-odds when they are infinite, converting the scores so far."""
        if not self._may_change_score:
            return False
        self._may_change_score = False
        self.scorer = replace(self.scorer, name="probability")
        self._scores = [expit(scores) for scores in self._scores]
        self.notes += (
            "The model gives probabilities of exactly 0 or 1, whose log-odds are infinite, "
            "so the probability is explained.",
        )
        return True


def among_all_players(table: np.ndarray, inert: np.ndarray) -> np.ndarray:
    """The 2ⁿ values of a game, from those of its active players."""
    sizes = np.where(inert[::-1], 1, 2)
    return np.broadcast_to(table.reshape(sizes), (2,) * len(sizes)).reshape(-1)
