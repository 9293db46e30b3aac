"""The same concepts in two models."""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from conceptlens.directions.importance.results.contrast import ModelContrast
from conceptlens.reporting.figures import Bars, add_key, name_rows, panels, tidy
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = 24  # Rows of a figure, as many as read well at its height.
_MARKS = (("o", "positive", 9), ("D", "negative", 5))


def model_contrast(result: ModelContrast) -> Section:
    """Each concept's importance in two models. The largest contrasts, in the caller's order."""
    contrasts = result.contrasts.ravel()
    errors = result.standard_errors.ravel()
    shown = sorted(result._ranked()[:_SHOWN])
    places = list(product(result.names, result.layers))
    names = [" at ".join(places[k]) if result.tests else places[k][0] for k in shown]
    measure = "TCAV score" if result.tests else "Mean attribution inside the mask"
    counted = {"zero": "0", "half": "0.5"}.get(result.insignificant or "")
    if result.tests and counted:
        measure += f", or {counted} if not significant"

    def draw(values: np.ndarray, title: str, x: str, axes: Axes) -> None:
        pairs = values.reshape(2, -1)[:, shown]
        rows = np.arange(len(shown))
        axes.hlines(rows, *pairs, color=PALETTE["line"], linewidth=4)
        marks = [
            axes.plot(own, rows, shape, color=PALETTE[tone], markersize=size)[0]
            for own, (shape, tone, size) in zip(pairs, _MARKS, strict=True)
        ]
        if not axes.figure.legends:
            add_key(axes.figure, marks, result.models, loc="outside upper right", ncols=2)
        name_rows(axes, names)
        tidy(axes, title=title, x=x)

    draws = [partial(draw, result.scores, "Model contrast", measure)]
    effects = []
    if result.tests:
        values = np.array([test.effects.ravel() for test in result.tests])
        passed = np.array([test.significant.ravel() for test in result.tests])
        draws.append(partial(draw, values, "Effects", "Standard deviations from chance"))
        effects = list(zip(names, values.T[shown], passed.T[shown].tolist(), strict=True))
    explained = zip(result.models, result.tests, strict=False)
    return Section(
        title="Which model relies more on each concept?",
        content={
            "bars": Bars("Model contrast scores", names, contrasts[shown], errors[shown]),
            "effects": effects,
            "scale": max((np.abs(pair).max() for _, pair, _ in effects), default=0),
            "level": result.tests[0].level if result.tests else None,
        },
        figure=panels(7 + 2 * len(draws), 1.6 + 0.35 * len(shown), *draws, sharey=True),
        settings={
            "Importance": measure,
            **{f"Explained in {name}": test.subject for name, test in explained},
            "Inputs": result.importances.shape[-1],
            "Seed": str(result.tests[0].seed) if result.tests else None,
        },
        assets=("many.css",),
    )
