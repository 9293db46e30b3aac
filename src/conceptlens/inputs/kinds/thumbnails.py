"""Small JPEG images of examples, for reports."""

import io

import numpy as np
import torch
from PIL import Image, ImageDraw

from conceptlens.core.outlines import outlined
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.images import input_to_pixels

_THUMBNAIL_SIDE = 112  # In pixels: half of the usual 224, so that a report can hold hundreds.
_QUALITY = 80  # Of JPEG, out of 100.
_QUALITY_IF_MAGNIFIED = 95  # The most that Pillow advises.
_MARGIN = 0.05  # Above and below a sketch's lines, as a share of its height.
_LINE_WIDTH = 3  # In pixels, before the sketch is halved to smooth it.
_LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def thumbnail(
    bundle: ModelBundle,
    tensor: torch.Tensor,
    *,
    side: int = _THUMBNAIL_SIDE,
    heat: np.ndarray | None = None,
) -> bytes:
    """Of a model's input ``(channels, h, w)``. A small one keeps its size.

    Args:
        heat: a map to outline. A small image is then enlarged, to make room for the line.
    """
    picture = Image.fromarray(input_to_pixels(bundle, tensor))
    picture.thumbnail((side, side), reducing_gap=None)
    if heat is not None:
        zoom = max(_THUMBNAIL_SIDE // max(picture.size), 1)
        larger = np.asarray(picture).repeat(zoom, axis=0).repeat(zoom, axis=1)
        return _jpeg(Image.fromarray(outlined(larger, heat)))
    if max(picture.size) < _THUMBNAIL_SIDE:
        # A report magnifies it, and so would magnify the usual loss too.
        return _jpeg(picture, quality=_QUALITY_IF_MAGNIFIED, subsampling="4:4:4")
    return _jpeg(picture)


def sketch(bundle: ModelBundle, values: torch.Tensor) -> bytes:
    """A few channels as lines over the longer axis, on one scale; many as a grey image."""
    lines = (values if values.shape[1] > values.shape[0] else values.T).float().nan_to_num()
    if len(lines) > len(_LINE_COLOURS):
        return thumbnail(bundle, values[None])
    side = 2 * _THUMBNAIL_SIDE
    picture = Image.new("RGB", (side, side), "white")
    extent = float(lines.max() - lines.min()) or 1.0
    depths = (lines.max() - lines) / extent
    heights = side * (_MARGIN + (1 - 2 * _MARGIN) * depths)
    times = torch.linspace(0, side, lines.shape[1]).tolist()
    for line, colour in zip(heights.tolist(), _LINE_COLOURS, strict=False):
        points = list(zip(times, line, strict=True))
        ImageDraw.Draw(picture).line(points, fill=colour, width=_LINE_WIDTH, joint="curve")
    return _jpeg(picture.reduce(2))


def _jpeg(picture: Image.Image, *, quality: int = _QUALITY, subsampling: str = "4:2:0") -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality, subsampling=subsampling, optimize=True)
    return file.getvalue()
