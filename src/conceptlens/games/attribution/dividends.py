"""The exact Harsanyi dividends of a game, and what follows from them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import comb
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.games.attribution.exports import Attributions, Decomposition
from conceptlens.games.attribution.indices import SHOWN_GROUPS
from conceptlens.games.game import (
    Game,
    Player,
    check_enumerable,
    check_values,
    player_index,
    player_names,
    positions_of,
)
from conceptlens.games.terms import InteractiveConcept, r_squared
from conceptlens.games.transform import bitmask_of, indices_of, mobius, orders, subset_sums

# The paper's threshold for a salient dividend, as a share of the largest.
SALIENT_SHARE = 0.05


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Interactions(Attributions, Result):
    """The dividends I(S) of all 2ⁿ coalitions; index it by players: ``i["not", "bad"]``.

    Attributes:
        dividends: float64 ``(2ⁿ,)``, indexed by a bitmask in which bit k is player k.
        rounding: the estimated standard deviation of the rounding error in one value of the game.
        view: what a report needs to draw the input, if these came from an explanation.
    """

    dividends: np.ndarray
    players: tuple[str, ...]
    rounding: float = 0.0
    view: object = None
    versions: dict[str, str] = field(default_factory=versions)

    def __getitem__(self, players: Player | Iterable[Player]) -> float:
        return float(self.dividends[bitmask_of(positions_of(players, self.players))])

    @property
    def values(self) -> np.ndarray:
        """The game's values v(T) = Σ_{S ⊆ T} I(S), ``(2ⁿ,)`` (Liu et al., Theorem 1)."""
        return subset_sums(self.dividends)

    def multi_order(self, a: Player, b: Player, m: int) -> float:
        """I^(m)(a, b): the mean interaction of two players over contexts of ``m`` others.

        It is Σ_L C(n−2−l, m−l) / C(n−2, m) · I(L ∪ {a, b}) over l = |L| ≤ m. Appendix G.4 of Liu
        et al. prints C(n−2, m−l), which disagrees with the definition in its appendix F.
        """
        n = len(self.players)
        pair = bitmask_of(player_index(player, self.players) for player in (a, b))
        if pair.bit_count() != 2:
            raise ConceptLensError(f"{a!r} and {b!r} are the same player. Give two different ones.")
        if check_count("m", m, least=0) > n - 2:
            raise ConceptLensError(
                f"m is {m}, which is more than the number of other players. Give m up to {n - 2}."
            )
        holding = np.flatnonzero(np.arange(1 << n, dtype=np.uint32) & pair == pair)
        totals = np.bincount(np.bitwise_count(holding) - 2, self.dividends[holding])
        weights = [comb(n - 2 - size, m - size) / comb(n - 2, m) for size in range(m + 1)]
        return float(totals[: m + 1] @ weights)

    def salient(self, *, threshold: float = SALIENT_SHARE) -> tuple[InteractiveConcept, ...]:
        """The paper's salient set: dividends above ``threshold`` of the largest, strongest first.

        These are raw dividends. On a real network they rarely reproduce the model: see
        ``matching``, and ``explain`` for concepts that do.
        """
        return tuple(
            InteractiveConcept._of(indices_of(mask), "and", self.dividends[mask], self.players)
            for mask in self._strongest(self._count_salient(threshold))
        )

    def sparsity_curve(self) -> np.ndarray:
        """|I(S)| of the non-empty coalitions in descending order (Liu et al., Figure 1b)."""
        return np.sort(np.abs(self.dividends[1:]))[::-1]

    def matching(self, *, counts: Sequence[int] | None = None) -> pd.DataFrame:
        """How well the largest dividends alone reproduce all masked inputs (equation 3).

        Each of ``counts`` is a number of dividends to keep; the default is the size of the salient
        set. There is one row per count, with the columns ``count``, ``rmse``, ``max_error`` and
        ``r2``. I(∅) is always kept.
        """
        if counts is None:
            counts = [self._count_salient(SALIENT_SHARE)]
        values = self.values
        rows = []
        for count in counts:
            kept = np.append(0, self._strongest(check_count("count", count, least=0)))
            truncated = np.zeros_like(self.dividends)
            truncated[kept] = self.dividends[kept]
            matched = subset_sums(truncated)
            error = np.abs(values - matched)
            rmse = np.sqrt(np.mean(error**2))
            rows.append((len(kept) - 1, rmse, error.max(), r_squared(values, matched)))
        return pd.DataFrame(rows, columns=["count", "rmse", "max_error", "r2"])

    def by_order(self) -> pd.DataFrame:
        """One row per order, which is the number of players in a coalition.

        The columns are ``order``, ``count``, ``strength``, ``positive``, ``negative`` and
        ``floor``. ``strength`` is the mean |I(S)|. ``positive`` and ``negative`` are the sums of
        the dividends with that sign. ``floor`` is the strength that rounding alone would give: a
        dividend of order s adds up 2^s values, so it is 2^(s/2)·rounding.
        """
        sizes = orders(len(self.players))
        order = np.arange(1, len(self.players) + 1)
        count = np.bincount(sizes)[1:]
        positive = np.bincount(sizes, np.maximum(self.dividends, 0))[1:]
        negative = np.bincount(sizes, np.minimum(self.dividends, 0))[1:]
        return pd.DataFrame(
            {
                "order": order,
                "count": count,
                "strength": (positive - negative) / count,
                "positive": positive,
                "negative": negative,
                "floor": self.rounding * 2 ** (order / 2),
            }
        )

    def to_frame(self, *, top: int | None = None) -> pd.DataFrame:
        """The non-empty coalitions, strongest first: ``players``, ``order``, ``dividend``."""
        masks = self._strongest(len(self.dividends) if top is None else check_count("top", top))
        return pd.DataFrame(
            {
                "players": [tuple(self.players[k] for k in indices_of(mask)) for mask in masks],
                "order": np.bitwise_count(masks).astype(int),
                "dividend": self.dividends[masks],
            }
        )

    def summary(self) -> str:
        return (
            f"{self._count_salient(SALIENT_SHARE):,} of the {len(self.dividends) - 1:,} dividends "
            f"of {len(self.players)} players are above {SALIENT_SHARE:.0%} of the largest."
        )

    def _decomposition(self) -> Decomposition:
        return Decomposition(float(self.dividends[0]), self.dividends)

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame(top=SHOWN_GROUPS)

    def _count_salient(self, threshold: float) -> int:
        if not 0 <= threshold < 1:
            raise ConceptLensError(f"threshold is {threshold}. Give a share from 0 to below 1.")
        strengths = np.abs(self.dividends[1:])
        return int(np.count_nonzero(strengths > threshold * strengths.max()))

    def _strongest(self, count: int) -> np.ndarray:
        weakness = -np.abs(self.dividends[1:])
        chosen = np.arange(len(weakness))
        if count < len(weakness):
            chosen = np.sort(np.argpartition(weakness, count)[:count])
        return chosen[np.argsort(weakness[chosen], kind="stable")] + 1


