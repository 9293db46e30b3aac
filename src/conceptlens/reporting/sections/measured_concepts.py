"""TCAV and further measures of the same concepts, side by side."""

import numpy as np

from conceptlens.interplay.measured import MeasuredConcepts
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section


def describe(result: MeasuredConcepts) -> Section:
    meanings = ["effect: the mean sensitivity, in standard deviations of chance"]
    meanings += [f"{name}: {c.meaning}" for name, c in result._columns.items() if c.meaning]
    return Section(
        title="How much do these concepts matter?",
        content={"frame": result._shown_frame(), "meanings": meanings},
        settings={"Seed": None},
    )


def draw(result: MeasuredConcepts, canvas: Canvas) -> None:
    frame = result.to_frame().sort_values(
        "layer", key=lambda x: x.map(result.tcav.layers.index), kind="stable"
    )
    names = [f"{row.concept} at {row.layer}" for row in frame.itertuples()]
    titles = {"effect": "TCAV effect"} | {name: c.title for name, c in result._columns.items()}
    columns = [name for name, title in titles.items() if title]
    size = 2.5 + 2.4 * len(columns), 1.2 + 0.35 * len(names)
    for axes, column in zip(np.ravel(canvas.panels(*size, 1, len(columns))), columns, strict=True):
        draw_bars(axes, names, frame[column].tolist(), title=titles[column])
        axes.margins(x=0.5)
        axes.tick_params(labelleft=column == columns[0])
