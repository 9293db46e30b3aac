"""Whether a concept's images or texts differ from the random ones in style.

An image's traits are medians over 4 × 4 tiles, so that an object or a mark does not move them.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from conceptlens.layers.axes import widened
from conceptlens.network.batches import Batch, is_tokenized, leaves

_TILES = 4
_SMALLEST_SIDE = 16
_SEPARATES = 0.8
_BY_CHANCE = 1e-3
# For each trait, the words for less and for more, and the least shift of its median that counts.
# That is in units of the random images' contrast for colours, and a logarithm for the rest.
_TRAITS = {
    "brightness": ("darker", "brighter", 0.5),
    "warmth": ("bluer", "redder", 0.25),
    "tint": ("more purple", "greener", 0.25),
    "saturation": ("greyer", "more colourful", 0.2),
    "contrast": ("lower in contrast", "higher in contrast", 0.4),
    "sharpness": ("blurrier", "sharper", 0.4),
    "unevenness": ("more even across the frame, as textures are", "", 0.4),
    "length": ("shorter", "longer", 0.4),
}
_COLOURS = ("brightness", "warmth", "tint", "saturation")


class Style:
    """The traits of one set. Call it on each prepared batch."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(self, batch: Batch) -> None:
        for name, values in _traits(batch).items():
            self._parts[name].append(values)

    def differences(self, random: "Style") -> list[str]:
        """Words such as ``darker``, for each trait that by itself tells the two sets apart."""
        own, others, found = self._joined(), random._joined(), []
        for name in (name for name in _TRAITS if name in own and name in others):
            less, more, least = _TRAITS[name]
            unit = np.exp(np.median(others["contrast"])) if name in _COLOURS else 1
            shift = np.median(own[name]) - np.median(others[name])
            test = mannwhitneyu(own[name], others[name])
            share = test.statistic / (len(own[name]) * len(others[name]))
            is_clear = max(share, 1 - share) >= _SEPARATES and test.pvalue < _BY_CHANCE
            if is_clear and abs(shift) >= least * unit and (word := more if shift > 0 else less):
                found.append(word)
        return found

    def _joined(self) -> dict[str, np.ndarray]:
        return {name: torch.cat(parts).numpy(force=True) for name, parts in self._parts.items()}


def _traits(batch: Batch) -> Mapping[str, Tensor]:
    if is_tokenized(batch):
        return {"length": batch["attention_mask"].sum(dim=1).float().log()}
    for leaf in leaves(batch):
        if torch.is_tensor(leaf) and leaf.ndim == 4:
            pixels = leaf if leaf.shape[1] in (1, 3) else leaf.movedim(-1, 1)
            if pixels.shape[1] in (1, 3) and min(pixels.shape[2:]) >= _SMALLEST_SIDE:
                return _of_pictures(widened(pixels))
    return {}


def _of_pictures(pixels: Tensor) -> dict[str, Tensor]:
    def tiles(planes: Tensor) -> Tensor:
        return adaptive_avg_pool2d(planes, _TILES).flatten(-2)

    grey, colours, tiny = pixels.mean(dim=1), tiles(pixels), 1e-6
    brightness = colours.mean(dim=1)
    contrast = (tiles(grey.square()) - brightness.square()).clamp(min=0).sqrt() + tiny
    edges = tiles(grey.diff(dim=1).abs_()) + tiles(grey.diff(dim=2).abs_()) + tiny
    traits = {
        "brightness": brightness,
        "contrast": contrast.log(),
        "sharpness": (edges / contrast).log(),
    }
    if pixels.shape[1] == 3:
        red, green, blue = colours.unbind(dim=1)
        traits |= {"warmth": red - blue, "tint": green - (red + blue) / 2}
        traits["saturation"] = colours.std(dim=1)
    medians = {name: each.sort(dim=1).values[:, _TILES**2 // 2] for name, each in traits.items()}
    return medians | {"unevenness": (contrast.std(dim=1) / contrast.mean(dim=1) + 0.01).log()}
