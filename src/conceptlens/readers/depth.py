"""The levels of images that have more than eight bits, as float32 ``(h, w, 1 or 3)`` in [0, 1].

The scale is fixed by the format, since stretching would erase differences between images.
"""

import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt

AS_ARRAY = "read it with a library such as tifffile or OpenCV, and give the array"
CUT_TO_EIGHT_BITS = (
    f"An image with more than 8 bits per channel was cut to 8, {{}}. To keep every bit, {AS_ARRAY} "
    "in the form that the model takes."
)

_BITS = "CONCEPTLENS_IMAGE_BITS"
_WHITE = 65_535
# Cameras and scanners store 10, 12 or 14 bits in 16, and so never reach this value.
_BEYOND_14_BITS = 2**14
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class UnknownWhite(ConceptLensError):
    """A sound file does not say which value is white."""


def tags_of(picture: Image.Image) -> dict[int, Any]:
    """A TIFF's tags. Other formats have none."""
    return getattr(picture, "tag_v2", {})


def grey_levels(picture: Image.Image) -> np.ndarray | None:
    """Of a deep grey image, which Pillow's own conversion would clip to white."""
    if not re.fullmatch(r"F|I|I;16.?", picture.mode):
        return None
    if picture.mode == "I" and picture.format == "TIFF":
        raise ConceptLensError(
            "Its pixels are signed or 32-bit integers, which have no standard value for white."
        )
    values, tags = np.array(picture, dtype=np.float32)[..., None], tags_of(picture)
    white = 1 if picture.mode == "F" else 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    if not (values.min() >= 0 and values.max() <= white):
        raise ConceptLensError(
            f"The image's values run from {values.min():g} to {values.max():g}, "
            f"but white is {white:,} in its format."
        )
    if white == _WHITE:
        white = _white(values.max(), tags)
    # Scans often store white as zero, which Pillow undoes only up to eight bits.
    is_inverted = tags.get(Tag.PhotometricInterpretation) == 0
    return (white - values if is_inverted else values) / np.float32(white)


def colour_levels(
    picture: ImageFile.ImageFile, load_again: Callable[[list[Any]], Image.Image]
) -> np.ndarray | None:
    """Of a 16-bit colour file that is opened but not yet loaded.

    Pillow keeps each value's high byte. Told that the bytes lie the other way round, it keeps the
    low one. ``load_again`` decodes the file with the tiles that it is given.
    """
    if len(picture.getbands()) == 1:
        return None
    tags = tags_of(picture)
    in_planes = tags.get(Tag.PlanarConfiguration) == 2 and tags[Tag.BitsPerSample][0] == 16
    if in_planes:  # Pillow would take uncompressed planes for 8-bit ones.
        order = "L" if getattr(tags, "prefix", b"") == b"II" else "B"
        picture.tile = _with_layout(picture.tile, "^[RGBA]$", lambda band: f"{band[0]};16{order}")
    low = _with_layout(picture.tile, "(?<=;16)[BLN]", lambda order: _SWAPPED[order[0]])
    is_deep_ppm = any(codec.startswith("ppm") and args[-1] > 255 for codec, *_, args in low)
    if low == picture.tile and not is_deep_ppm:
        return None
    codec, *_, layout = low[0]
    is_plain = re.search(r"\b(RGB[AX]?|R);16", str(layout)) and "transparency" not in picture.info
    if not is_plain or (in_planes and codec == "libtiff"):
        if not is_deep_ppm:  # That format states its white, and Pillow scales by it.
            _check_high_bytes(load_again(picture.tile), tags)
        note_doubt(CUT_TO_EIGHT_BITS.format("as Pillow reads only 8 from this kind of file"))
        return None
    values = 256 * np.array(load_again(picture.tile), dtype=np.float32) + np.array(load_again(low))
    white = _white(values[..., :3].max(), tags)
    levels = values[..., :3] / np.float32(white)
    if picture.mode == "RGBA":
        alpha = values[..., 3:]
        levels = 1 - (1 - levels) * (alpha / np.float32(white if alpha.max() <= white else _WHITE))
    return levels


def high_bytes(levels: np.ndarray) -> np.ndarray:
    """Deep colours in eight bits, as Pillow gives them when they fill all sixteen."""
    return (np.rint(levels * _WHITE).astype(np.uint16) >> 8).astype(np.uint8)


def _with_layout(tiles: list[Any], part: str, new: Callable[[re.Match[str]], str]) -> list[Any]:
    """Tiles with ``part`` of the raw mode replaced. It is their argument, or the first of them."""

    def changed(args: Any) -> Any:
        if isinstance(args, tuple) and args:
            return (changed(args[0]), *args[1:])
        return re.sub(part, new, args) if isinstance(args, str) else args

    return [tile._replace(args=changed(tile.args)) for tile in tiles]


def _white(brightest: float, tags: dict[int, Any]) -> int:
    """Of a 16-bit file: as the file or the user says, or else 65,535 if the values need 16 bits."""
    stated = int(np.max(tags.get(Tag.MaxSampleValue, 0)))
    if brightest <= stated and 255 < stated < _WHITE:
        return stated
    bits = os.environ.get(_BITS, "").strip()
    if not bits:
        if 0 < brightest < _BEYOND_14_BITS:
            likely = max(2 * math.ceil(int(brightest).bit_length() / 2), 8)
            raise UnknownWhite(
                f"It has 16 bits, but no value above {brightest:,.0f}, and does not say which is "
                f"white. Set the environment variable {_BITS} to the bits that your images use: "
                f"{_BITS}={likely} if white is {2**likely - 1:,}, or {_BITS}=16 if it is 65,535."
            )
        return _WHITE
    if not bits.isdecimal() or not 1 <= int(bits) <= 16:
        raise UnknownWhite(f"{_BITS} is {bits!r}. Set it to a whole number from 1 to 16.")
    white: int = 2 ** int(bits) - 1
    if brightest > white:
        raise UnknownWhite(
            f"Its values reach {brightest:,.0f}, but {_BITS}={bits} makes {white:,} white. Set it "
            "to the bits that your images use."
        )
    return white


def _check_high_bytes(picture: Image.Image, tags: dict[int, Any]) -> None:
    """They are the image only if it uses all 16 bits."""
    brightest = 256 * int(np.asarray(picture.convert("RGB")).max())
    if _white(brightest, tags) != _WHITE:
        raise UnknownWhite(
            "Pillow reads only the upper 8 bits of this kind of file, and its data is in the lower "
            f"ones. Save it as a PNG in grey or RGB, or {AS_ARRAY}."
        )
