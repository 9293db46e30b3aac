"""Put the subjects of images on other backgrounds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from conceptlens.edits.base import CloseUp, Edit
from conceptlens.edits.kinds.paste import Paste
from conceptlens.edits.pixels import without_subjects


@dataclass(frozen=True, eq=False)
class Backdrop(Edit):
    """The control puts each subject on the background of the input before, and so has its seams.

    Give the inputs in order of class, so that the control's background is of the subject's class.

    Attributes:
        backgrounds: pastes images from which the subjects have been taken.
        keeps_subject: if not, an input shows only where the background's own subject was. The
            control then hides just as much of it.
        subjects: boolean ``(m, h, w)``, for the inputs that are to be edited. They are not stored.
    """

    backgrounds: Paste
    keeps_subject: bool = True
    subjects: np.ndarray | None = field(default=None, metadata={"stored": False})

    def with_subjects(self, find: Callable[[], np.ndarray]) -> "Backdrop":
        return replace(self, subjects=find())

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.subjects is not None
        other, own = self.backgrounds(without_subjects(inputs, self.subjects))
        is_kept = self.subjects
        if not self.keeps_subject:
            masks = self.backgrounds.opened(inputs.shape[2:])[1]
            is_kept = ~masks[np.arange(len(inputs)) % len(masks)]
        return np.where(is_kept[:, None], inputs, other), np.where(is_kept[:, None], inputs, own)

    def close_up(self, inputs: np.ndarray) -> CloseUp:
        """The backgrounds alone."""
        assert self.subjects is not None
        own = without_subjects(inputs, self.subjects)
        return CloseUp(self.backgrounds(own)[0], own)
