"""An audit, a check and a repair."""

from __future__ import annotations

from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from conceptlens.auditing.check_result import Check
from conceptlens.auditing.findings import Finding, Previews
from conceptlens.auditing.headline import by_gap, on_gap
from conceptlens.auditing.repairing.result import Repair
from conceptlens.auditing.result import Audit
from conceptlens.inputs.masking.words import find_words
from conceptlens.reporting import figures
from conceptlens.reporting.figures import Bars
from conceptlens.reporting.pictures import preview_entry
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWN = 15  # Rows of a figure, as many as read well at its height.
_ASSETS = ("discovery.css", "audit.css")
_CLASSES_SHOWN = 8  # In the overview, and beside a concept. The others are counted.
_CHANGES_SHOWN = 12
_PROXIES_SHOWN = 6
_ACTIONS = {
    "add": ("Added", "Added to {} inputs of other classes"),
    "remove": ("Removed", "Removed from {} inputs"),
    "swap": ("Swapped", "Swapped for a counterpart in {} inputs"),
}


def audit(result: Audit) -> Section:
    """What deserves a look, with its evidence, and then the other concepts."""
    leading, minor = result._reported()
    if result.input_kind == "row":  # The table says all there is to say of the other columns.
        minor = []
    drawn = result._ranked()[:_DRAWN]
    names = [f"{each.label}: {each.title}" for each in drawn]
    flips = [round(each.flips - each.control, 2) for each in drawn]
    bars = (
        Bars(
            "Importance",
            names,
            [round(f.importance, 2) for f in drawn],
            x="Share of the gap in log-odds",
        ),
        Bars(
            "Its most telling edit",
            [""] * len(drawn),
            flips,
            x="Share flipped, minus the control’s",
        ),
    )
    return Section(
        title="What does each class rely on?",
        content={
            "leading": [_entry(result, each) for each in leading],
            "minor": [_entry(result, each) for each in minor],
            "overview": _overview(result),
            "groups": result.by_group() if result.groups else None,
            "is_table": result.input_kind == "row",
            "slices": result.slices().drop(columns="p_value"),
            "proxies": _proxies(result),
            "changed": None if result.previous is None else _changes(result),
            "frame": _figures(result),
        },
        figure=figures.panels(10, 1.4 + 0.32 * len(drawn), *(each.draw for each in bars)),
        settings={"Inputs": len(result.labels)},
        assets=_ASSETS,
    )


def check(result: Check) -> Section:
    """Each forbidden concept's reliance, and the inputs that tested it."""
    names = [result._name(k) for k in range(len(result.concepts))]
    bars = Bars(
        f"Reliance (up to {result.limits.max():g} is allowed)",
        names,
        result.reliance,
        result.standard_errors,
        x="Share of the gap in log-odds, or difference in accuracy",
    )
    edited = [[*map(preview_entry, each)] for each in result.edited]

    def draw(axes: Axes) -> None:
        bars.draw(axes)
        line = axes.axvline(result.limits.max(), color=PALETTE["ink"], linestyle="--")
        figures.add_key(axes.figure, [line], ["Threshold"], loc="outside upper right")

    return Section(
        title="Is the model within its limits?",
        content={"bars": bars, "edited": zip(names, result.tried, edited, strict=True)},
        figure=figures.panels(7, 1.7 + 0.4 * len(edited), draw),
        settings={"Threshold": result.threshold},
        assets=_ASSETS,
        warns=not result.passed,
    )


def repair(result: Repair) -> Section:
    """Each measure before and after."""
    frame = result.to_frame()
    accuracies = frame[frame["measure"] == "accuracy"].head(_DRAWN)

    def draw(axes: Axes) -> None:
        for offset, column, tone in ((-0.18, "before", "line"), (0.18, "after", "positive")):
            rows = np.arange(len(accuracies)) + offset
            axes.barh(rows, accuracies[column], 0.34, color=PALETTE[tone], label=column)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        figures.name_rows(axes, accuracies["group"].tolist())
        figures.tidy(axes, title="Real inputs", x="Accuracy")

    return Section(
        title="Did the repair work?",
        content={"measures": {k: v.to_dict("records") for k, v in frame.groupby("measure")}},
        figure=figures.panels(8, 1.3 + 0.4 * len(accuracies), draw),
        settings={"Model": result.original},
        assets=_ASSETS,
        warns=bool(result.problems),
    )


def _overview(result: Audit) -> dict[Any, list[Finding]]:
    """The concepts of the classes whose concepts lead."""
    labels = list(dict.fromkeys(each.label for each in result._ranked()))[:_CLASSES_SHOWN]
    return {label: [each for each in result.findings if each.label == label] for label in labels}


def _figures(result: Audit) -> pd.DataFrame:
    frame = result.to_frame().drop(columns="cut_off").fillna({"name": "–"})
    if result.input_kind != "row":
        return frame
    frame["name"] = [each.names[1] for each in result.findings]
    return frame.drop(columns="kind").sort_values("importance", ascending=False, kind="stable")


def _proxies(result: Audit) -> list[Bars]:
    """For each pair of groups, the columns with the largest shares of their gap."""
    found = []
    for proxies in by_gap(result.proxy_shares):
        title = on_gap(proxies[0], sum(each.share for each in proxies))
        rows = [(each.column, each.share, each.standard_error) for each in proxies[:_PROXIES_SHOWN]]
        found.append(Bars(title, *map(list, zip(*rows, strict=True))))
    return found


def _changes(result: Audit) -> pd.DataFrame:
    """Without their texts, which a saved audit does not keep."""
    return result.changed().drop(columns="text", errors="ignore").head(_CHANGES_SHOWN)


def _entry(result: Audit, found: Finding) -> dict[str, Any]:
    row = result._row(found)
    shares = {
        "Importance": row["importance"],
        "Right where present": row["accuracy_with"],
        "Right where absent": row["accuracy_without"],
    }
    numbers = {key: f"{each:z.0%}" for key, each in shares.items() if pd.notna(each)}
    if found.errors_tried is None:
        numbers["Errors that go with it"] = f"{found.errors:,}"
    elif found.errors_tried:
        numbers["Errors its edits mend"] = f"{found.errors:,} of {found.errors_tried:,} tried"
    in_classes = sorted(result._shares(found).items(), key=lambda each: -each[1])
    in_classes.sort(key=lambda each: each[0] != found.label)
    words = found.names if found.kind == "words" else ()
    return {
        "found": found,
        "description": result._description(found),
        "figures": numbers,
        "shares": in_classes[:_CLASSES_SHOWN],
        "more_classes": in_classes[_CLASSES_SHOWN:],
        "edits": [(_ACTIONS[each.action][0], each) for each in found.edits],
        "caption": _ACTIONS[found.action][1].format(found.hosts),
        "examples": _marked(found.examples, words),
        "edited": _marked(found.edited, words),
        "controls": _marked(found.controls, ()),
    }


def _marked(previews: Previews, words: tuple[str, ...]) -> list[dict[str, Any]]:
    """Each text in pieces, of which every second is one of the words."""
    spellings = {each for word in words for each in (word, word.lower(), word.capitalize())}
    entries: list[dict[str, Any]] = [*map(preview_entry, previews)]
    for entry in entries:
        if "text" in entry:
            text = entry["text"]
            cuts = [0, *chain(*find_words(text, spellings)), len(text)]
            entry["pieces"] = [text[start:end] for start, end in pairwise(cuts)]
    return entries
