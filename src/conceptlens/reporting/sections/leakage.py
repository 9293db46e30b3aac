"""Leakage: the accuracy that concept scores add to the true concepts."""

from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section
from conceptlens.trainable.leakage_result import Leakage


def describe(result: Leakage) -> Section:
    frame = result.to_frame()
    return Section(
        title="Do the scores reveal more than the concepts?",
        content={
            "bars": list(zip(frame["features"][1:], 100 * frame["leakage"][1:], strict=True)),
            "frame": frame,
        },
        settings={
            "Concepts": len(result.names),
            "Examples": len(next(iter(result.correct.values()))),
            "Threshold of hard scores": result.threshold,
            "Folds": result.folds,
        },
    )


def draw(result: Leakage, canvas: Canvas) -> None:
    frame = result.to_frame()[1:]
    gains, margins = 100 * frame["leakage"], 100 * (frame["high"] - frame["leakage"])
    x = "Points of accuracy beyond the true concepts, with 95% intervals"
    draw_bars(canvas.panels(9, 2.2), frame["features"], gains, errors=margins, title="Leakage", x=x)
