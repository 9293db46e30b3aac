"""Cut the margins off images."""

from dataclasses import dataclass

import numpy as np

from conceptlens.edits.base import Edit
from conceptlens.edits.pixels import resized


@dataclass(frozen=True, eq=False)
class Crop(Edit):
    """The centre, enlarged to the whole. The control loses as much detail, and keeps the margins.

    Attributes:
        kept: the share of each side that stays.
    """

    kept: float

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = inputs.shape[2:]
        centre = inputs[:, :, *centre_of(size, self.kept)]
        return resized(centre, size), resized(resized(inputs, centre.shape[2:]), size)


def centre_of(size: tuple[int, ...], kept: float) -> tuple[slice, ...]:
    """The rows and the columns of the middle ``kept`` of each side."""
    margins = [round(side * (1 - kept) / 2) for side in size]
    return tuple(slice(margin, side - margin) for side, margin in zip(size, margins, strict=True))
