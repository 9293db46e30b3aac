"""Discovered concepts: a gallery, and then what the set explains as a whole."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from conceptlens.directions.tcav.result import ALPHA
from conceptlens.discovery.result import Discovery, Firing
from conceptlens.reporting.charts import Axis, Chart, Mark, Series
from conceptlens.reporting.figures import (
    LITERAL,
    Canvas,
    draw_bars,
    draw_chart,
    label,
    tidy,
)
from conceptlens.reporting.firings import lit_words, spotlight
from conceptlens.reporting.pictures import open_preview, picture_uri, preview_entry
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import decimals_for, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_IN_THE_GALLERY = 40
_LEADING = 6
_LEADING_IMPORTANCE = 0.1
_PATCHES = 8
_MINOR_PATCHES = 4
_FIRINGS = 4
_GROUPS = 6
_FIRST_COLUMNS = ["concept", "importance", "q_value"]  # As many as a phone shows.
_TELLING_SHARE = 0.25
_DRAWN = 6
_DRAWN_PATCHES = 6
_DRAWN_PHRASES = 4
_ORDERS: dict[str, tuple[str, Mark, str]] = {
    "top": ("Top first", "joined", "positive"),
    "random": ("Random", "dashed", "muted"),
    "reversed": ("Reversed", "dotted", "negative"),
}


def describe(result: Discovery) -> Section:
    groups = () if result.interactions is None else result.interactions.salient()
    largest = max((abs(group.effect) for group in groups), default=0.0)
    joint = next((group for group in groups if len(group.players) > 1), None)
    listed = dict.fromkeys([*groups[:_GROUPS], *([joint] if joint else [])])
    leading, minor = _gallery(result)
    frame = result.to_frame()
    return Section(
        title="Which concepts does the model use?",
        content={
            "completeness": _completeness(result),
            "groups": [(each.players, each.kind, each.effect) for each in listed],
            "joint": joint,
            "largest": largest,
            "decimals": decimals_for(largest),
            "curves": _curves(result),
            "leading": [_entry(result, k) for k in leading],
            "minor": [_minor_entry(result, k) for k in minor],
            "alpha": ALPHA,
            "code": _code(result),
            "frame": frame[_FIRST_COLUMNS].join(frame.drop(columns=["layer", *_FIRST_COLUMNS])),
        },
        settings={
            "Explained": None,
            "Layer": result.layer,
            "Method": result.method,
            "Inputs": result.inputs,
            "Held out": result.held_out,
        },
        assets=("discovery.css",),
    )


def draw(result: Discovery, canvas: Canvas) -> None:
    drops, curves = np.nan_to_num(result.drops), _curves(result)
    # By size, since the concepts that oppose the score come last however strong they are.
    sizes = np.nan_to_num(np.abs(result.drops), nan=np.inf)
    rows = np.sort(np.argsort(-sizes, kind="stable")[:_DRAWN])
    top, *below = canvas.strips(10, 0.9 + 0.75 * len(rows), *([2.9] if curves else []))
    bars, examples = top.subplots(1, 2, width_ratios=[1, 1.35])
    names = ["✓ " * bool(result.q_values[k] <= ALPHA) + result.names[k] for k in rows]
    which = "Concepts" if len(rows) == len(drops) else f"The {len(rows)} strongest of {len(drops)}"
    x = f"Fall in the score if deleted (✓: q ≤ {ALPHA})"
    draw_bars(bars, names, drops[rows].tolist(), title=which, x=x)
    for text, drop in zip(bars.texts, result.drops[rows], strict=True):
        text.set_text("not measured" if math.isnan(drop) else text.get_text())
    tidy(examples, title=f"Closest examples at {result.layer}")
    for row, k in enumerate(rows):
        _draw_closest(examples, row, result.closest[k])
    examples.set(xlim=(0, _DRAWN_PATCHES), ylim=bars.get_ylim())
    examples.set_axis_off()
    for strip in below:
        for axes, (title, chart) in zip(strip.subplots(1, 2), curves.items(), strict=True):
            draw_chart(axes, chart, title=title)


def _draw_closest(axes: Axes, row: int, closest: tuple[bytes | str, ...]) -> None:
    phrases = [label(each, most=64) for each in closest if isinstance(each, str)]
    axes.text(0, row, "\n".join(phrases[:_DRAWN_PHRASES]), va="center", fontsize=8.5, **LITERAL)
    for at, patch in enumerate(closest[:_DRAWN_PATCHES]):
        if isinstance(patch, bytes):
            tile = axes.inset_axes((at, row - 0.46, 0.96, 0.92), transform=axes.transData)
            tile.imshow(open_preview(patch))
            tile.set_axis_off()


def _completeness(result: Discovery) -> list[tuple[str, float]]:
    if result.completeness is None:
        return []
    rows, random = [("These concepts", result.completeness)], result.random_completeness
    if random is not None and len(random):
        rows.append(("Random directions, mean", float(random.mean())))
        rows.append((f"Random directions, best of {len(random)}", float(random.max())))
    return rows


def _curves(result: Discovery) -> dict[str, Chart]:
    if (curves := result.curves) is None:
        return {}
    return {
        "Keeping only some": _curve("Concepts kept", curves.keep, curves.keep_score),
        "Deleting some": _curve("Concepts deleted", curves.delete, curves.delete_score),
    }


def _curve(title: str, shares: dict[str, np.ndarray], scores: dict[str, np.ndarray]) -> Chart:
    """The share of inputs that stay in the class, or the score if that share hardly moves."""
    if np.ptp(shares["top"]) >= _TELLING_SHARE:
        orders, y = shares, Axis.linear("Share in the class", [0, 1])
    else:
        orders, y = scores, Axis.linear("Mean score", [*scores.values()])
    counts = np.arange(len(orders["top"]))
    series = (
        Series(name, counts, orders[key], mark, tone) for key, (name, mark, tone) in _ORDERS.items()
    )
    return Chart(Axis.linear(title, counts, whole=True), y, tuple(series))


def _gallery(result: Discovery) -> tuple[list[int], list[int]]:
    """The concepts that get a whole card, and the others, each by importance of either sign.

    A card goes to the most important, and to those that are significant, important or merged.
    """
    importance = np.nan_to_num(result.importance, nan=np.inf)
    order = np.argsort(-importance, kind="stable")[:_IN_THE_GALLERY].tolist()
    matters = (result.q_values <= ALPHA) | (importance >= _LEADING_IMPORTANCE)
    leading = [k for k in order if matters[k] or k == order[0]][:_LEADING]
    return leading, [k for k in order if k not in leading]


def _minor_entry(result: Discovery, k: int) -> tuple[str, str, list[dict[str, str]]]:
    verdict = "significant" if result.q_values[k] <= ALPHA else "not significant"
    caption = f"Importance {number(result.importance[k], 2)}"
    if not np.isnan(result.q_values[k]):
        caption += f", {verdict}"
    return result.names[k], caption, [*map(preview_entry, result.closest[k][:_MINOR_PATCHES])]


def _entry(result: Discovery, k: int) -> dict[str, Any]:
    figures = {
        "Importance": (result.importance[k], 2),
        "Fall if deleted": (
            result.drops[k],
            decimals_for(np.nan_to_num(np.abs(result.drops)).max()),
        ),
        "TCAV score": (result.tcav_scores[k], 2),
        "Stability": (result.stability[k], 2),
        "Selectivity": (result.selectivity[k], 2),
    }
    q = float(result.q_values[k])
    firings = [_firing(result, firing) for firing in result.firings[k][:_FIRINGS]]
    return {
        "name": result.names[k],
        "drop": float(result.drops[k]),
        "importance": float(np.clip(np.nan_to_num(result.importance[k]), 0, 1)),
        "significant": q <= ALPHA,
        "q": None if math.isnan(q) else "< 0.001" if q < 0.001 else f"= {q:.2g}",
        "figures": {key: number(*each) for key, each in figures.items() if not np.isnan(each[0])},
        "suggestions": result.suggestions[k][:3],
        "closest": [*map(preview_entry, result.closest[k][:_PATCHES])],
        "maps": [firing for firing in firings if "picture" in firing],
        "passages": [firing["words"] for firing in firings if "words" in firing],
    }


def _firing(result: Discovery, firing: Firing) -> dict[str, Any]:
    preview = result.input_previews.get(firing.input)
    if firing.words:
        return {"words": lit_words(firing.words, firing.heat)}
    return (
        {"picture": picture_uri(spotlight(preview, firing.heat))}
        if isinstance(preview, bytes)
        else {}
    )


def _code(result: Discovery) -> list[str]:
    """Lines that run as they stand, given ``model``, ``inputs`` and ``others``."""
    first, *rest = result.names
    lines = [
        "import conceptlens as cl",
        "",
        "found = cl.load('result.conceptlens')",
        f"found = found.rename({{{first!r}: 'my name'}})",
    ]
    if len(rest) >= 2:
        lines.append(f"found = found.merge({rest[0]!r}, {rest[1]!r}, name='both')")
    if len(rest) not in (0, 2):
        lines.append(f"found = found.drop({rest[-1]!r})")
    target = "" if result.target is None else f", target={result.target}"
    return [
        *lines,
        "cl.save(found, 'named.conceptlens')",
        "",
        "# inputs: new examples of the class",
        "# others: random examples",
        f"cl.tcav(model, inputs, concepts=found.concepts, random=others{target})",
    ]
