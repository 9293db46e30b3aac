"""Interventions that a conditional VAE makes: Dec-CaCE and EncDec-CaCE."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from conceptlens.core.moments import RunningMoments
from conceptlens.core.seeding import generator, seeded_torch
from conceptlens.directions.causal.outcomes import Outcomes, Previews
from conceptlens.edits.vae import BATCH, as_numbers, read_data, vae_for
from conceptlens.network.batches import Batch

FEWEST_IN_A_CELL = 10

_STEPS = 3_000
_FEWEST_EPOCHS = 3
_WARM_UP = 0.4
_MOST_PROBED = 4_000
_REMEDY = "Give intervene=, a function that sets the concept in a batch."


class Generated:
    """A VAE of the inputs, and the model's scores on what it makes of them.

    Args:
        codes: each input's concept value, numbered from 0.
        labels: each input's label, numbered from 0.
    """

    def __init__(
        self, outcomes: Outcomes, codes: np.ndarray, labels: np.ndarray, seed: int
    ) -> None:
        self._outcomes, self._codes, self._labels, self._seed = outcomes, codes, labels, seed
        self._values = int(codes.max()) + 1
        examples = outcomes.examples
        self._dtype = as_numbers(examples, examples.first(), _REMEDY).dtype
        self._data = read_data(examples, _REMEDY, seed=seed, progress=outcomes.progress)
        self._given = self._conditions(codes, labels)
        with seeded_torch(seed, "vae", wait=True):
            is_image = outcomes.examples.kind == "image"
            self._vae = vae_for(self._data, self._given, is_image=is_image).to(
                outcomes.network.device
            )

    def fit(self, epochs: int | None) -> int:
        """Train the VAE, by default for about 3,000 steps. Returns the number of epochs."""
        count = len(self._data)
        batches = -(-count // BATCH)
        epochs = epochs or max(_STEPS // batches, _FEWEST_EPOCHS)
        warm_up = _WARM_UP * epochs * batches
        chances, random = self._balance(), generator(self._seed, "balanced rows")

        def balanced(places: Tensor, step: int) -> tuple[Tensor, Tensor, float]:
            rows = random.choice(count, len(places), p=chances)
            # At full weight from the start, the divergence can empty the code before it is of use.
            return self._data[rows], self._given[rows], min(step / warm_up, 1)

        self._vae.fit(balanced, count, epochs, seed=self._seed, progress=self._outcomes.progress)
        return epochs

    def changes(self, method: str, comparator: str) -> tuple[RunningMoments, Previews]:
        """Each input's change when its latent code and label stay, and only the value differs."""
        prior = generator(self._seed, "prior").standard_normal((len(self._data), self._vae.latents))

        def versions(rows: slice) -> list[list[Batch]]:
            z = torch.tensor(prior[rows]).float() if method == "dec" else self._encoded(rows)
            made = [self._decoded(z, value, rows) for value in range(self._values)]
            if method == "encdec" and comparator == "original":
                for value, version in enumerate(made):
                    own = torch.from_numpy(self._codes[rows] == value)
                    version[own] = self._data[rows][own]
            return [list(map(self._as_input, made))]

        return self._outcomes.changes("Evaluating generated inputs", versions)

    def checks(self) -> dict[str, Any]:
        """``explained``, ``agreement`` and ``leakage``, as a ``CausalEffect`` defines them."""
        outcomes, data = self._outcomes, self._data
        variances, has_classes = data.var(0, correction=0), outcomes.scorer.task.has_classes
        # An image's pixels share one unit, and a vector's features do not.
        weights = 1 if data.ndim == 4 else torch.where(variances > 0, 1 / variances, 0)

        def work(rows: slice) -> tuple[Tensor, float, int]:
            z, same = self._encoded(rows), 0
            rebuilt = self._decoded(z, self._codes[rows], rows)
            if has_classes:
                before, after = (outcomes.run(self._as_input(x))[1] for x in (data[rows], rebuilt))
                same = int((before == after).all(axis=1).sum())
            return z, float((weights * (rebuilt - data[rows]) ** 2).sum()), same

        latents, lost, same = zip(*outcomes.each("Checking the VAE", work), strict=True)
        return {
            "explained": 1 - sum(lost) / max(float((weights * variances).sum()) * len(data), 1e-30),
            "agreement": sum(same) / len(data) if has_classes else None,
            "leakage": self._leakage(torch.cat(latents)),
        }

    def _leakage(self, z: Tensor) -> float:
        """How much a linear probe's held-out loss on the concept falls once it sees the code."""
        from sklearn.linear_model import LogisticRegression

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

    def _as_input(self, x: Tensor) -> Batch:
        x = (x if self._dtype.is_floating_point else x.round()).to(self._dtype, copy=True)
        columns = self._outcomes.examples.columns
        return x if columns is None else pd.DataFrame(x.numpy(), columns=columns)
