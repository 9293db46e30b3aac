"""A model with two towers: each masked side is embedded once, however many pairs it is in."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from conceptlens.core.batching import in_batches
from conceptlens.core.notes import note_assumption
from conceptlens.interactions.game.evaluators.base import Disagreement, Evaluator, Outputs

# Bounds the memory of the two stacks of embeddings: 32 MB for 1,024 numbers in single precision.
_PAIRS_AT_ONCE = 4096


@dataclass(frozen=True)
class TwoTowers(Evaluator):
    """2ⁿ + 2ᵐ passes give all 2ⁿ⁺ᵐ scores, since a score compares two embeddings."""

    _known: tuple[dict[bytes, torch.Tensor], ...] = field(default_factory=lambda: ({}, {}))
    path = "shared"
    checked_once = False
    checked_masks = 2

    def applies(self, coalitions: np.ndarray, path: str) -> bool:
        return path != "plain" and self.masker.first_tower is not None

    def outputs(self, coalitions: np.ndarray) -> Outputs:
        """A few new first sides at a time, so that progress shows while they are embedded."""
        towers = self.network.towers
        border = self.masker.first_tower
        assert towers is not None and border is not None
        halves = np.hsplit(coalitions, [border])
        groups = np.unique(halves[0], axis=0, return_inverse=True)[1].ravel()
        size = self.network.batch_size(self.masker(coalitions[:1]))
        for group in range(0, groups.max() + 1, size):
            rows = np.flatnonzero((groups >= group) & (groups < group + size))
            for places in np.array_split(rows, math.ceil(len(rows) / _PAIRS_AT_ONCE)):
                sides = (self._embedded(k, coalitions[places], halves[k][places]) for k in (0, 1))
                yield places, towers.joined(*sides)

    def give_way(self, cause: Exception) -> None:
        if isinstance(cause, Disagreement):
            note_assumption(f"Both encoders ran on every masked pair, which is slower: {cause}.")

    def _embedded(self, side: int, coalitions: np.ndarray, half: np.ndarray) -> list[torch.Tensor]:
        network = self.network
        known = self._known[side]
        keys = [row.tobytes() for row in half]
        new = list({key: row for row, key in enumerate(keys) if key not in known}.values())

        def work(part: slice) -> None:
            assert network.towers is not None
            inputs = self.masker(coalitions[new[part]])[network.towers.sides[side]]
            with network.kernels():
                found = network.towers.embed(
                    side, network.prepare(inputs) if torch.is_tensor(inputs) else inputs
                )
            known.update(zip((keys[row] for row in new[part]), found, strict=True))

        list(in_batches(len(new), network.batch_size(self.masker(coalitions[:1])), work))
        return [known[key] for key in keys]
