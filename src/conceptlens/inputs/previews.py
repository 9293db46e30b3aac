"""Small likenesses of examples, for reports."""

import io
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from PIL import Image, ImageDraw

from conceptlens.network.batches import leaves
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.images import input_to_pixels

_THUMBNAIL_SIDE = 112
_LONGEST_TEXT = 200
_SHOWN_VALUES = 12
_LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def preview(bundle: ModelBundle, example: Any) -> bytes | str:
    """A JPEG thumbnail of a decoded picture or series, or a line of text for anything else."""
    first = leaves(example)[0]
    if isinstance(example, Mapping) and "input_ids" in example and bundle.tokenizer is not None:
        first = bundle.tokenizer.decode(example["input_ids"], skip_special_tokens=True)
    if isinstance(first, pd.Series):
        first = ", ".join(f"{name} = {_short(value)}" for name, value in first.items())
    if isinstance(first, torch.Tensor):
        if first.ndim == 3 and len(first) <= 4:
            return _thumbnail(bundle, first)
        if first.ndim == 2 and first.is_floating_point() and max(first.shape) > _SHOWN_VALUES:
            return _sketch(bundle, first)
        shown = ", ".join(map(_short, first.flatten()[:_SHOWN_VALUES].tolist()))
        return shown + ", …" * (first.numel() > _SHOWN_VALUES)
    text = " ".join(str(first).split())
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _thumbnail(bundle: ModelBundle, tensor: torch.Tensor) -> bytes:
    picture = Image.fromarray(input_to_pixels(bundle, tensor))
    scale = _THUMBNAIL_SIDE / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC
    return _jpeg(picture.resize(size, resample))


def _sketch(bundle: ModelBundle, values: torch.Tensor) -> bytes:
    """A few channels as lines over the longer axis, on one scale; many as a grey picture."""
    lines = (values if values.shape[1] > values.shape[0] else values.T).float().nan_to_num()
    if len(lines) > len(_LINE_COLOURS):
        return _thumbnail(bundle, values[None])
    side = 2 * _THUMBNAIL_SIDE
    picture = Image.new("RGB", (side, side), "white")
    heights = (lines.max() - lines) / (lines.max() - lines.min()).clamp(min=1e-30)
    times = torch.linspace(0, side, lines.shape[1]).tolist()
    for line, colour in zip((side * (0.05 + 0.9 * heights)).tolist(), _LINE_COLOURS, strict=False):
        ImageDraw.Draw(picture).line(list(zip(times, line, strict=True)), colour, 3, "curve")
    return _jpeg(picture.reduce(2))


def _jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80)
    return file.getvalue()


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
