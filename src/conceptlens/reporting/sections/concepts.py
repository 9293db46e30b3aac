"""Sets of named concepts: their directions, their tests, and how complete they are."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap

from conceptlens.directions.completeness.result import Completeness, ConceptSHAP
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.tcav.result import POOR_ACCURACY, TESTS, TCAVResult
from conceptlens.interplay.measured import MeasuredConcepts
from conceptlens.reporting.figures import (
    LITERAL,
    Axis,
    Bars,
    label,
    name_rows,
    panels,
    strongest,
    tidy,
)
from conceptlens.reporting.pictures import preview_entry
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE, tone

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# How much is shown, chosen by eye so that a page and a figure stay readable.
_PAIRS = 15
_MOST_NAMED = 40
_DRAWN_SHARES = 12
_LISTED_CLASSES = 30
_CONCEPTS_WITH_EXAMPLES = 12
_EXAMPLES = 4
_PANELS_IN_A_ROW = 4

_MOST_COMPARED = 2000  # The cosines take memory as the square of this.
_LEAST_SPREAD = 1e-4  # Sensitivities that differ by a smaller share are put down to rounding.
# A phone shows only the first few without scrolling.
_FIRST_COLUMNS = ["concept", "layer", "effect", "q_value", "effect_low", "effect_high"]


def concepts(result: Concepts) -> Section:
    """Named directions in a layer, and how alike they are."""
    units = result.directions[:_MOST_COMPARED]
    cosines = units @ units.T
    pairs = np.transpose(np.triu_indices(len(units), k=1))
    closest = pairs[strongest(cosines[*pairs.T], _PAIRS)]
    names = [f"{result.names[a]} · {result.names[b]}" for a, b in closest]
    side = min(4 + 0.2 * len(units), 11)

    def draw(axes: Axes) -> None:
        colours = [PALETTE["negative"], "white", PALETTE["positive"]]
        scale = LinearSegmentedColormap.from_list("signed", colours)
        image = axes.imshow(cosines, scale, vmin=-1, vmax=1)
        axes.figure.colorbar(image, label="Cosine", shrink=0.7)
        if len(units) <= _MOST_NAMED:
            ticks = [label(name, longest=24) for name in result.names]
            axes.set_yticks(range(len(ticks)), ticks, **LITERAL)
            axes.set_xticks(range(len(ticks)), ticks, rotation=45, ha="right", **LITERAL)
        tidy(axes, title=f"Similarity of directions in {result.layer}")

    return Section(
        title="Which directions stand for these concepts?",
        content={
            "compared": len(units),
            "pairs": Bars("The most alike", names, cosines[*closest.T]),
        },
        figure=panels(side + 1.5, side, draw),
        settings={"Concepts": len(result.names)},
    )


def tcav(result: TCAVResult) -> Section:
    """Each concept's effect beside those of random CAVs."""
    effects = result.effects
    frame = result.to_frame()
    # (C, L, 2): the middle 95% of each null distribution.
    bands = np.moveaxis(np.quantile(result.null_effects, [0.025, 0.975], axis=-1), 0, -1)
    intervals = result.effect_intervals
    extent = np.append(effects, [*bands.ravel(), *intervals[np.isfinite(intervals)], 0])
    frame = frame.dropna(axis=1, how="all")
    first = [name for name in _FIRST_COLUMNS if name in frame]
    axis = Axis.linear("Effect, in standard deviations of the null", extent)
    return Section(
        title="Does the model use these concepts?",
        content={
            "effects": effects,
            "bands": bands,
            "intervals": intervals,
            "significant": result.significant,
            "doubts": result._doubts,
            "verdicts": _verdicts(result),
            "axis": axis,
            "test": TESTS[result.test],
            "frame": frame[first].join(frame.drop(columns=first)),
            "examples": _examples(result),
        },
        figure=partial(_draw_effects, result, bands, axis),
        settings={
            "Inputs": result.sensitivities.shape[-1],
            "CAVs": f"relative, {result.method}" if result.relative else result.method,
            "Random examples": result.random_size or None,
            "Given as pairs": ", ".join(result.paired) or None,
            "Size of the null": result.null.shape[-1],
        },
        assets=("tcav.css",),
    )


