"""Interventions that a conditional VAE makes: Dec-CaCE and EncDec-CaCE."""

import itertools

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.moments import RunningMoments
from conceptlens.core.seeding import generator, seeded_torch
from conceptlens.directions.causal.outcomes import Outcomes, Previews, against_the_rest
from conceptlens.directions.causal.vae import ImageVAE, VectorVAE
from conceptlens.network.batches import Batch
from conceptlens.network.training import train
from conceptlens.readers.inspection import takes_ids

FEWEST_IN_A_CELL = 10

_BATCH = 64
_STEPS = 3_000
_FEWEST_EPOCHS = 3
_WARM_UP = 0.4
_MOST_PROBED = 4_000


class Generated:
    """A VAE of the inputs, and the model's scores on what it makes of them.

    Args:
        codes: each input's concept value, numbered from 0.
        labels: each input's label, numbered from 0; all 0 if there are none.
    """

    def __init__(
        self, outcomes: Outcomes, codes: np.ndarray, labels: np.ndarray, seed: int
    ) -> None:
        self._outcomes, self._codes, self._labels, self._seed = outcomes, codes, labels, seed
        self._values = int(codes.max()) + 1
        self._data = torch.empty(0)
        self._dtype = torch.float32
        for rows, numbers in outcomes.each("Reading the inputs", self._numbers):
            if rows.start == 0:
                self._data = torch.empty(len(codes), *numbers.shape[1:])
            if numbers.shape[1:] != self._data.shape[1:]:
                raise _mixed_sizes()
            self._data[rows] = numbers
        self._given = self._conditions(codes, labels)
        with seeded_torch(seed, "vae", wait=True):
            kind = ImageVAE if self._data.ndim == 4 else VectorVAE
            self._vae = kind(self._data, self._given).to(outcomes.network.device)

    def fit(self, epochs: int | None, *, progress: bool) -> int:
        """Train the VAE, by default for about 3,000 steps. Returns the number of epochs."""
        device, count = self._outcomes.network.device, len(self._data)
        batches, step = -(-count // _BATCH), itertools.count(1)
        epochs = epochs or max(_STEPS // batches, _FEWEST_EPOCHS)
        warm_up = _WARM_UP * epochs * batches
        chances, random = self._balance(), generator(self._seed, "balanced rows")

        def loss(places: Tensor) -> Tensor:
            rows = random.choice(count, len(places), p=chances)
            # At full weight from the start, the divergence can empty the code before it is of use.
            x, given = self._data[rows].to(device), self._given[rows].to(device)
            return self._vae.loss(x, given, weight=min(next(step) / warm_up, 1))

        train(
            loss,
            torch.optim.Adam(self._vae.parameters(), 3e-3, fused=True),
            examples=count,
            epochs=epochs,
            batch_size=_BATCH,
            seed=self._seed,
            progress=progress,
            description="Training the VAE",
            anneal=True,
        )
        return epochs

    def changes(self, method: str, comparator: str) -> tuple[RunningMoments, Previews]:
        """Each input's change when its latent code and label stay, and only the value differs."""
        outcomes, changes, shown = self._outcomes, RunningMoments(), ()
        prior = generator(self._seed, "prior").standard_normal((len(self._data), self._vae.latents))

        def work(rows: slice) -> tuple[np.ndarray, Previews]:
            z = torch.tensor(prior[rows]).float() if method == "dec" else self._encoded(rows)
            versions = [self._decoded(z, value, rows) for value in range(self._values)]
            if method == "encdec" and comparator == "original":
                for value, version in enumerate(versions):
                    own = torch.from_numpy(self._codes[rows] == value)
                    version[own] = self._data[rows][own]
            versions = [self._as_input(version) for version in versions]
            first = outcomes.previews(versions) if rows.start == 0 else ()
            return np.stack([outcomes(version) for version in versions], axis=1), first

        for _, (scores, first) in outcomes.each("Scoring generated inputs", work):
            changes.add(against_the_rest(self._values) @ scores)
            shown = shown or first
        return changes, shown

    def agreement(self) -> float | None:
        """How often the model gives an input and its reconstruction the same classes."""
        if not self._outcomes.scorer.task.has_classes:
            return None

        def work(rows: slice) -> int:
            rebuilt = self._decoded(self._encoded(rows), self._codes[rows], rows)
            before, after = (
                self._outcomes.with_classes(self._as_input(x))[1]
                for x in (self._data[rows], rebuilt)
            )
            return int((before == after).all(axis=1).sum())

        same: int = sum(count for _, count in self._outcomes.each("Checking the VAE", work))
        return same / len(self._data)

    def explained(self) -> float:
        """The share of the inputs' variance that their reconstructions keep."""
        variances = self._data.var(0, correction=0)
        # A picture's pixels share one unit, and a vector's features do not.
        weights = 1 if self._data.ndim == 4 else torch.where(variances > 0, 1 / variances, 0)

        def work(rows: slice) -> float:
            rebuilt = self._decoded(self._encoded(rows), self._codes[rows], rows)
            return float((weights * (rebuilt - self._data[rows]) ** 2).sum())

        lost: float = sum(error for _, error in self._outcomes.each("Checking the VAE", work))
        return 1 - lost / max(float((weights * variances).sum()) * len(self._data), 1e-30)

    def leakage(self) -> float:
        """How much a linear probe's held-out loss on the concept falls once it sees the code."""
        from sklearn.linear_model import LogisticRegression

        z = torch.cat([z for _, z in self._outcomes.each("Checking the VAE", self._encoded)])
        order = generator(self._seed, "probe").permutation(len(z))[:_MOST_PROBED]
        order = order[np.argsort(self._codes[order], kind="stable")]
        fitted, held = order[::2], order[1::2]
        held = held[np.isin(self._codes[held], self._codes[fitted])]
        if len(set(self._codes[fitted])) < 2:
            return 0.0
        labels, losses = self._given[:, self._values :], []
        for features in (labels.numpy(), torch.cat([labels, z], 1).numpy()):
            probe = LogisticRegression(max_iter=1000).fit(features[fitted], self._codes[fitted])
            columns = np.searchsorted(probe.classes_, self._codes[held])
            chances = probe.predict_proba(features[held])[np.arange(len(held)), columns]
            losses.append(-np.log(chances.clip(1e-12)).mean())
        return float(max(1 - losses[1] / losses[0], 0))

    def _balance(self) -> np.ndarray:
        """Each input's chance of being drawn, which evens out the pairs of label and value.

        That leaves the inputs given a pair as they are, but stops the decoder from reading the
        label off the concept. Pairs with very few inputs get less, or they would be learnt by rote.
        """
        cells = self._labels * self._values + self._codes
        weights = 1 / np.bincount(cells)[cells].clip(FEWEST_IN_A_CELL)
        return np.asarray(weights / weights.sum())

    def _conditions(self, codes: np.ndarray | int, labels: np.ndarray) -> Tensor:
        given = torch.zeros(len(labels), self._values + int(self._labels.max()) + 1)
        rows = np.arange(len(labels))
        given[rows, codes] = given[rows, self._values + labels] = 1
        return given

    def _encoded(self, rows: slice) -> Tensor:
        device = self._outcomes.network.device
        return self._vae.encode(self._data[rows].to(device), self._given[rows].to(device))[0].cpu()

    def _decoded(self, z: Tensor, codes: np.ndarray | int, rows: slice) -> Tensor:
        device, given = self._outcomes.network.device, self._conditions(codes, self._labels[rows])
        return self._vae.decode(z.to(device), given.to(device)).cpu()

    def _numbers(self, rows: slice) -> Tensor:
        batch, *others = self._outcomes.examples.batches(rows)
        if others:
            raise _mixed_sizes()
        if isinstance(batch, pd.DataFrame) and all(kind.kind in "biuf" for kind in batch.dtypes):
            batch = torch.tensor(batch.to_numpy(dtype=np.float64, na_value=np.nan))
        if (
            not isinstance(batch, Tensor)
            or batch.ndim < 2
            or takes_ids(self._outcomes.network.module)
        ):
            raise ConceptLensError(
                "The VAE generates pictures and vectors of numbers, not text, categories or "
                "several arguments. Give intervene=, a function that sets the concept in a batch."
            )
        if not batch.isfinite().all():
            row = rows.start + int(batch.flatten(1).isfinite().all(1).int().argmin())
            raise ConceptLensError(
                f"There is a NaN or infinity in {self._outcomes.examples.describe(row)}. "
                "Fill in the missing values, or remove the example."
            )
        self._dtype = batch.dtype
        return batch.float()

    def _as_input(self, x: Tensor) -> Batch:
        x = (x if self._dtype.is_floating_point else x.round()).to(self._dtype, copy=True)
        columns = self._outcomes.examples.columns
        return x if columns is None else pd.DataFrame(x.numpy(), columns=columns)


def _mixed_sizes() -> ConceptLensError:
    return ConceptLensError("The inputs differ in size, and a VAE makes one size. Resize them.")
