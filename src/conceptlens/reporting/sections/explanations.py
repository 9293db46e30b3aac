"""An explanation's concepts under other baselines, or labelled with human concepts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept
from conceptlens.inputs.views import ImageView, TextView, View
from conceptlens.interactions.single.changes import Counterfactuals
from conceptlens.interactions.single.comparison import ARTEFACT, CHANGES, KEEPS, BaselineComparison
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.wording import GOOD_FIDELITY
from conceptlens.interplay.labels import InteractionLabels
from conceptlens.reporting import figures, passages, scenes
from conceptlens.reporting.figures import (
    LITERAL,
    Bars,
    add_key,
    label,
    name_rows,
    panels,
    tidy,
)
from conceptlens.reporting.regions import REGION_ASSETS, region_key
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE, abridged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DRAWN_IN_DETAIL = 12  # Rows of a figure, as many as read well at its height.
_MARKS = {KEEPS: ("keeps", "✓"), CHANGES: ("changes", "≈"), ARTEFACT: ("artefact", "✗")}
_MARKERS = ("o", "s", "^", "D", "v")
_COLOURS = (PALETTE["ink"], PALETTE["positive"], PALETTE["negative"], "#009e73", "#cc79a7")


def baseline_comparison(result: BaselineComparison) -> Section:
    """One explanation's concepts under several baselines. Those of very many players come last."""
    first = result.explanation
    verdicts = result.verdicts
    is_broad = np.array([len(each.indices) > LONGEST_NAME for each in first.concepts], dtype=bool)
    order = np.argsort(is_broad, kind="stable")
    rows = [(short_name(first.concepts[k]), result.effects[k], verdicts[k]) for k in order]
    shown = rows[:_DRAWN_IN_DETAIL]

    def draw(axes: Axes) -> None:
        offsets = np.linspace(-0.2, 0.2, len(result.baselines))
        marks = []
        for k, effects in enumerate(result.effects[order[: len(shown)]].T):
            colour = _COLOURS[k % len(_COLOURS)]
            marker = _MARKERS[k % len(_MARKERS)]
            heights = np.arange(len(shown)) + offsets[k]
            marks += axes.plot(effects, heights, marker, color=colour, markersize=5)
        axes.axvline(0, color=PALETTE["muted"], linewidth=0.8)
        axes.grid(axis="y", color=PALETTE["line"])
        name_rows(axes, [f"{label(name, longest=36)} ({_MARKS[v][0]})" for name, _, v in shown])
        add_key(axes.figure, marks, result.baselines, loc="outside right upper")
        tidy(axes, title="Effects under each baseline", x=f"Effect on {first.subject}")

    scale = float(np.abs(result.effects[~is_broad]).max(initial=0))
    pictured = [(each.players, each.kind, each.effect) for each in _readable(first)]
    key = region_key(first.view, first.players, pictured)
    return Section(
        title="Do the concepts depend on the baseline?",
        content={"rows": rows, "marks": _MARKS, "scale": scale, "key": key},
        figure=panels(9, max(1.6 + 0.35 * len(shown), 3), draw),
        settings={
            "Model": first.model,
            "Explained": first.subject,
            "Players": len(first.players),
            "Method": first.method,
            "Model evaluations": result.evaluations,
            "Seed": str(first.seed),
        },
        assets=("many.css", *REGION_ASSETS),
        warns=_is_poor(first),
    )


def interaction_labels(result: InteractionLabels) -> Section:
    """The human concepts that an explanation's regions or words express."""
    labelled = result.explanation
    view = labelled.view
    concepts = _readable(labelled)
    tags = scenes.tags_of(labelled.players)
    rows = [([*map(result._labelled_player, c.indices)], c.kind, c.effect) for c in concepts]
    found = result.p_values <= result.level
    evidence = [
        (labelled.players[p], result.names[k], result.strengths[p, k], result.p_values[p, k])
        for p, k in np.argwhere(found)
    ]
    gallery = []
    for k, name in enumerate(result.names):
        places = np.flatnonzero(found[:, k]).tolist()
        if places:
            excerpt = passages.excerpt_of(view, places) if isinstance(view, TextView) else None
            gallery.append((name, places, excerpt))

    shown = (concepts or list(labelled.concepts))[:_DRAWN_IN_DETAIL]
    pairs = zip(tags, result.by_player.values(), strict=True)
    badges = [": ".join([tag, *labels[:1]]) for tag, labels in pairs]
    names = [result.reading(each) for each in shown]
    effects = [each.effect for each in shown]
    bars = Bars("Concepts and what they express", names, effects, x=f"Effect on {labelled.subject}")
    return Section(
        title="What do these parts of the input express?",
        content={
            "rows": rows,
            "scale": max((abs(each.effect) for each in concepts), default=0.0),
            "key": region_key(view, labelled.players),
            "gallery": gallery,
            "evidence": pd.DataFrame(evidence, columns=["Player", "Label", "Strength", "p-value"]),
        },
        figure=beside_the_picture(bars, max(1.2 + 0.3 * len(shown), 3.6), view, badges),
        settings={
            "Model": labelled.model,
            "Explained": labelled.subject,
            "Reference inputs": result.references,
            "Level": f"{result.level:g}",
        },
        assets=REGION_ASSETS,
        warns=_is_poor(labelled),
    )


def _is_poor(result: Explanation) -> bool:
    """Whether there are concepts, and they miss much of what the model does."""
    return bool(result.concepts) and not result.fidelity >= GOOD_FIDELITY


def _readable(result: Explanation) -> list[InteractiveConcept]:
    """The concepts with few enough players to name."""
    return [c for c in result.concepts if len(c.indices) <= LONGEST_NAME and not c.shares]


def short_name(concept: InteractiveConcept) -> str:
    """A concept's name for a figure."""
    if concept.shares or len(concept.indices) > LONGEST_NAME:
        return concept.name
    return f" {concept.kind.upper()} ".join(abridged(concept.players))


def beside_the_picture(
    bars: Bars, height: float, view: View | None, tags: list[str]
) -> Callable[[Figure], None]:
    """Bars to the right of an image's tagged regions, or else alone."""
    if not isinstance(view, ImageView):
        return panels(9, height, bars.draw)

    def draw(axes: Axes) -> None:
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

    return panels(12, height, draw, bars.draw)


def counterfactuals(result: Counterfactuals) -> Section:
    """Each way, and how sure the model is of its outcome."""
    names = [", ".join(changes) for changes in result.changes]
    chances = np.nan_to_num(result.probabilities)
    bars = figures.Bars(
        "Ways to change the decision", names, chances, x="Probability of the new class"
    )
    return Section(
        title="What would change this decision?",
        content={"frame": result.to_frame().rename(columns={"new_value": "new value"})},
        figure=figures.panels(7, 1.5 + 0.4 * len(names), bars.draw),
        settings={"Real rows": result.rows},
        warns=not result.changes,
    )
