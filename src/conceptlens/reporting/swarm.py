"""A beeswarm plot, laid out once for the page and for Matplotlib."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from conceptlens.reporting.figures import Axis, add_key, tidy
from conceptlens.reporting.style import PALETTE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From low to high. They darken steadily, and keep clear of the palette's colours for signs.
SHADES = ("#e3b505", "#6fb55a", "#21918c", "#46508f", "#440154")
NO_SHADE = "#8c96a3"

_BINS = 80  # Across the axis, so that a bin is about as wide as a dot.
_HALF_HEIGHT = 0.4  # In rows. Under a half, so that neighbouring swarms stay apart.
_WIDEST_STEP = 0.07  # In rows, between piled dots, so that a few of them stay together.


@dataclass(frozen=True, eq=False)
class Swarm:
    """One row of dots. ``heights`` are in rows, within ±0.4 of this one's middle."""

    name: str
    effects: np.ndarray
    heights: np.ndarray
    colours: list[str]

    @classmethod
    def of(cls, name: str, effects: np.ndarray, numbers: np.ndarray, axis: Axis) -> Self:
        """Dots of like effect pile up. Their shade is the rank of their number, if any."""
        bins = np.floor(_BINS * (effects - axis.low) / (axis.high - axis.low))
        places = pd.Series(bins).groupby(bins).cumcount().to_numpy()
        levels = (places + 1) // 2 * (-1.0) ** places
        step = min(_HALF_HEIGHT / np.abs(levels).max(initial=1), _WIDEST_STEP)
        ranks = pd.Series(numbers).rank(method="dense") - 1
        shades = (ranks / (ranks.max() or np.nan) * (len(SHADES) - 1)).round()
        colours = [NO_SHADE if np.isnan(shade) else SHADES[int(shade)] for shade in shades]
        return cls(name, effects, levels * step, colours)


def is_shaded(swarms: list[Swarm]) -> bool:
    """Whether the colours need a key."""
    return any(colour != NO_SHADE for swarm in swarms for colour in swarm.colours)


def draw_swarms(axes: Axes, swarms: list[Swarm], *, title: str, x: str) -> None:
    """One row for each swarm, from the top down."""
    axes.axvline(0, color=PALETTE["muted"], linewidth=0.8, zorder=0)
    for row, swarm in enumerate(swarms):
        axes.scatter(swarm.effects, row + swarm.heights, 12, swarm.colours, linewidths=0)
    if is_shaded(swarms):
        key = {"Low value": SHADES[0], "High value": SHADES[-1], "No number": NO_SHADE}
        marks = [axes.scatter([], [], 20, colour) for colour in key.values()]
        add_key(axes, marks, key, loc="lower right")
    axes.tick_params(axis="y", length=0)
    tidy(axes, title=title, x=x)