def measured_concepts(result: MeasuredConcepts) -> Section:
    """TCAV and further measures of the same concepts, side by side."""
    meanings = ["effect: the mean sensitivity, in standard deviations of chance"]
    meanings += [f"{name}: {c.meaning}" for name, c in result._columns.items() if c.meaning]
    frame = result.to_frame().sort_values(
        "layer", key=lambda x: x.map(result.tcav.layers.index), kind="stable"
    )
    names = [f"{row.concept} at {row.layer}" for row in frame.itertuples()]
    titles = {"effect": "TCAV effect"} | {name: c.title for name, c in result._columns.items()}
    columns = [name for name, title in titles.items() if title]

    def draw(column: str, axes: Axes) -> None:
        Bars(titles[column], names, frame[column].tolist()).draw(axes)
        axes.margins(x=0.5)

    size = 2.5 + 2.4 * len(columns), 1.2 + 0.35 * len(names)
    return Section(
        title="How much do these concepts matter?",
        content={"frame": result._shown_frame(), "meanings": meanings},
        figure=panels(*size, *(partial(draw, column) for column in columns), sharey=True),
        settings={"Seed": None},
    )


def completeness(result: Completeness | ConceptSHAP) -> Section:
    """Completeness beside random directions, or its shares by concept."""
    shares = result if isinstance(result, ConceptSHAP) else None
    if isinstance(result, ConceptSHAP):
        title = "ConceptSHAP"
        x = f"Share of a completeness of {result.score:.2f}"
        order = np.argsort(-result.values, kind="stable")
        rows = [(result.names[k], result.values[k], result.standard_errors[k]) for k in order]
    else:
        title = "Completeness beside random directions"
        x = "Completeness"
        rows = [("the concepts", result.score, result.standard_error)]
        rows += [(f"random set {k}", score, 0.0) for k, score in enumerate(result.random_scores, 1)]
    names, values, errors = zip(*rows[:_DRAWN_SHARES], strict=True)
    return Section(
        title="Which concepts matter most?" if shares else "Are these concepts enough?",
        content={
            "bars": Bars(title, *zip(*rows, strict=True)),
            "is_shared": shares is not None,
            "by_class": shares and _by_class(shares),
        },
        figure=panels(
            9, 3.6, Bars(title, names, values, errors if any(errors) else None, x=x).draw
        ),
        settings={
            "Held out": result.held_out,
            "Accuracy through the concepts": result.accuracy,
            "Model's accuracy": result.model_accuracy if result.against == "labels" else None,
            "Chance": result.chance,
            "Method": shares and shares.method,
            "Coalitions": shares and shares.coalitions,
            "Training steps": result.training_steps,
        },
    )


def _by_class(result: ConceptSHAP) -> pd.DataFrame:
    totals = result.class_values.sum(axis=1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:_LISTED_CLASSES])
    table = pd.DataFrame(result.class_values[shown].round(3), columns=list(result.names))
    table.insert(0, "class", [result.classes[k] for k in shown], allow_duplicates=True)
    return table


