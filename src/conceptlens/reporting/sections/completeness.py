"""Completeness beside random directions, and its shares by concept."""

import numpy as np
import pandas as pd

from conceptlens.directions.completeness.result import Completeness, ConceptSHAP
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section

_DRAWN = 12
_LISTED_CLASSES = 30


def describe(result: Completeness | ConceptSHAP) -> Section:
    rows, shares = _rows(result), result if isinstance(result, ConceptSHAP) else None
    return Section(
        title="Which concepts matter most?" if shares else "Are these concepts enough?",
        content={
            "rows": rows,
            "scale": max(abs(value) for _, value, _ in rows),
            "is_shared": shares is not None,
            "by_class": shares and _by_class(shares),
        },
        settings={
            "Layer": result.layer,
            "Inputs": result.inputs,
            "Held out": result.held_out,
            "Accuracy through the concepts": result.accuracy,
            "Model's accuracy": result.model_accuracy if result.against == "labels" else None,
            "Chance": result.chance,
            "Method": shares and shares.method,
            "Coalitions": shares and shares.coalitions,
            "Training steps": result.training_steps,
        },
    )


def draw(result: Completeness | ConceptSHAP, canvas: Canvas) -> None:
    names, values, errors = zip(*_rows(result)[:_DRAWN], strict=True)
    title, x = "Completeness beside random directions", "Completeness"
    if isinstance(result, ConceptSHAP):
        title, x = "ConceptSHAP", f"Share of a completeness of {result.score:.2f}"
    axes = canvas.panels(9, 3.6)
    draw_bars(axes, names, values, errors=errors if any(errors) else None, title=title, x=x)


def _rows(result: Completeness | ConceptSHAP) -> list[tuple[str, float, float]]:
    """A name, a value and a standard error for each bar."""
    if isinstance(result, ConceptSHAP):
        order = np.argsort(-result.values, kind="stable")
        return [
            (result.names[k], float(result.values[k]), float(result.standard_errors[k]))
            for k in order
        ]
    random = enumerate(result.random_scores.tolist(), start=1)
    return [("the concepts", result.score, result.standard_error)] + [
        (f"random set {k}", score, 0.0) for k, score in random
    ]


def _by_class(result: ConceptSHAP) -> pd.DataFrame:
    totals = result.class_values.sum(axis=1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:_LISTED_CLASSES])
    table = pd.DataFrame(result.class_values[shown].round(3), columns=list(result.names))
    table.insert(0, "class", [result.classes[k] for k in shown], allow_duplicates=True)
    return table
