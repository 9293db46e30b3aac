"""Whether a model that does badly on some images does well on them under another normalisation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from conceptlens.inputs.checks.agreement import chance_of, is_above_chance, wins
from conceptlens.readers.bundle import IMAGENET, PLAIN_PIXELS, Normalisation

_HALVES: Normalisation = ((0.5,), (0.5,))
_BYTES: Normalisation = ((0.0,), (1 / 255,))
# A change of contrast moves any model a little. The right normalisation adds at least this much
# accuracy, which is the loss that a repair may cause,
LEAST_GAIN = 0.05
# and this share of the errors or, for a weak model, of the right answers.
_LEAST_SHARE = 1 / 3
# One that is no better on this many images is given up, to save time.
_SCREENED = 64
# Images this close have the same normalisation: it is a quarter of an 8-bit step.
_SAME_PIXELS = 1e-3
_LEAST_DIVISOR = 1e-6  # For a channel that never varies.
_SHOWN_DECIMALS = 3  # The user may have to type the normalisation.


@dataclass(frozen=True)
class Rescaled:
    """A normalisation, and the share of the images that the model gets right under it."""

    normalisation: Normalisation
    accuracy: float


def better_normalisation(
    images: list[torch.Tensor],
    known: Normalisation | None,
    classes: np.ndarray,
    predicted: np.ndarray,
    predict: Callable[[list[torch.Tensor]], np.ndarray],
) -> Rescaled | None:
    """The usual normalisation that suits the model best, if it is plainly better than this one.

    Args:
        images: as the model gets them, each ``(channels, h, w)``.
        known: the normalisation that they have, if it is known.
        predicted: the model's answers to the images as they are.
    """
    pixels = _as_pixels(images, known)
    right = predicted == classes
    trials = {}
    tries = 0
    for each in usual_normalisations(pixels):
        mean, deviation = (torch.tensor(part)[:, None, None] for part in each)
        rescaled = [(image - mean) / deviation for image in pixels]
        if torch.allclose(rescaled[0], images[0].cpu().float(), atol=_SAME_PIXELS):
            continue
        tries += 1
        first = predict(rescaled[:_SCREENED])
        rest = rescaled[_SCREENED:]
        if (first == classes[:_SCREENED]).sum() > right[:_SCREENED].sum():
            trials[each] = np.concatenate([first, predict(rest)]) if rest else first
    if not trials:
        return None
    best = max(trials, key=lambda each: (trials[each] == classes).sum())
    mended = trials[best] == classes
    # A scale that only favours the classes at hand raises the accuracy of chance as well.
    gain = mended.mean() - right.mean()
    gain -= max(chance_of(classes, trials[best]) - chance_of(classes, predicted), 0)
    is_large = gain >= max(LEAST_GAIN, _LEAST_SHARE * min(right.mean(), 1 - right.mean()))
    is_real = wins(mended, right, tries=tries) and is_above_chance(classes, trials[best])
    return Rescaled(best, float(mended.mean())) if is_large and is_real else None


def _as_pixels(images: list[torch.Tensor], known: Normalisation | None) -> list[torch.Tensor]:
    """In [0, 1]. An unknown normalisation is undone by stretching each channel to that range."""
    images = [image.cpu().float() for image in images]
    if known is not None and len(known[0]) in (1, len(images[0])):
        mean, deviation = (torch.tensor(part)[:, None, None] for part in known)
        return [image * deviation + mean for image in images]
    least = torch.stack([image.amin(dim=(1, 2), keepdim=True) for image in images]).amin(dim=0)
    most = torch.stack([image.amax(dim=(1, 2), keepdim=True) for image in images]).amax(dim=0)
    if least.min() >= 0:
        return images if most.max() <= 1 else [image / 255 for image in images]
    return [(image - least) / (most - least).clamp(min=_LEAST_DIVISOR) for image in images]


def usual_normalisations(pixels: list[torch.Tensor]) -> Iterator[Normalisation]:
    """The last, by the set's own moments, is how CIFAR, MNIST and many others are normalised."""
    yield PLAIN_PIXELS
    if len(pixels[0]) == len(IMAGENET[0]):
        yield IMAGENET
    yield _HALVES
    yield _BYTES
    mean = torch.stack([image.mean(dim=(1, 2)) for image in pixels]).mean(dim=0)
    square = torch.stack([image.square().mean(dim=(1, 2)) for image in pixels]).mean(dim=0)
    deviation = (square - mean.square()).clamp(min=_LEAST_DIVISOR).sqrt()
    yield (
        tuple(round(value, _SHOWN_DECIMALS) for value in mean.tolist()),
        tuple(round(value, _SHOWN_DECIMALS) for value in deviation.tolist()),
    )
