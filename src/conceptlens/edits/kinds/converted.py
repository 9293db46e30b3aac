"""Apply an edit of images to images in other units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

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

    def with_subjects(self, find: Callable[[], np.ndarray]) -> "Converted":
        return replace(self, edit=self.edit.with_subjects(find))

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        versions = self.edit(inputs * self.scale + self.shift)
        return [((each - self.shift) / self.scale).astype(inputs.dtype) for each in versions]


def in_other_units(edit: Edit, made_in: Any, used_in: Any) -> Edit:
    """The edit for another normalisation than it was made in, if both are known."""
    if not made_in or not used_in or made_in == used_in:
        return edit
    old_mean, old_deviation = np.array(made_in)[..., None, None]
    mean, deviation = np.array(used_in)[..., None, None]
    return Converted(edit, deviation / old_deviation, (mean - old_mean) / old_deviation)
