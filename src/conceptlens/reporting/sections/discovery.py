"""Concepts found without labels: a discovered set, proposed directions, and DISSECT's edits."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from conceptlens.discovery.counterfactual.result import FOLLOWS, Dissection
from conceptlens.discovery.result import EXPLORED, Discovery, Proposals
from conceptlens.reporting import figures
from conceptlens.reporting.figures import LITERAL, Axis, Bars, Chart, Mark, Series, label, tidy
from conceptlens.reporting.passages import lit_words
from conceptlens.reporting.pictures import open_preview, picture_uri, preview_entry, spotlight
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE, decimals_for, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# How much is shown, chosen by eye so that a page and a figure stay readable.
_IN_THE_GALLERY = 40
_LEADING = 6
_PATCHES = 8
_MINOR_PATCHES = 4
_FIRINGS = 4
_GROUPS = 6
_SUGGESTED_NAMES = 3
_DRAWN = 6
_DRAWN_PATCHES = 6
_DRAWN_PHRASES = 4
_IN_THE_PANEL = 8
_FOR_A_PROPOSAL = 4
_DRAWN_PROPOSALS = 40
_CHANGED_FEATURES = 6
_TRAJECTORIES = 3

# By judgement: a concept of this importance gets a whole card even if it is not significant.
_LEADING_IMPORTANCE = 0.1
# By judgement: a share of inputs that moves less would draw a flat curve, so the score is drawn.
_TELLING_SHARE = 0.25
_LEAST_SHOWN_Q = 0.001  # The convention is to write a smaller one as "< 0.001".
_FIRST_COLUMNS = ["concept", "importance", "q_value"]  # As many as a phone shows.
_ORDERS: dict[str, tuple[str, tuple[Mark, str]]] = {
    "top": ("Top first", ("joined", "positive")),
    "random": ("Random", ("dashed", "muted")),
    "reversed": ("Reversed", ("dotted", "negative")),
}


def discovery(result: Discovery) -> Section:
    """A gallery, and then what the set explains as a whole."""
    groups = () if result.interactions is None else result.interactions.salient()
    joint = next((group for group in groups if len(group.players) > 1), None)
    listed = dict.fromkeys([*groups[:_GROUPS], *([joint] if joint else [])])
    leading, minor = _gallery(result)
    frame = result.to_frame()
    curves = _curves(result)
    return Section(
        title="Which concepts does the model use?",
        content={
            "completeness": _completeness(result),
            "groups": [(each.players, each.kind, each.effect) for each in listed],
            "joint": joint,
            "curves": curves,
            "leading": [_entry(result, k) for k in leading],
            "minor": [_minor_entry(result, k) for k in minor],
            "code": _code(result),
            "frame": frame[_FIRST_COLUMNS].join(frame.drop(columns=["layer", *_FIRST_COLUMNS])),
        },
        figure=partial(_draw_discovery, result, curves),
        settings={"Explained": None, "Method": result.method, "Held out": result.held_out},
        assets=("discovery.css",),
        warns=bool(result._doubts),
    )


def proposals(result: Proposals) -> Section:
    """Proposed directions, and a panel that turns one towards another."""
    frame = result.to_frame()
    previews = list(map(preview_entry, result.previews))
    furthest = np.argsort(-result.projections, axis=0)[:_FOR_A_PROPOSAL].T
    cards = [
        {**row, "passed": result.significant[k], "previews": [previews[at] for at in furthest[k]]}
        for k, row in enumerate(frame.head(EXPLORED).to_dict("records"))
    ]
    rows = np.arange(len(result.candidates.names))[:_DRAWN_PROPOSALS]

    def draw(axes: Axes) -> None:
        kinds = {
            f"q ≤ {result.false_discovery_rate:g}": (result.significant[rows], "positive"),
            "Not significant": (~result.significant[rows], "line"),
        }
        for name, (chosen, tone) in kinds.items():
            if chosen.any():
                widths = result.strengths[rows[chosen]]
                axes.barh(rows[chosen], widths, 0.65, color=PALETTE[tone], label=name)
        axes.axvline(1, color=PALETTE["muted"], linestyle="--", label="Random directions")
        axes.legend(frameon=False, loc="lower right")
        figures.name_rows(axes, result.candidates.names[: len(rows)])
        tidy(axes, title=f"Proposals in {result.candidates.layer}", x="Strength")

    return Section(
        title="Which directions deserve a name?",
        content={"frame": frame, "proposals": cards, "previews": previews, "plane": _plane(result)},
        figure=figures.panels(7, 1.6 + 0.26 * len(rows), draw),
        settings={
            "Layer": result.candidates.layer,
            "Held out": len(result.held_out),
            "Random directions": len(result.null),
        },
        assets=("proposals.css", "proposals.js"),
    )


def dissection(result: Dissection) -> Section:
    """Each concept's trajectories, and whether the model follows them."""
    concepts = [_trajectories(result, k) for k in range(len(result.names))]
    return Section(
        title="What would lead an input into this class?",
        content={"concepts": concepts, "scale": float(np.abs(result.changes).max())},
        figure=partial(_draw_dissection, result, concepts),
        settings={
            "Held-out trajectories": len(result.rows),
            "Method": result.method,
            "Substitutability": result.substitutability,
            "Detectability of the edits": result.detectability,
            "Training steps": result.training_steps,
        },
        assets=("dissection.css",),
        warns=bool((result.error > FOLLOWS).all()),
    )


