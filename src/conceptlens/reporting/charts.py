"""Charts described once, and drawn by the page's ``chart`` macro or by ``figures.draw_chart``."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import numpy.typing as npt
from matplotlib.ticker import MaxNLocator

from conceptlens.reporting.style import number

_MARGIN = 0.04

# "spread" and "interval" fill the outline that their points make.
Mark = Literal["scatter", "line", "thin", "dashed", "dotted", "joined", "spread", "interval"]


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
        if high - low <= 1e-12 * max(abs(low), abs(high)):
            low, high = low - max(abs(low) / 10, 1), high + max(abs(low) / 10, 1)
        locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1)
        places = np.asarray(locator.tick_values(low, high)).tolist()
        step = float(f"{places[1] - places[0]:.1g}")
        margin = _MARGIN * (high - low)
        low, high = low - margin, high + margin
        tiny = step < 1e-4 and max(abs(low), abs(high)) < 100 * step
        decimals = None if tiny else max(-math.floor(math.log10(step)), 0)
        ticks = [(at, number(at, decimals)) for at in places if low <= at <= high]
        crowded = len(ticks) > 3 and max(len(label) for _, label in ticks) > 5
        return cls(title, low, high, tuple(ticks[:: 2 if crowded else 1]))

    @classmethod
    def logarithmic(cls, title: str, values: npt.ArrayLike) -> Self:
        """An axis of whole decades that holds the positive ``values``."""
        sizes = np.asarray(values, dtype=float)
        low, high = _extent(np.log10(sizes[sizes > 0]))
        first, last = math.floor(low), max(math.ceil(high), math.floor(low) + 1)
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

    x: Axis
    y: Axis
    series: tuple[Series, ...]

    def points(self, series: Series) -> list[tuple[float, float]]:
        """The points of ``series`` that the axes can show."""
        pairs = zip(series.x.tolist(), series.y.tolist(), strict=True)
        return [(x, y) for x, y in pairs if self.x.holds(x) and self.y.holds(y)]


def _extent(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _decade(power: int) -> str:
    return f"{10.0**power:,g}" if -3 <= power <= 4 else f"1e{power}".replace("-", "−")
