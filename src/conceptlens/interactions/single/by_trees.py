"""Explanations of a tree model's rows from its leaves, with no masks."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.notes import note_assumption
from conceptlens.core.progress import Advance
from conceptlens.games.transform import coalitions_of
from conceptlens.games.trees.game import MOST_TABULATED_PLAYERS, TreeGame
from conceptlens.games.trees.leaves import TooDeep
from conceptlens.inputs.kinds.average import AveragedRow
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.game.averaged_game import AveragedGame
from conceptlens.interactions.game.evaluators.base import Disagreement
from conceptlens.interactions.game.trees import TreeRows
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.fitting import explain_table
from conceptlens.network.network import ModelFailure, Network
from conceptlens.network.oracle import rounding
from conceptlens.network.tasks import Scorer
from conceptlens.readers.inspection import estimator_of
from conceptlens.readers.trees.libraries import has_trees

PATH = "trees"
_GAVE_WAY = PATH, "gave way"
_IS_NO_SUM = PATH, "the score is no sum of leaves"
_ROWS_IN_A_STEP = 4096  # Of the progress bar.


def may_use_trees(network: Network, masker: Masker) -> bool:
    is_tree_model = has_trees(estimator_of(network.bundle.model))
    return is_tree_model and isinstance(masker, AveragedRow) and _GAVE_WAY not in network.plans


def explain_by_trees(
    game: AveragedGame,
    rows: pd.DataFrame | None = None,
    *,
    is_target_given: bool = True,
    may_tabulate: bool = False,
    advance: Advance = lambda steps: None,
    **fit: Any,
) -> list[Explanation] | None:
    """One for each of ``rows``, or for the game's own. None if masks must be run after all.

    Args:
        may_tabulate: whether a score that is no sum of leaves may be worked out for every mask.
        fit: the ``limit`` and the ``seed`` for the concepts.
    """
    plans = game.network.plans
    task = game.scorer.task
    may_tabulate &= (
        len(game.masker.players) <= MOST_TABULATED_PLAYERS and not task.gives_probabilities
    )
    if _IS_NO_SUM in plans and not may_tabulate:
        return None
    try:
        masker = game.masker if rows is None else game.masker.with_rows(rows)
        trees = TreeRows(game.network, masker, task)
        if trees.weights(game.scorer) is not None:
            return _of_sums(game, masker, trees, is_target_given, advance, **fit)
        plans[_IS_NO_SUM] = True
        table = _table(game, trees) if may_tabulate else None
    except ModelFailure:  # One row is at fault, which explaining them one by one will show.
        return None
    except Exception as error:  # A library may store its trees in a form that is not known here.
        plans[_GAVE_WAY] = True
        cause = "they are too deep" if isinstance(error, TooDeep) else "they could not be read"
        cause = str(error) if isinstance(error, Disagreement | NotImplementedError) else cause
        note_assumption(f"The model was run on masked rows, and not read as trees: {cause}.")
        return None
    if table is None:
        return None
    return [replace(explain_table(game, table, **fit), path=PATH, evaluations=trees.passes)]


def _table(game: AveragedGame, trees: TreeRows) -> np.ndarray:
    """The mean score of each coalition of the active players."""
    masker = game.masker
    total = np.zeros(1 << len(masker.players))
    for scores in trees.scores_by_reference_row(game.scorer):
        total += scores
    coalitions = coalitions_of(np.arange(1 << len(masker.active)), len(masker.active))
    return np.asarray(total[coalitions @ (1 << masker.active)] / masker.inputs_a_mask)


def _of_sums(
    game: AveragedGame,
    masker: AveragedRow,
    trees: TreeRows,
    is_target_given: bool,
    advance: Advance,
    *,
    limit: int,
    seed: int,
) -> list[Explanation]:
    matrix = torch.from_numpy(trees.matrix)
    targets = _targets(game.scorer, trees.matrix, is_target_given)
    views = masker.views()
    inert = masker.inert_of_rows()
    found = {}
    for target in np.unique(targets).tolist():
        scorer = game.scorer if game.scorer.target is None else replace(game.scorer, target=target)
        weights = trees.weights(scorer)
        assert weights is not None
        intercept = float(scorer.of_matrix(torch.from_numpy(trees.of_reference)).mean())
        shared: dict[str, Any] = {
            **scorer.about(),
            "against": None if scorer.against is None else scorer.label(scorer.against),
            "players": masker.players,
            "intercept": intercept,
            "evaluations": -(-trees.passes // len(matrix)),
            "method": "exact",
            "path": PATH,
            "baseline": masker.baseline,
            "max_concepts": limit,
            "seed": seed,
        }
        own = np.flatnonzero(targets == target)
        for rows in np.array_split(own, 1 + len(own) // _ROWS_IN_A_STEP):
            shapley = trees.leaves.shapley(trees.turns[rows], weights)
            scores = scorer.of_matrix(matrix[rows]).numpy()
            tolerance = rounding(np.append(scores, intercept), scorer.task.precision)
            if np.abs(intercept + shapley.sum(axis=1) - scores).max() > tolerance:
                raise Disagreement("its outputs are not a sum of its leaves")
            leading = scorer.leading_of_each(matrix[rows])
            for k, row in enumerate(rows.tolist()):
                found[row] = Explanation(
                    game=TreeGame(
                        leaves=trees.leaves,
                        turns=trees.turns[row],
                        weights=weights,
                        shapley=shapley[k],
                        intercept=intercept,
                    ),
                    prediction=float(scores[k]),
                    inert=inert[row],
                    leading=leading[k],
                    view=views[row],
                    **shared,
                )
            advance(len(rows))
    return [found[row] for row in range(len(matrix))]


def _targets(scorer: Scorer, matrix: np.ndarray, is_given: bool) -> np.ndarray:
    """By default each row's likeliest class, other than the one that it is compared with."""
    if is_given or scorer.target is None:
        return np.full(len(matrix), scorer.target or 0)
    return np.where(np.arange(matrix.shape[1]) == scorer.against, -np.inf, matrix).argmax(axis=1)
