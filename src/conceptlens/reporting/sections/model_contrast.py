"""Each concept's importance in two models."""

import numpy as np

from conceptlens.directions.importance.contrast_result import ModelContrast
from conceptlens.reporting.figures import Canvas, add_key, name_rows, tidy
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import PALETTE, decimals_for

_SHOWN = 24


def describe(result: ModelContrast) -> Section:
    scale = 1.0 if result.tests else float(np.abs(result.contrasts).max())
    contrasts, errors = result.contrasts.ravel(), result.standard_errors.ravel()
    explained = zip(result.models, result.tests, strict=False)
    return Section(
        title="Which model leans more on each concept?",
        content={
            "rows": [(name, contrasts[row], errors[row]) for row, name in _largest(result).items()],
            "scale": scale,
            "decimals": decimals_for(scale),
            "frame": result.to_frame(),
        },
        settings={
            "Importance": _measure(result),
            **{f"Explained in {name}": test.subject for name, test in explained},
            "Inputs": result.importances.shape[-1],
            "Seed": str(result.tests[0].seed) if result.tests else None,
        },
    )


def draw(result: ModelContrast, canvas: Canvas) -> None:
    shown = _largest(result)
    axes = canvas.panels(9, 1.6 + 0.35 * len(shown))
    scores, rows = result.scores.reshape(2, -1)[:, list(shown)], np.arange(len(shown))
    axes.hlines(rows, *scores, color=PALETTE["line"], linewidth=4)
    marks = [
        *axes.plot(scores[0], rows, "o", color=PALETTE["positive"], markersize=9),
        *axes.plot(scores[1], rows, "D", color=PALETTE["negative"], markersize=5),
    ]
    add_key(canvas.figure, marks, result.models, loc="outside upper right", ncols=2)
    name_rows(axes, list(shown.values()))
    tidy(axes, title="Model contrast", x=_measure(result))


def _measure(result: ModelContrast) -> str:
    if not result.tests:
        return "Mean attribution inside the mask"
    counted = {"zero": "0", "half": "0.5"}.get(result.insignificant or "")
    return f"TCAV score, or {counted} if not significant" if counted else "TCAV score"


def _largest(result: ModelContrast) -> dict[int, str]:
    """The largest contrasts by flat position, with their names, in the caller's order."""
    names = [
        f"{concept} at {layer}" if result.tests else concept
        for concept in result.names
        for layer in result.layers
    ]
    order = np.argsort(-np.abs(result.contrasts.ravel()), kind="stable")[:_SHOWN]
    return {row: names[row] for row in sorted(order.tolist())}
