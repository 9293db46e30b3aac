"""Regression concept vectors: how well a layer holds each measure, and how the score follows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from conceptlens.directions.importance.regression_result import RegressionConcepts
from conceptlens.reporting.sections import Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def describe(result: RegressionConcepts) -> Section:
    title, values = _relevance(result)
    return Section(
        title="Does the score follow these measures?",
        content={
            "relevance": title,
            "bars": list(zip(result.concepts.names, values, strict=True)),
            "fits": list(zip(result.concepts.names, result.r2.tolist(), strict=True)),
            "frame": result.to_frame(),
        },
        settings={
            "Model": result.model,
            "Explained": result.subject,
            "Layer": result.concepts.layer,
            "Measured examples": result.examples,
            "Inputs": len(result.sensitivities),
            "Seed": str(result.seed),
        },
    )


def draw(result: RegressionConcepts, figure: Figure) -> None:
    from conceptlens.reporting.figures import draw_bars, tidy

    names, (title, values) = result.concepts.names, _relevance(result)
    figure.set_size_inches(9, 1.5 + 0.35 * len(names))
    left, right = figure.subplots(1, 2)
    draw_bars(left, names, values)
    tidy(left, title=title, x=f"For {result.subject}")
    draw_bars(right, names, result.r2.tolist())
    right.tick_params(labelleft=False)
    tidy(right, title="Held-out R²", x=f"At {result.concepts.layer}")


def _relevance(result: RegressionConcepts) -> tuple[str, list[float]]:
    if result.has_br:
        return "Br score", result.br.tolist()
    return "Mean sensitivity", result.to_frame()["sensitivity"].tolist()
