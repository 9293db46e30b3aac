"""From a model's game to its explanation, by every mask or by a sample of them."""

from typing import Any

import numpy as np

from conceptlens.core.notes import note_assumption, with_notes
from conceptlens.games.attribution.dividends import rounding_of
from conceptlens.games.fitted import Fitted, Roster
from conceptlens.games.holding import holds, probabilities
from conceptlens.games.sampled.confirming import Scores
from conceptlens.games.sampled.estimate import estimate
from conceptlens.games.sampled.walks import Walks, passes_of_walks
from conceptlens.games.terms import InteractiveConcept
from conceptlens.inputs.views import TextView
from conceptlens.interactions.game.averaged_game import AveragedGame
from conceptlens.interactions.game.model_game import ModelGame
from conceptlens.interactions.single.answer import answer_parts, note_unlikely
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.network.tasks import Scorer

# The search for sets takes a few passes for each source, and leaves the fit at least its tests.
_PASSES_FOR_A_SOURCE = 3
_LEAST_FOR_A_FIT = 20
_BUDGET_IN_SETS = 16  # With other players, the search gets one in this many passes, after the fit.


@with_notes
def explain_table(game: ModelGame, values: np.ndarray, *, limit: int, seed: int) -> Explanation:
    """The exact explanation, from the ``values`` of all coalitions."""
    table, scorer = game.finite(values)
    coarse = game.coarse_rounding(table)
    rounding = coarse or rounding_of(table, scorer.task.precision)
    fit = Fitted.to_table(table, _roster(game), limit=limit, rounding=rounding)
    _note_others(fit.concepts)
    return _explanation(
        game,
        scorer,
        table[[-1, 0]],
        fit=fit,
        evaluations=_passes(game, max(len(table), 2)),
        rounding=coarse,
        answer=answer_parts(game, len(table)),
        method="exact",
        seed=seed,
    )


@with_notes
def explain_sample(game: ModelGame, *, budget: int, limit: int, seed: int) -> Explanation:
    """The explanation from at most ``budget`` masks."""
    n = len(game.players)
    record = Scores(game, n)

    def holding(values: np.ndarray) -> np.ndarray:
        return holds(game.scorer.name, values, *values[:2])

    view = game.masker.view()
    known = None
    kept = 0
    if isinstance(view, TextView) and view.unit and n <= budget // _PASSES_FOR_A_SOURCE:
        # The sets make the headline here, so they go first, and the fit gets their masks too.
        record.confirm_sets(
            holding,
            record.losses(),
            min(budget - _LEAST_FOR_A_FIT, _PASSES_FOR_A_SOURCE * n + _LEAST_FOR_A_FIT),
        )
        known = record.coalitions[2:]
    elif probabilities(game.scorer.name, record.values) is not None:
        kept = budget // _BUDGET_IN_SETS
    run = record.in_turn(lambda: game.finite(record.values)[0])
    found = estimate(run, game.players, budget=budget - kept, limit=limit, seed=seed, known=known)
    if kept:
        record.confirm_sets(holding, found.sampling.shapley, len(record.values) + kept)
    _note_others(found.concepts)
    scores, scorer = game.finite(record.values)
    found = record.added_to(found, scores)
    masks = game.masker.with_inert(found.sampling.coalitions)
    return _explanation(
        game,
        scorer,
        scores[:2],
        fit=Fitted.to_sample(found, _roster(game)),
        evaluations=_passes(game, len(scores), masks),
        rounding=game.coarse_rounding(scores),
        answer=answer_parts(game, len(scores)),
        method="sampled",
        seed=seed,
    )


@with_notes
def explain_walks(game: AveragedGame, *, limit: int, seed: int) -> Explanation:
    """The explanation from a few masks for each reference row. Its concepts are fitted later."""
    sizes = len(game.players), game.masker.inputs_a_mask
    walks = Walks.taken(game.of_pairs, *sizes, seed)
    return _explanation(
        game,
        game.scorer,
        game.ends,
        game=walks,
        max_concepts=limit,
        evaluations=passes_of_walks(*sizes),
        rounding=game.coarse_rounding(walks.scores),
        method="sampled",
        seed=seed,
    )


def _roster(game: ModelGame) -> Roster:
    return Roster(game.masker.players, game.masker.active)


def _passes(game: ModelGame, masks: int, sampled: np.ndarray | None = None) -> int:
    """How many inputs the model ran on; for two towers, how many the two of them did."""
    masker = game.masker
    if masker.first_tower is None or game.path == "plain":
        return masks * masker.inputs_a_mask
    if sampled is None:
        return int(masker.distinct_masks)
    return sum(len(np.unique(half, axis=0)) for half in np.hsplit(sampled, [masker.first_tower]))


def _note_others(concepts: tuple[InteractiveConcept, ...]) -> None:
    for others in (each for each in concepts if each.kind == "others"):
        count = len(others.indices)
        note_assumption(
            f"“The others” is not an interaction: it sums {count} single players that did not fit "
            f"in the list. To list them all, set max_concepts to {len(concepts) + count - 1}."
        )


def _explanation(game: ModelGame, scorer: Scorer, ends: np.ndarray, /, **found: Any) -> Explanation:
    note_unlikely(game)
    return Explanation(
        players=game.masker.players,
        prediction=float(ends[0]),
        intercept=float(ends[1]),
        path=game.path,
        inert=tuple(np.flatnonzero(game.masker.inert).tolist()),
        **scorer.about(),
        against=None if scorer.against is None else scorer.label(scorer.against),
        leading=game.leading,
        baseline=game.masker.baseline,
        view=game.masker.view(),
        **found,
    )
