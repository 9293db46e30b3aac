"""Values and interaction indices, from dividends or from AND and OR concepts.

Each index is linear in the game, so it is fixed by its weights: what a concept of t players with
effect 1 gives to each group of s of them, in an index up to order k. Other groups get nothing.
A dividend is an AND concept. Weights are exact fractions, since their binomials overflow floats.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import chain, combinations
from math import comb
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.result import Result
from conceptlens.core.seeding import generator
from conceptlens.core.version import versions
from conceptlens.games.attribution.sparse import SparseDividends, numbered
from conceptlens.games.game import Player, positions_of
from conceptlens.games.terms import InteractiveConcept
from conceptlens.games.transform import orders, superset_sums

# Each group is a row of a table and a key of a dictionary, so more would exhaust the memory.
MOST_GROUPS = 1_000_000
# A printed result shows the strongest groups, as many as pandas shows of a long table.
SHOWN_GROUPS = 10

TITLES = {"SII": "Shapley interaction", "STII": "Shapley-Taylor", "FSII": "Faith-Shap"}
# What each of a concept's t players gets of its effect, be it an AND or an OR. Shapley shares it
# equally; for Banzhaf, a player decides it in one context of 2^(t−1).
SHARES: dict[str, Callable[[Any, Any], Any]] = {
    "SV": lambda effect, t: effect / np.maximum(t, 1),
    "BV": lambda effect, t: np.ldexp(effect, 1 - t),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InteractionIndex(Result):
    """A value for each group of 1 to ``order`` players; index it by players: ``r["not", "bad"]``.

    Attributes:
        kind: ``"SII"``, ``"STII"`` or ``"FSII"``.
        groups: ``(m, width)``: each row is a group's positions in ascending order, padded with −1.
            An estimate, or a tree model's index, leaves out groups whose value is zero.
        values: ``(m,)``: the value of each group.
        intercept: the value of the empty coalition.
        fidelity: R² of the concepts behind an estimate; None if the values are exact.
        view: what a report needs to draw the input, if this came from an explanation.
    """

    kind: str
    order: int
    players: tuple[str, ...]
    groups: np.ndarray
    values: np.ndarray
    intercept: float
    fidelity: float | None = None
    view: object = None
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def estimated(self) -> bool:
        """Whether the values come from fitted concepts rather than from exact dividends."""
        return self.fidelity is not None

    def __getitem__(self, players: Player | Iterable[Player]) -> float:
        group = positions_of(players, self.players)
        if not 1 <= len(group) <= self.order:
            remedy = f"Ask for index({self.kind!r}, order={len(group)})."
            raise ConceptLensError(
                f"Order {len(group)} was not computed; this index has orders 1 to {self.order}. "
                f"{remedy if group else 'The value of the empty coalition is .intercept.'}"
            )
        return self._by_group.get(group, 0.0)

    def to_frame(self, *, top: int | None = None) -> pd.DataFrame:
        """The groups, strongest first: ``players``, ``order``, ``value``."""
        rows = np.argsort(-np.abs(self.values), kind="stable")
        rows = rows if top is None else rows[: check_count("top", top)]
        names = [tuple(self.players[k] for k in group) for group in _unpadded(self.groups[rows])]
        sizes = (self.groups[rows] >= 0).sum(axis=1)
        return pd.DataFrame({"players": names, "order": sizes, "value": self.values[rows]})

    def summary(self) -> str:
        name = f"the {TITLES[self.kind]} index up to order {self.order}"
        players, _, value = self.to_frame(top=1).iloc[0]
        finding = f"In {name}, “{' AND '.join(players)}” is strongest, at {value:.3g}."
        if value == 0:
            finding = f"Every value of {name} is zero."
        if self.fidelity is None:
            return finding
        return f"{finding} It is estimated from concepts with fidelity {self.fidelity:.3f} (R²)."

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame(top=SHOWN_GROUPS)

    @cached_property
    def _by_group(self) -> dict[tuple[int, ...], float]:
        return dict(zip(_unpadded(self.groups), self.values.tolist(), strict=True))


def player_values(
    terms: np.ndarray | SparseDividends | Iterable[InteractiveConcept], n: int, kind: str
) -> np.ndarray:
    """Shapley (``"SV"``) or Banzhaf (``"BV"``) values ``(n,)`` of dividends or of concepts."""
    if isinstance(terms, np.ndarray):
        shares = SHARES[kind](terms, orders(n).astype(np.int8))
        return np.array([shares.reshape(-1, 2, 1 << k)[:, 1].sum() for k in range(n)])
    if isinstance(terms, SparseDividends):
        shares = np.repeat(SHARES[kind](terms.values, terms.orders), terms.orders)
        return np.bincount(terms.groups[terms.groups >= 0], shares, n)
    values = np.zeros(n)
    for concept in terms:
        values[list(concept.indices)] += SHARES[kind](concept.effect, len(concept.indices))
    return values


def index_of_dividends(
    dividends: np.ndarray, n: int, kind: str, order: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each size from 1 to ``order``, all groups ``(m, size)`` and their values ``(m,)``."""
    _check_size(_count_groups(n, order), order)
    sizes = orders(n)
    found = []
    for s in range(1, order + 1):
        weights = np.zeros(n + 1)
        weights[s:] = [float(_and_weight(kind, s, t, order)) for t in range(s, n + 1)]
        groups = np.fromiter(chain.from_iterable(combinations(range(n), s)), int).reshape(-1, s)
        # Below its top order Shapley-Taylor is the dividend itself, and needs no transform.
        spread = weights[s + 1 :].any()
        table = superset_sums(dividends * weights[sizes]) if spread else dividends
        found.append((groups, table[(1 << groups).sum(axis=1)]))
    return found


