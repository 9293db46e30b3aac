"""Paste pixels into images."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy import ndimage

from conceptlens.edits.base import CloseUp, Edit

# The width of the blur in a mark's control, as a share of the image's longer side. A judgement:
# at 224 pixels it is 7, which wipes out detail of a letter's size and keeps the colours.
_BLUR = 1 / 32


@dataclass(frozen=True, eq=False)
class Paste(Edit):
    """Pixels cut from images that hold the concept. The control cuts that shape from other inputs.

    Attributes:
        cuttings: PNG files, each with its channels and then its mask, one above the other.
        low, high: the values that the levels 0 and 255 stand for.
        is_mark: whether the outline is part of the concept, as a border's is. The control then
            blurs what lies under it, and so has no seam of that shape.
    """

    cuttings: tuple[bytes, ...]
    channels: int
    low: float
    high: float
    is_mark: bool

    @classmethod
    def of(cls, donors: np.ndarray, masks: np.ndarray, *, is_mark: bool = False) -> Self:
        """From images and their boolean masks ``(m, h, w)``."""
        low = float(donors.min())
        high = float(donors.max())
        levels = np.rint(255 * (donors - low) / (high - low or 1)) * masks[:, None]
        cuttings = []
        for planes in np.concatenate([levels, 255 * masks[:, None]], axis=1).astype(np.uint8):
            content = io.BytesIO()
            Image.fromarray(np.vstack(planes)).save(content, "png")
            cuttings.append(content.getvalue())
        return cls(tuple(cuttings), donors.shape[1], low, high, is_mark)

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images with the concept, and with the control. They take the cuttings in turn."""
        pixels, masks = self.opened(inputs.shape[2:])
        turns = np.arange(len(inputs)) % len(masks)
        if self.is_mark:
            neutral = ndimage.gaussian_filter(inputs, _BLUR * max(inputs.shape[2:]), axes=(2, 3))
        else:
            neutral = np.roll(inputs, 1, axis=0)
        edited = np.where(masks[turns, None], pixels[turns].astype(inputs.dtype), inputs)
        control = np.where(masks[turns, None], neutral, inputs)
        return edited, control

    def close_up(self, inputs: np.ndarray) -> CloseUp:
        """A region is compared with its control, so that the seam is not taken for the concept."""
        edited, control = self(inputs)
        masks = self.opened(inputs.shape[2:])[1]
        turns = np.arange(len(inputs)) % len(masks)
        return CloseUp(edited, inputs if self.is_mark else control, masks[turns])

    def opened(self, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The cuttings' values and masks, at a height and width."""
        height, width = size
        shape = (width, height * (self.channels + 1))
        files = (Image.open(io.BytesIO(each), formats=["PNG"]) for each in self.cuttings)
        planes = np.array([each.resize(shape, Image.Resampling.NEAREST) for each in files])
        planes = planes.reshape(len(planes), -1, height, width)
        return self.low + planes[:, :-1] / 255 * (self.high - self.low), planes[:, -1] > 0
