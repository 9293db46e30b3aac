"""Hugging Face's image processors, as the ``preprocess`` of a bundle."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from conceptlens.readers.bundle import PLAIN_PIXELS, Normalisation
from conceptlens.readers.inspection import normalisation_of

_PLAIN_SIZE = (64, 64)  # Any will do, since only the middle pixel is read.
# Its red, green and blue rise in that order, so sorting the channels finds each colour.
_RISING_COLOUR = (0, 51, 255)
# A processor that resamples in eight bits may be off by a level or two of 255.
_LEVEL_TOLERANCE = 1e-2
# Relative. It allows for float32's rounding, and not for another setting.
_SETTING_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ProcessorTransform:
    """A Hugging Face image processor as a function from one image to one tensor."""

    processor: Any

    def __call__(self, picture: Image.Image) -> torch.Tensor:
        found = self.processor(images=picture, return_tensors="pt")
        values = found["pixel_values"][0]
        if "spatial_shapes" not in found:
            return values
        # A NaFlex processor cuts the image into patches. Masks need it whole.
        rows, columns = found["spatial_shapes"][0].tolist()
        side = self.processor.patch_size
        patches = values[: rows * columns].reshape(rows, columns, side, side, -1)
        return patches.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, columns * side)

    @cached_property
    def colours(self) -> tuple[Normalisation | None, list[int]]:
        """The normalisation, and the channels that hold red, green and blue.

        They are measured on plain images, as some processors do more than their settings say.
        """
        stated = None
        if getattr(self.processor, "do_normalize", False):
            stated = normalisation_of(self.processor.image_mean, self.processor.image_std)
        with suppress(Exception):  # One that gives no plain image back keeps its settings.
            black = self._middle_pixel("black")
            white = self._middle_pixel("white")
            rising = self._middle_pixel(_RISING_COLOUR)
            measured = torch.stack([-black, torch.ones(3)]) / (white - black)
            shares, order = ((rising - black) / (white - black)).sort()
            if shares.float().allclose(torch.tensor(_RISING_COLOUR) / 255, atol=_LEVEL_TOLERANCE):
                expected = torch.tensor(stated or PLAIN_PIXELS)
                if measured.float().allclose(expected, rtol=_SETTING_TOLERANCE):
                    return stated, order.tolist()
                return normalisation_of(*measured), order.tolist()
        return stated, [0, 1, 2]

    def _middle_pixel(self, colour: str | tuple[int, int, int]) -> torch.Tensor:
        """``(channels,)``: what a plain image of this colour becomes."""
        values = self(Image.new("RGB", _PLAIN_SIZE, colour)).double()
        return values[:, values.shape[1] // 2, values.shape[2] // 2]


def takes_patches(model: Any) -> bool:
    """Whether it takes an image as a list of patches, as SigLIP 2's NaFlex models do."""
    return getattr(getattr(model, "config", None), "model_type", None) == "siglip2"


def image_arguments(model: Any, images: torch.Tensor) -> dict[str, torch.Tensor]:
    """Images ``(m, channels, h, w)`` as the model's processor would have given them."""
    if not takes_patches(model):
        return {"pixel_values": images}
    side = model.config.vision_config.patch_size
    grid = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    patches = grid.flatten(3).flatten(1, 2)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": torch.ones_like(patches[..., 0], dtype=torch.int32),
        "spatial_shapes": torch.tensor(grid.shape[1:3]).repeat(len(images), 1),
    }
