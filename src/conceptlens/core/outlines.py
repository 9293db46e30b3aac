"""Showing where in an image a concept is."""

import numpy as np
from PIL import Image
from scipy import ndimage

_DIMMEST = 0.7  # The brightness where there is no heat, at which the image can still be read.
_FULLY_LIT = 0.6  # The heat from which the image has its own brightness. Chosen by eye.
_OUTLINED = 0.5  # The heat along which the outline runs.
_OUTLINE = (240, 228, 66)  # The yellow of Okabe and Ito's palette.


def outlined(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Pixels ``(h, w, 3)``, dimmed where ``heat`` is 0 and outlined where it passes one half.

    A tint would hide the colours that may be the concept itself.
    """
    grid = Image.fromarray(np.atleast_2d(np.nan_to_num(heat)).astype(np.float32))
    light = np.asarray(grid.resize(pixels.shape[1::-1], Image.Resampling.BICUBIC)).clip(0, 1)
    shown = pixels * (_DIMMEST + (1 - _DIMMEST) * np.minimum(light / _FULLY_LIT, 1))[..., None]
    inside = light >= _OUTLINED
    shown[ndimage.binary_dilation(inside, iterations=2) & ~inside] = _OUTLINE
    return np.asarray(shown.astype(np.uint8))
