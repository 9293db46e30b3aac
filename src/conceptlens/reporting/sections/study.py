"""A complexity study by checkpoint, or the final models of several studies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from conceptlens.interactions.study.result import FINAL, METRICS, Study, StudyComparison
from conceptlens.reporting import orders
from conceptlens.reporting.figures import Chart, add_key
from conceptlens.reporting.orders import Trace, study_charts
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import PALETTE

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

_NAMED_CHECKPOINTS = 7
# Viridis without its faint yellow: it darkens steadily, so its order survives colour blindness.
_RAMP = np.array([[160, 218, 57], [74, 193, 109], [31, 161, 135], [39, 127, 142], [54, 92, 141]])
_MODEL_COLOURS = (PALETTE["positive"], "#e69f00", "#009e73", "#cc79a7", PALETTE["ink"], "#56b4e9")

_HINTS = {
    "variance": "How much a dividend varies when the input is jittered.",
    "stability": "A dividend’s size over its deviation under noise. "
    "Near 1, it is no larger than its noise.",
    "mean": "The mean size of a dividend. Anything near the floor is rounding error.",
    "consistency": "A dividend’s mean over its deviation among samples of a class. "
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
    orders.INDEPENDENT: (
        "A dividend of order s sums 2ˢ scores, so unrelated noise in them doubles its variance at "
        "each order. Growth parallel to this line does not by itself show fragile concepts."
    ),
    orders.THEOREM: (
        "(1 + σ²/τ²)ˢ − 1, which Liu et al. derive for equally strong concepts that are plain "
        "products of their players. Growth beyond it is not explained by that theorem."
    ),
    orders.FLOOR_SQUARED: (
        "The variance that rounding alone could give. Values near or below it are artefacts."
    ),
}


def study(result: Study | StudyComparison) -> Section:
    studies = result.studies if isinstance(result, StudyComparison) else {"": result}
    traces = _traces(result)
    charts, frame = study_charts(traces), result.to_frame().dropna(axis="columns", how="all")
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
    rows = -(-len(charts) // columns)
    figure.set_size_inches(4.2 * columns, 0.5 + 3.3 * rows)
    shared: dict[str, Artist] = {}
    for place, chart in enumerate(charts, start=1):
        axes = figure.add_subplot(rows, columns, place)
        chart.draw(axes)
        if crowded := axes.get_legend():
            crowded.remove()
        marks = {str(mark.get_label()): mark for mark in (*axes.lines, *axes.patches)}
        marks.pop("", None)
        keyed = {each.name: marks[each.name] for each in chart.series if each.name in marks}
        guides = {key: keyed.pop(key) for key in (orders.FLOOR, *_GUIDES) if key in keyed}
        if guides:
            add_key(axes, guides.values(), guides, fontsize=9)
        shared = shared | {key: mark for key, mark in keyed.items() if key not in shared}
    across = min(len(shared), 2 * columns + 2)
    add_key(figure, shared.values(), shared, loc="outside upper center", ncols=across)


def _traces(result: Study | StudyComparison) -> list[Trace]:
    if isinstance(result, StudyComparison):
        count = len(result.studies)
        colours = _MODEL_COLOURS if count <= len(_MODEL_COLOURS) else _ramp(count)
        return [
            Trace(name, study, -1, colours[k], final=True)
            for k, (name, study) in enumerate(result.studies.items())
        ]
    earlier = result.checkpoints[:-1]
    named, colours = np.linspace(0, len(earlier) - 1, _NAMED_CHECKPOINTS), _ramp(len(earlier))
    traces = [
        Trace(name if k in named.round() else "", result, k, colours[k], final=False)
        for k, name in enumerate(earlier)
    ]
    colour = PALETTE["ink" if earlier else "positive"]
    return [*traces, Trace(FINAL, result, -1, colour, final=True)]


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
            yield orders.TITLES[name][0], why


def _gaps(study: Study, name: str) -> Iterator[str]:
    counts = study.by_order[f"{name} left_out"]
    final, earlier = int(counts[-1].sum()), int(counts[:-1].sum())
    if final or earlier:
        unit = "Pairs of a sample and an order" if name == "similarity" else "Concepts"
        before = f", {earlier:,} over the earlier checkpoints" if earlier else ""
        yield f"{unit} left out: {final:,} in the final model{before}."
    if gaps := np.flatnonzero(np.isnan(study.by_order[name][-1])).tolist():
        yield f"No value at order{'s' * (len(gaps) > 1)} {', '.join(str(k + 1) for k in gaps)}."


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
