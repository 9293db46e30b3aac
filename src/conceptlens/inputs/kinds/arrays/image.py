"""An image: ``(channels, h, w)``, ``(h, w, channels)``, ``(h, w)``, or an image or its path."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import note_assumption
from conceptlens.inputs.decoding import is_picture
from conceptlens.inputs.kinds.arrays.base import PREVIEWED_VALUES, ArrayMasker, Shape
from conceptlens.inputs.kinds.arrays.series import time_axis
from conceptlens.inputs.kinds.base import Masking
from conceptlens.inputs.kinds.thumbnails import thumbnail
from conceptlens.inputs.masking.players import (
    DEFAULT_COUNT,
    MASKED,
    Partition,
    Players,
    Regions,
    bands,
    wrong_shape,
)
from conceptlens.inputs.views import ImageView
from conceptlens.network.network import Network
from conceptlens.readers.images import MOST_COLOURS, input_to_pixels
from conceptlens.readers.inspection import input_channels

_GRID = (3, 4)  # The default count of players, as rows and columns.
# A judgement: a smaller image, such as CIFAR's, has too few pixels for regions to follow objects.
_SMALLEST_SIDE_FOR_SUPERPIXELS = 48
_COSTLY_WEIGHTS = 50_000_000  # Between ViT-S, with 22 million, and ViT-B, with 86.
_REGIONS_FOR_A_COSTLY_MODEL = 10  # A quarter of the masks of twelve.

# SLIC's settings are judgements. It only approximates the count, so it is asked for this many
# times as many regions, which are then merged.
_OVERSEGMENTATION = 2
# On fine texture its regions collapse into a few. Until this many times the count remain,
_LEAST_OVERSEGMENTATION = 1.25
# they are made more compact by each of these factors in turn.
_STIFFNESSES = (1, 3, 9, 81)
_COMPACTNESS_IN_LAB = 20  # SLIC turns three channels into Lab, which runs to 100.
_COMPACTNESS_OTHERWISE = 0.3  # Other values run to 1.
_SMOOTHING_SHARE = 1 / 128  # The deviation of the blur before SLIC, over the longer side.
# Added to the contrast of two regions, so that size still counts where their colours are equal.
_CONTRAST_FLOOR = 0.15


@dataclass(frozen=True)
class Patches(Players):
    """Cells of a grid on an image, numbered row by row from 0.

    Args:
        grid: the number of cells along each side, or ``(rows, columns)``.
        cells: the cells that are players; the others stay masked in every score. By default, all.
            The default target is still the class that the model predicts for the whole image.
        channel_axis: 0 or -1. Give it if neither the model nor the image's shape shows which axis
            has the channels.

    Examples:
        >>> def model(images):  # needs both the top left pixel and the bottom right one
        ...     return images[:, 0, 0, 0] * images[:, 0, -1, -1]
        >>> e = cl.explain(model, np.ones((3, 8, 8)), players=cl.Patches(2), baseline="zero")
        >>> [concept.name for concept in e.concepts]
        ['cell 0 AND cell 3']
    """

    grid: int | tuple[int, int] = _GRID
    cells: Sequence[int] | None = None
    _: KW_ONLY
    channel_axis: int | None = field(default=None, repr=False)

    def _divide(self, x: np.ndarray, axis: int | None, *, seed: int) -> Partition:
        height, width = _sides(x.shape, axis)
        sides = self.grid if isinstance(self.grid, Sequence) else (self.grid, self.grid)
        if len(sides) != 2:
            raise ConceptLensError(f"The grid is {self.grid}. Give one number, or (rows, columns).")
        rows, columns = (check_count("grid", side) for side in sides)
        if rows > height or columns > width:
            raise ConceptLensError(
                f"A {rows} × {columns} grid does not fit {height} × {width} pixels. "
                "Give a coarser grid."
            )
        cells = list(range(rows * columns) if self.cells is None else map(int, self.cells))
        outside = [cell for cell in cells if not 0 <= cell < rows * columns]
        if outside:
            raise ConceptLensError(
                f"A {rows} × {columns} grid has no cell {outside[0]}. "
                f"Give cells from 0 to {rows * columns - 1}."
            )
        owner_of_cell = np.full(rows * columns, MASKED)
        owner_of_cell[cells] = np.arange(len(cells))
        owners = owner_of_cell[bands(height, rows)[:, None] * columns + bands(width, columns)]
        return Partition.across(axis, [f"cell {cell}" for cell in cells], owners)


@dataclass(frozen=True)
class Superpixels(Players):
    """Connected regions of similar colour in an image, found by SLIC.

    Args:
        count: the most regions.
        channel_axis: 0 or -1. Give it if neither the model nor the image's shape shows which axis
            has the channels.

    Examples:
        >>> image = np.zeros((3, 32, 32))
        >>> image[0, :, :16] = image[2, :, 16:] = 1  # red on the left, blue on the right
        >>> def redness(images):
        ...     return images[:, 0].mean(axis=(1, 2))
        >>> e = cl.explain(redness, image, players=cl.Superpixels(2), baseline="zero")
        >>> sorted(abs(e.shapley()).round(1).tolist())  # only the red region matters
        [0.0, 0.5]
    """

    count: int = DEFAULT_COUNT
    _: KW_ONLY
    channel_axis: int | None = field(default=None, repr=False)
    _found_anew = True

    def _divide(self, x: np.ndarray, axis: int | None, *, seed: int) -> Partition:
        from skimage.segmentation import slic

        count = check_count("count", self.count)
        pixels = x[..., None] if axis is None else np.moveaxis(x, axis, -1)
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        compactness = _COMPACTNESS_IN_LAB if pixels.shape[-1] == 3 else _COMPACTNESS_OTHERWISE
        for stiffness in _STIFFNESSES:
            labels = slic(
                pixels,
                n_segments=_OVERSEGMENTATION * count,
                compactness=stiffness * compactness,
                sigma=_SMOOTHING_SHARE * max(pixels.shape[:2]),
                start_label=0,
            )
            if labels.max() + 1 >= _LEAST_OVERSEGMENTATION * count:
                break
        labels = _merge_regions(labels, pixels, count)
        names = tuple(f"region {index}" for index in range(labels.max() + 1))
        return Partition.across(axis, names, labels)


class ImageMasker(ArrayMasker):
    """By default twelve superpixels, or the cells of a grid on a small image."""

    noun = "image"
    divisions = (Patches, Superpixels)
    alternatives = ("mean", "blur", "zero")
    has_extent = True
    can_blur = True

    @classmethod
    def takes(cls, x: object, network: Network, masking: Masking) -> bool:
        return is_picture(x) or super().takes(x, network, masking)

    @classmethod
    def suggested_by(cls, shape: Shape, network: Network, players: object) -> bool:
        if len(shape) != 2 or not shape[0] == shape[1] > 3:
            return len(shape) == 3
        if isinstance(players, Regions):
            return not players._missing_axes(shape)
        return time_axis(shape, network.module) is None

    @classmethod
    def preview(cls, x: torch.Tensor, network: Network) -> bytes | str:
        if x.ndim == 2 and x.is_floating_point() and len(x) > PREVIEWED_VALUES:
            return thumbnail(network.bundle, x[None])
        if x.ndim == 3:
            axis, _ = channel_axis(x.shape, network.module)
            if x.shape[axis] <= MOST_COLOURS:
                return thumbnail(network.bundle, x.movedim(axis, 0))
        return super().preview(x, network)

    def view(self) -> ImageView:
        kept, masked, owners = self._planes()
        # Side by side, so that any stretching for display treats both alike.
        both = torch.from_numpy(np.concatenate([kept, masked], axis=2))
        pixels, baseline = np.split(input_to_pixels(self._bundle, both), 2, axis=1)
        return ImageView(pixels, baseline, owners[0].copy())

    def _channel_axis(self, shape: Shape, players: object, is_picture: bool) -> int | None:
        given = getattr(players, "channel_axis", None)
        if len(shape) not in (2, 3) or given not in (None, 0, 2, -1):
            raise wrong_shape(
                players, shape, "an image with two or three axes and its channels first or last"
            )
        if len(shape) == 2:
            return None
        if given is not None or is_picture:
            return 2 if given else 0
        axis, is_known = channel_axis(shape, self._bundle.model)
        if not is_known and not (isinstance(players, Regions) and players._missing_axes(shape)):
            note_assumption(
                f"An image of shape {shape} was read with its channels along axis {axis}. If that "
                f"is wrong, give channel_axis={2 - axis} to Patches or Superpixels."
            )
        return axis

    def _default_players(self, shape: Shape, axis: int | None) -> Players:
        height, width = _sides(shape, axis)
        if axis is None:
            self._note_guess(shape)
        elif _is_costly(self._bundle.model):
            return Superpixels(_REGIONS_FOR_A_COSTLY_MODEL)
        if min(height, width) >= _SMALLEST_SIDE_FOR_SUPERPIXELS:
            return Superpixels()
        rows, columns = _GRID
        return Patches((min(rows, height), min(columns, width)))


def channel_axis(shape: Sequence[int], model: object) -> tuple[int, bool]:
    """0 or 2, and whether the model's first convolution or the shape leaves no doubt."""
    first, middle, last = shape
    channels = input_channels(model)
    if (first == channels) != (last == channels):
        return (2 if last == channels else 0), True
    if (first == middle) != (middle == last):  # Two equal sides make a square.
        is_last = first == middle
    else:
        is_last = first > max(last, MOST_COLOURS)
    axis = 2 if is_last else 0
    return axis, shape[axis] <= MOST_COLOURS < shape[2 - axis]


def _sides(shape: Shape, axis: int | None) -> Shape:
    return tuple(size for k, size in enumerate(shape) if k != axis)


def _is_costly(model: object) -> bool:
    """A large transformer runs every mask in full, so two players fewer save most of the wait."""
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    kernels = sum(weight.ndim == 4 for weight in weights)
    return kernels == 1 and sum(weight.numel() for weight in weights) > _COSTLY_WEIGHTS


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
        on_border = first != second
        first = first[on_border]
        second = second[on_border]
        contrast = np.linalg.norm(colours[first] - colours[second], axis=1)
        pair = np.argmin((contrast + _CONTRAST_FLOOR) * (sizes[first] + sizes[second]))
        labels = np.where(labels == first[pair], second[pair], labels)
