"""Named directions in a layer, and how alike they are."""

import numpy as np
from matplotlib.colors import LinearSegmentedColormap

from conceptlens.directions.concepts import Concepts
from conceptlens.reporting.figures import LITERAL, Canvas, label, tidy
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import PALETTE

_PAIRS = 15
_MOST_NAMED = 40
_MOST_COMPARED = 2000


def describe(result: Concepts) -> Section:
    cosines = _cosines(result)
    rows, columns = np.triu_indices(len(cosines), k=1)
    closest = np.argsort(-np.abs(cosines[rows, columns]), kind="stable")[:_PAIRS]
    return Section(
        title="Which directions stand for these concepts?",
        content={
            "frame": result.to_frame(),
            "compared": len(cosines),
            "pairs": [
                (f"{result.names[a]} · {result.names[b]}", cosines[a, b])
                for a, b in zip(rows[closest], columns[closest], strict=True)
            ],
        },
        settings={"Layer": result.layer, "Concepts": len(result.names)},
    )


def draw(result: Concepts, canvas: Canvas) -> None:
    cosines = _cosines(result)
    side = min(4 + 0.2 * len(cosines), 11)
    axes = canvas.panels(side + 1.5, side)
    colours = [PALETTE["negative"], "white", PALETTE["positive"]]
    scale = LinearSegmentedColormap.from_list("signed", colours)
    image = axes.imshow(cosines, scale, vmin=-1, vmax=1)
    canvas.figure.colorbar(image, label="Cosine", shrink=0.7)
    if len(cosines) <= _MOST_NAMED:
        names = [label(name, most=24) for name in result.names]
        axes.set_yticks(range(len(names)), names, **LITERAL)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", **LITERAL)
    tidy(axes, title=f"Similarity of directions in {result.layer}")


def _cosines(result: Concepts) -> np.ndarray:
    units = result.directions[:_MOST_COMPARED]
    return np.asarray(units @ units.T)
