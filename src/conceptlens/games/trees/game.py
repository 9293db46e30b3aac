"""One row's game in a tree ensemble. Its dividends and concepts are worked out when asked for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from conceptlens.games.attribution.dividends import SALIENT_SHARE, Interactions, rounding_of
from conceptlens.games.attribution.sparse import SparseDividends, bitmasks_of
from conceptlens.games.fitted import Fitted, Roster
from conceptlens.games.sampled.confirming import Holds, Scores
from conceptlens.games.sampled.estimate import estimate
from conceptlens.games.transform import subset_sums
from conceptlens.games.trees.leaves import Leaves

# Up to here the concepts are fitted to all masks within a second or two.
MOST_TABULATED_PLAYERS = 16
_FITTED_MASKS = 4096  # Beyond it, to as many as a model's default budget.


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeGame:
    """v(S) is the mean over the reference of the trees' outputs @ ``weights``, plus a constant.

    Attributes:
        turns: the row's, as ``Leaves`` takes them.
        shapley: ``(n,)``, exact.
    """

    leaves: Leaves
    turns: np.ndarray
    weights: np.ndarray
    shapley: np.ndarray
    intercept: float

    def dividends(self) -> SparseDividends:
        """Those of the groups that are not empty."""
        return next(_dividends_of([self], least_share=0))

    def interactions(self, roster: Roster) -> Interactions:
        """All 2ⁿ dividends of the active players."""
        found = self.dividends()
        places = roster.spread(np.arange(len(roster.active)), others=0)
        table = np.bincount(
            bitmasks_of(found.groups, places), found.values, 1 << len(roster.active)
        )
        table = table.astype(float)
        table[0] = self.intercept
        rounding = rounding_of(subset_sums(table), float(np.finfo(np.float64).eps))
        return Interactions(dividends=table, players=roster.names, rounding=rounding)

    def fitted(self, roster: Roster, *, limit: int, seed: int, holds: Holds | None) -> Fitted:
        if len(roster.active) <= MOST_TABULATED_PLAYERS:
            exact = self.interactions(roster)
            fitted = Fitted.to_table(exact.values, roster, limit=limit, rounding=exact.rounding)
            return replace(fitted, active_interactions=exact)
        dividends = self.dividends()
        scores = Scores(
            lambda masks: self.intercept + dividends.sums(roster.spread(masks, others=True)),
            len(roster.active),
        )
        budget = max(_FITTED_MASKS, len(roster.active))
        found = estimate(
            scores.in_turn(lambda: scores.values),
            roster.names,
            budget=budget,
            limit=limit,
            seed=seed,
        )
        shapley = self.shapley[roster.active]
        if holds is not None:
            scores.confirm_sets(holds, shapley, 2 * budget)
            found = scores.added_to(found, scores.values)
        sampling = replace(found.sampling, shapley=shapley, shapley_errors=np.zeros_like(shapley))
        return Fitted.to_sample(replace(found, sampling=sampling), roster)


def salient_dividends(games: Sequence[TreeGame]) -> list[SparseDividends]:
    """Each game's strongest. Those of one ensemble share most of the work."""
    alike = defaultdict(list)
    for position, game in enumerate(games):
        alike[id(game.leaves), game.weights.tobytes()].append(position)
    found: dict[int, SparseDividends] = {}
    for positions in alike.values():
        some = _dividends_of([games[k] for k in positions], least_share=SALIENT_SHARE)
        found.update(zip(positions, some, strict=True))
    return [found[k] for k in range(len(games))]


def _dividends_of(games: Sequence[TreeGame], *, least_share: float) -> Iterator[SparseDividends]:
    turns = np.array([each.turns for each in games])
    for groups, matrix in games[0].leaves.dividends(turns, games[0].weights):
        for start, end in pairwise(matrix.indptr):
            places = matrix.indices[start:end]
            strengths = np.abs(matrix.data[start:end]) * (groups[places, 0] >= 0)
            is_kept = strengths > least_share * strengths.max(initial=0)
            yield SparseDividends(groups[places[is_kept]], matrix.data[start:end][is_kept])
