"""The games of one sample: clean, under each draw of noise, and under attack."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.model_game import ModelGame, among_all_players
from conceptlens.interactions.study.attack import PGD, attacked
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score

CLEAN = "clean"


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
