"""The charts of a complexity study: Figures 1b and 2 to 7 of Liu et al. (2023)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conceptlens.interactions.study.result import Study
from conceptlens.reporting.figures import Axis, Chart, Mark, Series

FLOOR, FLOOR_SQUARED = "Rounding floor", "Rounding floor²"
THEOREM, INDEPENDENT = "Theorem 3", "Independent noise, 2ˢ"
# For each metric, the title of its chart and of its axis.
TITLES = {
    "variance": ("Variance under noise", "Variance V"),
    "stability": ("Stability", "Stability E/√V"),
    "mean": ("Strength", "Mean |dividend| E"),
    "consistency": ("Consistency within a class", "Consistency β"),
    "instability": ("Instability under noise", "Instability κ"),
    "similarity": ("Similarity to the final model", "Jaccard similarity"),
    "adversarial": ("Sensitivity to attack", "Sensitivity A"),
}

_CURVE_POINTS = 80


@dataclass(frozen=True)
class Trace:
    """One checkpoint of a study, as a line in every chart.

    Attributes:
        name: its entry in the key, or nothing to leave it out of a crowded one.
        final: whether it is a finished model, which is drawn in full and with its interval.
    """

    name: str
    study: Study
    row: int
    colour: str
    final: bool

    def values(self, key: str) -> np.ndarray:
        return np.asarray(self.study.by_order[key][self.row])


def study_charts(traces: Sequence[Trace]) -> dict[str, Chart]:
    """A chart for each metric that has a value, and ``"sparsity"`` and ``"histogram"``."""
    charts = {}
    for metric in TITLES:
        # A final model's similarity to itself says nothing.
        shown = [
            trace
            for trace in traces
            if metric in trace.study.by_order
            and np.isfinite(trace.values(metric)).any()
            and not (metric == "similarity" and trace.final)
        ]
        if shown:
            charts[metric] = _metric_chart(metric, shown)
    finals = [trace for trace in traces if trace.final]
    return charts | {"sparsity": _sparsity_chart(traces), "histogram": _histogram(finals)}


def _metric_chart(metric: str, traces: Sequence[Trace]) -> Chart:
    finals = [trace for trace in traces if trace.final]
    guides = _guides(metric, finals or traces)
    values = np.concatenate([part for trace in traces for part in _extremes(metric, trace)])
    log = metric in ("mean", "variance") and bool(np.any(values > 0))
    spread = finals[0].values(f"{metric} spread") if len(finals) == 1 else None
    if spread is not None:
        # A few concepts with tiny denominators must not flatten the lines.
        reach = np.minimum(finals[0].values(metric) + spread, 2 * np.nanmax(values))
        values = np.append(values, reach)
    values = np.concatenate([values, *(guide.y for guide in guides)])
    title, name = TITLES[metric]
    ends = [0, metric == "similarity"]
    y = Axis.logarithmic(name, values) if log else Axis.linear(name, np.append(values, ends))
    series: list[Series] = []
    if spread is not None:
        middle = finals[0].values(metric)
        # Below the mean, a deviation can reach zero, which is endless on a logarithmic axis.
        low = middle if log else np.maximum(middle - spread, 0)
        band = middle, low, middle + spread
        series += _bands(finals[0], "spread", "Spread over concepts", band, y)
    for trace in finals:
        name = "95% interval" if trace is finals[0] else ""
        series += _bands(trace, "interval", name, _extremes(metric, trace), y)
    series += guides
    for trace in traces:
        series += _lines(trace, trace.values(metric), y)
    orders = max(len(trace.values(metric)) for trace in traces)
    x = Axis.linear("Order (players in a concept)", [0.8, orders + 0.2], whole=True)
    return Chart(title, x, y, series)


def _extremes(metric: str, trace: Trace) -> list[np.ndarray]:
    """The values, followed for a final model by the ends of their interval."""
    ends = (" low", " high") if trace.final else ()
    return [trace.values(f"{metric}{end}") for end in ("", *ends)]


def _guides(metric: str, traces: Sequence[Trace]) -> list[Series]:
    """The highest rounding floor; for variance also two laws of growth, from the first trace."""
    if metric not in ("mean", "variance"):
        return []
    floors = [trace.values("floor") for trace in traces]
    floor = np.zeros(max(map(len, floors)))
    for each in floors:
        floor[: len(each)] = np.fmax(floor[: len(each)], each)
    orders = np.arange(1, len(floor) + 1)
    if len(orders) == 1:
        name, level = (FLOOR, floor) if metric == "mean" else (FLOOR_SQUARED, floor**2)
        return [Series(name, np.array([0.8, 1.2]), level.repeat(2), "dashed", "muted")]
    if metric == "mean":
        return [Series(FLOOR, orders, floor, "dashed", "muted")]
    guides = [Series(FLOOR_SQUARED, orders, floor**2, "dashed", "muted")]
    study, start = traces[0].study, traces[0].values("variance")[0]
    if start > 0:
        doubling = start * 2.0 ** (orders - 1)
        guides.append(Series(INDEPENDENT, orders, doubling, "dashed", "negative"))
        if study.tau and study.noise:
            growth = np.expm1(orders * np.log1p((study.noise / study.tau) ** 2))
            guides.append(Series(THEOREM, orders, start * growth / growth[0], "dotted", "negative"))
    return guides


def _lines(trace: Trace, values: np.ndarray, axis: Axis) -> Iterator[Series]:
    """The line breaks at an order without a value, rather than suggest one."""
    for k, run in enumerate(_runs(np.array([axis.holds(value) for value in values]))):
        line = _line(trace, run + 1, values[run], dots=trace.final or len(run) == 1)
        yield replace(line, name="") if k else line


def _line(trace: Trace, x: np.ndarray, y: np.ndarray, *, dots: bool = False) -> Series:
    mark: Mark = "joined" if dots else "line" if trace.final else "thin"
    return Series(trace.name, x, y, mark, colour=trace.colour)


def _bands(
    trace: Trace, mark: Mark, name: str, rows: Sequence[np.ndarray], axis: Axis
) -> Iterator[Series]:
    middle, low, high = rows
    if not np.any(high > low):
        return
    for k, run in enumerate(_runs(np.isfinite(low + high + middle))):
        x = run + 1.0
        if len(run) == 1:
            x, run = x + np.array([-0.1, 0.1]), run.repeat(2)
        outline = np.append(low[run], high[run][::-1]).clip(axis.low, axis.high)
        yield Series("" if k else name, np.append(x, x[::-1]), outline, mark, colour=trace.colour)


def _runs(present: np.ndarray) -> list[np.ndarray]:
    """The indices of each unbroken stretch of True."""
    indices = np.flatnonzero(present)
    return np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(indices) else []


def _sparsity_chart(traces: Sequence[Trace]) -> Chart:
    series = []
    for trace in traces:
        curve = trace.study.curve[trace.row]
        # The curve bends in its first few ranks, so they are all kept.
        ranks = np.unique(np.geomspace(1, len(curve), _CURVE_POINTS).round().astype(int))
        series.append(_line(trace, 100 * ranks / len(curve), curve[ranks - 1], dots=len(curve) < 2))
    x = Axis.linear("Rank (% of all dividends)", [0, 100])
    return Chart("Sparsity", x, Axis.linear("|dividend| / largest", [0, 1]), series)


def _histogram(traces: Sequence[Trace]) -> Chart:
    series = []
    for trace in traces:
        shares = 100 * trace.study.histogram[trace.row]
        x, y = np.linspace(0, 1, len(shares) + 1).repeat(2), np.pad(shares.repeat(2), 1)
        series += [Series("", x, y, "spread", colour=trace.colour), _line(trace, x, y)]
    heights = Axis.linear("Dividends (%)", np.concatenate([each.y for each in series]))
    sizes = Axis.linear("|dividend| / largest", [0, 1])
    return Chart("Sizes of the dividends", sizes, heights, series)
