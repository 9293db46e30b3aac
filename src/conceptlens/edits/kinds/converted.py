"""Apply an edit of images to images in other units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conceptlens.edits.base import Edit


@dataclass(frozen=True, eq=False)
class Converted(Edit):
    """``x · scale + shift`` takes an input to the units in which ``edit`` was made."""

    edit: Edit
    scale: np.ndarray
    shift: np.ndarray

    @property
    def names(self) -> Sequence[str]:
        return self.edit.names

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        versions = self.edit(inputs * self.scale + self.shift)
        return [((each - self.shift) / self.scale).astype(inputs.dtype) for each in versions]
