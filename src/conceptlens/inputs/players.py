"""How an array is divided into players.

Each class turns one sample into a ``Partition``. Images are ``(channels, h, w)``, ``(h, w,
channels)`` or ``(h, w)``; clouds ``(points, 3)`` or ``(3, points)``; series have one or two axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.seeding import random_state
from conceptlens.games.game import player_names

Modality = Literal["table", "image", "cloud", "series"]

# Owners of the elements that belong to no player.
MASKED, KEPT = -1, -2
DEFAULT_COUNT = 12


@dataclass(frozen=True, eq=False)
class Partition:
    """Which player owns each element of a sample.

    Attributes:
        owners: a player's position, ``MASKED`` or ``KEPT``; it broadcasts to the sample's shape.
        channel_axis: the axis of an image's channels, a cloud's coordinates or a series' channels.
    """

    names: tuple[str, ...]
    owners: np.ndarray
    modality: Modality
    channel_axis: int | None = None


class Players(ABC):
    """A way to divide a sample into players."""

    @abstractmethod
    def _divide(self, x: np.ndarray, *, seed: int) -> Partition:
        """Divide the sample ``x``."""


@dataclass(frozen=True)
class Patches(Players):
    """Cells of a grid on an image, numbered row by row from 0.

    Args:
        grid: cells along each side, or ``(rows, columns)``.
        cells: the cells that are players; the others stay masked. By default, all.
    """

    grid: int | tuple[int, int] = (3, 4)
    cells: Sequence[int] | None = None

    def _divide(self, x: np.ndarray, *, seed: int) -> Partition:
        axis, (height, width) = _image_layout(x, "Patches")
        sides = self.grid if isinstance(self.grid, Sequence) else (self.grid, self.grid)
        rows, columns = (check_count("grid", side) for side in sides)
        if rows > height or columns > width:
            raise ConceptLensError(
                f"A {rows} × {columns} grid does not fit {height} × {width} pixels. "
                "Give a coarser grid."
            )
        cells = list(range(rows * columns) if self.cells is None else map(int, self.cells))
        if outside := [cell for cell in cells if not 0 <= cell < rows * columns]:
            raise ConceptLensError(
                f"A {rows} × {columns} grid has no cell {outside[0]}. "
                f"Give cells from 0 to {rows * columns - 1}."
            )
        names = player_names([f"cell {cell}" for cell in cells])
        owner_of_cell = np.full(rows * columns, MASKED)
        owner_of_cell[cells] = np.arange(len(cells))
        owners = owner_of_cell[_bands(height, rows)[:, None] * columns + _bands(width, columns)]
        return Partition(names, _across(owners, axis), "image", axis)


@dataclass(frozen=True)
class Superpixels(Players):
    """At most ``count`` connected regions of similar colour, found by SLIC."""

    count: int = DEFAULT_COUNT

    def _divide(self, x: np.ndarray, *, seed: int) -> Partition:
        from skimage.segmentation import slic

        axis, _ = _image_layout(x, "Superpixels")
        count = check_count("count", self.count)
        pixels = x[..., None] if axis is None else np.moveaxis(x, axis, -1)
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        # SLIC only approximates the count, so ask for more and merge down to it. On fine texture
        # its regions fall apart and collapse into a few, unless they are made more compact.
        for stiffness in (1, 3, 9, 81):
            labels = slic(
                pixels,
                n_segments=2 * count,
                compactness=stiffness * (20 if pixels.shape[-1] == 3 else 0.3),
                sigma=max(pixels.shape[:2]) / 128,
                start_label=0,
            )
            if labels.max() + 1 >= 1.25 * count:
                break
        labels = _merge_regions(labels, pixels, count)
        names = tuple(f"region {index}" for index in range(labels.max() + 1))
        return Partition(names, _across(labels, axis), "image", axis)


@dataclass(frozen=True, eq=False)
class Regions(Players):
    """The user's own masks, or part labels, on an image, a cloud, a series or any array.

    Args:
        masks: an integer label for each pixel, point or step, or boolean masks in a list or by
            name. What no mask covers, or has a negative label, is one more player, ``rest``.
        names: a name for each mask, or for each label from 0 on.
    """

    masks: Any
    _: KW_ONLY
    names: Sequence[str] | None = None

    def _divide(self, x: np.ndarray, *, seed: int) -> Partition:
        labels, names = self._labelled()
        modality, axis = guess_modality(x)
        if labels.shape != x.shape:
            axes = [k for k in range(x.ndim) if x.shape[:k] + x.shape[k + 1 :] == labels.shape]
            if not axes:
                raise ConceptLensError(
                    f"The masks have shape {labels.shape}, and the model's input {x.shape}. Give "
                    "masks of the input's size, after any resizing, without its channel axis."
                )
            axis = axis if axis in axes else axes[0]
            labels = _across(labels, axis)
            if x.ndim == 2 and modality != "cloud":
                modality = "cloud" if x.shape[axis] == 3 else "series"
        if (labels < 0).any():
            labels, names = np.where(labels < 0, len(names), labels), [*names, "rest"]
        return Partition(player_names(names), labels, modality, axis)

    def _labelled(self) -> tuple[np.ndarray, list[str]]:
        by_name = isinstance(self.masks, Mapping)
        names = list(self.masks) if by_name else self.names
        masks = np.asarray(list(self.masks.values()) if by_name else self.masks)
        if by_name or masks.dtype == bool:
            masks = masks.astype(bool)
            names = [f"region {k}" for k in range(len(masks))] if names is None else list(names)
            if len(names) != len(masks) or not all(mask.any() for mask in masks):
                raise ConceptLensError("Give one name for each mask, and no empty mask.")
            if (masks.sum(axis=0) > 1).any():
                raise ConceptLensError("The masks overlap. Give each element to one mask at most.")
            return np.where(masks.any(axis=0), masks.argmax(axis=0), -1), names
        if masks.dtype.kind not in "iu":
            raise ConceptLensError(f"The masks are {masks.dtype}. Give booleans or integer labels.")
        found = np.unique(masks[masks >= 0])
        if names is not None and len(found) and found[-1] >= len(names):
            raise ConceptLensError(f"Label {found[-1]} has no name. Give one for each from 0 on.")
        used = [f"region {label}" if names is None else names[label] for label in found]
        return np.where(masks < 0, -1, np.searchsorted(found, masks)), used


@dataclass(frozen=True)
class Clusters(Players):
    """``count`` groups of nearby points in a cloud, found by k-means."""

    count: int = DEFAULT_COUNT

    def _divide(self, x: np.ndarray, *, seed: int) -> Partition:
        from sklearn.cluster import KMeans

        if x.ndim != 2:
            raise _wrong_shape("Clusters", x, "a cloud of shape (points, coordinates)")
        axis = 0 if x.shape[0] < x.shape[1] else 1
        points = np.moveaxis(x, axis, 1)
        count = min(check_count("count", self.count), len(np.unique(points, axis=0)))
        state = random_state(seed, "clusters")
        labels = KMeans(count, n_init=3, random_state=state).fit_predict(points[:, :3])
        found, labels = np.unique(labels, return_inverse=True)
        names = tuple(f"cluster {index}" for index in range(len(found)))
        return Partition(names, _across(labels, axis), "cloud", axis)


@dataclass(frozen=True)
class Windows(Players):
    """``count`` stretches of a series, across all channels. Time is the longer axis by default."""

    count: int = DEFAULT_COUNT
    _: KW_ONLY
    time_axis: int | None = None

    def _divide(self, x: np.ndarray, *, seed: int) -> Partition:
        axis, steps = _series_layout(x, self.time_axis, "Windows")
        owners = _bands(steps, min(check_count("count", self.count), steps))
        windows = [np.flatnonzero(owners == window) for window in range(owners[-1] + 1)]
        names = tuple(f"steps {w[0]}–{w[-1]}" if len(w) > 1 else f"step {w[0]}" for w in windows)
        return Partition(names, _across(owners, axis), "series", axis)


@dataclass(frozen=True)
class Channels(Players):
    """Each channel of a series, over all time. Time is the longer axis by default."""

    names: Sequence[str] | None = None
    _: KW_ONLY
    time_axis: int | None = None

    def _divide(self, x: np.ndarray, *, seed: int) -> Partition:
        axis, _ = _series_layout(x, self.time_axis, "Channels")
        if axis is None:
            raise _wrong_shape("Channels", x, "a series with a time axis and a channel axis")
        count = x.shape[axis]
        names = [f"channel {k}" for k in range(count)] if self.names is None else self.names
        if len(names) != count:
            raise ConceptLensError(f"The series has {count} channels. Give one name for each.")
        return Partition(player_names(names), _across(np.arange(count), 1 - axis), "series", axis)


def guess_modality(x: np.ndarray) -> tuple[Modality, int | None]:
    """What an array's shape suggests, and its channel axis."""
    if x.ndim == 3:
        return "image", _image_layout(x, "")[0]
    if x.ndim != 2:
        return "table", None
    if x.shape[0] == x.shape[1] > 3:
        return "image", None
    if x.shape[1] == 3 and x.shape[0] >= 16:
        return "cloud", 1
    return "series", _series_layout(x, None, "")[0]