def index_of_sparse(
    dividends: SparseDividends, n: int, kind: str, order: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Like ``index_of_dividends``, but only the groups that lie within some dividend's."""
    orders = dividends.orders
    by_order = {t: np.flatnonzero(orders == t) for t in np.unique(orders).tolist()}
    # Equal groups have an equal sum of these numbers, modulo 2⁶⁴, and no others do.
    numbers = generator(0, "groups").integers(2**63, size=n)
    found: list[tuple[np.ndarray, np.ndarray]] = []
    for s in range(1, min(order, max(by_order, default=0)) + 1):
        weights = {t: float(_and_weight(kind, s, t, order)) for t in by_order if t >= s}
        parts = []
        for t, weight in weights.items():
            if weight or t == s:
                groups = dividends.groups[by_order[t]][:, list(combinations(range(t), s))]
                shares = np.repeat(weight * dividends.values[by_order[t]], comb(t, s))
                parts.append((groups.reshape(-1, s), shares))
        if parts:
            groups, shares = map(np.concatenate, zip(*parts, strict=True))
            same, positions = numbered(numbers[groups].sum(axis=1))
            found.append((groups[positions], np.bincount(same, shares)))
        else:
            found.append((np.empty((0, s), dtype=int), np.empty(0)))
    _check_size(sum(len(values) for _, values in found), order)
    return found


def index_of_concepts(
    concepts: Sequence[InteractiveConcept], n: int, kind: str, order: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Like ``index_of_dividends``, but only the groups that lie within some concept."""
    count = sum(_count_groups(len(concept.indices), order) for concept in concepts)
    _check_size(min(count, _count_groups(n, order)), order)
    found = []
    widest = max((len(each.indices) for each in concepts), default=0)
    for s in range(1, min(order, widest) + 1):
        totals: dict[tuple[int, ...], float] = {}
        for concept in concepts:
            weight = _and_weight if concept.kind == "and" else _or_weight
            t = len(concept.indices)
            if t >= s:
                share = concept.effect * float(weight(kind, s, t, order))
                for group in combinations(concept.indices, s):
                    totals[group] = totals.get(group, 0.0) + share
        found.append((np.array(list(totals)), np.array(list(totals.values()))))
    return found


def _and_weight(kind: str, s: int, t: int, k: int) -> Fraction:
    """SII: Grabisch and Roubens 1999. STII: Sundararajan et al. 2020. FSII: Tsai et al. 2023."""
    if kind == "SII":
        return Fraction(1, t - s + 1)
    if kind == "STII" and s == k:
        return Fraction(1, comb(t, k))
    if kind == "STII" or t <= k:
        return Fraction(s == t)
    scale = Fraction((-1) ** (k - s) * s * comb(k, s), k + s)
    return scale * Fraction(comb(t - 1, k), comb(t + k - 1, k + s))


def _or_weight(kind: str, s: int, t: int, k: int) -> Fraction:
    """The sum of the AND weights over an OR's dividends, which are (−1)^(|T|+1), in closed form."""
    sign = (-1) ** (s + 1)
    if kind == "SII":
        return Fraction(sign, t - s + 1)
    if kind == "STII":
        return Fraction(sign * k, t) if s == k else Fraction(sign)
    # OR(x) = 1 − AND(1 − x), and Faith-Shap's regression treats a mask and its complement alike,
    # so the fit of an OR is that of an AND with 1 − x multiplied out.
    shares = (comb(t - s, u - s) * _and_weight(kind, u, t, k) for u in range(s, min(k, t) + 1))
    return sign * sum(shares, Fraction())


def _count_groups(players: int, order: int) -> int:
    return sum(comb(players, size) for size in range(1, min(order, players) + 1))


def _check_size(groups: int, order: int) -> None:
    if groups > MOST_GROUPS:
        raise ConceptLensError(
            f"An index up to order {order} would have more than {MOST_GROUPS:,} groups of "
            "players, which is the limit. Give a lower order, or group the players."
        )


def _unpadded(groups: np.ndarray) -> list[tuple[int, ...]]:
    return [tuple(k for k in row if k >= 0) for row in groups.tolist()]
