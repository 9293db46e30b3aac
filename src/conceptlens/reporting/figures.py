"""Bars and charts, described once for the page's macros and for Matplotlib.

This loads no ``Figure``, which is slow to import and which no page needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import numpy.typing as npt
from matplotlib.ticker import MaxNLocator

from conceptlens.core.text import printable
from conceptlens.reporting.style import PALETTE, number, tone

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

# "spread" and "interval" fill the outline that their points make.
Mark = Literal["scatter", "line", "thin", "dashed", "dotted", "joined", "spread", "interval"]

# Pass these wherever users' text is drawn, or a pair of dollar signs would start a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_MARGIN = 0.04  # Of an axis's range, at each end, so that no mark sits on the frame.
_LONGEST_LABEL = 48  # Characters. A longer name would squeeze the data.
_ROUNDING = 1e-12  # Values that differ by this share are one value, with no range to divide.
_MOST_INTERVALS = 6  # Between ticks, as many as a phone has room for.
_FINEST_FIXED_STEP = 1e-4  # Ticks of small numbers in finer steps are written with an exponent.
_LONGEST_TICK = 5  # Characters. Longer labels would touch on a phone, so every other one goes.
_MARKS: dict[str, dict[str, Any]] = {
    "scatter": {"linestyle": "", "marker": "o", "markersize": 3, "alpha": 0.4},
    "line": {},
    "thin": {"linewidth": 1.1},
    "dashed": {"linestyle": "--"},
    "dotted": {"linestyle": ":", "linewidth": 2},
    "spread": {"alpha": 0.1, "linewidth": 0},
    "interval": {"alpha": 0.28, "linewidth": 0},
    "joined": {"marker": "o", "markersize": 4},
}


@dataclass(frozen=True)
class Axis:
    """A range and its labelled ticks."""

    title: str
    low: float
    high: float
    ticks: tuple[tuple[float, str], ...]
    log: bool = False

    @classmethod
    def linear(cls, title: str, values: npt.ArrayLike, *, whole: bool = False) -> Self:
        """An axis that holds the finite ``values``, with few enough ticks for a phone."""
        low, high = _extent(np.asarray(values, dtype=float))
        if high - low <= _ROUNDING * max(abs(low), abs(high)):
            padding = max(abs(low) / 10, 1)
            low -= padding
            high += padding
        locator = MaxNLocator(_MOST_INTERVALS, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1)
        places = np.asarray(locator.tick_values(low, high)).tolist()
        step = float(f"{places[1] - places[0]:.1g}")
        margin = _MARGIN * (high - low)
        low -= margin
        high += margin
        tiny = step < _FINEST_FIXED_STEP and max(abs(low), abs(high)) < 100 * step
        decimals = None if tiny else max(-math.floor(math.log10(step)), 0)
        ticks = [(at, number(at, decimals)) for at in places if low <= at <= high]
        crowded = len(ticks) > 3 and max(len(label) for _, label in ticks) > _LONGEST_TICK
        return cls(title, low, high, tuple(ticks[:: 2 if crowded else 1]))

    @classmethod
    def logarithmic(cls, title: str, values: npt.ArrayLike) -> Self:
        """An axis of whole decades that holds the positive ``values``."""
        sizes = np.asarray(values, dtype=float)
        low, high = _extent(np.log10(sizes[sizes > 0]))
        first = math.floor(low)
        last = max(math.ceil(high), first + 1)
        powers = range(last, first - 1, -math.ceil((last - first) / 5))
        margin = _MARGIN * (last - first)
        ticks = tuple((10.0**power, _decade(power)) for power in reversed(powers))
        return cls(title, 10 ** (first - margin), 10 ** (last + margin), ticks, log=True)

    def share(self, value: float) -> float:
        """How far along the axis ``value`` lies, from 0 to 1."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def holds(self, value: float) -> bool:
        """Whether ``value`` has a place: NaN has none, nor has zero on a logarithmic axis."""
        return self.low <= value <= self.high


@dataclass(frozen=True, eq=False)
class Series:
    """Points ``(x, y)``, their mark, and a ``tone`` of the palette or else a ``colour``.

    A series without a name stays out of the key.
    """

    name: str
    x: np.ndarray
    y: np.ndarray
    mark: Mark
    tone: str = "positive"
    colour: str | None = None