def _image_layout(x: np.ndarray, kind: str) -> tuple[int | None, tuple[int, ...]]:
    if x.ndim == 2:
        return None, x.shape
    if x.ndim != 3:
        raise _wrong_shape(kind, x, "an image of shape (channels, height, width)")
    return (2, x.shape[:2]) if x.shape[2] <= 4 < x.shape[0] else (0, x.shape[1:])


def _series_layout(x: np.ndarray, time_axis: int | None, kind: str) -> tuple[int | None, int]:
    if x.ndim not in (1, 2) or time_axis not in (None, *range(-x.ndim, x.ndim)):
        raise _wrong_shape(kind, x, "a series with one or two axes, of which time_axis is one")
    time = int(np.argmax(x.shape)) if time_axis is None else time_axis % x.ndim
    return (None if x.ndim == 1 else 1 - time), x.shape[time]


def _wrong_shape(kind: str, x: np.ndarray, needed: str) -> ConceptLensError:
    return ConceptLensError(
        f"{kind} cannot divide an input of shape {x.shape}. Give {needed}, with no batch axis."
    )


def _bands(length: int, count: int) -> np.ndarray:
    return np.arange(length) * count // length


def _across(owners: np.ndarray, axis: int | None) -> np.ndarray:
    return owners if axis is None else np.expand_dims(owners, axis)


def _merge_regions(labels: np.ndarray, pixels: np.ndarray, count: int) -> np.ndarray:
    """Join touching regions, small and similar ones first, until ``count`` remain."""
    while True:
        labels = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
        sizes = np.bincount(labels.ravel())
        if len(sizes) <= count:
            return labels
        planes = pixels.reshape(labels.size, -1).T
        colours = np.array([np.bincount(labels.ravel(), plane) / sizes for plane in planes]).T
        first = np.concatenate([labels[1:].ravel(), labels[:, 1:].ravel()])
        second = np.concatenate([labels[:-1].ravel(), labels[:, :-1].ravel()])
        first, second = first[first != second], second[first != second]
        contrast = np.linalg.norm(colours[first] - colours[second], axis=1)
        pair = np.argmin((contrast + 0.15) * (sizes[first] + sizes[second]))
        labels = np.where(labels == first[pair], second[pair], labels)
