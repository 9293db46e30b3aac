"""Proposed directions, and a panel that turns one towards another."""

from typing import Any

import numpy as np

from conceptlens.discovery.proposals_result import EXPLORED, Proposals
from conceptlens.reporting.figures import Canvas, name_rows, tidy
from conceptlens.reporting.pictures import preview_entry
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import PALETTE, decimals_for

_IN_THE_PANEL = 8
_IN_A_GALLERY = 4
_MOST_DRAWN = 40


def describe(result: Proposals) -> Section:
    frame = result.to_frame()
    previews = list(map(preview_entry, result.previews))
    proposals = [
        {
            **row,
            "passed": result.significant[k],
            "previews": [
                previews[at] for at in np.argsort(-result.projections[:, k])[:_IN_A_GALLERY]
            ],
        }
        for k, row in enumerate(frame.head(EXPLORED).to_dict("records"))
    ]
    return Section(
        title="Which directions deserve a name?",
        content={
            "frame": frame,
            "proposals": proposals,
            "previews": previews,
            "plane": _plane(result),
        },
        settings={
            "Layer": result.candidates.layer,
            "Inputs": result.inputs,
            "Held out": len(result.held_out),
            "Random directions": len(result.null),
        },
        assets=("proposals.css", "proposals.js"),
    )


def draw(result: Proposals, canvas: Canvas) -> None:
    names = result.candidates.names[:_MOST_DRAWN]
    axes, rows = canvas.panels(7, 1.6 + 0.26 * len(names)), np.arange(len(names))
    kinds = {
        f"q ≤ {result.false_discovery_rate:g}": (result.significant[rows], "positive"),
        "Not significant": (~result.significant[rows], "line"),
    }
    for label, (chosen, tone) in kinds.items():
        if chosen.any():
            widths = result.strengths[rows[chosen]]
            axes.barh(rows[chosen], widths, 0.65, color=PALETTE[tone], label=label)
    axes.axvline(1, color=PALETTE["muted"], linestyle="--", label="Random directions")
    axes.legend(frameon=False, loc="lower right")
    name_rows(axes, names)
    tidy(axes, title=f"Proposals in {result.candidates.layer}", x="Strength")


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
