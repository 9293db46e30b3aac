"""The levels of images that have more than eight bits, as float32 ``(h, w, 1 or 3)`` in [0, 1].

The scale is fixed by the format, since stretching would erase differences between images.
"""

import math
import os
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.ExifTags import Base as Tag

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt

AS_ARRAY = "read it with a library such as tifffile or OpenCV, and give the array"
CUT_TO_EIGHT_BITS = (
    f"An image with more than 8 bits per channel was cut to 8, {{}}. To keep every bit, {AS_ARRAY} "
    "in the form that the model takes."
)

_BITS = "CONCEPTLENS_IMAGE_BITS"
_WHITE = 2**16 - 1
# Cameras and scanners store 10, 12 or 14 bits in 16, and so never reach this value.
_BEYOND_14_BITS = 2**14
# The values of a TIFF's tags, as its specification numbers them.
_WHITE_IS_ZERO = 0
_SEPARATE_PLANES = 2
PREMULTIPLIED_ALPHA = 1
PLAIN_ALPHA = 2


class UnknownWhite(ConceptLensError):
    """A sound file does not say which value is white."""


def tags_of(picture: Image.Image) -> dict[int, Any]:
    """A TIFF's tags. Other formats have none."""
    return getattr(picture, "tag_v2", {})


def grey_levels(picture: Image.Image) -> np.ndarray | None:
    """Of a deep grey image, which Pillow's own conversion would clip to white."""
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return None
    if picture.mode == "I" and picture.format == "TIFF":
        raise ConceptLensError(
            "Its pixels are signed or 32-bit integers, which have no standard value for white."
        )
    values = np.array(picture, dtype=np.float32)[..., None]
    tags = tags_of(picture)
    white = 1 if picture.mode == "F" else 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    if not (values.min() >= 0 and values.max() <= white):
        raise ConceptLensError(
            f"The image's values run from {values.min():g} to {values.max():g}, "
            f"but white is {white:,} in its format."
        )
    if white == _WHITE:
        white = _white(values.max(), tags)
    # Scans often store white as zero, which Pillow undoes only up to eight bits.
    is_inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return (white - values if is_inverted else values) / np.float32(white)


def colour_levels(picture: ImageFile.ImageFile, file: Path) -> np.ndarray | None:
    """Of a deep file of several bands, upright and over white. Pillow keeps only 8 of its bits.

    Args:
        picture: the file, opened but not yet loaded.
    """
    if not _has_deep_bands(picture):
        return None
    tags = tags_of(picture)
    if picture.format == "PPM" or picture.mode == "CMYK":
        if picture.mode == "CMYK":  # A PPM states its white, and Pillow scales by it.
            _check_high_bytes(picture, tags)
        note_doubt(CUT_TO_EIGHT_BITS.format("as Pillow reads only 8 from this kind of file"))
        return None
    values = _upright(_stored_values(picture, file), picture)
    colour_count = 3 if values.shape[2] >= 3 else 1
    colours = values[..., :colour_count]
    white = _white(colours.max(), tags)
    levels = colours / np.float32(white)
    # A PNG's band after the colours is alpha. A TIFF says what its own is.
    extra = tags.get(Tag.ExtraSamples, (PLAIN_ALPHA,))[:1]
    if values.shape[2] == colour_count or extra not in ((PLAIN_ALPHA,), (PREMULTIPLIED_ALPHA,)):
        return levels
    alpha = values[..., [colour_count]]
    opacity = alpha / np.float32(white if alpha.max() <= white else _WHITE)
    if extra == (PLAIN_ALPHA,):
        levels = levels * opacity
    return (levels + (1 - opacity)).clip(max=1)


def high_bytes(levels: np.ndarray) -> np.ndarray:
    """Deep colours in eight bits, as Pillow gives them when they fill all sixteen."""
    return (np.rint(levels * _WHITE).astype(np.uint16) >> 8).astype(np.uint8)


def _has_deep_bands(picture: ImageFile.ImageFile) -> bool:
    if len(picture.getbands()) == 1:
        return False
    if picture.format == "TIFF":
        return bool(tags_of(picture)[Tag.BitsPerSample][0] == 16)
    # For these, Pillow shows the header's depth only in what it would hand to its decoder.
    if picture.format == "PNG":
        return ";16" in str(picture.tile[0].args)
    if picture.format == "PPM":
        arguments = picture.tile[0].args
        return (
            picture.tile[0].codec_name != "raw"
            and arguments is not None
            and int(arguments[-1]) > 255
        )
    return False


def _stored_values(picture: Image.Image, file: Path) -> np.ndarray:
    """``(h, w, bands)``, of the first page or frame."""
    if picture.format == "PNG":
        return imagecodecs.png_decode(file.read_bytes())
    values = imagecodecs.tiff_decode(file.read_bytes())
    in_planes = tags_of(picture).get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
    return np.moveaxis(values, 0, -1) if in_planes else values


def _upright(values: np.ndarray, picture: Image.Image) -> np.ndarray:
    """As float32, turned as the picture's EXIF says. Pillow turns deep bands only one by one."""
    orientation = picture.getexif().get(Tag.Orientation, 1)
    bands = []
    for stored in np.moveaxis(values, -1, 0):
        band = Image.fromarray(stored.astype(np.float32))
        band.getexif()[Tag.Orientation] = orientation
        ImageOps.exif_transpose(band, in_place=True)
        bands.append(np.asarray(band))
    return np.dstack(bands)


def _white(brightest: float, tags: dict[int, Any]) -> int:
    """Of a 16-bit file: as the file or the user says, or else 65,535 if the values need 16 bits."""
    stated = int(np.max(tags.get(Tag.MaxSampleValue, 0)))
    if brightest <= stated and 255 < stated < _WHITE:
        return stated
    bits = os.environ.get(_BITS, "").strip()
    if not bits:
        if 0 < brightest < _BEYOND_14_BITS:
            # The even number of bits that holds the brightest value, as sensors have.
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
    brightest = 256 * int(np.asarray(picture).max())
    if _white(brightest, tags) != _WHITE:
        raise UnknownWhite(
            "Pillow reads only the upper 8 bits of this kind of file, and its data is in the lower "
            f"ones. Save it in grey or RGB, or {AS_ARRAY}."
        )
