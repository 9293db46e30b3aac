"""Variational autoencoders that are told each input's concept value and label.

``x`` is a batch of inputs, ``z`` their latent codes, and ``given`` the one-hot value and label side
by side. The divergence from the prior makes it costly for ``z`` to repeat what ``given`` says.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from conceptlens.core.batching import map_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import seeded_torch
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch
from conceptlens.network.training import train
from conceptlens.readers.inspection import takes_ids

# From some rows and a step, to ``x``, ``given`` and the weight on the divergence.
TrainingBatch = Callable[[Tensor, int], tuple[Tensor, Tensor, float]]

# The sizes are judgements, small enough to train on a CPU. Each fit is checked afterwards.
BATCH = 64
_HIDDEN = 192
_IMAGE_LATENTS = 16
_MOST_VECTOR_LATENTS = 64
_COARSEST_SIDE = 8  # Images are halved until no side is longer.
_FEWEST_CHANNELS = 16  # They double with each halving,
_MOST_CHANNELS = 64  # up to this.
# Three times Adam's default, since training is short and the rate is annealed.
_LEARNING_RATE = 3e-3
# The slope of the decoder's ReLU below zero, so that a channel that is steered off can come back.
_LEAK = 0.1
# The posterior's log-variance stays in this range, or one bad step could overflow the divergence.
_LEAST_LOG_VARIANCE = -12
_MOST_LOG_VARIANCE = 4
# In standard deviations of a feature: what is finer than this is not worth encoding.
_VECTOR_NOISE = 0.2


class ConditionalVAE(nn.Module, ABC):
    """Takes and returns inputs on the model's own scale."""

    latents: int

    @abstractmethod
    def encode(self, x: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        """The posterior's mean and log-variance."""

    @abstractmethod
    def decode(self, z: Tensor, given: Tensor) -> Tensor:
        """The expected input."""

    @abstractmethod
    def _surprise(self, x: Tensor, z: Tensor, given: Tensor) -> Tensor:
        """The negative log-likelihood of each entry, up to a constant."""

    def loss(self, x: Tensor, given: Tensor, *, weight: float) -> Tensor:
        """The batch's mean negative evidence lower bound, with a ``weight`` on the divergence."""
        mean, log_variance = self.encode(x, given)
        log_variance = log_variance.clamp(_LEAST_LOG_VARIANCE, _MOST_LOG_VARIANCE)
        z = mean + (log_variance / 2).exp() * torch.randn(mean.shape).to(mean)
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return (self._surprise(x, z, given).sum() + weight * divergence) / len(x)

    def fit(
        self, batch: TrainingBatch, examples: int, epochs: int, *, seed: int, progress: bool
    ) -> None:
        """Train on what ``batch`` gives for each step's rows and its number, counted from 1."""
        device = next(self.parameters()).device
        steps = itertools.count(1)

        def loss(rows: Tensor) -> Tensor:
            x, given, weight = batch(rows, next(steps))
            return self.loss(x.to(device), given.to(device), weight=weight)

        train(
            loss,
            torch.optim.Adam(self.parameters(), _LEARNING_RATE, fused=True),
            examples=examples,
            epochs=epochs,
            batch_size=BATCH,
            seed=seed,
            progress=progress,
            description="Training the VAE",
            anneal=True,
        )


class VectorVAE(ConditionalVAE):
    """Models what is left of standardised features after their regression on ``given``."""

    centre: Tensor
    spread: Tensor
    slopes: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, data: Tensor, given: Tensor) -> None:
        super().__init__()
        self._shape = data.shape[1:]
        flat = data.flatten(1)
        width = flat.shape[1]
        conditions = given.shape[1]
        self.latents = min(width, _MOST_VECTOR_LATENTS)
        self.register_buffer("centre", flat.mean(0))
        self.register_buffer("spread", flat.std(0).clamp_min(1e-12))
        self.register_buffer("low", flat.amin(0))
        self.register_buffer("high", flat.amax(0))
        standard = ((flat - self.centre) / self.spread).double()
        # The two one-hot codes each sum to 1, so one singular value is zero but for rounding.
        self.register_buffer("slopes", (given.double().pinverse(1e-9) @ standard).float())
        self.encoder = _LinearPlusMLP(width + conditions, 2 * self.latents)
        self.decoder = _LinearPlusMLP(self.latents + conditions, width)

    def encode(self, x: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        both: Tensor = self.encoder(torch.cat([self._residual(x, given), given], 1))
        return both.chunk(2, dim=1)

    def decode(self, z: Tensor, given: Tensor) -> Tensor:
        standard: Tensor = self.decoder(torch.cat([z, given], 1)) + given @ self.slopes
        flat = (standard * self.spread + self.centre).clamp(self.low, self.high)
        return flat.reshape(len(z), *self._shape)

    def _surprise(self, x: Tensor, z: Tensor, given: Tensor) -> Tensor:
        error: Tensor = self.decoder(torch.cat([z, given], 1)) - self._residual(x, given)
        return (error / _VECTOR_NOISE) ** 2 / 2

    def _residual(self, x: Tensor, given: Tensor) -> Tensor:
        return (x.flatten(1) - self.centre) / self.spread - given @ self.slopes


class ImageVAE(ConditionalVAE):
    """Convolutional, for images of any size. The condition rescales every decoder channel."""

    low: Tensor
    span: Tensor
    usual: Tensor

    def __init__(self, data: Tensor, given: Tensor) -> None:
        super().__init__()
        self.latents = _IMAGE_LATENTS
        conditions = given.shape[1]
        self.register_buffer("low", data.amin((0, 2, 3))[:, None, None])
        self.register_buffer("span", data.amax((0, 2, 3))[:, None, None] - self.low)
        # Starting from the mean colour spares the first, largest steps from learning it.
        self.register_buffer("usual", self._unit(data.mean((0, 2, 3))[:, None, None]).logit(1e-3))
        channels, height, width = data.shape[1:]
        self._sizes: list[tuple[int, int]] = []
        self.down = nn.Sequential()
        self.up = nn.ModuleList()
        self.steer = nn.ModuleList()
        while not self._sizes or max(height, width) > _COARSEST_SIDE:
            wider = min(_FEWEST_CHANNELS * 2 ** len(self._sizes), _MOST_CHANNELS)
            self.down.extend([nn.Conv2d(channels, wider, 3, stride=2, padding=1), nn.ReLU()])
            self.up.insert(0, nn.Conv2d(wider, 4 * channels, 3, padding=1))
            self.steer.insert(0, nn.Linear(conditions, 2 * wider))
            self._sizes.insert(0, (height, width))
            channels = wider
            height = math.ceil(height / 2)
            width = math.ceil(width / 2)
        coarse = channels * height * width
        self.encoder = _two_layers(coarse + conditions, 2 * self.latents)
        self.decoder = _two_layers(self.latents + conditions, coarse)
        self.decoder.append(nn.Unflatten(1, (channels, height, width)))

    def encode(self, x: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        features = self.down(self._unit(x)).flatten(1)
        both: Tensor = self.encoder(torch.cat([features, given], 1))
        return both.chunk(2, dim=1)

    def decode(self, z: Tensor, given: Tensor) -> Tensor:
        return self._logits(z, given).sigmoid() * self.span + self.low

    def _surprise(self, x: Tensor, z: Tensor, given: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(
            self._logits(z, given), self._unit(x), reduction="none"
        )

    def _logits(self, z: Tensor, given: Tensor) -> Tensor:
        maps: Tensor = self.decoder(torch.cat([z, given], 1))
        for up, steer, (height, width) in zip(self.up, self.steer, self._sizes, strict=True):
            gain, shift = steer(given)[..., None, None].chunk(2, dim=1)
            finer = up(nn.functional.leaky_relu(maps * (1 + gain) + shift, _LEAK))
            maps = nn.functional.pixel_shuffle(finer, 2)[..., :height, :width]
        return maps + self.usual

    def _unit(self, x: Tensor) -> Tensor:
        return (x - self.low) / self.span.clamp_min(1e-12)


def vae_for(data: Tensor, given: Tensor, *, is_image: bool) -> ConditionalVAE:
    """An untrained one, of the kind that suits the ``data``."""
    return (ImageVAE if is_image else VectorVAE)(data, given)


def as_numbers(examples: Examples, batch: Batch, remedy: str) -> Tensor:
    """A batch of the examples as a tensor, refusing what a VAE cannot make."""
    if isinstance(batch, pd.DataFrame) and all(kind.kind in "biuf" for kind in batch.dtypes):
        batch = torch.tensor(batch.to_numpy(dtype=np.float64, na_value=np.nan))
    if not isinstance(batch, Tensor) or batch.ndim < 2 or takes_ids(examples.network.module):
        raise ConceptLensError(
            "The VAE generates images and vectors of numbers, not text, categories or "
            f"several arguments. {remedy}"
        )
    return batch


def read_data(examples: Examples, remedy: str, *, seed: int, progress: bool) -> Tensor:
    """All the examples in float32 on the CPU."""
    first = examples.first()
    data = torch.empty(len(examples), *as_numbers(examples, first, remedy).shape[1:])

    def work(rows: slice) -> None:
        batch, *others = (as_numbers(examples, each, remedy) for each in examples.batches(rows))
        if others or batch.shape[1:] != data.shape[1:]:
            raise ConceptLensError(
                "The inputs differ in size. Resize them to one size for the VAE."
            )
        unfit = (~batch.flatten(1).isfinite().all(dim=1)).nonzero()
        if len(unfit):
            raise ConceptLensError(
                f"There is a NaN or infinity in {examples.describe(rows.start + int(unfit[0]))}. "
                "Fill in the missing values, or remove the example."
            )
        data[rows] = batch.detach()

    size = examples.network.batch_size(first)
    with seeded_torch(seed, "examples"):
        map_batches("Reading the inputs", len(data), size, work, progress=progress)
    return data


class _LinearPlusMLP(nn.Module):
    """A linear map plus a small network, since features are often related almost linearly."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.rest = _two_layers(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        both: Tensor = self.linear(x) + self.rest(x)
        return both


def _two_layers(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))
