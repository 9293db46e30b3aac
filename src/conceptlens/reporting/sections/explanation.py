"""One prediction, by its AND and OR concepts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept
from conceptlens.inputs.views import ImageView, TableView, TextView, View
from conceptlens.interactions.explanation import GOOD_FIDELITY, Explanation
from conceptlens.reporting import passages, scenes, whatif
from conceptlens.reporting.charts import Axis, Chart, Series
from conceptlens.reporting.figures import (
    LITERAL,
    Canvas,
    draw_bars,
    label,
)
from conceptlens.reporting.sections import Section
from conceptlens.reporting.sections.interactions import order_chart
from conceptlens.reporting.style import PALETTE, abridged, decimals_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GALLERY = 4
_SCATTERED_MASKS = 600
_DRAWN_CONCEPTS = 15


def describe(result: Explanation) -> Section:
    readable = readable_concepts(result)
    broad = [each for each in result.concepts if each not in readable]
    largest = max((abs(concept.effect) for concept in readable or broad), default=0.0)
    decimals = decimals_for(largest or abs(result.prediction))
    return Section(
        title="Why this prediction?",
        content={
            **_input(result, readable[:_GALLERY]),
            "readable": readable,
            "broad": broad,
            "gallery": readable[:_GALLERY],
            "unit": _unit(result),
            "scale": largest,
            "decimals": decimals,
            "fit": _fit_chart(result),
            "orders": None if result.interactions is None else order_chart(result.interactions),
            "game": {
                "players": len(result.players),
                "inert": result.inert,
                "intercept": result.intercept,
                "concepts": [[each.kind, each.indices, each.effect] for each in readable + broad],
                "readable": len(readable),
                "scores": whatif.known_scores(result),
                "decimals": decimals,
                "isLogOdds": result.score == "log_odds",
            },
        },
        settings={
            "Baseline": result.baseline,
            "Players": len(result.players),
            "Method": result.method,
            "Model evaluations": result.evaluations,
        },
        assets=("inputs.css", "whatif.js"),
        warns=is_poor(result),
    )


def is_poor(result: Explanation) -> bool:
    """Whether there are concepts, and they miss much of what the model does."""
    return bool(result.concepts) and not result.fidelity >= GOOD_FIDELITY


def readable_concepts(result: Explanation) -> list[InteractiveConcept]:
    """The concepts with few enough players to name."""
    return [each for each in result.concepts if len(each.indices) <= LONGEST_NAME]


def short_name(concept: InteractiveConcept) -> str:
    """A concept's name for a figure."""
    if len(concept.indices) > LONGEST_NAME:
        return concept.name
    return f" {concept.kind.upper()} ".join(abridged(concept.players))


def draw(result: Explanation, canvas: Canvas) -> None:
    shown = (readable_concepts(result) or list(result.concepts))[:_DRAWN_CONCEPTS]
    height = max(1.2 + 0.3 * len(shown), 3)
    errors = None if result.sampling is None else [each.standard_error or 0 for each in shown]
    title = f"{len(shown)} of {len(result.concepts)} concepts (fidelity {result.fidelity:.3f})"
    draw_bars(
        beside_the_picture(canvas, height, result.view, scenes.tags_of(result.players)),
        [*map(short_name, shown)],
        [each.effect for each in shown],
        errors=errors,
        title=f"Poor fit: {title}" if is_poor(result) else title,
        x=f"Effect on {result.subject}{' ± standard error' if errors else ''}",
    )


def _unit(result: Explanation) -> str:
    return "score" if result.score == "custom" else result.score.replace("_", "-")


def _input(result: Explanation, gallery: list[InteractiveConcept]) -> dict[str, Any]:
    view = result.view
    text = view if isinstance(view, TextView) else None
    return {
        "scene": scenes.scene_of(view),
        "tags": scenes.tags_of(result.players),
        "row": view if isinstance(view, TableView) else None,
        "pieces": passages.pieces_of(text) if text else None,
        "excerpts": [passages.excerpt_of(text, each.indices) for each in gallery if text],
    }


def _fit_chart(result: Explanation) -> Chart | None:
    scored = whatif.scored_masks(result, most=_SCATTERED_MASKS)
    if scored is None:
        return None
    masks, scores = scored
    fitted = result.predict(masks)
    ends = np.array([min(scores.min(), fitted.min()), max(scores.max(), fitted.max())])
    return Chart(
        Axis.linear("Concepts’ sum", ends),
        Axis.linear(f"Model’s {_unit(result)}", ends),
        (
            Series(
                "Held-out masks" if result.sampling else "Masked inputs", fitted, scores, "scatter"
            ),
            Series("Perfect match", ends, ends, "dashed", "muted"),
        ),
    )


def beside_the_picture(canvas: Canvas, height: float, view: View | None, tags: list[str]) -> Axes:
    """A panel for bars, to the right of an image's tagged regions or else alone."""
    if not isinstance(view, ImageView):
        return canvas.panels(9, height)
    axes, bars = canvas.panels(12, height, 1, 2)
    regions = scenes.resampled(view.regions)
    axes.imshow(view.pixels, extent=(0, regions.shape[1], regions.shape[0], 0))
    badge = {"boxstyle": "round", "facecolor": PALETTE["ink"], "alpha": 0.75, "linewidth": 0}
    for player in np.unique(regions[regions >= 0]):
        region = regions == player
        for border in scenes.outlines_of(region):
            axes.plot(*border.T, color="white", linewidth=1)
        x, y = scenes.centre_of(region)
        style = {"color": "white", "ha": "center", "va": "center", "size": 8, **LITERAL}
        axes.text(x, y, label(tags[player]), bbox=badge, **style)
    axes.set_axis_off()
    return bars
