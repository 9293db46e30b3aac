"""Integrated conceptual sensitivity: the mean for each concept, and its range over inputs."""

import numpy as np

from conceptlens.directions.importance.integrated_result import BASELINES, IntegratedSensitivity
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section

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
            "Layer": result.layer,
            "Inputs": len(result.local),
            "Baseline": BASELINES[result.baseline],
            "Quadrature points": result.steps,
            "Seed": None,
        },
    )


def draw(result: IntegratedSensitivity, canvas: Canvas) -> None:
    rows, errors = _strongest(result), result.standard_errors
    draw_bars(
        canvas.panels(8, 1.5 + 0.35 * len(rows)),
        [result.names[row] for row in rows],
        result.values[rows].tolist(),
        errors=None if errors is None else errors[rows].tolist(),
        title=f"Integrated conceptual sensitivity at {result.layer}",
        x=f"Part of {result.subject}{'' if errors is None else ', ± one standard error'}",
    )


def _strongest(result: IntegratedSensitivity) -> np.ndarray:
    return np.argsort(-np.abs(result.values), kind="stable")[:_MOST_RANKED]
