"""A game's values and indices, as results of this library, of shapiq and of shap."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from conceptlens.core.errors import ConceptLensError, check_choice, check_count, import_extra
from conceptlens.games.attribution import indices
from conceptlens.games.attribution.indices import InteractionIndex
from conceptlens.games.attribution.sparse import SparseDividends
from conceptlens.games.terms import InteractiveConcept
from conceptlens.games.transform import orders


class Decomposition(NamedTuple):
    """A game as exact dividends, or as fitted concepts with their fidelity and cost."""

    intercept: float
    terms: np.ndarray | SparseDividends | tuple[InteractiveConcept, ...]
    fidelity: float | None = None
    evaluations: int | None = None


class Attributions(ABC):
    """The methods shared by every result that decomposes a game."""

    players: tuple[str, ...]
    view: object

    @abstractmethod
    def _decomposition(self) -> Decomposition:
        """The best account of the game that the result holds."""

    def shapley(self) -> np.ndarray:
        """Shapley values ``(n,)``: each effect is shared equally among its players."""
        return indices.player_values(self._decomposition().terms, len(self.players), "SV")

    def banzhaf(self) -> np.ndarray:
        """Banzhaf values ``(n,)``: what a player adds, averaged over all coalitions of the rest."""
        return indices.player_values(self._decomposition().terms, len(self.players), "BV")

    def index(self, kind: str, *, order: int = 2) -> InteractionIndex:
        """An interaction index of the groups of 1 to ``order`` players.

        Args:
            kind: ``"SII"`` (Shapley interaction), ``"STII"`` (Shapley-Taylor) or ``"FSII"``
                (Faith-Shap). With ``order=1`` each is the Shapley value.
        """
        check_choice("index", kind, indices.TITLES)
        game = self._decomposition()
        n = len(self.players)
        order = check_count("order", order)
        if order > n:
            raise ConceptLensError(
                f"order is {order}, which is more than the number of players. Give order up to {n}."
            )
        if order == 1:
            found = []
        elif isinstance(game.terms, np.ndarray):
            found = indices.index_of_dividends(game.terms, n, kind, order)
        elif isinstance(game.terms, SparseDividends):
            found = indices.index_of_sparse(game.terms, n, kind, order)
        else:
            found = indices.index_of_concepts(game.terms, n, kind, order)
        if kind == "SII" or not found:  # A result may know better Shapley values than its terms.
            found[:1] = [(np.arange(n)[:, None], self.shapley())]
        padded = [
            np.pad(groups, ((0, 0), (0, len(found) - groups.shape[1])), constant_values=-1)
            for groups, _ in found
        ]
        return InteractionIndex(
            kind=kind,
            order=order,
            players=self.players,
            groups=np.concatenate(padded, dtype=np.int32),
            values=np.concatenate([values for _, values in found]),
            intercept=game.intercept,
            fidelity=game.fidelity,
            view=self.view,
        )

    def _pair_matrix(self) -> np.ndarray:
        """The Shapley interaction index of every pair, ``(n, n)``, with 0 on the diagonal."""
        matrix = np.zeros((len(self.players),) * 2)
        if len(matrix) > 1:
            found = self.index("SII")
            is_pair = found.groups[:, -1] >= 0 if found.groups.shape[1] == 2 else slice(0)
            matrix[found.groups[is_pair, 0], found.groups[is_pair, -1]] = found.values[is_pair]
        return matrix + matrix.T

    def to_shapiq(self, *, index: str = "FSII", order: int | None = None) -> Any:
        """A ``shapiq.InteractionValues``, in which players are numbered by position.

        Args:
            index: a kind of ``index()``, ``"SV"`` (Shapley values) or ``"BV"`` (Banzhaf values).
            order: the size of the largest groups. By default 2, or 1 for SV, BV or one player.
        """
        check_choice("index", index, (*indices.TITLES, *indices.SHARES))
        n = len(self.players)
        if order is None:
            order = 1 if index in indices.SHARES else min(2, n)
        if check_count("order", order) > 1 and index in indices.SHARES:
            raise ConceptLensError(f"{index} has order 1 only. Leave order out, or give FSII.")
        shapiq = import_extra("shapiq", purpose="to_shapiq")
        game = self._decomposition()
        if index in indices.SHARES:
            values = self.shapley() if index == "SV" else self.banzhaf()
            scores: dict[tuple[int, ...], float] = {(k,): float(values[k]) for k in range(n)}
        else:
            scores = self.index(index, order=order)._by_group
        averaged = index == "BV" or (index == "SII" and order > 1)
        scores = {(): _mean_value(game, n, index) if averaged else game.intercept, **scores}
        return shapiq.InteractionValues(
            np.array(list(scores.values())),
            interaction_lookup={group: row for row, group in enumerate(scores)},
            index=index,
            min_order=0,
            max_order=int(order),
            n_players=n,
            baseline_value=game.intercept,
            estimated=game.fidelity is not None,
            estimation_budget=game.evaluations,
        )

    def to_shap(self) -> Any:
        """The Shapley values as a ``shap.Explanation`` of one sample."""
        return import_extra("shap", purpose="to_shap").Explanation(
            self.shapley(),
            base_values=self._decomposition().intercept,
            feature_names=list(self.players),
        )


def _mean_value(game: Decomposition, n: int, index: str) -> float:
    """BV and SII of the empty group: the mean value over coalitions, or over their sizes."""
    sizes = np.arange(n + 1.0)
    all_present = 0.5**sizes if index == "BV" else 1 / (sizes + 1)
    if isinstance(game.terms, np.ndarray):
        return float(np.bincount(orders(n), game.terms) @ all_present)
    if isinstance(game.terms, SparseDividends):
        return game.intercept + float(game.terms.values @ all_present[game.terms.orders])
    chances = {"and": all_present, "or": 1 - all_present}
    fired = (each.effect * chances[each.kind][len(each.indices)] for each in game.terms)
    return game.intercept + float(sum(fired))
