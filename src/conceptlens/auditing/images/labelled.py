"""Labelled images, as arrays ``(m, channels, h, w)`` in the model's input units."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from conceptlens.auditing.labelled import Labelled
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import listed
from conceptlens.readers.bundle import Normalisation

# The images that are decoded at once to be measured: 19 MB at 224 pixels a side.
_AT_A_TIME = 32
# The images from which their units are judged. Each costs a pass for each normalisation tried.
_JUDGED_FOR_UNITS = 128
# Under a stated scale, the brightest value lies in this range, where white is 1. It allows for
# dark images and for overshoot in resizing, and still tells a factor of 255.
_DIMMEST_PEAK = 1 / 8
_BRIGHTEST_PEAK = 2


class LabelledImages(Labelled):
    """Images must all have one size, so that a concept can be cut from one and put in another."""

    def take(self, rows: np.ndarray) -> np.ndarray:
        images = super().take(rows)
        shapes = sorted({tuple(each.shape) for each in images})
        if len(shapes) > 1:
            raise ConceptLensError(
                f"The images have the shapes {listed([str(each) for each in shapes], limit=3)}. "
                "Resize them to one size, or give their files."
            )
        return torch.stack(images).float().cpu().numpy()

    @cached_property
    def levels(self) -> tuple[float, float]:
        some = self.take(self.drawn(_AT_A_TIME, "levels"))
        return float(some.mean()), float(some.std())

    def has_known_units(self, stated: Normalisation | None) -> bool:
        """Tensors pass through no preprocessing, so they may lack the stated normalisation."""
        if stated is None:
            return False
        mean, deviation = stated
        images = self.take(rows_for_units(self))
        if any(mean):
            return not are_pixels(images)
        return bool(_DIMMEST_PEAK < images.max() * np.mean(deviation) < _BRIGHTEST_PEAK)


def measured(data: Labelled, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A function of images on all the inputs, a few at a time."""
    count = len(data.classes)
    parts = np.array_split(np.arange(count), 1 + count // _AT_A_TIME)
    return np.concatenate([measure(data.take(rows)) for rows in parts])


def rows_for_units(data: Labelled) -> np.ndarray:
    """The images from which their units are judged."""
    return data.drawn(_JUDGED_FOR_UNITS, "units")


def are_pixels(images: np.ndarray) -> bool:
    """In [0, 1] or [0, 255]. Normalised images have negative values."""
    return bool(images.min() >= 0 and images.max() <= 255)
