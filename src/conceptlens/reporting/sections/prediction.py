"""One prediction: the input and its heat map first, then what interactions add."""

from __future__ import annotations

from typing import Any

import numpy as np

from conceptlens.games.brief.shortener import ENOUGH
from conceptlens.games.terms import InteractiveConcept
from conceptlens.inputs.views import ImageTextView, TableView, TextView
from conceptlens.interactions.single import wording
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.reporting import passages, scenes, whatif
from conceptlens.reporting.figures import Axis, Bars, Chart, Series, strongest
from conceptlens.reporting.sections import language
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.sections.explanations import beside_the_picture, short_name
from conceptlens.reporting.sections.games import order_chart
from conceptlens.reporting.style import decimals_for, heat_classes, number

# How much is shown, chosen by eye so that a page and a figure stay readable.
_GALLERY = 4
_SCATTERED_MASKS = 600
_FEWEST_SCATTERED_MASKS = 30
_RANKED_PLAYERS = 5
_RANKED_COLUMNS = 14

_SCATTERED_FLAGS = 30_000  # The page holds a byte for each player of each scattered mask.

Key = tuple[str, tuple[int, ...]]


def explanation(result: Explanation) -> Section:
    """The page opens on the brief, and a slider moves through the other lengths."""
    result = result._labelled
    steps = result._ladder()
    view = result.view
    picture = view.image if isinstance(view, ImageTextView) else view
    drawn = len(result.players) - (len(view.text.spans) if isinstance(view, ImageTextView) else 0)
    shortest = result._shortener and result._shortener.shortest()
    start = [len(each.concepts) for each in steps].index(len((shortest or result).concepts))
    brief = steps[start]
    tags = scenes.tags_of(result.players[:drawn])
    concepts = {_key(c): c for step in (brief, *steps) for c in step.concepts}
    concepts |= {_key(c): c for c in brief.concepts}
    places = {key: place for place, key in enumerate(concepts)}
    pictured = dict.fromkeys(
        _key(c) for step in (brief, *steps) for c in step.concepts[:_GALLERY] if c.kind != "others"
    )
    largest = max((abs(each.effect) for each in brief.concepts), default=0.0)
    decimals = decimals_for(largest or abs(result.prediction))
    unit = "score" if result.score == "custom" else result.score.replace("_", "-")
    text = view if isinstance(view, TextView) else None
    chart, masks = _fit_chart(brief, unit)
    assets: tuple[str, ...] = ("inputs.css", "prediction.css", "whatif.js")
    if result.answer is not None:
        assets += ("answer.js",)
    return Section(
        title="Why this prediction?",
        content={
            **_overview(result),
            "scene": scenes.scene_of(view),
            "tags": tags,
            "row": view if isinstance(view, TableView) else None,
            "result": result,
            "blocks": language.passage_of(result),
            "text": language.text_of(view),
            "drawn": drawn,
            "between": language.between_sides(result),
            "sets": language.sets_of(result),
            "has_sources": bool(text and text.unit),
            "answer": language.answer_of(result),
            "brief": brief,
            "concepts": [(each, wording.doubt(brief, each)) for each in concepts.values()],
            "gallery": [
                (places[key], concepts[key], text and passages.excerpt_of(text, key[1]))
                for key in pictured
            ],
            "pictured": _GALLERY,
            "unit": unit,
            "scale": largest,
            "decimals": decimals,
            "fit": chart,
            "has_masked_rest": wording.has_masked_rest(result),
            "orders": None
            if result.sampling or result.interactions is None
            else order_chart(result.interactions),
            "game": {
                "players": len(result.players),
                "inert": result.inert,
                "intercept": result.intercept,
                "concepts": list(concepts),
                "steps": [_step(each, places) for each in steps],
                "start": start,
                "pictured": _GALLERY,
                "scores": whatif.known_scores(result),
                "scatter": chart and {"masks": masks, "low": chart.x.low, "high": chart.x.high},
                "decimals": decimals,
                "isLogOdds": result.score == "log_odds" and result.against is None,
            },
        },
        figure=beside_the_picture(
            _bars(brief), max(1.2 + 0.3 * len(brief.concepts), 3), picture, tags
        ),
        settings={
            "Baseline": result.baseline,
            "Players": len(result.players),
            "Method": result.method,
            "Model evaluations": result.evaluations,
        },
        assets=assets,
        warns=bool(result.concepts) and not result._grounds and not brief.fidelity >= ENOUGH,
    )


def _key(concept: InteractiveConcept) -> Key:
    return concept.kind, concept.indices


def _overview(result: Explanation) -> dict[str, Any]:
    """Each player's Shapley value and its colour, and what single players explain."""
    values = result.shapley()
    peak = float(np.abs(values).max())
    limit = _RANKED_COLUMNS if isinstance(result.view, TableView) else _RANKED_PLAYERS
    ranked = [k for k in strongest(values, limit) if values[k]]
    shortener = result._shortener
    return {
        "shapley": values.tolist(),
        "peak": peak,
        "heat": heat_classes(values),
        "ranked": ranked,
        "rest": float(np.delete(values, ranked).sum()),
        "additive": shortener and float(np.clip(shortener.additive_fidelity(), 0, 1)),
    }


def _step(result: Explanation, places: dict[Key, int]) -> dict[str, Any]:
    rows = [
        [places[_key(c)], c.effect, c.shares, c.standard_error, wording.doubt(result, c)]
        for c in result.concepts
    ]
    return {"rows": rows, "fidelity": number(result.fidelity, 3)}


def _bars(brief: Explanation) -> Bars:
    doubts = [wording.doubt(brief, each) for each in brief.concepts]
    names = [
        f"{short_name(each)} ({doubt})" if doubt else short_name(each)
        for each, doubt in zip(brief.concepts, doubts, strict=True)
    ]
    errors = None if brief.sampling is None else [c.standard_error or 0 for c in brief.concepts]
    title = f"{wording.counted(brief)} (fidelity {brief.fidelity:.3f})"
    if brief.concepts and not brief.fidelity >= ENOUGH:
        title = f"No short explanation fits: {title}"
    x = f"Effect on {brief.subject}{' ± standard error' if errors else ''}"
    return Bars(title, names, [each.effect for each in brief.concepts], errors, x=x, longest=60)


def _fit_chart(result: Explanation, unit: str) -> tuple[Chart | None, list[str]]:
    """The chart, and each point's mask, from which the page moves it."""
    room = _SCATTERED_FLAGS // len(result.players)
    limit = min(_SCATTERED_MASKS, max(room, _FEWEST_SCATTERED_MASKS))
    scored = whatif.scored_masks(result, limit=limit)
    if scored is None:
        return None, []
    masks, scores = scored
    fitted = result.predict(masks)
    ends = np.array([min(scores.min(), fitted.min()), max(scores.max(), fitted.max())])
    series = [
        Series("Held-out masks" if result.sampling else "Masked inputs", fitted, scores, "scatter"),
        Series("Perfect match", ends, ends, "dashed", "muted"),
    ]
    x = Axis.linear("Concepts’ sum", ends)
    y = Axis.linear(f"Model’s {unit}", ends)
    return Chart("Fidelity", x, y, series), ["".join(np.where(m, "1", "0")) for m in masks]
