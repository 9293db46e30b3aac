"""A conditional VAE sets a concept: Dec-CaCE and EncDec-CaCE (Goyal et al., 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from conceptlens.core.seeding import generator, seeded_torch
from conceptlens.edits.base import Edit
from conceptlens.edits.vae import BATCH, as_numbers, read_data, vae_for
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch

# A label and value with fewer inputs would be learnt by rote. Ten is a rule of thumb.
FEWEST_IN_A_CELL = 10

# The default length of training: a judgement, which the VAE's checks then test on each set.
_STEPS = 3_000
# However large the set, the balanced draws should reach most inputs.
_FEWEST_EPOCHS = 3
# The share of the steps over which the divergence comes to its full weight. At full weight from
# the start, it can empty the code before that is of use.
_WARM_UP = 0.4
_REMEDY = "Give intervene=, a function that sets the concept in a batch."

Rows = slice | np.ndarray


class ConceptVAE:
    """A VAE of a set, which is told each input's concept value and label, both numbered from 0.

    Attributes:
        data: the inputs, in float32.
        given: ``(n, values + labels)``, each input's value and label, one-hot.
    """

    def __init__(
        self, examples: Examples, codes: np.ndarray, labels: np.ndarray, *, progress: bool
    ) -> None:
        self.codes = codes
        self.value_count = int(codes.max()) + 1
        self.seed = examples.seed
        self._labels = labels
        self._progress = progress
        self._device = examples.network.device
        self._columns = examples.columns
        self._dtype = as_numbers(examples, examples.first(), _REMEDY).dtype
        self.data = read_data(examples, _REMEDY, seed=self.seed, progress=progress)
        self.given = self._conditions(codes, labels)
        with seeded_torch(self.seed, "vae", wait=True):
            vae = vae_for(self.data, self.given, is_image=examples.kind == "image")
        self._vae = vae.to(self._device)

    def fit(self, epochs: int | None) -> int:
        """Train it, by default for about 3,000 steps. Returns the number of epochs."""
        count = len(self.data)
        batches = math.ceil(count / BATCH)
        epochs = epochs or max(_STEPS // batches, _FEWEST_EPOCHS)
        warm_up = _WARM_UP * epochs * batches
        chances = self._balance()
        random = generator(self.seed, "balanced rows")

        def balanced(places: Tensor, step: int) -> tuple[Tensor, Tensor, float]:
            rows = random.choice(count, len(places), p=chances)
            return self.data[rows], self.given[rows], min(step / warm_up, 1)

        self._vae.fit(balanced, count, epochs, seed=self.seed, progress=self._progress)
        return epochs

    def prior_draws(self) -> Tensor:
        """One latent code from the prior for each input."""
        shape = len(self.data), self._vae.latents
        return torch.tensor(generator(self.seed, "prior").standard_normal(shape)).float()

    def encoded(self, rows: Rows) -> Tensor:
        """The posterior means of some inputs."""
        x = self.data[rows].to(self._device)
        return self._vae.encode(x, self.given[rows].to(self._device))[0].cpu()

    def decoded(self, z: Tensor, codes: np.ndarray | int, rows: Rows) -> Tensor:
        """What latent codes give with these concept values, and with the labels of ``rows``."""
        given = self._conditions(codes, self._labels[rows])
        return self._vae.decode(z.to(self._device), given.to(self._device)).cpu()

    def as_input(self, x: Tensor) -> Batch:
        """In the type and form of the examples."""
        if not self._dtype.is_floating_point:
            x = x.round()
        x = x.to(self._dtype, copy=True)
        return x if self._columns is None else pd.DataFrame(x.numpy(), columns=self._columns)

    def _balance(self) -> np.ndarray:
        """Each input's chance of being drawn, which evens out the pairs of label and value.

        That leaves the inputs given a pair as they are, but stops the decoder from reading the
        label off the concept. Pairs with very few inputs get less, or they would be learnt by rote.
        """
        cells = self._labels * self.value_count + self.codes
        weights = 1 / np.bincount(cells)[cells].clip(FEWEST_IN_A_CELL)
        return np.asarray(weights / weights.sum())

    def _conditions(self, codes: np.ndarray | int, labels: np.ndarray) -> Tensor:
        given = torch.zeros(len(labels), self.value_count + int(self._labels.max()) + 1)
        rows = np.arange(len(labels))
        given[rows, codes] = 1
        given[rows, self.value_count + labels] = 1
        return given


@dataclass(frozen=True, eq=False)
class Generate(Edit):
    """Has a version for each concept value, with the input's latent code and label held fixed.

    Its inputs are ``rows`` of the VAE's own data.

    Attributes:
        values: the names of the concept's values.
        latents: a code for every input of the set, in place of the one that it is encoded to.
        keeps_originals: whether an input stands for itself under the value that it has.
    """

    vae: ConceptVAE
    values: Sequence[str]
    rows: np.ndarray
    latents: Tensor | None = None
    keeps_originals: bool = False

    @property
    def names(self) -> Sequence[str]:
        return self.values

    def for_rows(self, rows: np.ndarray) -> "Generate":
        return replace(self, rows=self.rows[rows])

    def __call__(self, inputs: Tensor) -> list[Batch]:
        z = self.vae.encoded(self.rows) if self.latents is None else self.latents[self.rows]
        versions = []
        for code in range(len(self.values)):
            made = self.vae.decoded(z, code, self.rows)
            if self.keeps_originals:
                has_value = torch.from_numpy(self.vae.codes[self.rows] == code)
                made[has_value] = inputs[has_value]
            versions.append(self.vae.as_input(made))
        return versions
