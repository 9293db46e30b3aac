"""The human concepts that an explanation's regions or words express."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from conceptlens.inputs.views import ImageView, TextView
from conceptlens.interplay.labels import InteractionLabels
from conceptlens.reporting import passages, scenes
from conceptlens.reporting.sections import Section
from conceptlens.reporting.sections.explanation import draw_regions, is_poor, readable_concepts
from conceptlens.reporting.style import decimals_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWN = 12


def describe(result: InteractionLabels) -> Section:
    explanation, view = result.explanation, result.explanation.view
    concepts = readable_concepts(explanation)
    scale = max((abs(each.effect) for each in concepts), default=0.0)
    found = result.p_values <= result.level
    evidence = [
        (explanation.players[p], result.names[k], result.strengths[p, k], result.p_values[p, k])
        for p, k in np.argwhere(found)
    ]
    gallery = [
        (name, places, passages.excerpt_of(view, places) if isinstance(view, TextView) else None)
        for k, name in enumerate(result.names)
        if (places := np.flatnonzero(found[:, k]).tolist())
    ]
    return Section(
        title="What do these parts of the input express?",
        content={
            "rows": [
                ([*map(result._labelled_player, each.indices)], each.kind, each.effect)
                for each in concepts
            ],
            "scale": scale,
            "decimals": decimals_for(scale),
            "scene": scenes.scene_of(view),
            "tags": scenes.tags_of(explanation.players),
            "gallery": gallery,
            "evidence": pd.DataFrame(evidence, columns=["Player", "Label", "Strength", "p-value"]),
        },
        settings={
            "Model": explanation.model,
            "Explained": explanation.subject,
            "Layer": result.layer,
            "Reference inputs": result.references,
            "Level": f"{result.level:g}",
            "Seed": str(result.seed),
        },
        assets=("inputs.css",),
        warns=is_poor(explanation),
    )


def draw(result: InteractionLabels, figure: Figure) -> None:
    from conceptlens.reporting.figures import draw_bars, tidy

    explanation = result.explanation
    shown = (readable_concepts(explanation) or list(explanation.concepts))[:_DRAWN]
    figure.set_figheight(max(1.2 + 0.3 * len(shown), 3.6))
    if isinstance(explanation.view, ImageView):
        figure.set_figwidth(12)
        picture, axes = figure.subplots(1, 2)
        tags = zip(scenes.tags_of(explanation.players), result.by_player.values(), strict=True)
        draw_regions(picture, explanation.view, [": ".join([t, *labels[:1]]) for t, labels in tags])
    else:
        axes = figure.subplots()
    draw_bars(axes, [*map(result.reading, shown)], [each.effect for each in shown])
    tidy(axes, title="Concepts and what they express", x=f"Effect on {explanation.subject}")