@dataclass(frozen=True)
class Chart:
    """Series on two axes."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]

    def points(self, series: Series) -> list[tuple[float, float]]:
        """The points of ``series`` that the axes can show."""
        pairs = zip(series.x.tolist(), series.y.tolist(), strict=True)
        return [(x, y) for x, y in pairs if self.x.holds(x) and self.y.holds(y)]

    def draw(self, axes: Axes) -> None:
        for series in self.series:
            points = self.points(series)
            if points:
                x, y = zip(*points, strict=True)
                paint = axes.fill if series.mark in ("spread", "interval") else axes.plot
                colour = series.colour or PALETTE[series.tone]
                paint(x, y, color=colour, label=series.name, **_MARKS[series.mark])
        axes.set_xscale("log" if self.x.log else "linear")
        axes.set_yscale("log" if self.y.log else "linear")
        for drawn, axis in ((axes.xaxis, self.x), (axes.yaxis, self.y)):
            drawn.set_ticks([at for at, _ in axis.ticks], [text for _, text in axis.ticks])
        axes.set(xlim=(self.x.low, self.x.high), ylim=(self.y.low, self.y.high))
        axes.minorticks_off()
        axes.grid(color=PALETTE["line"])
        if len(axes.lines) > 1:
            add_key(axes, *axes.get_legend_handles_labels())
        tidy(axes, title=self.title, x=self.x.title, y=self.y.title)


@dataclass(frozen=True, eq=False)
class Bars:
    """Signed horizontal bars. In a figure, names are cut to ``longest`` characters."""

    title: str
    names: Sequence[str]
    values: Sequence[float] | np.ndarray
    errors: Sequence[float] | np.ndarray | None = None
    _: KW_ONLY
    x: str = ""
    longest: int = _LONGEST_LABEL

    def draw(self, axes: Axes) -> None:
        rows = range(len(self.names))
        colours = [PALETTE[tone(value)] for value in self.values]
        bars = axes.barh(rows, self.values, 0.65, xerr=self.errors, color=colours)
        axes.bar_label(bars, [number(v, signed=True) for v in self.values], padding=3, fontsize=9)
        axes.axvline(0, color=PALETTE["muted"], linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(x=0.2)
        name_rows(axes, self.names, longest=self.longest)
        tidy(axes, title=self.title, x=self.x)


def panels(
    width: float, height: float, *draws: Callable[[Axes], None], **options: Any
) -> Callable[[Figure], None]:
    """A figure of this size in inches, with panels side by side. ``options`` go to ``subplots``."""

    def fill(figure: Figure) -> None:
        figure.set_size_inches(width, height)
        row = np.ravel(figure.subplots(1, len(draws), **options))
        for axes, draw in zip(row, draws, strict=True):
            draw(axes)

    return fill


def strips(figure: Figure, width: float, *heights: float) -> list[SubFigure]:
    """One part above another, each with panels of its own."""
    figure.set_size_inches(width, sum(heights))
    return [*figure.subfigures(len(heights), height_ratios=heights, squeeze=False).ravel()]


def strongest(values: npt.ArrayLike, count: int) -> list[int]:
    """The positions of the ``count`` values that are largest in size, in that order."""
    return np.argsort(-np.abs(values), kind="stable")[:count].tolist()


def label(text: str, *, longest: int = _LONGEST_LABEL) -> str:
    """Users' text on one line, short enough to leave room for the data."""
    line = printable(text)
    return line if len(line) <= longest else f"{line[: longest - 1]}…"


def tidy(axes: Axes, *, title: str = "", x: str = "", y: str = "") -> None:
    """Give ``axes`` its titles and the look of the report."""
    axes.set_title(label(title, longest=70), loc="left", fontsize=11, weight="bold", **LITERAL)
    axes.set_xlabel(label(x, longest=70), **LITERAL)
    axes.set_ylabel(label(y), **LITERAL)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(PALETTE["muted"])
    axes.set_axisbelow(True)


def name_rows(axes: Axes, names: Sequence[str], *, longest: int = _LONGEST_LABEL) -> None:
    """Label the rows 0, 1, ... of ``axes`` from the top down."""
    axes.set_yticks(range(len(names)), [label(name, longest=longest) for name in names], **LITERAL)
    axes.set_ylim(max(len(names), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def add_key(
    owner: Axes | Figure | SubFigure, marks: Iterable[Artist], names: Iterable[str], **placing: Any
) -> None:
    """A legend that may hold users' text."""
    key = owner.legend(
        [*marks], [label(name, longest=30) for name in names], **{"frameon": False} | placing
    )
    for text in key.get_texts():
        text.set(**LITERAL)


def _extent(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _decade(power: int) -> str:
    return f"{10.0**power:,g}" if -3 <= power <= 4 else f"1e{power}".replace("-", "−")
