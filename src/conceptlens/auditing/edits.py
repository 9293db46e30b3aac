"""Edits that add a concept to real inputs, each with a control that should add nothing.

An audit keeps them, so that a later model can be tested without the inputs that they came from.
Images are ``(m, channels, h, w)``, in the model's input units.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy import fft, ndimage

BANDS = 8


@dataclass(frozen=True, eq=False)
class Paste:
    """Pixels cut from inputs that hold the concept. The control cuts that shape from other hosts.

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
        low, high = float(donors.min()), float(donors.max())
        levels = np.rint(255 * (donors - low) / (high - low or 1)) * masks[:, None]
        cuttings = []
        for planes in np.concatenate([levels, 255 * masks[:, None]], axis=1).astype(np.uint8):
            Image.fromarray(np.vstack(planes)).save(content := io.BytesIO(), "png")
            cuttings.append(content.getvalue())
        return cls(tuple(cuttings), donors.shape[1], low, high, is_mark)

    def __call__(self, hosts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The hosts with the concept, and with the control."""
        pixels, masks = self.opened(hosts.shape[2:])
        turns = np.arange(len(hosts)) % len(masks)
        if self.is_mark:
            neutral = ndimage.gaussian_filter(hosts, max(hosts.shape[2:]) / 32, axes=(2, 3))
        else:
            neutral = np.roll(hosts, 1, axis=0)
        pasted = pixels[turns].astype(hosts.dtype), neutral
        edited, control = (np.where(masks[turns, None], each, hosts) for each in pasted)
        return edited, control

    def opened(self, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The cuttings' values and masks, at a height and width."""
        shape = (size[1], size[0] * (self.channels + 1))
        files = (Image.open(io.BytesIO(each), formats=["PNG"]) for each in self.cuttings)
        planes = np.array([each.resize(shape, Image.Resampling.NEAREST) for each in files])
        planes = planes.reshape(len(planes), -1, *size)
        return self.low + planes[:, :-1] / 255 * (self.high - self.low), planes[:, -1] > 0


@dataclass(frozen=True, eq=False)
class Restyle:
    """A change of the whole image. The control is the same change in reverse.

    Attributes:
        matrix, offset: each pixel's colour x becomes ``matrix @ x + offset``.
        gains: a factor for each band of spatial frequencies.
        low, high: each channel's range.
    """

    matrix: np.ndarray
    offset: np.ndarray
    gains: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __call__(self, hosts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The hosts with the concept, and with the control."""
        spectrum = fft.dctn(hosts, axes=(2, 3)) * self.gains[bands_of(hosts.shape[2:])]
        filtered = fft.idctn(spectrum, axes=(2, 3))
        moved = np.einsum("ij,mjhw->mihw", self.matrix, filtered) + self.offset[:, None, None]
        limits = self.low[:, None, None], self.high[:, None, None]
        edited, control = (x.clip(*limits).astype(hosts.dtype) for x in (moved, 2 * hosts - moved))
        return edited, control


@dataclass(frozen=True, eq=False)
class Insert:
    """Words put into a text. The control puts in words that go with no class.

    Attributes:
        place: where, from 0 for the start to 1 for the end.
    """

    words: str
    control: str
    place: float

    def __call__(self, hosts: Sequence[str]) -> tuple[list[str], list[str]]:
        """The hosts with the concept, and with the control."""

        def written(words: str, text: str) -> str:
            parts = text.split(" ")
            parts.insert(round(self.place * len(parts)), words)
            return " ".join(parts)

        return [written(self.words, t) for t in hosts], [written(self.control, t) for t in hosts]


Edit = Paste | Restyle | Insert


def bands_of(size: Sequence[int]) -> np.ndarray:
    """The band of each coefficient ``(h, w)`` of a cosine transform. Band 0 holds the mean."""
    radius = np.hypot(*np.meshgrid(*(np.arange(side) / side for side in size), indexing="ij"))
    return np.digitize(radius, np.geomspace(1 / 16, 1, BANDS)[:-1])
