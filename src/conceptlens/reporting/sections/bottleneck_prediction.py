"""One prediction of a bottleneck, whose concepts the reader can correct."""

from typing import Any

import numpy as np

from conceptlens.core.text import printable
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.pictures import preview_entry
from conceptlens.reporting.sections import Section
from conceptlens.trainable.bottleneck.results import BottleneckPrediction
from conceptlens.trainable.bottleneck.vocabulary import Vocabulary

_CLASSES_SHOWN, _CONCEPTS_DRAWN = 5, 12


def describe(result: BottleneckPrediction) -> Section:
    vocabulary, frame = Vocabulary(result.concepts), result.to_frame()
    frame["options"], frame["start"] = vocabulary.options, [u.start for u in vocabulary.units]
    frame["size"] = [units.stop - units.start for units in vocabulary.units]
    return Section(
        title="Which concepts decided this prediction?",
        content={
            "rows": frame.sort_values("effect", key=abs, ascending=False).to_dict("records"),
            "classes": _likeliest(result),
            "preview": preview_entry(result.preview),
            "head": _head(result),
        },
        settings={"Regime": result.regime, "Concepts": len(frame), "Classes": len(result.classes)},
        assets=("bottleneck.css", "bottleneck.js"),
    )


def draw(result: BottleneckPrediction, canvas: Canvas) -> None:
    linear, classes = result.weight is not None, _likeliest(result)
    column = "effect" if linear else "probability"
    frame = result.to_frame().dropna(subset=column)
    frame = frame.sort_values(column, key=abs, ascending=False).head(_CONCEPTS_DRAWN)
    left, right = canvas.panels(9, 1.5 + 0.3 * max(len(frame), len(classes)), 1, 2)
    names = frame["concept"] + ": " + frame["predicted"]
    x = f"Lead over {classes[1][0]}" if linear else "Probability"
    draw_bars(left, names, frame[column], most=32, title="Concepts", x=x)
    draw_bars(right, *zip(*classes, strict=True), most=20, title="Classes", x="Probability")


def _likeliest(result: BottleneckPrediction) -> list[tuple[str, float]]:
    order = np.argsort(-result.logits, kind="stable")[:_CLASSES_SHOWN]
    return [(result.classes[k], float(result.probabilities[k])) for k in order]


def _head(result: BottleneckPrediction) -> dict[str, Any] | None:
    """What the script needs to evaluate a linear head."""
    if result.weight is None:
        return None
    fields = ("weight", "bias", "readings", "absent", "present", "centre", "scale")
    arrays = {name: getattr(result, name) for name in fields} | {"neutral": result._neutral()}
    numbers = {name: np.nan_to_num(array).tolist() for name, array in arrays.items()}
    return {"classes": [printable(name) for name in result.classes], **numbers}
