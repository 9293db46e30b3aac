"""Labelled images, as arrays ``(m, channels, h, w)`` in the model's input units."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from conceptlens.auditing.findings import Previews
from conceptlens.auditing.images.copies import groups_of_copies, thumbnail_of
from conceptlens.auditing.images.subjects import FoundSubjects, GivenSubjects, Subjects
from conceptlens.auditing.labelled import Labelled, Masks
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import track
from conceptlens.core.text import listed
from conceptlens.edits.base import Edit
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds.thumbnails import thumbnail
from conceptlens.readers.bundle import Normalisation
from conceptlens.readers.images import header_of

# The images that are decoded at once to be measured: 19 MB at 224 pixels a side.
_AT_A_TIME = 32
# The images from which their units are judged. Each costs a pass for each normalisation tried.
_JUDGED_FOR_UNITS = 128
# Under a stated scale, the brightest value lies in this range, where white is 1. It allows for
# dark images and for overshoot in resizing, and still tells a factor of 255.
_DIMMEST_PEAK = 1 / 8
_BRIGHTEST_PEAK = 2
# The images from which the subjects' read-out learns: over 2,000 patches for 384 weights.
_TEACHING_SUBJECTS = 64
_PREVIEW_SIDE = 224  # In pixels, so that a report can enlarge a preview.


class LabelledImages(Labelled):
    """Images must all have one size, so that a concept can be cut from one and put in another."""

    _subjects: Subjects | None = None

    def take(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return self.take(np.arange(1))[:0]
        images = super().take(rows)
        shapes = sorted({tuple(each.shape) for each in images})
        if len(shapes) > 1:
            raise ConceptLensError(
                f"The images have the shapes {listed([str(each) for each in shapes], limit=3)}. "
                "Resize them to one size, or give their files."
            )
        return torch.stack(images).float().cpu().numpy()

    @cached_property
    def size(self) -> tuple[int, ...]:
        """The height and the width."""
        return tuple(self.examples[0].shape[1:])

    def use_masks(self, masks: Masks) -> None:
        self._subjects = GivenSubjects(self.examples, masks)
        some = self.subjects(self.drawn(_AT_A_TIME, "masks"))
        if some.all() or not some.any():
            raise ConceptLensError(
                f"The masks cover {'all' if some.any() else 'none'} of the images that were tried. "
                "A mask must be zero on the background, and only there."
            )

    def share_subjects_of(self, other: Labelled) -> None:
        assert isinstance(other, LabelledImages)
        if other.size == self.size:
            self._subjects = other._subjects

    def subjects(self, rows: np.ndarray) -> np.ndarray:
        """Boolean ``(m, h, w)``."""
        if self._subjects is None:
            sample = self.drawn(_TEACHING_SUBJECTS, "subjects")
            self._subjects = FoundSubjects(self.network.bundle, sample, self.take(sample))
        return self._subjects(rows, self.take(rows))

    def edit_for(self, edit: Edit, rows: np.ndarray) -> Edit:
        return edit.with_subjects(partial(self.subjects, rows))

    def previews(self, inputs: np.ndarray, plain: np.ndarray) -> Previews:
        return tuple(self._preview(image, None) for image in inputs)

    def outlined(
        self, rows: np.ndarray, heat: Sequence[Any] | np.ndarray | None = None
    ) -> Previews:
        """Previews of some inputs, with a line where each one's ``heat`` passes one half."""
        maps = [None] * len(rows) if heat is None else heat
        return tuple(map(self._preview, self.take(rows), maps))

    def _preview(self, image: np.ndarray, heat: np.ndarray | None) -> bytes:
        pixels = torch.from_numpy(image)
        return thumbnail(self.network.bundle, pixels, side=_PREVIEW_SIDE, heat=heat)

    def properties(self) -> dict[str, np.ndarray]:
        """Of the files, before any preprocessing. Tensors have none."""
        if not self.examples.holds_pictures:
            return {}
        headers = [header_of(self.examples.given(row)) for row in range(len(self.classes))]
        widths, heights, formats, modes = map(np.array, zip(*headers, strict=True))
        return {
            "shape (width over height)": widths / heights,
            "size in pixels": widths * heights,
            "file format": formats,
            "colour mode": modes,
        }

    def copies(self, sets: Sequence[Examples]) -> np.ndarray:
        thumbnails = []
        with track("Seeking duplicates", sum(map(len, sets)), enabled=self.progress) as advance:
            for examples in sets:
                for row in range(len(examples)):
                    thumbnails.append(thumbnail_of(examples[row].float().cpu().numpy()))
                    advance(1)
        return groups_of_copies(np.array(thumbnails))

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
    return np.concatenate([measure(data.take(rows)) for rows in parts_of(data)])


def parts_of(data: Labelled) -> list[np.ndarray]:
    """All the rows, in parts that suit memory."""
    count = len(data.classes)
    return np.array_split(np.arange(count), 1 + count // _AT_A_TIME)


def rows_for_units(data: Labelled) -> np.ndarray:
    """The images from which their units are judged."""
    return data.drawn(_JUDGED_FOR_UNITS, "units")


def are_pixels(images: np.ndarray) -> bool:
    """In [0, 1] or [0, 255]. Normalised images have negative values."""
    return bool(images.min() >= 0 and images.max() <= 255)
