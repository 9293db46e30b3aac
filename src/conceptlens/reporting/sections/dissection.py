"""DISSECT: each concept's trajectories, and whether the model follows them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from conceptlens.discovery.counterfactual.result import FOLLOWS, Dissection
from conceptlens.reporting.charts import Axis, Chart, Series
from conceptlens.reporting.figures import (
    Canvas,
    draw_bars,
    draw_chart,
    tidy,
)
from conceptlens.reporting.pictures import picture_uri
from conceptlens.reporting.sections import Section

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEATURES = 6
_SHOWN_INPUTS = 3


def describe(result: Dissection) -> Section:
    return Section(
        title="What would lead an input into this class?",
        content={
            "concepts": [_concept(result, k) for k in range(len(result.names))],
            "scale": float(np.abs(result.changes).max()),
            "frame": result.to_frame(),
        },
        settings={
            "Inputs": result.inputs,
            "Held-out trajectories": len(result.rows),
            "Real told from generated": result.detectability,
            "Training steps": result.training_steps,
        },
        assets=("dissection.css",),
        warns=bool((result.error > FOLLOWS).all()),
    )


def draw(result: Dissection, canvas: Canvas) -> None:
    count = len(result.names)
    panels = canvas.panels(9, 3.1 * count, count, 2, squeeze=False, width_ratios=[1.3, 1])
    for k, (left, right) in enumerate(panels):
        if result.pictures is None:
            x = "Mean change, in standard deviations"
            draw_bars(left, *zip(*_changes(result, k), strict=True), title=result.names[k], x=x)
        else:
            _draw_strips(left, result.pictures[:_SHOWN_INPUTS, k], result.reached[:, k])
            tidy(left, title=result.names[k])
        draw_chart(right, _following(result, k), title=f"Influence {result.influence[k]:z.2f}")


def _draw_strips(axes: Axes, strips: np.ndarray, reached: np.ndarray) -> None:
    count, steps, height, width, _ = strips.shape
    for row, step in np.ndindex(count, steps):
        axes.imshow(strips[row, step], extent=(step, step + 0.94, row + 0.78, row))
        axes.text(
            step + 0.47, row + 0.81, f"{reached[row, step]:.2f}", ha="center", va="top", size=8
        )
    axes.set(xlim=(0, steps), ylim=(count, 0), aspect=0.94 / 0.78 * height / width)
    axes.set_axis_off()


def _concept(result: Dissection, k: int) -> dict[str, Any]:
    strips = () if result.pictures is None else result.pictures[:_SHOWN_INPUTS, k]
    return {
        "name": result.names[k],
        "strips": [
            list(zip(map(picture_uri, strip), reached.tolist(), strict=True))
            for strip, reached in zip(strips, result.reached[:, k], strict=False)
        ],
        "changes": _changes(result, k) if result.pictures is None else [],
        "chart": _following(result, k),
    }


def _changes(result: Dissection, k: int) -> list[tuple[str, float]]:
    changes = result.changes[k].ravel()
    largest = np.argsort(-np.abs(changes), kind="stable")[:_FEATURES]
    return [(result.features[at], round(float(changes[at]), 2)) for at in largest]


def _following(result: Dissection, k: int) -> Chart:
    asked, reached = result.requested.mean(axis=0), result.reached[:, k]
    low, high = np.quantile(reached, [0.1, 0.9], axis=0)
    return Chart(
        Axis.linear("Requested probability", [0, 1]),
        Axis.linear("Model’s probability", [0, 1]),
        (
            Series("Middle 80%", np.r_[asked, asked[::-1]], np.r_[low, high[::-1]], "interval"),
            Series("Ideal", asked, asked, "dashed", "muted"),
            Series("Mean", asked, reached.mean(axis=0), "joined"),
        ),
    )
