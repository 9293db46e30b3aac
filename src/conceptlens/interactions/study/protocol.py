"""The games of one sample: clean, under each draw of noise, and under attack.

The attack is the L∞ one of Madry et al. (2018), as Liu et al. use it.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.seeding import generator
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.arrays.image import ImageMasker
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.game.model_game import ModelGame, among_all_players
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target, choose_scorer

CLEAN = "clean"


@dataclass(frozen=True, kw_only=True)
class PGD:
    """An adversarial attack: untargeted projected gradient descent from the clean input.

    The defaults are the paper's: a radius of 16/255, and five steps of 3/255.

    For an image, ``radius`` and ``step`` are fractions of the pixel range, and the attacked image
    stays within that range. For any other input they are in standard deviations of the reference
    or, without a reference, in the input's own units.

    Examples:
        >>> print(cl.PGD(radius=0.1, steps=10, step=0.02))  # Give it to study as attack=.
        PGD of radius 0.1, in 10 steps of 0.02
    """

    radius: float = 16 / 255
    steps: int = 5
    step: float = 3 / 255

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        if not (self.radius > 0 and self.step > 0):
            raise ConceptLensError("The attack's radius and step must be positive.")

    def __str__(self) -> str:
        return f"PGD of radius {self.radius:.4g}, in {self.steps} steps of {self.step:.4g}"


class NoGradient(ConceptLensError):
    """The model cannot be attacked, for ``reason``."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The attack failed: {self.reason}. Give attack=None (--no-attack)."


@dataclass(frozen=True)
class Sample:
    """One input's masker, its true label, the target to score, and a digest of them all."""

    masker: Masker
    label: Any
    target: Any
    digest: str


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """The baseline comes from the clean sample and stays fixed, as Theorem 3 assumes."""

    score: Score
    noise: float
    draws: int
    attack: PGD | None
    path: str
    seed: int

    @property
    def noisy(self) -> list[str]:
        """The names of the noisy games. A name holds all the settings that concern its game."""
        return [f"noise {self.noise!r} seed {self.seed} draw {k}" for k in range(self.draws)]

    @property
    def attacked(self) -> list[str]:
        return [] if self.attack is None else [repr(self.attack)]

    @property
    def games(self) -> list[str]:
        return [CLEAN, *self.noisy, *self.attacked]

    def play(self, network: Network, sample: Sample, game: str) -> np.ndarray:
        """The scores of all 2ⁿ masks."""
        masker = sample.masker
        if game in self.noisy:
            masker = masker.with_noise(self.noise, generator(self.seed, game, sample.digest))
        elif self.attack is not None and game != CLEAN:
            array = cast(ArrayMasker, masker.of_input())
            masker = masker.moved_to(
                attacked(network, array, self.attack, label=sample.label, score=self.score)
            )
        with network.running():
            played = ModelGame(
                network, masker, target=sample.target, score=self.score, path=self.path
            )
            return among_all_players(played.table(), masker.inert)


def attacked(
    network: Network, masker: ArrayMasker, attack: PGD, *, label: Target, score: Score
) -> np.ndarray:
    """The whole input, moved to lower the score of its true ``label``."""
    limits = pixel_range(network, masker)
    black, white = limits or (-np.inf, np.inf)
    scale = white - black if limits else masker.deviation
    unit, low, high = (
        network.prepare(np.asarray(each, dtype=np.float64)) for each in (scale, black, white)
    )
    with network.running(gradients=True):
        clean = network.prepare(masker.kept.copy())
        moved = clean
        for _ in range(attack.steps):
            direction = _ascent(network, moved.detach().requires_grad_(), label, score).sign()
            change = moved - clean + attack.step * unit * direction
            change = change.clamp(-attack.radius * unit, attack.radius * unit)
            moved = (clean + change).clamp(low.minimum(clean), high.maximum(clean))
    return moved.cpu().double().numpy(force=True)  # MPS has no float64.


def pixel_range(network: Network, masker: ArrayMasker) -> tuple[np.ndarray, np.ndarray] | None:
    """The input values of black and of white, for an image whose normalisation is known."""
    if not isinstance(masker, ImageMasker):
        return None
    if network.bundle.normalisation is not None:
        shape = np.where(np.arange(masker.kept.ndim) == masker.partition.channel_axis, -1, 1)
        mean, deviation = (np.reshape(each, shape) for each in network.bundle.normalisation)
        return -mean / deviation, (1 - mean) / deviation
    is_unit = masker.kept.min() >= 0 and masker.kept.max() <= 1
    return (np.zeros(()), np.ones(())) if is_unit else None


def _ascent(network: Network, x: torch.Tensor, label: Target, score: Score) -> torch.Tensor:
    """A positive multiple of the cross-entropy's gradient, which unlike it never underflows."""
    output = network(x[None].clone())
    scorer = choose_scorer(
        network, output, 1, target=None, score=score if callable(score) else "log_odds"
    )
    if scorer.target is not None:
        scorer = choose_scorer(network, output, 1, target=label, score="log_odds")
    value = scorer(output, 1).sum()
    if scorer.name == "output" and label not in (0, 1):
        raise NoGradient("the model has one output, and the label is not 0 or 1")
    if not value.requires_grad:
        raise NoGradient("no gradient reaches the model's input")
    (gradient,) = torch.autograd.grad(value, x, allow_unused=True)
    if gradient is None or not gradient.isfinite().all():
        raise NoGradient("no finite gradient reaches the model's input")
    return gradient if scorer.name == "output" and label == 0 else -gradient
