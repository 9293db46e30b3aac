"""The values of an interaction index."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.games.game import Player, player_index
from conceptlens.games.indices import TITLES


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InteractionIndex(Result):
    """A value for each group of 1 to ``order`` players; index it by players: ``r["not", "bad"]``.

    Attributes:
        kind: ``"SII"``, ``"STII"`` or ``"FSII"``.
        groups: ``(m, width)``, each row ascending positions padded with −1. An estimate leaves
            out the groups that lie within no concept, whose value is zero.
        values: ``(m,)``.
        intercept: the value of the empty coalition.
        fidelity: R² of the concepts behind an estimate; None if the values are exact.
    """

    kind: str
    order: int
    players: tuple[str, ...]
    groups: np.ndarray
    values: np.ndarray
    intercept: float
    fidelity: float | None = None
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
        return self.to_frame(top=10)

    @cached_property
    def _by_group(self) -> dict[tuple[int, ...], float]:
        return dict(zip(_unpadded(self.groups), self.values.tolist(), strict=True))


def positions_of(players: Player | Iterable[Player], names: tuple[str, ...]) -> tuple[int, ...]:
    """The ascending positions of one player or of several distinct ones."""
    if isinstance(players, str) or not isinstance(players, Iterable):
        players = [players]
    indices = [player_index(player, names) for player in players]
    if len(set(indices)) < len(indices):
        raise ConceptLensError(f"A player is repeated in {players!r}. Name each one once.")
    return tuple(sorted(indices))


def _unpadded(groups: np.ndarray) -> list[tuple[int, ...]]:
    return [tuple(k for k in row if k >= 0) for row in groups.tolist()]
