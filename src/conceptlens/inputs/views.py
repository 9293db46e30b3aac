"""What a report needs in order to draw the players on the input.

``regions`` gives each element's player, or a negative number for an element of no player.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class TableView:
    """Each player's value, and the value that replaces it, as text."""

    values: tuple[str, ...]
    baselines: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class TextView:
    """The text, and each player's ``(start, end)`` in Unicode code points."""

    text: str
    spans: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class ImageView:
    """``pixels`` and ``baseline`` are uint8 ``(h, w, 3)``; ``regions`` is ``(h, w)``."""

    pixels: np.ndarray
    baseline: np.ndarray
    regions: np.ndarray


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


View = TableView | TextView | ImageView | CloudView | SeriesView
