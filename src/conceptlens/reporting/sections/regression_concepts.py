"""Regression concept vectors: how well a layer holds each measure, and how the score follows."""

from conceptlens.directions.importance.regression_result import RegressionConcepts
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section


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
            "Layer": result.concepts.layer,
            "Measured examples": result.examples,
            "Inputs": len(result.sensitivities),
        },
    )


def draw(result: RegressionConcepts, canvas: Canvas) -> None:
    names, (title, values) = result.concepts.names, _relevance(result)
    left, right = canvas.panels(9, 1.5 + 0.35 * len(names), 1, 2)
    draw_bars(left, names, values, title=title, x=f"For {result.subject}")
    draw_bars(right, names, [*result.r2], title="Held-out R²", x=f"At {result.concepts.layer}")
    right.tick_params(labelleft=False)


def _relevance(result: RegressionConcepts) -> tuple[str, list[float]]:
    if result.has_br:
        return "Br score", result.br.tolist()
    return "Mean sensitivity", result.to_frame()["sensitivity"].tolist()
