"""TCAV and further measures of the same concepts, side by side."""

import numpy as np

from conceptlens.interplay.measured import MeasuredConcepts
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section

_MEANINGS = {
    "effect": "the mean sensitivity, in standard deviations of chance",
    "ics": "how much of the score the concept carries",
    "basis_share": "its share of the class’s weight vector",
    "completeness": "how much of the model’s accuracy all the concepts recover together",
    "shap": "its share of that completeness",
    "interaction": "the strongest group that it joins in one input",
}
_DRAWN = {
    "effect": "TCAV effect",
    "ics": "ICS",
    "basis_share": "Basis share",
    "completeness": "Completeness",
    "shap": "ConceptSHAP",
    "interaction_effect": "Strongest group",
}


def describe(result: MeasuredConcepts) -> Section:
    frame = result._shown_frame()
    return Section(
        title="How much do these concepts matter?",
        content={
            "frame": frame,
            "meanings": [f"{name}: {text}" for name, text in _MEANINGS.items() if name in frame],
        },
        settings={"Seed": None},
    )


def draw(result: MeasuredConcepts, canvas: Canvas) -> None:
    frame = result.to_frame().sort_values(
        "layer", key=lambda x: x.map(result.tcav.layers.index), kind="stable"
    )
    names = [f"{row.concept} at {row.layer}" for row in frame.itertuples()]
    columns = [name for name in _DRAWN if name in frame]
    size = 2.5 + 2.4 * len(columns), 1.2 + 0.35 * len(names)
    for axes, column in zip(np.ravel(canvas.panels(*size, 1, len(columns))), columns, strict=True):
        draw_bars(axes, names, frame[column].tolist(), title=_DRAWN[column])
        axes.margins(x=0.5)
        axes.tick_params(labelleft=column == columns[0])
