"""Concept bottlenecks: a prediction, the gain from corrections, and leakage."""

from typing import Any

import numpy as np

from conceptlens.core.text import printable
from conceptlens.reporting.figures import Axis, Bars, Chart, Series, panels
from conceptlens.reporting.pictures import preview_entry
from conceptlens.reporting.sections.base import Section
from conceptlens.trainable.bottleneck.results import BottleneckPrediction, InterventionCurve
from conceptlens.trainable.bottleneck.vocabulary import Vocabulary
from conceptlens.trainable.leakage_result import Leakage

# How much is shown, chosen by eye so that a page and a figure stay readable.
_CLASSES_SHOWN = 5
_CONCEPTS_DRAWN = 12


def bottleneck_prediction(result: BottleneckPrediction) -> Section:
    """One prediction, whose concepts the reader can correct."""
    vocabulary = Vocabulary(result.concepts)
    frame = result.to_frame()
    frame["options"] = vocabulary.options
    frame["start"] = [units.start for units in vocabulary.units]
    frame["size"] = [units.stop - units.start for units in vocabulary.units]
    order = np.argsort(-result.logits, kind="stable")[:_CLASSES_SHOWN]
    likeliest = [result.classes[k] for k in order]
    classes = Bars("Classes", likeliest, result.probabilities[order], x="Probability", longest=20)
    column = "probability"
    x = "Probability"
    if result.weight is not None:
        column = "effect"
        x = f"Part of the gap in logits to {likeliest[1]}"
    drawn = frame.dropna(subset=column).sort_values(column, key=abs, ascending=False)
    names = (drawn["concept"] + ": " + drawn["predicted"])[:_CONCEPTS_DRAWN]
    concepts = Bars("Concepts", names, drawn[column][:_CONCEPTS_DRAWN], x=x, longest=32)
    return Section(
        title="Which concepts decided this prediction?",
        content={
            "rows": frame.sort_values("effect", key=abs, ascending=False).to_dict("records"),
            "classes": classes,
            "preview": preview_entry(result.preview),
            "head": _head(result),
        },
        figure=panels(9, 1.5 + 0.3 * max(len(names), len(order)), concepts.draw, classes.draw),
        settings={"Regime": result.regime, "Concepts": len(frame), "Classes": len(result.classes)},
        assets=("bottleneck.css", "bottleneck.js"),
    )


def intervention_curve(result: InterventionCurve) -> Section:
    """Accuracy against the number of concepts corrected."""
    counts = np.arange(len(result.uncertain))
    uncertain = 100 * result.uncertain
    random = 100 * result.random.mean(axis=0)
    series = [
        Series("Most uncertain first", counts, uncertain, "line"),
        Series("Random order", counts, random, "dashed", "muted"),
    ]
    x = Axis.linear("Concepts corrected", counts, whole=True)
    y = Axis.linear("Accuracy, %", [uncertain, random])
    curve = Chart(f"Correcting the {result.regime} model", x, y, series)
    return Section(
        title="Does correcting concepts help?",
        content={"curve": curve},
        figure=panels(9, 3.6, curve.draw),
        settings={"Regime": result.regime, "Random orders": len(result.random)},
    )


def leakage(result: Leakage) -> Section:
    """The accuracy that concept activations add to the true concepts."""
    frame = result.to_frame()[1:]
    names = list(frame["features"])
    gains = 100 * frame["leakage"]
    margins = 100 * frame["high"] - gains
    x = "Points of accuracy beyond the true concepts, with 95% intervals"
    return Section(
        title="Do the concept activations reveal more than the concepts?",
        content={"bars": Bars("Leakage", names, gains)},
        figure=panels(9, 2.2, Bars("Leakage", names, gains, margins, x=x).draw),
        settings={
            "Concepts": len(result.names),
            "Examples": len(next(iter(result.correct.values()))),
            "Threshold of hard activations": result.threshold,
            "Folds": result.folds,
        },
    )


def _head(result: BottleneckPrediction) -> dict[str, Any] | None:
    """What the script needs to evaluate a linear head."""
    if result.weight is None:
        return None
    fields = ("weight", "bias", "readings", "absent", "present", "centre", "scale")
    arrays = {name: getattr(result, name) for name in fields} | {"neutral": result._neutral()}
    numbers = {name: np.nan_to_num(array).tolist() for name, array in arrays.items()}
    return {"classes": [printable(name) for name in result.classes], **numbers}
