"""A study by checkpoint, or the final models of several: Figures 1b to 7 of Liu et al. (2023)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from conceptlens.interactions.study.result import FINAL, METRICS, Study, StudyComparison
from conceptlens.reporting.figures import Axis, Chart, Mark, Series, add_key
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

_NAMED_CHECKPOINTS = 7  # As many as a key holds in a row.
_CURVE_POINTS = 80  # Enough for a smooth line, of which there is one for each checkpoint.
# Viridis without its faint yellow: it darkens steadily, so its order survives colour blindness.
_RAMP = np.array([[160, 218, 57], [74, 193, 109], [31, 161, 135], [39, 127, 142], [54, 92, 141]])
_MODEL_COLOURS = (PALETTE["positive"], "#e69f00", "#009e73", "#cc79a7", PALETTE["ink"], "#56b4e9")

_FLOOR = "Rounding floor"
_FLOOR_SQUARED = "Rounding floor²"
_THEOREM = "Theorem 3"
_INDEPENDENT = "Independent noise, 2ˢ"
# For each metric, the title of its chart and of its axis.
_TITLES = {
    "variance": ("Variance under noise", "Variance V"),
    "stability": ("Stability", "Stability E/√V"),
    "mean": ("Strength", "Mean |dividend| E"),
    "consistency": ("Consistency within a class", "Consistency β"),
    "instability": ("Instability under noise", "Instability κ"),
    "similarity": ("Similarity to the final model", "Jaccard similarity"),
    "adversarial": ("Sensitivity to attack", "Sensitivity α"),
}
_HINTS = {
    "variance": "How much a dividend varies when the input is jittered.",
    "stability": "A dividend’s size over its standard deviation under noise. "
    "Near 1, it is no larger than its noise.",
    "mean": "The mean size of a dividend. Anything near the floor is rounding error.",
    "consistency": "A dividend’s mean over its standard deviation among samples of a class. "
    "Higher is more alike.",
    "instability": "How far noise moves a dividend, as a share of its size. Lower is steadier.",
    "similarity": "How closely each checkpoint’s dividends match the final ones. "
    "Higher is learned sooner.",
    "adversarial": "How far the attack moves a dividend, as a share of its size. "
    "Lower is more robust.",
    "sparsity": "Each sample’s dividends from largest to smallest. "
    "A steep fall means that few matter.",
    "histogram": "In a sparse model, nearly all dividends fall in the first bar.",
}
_GUIDES = {
    _INDEPENDENT: (
        "A dividend of order s sums 2ˢ scores, so unrelated noise in them doubles its variance at "
        "each order. Growth parallel to this line does not by itself show fragile concepts."
    ),
    _THEOREM: (
        "(1 + σ²/τ²)ˢ − 1, which Liu et al. derive for equally strong concepts that are plain "
        "products of their players. Growth beyond it is not explained by that theorem."
    ),
    _FLOOR_SQUARED: (
        "The variance that rounding alone could give. Values near or below it are artefacts."
    ),
}


@dataclass(frozen=True)
class _Trace:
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


def study(result: Study | StudyComparison) -> Section:
    studies = result.studies if isinstance(result, StudyComparison) else {"": result}
    traces = _traces(result)
    charts = _charts(traces)
    frame = result.to_frame().dropna(axis="columns", how="all")
    drawn = [series.name for series in charts["variance"].series] if "variance" in charts else []
    compared = isinstance(result, StudyComparison)
    settings = {name: _settings(each) for name, each in studies.items()}
    return Section(
        title="How do simple and complex concepts differ?",
        content={
            "panels": {name: (chart.title, _HINTS[name], chart) for name, chart in charts.items()},
            "guides": {name: text for name, text in _GUIDES.items() if name in drawn},
            "anchor": next((t.name for t in traces if "variance" in t.study.by_order), ""),
            "compared": compared,
            "unnamed": any(not trace.name for trace in traces),
            "left_out": [
                (name, *row)
                for name, s in studies.items()
                for row in _caveats(s, alone=not compared)
            ],
            "final": result._shown_frame(),
            "earlier": frame[frame.checkpoint != FINAL],
        },
        figure=partial(_draw, list(charts.values())),
        settings={
            key: _merged({name: each[key] for name, each in settings.items()})
            for key in next(iter(settings.values()))
        },
        assets=("study.css",),
    )


def _draw(charts: list[Chart], figure: Figure) -> None:
    columns = 2 if len(charts) == 4 else 3
    rows = math.ceil(len(charts) / columns)
    figure.set_size_inches(4.2 * columns, 0.5 + 3.3 * rows)
    shared: dict[str, Artist] = {}
    for place, chart in enumerate(charts, start=1):
        axes = figure.add_subplot(rows, columns, place)
        chart.draw(axes)
        own_key = axes.get_legend()
        if own_key:
            own_key.remove()
        marks = {str(mark.get_label()): mark for mark in (*axes.lines, *axes.patches)}
        marks.pop("", None)
        keyed = {each.name: marks[each.name] for each in chart.series if each.name in marks}
        guides = {key: keyed.pop(key) for key in (_FLOOR, *_GUIDES) if key in keyed}
        if guides:
            add_key(axes, guides.values(), guides, fontsize=9, frameon=True, edgecolor="none")
        shared = shared | {key: mark for key, mark in keyed.items() if key not in shared}
    across = min(len(shared), 2 * columns + 2)
    add_key(figure, shared.values(), shared, loc="outside upper center", ncols=across)


def _traces(result: Study | StudyComparison) -> list[_Trace]:
    if isinstance(result, StudyComparison):
        count = len(result.studies)
        colours = _MODEL_COLOURS if count <= len(_MODEL_COLOURS) else _ramp(count)
        return [
            _Trace(name, study, -1, colours[k], final=True)
            for k, (name, study) in enumerate(result.studies.items())
        ]
    earlier = result.checkpoints[:-1]
    named = np.linspace(0, len(earlier) - 1, _NAMED_CHECKPOINTS)
    colours = _ramp(len(earlier))
    traces = [
        _Trace(name if k in named.round() else "", result, k, colours[k], final=False)
        for k, name in enumerate(earlier)
    ]
    colour = PALETTE["ink" if earlier else "positive"]
    return [*traces, _Trace(FINAL, result, -1, colour, final=True)]


def _ramp(count: int) -> list[str]:
    """Colours from light to dark."""
    places = np.linspace(0, len(_RAMP) - 1, count) if count > 1 else np.ones(count)
    channels = [np.interp(places, range(len(_RAMP)), stops) for stops in _RAMP.T]
    return [f"#{bytes(map(round, colour)).hex()}" for colour in zip(*channels, strict=True)]


def _caveats(study: Study, *, alone: bool) -> Iterator[tuple[str, str]]:
    """Each metric that is missing or incomplete, and why."""
    for name in METRICS:
        if name == "similarity" and not alone:
            continue
        if name in study.omitted:
            why = f"Not measured, because {study.omitted[name]}."
        elif name == "similarity" and len(study.checkpoints) == 1:
            why = "Not drawn, because there is no earlier checkpoint."
        else:
            why = " ".join(_gaps(study, name)) if name in study.by_order else ""
        if why:
            yield _TITLES[name][0], why


def _gaps(study: Study, name: str) -> Iterator[str]:
    counts = study.by_order[f"{name} left_out"]
    final = int(counts[-1].sum())
    earlier = int(counts[:-1].sum())
    if final or earlier:
        unit = "Pairs of a sample and an order" if name == "similarity" else "Concepts"
        before = f", {earlier:,} over the earlier checkpoints" if earlier else ""
        yield f"{unit} left out: {final:,} in the final model{before}."
    gaps = np.flatnonzero(np.isnan(study.by_order[name][-1])).tolist()
    if gaps:
        orders = "orders" if len(gaps) > 1 else "order"
        yield f"No value at {orders} {', '.join(str(k + 1) for k in gaps)}."


def _settings(study: Study) -> dict[str, object]:
    return {
        "Model": study.model,
        "Score": study.score,
        "Samples": study.samples,
        "Players": len(study.players) or f"up to {study.by_order['floor'].shape[1]}",
        "Checkpoints": len(study.checkpoints),
        "Baseline": study.baseline,
        "Noise": f"σ = {study.noise:g}, {study.draws} draws" if study.draws else "none",
        "Attack": study.attack or "none",
        "Seed": str(study.seed),
    }


def _merged(values: dict[str, object]) -> object:
    """A setting once if the studies share it, and otherwise for each."""
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    return "; ".join(f"{name}: {value}" for name, value in values.items())


def _charts(traces: Sequence[_Trace]) -> dict[str, Chart]:
    """A chart for each metric that has a value, and ``"sparsity"`` and ``"histogram"``."""
    charts = {}
    for metric in _TITLES:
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


def _metric_chart(metric: str, traces: Sequence[_Trace]) -> Chart:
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
    title, name = _TITLES[metric]
    ends = [0, 1] if metric == "similarity" else [0]
    y = Axis.logarithmic(name, values) if log else Axis.linear(name, np.append(values, ends))
    series: list[Series] = []
    if spread is not None:
        middle = finals[0].values(metric)
        # Below the mean, a deviation can reach zero, which is endless on a logarithmic axis.
        low = middle if log else np.maximum(middle - spread, 0)
        band = middle, low, middle + spread
        series += _bands(finals[0], "spread", "Concepts’ standard deviation", band, y)
    for trace in finals:
        name = "95% interval" if trace is finals[0] else ""
        series += _bands(trace, "interval", name, _extremes(metric, trace), y)
    series += guides
    for trace in traces:
        series += _lines(trace, trace.values(metric), y)
    orders = max(len(trace.values(metric)) for trace in traces)
    x = Axis.linear("Order (players in a concept)", [0.8, orders + 0.2], whole=True)
    return Chart(title, x, y, series)


def _extremes(metric: str, trace: _Trace) -> list[np.ndarray]:
    """The values, followed for a final model by the ends of their interval."""
    ends = (" low", " high") if trace.final else ()
    return [trace.values(f"{metric}{end}") for end in ("", *ends)]


def _guides(metric: str, traces: Sequence[_Trace]) -> list[Series]:
    """The highest rounding floor; for variance also two laws of growth, from the first trace."""
    if metric not in ("mean", "variance"):
        return []
    floors = [trace.values("floor") for trace in traces]
    floor = np.zeros(max(map(len, floors)))
    for each in floors:
        floor[: len(each)] = np.fmax(floor[: len(each)], each)
    orders = np.arange(1, len(floor) + 1)
    if len(orders) == 1:
        name, level = (_FLOOR, floor) if metric == "mean" else (_FLOOR_SQUARED, floor**2)
        return [Series(name, np.array([0.8, 1.2]), level.repeat(2), "dashed", "muted")]
    if metric == "mean":
        return [Series(_FLOOR, orders, floor, "dashed", "muted")]
    guides = [Series(_FLOOR_SQUARED, orders, floor**2, "dashed", "muted")]
    study = traces[0].study
    start = traces[0].values("variance")[0]
    if start > 0:
        doubling = start * 2.0 ** (orders - 1)
        guides.append(Series(_INDEPENDENT, orders, doubling, "dashed", "negative"))
        if study.tau and study.noise:
            growth = np.expm1(orders * np.log1p((study.noise / study.tau) ** 2))
            guides.append(
                Series(_THEOREM, orders, start * growth / growth[0], "dotted", "negative")
            )
    return guides


def _lines(trace: _Trace, values: np.ndarray, axis: Axis) -> Iterator[Series]:
    """The line breaks at an order without a value, rather than suggest one."""
    for k, run in enumerate(_runs(np.array([axis.holds(value) for value in values]))):
        line = _line(trace, run + 1, values[run], dots=trace.final or len(run) == 1)
        yield replace(line, name="") if k else line


def _line(trace: _Trace, x: np.ndarray, y: np.ndarray, *, dots: bool = False) -> Series:
    mark: Mark = "line" if trace.final else "thin"
    if dots:
        mark = "joined"
    return Series(trace.name, x, y, mark, colour=trace.colour)


def _bands(
    trace: _Trace, mark: Mark, name: str, rows: Sequence[np.ndarray], axis: Axis
) -> Iterator[Series]:
    middle, low, high = rows
    if not np.any(high > low):
        return
    for k, run in enumerate(_runs(np.isfinite(low + high + middle))):
        x = run + 1.0
        if len(run) == 1:
            x = x + np.array([-0.1, 0.1])
            run = run.repeat(2)
        outline = np.append(low[run], high[run][::-1]).clip(axis.low, axis.high)
        yield Series("" if k else name, np.append(x, x[::-1]), outline, mark, colour=trace.colour)


def _runs(present: np.ndarray) -> list[np.ndarray]:
    """The indices of each unbroken stretch of True."""
    indices = np.flatnonzero(present)
    return np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(indices) else []


def _sparsity_chart(traces: Sequence[_Trace]) -> Chart:
    series = []
    for trace in traces:
        curve = trace.study.curve[trace.row]
        # The curve bends in its first few ranks, so they are all kept.
        ranks = np.unique(np.geomspace(1, len(curve), _CURVE_POINTS).round().astype(int))
        series.append(_line(trace, 100 * ranks / len(curve), curve[ranks - 1], dots=len(curve) < 2))
    x = Axis.linear("Rank (% of all dividends)", [0, 100])
    return Chart("Sparsity", x, Axis.linear("|dividend| / largest", [0, 1]), series)


def _histogram(traces: Sequence[_Trace]) -> Chart:
    series = []
    for trace in traces:
        shares = 100 * trace.study.histogram[trace.row]
        x = np.linspace(0, 1, len(shares) + 1).repeat(2)
        y = np.pad(shares.repeat(2), 1)
        series += [Series("", x, y, "spread", colour=trace.colour), _line(trace, x, y)]
    heights = Axis.linear("Dividends (%)", np.concatenate([each.y for each in series]))
    sizes = Axis.linear("|dividend| / largest", [0, 1])
    return Chart("Sizes of the dividends", sizes, heights, series)
