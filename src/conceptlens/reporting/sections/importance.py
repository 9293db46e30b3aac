"""How much each concept moves one score: its part, its slope, its share and its causal effect."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from conceptlens.directions.causal.result import METHODS, CausalEffect
from conceptlens.directions.importance.results.basis import BasisDecomposition
from conceptlens.directions.importance.results.integrated import BASELINES, IntegratedSensitivity
from conceptlens.directions.importance.results.regression import RegressionConcepts
from conceptlens.reporting.figures import LITERAL, Bars, label, panels, strips, strongest
from conceptlens.reporting.pictures import overlay, picture_uri, preview_entry
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import PALETTE, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# How much is shown, chosen by eye so that a page and a figure stay readable.
_MOST_RANKED = 30
_SHOWN_INPUTS = 4
_MAPS_IN_A_FIGURE = 5
_NAMED_TOKENS = 4
_SHOWN_VALUES = 6


def integrated_sensitivity(result: IntegratedSensitivity) -> Section:
    """The mean for each concept, and its range over inputs."""
    frame = result.to_frame().drop(columns="layer")
    if len(result.local) > 1:
        frame = frame.assign(lowest=result.local.min(axis=0), highest=result.local.max(axis=0))
    rows = strongest(result.values, _MOST_RANKED)
    errors = result.standard_errors
    names = [result.names[row] for row in rows]
    values = result.values[rows]
    title = f"Integrated conceptual sensitivity at {result.layer}"
    x = f"Part of {result.subject}{'' if errors is None else ', ± one standard error'}"
    drawn = Bars(title, names, values, None if errors is None else errors[rows], x=x)
    return Section(
        title="How much of the score does each concept carry?",
        content={"bars": Bars(title, names, values), "frame": frame},
        figure=panels(8, 1.5 + 0.35 * len(rows), drawn.draw),
        settings={
            "Inputs": len(result.local),
            "Baseline": BASELINES[result.baseline],
            "Quadrature points": result.steps,
            "Seed": None,
        },
    )


def regression_concepts(result: RegressionConcepts) -> Section:
    """How well a layer holds each measure, and how the score follows it."""
    names = result.concepts.names
    layer = result.concepts.layer
    title = "Br score" if result.has_br else "Mean sensitivity"
    values = result.br if result.has_br else result.to_frame()["sensitivity"]
    relevance = Bars(title, names, values, x=f"For {result.subject}")
    fits = Bars("Held-out R²", names, result.r2, x=f"At {layer}")
    return Section(
        title="Does the score follow these measures?",
        content={"relevance": relevance, "fits": fits},
        figure=panels(9, 1.5 + 0.35 * len(names), relevance.draw, fits.draw, sharey=True),
        settings={
            "Layer": layer,
            "Measured examples": result.examples,
            "Inputs": len(result.sensitivities),
        },
    )


def basis_decomposition(result: BasisDecomposition) -> Section:
    """A class's weights in concepts, and where each concept acts."""
    chosen = list(result.chosen)
    names = [*(result.names[row] for row in chosen), "(residual)"]
    vector = "weight vector" if result.linear else "mean gradient (the head is not linear)"
    title = f"The class at {result.layer}"
    x = f"Share of the {vector}"
    values = [*result.shares[chosen], max(1 - result.explained, 0)]
    shares = Bars(title, names, values, x=x, longest=24)

    title = "The input" if len(result.logits) == 1 else "The mean over the inputs"
    names = [*names, "(bias)" if result.linear else "(bias and curvature)"]
    values = [*result.contributions.mean(axis=0)[chosen]]
    values += [result.residual_contributions.mean(), result.biases.mean()]
    parts = Bars(title, names, values, x=f"Part of {result.subject}", longest=24)
    galleries = [_gallery(result, at) for at in list(result.heat_maps)[:_SHOWN_INPUTS]]
    return Section(
        title="Which concepts is this class made of?",
        content={"shares": shares, "parts": parts, "galleries": galleries},
        figure=partial(_draw_basis, result, shares, parts),
        settings={"Inputs": len(result.logits), "Most concepts": result.max_concepts, "Seed": None},
        assets=("basis.css",),
        warns=not result.linear,
    )


