"""What several edits do to arrays of images ``(m, channels, h, w)``."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

# A mask is widened by this share of the image's side, or a subject's rim would stay behind.
_WIDENED = 0.04
# The filling is smooth, so it is worked out on a grid of this many cells a side,
_GRID = 32
# by blurs of these widths in cells. The narrowest that reaches the background prevails.
_BLURS = (16, 8, 4, 2, 1)
_REACHES = 0.2  # The share of a blur's weight that must lie on the background.


def resized(images: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Any array of planes, at another height and width. Shrinking averages."""
    height, width = size
    planes = images.reshape(-1, *images.shape[-2:]).astype(np.float32)
    scaled = [Image.fromarray(x).resize((width, height), Image.Resampling.BILINEAR) for x in planes]
    return np.array(scaled).reshape(*images.shape[:-2], height, width)


def holes_of(subjects: np.ndarray) -> np.ndarray:
    """Boolean ``(m, h, w)``: each subject with its rim."""
    width = 2 * round(_WIDENED * max(subjects.shape[1:])) + 1
    return np.asarray(ndimage.maximum_filter(subjects, width, axes=(1, 2)))


def without_subjects(images: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Fill each subject, boolean ``(m, h, w)``, with the colours around it.

    It is a normalised convolution (Knutsson and Westin, 1993), from coarse to fine.
    """
    holes = holes_of(subjects)[:, None]
    weights = resized(~holes, (_GRID, _GRID))
    colours = resized(images * ~holes, (_GRID, _GRID))
    filling = np.full_like(colours, images.mean())  # For a subject that leaves no background.
    for blur in _BLURS:
        weight = ndimage.gaussian_filter(weights, blur, axes=(2, 3))
        colour = ndimage.gaussian_filter(colours, blur, axes=(2, 3)) / weight.clip(min=1e-6)
        filling += (weight / _REACHES).clip(max=1) * (colour - filling)
    return np.where(holes, resized(filling, images.shape[2:]), images)
