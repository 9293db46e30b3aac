"""Whether a concept's images or texts differ from the random ones in style.

An image's traits are medians over 4 × 4 tiles, so that an object or a mark does not move them.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from conceptlens.inputs.sets.kind import SetKind
from conceptlens.layers.axes import widened
from conceptlens.network.batches import Batch, is_tokenized, leaves

_TILES = 4  # Along each side. An object must then cover half of 16 tiles to move their median.
_SMALLEST_SIDE = 16  # A tile then has 4 × 4 pixels, from which to tell contrast and edges.
# A judgement: the area under the ROC curve with which one trait alone tells two sets apart.
_LEAST_AREA = 0.8
# Strict, since up to seven traits are tested for each concept.
_LARGEST_P_VALUE = 1e-3
# Floors that keep the logarithms finite on flat tiles, and on perfectly even images.
_LEAST_CONTRAST = 1e-6
_LEAST_UNEVENNESS = 0.01


class _Trait(NamedTuple):
    """The words for less and for more, and the least shift of the median that counts."""

    less: str
    more: str
    least_shift: float


# The shifts are judgements of what a person would notice. For colours they are in units of the
# random images' contrast. The rest are logarithms, so that 0.4 is a factor of 1.5.
_TRAITS = {
    "brightness": _Trait("darker", "brighter", 0.5),
    "warmth": _Trait("bluer", "redder", 0.25),
    "tint": _Trait("more purple", "greener", 0.25),
    "saturation": _Trait("greyer", "more colourful", 0.2),
    "contrast": _Trait("lower in contrast", "higher in contrast", 0.4),
    "sharpness": _Trait("blurrier", "sharper", 0.4),
    "unevenness": _Trait("more even across the frame, as textures are", "", 0.4),
    "length": _Trait("shorter", "longer", 0.4),
}
_COLOURS = ("brightness", "warmth", "tint", "saturation")


class Style:
    """The traits of one set. Call it on each prepared batch."""

    def __init__(self, kind: SetKind) -> None:
        self._kind = kind
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, batch: Batch) -> None:
        for name, values in _traits(batch, self._kind).items():
            self._parts[name].append(values)

    def differences(self, random: "Style") -> list[str]:
        """Words such as ``darker``, for each trait that by itself tells the two sets apart."""
        own = self._joined()
        others = random._joined()
        found = []
        for name, trait in _TRAITS.items():
            if name not in own or name not in others:
                continue
            unit = np.exp(np.median(others["contrast"])) if name in _COLOURS else 1
            shift = np.median(own[name]) - np.median(others[name])
            word = trait.more if shift > 0 else trait.less
            is_large = abs(shift) >= trait.least_shift * unit
            if word and is_large and _tells_apart(own[name], others[name]):
                found.append(word)
        return found

    def _joined(self) -> dict[str, np.ndarray]:
        return {name: torch.cat(parts).numpy(force=True) for name, parts in self._parts.items()}


def _tells_apart(own: np.ndarray, others: np.ndarray) -> bool:
    test = mannwhitneyu(own, others)
    area = test.statistic / (len(own) * len(others))
    return bool(max(area, 1 - area) >= _LEAST_AREA and test.pvalue < _LARGEST_P_VALUE)


def _traits(batch: Batch, kind: SetKind) -> Mapping[str, Tensor]:
    if is_tokenized(batch):
        return {"length": batch["attention_mask"].sum(dim=1).float().log()}
    if kind not in ("image", "image first", "image, channels last"):
        return {}
    pixels = leaves(batch)[0]
    # A preprocess may return any form, and only grey and RGB pictures have these traits.
    if not torch.is_tensor(pixels) or pixels.ndim != 4:
        return {}
    if pixels.shape[1] not in (1, 3):
        pixels = pixels.movedim(-1, 1)
    if pixels.shape[1] not in (1, 3) or min(pixels.shape[2:]) < _SMALLEST_SIDE:
        return {}
    return _of_pictures(widened(pixels))


def _of_pictures(pixels: Tensor) -> dict[str, Tensor]:
    def tiles(planes: Tensor) -> Tensor:
        return adaptive_avg_pool2d(planes, _TILES).flatten(-2)

    grey = pixels.mean(dim=1)
    colours = tiles(pixels)
    brightness = colours.mean(dim=1)
    contrast = (tiles(grey.square()) - brightness.square()).clamp(min=0).sqrt() + _LEAST_CONTRAST
    edges = tiles(grey.diff(dim=1).abs_()) + tiles(grey.diff(dim=2).abs_()) + _LEAST_CONTRAST
    traits = {
        "brightness": brightness,
        "contrast": contrast.log(),
        "sharpness": (edges / contrast).log(),
    }
    if pixels.shape[1] == 3:
        red, green, blue = colours.unbind(dim=1)
        traits["warmth"] = red - blue
        traits["tint"] = green - (red + blue) / 2
        traits["saturation"] = colours.std(dim=1)
    medians = {name: each.sort(dim=1).values[:, _TILES**2 // 2] for name, each in traits.items()}
    unevenness = contrast.std(dim=1) / contrast.mean(dim=1)
    return medians | {"unevenness": (unevenness + _LEAST_UNEVENNESS).log()}
