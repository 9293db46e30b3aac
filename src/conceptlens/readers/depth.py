"""The levels of images that have more than eight bits, as float32 ``(h, w, 1 or 3)`` in [0, 1].

The scale is fixed by the format, since stretching would erase differences between images.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note

AS_ARRAY = "read it with a library such as tifffile or OpenCV, and give the array"
CUT_TO_EIGHT_BITS = (
    f"An image with more than 8 bits per channel was cut to 8, {{}}. To keep every bit, {AS_ARRAY} "
    "in the form that the model takes."
)

_WHITE = 65_535
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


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
    # Scans often store white as zero, which Pillow undoes only up to eight bits.
    return _scaled(
        white - values if tags.get(Tag.PhotometricInterpretation) == 0 else values, white
    )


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
        note(CUT_TO_EIGHT_BITS.format("as Pillow reads only 8 from this kind of file"))
        return None
    values = 256 * np.array(load_again(picture.tile), dtype=np.float32) + np.array(load_again(low))
    if picture.mode == "RGBA":
        values = _WHITE - (_WHITE - values) * (values[..., 3:] / _WHITE)
    return _scaled(values[..., :3], _WHITE)


def _with_layout(tiles: list[Any], part: str, new: Callable[[re.Match[str]], str]) -> list[Any]:
    """Tiles with ``part`` of the raw mode replaced. It is their argument, or the first of them."""

    def changed(args: Any) -> Any:
        if isinstance(args, tuple) and args:
            return (changed(args[0]), *args[1:])
        return re.sub(part, new, args) if isinstance(args, str) else args

    return [tile._replace(args=changed(tile.args)) for tile in tiles]


def _scaled(values: np.ndarray, white: int) -> np.ndarray:
    if white == _WHITE and 0 < values.max() < 2**14:
        note(
            "A 16-bit image is very dark: 65,535 was taken for white, and every value is below a "
            f"quarter of that. If it contains 10, 12 or 14-bit data, {AS_ARRAY} divided by its own "
            "value for white, such as 4,095."
        )
    return values / np.float32(white)
