"""The options of ``explain``, checked once, and the steps that answer them for one input."""

from dataclasses import dataclass
from typing import Any, cast

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import with_notes
from conceptlens.core.progress import Advance
from conceptlens.games.game import check_enumerable
from conceptlens.games.sampled.estimate import SMALLEST_BUDGET, check_budget
from conceptlens.inputs.kinds import masker_of
from conceptlens.inputs.kinds.base import Masker, Masking, check_player_count
from conceptlens.interactions.averaged_game import AveragedGame, InfiniteAverage, game_of
from conceptlens.interactions.evaluators import PATHS
from conceptlens.interactions.explanation import Explanation
from conceptlens.interactions.fitting import explain_sample, explain_table
from conceptlens.interactions.model_game import CHECKS, ModelGame
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target, check_score

DEFAULT_BUDGET = 4096
# Masks that repeat an input cost the model nothing, but the fit must still read them all.
_MOST_REPEATING_MASKS = 2**15


@dataclass(frozen=True, eq=False, kw_only=True)
class Options(Masking):
    """See ``explain`` for the fields."""

    target: Target | None = None
    against: Target | None = None
    score: Score | None = None
    method: str = "auto"
    max_concepts: int = 30
    budget: int | None = None
    path: str = "auto"

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("auto", "exact", "sampled"))
        check_choice("path", self.path, PATHS)
        check_count("max_concepts", self.max_concepts)
        check_count("budget", self._budget)
        check_count("seed", self.seed, least=0)
        check_score(self.score or "log_odds")

    def masker(self, network: Network, x: Any) -> Masker:
        """The masker of ``x``. Options that cannot be answered for it are refused here."""
        masker = masker_of(x, network, self)
        self._check_size(masker)
        if masker.hidden_state and network.outputs == "next_token" and not callable(self.score):
            raise ConceptLensError(
                "With concepts as players, a language model needs score= a function of its "
                "output, such as lambda output: output.logits[:, -1, token]."
            )
        return masker

    def is_exact(self, masker: Masker) -> bool:
        """Whether every mask is scored."""
        masks = 1 << len(masker.active)
        if self.method == "sampled":  # Too few masks leave none over to test a fit on.
            return masks < SMALLEST_BUDGET and masks <= self._budget
        if self.method == "auto" and self.budget is None and masks <= _MOST_REPEATING_MASKS:
            return masker.distinct_masks <= DEFAULT_BUDGET
        return self.method == "exact" or masks <= self._budget

    def cost(self, masker: Masker) -> int:
        """The most masked inputs that will be scored."""
        masks = 1 << len(masker.active)
        return masks if self.is_exact(masker) else min(masks, self._budget)

    def game(self, network: Network, masker: Masker, advance: Advance) -> ModelGame:
        """Score the full and the empty mask, which settles the target."""
        return game_of(
            network,
            masker,
            target=self.target,
            against=self.against,
            score=self.score,
            path=self.path,
            advance=advance,
        )

    @with_notes
    def answer(self, game: ModelGame) -> Explanation:
        """Score the other masks, and fit the concepts."""
        try:
            return self._fitted(game)
        except InfiniteAverage:
            cast(AveragedGame, game).give_up_log_odds()
            return self._fitted(game)

    def _fitted(self, game: ModelGame) -> Explanation:
        if self.is_exact(game.masker):
            return explain_table(game, limit=self.max_concepts, seed=self.seed)
        return explain_sample(
            game, budget=self._budget - CHECKS, limit=self.max_concepts, seed=self.seed
        )

    @property
    def _budget(self) -> int:
        return DEFAULT_BUDGET if self.budget is None else self.budget

    def _check_size(self, masker: Masker) -> None:
        active = len(masker.active)
        check_player_count(len(masker.players))
        if not self.is_exact(masker):
            check_budget(self._budget, active)
            return
        check_enumerable(len(masker.players) if self.method == "exact" else active)
        if self.budget is not None and 1 << active > self.budget:
            raise ConceptLensError(
                f"Every mask of {active} players is {1 << active:,} evaluations, over the budget "
                f'of {self.budget:,}. Raise the budget, or use method="sampled".'
            )
