"""A concept's causal effect, beside the difference that is merely observed."""

import numpy as np

from conceptlens.directions.causal.result import METHODS, CausalEffect
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.pictures import preview_entry
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import PALETTE, decimals_for

_SHOWN_VALUES = 6


def describe(result: CausalEffect) -> Section:
    effects, errors = result.effects[..., result._focus], result.standard_errors[..., result._focus]
    titles = [METHODS[method] for method in result.methods]
    return Section(
        title="Does the concept cause the output?",
        content={
            "groups": [
                (
                    _change(result, row),
                    list(zip(titles, effects[:, row], errors[:, row], strict=True)),
                )
                for row in _strongest(result)
            ],
            "scale": float(np.abs(effects).max()),
            "decimals": decimals_for(float(np.abs(effects).max())),
            "sizes": [(METHODS[method], result.size(method)) for method in result.methods],
            "galleries": {
                METHODS[method]: {
                    value: list(map(preview_entry, previews))
                    for value, previews in list(strips.items())[:_SHOWN_VALUES]
                }
                for method, strips in result.previews.items()
            },
        },
        settings={
            "Inputs": result.inputs,
            "VAE epochs": result.epochs,
            "EncDec compares with": result.comparator,
            "Variance kept by the VAE": result.explained,
            "Predictions kept by the VAE": result.agreement,
            "Leakage into its code": result.leakage,
        },
    )


def draw(result: CausalEffect, canvas: Canvas) -> None:
    rows = _strongest(result)
    height = 0.7 + len(rows) * (0.6 + 0.35 * len(result.methods))
    panels = canvas.panels(9, height, len(rows), sharex=True, squeeze=False)[:, 0]
    for axes, row in zip(panels, rows, strict=True):
        draw_bars(
            axes,
            [METHODS[method] for method in result.methods],
            result.effects[:, row, result._focus].tolist(),
            errors=result.standard_errors[:, row, result._focus].tolist(),
            title=_change(result, row),
            x=f"Change in {result.subject}, ± one standard error" if row == rows[-1] else "",
        )
        if result.methods[-1] == "observed":
            axes.patches[-1].set_color(PALETTE["line"])


def _strongest(result: CausalEffect) -> list[int]:
    strengths = np.abs(result.effects[0, :, result._focus])
    return [int(row) for row in np.argsort(-strengths, kind="stable")[:_SHOWN_VALUES]]


def _change(result: CausalEffect, row: int) -> str:
    others = f"“{result.values[0]}”" if len(result.values) == 2 else "another value"
    return f"Setting {result.concept} to “{result.rows[row]}” rather than {others}"
