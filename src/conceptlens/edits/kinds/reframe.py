"""Set images within the margins of others."""

from dataclasses import dataclass

import numpy as np

from conceptlens.edits.base import Edit
from conceptlens.edits.kinds.crop import centre_of
from conceptlens.edits.kinds.paste import Paste
from conceptlens.edits.pixels import resized


@dataclass(frozen=True, eq=False)
class Reframe(Edit):
    """The reverse of ``Crop``. The control's margins are those of the input before.

    Attributes:
        margins: pastes the margins of images that hold the concept.
        kept: the share of each side that the input is shrunk to.
    """

    margins: Paste
    kept: float

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = centre_of(inputs.shape[2:], self.kept)
        shrunk = resized(inputs, inputs[..., rows, columns].shape[2:])
        edited, control = self.margins(inputs)
        edited[..., rows, columns] = shrunk
        control[..., rows, columns] = shrunk
        return edited, control