def _verdicts(result: TCAVResult) -> pd.DataFrame:
    """A row of plain words for each concept, without the questions that were not asked."""
    trusted = result.significant & (result._doubts == "")
    layers = np.array(result.layers)
    effects = result.effects

    def at(words: str, where: np.ndarray) -> list[str]:
        return [f"{words} at {', '.join(layers[where])}"] if where.any() else []

    rows = []
    for k, name in enumerate(result.names):
        moves = at("raises it", trusted[k] & (effects[k] > 0))
        moves += at("lowers it", trusted[k] & (effects[k] < 0))
        moves += at("doubtful", result.significant[k] & ~trusted[k])
        row = {"Concept": name, "Effect on the score": "; ".join(moves) or "not significant"}
        if trusted[k].any() and not np.isnan(result.conditional_q_values[k]).all():
            remains = at("remains", trusted[k] & result._holds_alone[k]) or ["not significant"]
            row["With the others held fixed"] = remains[0]
        if result.present is not None:
            row["In the inputs"] = _presence(result, k, bool(result.present[k]))
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def _presence(result: TCAVResult, k: int, is_present: bool) -> str:
    if result.sizes and not (result.accuracies[k] >= POOR_ACCURACY).any():
        return "cannot tell"
    if is_present:
        return "yes"
    return "hardly" if result.sizes else "no more than at random"


def _draw_effects(result: TCAVResult, bands: np.ndarray, axis: Axis, figure: Figure) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    across = min(len(result.layers), _PANELS_IN_A_ROW)
    down = math.ceil(len(result.layers) / across)
    rows = np.arange(len(result.names))
    figure.set_size_inches(max(2 + 2.6 * across, 7), 1 + down * (0.7 + 0.35 * len(rows)))
    effects = result.effects
    for column, layer in enumerate(result.layers):
        axes = figure.add_subplot(down, across, column + 1, xlim=(axis.low, axis.high))
        low, high = bands[:, column].T
        axes.barh(rows, high - low, 0.5, left=low, color=PALETTE["line"])
        axes.axvline(0, color=PALETTE["muted"], linewidth=0.8)
        colours = [PALETTE[tone(effect)] for effect in effects[:, column]]
        for row, ends in enumerate(result.effect_intervals[:, column]):
            axes.plot(ends, [row, row], color=colours[row], linewidth=1.5)
        fills = np.where(result.significant[:, column], colours, "white").tolist()
        axes.scatter(effects[:, column], rows, 50, fills, edgecolors=colours, zorder=3)
        name_rows(axes, result.names)
        axes.tick_params(labelleft=column % across == 0)
        tidy(axes, title=layer)
    dot: dict[str, Any] = {"marker": "o", "linestyle": "", "color": PALETTE["ink"]}
    keys = [
        Line2D([], [], label=f"Significant (q ≤ {result.level:g})", **dot),
        Line2D([], [], label="Not significant", markerfacecolor="white", **dot),
        Line2D([], [], label="95% interval", color=PALETTE["ink"], linewidth=1.5),
        Patch(label="95% of the null", color=PALETTE["line"]),
    ]
    figure.legend(handles=keys, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(axis.title, fontsize=10)


def _examples(result: TCAVResult) -> list[dict[str, Any]]:
    """For the strongest concepts: their examples, and the extreme inputs at their best layer."""
    strengths = np.nan_to_num(np.abs(result.effects))
    # Where the rest of the model is linear, all inputs tie and a ranking would be arbitrary.
    spreads = np.ptp(result.sensitivities, axis=-1)
    varies = spreads > _LEAST_SPREAD * np.abs(result.sensitivities).max(axis=-1)
    galleries = []
    for row in strongest(strengths.max(axis=1), _CONCEPTS_WITH_EXAMPLES):
        column = np.where(varies[row], strengths[row], -1).argmax()
        name = result.names[row]
        layer = result.layers[column]
        previews = result.input_previews if varies[row, column] else {}
        highest, lowest = (
            [previews[at] for at in positions if at in previews]
            for positions in result.extremes(name, layer)
        )
        size = f" (of {result.sizes[row]:,})" if result.sizes else ""
        strips = {
            f"Examples{size}": result.concept_previews.get(name, ())[:_EXAMPLES],
            f"Inputs with the highest sensitivity at {layer}": highest,
            "Inputs with the lowest": lowest,
        }
        shown = {title: list(map(preview_entry, strip)) for title, strip in strips.items() if strip}
        if shown:
            galleries.append({"name": name, "strips": shown})
    return galleries
