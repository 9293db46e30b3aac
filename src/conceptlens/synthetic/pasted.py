"""Objects pasted into scenes, after the BAM data set (Yang and Kim, 2019)."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.files import PathLike
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.core.text import unique_names
from conceptlens.readers.images import list_images, read_image

_Picture = PathLike | Image.Image | np.ndarray | torch.Tensor
_Kinds = PathLike | Mapping[Any, _Picture | Iterable[_Picture]]

_HALF_OPAQUE = 128  # Of 255.
_SMALLEST_SIZE = 8  # At the default scale an object is then three or four pixels wide.
# The drawn pictures, in levels from 0 to 255. They only need to look distinct and varied.
_VARIANTS = 200  # Of each kind, so that a model cannot learn single pictures.
_SHADE_SPREAD = 25
_GROUND_LEVELS = (100, 150)
_GROUND_NOISE = 6
_TEXTURE_CONTRAST = 45
_WAVES_ACROSS = (4, 7)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PastedScenes:
    """Images in random order, with every kind of object in every kind of scene equally often.

    Attributes:
        images: float32 ``(n, 3, size, size)`` in [0, 1].
        backgrounds: the same images without their objects.
        masks: booleans ``(n, size, size)``, true where the object is at least half opaque.
        object_labels: int64 ``(n,)``, positions in ``object_names``.
        scene_labels: int64 ``(n,)``, positions in ``scene_names``.
    """

    images: torch.Tensor
    backgrounds: torch.Tensor
    masks: torch.Tensor
    object_labels: torch.Tensor
    scene_labels: torch.Tensor
    object_names: tuple[str, ...]
    scene_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"<PastedScenes: {len(self):,} images of {self.object_names} in {self.scene_names}>"


def paste_objects(
    objects: _Kinds | None = None,
    scenes: _Kinds | None = None,
    *,
    per_pair: int = 100,
    size: int = 64,
    scale: tuple[float, float] = (1 / 3, 1 / 2),
    seed: int = 0,
    progress: bool = True,
) -> PastedScenes:
    """Paste one object into each scene, so that the kinds of object and scene are independent.

    A model trained on the objects' labels has no use for the scenes, and the other way round.

    Args:
        objects: cut-outs with transparency, by kind: a folder of folders, or a dictionary from
            names to a folder or a list of files, PIL images, arrays ``(h, w, 4)`` or tensors
            ``(4, h, w)``. By default, four drawn shapes.
        scenes: images in the same forms, cropped to squares. By default, four drawn textures.
        per_pair: the number of images for each kind of object in each kind of scene.
        size: the images' width and height, in pixels.
        scale: the range of an object's longer side, as a share of ``size``.

    Examples:
        >>> data = cl.paste_objects(per_pair=2, size=16)
        >>> data.object_names
        ('disc', 'cross', 'triangle', 'ring')
        >>> tuple(data.images.shape)  # 4 objects × 4 scenes × 2.
        (32, 3, 16, 16)
        >>> data.scene_labels[data.object_labels == 0].bincount().tolist()  # Discs, by scene.
        [2, 2, 2, 2]
    """
    check_count("per_pair", per_pair)
    check_count("size", size, least=_SMALLEST_SIZE)
    if np.shape(scale) != (2,) or not 0 < scale[0] <= scale[1] <= 1:
        raise ConceptLensError(f"scale is {scale!r}. Give (low, high), with 0 < low ≤ high ≤ 1.")
    things = _kinds("objects", _drawn_objects(size, seed) if objects is None else objects)
    places = _kinds("scenes", _drawn_scenes(size, seed) if scenes is None else scenes)
    random = generator(seed, "pasting")
    cut_out = _sampler(things, lambda item, name: _cut_out(item, name, size), random)
    scene = _sampler(places, lambda item, name: _scene(item, name, size), random)
    pairs = random.permutation(list(product(range(len(things)), range(len(places)))) * per_pair)
    images, backgrounds = np.empty((2, len(pairs), size, size, 3), np.uint8)
    masks = np.empty((len(pairs), size, size), bool)
    with track("Pasting objects", len(pairs), enabled=progress) as advance:
        for row, (thing, place) in enumerate(pairs):
            layer = _placed(cut_out(thing), size, scale, random)
            ground = scene(place)
            images[row] = np.asarray(Image.composite(layer.convert("RGB"), ground, layer))
            backgrounds[row] = np.asarray(ground)
            opacity = np.asarray(layer)[..., 3]
            # Shrinking can leave a thin object fainter than half everywhere.
            masks[row] = opacity >= max(min(_HALF_OPAQUE, opacity.max()), 1)
            advance(1)
    return PastedScenes(
        images=_as_tensor(images),
        backgrounds=_as_tensor(backgrounds),
        masks=torch.from_numpy(masks),
        object_labels=torch.tensor(pairs[:, 0]),
        scene_labels=torch.tensor(pairs[:, 1]),
        object_names=tuple(things),
        scene_names=tuple(places),
    )


def _kinds(option: str, source: Any) -> dict[str, list[Any]]:
    if isinstance(source, str | os.PathLike):
        root = Path(source).expanduser()
        files = list_images(source)
        source = {}
        for file in files:
            source.setdefault(Path(*file.relative_to(root).parts[:1]).name, []).append(file)
        if any(file.parent == root for file in files):
            raise ConceptLensError(
                f"{root} has images that are in no subfolder. Put each kind in its own folder."
            )
    if not isinstance(source, Mapping) or not source:
        raise ConceptLensError(
            f"No kind of {option} was named. Give a folder of folders, or {{name: images}}."
        )
    kinds = {}
    for name, each in zip(unique_names(source), source.values(), strict=True):
        is_path = isinstance(each, str | os.PathLike)
        if is_path and not Path(each).expanduser().is_file():
            kinds[name] = list_images(each)
        else:
            is_one = is_path or isinstance(each, Image.Image) or getattr(each, "ndim", 0) == 3
            kinds[name] = [each] if is_one else list(each)
        if not kinds[name]:
            raise ConceptLensError(f"There are no images of {name!r}. Give at least one.")
    return kinds


def _sampler(
    kinds: dict[str, list[Any]],
    read: Callable[[Any, str], Image.Image],
    random: np.random.Generator,
) -> Callable[[int], Image.Image]:
    """A function that draws an image of a kind. Only those that are drawn are read."""
    names = list(kinds)
    picture = cache(lambda name, index: read(kinds[name][index], name))
    return lambda kind: picture(names[kind], random.integers(len(kinds[names[kind]])))


def _cut_out(item: Any, name: str, size: int) -> Image.Image:
    where = f"A cut-out of {name!r}"
    if isinstance(item, str | os.PathLike):
        read_image(item)  # It names damaged and oversized files, but drops transparency.
        with Image.open(Path(item).expanduser()) as opened:
            where = f"The cut-out {item}"
            item = ImageOps.exif_transpose(opened)
    picture = _picture(item, name)
    picture = picture.convert("RGBA")
    box = picture.getbbox()
    if box is None or np.asarray(picture.getchannel("A")).min() == 255:
        raise ConceptLensError(
            f"{where} has no transparency, or is entirely transparent. Give RGBA images, such as "
            "PNG files, that are transparent around the object."
        )
    picture = picture.crop(box)
    picture.thumbnail((size, size))
    return picture


def _scene(item: Any, name: str, size: int) -> Image.Image:
    picture = read_image(item) if isinstance(item, str | os.PathLike) else _picture(item, name)
    return ImageOps.fit(picture.convert("RGB"), (size, size))


def _picture(item: Any, name: str) -> Image.Image:
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, torch.Tensor):
        item = (item.movedim(0, -1) if item.ndim == 3 else item).numpy(force=True)
    values = np.asarray(item)
    is_unit = values.dtype.kind in "bf" and ((values >= 0) & (values <= 1)).all()
    if (
        values.ndim not in (2, 3)
        or np.atleast_3d(values).shape[2] > 4
        or not (is_unit or values.dtype == np.uint8)
    ):
        raise ConceptLensError(
            f"An image of {name!r} has shape {values.shape} and type {values.dtype}. Give arrays "
            "(h, w, channels) or tensors (channels, h, w), of uint8 or of floats in [0, 1]."
        )
    values = np.rint(values * 255).astype(np.uint8) if is_unit else values
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def _placed(
    cut_out: Image.Image, size: int, scale: tuple[float, float], random: np.random.Generator
) -> Image.Image:
    """A transparent square that holds the whole object, at a random size and place."""
    factor = random.uniform(*scale) * size / max(cut_out.size)
    width, height = (max(round(side * factor), 1) for side in cut_out.size)
    layer = Image.new("RGBA", (size, size))
    corner = int(random.integers(size - width + 1)), int(random.integers(size - height + 1))
    layer.paste(cut_out.resize((width, height), Image.Resampling.BILINEAR), corner)
    return layer


def _as_tensor(pictures: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous() / 255


def _drawn_objects(side: int, seed: int) -> dict[str, list[Image.Image]]:
    """Four shapes as RGBA cut-outs, each kind in shades of one colour."""
    random = generator(seed, "drawn objects")
    y, x = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    kinds = {
        "disc": (np.hypot(x, y) <= 1, (220, 40, 40)),
        "cross": (np.minimum(abs(x), abs(y)) <= 0.35, (240, 220, 40)),
        "triangle": (2 * abs(x) <= y + 1, (40, 80, 230)),
        "ring": (abs(np.hypot(x, y) - 0.75) <= 0.25, (40, 200, 80)),
    }
    return {
        name: [
            _from_levels(np.dstack([np.broadcast_to(shade, (side, side, 3)), 255 * inside]))
            for shade in random.normal(colour, _SHADE_SPREAD, (_VARIANTS, 3))
        ]
        for name, (inside, colour) in kinds.items()
    }


def _drawn_scenes(side: int, seed: int) -> dict[str, list[Image.Image]]:
    """Four textures, in dull colours that say nothing of their kind."""
    random = generator(seed, "drawn scenes")
    y, x = np.meshgrid(*[np.linspace(0, 2 * np.pi, side)] * 2, indexing="ij")
    scenes: dict[str, list[Image.Image]] = {}
    for _ in range(_VARIANTS):
        waves = random.uniform(*_WAVES_ACROSS)
        a, b = random.uniform(0, 2 * np.pi, 2)
        patterns = {
            "rows": np.sin(waves * y + a),
            "columns": np.sin(waves * x + a),
            "diagonals": np.sin(waves * (x + y) / np.sqrt(2) + a),
            "checks": np.sin(waves * x + a) * np.sin(waves * y + b),
        }
        for name, pattern in patterns.items():
            colour = random.uniform(*_GROUND_LEVELS, 3)
            ground = colour + random.normal(0, _GROUND_NOISE, (side, side, 3))
            picture = _from_levels(ground + _TEXTURE_CONTRAST * pattern[..., None])
            scenes.setdefault(name, []).append(picture)
    return scenes


def _from_levels(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))
