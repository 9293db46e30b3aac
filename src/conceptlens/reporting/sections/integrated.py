"""Integrated conceptual sensitivity: the mean for each concept, and its range over inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from conceptlens.directions.importance.integrated_result import BASELINES, IntegratedSensitivity
from conceptlens.reporting.sections import Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_RANKED = 30


def describe(result: IntegratedSensitivity) -> Section:
    frame = result.to_frame().drop(columns="layer")
    if len(result.local) > 1:
        frame = frame.assign(lowest=result.local.min(axis=0), highest=result.local.max(axis=0))
    return Section(
        title="How much of the score does each concept carry?",
        content={
            "bars": [(result.names[row], result.values[row]) for row in _strongest(result)],
            "frame": frame,
        },
        settings={
            "Model": result.model,
            "Explained": result.subject,
            "Layer": result.layer,
            "Inputs": len(result.local),
            "Baseline": BASELINES[result.baseline],
            "Quadrature points": result.steps,
        },
    )


def draw(result: IntegratedSensitivity, figure: Figure) -> None:
    from conceptlens.reporting.figures import draw_bars, tidy

    rows, errors = _strongest(result), result.standard_errors
    figure.set_size_inches(8, 1.5 + 0.35 * len(rows))
    axes = figure.subplots()
    draw_bars(
        axes,
        [result.names[row] for row in rows],
        result.values[rows].tolist(),
        errors=None if errors is None else errors[rows].tolist(),
    )
    spread = "" if errors is None else ", ± one standard error"
    title = f"Integrated conceptual sensitivity at {result.layer}"
    tidy(axes, title=title, x=f"Part of {result.subject}{spread}")


def _strongest(result: IntegratedSensitivity) -> np.ndarray:
    return np.argsort(-np.abs(result.values), kind="stable")[:_MOST_RANKED]
