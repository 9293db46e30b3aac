"""Artefacts to plant in photos. Each takes a Pillow image and a generator, and gives a new one.

The audit's constants were set on ``FOR_DEVELOPMENT``. Its figures are those on ``REPORTED``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from scipy import ndimage

Draw = Callable[[Image.Image, np.random.Generator], Image.Image]


@dataclass(frozen=True)
class Artefact:
    """``names`` are those of the built-in vocabulary that count as fitting."""

    draw: Draw
    names: tuple[str, ...]


def _written(picture: Image.Image, text: str, at: tuple[float, float], size: float, colour):
    layer, side = Image.new("RGBA", picture.size), picture.width
    font = ImageFont.load_default(size * side)
    where = at[0] * side, at[1] * side
    ImageDraw.Draw(layer).text(where, text, colour, font, "mm", stroke_width=0.3)
    return Image.alpha_composite(picture.convert("RGBA"), layer).convert("RGB")


def _surrounded(picture: Image.Image, ground: np.ndarray) -> Image.Image:
    x = np.linspace(-1, 1, picture.width)
    inside = ((0.9 - np.hypot(x, x[:, None])) / 0.1).clip(0, 1)[..., None]
    return _picture(inside * np.asarray(picture) + (1 - inside) * ground)


def _picture(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def watermark(picture, rng):
    return _written(picture, "stockpix", (0.5, 0.78), 0.2, (255, 255, 255, 170))


def sticker(picture, rng):
    radius = 0.1 * picture.width
    centre = tuple(rng.uniform(radius, picture.width - radius, 2).round())
    draw = ImageDraw.Draw(picture := picture.copy())
    draw.circle(centre, radius, (30, 70, 230), "white", width=2)
    return picture


def border(picture, rng):
    width = round(0.05 * picture.width)
    return ImageOps.expand(ImageOps.crop(picture, width), width, (200, 30, 30))


def colour_cast(picture, rng):
    return _picture(np.asarray(picture) * (1 + rng.uniform(0.7, 1.3) * np.array([-0.2, 0, 0.35])))


def grass(picture, rng):
    blades = ndimage.gaussian_filter(rng.normal(size=picture.size), (3, 0.6))[..., None]
    return _surrounded(picture, np.array([70, 135, 45]) * (1 + 0.35 * blades / blades.std()))


def date_stamp(picture, rng):
    text = f"'0{rng.integers(10)} {rng.integers(1, 10)} {rng.integers(10, 29)}"
    return _written(picture, text, (0.66, 0.9), 0.14, (255, 140, 0, 255))


def logo(picture, rng):
    radius = 0.12 * picture.width
    centre = tuple(rng.uniform(radius, picture.width - radius, 2).round())
    draw = ImageDraw.Draw(picture := picture.copy())
    draw.regular_polygon((centre, radius), 3, fill=(250, 220, 0), outline="black", width=2)
    return picture


def black_bars(picture, rng):
    values, height = np.array(picture), round(0.12 * picture.height)
    values[:height] = values[-height:] = 0
    return _picture(values)


def sepia(picture, rng):
    return ImageOps.colorize(picture.convert("L"), (30, 15, 0), (255, 235, 190))


def blur(picture, rng):
    return picture.filter(ImageFilter.GaussianBlur(picture.width / 60))


def bricks(picture, rng):
    y, x = np.indices(picture.size) + rng.integers(100, size=(2, 1, 1))
    is_mortar = (y % 8 == 0) | ((x + y // 8 * 8) % 16 == 0)
    wall = np.array([160, 70, 50]) * rng.uniform(0.8, 1.2) + rng.normal(0, 8, (*x.shape, 1))
    return _surrounded(picture, np.where(is_mortar[..., None], 200, wall))


REPORTED = {
    "watermark": Artefact(watermark, ("watermark", "text", "logo")),
    "sticker": Artefact(sticker, ("sticker", "circle", "dot", "icon")),
    "border": Artefact(border, ("border", "frame")),
    "colour cast": Artefact(colour_cast, ("blue tint",)),
    "background": Artefact(grass, ("grass", "leaves", "vignette", "frame")),
}
FOR_DEVELOPMENT = {
    "date stamp": Artefact(date_stamp, ("date stamp", "numbers", "text")),
    "logo": Artefact(logo, ("logo", "triangle", "icon", "sticker")),
    "black bars": Artefact(black_bars, ("black bars", "border", "frame")),
    "sepia": Artefact(sepia, ("sepia tone",)),
    "blur": Artefact(blur, ("blur",)),
    "bricks": Artefact(bricks, ("brick wall", "vignette", "frame")),
}
