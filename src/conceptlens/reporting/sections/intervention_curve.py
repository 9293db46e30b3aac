"""A bottleneck's accuracy against the number of concepts corrected."""

import numpy as np

from conceptlens.reporting.charts import Axis, Chart, Series
from conceptlens.reporting.figures import Canvas, draw_chart
from conceptlens.reporting.sections import Section
from conceptlens.trainable.bottleneck.results import InterventionCurve


def describe(result: InterventionCurve) -> Section:
    return Section(
        title="Does correcting concepts help?",
        content={"curve": _chart(result)},
        settings={
            "Regime": result.regime,
            "Inputs": result.inputs,
            "Random orders": len(result.random),
        },
    )


def draw(result: InterventionCurve, canvas: Canvas) -> None:
    title = f"Correcting the {result.regime} model"
    draw_chart(canvas.panels(9, 3.6), _chart(result), title=title)


def _chart(result: InterventionCurve) -> Chart:
    counts = np.arange(len(result.uncertain))
    uncertain, random = 100 * result.uncertain, 100 * result.random.mean(axis=0)
    return Chart(
        Axis.linear("Concepts corrected", counts, whole=True),
        Axis.linear("Accuracy, %", [uncertain, random]),
        (
            Series("Most uncertain first", counts, uncertain, "line"),
            Series("Random order", counts, random, "dashed", "muted"),
        ),
    )
