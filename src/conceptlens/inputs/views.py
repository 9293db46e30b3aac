"""What a report needs in order to draw the players on the input.

``regions`` gives each element's player, or a negative number for an element of no player.
"""

from dataclasses import dataclass

import numpy as np

MEAN = "mean "


@dataclass(frozen=True, eq=False)
class TableView:
    """Each player's value, and the value that replaces it, as text.

    Attributes:
        values: each player's own value.
        baselines: what replaces it. With ``baseline="average"`` this summarises the reference's
            rows, as in ``mean 1078`` or ``most often Private``.
        categories: the positions of the players that are known to be categorical.
        is_averaged: whether real rows stand in, so that no one value is the baseline.
    """

    values: tuple[str, ...]
    baselines: tuple[str, ...]
    categories: tuple[int, ...] = ()
    is_averaged: bool = False

    def worded(self, player: int, name: str) -> str:
        """For example ``capital-gain = 0 (baseline 1078)``, which cannot be read backwards."""
        baseline = "" if self.is_averaged else f" (baseline {self.baselines[player]})"
        return f"{name} = {self.values[player]}{baseline}"

    def _number(self, player: int) -> float:
        """A player's value if it is one quantity, or else NaN."""
        return np.nan if player in self.categories else _parsed(self.values[player])

    def _state(self, player: int) -> str:
        """A category, or whether a quantity is ``high`` or ``low`` beside its baseline."""
        excess = self._number(player) - _parsed(self.baselines[player].removeprefix(MEAN))
        if np.isnan(excess):
            return self.values[player]
        return "high" if excess > 0 else "low"


@dataclass(frozen=True, eq=False)
class TextView:
    """The text, and each player's ``(start, end)`` in Unicode code points.

    Attributes:
        unit: what to call a player that is too long to quote, such as ``source``.
        border: in a pair, where the second text starts.
        roles: in a chat, where each message starts, and its role.
    """

    text: str
    spans: tuple[tuple[int, int], ...]
    unit: str = ""
    border: int | None = None
    roles: tuple[tuple[int, str], ...] = ()

    @property
    def _first_side(self) -> int | None:
        """How many players the first text of a pair has."""
        border = self.border
        return None if border is None else sum(start < border for start, _ in self.spans)


@dataclass(frozen=True, eq=False)
class ImageView:
    """``pixels`` and ``baseline`` are uint8 ``(h, w, 3)``; ``regions`` is ``(h, w)``."""

    pixels: np.ndarray
    baseline: np.ndarray
    regions: np.ndarray


@dataclass(frozen=True, eq=False)
class ImageTextView:
    """The players are the image's regions, and then those of the text."""

    image: ImageView
    text: TextView


@dataclass(frozen=True, eq=False)
class CloudView:
    """``points`` is ``(p, 3)``; ``regions`` is ``(p,)``."""

    points: np.ndarray
    regions: np.ndarray


@dataclass(frozen=True, eq=False)
class SeriesView:
    """``values``, ``baseline`` and ``regions`` are ``(channels, steps)``."""

    values: np.ndarray
    baseline: np.ndarray
    regions: np.ndarray


View = TableView | TextView | ImageView | ImageTextView | CloudView | SeriesView


def _parsed(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan
