"""Change the colours or the sharpness of whole images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft

from conceptlens.edits.base import Edit

# Stored edits have a gain for each band, so neither of these may change. Together they make
# bands of about half an octave.
BANDS = 8
_COARSEST_BAND = 1 / 16  # Where it ends, as a share of the highest frequency along a side.


@dataclass(frozen=True, eq=False)
class Restyle(Edit):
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

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images with the concept, and with the control."""
        spectrum = fft.dctn(inputs, axes=(2, 3)) * self.gains[bands_of(inputs.shape[2:])]
        filtered = fft.idctn(spectrum, axes=(2, 3))
        moved = np.einsum("ij,mjhw->mihw", self.matrix, filtered) + self.offset[:, None, None]
        limits = self.low[:, None, None], self.high[:, None, None]
        edited = moved.clip(*limits).astype(inputs.dtype)
        control = (2 * inputs - moved).clip(*limits).astype(inputs.dtype)
        return edited, control


def bands_of(size: Sequence[int]) -> np.ndarray:
    """The band of each coefficient ``(h, w)`` of a cosine transform. Band 0 holds the mean."""
    frequencies = [np.arange(side) / side for side in size]
    radius = np.hypot(*np.meshgrid(*frequencies, indexing="ij"))
    return np.digitize(radius, np.geomspace(_COARSEST_BAND, 1, BANDS)[:-1])
