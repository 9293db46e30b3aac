"""Images embedded in a page, and heat maps over them."""

import base64
import io
import math

import numpy as np
from PIL import Image, ImageColor, ImageOps

from conceptlens.core.outlines import outlined
from conceptlens.reporting.style import PALETTE

_LONGEST_SIDE = 768  # Pixels. About as wide as a page shows an image; more would only add bytes.
_LOSSLESS_SIDE = 96  # In a smaller image single pixels are seen, and JPEG would blur them.
_JPEG_QUALITY = 88  # This and the next were chosen by eye.
_MOST_OPACITY = 0.8  # Of a heat map, so that the image shows through.
_MAP_SIDE = 112  # Pixels. A smaller thumbnail leaves no room for an outline.
_CLASS_TOKENS = (0, 1, 2, 5)  # What vision transformers put before their patches.


def picture_uri(pixels: np.ndarray) -> str:
    """A data URI for uint8 pixels ``(h, w, 3)``. Small images keep every pixel, and crisply."""
    picture = Image.fromarray(pixels)
    content = io.BytesIO()
    if max(picture.size) <= _LOSSLESS_SIDE:
        kind = "png"
        zoom = 2 * _LOSSLESS_SIDE // max(picture.size)
        size = (picture.width * zoom, picture.height * zoom)
        picture.resize(size, Image.Resampling.NEAREST).save(content, kind)
    else:
        kind = "jpeg"
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        picture.save(content, kind, quality=_JPEG_QUALITY)
    return _data_uri(content.getvalue(), kind)


def preview_entry(preview: bytes | str) -> dict[str, str]:
    """A JPEG thumbnail or a line of text, as the ``previews`` macro takes it."""
    if not isinstance(preview, bytes):
        return {"text": preview}
    is_small = max(_opened(preview).size) < _MAP_SIDE
    return {"picture": _data_uri(preview, "jpeg"), "class": "coarse" if is_small else ""}


def open_preview(preview: bytes) -> Image.Image:
    """A thumbnail, with a small one enlarged so that there is room to draw on it."""
    picture = _opened(preview).convert("RGB")
    if max(picture.size) >= _MAP_SIDE:
        return picture
    return ImageOps.contain(picture, (_MAP_SIDE, _MAP_SIDE), Image.Resampling.NEAREST)


def spotlight(preview: bytes, heat: np.ndarray) -> np.ndarray:
    """The preview's pixels, with ``heat`` outlined."""
    return outlined(np.asarray(open_preview(preview)), heat)


def overlay(heat: np.ndarray, preview: bytes | str) -> np.ndarray:
    """Pixels of a map in [−1, 1], over the image in pale grey where there is one."""
    grid = _grid(heat, is_picture=isinstance(preview, bytes))
    size = (_MAP_SIDE, _MAP_SIDE // 4 if len(grid) == 1 else _MAP_SIDE)
    ground = np.array(245.0)
    if isinstance(preview, bytes) and len(grid) > 1:
        picture = open_preview(preview).convert("L")
        size = picture.size
        ground = 100 + 0.6 * np.asarray(picture)[..., None]
    resized = Image.fromarray(grid.astype(np.float32)).resize(size, Image.Resampling.NEAREST)
    values = np.asarray(resized)[..., None]
    negative = ImageColor.getrgb(PALETTE["negative"])
    positive = ImageColor.getrgb(PALETTE["positive"])
    colours = np.where(values < 0, negative, positive)
    opacity = _MOST_OPACITY * np.abs(values)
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


def _opened(preview: bytes) -> Image.Image:
    """Only as JPEG: it may come from a stranger's file, and Pillow runs PostScript to open EPS."""
    return Image.open(io.BytesIO(preview), formats=["JPEG"])


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
