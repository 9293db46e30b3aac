"""The options of ``explain``, checked once, and the steps that answer them for one input."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.progress import Advance
from conceptlens.games.game import check_enumerable
from conceptlens.games.sampled.estimate import SMALLEST_BUDGET, check_budget
from conceptlens.interactions.explanation import Explanation
from conceptlens.interactions.fitting import explain_sample, explain_table
from conceptlens.interactions.language import PromptMasker
from conceptlens.interactions.masking.base import Masker
from conceptlens.interactions.masking.choose import choose_masker
from conceptlens.interactions.model_game import CHECKS, PATHS, ModelGame
from conceptlens.network.network import Network
from conceptlens.network.tasks.classes import Target
from conceptlens.network.tasks.scores import Score, check_score
from conceptlens.readers.huggingface import is_language_model

DEFAULT_BUDGET = 4096
MOST_PLAYERS = 5000


@dataclass(frozen=True, eq=False, kw_only=True)
class Question:
    """See ``explain`` for the fields."""

    players: Any = None
    baseline: Any = None
    reference: Any = None
    target: Target | None = None
    score: Score | None = None
    method: str = "auto"
    max_concepts: int = 30
    budget: int | None = None
    path: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("auto", "exact", "sampled"))
        check_choice("path", self.path, PATHS)
        check_count("max_concepts", self.max_concepts)
        check_count("budget", self._budget)
        check_count("seed", self.seed, least=0)
        check_score(self.score or "log_odds")

    def masker(self, network: Network, x: Any) -> Masker:
        """The masker of ``x``. A question that cannot be answered for it is refused here."""
        masker = choose_masker(
            x,
            network,
            players=self.players,
            baseline=self.baseline,
            reference=self.reference,
            seed=self.seed,
        )
        self._check_size(masker)
        if is_language_model(network.bundle.model) and not callable(self.score):
            if masker.inner:
                raise ConceptLensError(
                    "With concepts as players, a language model needs score= a function of its "
                    "output, such as lambda output: output.logits[:, -1, token]."
                )
            text = x if isinstance(x, str) else None
            return PromptMasker(masker, network, text=text, target=self.target)
        return masker

    def is_exact(self, masker: Masker) -> bool:
        """Whether every mask is scored."""
        masks = 1 << _active(masker)
        if self.method == "sampled":  # Too few masks leave none over to test a fit on.
            return masks < SMALLEST_BUDGET and masks <= self._budget
        return self.method == "exact" or masks <= self._budget

    def cost(self, masker: Masker) -> int:
        """The most masked inputs that will be scored."""
        masks = 1 << _active(masker)
        return masks if self.is_exact(masker) else min(masks, self._budget)

    def game(self, network: Network, masker: Masker, advance: Advance) -> ModelGame:
        """Score the full and the empty mask, which settles the target."""
        game = ModelGame(network, masker, target=self.target, score=self.score, path=self.path)
        advance(2)
        return game

    def answer(self, game: ModelGame, advance: Advance) -> Explanation:
        """Score the other masks, and fit the concepts."""
        if self.is_exact(game.masker):
            return explain_table(
                game, game.tabulate(advance), most=self.max_concepts, seed=self.seed
            )
        # Choosing a language model's next token may have cost one evaluation already.
        spent = isinstance(game.masker, PromptMasker) and self.target is None
        return explain_sample(
            game,
            budget=self._budget - spent - CHECKS * game.is_checked,
            most=self.max_concepts,
            seed=self.seed,
            advance=advance,
        )

    @property
    def _budget(self) -> int:
        return DEFAULT_BUDGET if self.budget is None else self.budget

    def _check_size(self, masker: Masker) -> None:
        active = _active(masker)
        if len(masker.players) > MOST_PLAYERS:
            raise ConceptLensError(
                f"The input has {len(masker.players):,} players, and the limit is "
                f"{MOST_PLAYERS:,}. Group them with players=."
            )
        if not self.is_exact(masker):
            check_budget(self._budget, active)
            return
        check_enumerable(len(masker.players) if self.method == "exact" else active)
        if self.budget is not None and 1 << active > self.budget:
            raise ConceptLensError(
                f"Every mask of {active} players is {1 << active:,} evaluations, over the budget "
                f'of {self.budget:,}. Raise the budget, or use method="sampled".'
            )


def _active(masker: Masker) -> int:
    return int(np.count_nonzero(~masker.inert))
