"""What sections draw with. It loads no ``Figure``, which is slow to import and no page needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conceptlens.core.text import printable
from conceptlens.reporting.charts import Chart
from conceptlens.reporting.style import PALETTE, number, tone

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

# Pass these wherever users' text is drawn, or a pair of dollar signs would start a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_LONGEST_LABEL = 48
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
class Canvas:
    """An empty figure, to be given its size in inches and its panels."""

    figure: Figure

    def panels(self, width: float, height: float, *shape: int, **options: Any) -> Any:
        """One ``Axes``, or an array of the given rows and columns, as ``Figure.subplots`` gives."""
        self.figure.set_size_inches(width, height)
        return self.figure.subplots(*shape, **options)

    def strips(self, width: float, *heights: float) -> list[SubFigure]:
        """One part above another, each with panels of its own."""
        self.figure.set_size_inches(width, sum(heights))
        return [*self.figure.subfigures(len(heights), height_ratios=heights, squeeze=False).ravel()]


def label(text: str, *, most: int = _LONGEST_LABEL) -> str:
    """Users' text on one line, short enough to leave room for the data."""
    line = printable(text)
    return line if len(line) <= most else f"{line[: most - 1]}…"


def tidy(axes: Axes, *, title: str = "", x: str = "", y: str = "") -> None:
    """Give ``axes`` its titles and the look of the report."""
    axes.set_title(label(title, most=70), loc="left", fontsize=11, weight="bold", **LITERAL)
    axes.set_xlabel(label(x, most=70), **LITERAL)
    axes.set_ylabel(label(y), **LITERAL)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(PALETTE["muted"])
    axes.set_axisbelow(True)


def name_rows(axes: Axes, names: Sequence[str], *, most: int = _LONGEST_LABEL) -> None:
    """Label the rows 0, 1, ... of ``axes`` from the top down."""
    axes.set_yticks(range(len(names)), [label(name, most=most) for name in names], **LITERAL)
    axes.set_ylim(max(len(names), 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def add_key(
    owner: Axes | Figure, marks: Iterable[Artist], names: Iterable[str], **placing: Any
) -> None:
    """A legend that may hold users' text."""
    key = owner.legend([*marks], [label(name, most=30) for name in names], frameon=False, **placing)
    for text in key.get_texts():
        text.set(**LITERAL)


def draw_bars(
    axes: Axes,
    names: Sequence[str],
    values: Sequence[float],
    *,
    title: str,
    x: str = "",
    errors: Sequence[float] | None = None,
    most: int = _LONGEST_LABEL,
) -> None:
    """Signed horizontal bars with their values, and names of up to ``most`` characters."""
    bars = axes.barh(
        range(len(values)), values, 0.65, xerr=errors, color=[PALETTE[tone(v)] for v in values]
    )
    axes.bar_label(bars, [number(value, signed=True) for value in values], padding=3, fontsize=9)
    axes.axvline(0, color=PALETTE["muted"], linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.2)
    name_rows(axes, names, most=most)
    tidy(axes, title=title, x=x)


def draw_chart(axes: Axes, chart: Chart, *, title: str) -> None:
    """Draw what the page's ``chart`` macro draws."""
    for series in chart.series:
        if points := chart.points(series):
            x, y = zip(*points, strict=True)
            paint = axes.fill if series.mark in ("spread", "interval") else axes.plot
            colour = series.colour or PALETTE[series.tone]
            paint(x, y, color=colour, label=series.name, **_MARKS[series.mark])
    axes.set_xscale("log" if chart.x.log else "linear")
    axes.set_yscale("log" if chart.y.log else "linear")
    for drawn, axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        drawn.set_ticks([at for at, _ in axis.ticks], [text for _, text in axis.ticks])
    axes.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    axes.minorticks_off()
    axes.grid(color=PALETTE["line"])
    if len(axes.lines) > 1:
        add_key(axes, *axes.get_legend_handles_labels())
    tidy(axes, title=title, x=chart.x.title, y=chart.y.title)
