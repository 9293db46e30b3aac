"""Many predictions at once."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from conceptlens.core.seeding import generator
from conceptlens.games.terms import LONGEST_NAME, expanded
from conceptlens.inputs.views import TableView
from conceptlens.interactions.many.explanations import Explanations
from conceptlens.interactions.many.gap import Gap
from conceptlens.interactions.many.overview import target_of
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.wording import GOOD_FIDELITY
from conceptlens.reporting.figures import Axis, Bars, label, name_rows, strips, strongest, tidy
from conceptlens.reporting.regions import REGION_ASSETS, region_key
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE, decimals_for, number
from conceptlens.reporting.swarm import NO_SHADE, SHADES, Swarm, draw_swarms, is_shaded

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# How much is shown, chosen by eye so that a page and a figure stay readable.
_DRAWN = 15
_DRAWN_BELOW = 6
_DRAWN_INPUTS = 500
_LISTED_PLAYERS = 20
_LISTED_CONCEPTS = 50
_LISTED_INPUTS = 200
_PICTURED_INPUTS = 24  # Fewer, since each embeds its picture.
_CONCEPTS_OF_AN_INPUT = 3


def explanations(result: Explanations) -> Section:
    """Many predictions: the players by importance, a gap, the interactions, and each input."""
    overview = result._overview
    interactions = result._interactions
    listed = interactions.head(_LISTED_CONCEPTS)
    importance = overview.importance.head(_LISTED_PLAYERS if result._is_aligned else 0)
    subject = overview.subject or "each input's own target"
    axis = Axis.linear(f"Effect on {subject}", [0, *overview.effects["effect"].agg(["min", "max"])])
    drawn = generator(0, "drawn inputs").permutation(len(result))[:_DRAWN_INPUTS]
    swarms = []
    players = []
    for name, size in importance.items():
        rows = overview.of(name)
        rows = rows if len(rows) <= _DRAWN_INPUTS else rows[rows["input"].isin(drawn)]
        swarms.append(Swarm.of(name, rows, axis))
        players.append((swarms[-1], size, overview.reading(name), rows["value"].tolist()))
    has_regions = region_key(result[0].view, result[0].players) is not None
    named = sorted(zip(result.names, result, strict=True), key=lambda pair: not _is_poor(pair[1]))
    inputs = [
        {
            "label": name,
            "key": partial(region_key, each.view, each.players),
            "target": target_of(each),
            "fidelity": None if each.game else each.fidelity,
            "poor": _is_poor(each),
            "concepts": _strongest(each),
        }
        for name, each in named[: _PICTURED_INPUTS if has_regions else _LISTED_INPUTS]
    ]
    gap = result._gap
    return Section(
        title="What does the model rely on?",
        content={
            "players": players,
            "unlisted": len(overview.importance) - len(players),
            "axis": axis,
            "shades": SHADES if is_shaded(swarms) else (),
            "no_shade": NO_SHADE,
            "drawn": len(drawn),
            "subject": subject,
            "gap": gap,
            "shares": gap and _shares(gap, _LISTED_PLAYERS),
            "rows": list(listed.itertuples()),
            "concepts": len(interactions),
            "targets": list(dict.fromkeys(overview.targets)),
            "scale": max(listed["effect"].abs(), default=0.0),
            "decimals": decimals_for(overview.effects["effect"].abs().max()),
            "inputs": inputs,
            "is_averaged": isinstance(result[0].view, TableView) and result[0].view.is_averaged,
        },
        figure=partial(_draw, result, swarms[:_DRAWN], axis),
        settings={
            "Model": result[0].model,
            "Inputs": len(result),
            "Score": result[0].score.replace("_", "-"),
            "Baseline": "; ".join(dict.fromkeys(each.baseline for each in result)),
            "Method": " and ".join(sorted({each.method for each in result})),
            "Model evaluations": sum(each.evaluations for each in result),
            "Seed": str(result[0].seed),
        },
        assets=("many.css", *REGION_ASSETS) if has_regions else ("many.css",),
        warns=result._warns,
    )


def _draw(result: Explanations, swarms: list[Swarm], axis: Axis, figure: Figure) -> None:
    """The importance beside the swarms, and below them the gap and the interactions."""
    below = [_shares(result._gap, _DRAWN_BELOW)] if result._gap else []
    interactions = result._interactions.head(_DRAWN_BELOW)
    if len(interactions) or not swarms:
        below.append(_leading(interactions))
    counts = [len(swarms)] if swarms else []
    counts += [len(bars.names) for bars in below]
    parts = strips(figure, 11, *(1.1 + 0.34 * max(count, 2) for count in counts))
    if swarms:
        left, right = parts.pop(0).subplots(1, 2, sharey=True, width_ratios=(1, 2.5))
        sizes = result._overview.importance.head(len(swarms))
        bars = left.barh(range(len(sizes)), sizes, 0.65, color=PALETTE["muted"])
        left.bar_label(bars, [*map(number, sizes)], padding=3, fontsize=9)
        left.margins(x=0.35)
        tidy(left, title="Importance", x="Mean size of the effect")
        draw_swarms(right, swarms, title="Shapley values, one dot per input", x=axis.title)
        name_rows(left, [swarm.name for swarm in swarms], longest=24)
    for part, each in zip(parts, below, strict=True):
        each.draw(part.subplots())


def _shares(gap: Gap, count: int) -> Bars:
    shown = gap.frame.head(count)
    higher, lower = (label(group, longest=16) for group in (gap.higher, gap.lower))
    title = f"The gap of {number(gap.size)} between “{higher}” and “{lower}”"
    shares = shown["share"].tolist()
    errors = shown["standard_error"].fillna(0).tolist()
    return Bars(title, shown["player"].tolist(), shares, errors, x="Share ± standard error")


def _leading(shown: pd.DataFrame) -> Bars:
    targets = list(shown["target"].unique())
    names = []
    for row in shown.itertuples():
        name = label(str(row.concept), longest=36)
        if len(targets) > 1:
            name += f" → {label(str(row.target), longest=12)}"
        names.append(f"{name} ({row.found}/{row.possible})")
    x = f"Mean effect on {targets[0] if len(targets) == 1 else 'the target'}"
    return Bars(
        "The strongest interactions (found/possible)", names, shown["effect"], x=x, longest=70
    )


def _is_poor(result: Explanation) -> bool:
    return result.game is None and not result.fidelity >= GOOD_FIDELITY


def _strongest(result: Explanation) -> list[tuple[list[str], str, float]]:
    """The players, kind and effect of a few concepts, or of players if none were fitted."""
    names = result.players
    view = result.view
    if isinstance(view, TableView):
        names = tuple(f"{name} = {value}" for name, value in zip(names, view.values, strict=True))
    if result.game is not None:
        values = result.shapley()
        return [([names[k]], "and", values[k]) for k in strongest(values, _CONCEPTS_OF_AN_INPUT)]
    readable = [each for each in expanded(result.concepts) if len(each.indices) <= LONGEST_NAME]
    readable.sort(key=lambda each: -abs(each.effect))
    shown = readable[:_CONCEPTS_OF_AN_INPUT]
    return [([names[k] for k in each.indices], each.kind, each.effect) for each in shown]
