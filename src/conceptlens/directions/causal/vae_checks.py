"""Whether a VAE's edits can be believed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conceptlens.core.seeding import generator
from conceptlens.edits.kinds.generated import ConceptVAE
from conceptlens.inputs.runner import Runner

# The three limits are judgements, and the result gives the figures themselves.
# Below half, a reconstruction is more the VAE's invention than the input.
_LEAST_EXPLAINED = 0.5
# Below this, the model is measured on inputs that it takes for something else.
_LEAST_AGREEMENT = 0.9
# What the latent code keeps of the concept, an edit cannot change.
_MOST_LEAKAGE = 0.2
# Enough for a linear model of at most 64 latents, and it bounds the time.
_MOST_FITTED = 4_000


@dataclass(frozen=True)
class VAEChecks:
    """The figures as a ``CausalEffect`` defines them."""

    explained: float
    agreement: float | None
    leakage: float

    def faults(self) -> Iterator[str]:
        """A sentence for each check that fails."""
        if self.explained < _LEAST_EXPLAINED:
            yield (
                f"The VAE's reconstructions keep only {max(self.explained, 0):.0%} of the inputs' "
                "variance, so its estimates are unreliable. Give more inputs or epochs, or "
                "intervene=."
            )
        if self.agreement is not None and self.agreement < _LEAST_AGREEMENT:
            yield (
                "The VAE's reconstructions keep the model's prediction for only "
                f"{self.agreement:.0%} of the inputs, so its estimates are unreliable. Give more "
                "inputs or epochs, or intervene=."
            )
        if self.leakage > _MOST_LEAKAGE:
            yield (
                f"The VAE's latent code gives away the concept (leakage {self.leakage:.2f}), so "
                "its edits may be incomplete and its effects too small. Give more epochs, or "
                "intervene=."
            )


def check_vae(vae: ConceptVAE, runner: Runner) -> VAEChecks:
    """Reconstruct every input under its own value, and compare."""
    has_classes = runner.scorer.task.has_classes
    variances = vae.data.var(0, correction=0)
    if runner.examples.kind == "image":  # Pixels share one unit, and a vector's features do not.
        weights = torch.ones_like(variances)
    else:
        weights = torch.where(variances > 0, 1 / variances, 0)

    def work(rows: slice) -> tuple[Tensor, float, int]:
        z = vae.encoded(rows)
        rebuilt = vae.decoded(z, vae.codes[rows], rows)
        lost = float((weights * (rebuilt - vae.data[rows]) ** 2).sum())
        if not has_classes:
            return z, lost, 0
        before = runner(vae.as_input(vae.data[rows])).chosen
        after = runner(vae.as_input(rebuilt)).chosen
        return z, lost, int((before == after).all(axis=1).sum())

    latents, lost, agreeing = zip(*runner.in_windows("Checking the VAE", work), strict=True)
    total = float((weights * variances).sum()) * len(vae.data)
    return VAEChecks(
        explained=1 - sum(lost) / total if total > 0 else 1.0,
        agreement=sum(agreeing) / len(vae.data) if has_classes else None,
        leakage=_leakage(vae, torch.cat(latents)),
    )


def _leakage(vae: ConceptVAE, z: Tensor) -> float:
    """How much the held-out loss of a regression on the label falls once it also sees the code."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    codes = vae.codes
    order = generator(vae.seed, "probe").permutation(len(z))[:_MOST_FITTED]
    order = order[np.argsort(codes[order], kind="stable")]
    fitted = order[::2]
    held = order[1::2]
    held = held[np.isin(codes[held], codes[fitted])]
    if len(set(codes[fitted])) < 2:
        return 0.0

    def loss(features: np.ndarray) -> float:
        model = LogisticRegression(max_iter=1000).fit(features[fitted], codes[fitted])
        chances = model.predict_proba(features[held])
        return float(log_loss(codes[held], chances, labels=model.classes_))

    labels = vae.given[:, vae.value_count :]
    return max(1 - loss(torch.cat([labels, z], 1).numpy()) / loss(labels.numpy()), 0.0)
