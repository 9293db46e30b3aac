"""Basis decomposition: a class's weights in concepts, and where each concept acts."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from conceptlens.directions.importance.basis_result import BasisDecomposition
from conceptlens.reporting.figures import (
    LITERAL,
    Canvas,
    draw_bars,
    label,
)
from conceptlens.reporting.pictures import open_preview, picture_uri, preview_entry
from conceptlens.reporting.sections import Section
from conceptlens.reporting.style import PALETTE, number

_SHOWN_INPUTS = 4
_MAPS_IN_A_FIGURE = 5
_NAMED_TOKENS = 4
_SIDE = 112
_CLASS_TOKENS = (0, 1, 2, 5)  # What vision transformers put before their patches.


def describe(result: BasisDecomposition) -> Section:
    return Section(
        title="Which concepts is this class made of?",
        content={
            "shares": _shares(result),
            "parts": _parts(result),
            "galleries": [_gallery(result, at) for at in list(result.heat_maps)[:_SHOWN_INPUTS]],
            "frame": result.to_frame(),
        },
        settings={
            "Layer": result.layer,
            "Inputs": len(result.logits),
            "Most concepts": result.max_concepts,
            "Seed": None,
        },
        assets=("basis.css",),
        warns=not result.linear,
    )


def draw(result: BasisDecomposition, canvas: Canvas) -> None:
    maps = _maps(result, 0) if result.heat_maps else []
    maps = maps[:-1][:_MAPS_IN_A_FIGURE] + maps[-1:]
    top, *below = canvas.strips(10, 1.4 + 0.35 * len(_parts(result)), *([2.3] if maps else []))
    left, right = top.subplots(1, 2)
    vector = "weight vector" if result.linear else "mean gradient (the head is not linear)"
    title, x = f"The class at {result.layer}", f"Share of the {vector}"
    draw_bars(left, *zip(*_shares(result), strict=True), most=24, title=title, x=x)
    title = "The input" if len(result.logits) == 1 else "The mean over the inputs"
    x = f"Part of {result.subject}"
    draw_bars(right, *zip(*_parts(result), strict=True), most=24, title=title, x=x)
    for strip in below:
        strip.supxlabel("Where each acts in the first input: blue adds, orange takes", fontsize=10)
        for axes, (title, heat) in zip(np.ravel(strip.subplots(1, len(maps))), maps, strict=True):
            axes.imshow(_overlay(heat, result.previews[0]))
            axes.set_title(label(title, most=26), fontsize=9, **LITERAL)
            axes.set_axis_off()


def _shares(result: BasisDecomposition) -> list[tuple[str, float]]:
    named = [(result.names[row], float(result.shares[row])) for row in result.chosen]
    return [*named, ("(residual)", max(1 - result.explained, 0))]


def _parts(result: BasisDecomposition) -> list[tuple[str, float]]:
    means = result.contributions.mean(axis=0)
    return [
        *((result.names[row], float(means[row])) for row in result.chosen),
        ("(residual)", float(result.residual_contributions.mean())),
        ("(bias)" if result.linear else "(bias and curvature)", float(result.biases.mean())),
    ]


def _maps(result: BasisDecomposition, at: int) -> list[tuple[str, np.ndarray]]:
    """A caption and a map for each chosen concept and the residual, each scaled to its own peak."""
    names, heat = (*result.names, "(residual)"), result.heat_maps[at]
    return [
        (
            f"{names[row]}: {number(heat[row].sum(), signed=True)}",
            heat[row] / (np.abs(heat[row]).max() or 1),
        )
        for row in (*result.chosen, -1)
    ]


def _gallery(result: BasisDecomposition, at: int) -> dict[str, Any]:
    preview, tokens = result.previews[at], result.tokens.get(at)
    tiles = [{"caption": f"Input {at}", **preview_entry(preview)}]
    for caption, heat in _maps(result, at):
        if tokens:
            order = np.argsort(-np.abs(heat), kind="stable")[:_NAMED_TOKENS]
            shown = {"text": " · ".join(tokens[place] for place in order if heat[place])}
        else:
            shown = {"picture": picture_uri(_overlay(heat, preview))}
        tiles.append({"caption": caption, **shown})
    return {"tiles": tiles, "is_text": bool(tokens)}


def _overlay(heat: np.ndarray, preview: bytes | str) -> np.ndarray:
    """Pixels of a map in [−1, 1], over the picture in pale grey where there is one."""
    grid = _grid(heat, is_picture=isinstance(preview, bytes))
    size, ground = (_SIDE, _SIDE // 4 if len(grid) == 1 else _SIDE), np.array(245.0)
    if isinstance(preview, bytes) and len(grid) > 1:
        picture = open_preview(preview).convert("L")
        size, ground = picture.size, 100 + 0.6 * np.asarray(picture)[..., None]
    resized = Image.fromarray(grid.astype(np.float32)).resize(size, Image.Resampling.NEAREST)
    values = np.asarray(resized)[..., None]
    colours = np.where(
        values < 0, *(ImageColor.getrgb(PALETTE[k]) for k in ("negative", "positive"))
    )
    opacity = 0.8 * np.abs(values)
    return np.asarray(opacity * colours + (1 - opacity) * ground).astype(np.uint8)


def _grid(heat: np.ndarray, *, is_picture: bool) -> np.ndarray:
    """Two axes: patches as their square, other sequences as a row, and volumes as their mean."""
    if heat.ndim > 1:
        return np.asarray(heat.reshape(-1, *heat.shape[-2:]).mean(axis=0))
    for skipped in _CLASS_TOKENS if is_picture else ():
        side = math.isqrt(max(len(heat) - skipped, 0))
        if side > 1 and side**2 == len(heat) - skipped:
            return heat[skipped:].reshape(side, side)
    return heat[None]