def causal_effect(result: CausalEffect) -> Section:
    """A concept's causal effect, beside the difference that is merely observed."""
    effects = result.effects[..., result._focus]
    errors = result.standard_errors[..., result._focus]
    methods = [METHODS[method] for method in result.methods]
    rows = strongest(effects[result._leading], _SHOWN_VALUES)
    groups = [Bars(result._setting(row), methods, effects[:, row], errors[:, row]) for row in rows]
    galleries = {
        METHODS[method]: {
            value: list(map(preview_entry, previews))
            for value, previews in list(by_value.items())[:_SHOWN_VALUES]
        }
        for method, by_value in result.previews.items()
    }
    return Section(
        title="Does the concept cause the output?",
        content={"groups": groups, "scale": np.abs(effects).max(), "galleries": galleries},
        figure=partial(_draw_causal_effect, result, groups),
        settings={
            "VAE epochs": result.epochs,
            "EncDec compares with": result.comparator,
            "Variance kept by the VAE": result.explained,
            "Predictions kept by the VAE": result.agreement,
            "Leakage into its code": result.leakage,
        },
        warns=result._is_doubtful,
    )


def _draw_causal_effect(result: CausalEffect, groups: list[Bars], figure: Figure) -> None:
    figure.set_size_inches(9, 0.7 + len(groups) * (0.6 + 0.35 * len(result.methods)))
    column = figure.subplots(len(groups), sharex=True, squeeze=False)[:, 0]
    for axes, bars in zip(column, groups, strict=True):
        bars.draw(axes)
        if result.methods[-1] == "observed":
            axes.patches[-1].set_color(PALETTE["line"])
    x = f"Change in {result.subject}, ± one standard error"
    column[-1].set_xlabel(label(x, longest=70), **LITERAL)


def _draw_basis(result: BasisDecomposition, shares: Bars, parts: Bars, figure: Figure) -> None:
    maps = _maps(result, 0) if result.heat_maps else []
    maps = maps[:-1][:_MAPS_IN_A_FIGURE] + maps[-1:]
    top, *below = strips(figure, 10, 1.4 + 0.35 * len(parts.names), *([2.3] if maps else []))
    for axes, bars in zip(top.subplots(1, 2), (shares, parts), strict=True):
        bars.draw(axes)
    for strip in below:
        strip.supxlabel("Where each acts in the first input: blue adds, orange takes", fontsize=10)
        for axes, (title, heat) in zip(np.ravel(strip.subplots(1, len(maps))), maps, strict=True):
            axes.imshow(overlay(heat, result.previews[0]))
            axes.set_title(label(title, longest=26), fontsize=9, **LITERAL)
            axes.set_axis_off()


def _maps(result: BasisDecomposition, at: int) -> list[tuple[str, np.ndarray]]:
    """A caption and a map for each chosen concept and the residual, each scaled to its own peak."""
    names = (*result.names, "(residual)")
    heat = result.heat_maps[at]
    return [
        (
            f"{names[row]}: {number(heat[row].sum(), signed=True)}",
            heat[row] / (np.abs(heat[row]).max() or 1),
        )
        for row in (*result.chosen, -1)
    ]


def _gallery(result: BasisDecomposition, at: int) -> dict[str, Any]:
    preview = result.previews[at]
    tokens = result.tokens.get(at)
    tiles = [{"caption": f"Input {at}", **preview_entry(preview)}]
    for caption, heat in _maps(result, at):
        if tokens:
            order = strongest(heat, _NAMED_TOKENS)
            shown = {"text": " · ".join(tokens[place] for place in order if heat[place])}
        else:
            shown = {"picture": picture_uri(overlay(heat, preview))}
        tiles.append({"caption": caption, **shown})
    return {"tiles": tiles, "is_text": bool(tokens)}