def harsanyi(
    game: npt.ArrayLike | Callable[[np.ndarray], npt.ArrayLike],
    *,
    players: int | Sequence[str] | None = None,
    batch_size: int = 4096,
    progress: bool = True,
) -> Interactions:
    """The exact dividends I(S) = Σ_{T ⊆ S} (−1)^{|S|−|T|} v(T), in float64.

    A dividend is what a coalition of players adds beyond all of its smaller coalitions.

    Args:
        game: 2ⁿ values indexed by a bitmask in which bit k is player k, or a function from
            boolean coalitions ``(m, n)`` to values ``(m,)``, or a ``shapiq.Game``. A
            ``shapiq.Game`` is simply called, so a normalised one has I(∅) = 0.
        players: the number of players, or a list of their names. Required if ``game`` is a
            function.

    Examples:
        >>> def game(present):  # "bad" alone is worth -1, and "not" with "bad" adds 3.
        ...     return -1.0 * present[:, 1] + 3.0 * (present[:, 0] & present[:, 1])
        >>> dividends = cl.harsanyi(game, players=["not", "bad"])
        >>> dividends["not"], dividends["bad"], dividends["not", "bad"]
        (0.0, -1.0, 3.0)
        >>> dividends.shapley().tolist()  # The two players share the 3 equally.
        [1.5, 0.5]
    """
    if callable(game):
        if hasattr(game, "n_players") and hasattr(game, "player_name_lookup"):
            players = _players_of_shapiq(game, players)
        if players is None:
            raise ConceptLensError(
                "The game is a function, so its players are unknown. Give players= a count or a "
                "list of names."
            )
        if isinstance(players, int):
            check_enumerable(players)
        names = player_names(players)
        values = Game(names, game).tabulate(batch_size=batch_size, progress=progress)
    else:
        try:
            values = to_numpy(game)
        except ValueError as error:
            raise ConceptLensError(
                "The values are in rows of different lengths. Give a flat array of 2**n values."
            ) from error
        names = _players_of_table(values, players)
        check_values(values)
    precision = np.finfo(values.dtype if values.dtype.kind == "f" else np.float64).eps
    rounding = rounding_of(values, float(precision))
    return Interactions(dividends=mobius(values), players=names, rounding=rounding)


def rounding_of(values: np.ndarray, precision: float) -> float:
    """One unit in the last place of a typical value: the least error that storing it implies."""
    norm = float(np.linalg.norm(values.astype(np.float64, copy=False)))
    return precision * norm / len(values) ** 0.5


def _players_of_shapiq(game: Any, players: int | Sequence[str] | None) -> tuple[str, ...]:
    positions = game.player_name_lookup or {}
    if players is None:
        players = sorted(positions, key=positions.__getitem__) or game.n_players
    return _names_for(game.n_players, players)


def _players_of_table(values: np.ndarray, players: int | Sequence[str] | None) -> tuple[str, ...]:
    if values.ndim != 1 or values.size < 2 or values.size.bit_count() != 1:
        raise ConceptLensError(
            f"The values have shape {values.shape}. "
            "Give a flat array of 2**n values, one for each coalition of n ≥ 1 players."
        )
    n = values.size.bit_length() - 1
    return _names_for(n, n if players is None else players)


def _names_for(n: int, players: int | Sequence[str]) -> tuple[str, ...]:
    names = player_names(players)
    if len(names) != n:
        raise ConceptLensError(
            f"The game has {n} players, not {len(names)}. "
            "Give players= with one distinct name for each, and 2**n values for n players."
        )
    return names
