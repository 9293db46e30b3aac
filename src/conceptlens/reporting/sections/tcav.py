"""TCAV: each concept's effect beside what meaningless concepts give."""

import math
from typing import Any

import numpy as np

from conceptlens.directions.tcav.result import ALPHA, TESTS, TCAVResult
from conceptlens.reporting.charts import Axis
from conceptlens.reporting.figures import (
    Canvas,
    name_rows,
    tidy,
)
from conceptlens.reporting.pictures import preview_entry
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import PALETTE, tone

_CONCEPTS_WITH_EXAMPLES = 12
_PANELS_IN_A_ROW = 4
# A phone shows only the first few without scrolling.
_FIRST_COLUMNS = ["concept", "layer", "effect", "q_value", "accuracy", "p_value"]


def describe(result: TCAVResult) -> Section:
    effects, bands, frame = result.effects, _null_bands(result), result.to_frame()
    return Section(
        title="Does the model use these concepts?",
        content={
            "effects": effects,
            "bands": bands,
            "significant": result.significant,
            "axis": _axis(effects, bands),
            "alpha": ALPHA,
            "test": TESTS[result.test],
            "frame": frame[_FIRST_COLUMNS].join(frame.drop(columns=_FIRST_COLUMNS)),
            "examples": _examples(result),
        },
        settings={
            "Inputs": result.sensitivities.shape[-1],
            "CAVs": f"relative, {result.method}" if result.relative else result.method,
            "Random examples": result.random_size or None,
            "Size of the null": result.null.shape[-1],
        },
        assets=("tcav.css",),
    )


def draw(result: TCAVResult, canvas: Canvas) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    figure = canvas.figure
    across = min(len(result.layers), _PANELS_IN_A_ROW)
    down, rows = math.ceil(len(result.layers) / across), np.arange(len(result.names))
    figure.set_size_inches(max(2 + 2.6 * across, 7), 1 + down * (0.7 + 0.35 * len(rows)))
    bands, effects = _null_bands(result), result.effects
    axis = _axis(effects, bands)
    for column, layer in enumerate(result.layers):
        axes = figure.add_subplot(down, across, column + 1, xlim=(axis.low, axis.high))
        low, high = bands[:, column].T
        axes.barh(rows, high - low, 0.5, left=low, color=PALETTE["line"])
        axes.axvline(0, color=PALETTE["muted"], linewidth=0.8)
        colours = [PALETTE[tone(effect)] for effect in effects[:, column]]
        fills = np.where(result.significant[:, column], colours, "white").tolist()
        axes.scatter(effects[:, column], rows, 50, fills, edgecolors=colours, zorder=3)
        name_rows(axes, result.names)
        axes.tick_params(labelleft=column % across == 0)
        tidy(axes, title=layer)
    dot: dict[str, Any] = {"marker": "o", "linestyle": "", "color": PALETTE["ink"]}
    keys = [
        Line2D([], [], label=f"Significant (q ≤ {ALPHA})", **dot),
        Line2D([], [], label="Not significant", markerfacecolor="white", **dot),
        Patch(label="95% of the null", color=PALETTE["line"]),
    ]
    figure.legend(handles=keys, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(axis.title, fontsize=10)


def _axis(effects: np.ndarray, bands: np.ndarray) -> Axis:
    values = np.append(effects, [*bands.ravel(), 0])
    return Axis.linear("Effect, in standard deviations of the null", values)


def _null_bands(result: TCAVResult) -> np.ndarray:
    """``(C, L, 2)``: the middle 95% of each null distribution."""
    return np.moveaxis(np.quantile(result.null_effects, [0.025, 0.975], axis=-1), 0, -1)


def _examples(result: TCAVResult) -> list[dict[str, Any]]:
    """For the strongest concepts: their examples, and the extreme inputs at their best layer."""
    strengths = np.nan_to_num(np.abs(result.effects))
    # Where the rest of the model is linear, all inputs tie and a ranking would be arbitrary.
    spreads = np.ptp(result.sensitivities, axis=-1)
    varies = spreads > 1e-4 * np.abs(result.sensitivities).max(axis=-1)
    galleries = []
    for row in np.argsort(-strengths.max(axis=1), kind="stable")[:_CONCEPTS_WITH_EXAMPLES]:
        column = np.where(varies[row], strengths[row], -1).argmax()
        name, layer = result.names[row], result.layers[column]
        previews = result.input_previews if varies[row, column] else {}
        highest, lowest = (
            [previews[at] for at in positions if at in previews]
            for positions in result.extremes(name, layer)
        )
        size = f" (of {result.sizes[row]:,})" if result.sizes else ""
        strips = {
            f"Examples{size}": result.concept_previews.get(name, ())[:4],
            f"Inputs with the highest sensitivity at {layer}": highest,
            "Inputs with the lowest": lowest,
        }
        shown = {title: list(map(preview_entry, strip)) for title, strip in strips.items() if strip}
        if shown:
            galleries.append({"name": name, "strips": shown})
    return galleries
