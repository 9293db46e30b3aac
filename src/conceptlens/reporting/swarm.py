"""A beeswarm plot, laid out once for the page and for Matplotlib."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from conceptlens.reporting.figures import LITERAL, Axis, add_key, label, tidy
from conceptlens.reporting.style import PALETTE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From low to high. They darken steadily, and keep clear of the palette's colours for signs.
SHADES = ("#e3b505", "#6fb55a", "#21918c", "#46508f", "#440154")
NO_SHADE = "#8c96a3"
# For a column's categories. Okabe and Ito's colours, which stay apart for the colour-blind.
CATEGORY_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")

_BINS = 80  # Across the axis, so that a bin is about as wide as a dot.
_HALF_HEIGHT = 0.4  # In rows. Under a half, so that neighbouring swarms stay apart.
_WIDEST_STEP = 0.07  # In rows, between piled dots, so that a few of them stay together.


@dataclass(frozen=True, eq=False)
class Swarm:
    """One row of dots. ``heights`` are in rows, within ±0.4 of this one's middle.

    ``categories`` gives the colour of each that has one, from the lowest mean effect up.
    """

    name: str
    effects: np.ndarray
    heights: np.ndarray
    colours: list[str]
    categories: dict[str, str]

    @classmethod
    def of(cls, name: str, rows: pd.DataFrame, axis: Axis) -> Self:
        """Dots of like ``effect`` pile up, coloured by the rank of ``number``, or by ``value``."""
        effects = rows["effect"].to_numpy()
        numbers = rows["number"].to_numpy()
        bins = np.floor(_BINS * (effects - axis.low) / (axis.high - axis.low))
        places = pd.Series(bins).groupby(bins).cumcount().to_numpy()
        levels = (places + 1) // 2 * (-1.0) ** places
        step = min(_HALF_HEIGHT / np.abs(levels).max(initial=1), _WIDEST_STEP)
        ranks = pd.Series(numbers).rank(method="dense") - 1
        shades = (ranks / (ranks.max() or np.nan) * (len(SHADES) - 1)).round()
        colours = [NO_SHADE if np.isnan(shade) else SHADES[int(shade)] for shade in shades]
        categories = _named_categories(rows) if np.isnan(numbers).all() else {}
        if categories:
            colours = [categories.get(value, NO_SHADE) for value in rows["value"]]
        return cls(name, effects, levels * step, colours, categories)


def _named_categories(rows: pd.DataFrame) -> dict[str, str]:
    """Those with the largest total effect."""
    effects = rows[rows["value"] != ""].groupby("value")["effect"]
    named = effects.sum().abs().nlargest(len(CATEGORY_COLOURS)).index
    return dict(zip(effects.mean()[named].sort_values().index, CATEGORY_COLOURS, strict=False))


def is_shaded(swarms: list[Swarm]) -> bool:
    """Whether the colours need a key."""
    return any(colour in SHADES for swarm in swarms for colour in swarm.colours)


def draw_swarms(axes: Axes, swarms: list[Swarm], *, title: str, x: str) -> None:
    """One row for each swarm, from the top down."""
    axes.axvline(0, color=PALETTE["muted"], linewidth=0.8, zorder=0)
    for row, swarm in enumerate(swarms):
        axes.scatter(swarm.effects, row + swarm.heights, 12, swarm.colours, linewidths=0)
        _name_categories(axes, swarm, row)
    if is_shaded(swarms):
        key = {"Low value": SHADES[0], "High value": SHADES[-1], "Other": NO_SHADE}
        marks = [axes.scatter([], [], 20, colour) for colour in key.values()]
        add_key(axes, marks, key, loc="lower right")
    axes.tick_params(axis="y", length=0)
    tidy(axes, title=title, x=x)


def _name_categories(axes: Axes, swarm: Swarm, row: int) -> None:
    """The two outermost, beside the swarm."""
    if len(swarm.categories) < 2:
        return
    lowest, *_, highest = swarm.categories.items()
    sides = (lowest, swarm.effects.min(), -4, "right"), (highest, swarm.effects.max(), 4, "left")
    for (name, colour), end, offset, alignment in sides:
        place: dict[str, Any] = {"textcoords": "offset points", "ha": alignment, "va": "center"}
        place |= LITERAL
        axes.annotate(
            label(name, longest=18), (end, row), (offset, 0), color=colour, fontsize=8, **place
        )
    axes.margins(x=0.15)
