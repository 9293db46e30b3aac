"""One explanation's concepts under several baselines."""

import numpy as np

from conceptlens.games.terms import LONGEST_NAME
from conceptlens.interactions.comparison import ARTEFACT, CHANGES, KEEPS, BaselineComparison
from conceptlens.reporting.figures import Canvas, add_key, label, name_rows, tidy
from conceptlens.reporting.sections import Section
from conceptlens.reporting.sections.explanation import is_poor, short_name
from conceptlens.reporting.style import PALETTE, decimals_for

_DRAWN = 12
_MARKS = {KEEPS: ("keeps", "✓"), CHANGES: ("changes", "≈"), ARTEFACT: ("artefact", "✗")}
_COLOURS = (PALETTE["ink"], PALETTE["positive"], PALETTE["negative"], "#009e73", "#cc79a7")


def describe(result: BaselineComparison) -> Section:
    first, verdicts = result.explanation, result.verdicts
    readable = [k for k, each in enumerate(first.concepts) if len(each.indices) <= LONGEST_NAME]
    scale = float(np.abs(result.effects[readable]).max(initial=0))
    return Section(
        title="Do the concepts depend on the baseline?",
        content={
            "rows": [
                (short_name(first.concepts[k]), result.effects[k].tolist(), verdicts[k])
                for k in _order(result)
            ],
            "marks": _MARKS,
            "scale": scale,
            "decimals": decimals_for(scale),
        },
        settings={
            "Model": first.model,
            "Explained": first.subject,
            "Players": len(first.players),
            "Method": first.method,
            "Model evaluations": result.evaluations,
            "Seed": str(first.seed),
        },
        assets=("many.css",),
        warns=is_poor(first),
    )


def draw(result: BaselineComparison, canvas: Canvas) -> None:
    shown = _order(result)[:_DRAWN]
    axes = canvas.panels(9, max(1.6 + 0.35 * len(shown), 3))
    offsets, marks = np.linspace(-0.2, 0.2, len(result.baselines)), []
    for k, effects in enumerate(result.effects[shown].T):
        colour, rows = _COLOURS[k % len(_COLOURS)], np.arange(len(shown)) + offsets[k]
        marks += axes.plot(effects, rows, "os^Dv"[k % 5], color=colour, markersize=5)
    axes.axvline(0, color=PALETTE["muted"], linewidth=0.8)
    axes.grid(axis="y", color=PALETTE["line"])
    concepts, verdicts = result.explanation.concepts, result.verdicts
    name_rows(
        axes,
        [f"{label(short_name(concepts[k]), most=36)} ({_MARKS[verdicts[k]][0]})" for k in shown],
    )
    add_key(canvas.figure, marks, result.baselines, loc="outside right upper")
    tidy(axes, title="Effects under each baseline", x=f"Effect on {result.explanation.subject}")


def _order(result: BaselineComparison) -> list[int]:
    """Strongest first, with the concepts of very many players last."""
    concepts = result.explanation.concepts
    return sorted(range(len(concepts)), key=lambda k: len(concepts[k].indices) > LONGEST_NAME)
