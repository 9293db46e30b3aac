"""The options of ``explain``, checked once, and the steps that answer them for one input."""

from dataclasses import dataclass, replace
from typing import Any, Self, cast

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import with_notes
from conceptlens.core.progress import Advance, announce
from conceptlens.games.game import check_enumerable
from conceptlens.games.sampled.estimate import SMALLEST_BUDGET, check_budget
from conceptlens.games.sampled.walks import passes_of_walks
from conceptlens.inputs.kinds import masker_of
from conceptlens.inputs.kinds.average import AveragedRow, default_baseline
from conceptlens.inputs.kinds.base import DEFAULT_BUDGET, Masker, Masking, check_player_count
from conceptlens.interactions.game.averaged_game import AveragedGame, InfiniteAverage, game_of
from conceptlens.interactions.game.evaluators import PATHS
from conceptlens.interactions.game.model_game import CHECKS, ModelGame
from conceptlens.interactions.single.by_trees import explain_by_trees, may_use_trees
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.fitting import explain_sample, explain_table, explain_walks
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target, check_score

# Masks that repeat an input cost the model nothing, but the fit must still read them all. This
# judgement keeps that to eight times the default budget.
_MOST_REPEATING_MASKS = 2**15
# Two towers give each pair of masks for one dot product, so only the fit's table limits them: 8 MB.
_MOST_PAIRED_MASKS = 2**20
# Up to this many passes in a call, each mask is run on every reference row. It is what the default
# budget takes for one input with the largest reference.
_MOST_AVERAGED_PASSES = 2**22


def announce_calls(network: Network, calls: int, *, progress: bool) -> None:
    """What a server will be asked is said even with no progress, since it may cost money."""
    if network.is_served or progress:
        announce(f"This makes at most {calls:,} calls to {network.bundle.name}, and any retries.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Options(Masking):
    """See ``explain`` for the fields.

    Attributes:
        inputs: how many the call explains, if it may sample the reference's rows with the masks.
    """

    target: Target | None = None
    against: Target | None = None
    score: Score | None = None
    method: str = "auto"
    max_concepts: int = 30
    budget: int | None = None
    path: str = "auto"
    inputs: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("auto", "exact", "sampled"))
        check_choice("path", self.path, PATHS)
        check_count("max_concepts", self.max_concepts)
        check_count("budget", DEFAULT_BUDGET if self.budget is None else self.budget)
        check_count("seed", self.seed, least=0)
        check_score(self.score or "log_odds")

    def masker(self, network: Network, x: Any) -> Masker:
        """The masker of ``x``. Options that cannot be answered for it are refused here."""
        masker = masker_of(x, network, self)
        if not self.reads_trees(network, masker):
            self._check_size(masker)
        return masker

    def for_inputs(self, network: Network, first: Any, count: int) -> Self:
        """With the default baseline settled, for a call on ``count`` inputs like ``first``."""
        return replace(self, baseline=default_baseline(first, network, self), inputs=count)

    def reads_trees(self, network: Network, masker: Masker) -> bool:
        """Whether the model's leaves are tried before any mask is run."""
        return self.path != "plain" and self.method != "sampled" and may_use_trees(network, masker)

    def takes_walks(self, masker: Masker) -> bool:
        """Whether each reference row gets a few masks of its own, since all would be slow."""
        if not isinstance(masker, AveragedRow) or self.budget is not None or self.method == "exact":
            return False
        passes = masker.inputs_a_mask * self._masks(masker)
        walked = passes_of_walks(len(masker.active), masker.inputs_a_mask)
        return self.inputs * passes > _MOST_AVERAGED_PASSES and walked < passes

    def is_exact(self, masker: Masker) -> bool:
        """Whether every mask is scored."""
        masks = 1 << len(masker.active)
        budget = self._budget(masker)
        if self.method == "sampled":  # Too few masks leave none over to test a fit on.
            return masks < SMALLEST_BUDGET and masks <= budget
        if self.method == "auto" and self._runs_towers(masker) and masks <= _MOST_PAIRED_MASKS:
            return masker.distinct_masks <= (self.budget or DEFAULT_BUDGET) or masks <= budget
        if self.method == "auto" and self.budget is None and masks <= _MOST_REPEATING_MASKS:
            return (masker.distinct_masks if masker.first_tower is None else masks) <= budget
        return self.method == "exact" or masks <= budget

    def cost(self, masker: Masker) -> int:
        """The most masked inputs that will be scored, each counted once for all reference rows."""
        if self.takes_walks(masker):
            return passes_of_walks(len(masker.active), masker.inputs_a_mask) // masker.inputs_a_mask
        return self._masks(masker)

    def _masks(self, masker: Masker) -> int:
        masks = 1 << len(masker.active)
        return masks if self.is_exact(masker) else min(masks, self._budget(masker))

    def for_cache_keys(self) -> Self:
        """Without what is known to change no mask's score, or is in the masker's own key.

        Any other option counts, so a new one can never be given another's scores by oversight.
        """
        without_masking = replace(self, players=None, baseline=None, reference=None)
        return replace(without_masking, method="auto", budget=None, max_concepts=1, inputs=0)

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
        fit: dict[str, Any] = {"limit": self.max_concepts, "seed": self.seed}
        takes_walks = self.takes_walks(game.masker)
        if isinstance(game, AveragedGame) and self.reads_trees(game.network, game.masker):
            found = explain_by_trees(game, may_tabulate=not takes_walks, **fit)
            if found is not None:
                return found[0]
        if isinstance(game, AveragedGame) and takes_walks:
            return explain_walks(game, **fit)
        if self.is_exact(game.masker):
            return explain_table(game, game.table(), **fit)
        return explain_sample(game, budget=self._budget(game.masker) - CHECKS, **fit)

    def _budget(self, masker: Masker) -> int:
        return masker.budget if self.budget is None else self.budget

    def _runs_towers(self, masker: Masker) -> bool:
        return masker.first_tower is not None and self.path != "plain"

    def _check_size(self, masker: Masker) -> None:
        active = len(masker.active)
        check_player_count(len(masker.players))
        if not self.is_exact(masker):
            check_budget(self._budget(masker), active)
            return
        check_enumerable(len(masker.players) if self.method == "exact" else active)
        passes = masker.distinct_masks if self._runs_towers(masker) else 1 << active
        if self.budget is not None and min(passes, 1 << active) > self.budget:
            raise ConceptLensError(
                f"Running every mask of {active} players takes {passes:,.0f} evaluations, over the "
                f'budget of {self.budget:,}. Raise the budget, or use method="sampled".'
            )
