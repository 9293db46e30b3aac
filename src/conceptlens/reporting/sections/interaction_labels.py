"""The human concepts that an explanation's regions or words express."""

import numpy as np
import pandas as pd

from conceptlens.inputs.views import TextView
from conceptlens.interplay.labels import InteractionLabels
from conceptlens.reporting import passages, scenes
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section
from conceptlens.reporting.sections.explanation import (
    beside_the_picture,
    is_poor,
    readable_concepts,
)
from conceptlens.reporting.style import decimals_for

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
        },
        assets=("inputs.css",),
        warns=is_poor(explanation),
    )


def draw(result: InteractionLabels, canvas: Canvas) -> None:
    explanation = result.explanation
    shown = (readable_concepts(explanation) or list(explanation.concepts))[:_DRAWN]
    pairs = zip(scenes.tags_of(explanation.players), result.by_player.values(), strict=True)
    tags = [": ".join([tag, *labels[:1]]) for tag, labels in pairs]
    axes = beside_the_picture(canvas, max(1.2 + 0.3 * len(shown), 3.6), explanation.view, tags)
    names, effects = [*map(result.reading, shown)], [each.effect for each in shown]
    x = f"Effect on {explanation.subject}"
    draw_bars(axes, names, effects, title="Concepts and what they express", x=x)