def _draw_discovery(result: Discovery, curves: list[Chart], figure: Figure) -> None:
    drops = np.nan_to_num(result.drops)
    # By size, since the concepts that oppose the score come last however strong they are.
    rows = sorted(figures.strongest(np.nan_to_num(result.drops, nan=np.inf), _DRAWN))
    top, *below = figures.strips(figure, 10, 0.9 + 0.75 * len(rows), *[2.9] * (len(curves) // 2))
    bars, examples = top.subplots(1, 2, width_ratios=[1, 1.35])
    passed = result.q_values <= result.level
    names = [f"✓ {result.names[k]}" if passed[k] else result.names[k] for k in rows]
    which = "Concepts" if len(rows) == len(drops) else f"The {len(rows)} strongest of {len(drops)}"
    x = f"Fall in the score if ablated (✓: q ≤ {result.level:g})"
    Bars(which, names, drops[rows], x=x).draw(bars)
    for text, drop in zip(bars.texts, result.drops[rows], strict=True):
        text.set_text("not measured" if math.isnan(drop) else text.get_text())
    tidy(examples, title=f"Closest examples at {result.layer}")
    for row, k in enumerate(rows):
        _draw_closest(examples, row, result.closest[k])
    examples.set(xlim=(0, _DRAWN_PATCHES), ylim=bars.get_ylim())
    examples.set_axis_off()
    for axes, chart in zip((a for each in below for a in each.subplots(1, 2)), curves, strict=True):
        chart.draw(axes)


def _draw_closest(axes: Axes, row: int, closest: tuple[bytes | str, ...]) -> None:
    phrases = [label(each, longest=64) for each in closest if isinstance(each, str)]
    axes.text(0, row, "\n".join(phrases[:_DRAWN_PHRASES]), va="center", fontsize=8.5, **LITERAL)
    for at, patch in enumerate(closest[:_DRAWN_PATCHES]):
        if isinstance(patch, bytes):
            tile = axes.inset_axes((at, row - 0.46, 0.96, 0.92), transform=axes.transData)
            tile.imshow(open_preview(patch))
            tile.set_axis_off()


def _completeness(result: Discovery) -> list[tuple[str, float]]:
    if result.completeness is None:
        return []
    rows = [("These concepts", result.completeness)]
    random = result.random_completeness
    if random is not None and len(random):
        rows.append(("Random directions, mean", float(random.mean())))
        rows.append((f"Random directions, best of {len(random)}", float(random.max())))
    return rows


def _curves(result: Discovery) -> list[Chart]:
    charts = []
    for curves, where, removing, removed in (
        (result.curves, "", "Ablating", "ablated"),
        (result.input_curves, " in the input", "Deleting", "deleted"),
    ):
        if curves is not None:
            kept = curves.keep, curves.keep_score
            gone = curves.delete, curves.delete_score
            charts.append(_curve(f"Keeping only some{where}", "Concepts kept", *kept))
            charts.append(_curve(f"{removing} some{where}", f"Concepts {removed}", *gone))
    return charts


def _curve(title: str, x: str, shares: dict[str, Any], scores: dict[str, Any]) -> Chart:
    """The share of inputs that stay in the class, or the score if that share hardly moves."""
    if np.ptp(shares["top"]) >= _TELLING_SHARE:
        orders = shares
        y = Axis.linear("Share in the class", [0, 1])
    else:
        orders = scores
        y = Axis.linear("Mean score", [*scores.values()])
    counts = np.arange(len(orders["top"]))
    series = [Series(name, counts, orders[key], *look) for key, (name, look) in _ORDERS.items()]
    return Chart(title, Axis.linear(x, counts, whole=True), y, series)


def _gallery(result: Discovery) -> tuple[list[int], list[int]]:
    """The concepts that get a whole card, and the others, each by importance of either sign.

    Cards go first to those that the headline may name. Then come the most important, and those that
    are significant, important or merged.
    """
    importance = np.nan_to_num(result.importance, nan=np.inf)
    order = np.argsort(-importance, kind="stable")[:_IN_THE_GALLERY].tolist()
    matters = (result.q_values <= result.level) | (importance >= _LEADING_IMPORTANCE)
    others = [k for k in order if matters[k] or k == order[0]]
    named = result._leading[: _LEADING - 1]
    leading = list(dict.fromkeys(named + others))[:_LEADING]
    return leading, [k for k in order if k not in leading]


def _minor_entry(result: Discovery, k: int) -> tuple[str, str, list[dict[str, str]]]:
    verdict = "significant" if result.q_values[k] <= result.level else "not significant"
    caption = f"Importance {number(result.importance[k], 2)}"
    if not np.isnan(result.q_values[k]):
        caption += f", {verdict}"
    return result.names[k], caption, [*map(preview_entry, result.closest[k][:_MINOR_PATCHES])]


def _entry(result: Discovery, k: int) -> dict[str, Any]:
    largest_drop = np.nan_to_num(np.abs(result.drops)).max()
    numbers = {
        "Importance": (result.importance[k], 2),
        "Fall if ablated": (result.drops[k], decimals_for(largest_drop)),
        "TCAV score": (result.tcav_scores[k], 2),
        "Stability": (result.stability[k], 2),
        "Selectivity": (result.selectivity[k], 2),
    }
    q = float(result.q_values[k])
    maps = []
    passages = []
    for firing in result.firings[k][:_FIRINGS]:
        preview = result.input_previews.get(firing.input)
        if firing.words:
            passages.append(lit_words(firing.words, firing.heat))
        elif isinstance(preview, bytes):
            maps.append({"picture": picture_uri(spotlight(preview, firing.heat))})
    return {
        "name": result.names[k],
        "drop": float(result.drops[k]),
        "importance": float(np.clip(np.nan_to_num(result.importance[k]), 0, 1)),
        "significant": q <= result.level,
        "q": _worded_q(q),
        "figures": {key: number(*each) for key, each in numbers.items() if not np.isnan(each[0])},
        "suggestions": result.suggestions[k][:_SUGGESTED_NAMES],
        "closest": [*map(preview_entry, result.closest[k][:_PATCHES])],
        "maps": maps,
        "passages": passages,
    }


def _worded_q(q: float) -> str | None:
    if math.isnan(q):
        return None
    return f"< {_LEAST_SHOWN_Q}" if q < _LEAST_SHOWN_Q else f"= {q:.2g}"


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


def _plane(result: Proposals) -> dict[str, Any]:
    """What the script needs. All of it is linear in the direction, so it blends exactly."""
    directions = result.candidates.directions[:EXPLORED]
    slopes = result.sensitivities[:EXPLORED].mean(axis=1)
    return {
        "names": list(result.candidates.names[:EXPLORED]),
        "cosines": (directions @ directions.T).tolist(),
        "projections": result.projections[:, :EXPLORED].T.tolist(),
        "slopes": slopes.tolist(),
        "decimals": decimals_for(float(np.abs(slopes).max())),
        "visible": _IN_THE_PANEL,
    }


def _trajectories(result: Dissection, k: int) -> dict[str, Any]:
    """A concept's strips of images or else its features' changes, and how the model follows."""
    asked = result.requested.mean(axis=0)
    reached = result.reached[:, k]
    low, high = np.quantile(reached, [0.1, 0.9], axis=0)
    series = [
        Series("Middle 80%", np.r_[asked, asked[::-1]], np.r_[low, high[::-1]], "interval"),
        Series("Ideal", asked, asked, "dashed", "muted"),
        Series("Mean", asked, reached.mean(axis=0), "joined"),
    ]
    x = Axis.linear("Requested probability", [0, 1])
    y = Axis.linear("Model’s probability", [0, 1])
    chart = Chart(f"Influence {result.influence[k]:z.2f}", x, y, series)
    strips = []
    changes = None
    if result.pictures is None:
        values = result.changes[k].ravel()
        largest = figures.strongest(values, _CHANGED_FEATURES)
        names = [result.features[at] for at in largest]
        unit = "Mean change, in standard deviations"
        changes = Bars(
            result.names[k], names, [round(float(v), 2) for v in values[largest]], x=unit
        )
    else:
        for strip, chances in zip(result.pictures[:_TRAJECTORIES, k], reached, strict=False):
            strips.append(list(zip(map(picture_uri, strip), chances.tolist(), strict=True)))
    return {"name": result.names[k], "strips": strips, "changes": changes, "chart": chart}


def _draw_dissection(result: Dissection, concepts: list[dict[str, Any]], figure: Figure) -> None:
    figure.set_size_inches(9, 3.1 * len(concepts))
    rows = figure.subplots(len(concepts), 2, squeeze=False, width_ratios=[1.3, 1])
    for k, (left, right) in enumerate(rows):
        if result.pictures is None:
            concepts[k]["changes"].draw(left)
        else:
            _draw_strips(left, result.pictures[:_TRAJECTORIES, k], result.reached[:, k])
            tidy(left, title=result.names[k])
        concepts[k]["chart"].draw(right)


def _draw_strips(axes: Axes, strips: np.ndarray, reached: np.ndarray) -> None:
    count, steps, height, width, _ = strips.shape
    for row, step in np.ndindex(count, steps):
        axes.imshow(strips[row, step], extent=(step, step + 0.94, row + 0.78, row))
        chance = f"{reached[row, step]:.2f}"
        axes.text(step + 0.47, row + 0.81, chance, ha="center", va="top", size=8)
    axes.set(xlim=(0, steps), ylim=(count, 0), aspect=0.94 / 0.78 * height / width)
    axes.set_axis_off()
