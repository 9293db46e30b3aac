"""From a model's game to its explanation, by every mask or by a sample of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from conceptlens.core.notes import note_assumption, with_notes
from conceptlens.games.attribution.dividends import Interactions, rounding_of
from conceptlens.games.exact.fit import fit_table, tabulate_concepts
from conceptlens.games.sampled.estimate import estimate
from conceptlens.games.terms import InteractiveConcept, r_squared, renumbered
from conceptlens.games.transform import full_and_empty, mobius
from conceptlens.interactions.game.model_game import ModelGame
from conceptlens.interactions.single.answer import answer_parts, note_unlikely
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.network.tasks import Scorer


@with_notes
def explain_table(game: ModelGame, *, limit: int, seed: int) -> Explanation:
    """The exact explanation, from the values of all coalitions."""
    table, scorer = game.finite(game.table())
    names = game.players
    coarse = game.coarse_rounding(table)
    rounding = coarse or rounding_of(table, scorer.task.precision)
    concepts = fit_table(table, names, limit=limit, rounding=rounding)
    _note_others(concepts)
    return _explanation(
        game,
        scorer,
        table[[-1, 0]],
        evaluations=_passes(game, max(len(table), 2)),
        concepts=renumbered(concepts, game.masker.active),
        fidelity=r_squared(table, table[0] + tabulate_concepts(concepts, len(names))),
        active_interactions=Interactions(dividends=mobius(table), players=names, rounding=rounding),
        rounding=coarse,
        answer=answer_parts(game, len(table)),
        method="exact",
        seed=seed,
    )


@with_notes
def explain_sample(game: ModelGame, *, budget: int, limit: int, seed: int) -> Explanation:
    """The explanation from at most ``budget`` masks."""
    values = [game(full_and_empty(len(game.players)))]

    def run(coalitions: np.ndarray) -> np.ndarray:
        values.append(game(coalitions))
        return game.finite(np.concatenate(values))[0]

    found = estimate(run, game.players, budget=budget, limit=limit, seed=seed)
    _note_others(found.concepts)
    scores, scorer = game.finite(np.concatenate(values))
    shapley = np.zeros(len(game.masker.players))
    shapley[game.masker.active] = found.sampling.shapley
    errors = np.zeros(len(game.masker.players))
    errors[game.masker.active] = found.sampling.shapley_errors
    sampling = replace(
        found.sampling,
        coalitions=game.masker.with_inert(found.sampling.coalitions),
        shapley=shapley,
        shapley_errors=errors,
    )
    return _explanation(
        game,
        scorer,
        scores[:2],
        evaluations=_passes(game, len(scores), sampling.coalitions),
        concepts=renumbered(found.concepts, game.masker.active),
        fidelity=found.fidelity,
        active_interactions=None,
        sampling=sampling,
        rounding=game.coarse_rounding(scores),
        answer=answer_parts(game, len(scores)),
        method="sampled",
        seed=seed,
    )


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


def _explanation(game: ModelGame, scorer: Scorer, ends: np.ndarray, **found: Any) -> Explanation:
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
