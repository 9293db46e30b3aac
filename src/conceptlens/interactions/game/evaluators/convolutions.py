"""An image's masks, with the work of the convolutions shared between them."""

from typing import cast

import numpy as np
import torch

from conceptlens.core.notes import note_assumption
from conceptlens.games.transform import full_and_empty
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.interactions.game.evaluators.base import Disagreement, Evaluator, Outputs
from conceptlens.network.fast.run import MOST_SHARED_PLAYERS, SharedModel
from conceptlens.network.fast.trace import Untraceable

# The numbers down to the margin only choose the faster path. Either gives the same scores.
# With fewer pixels than this in all masks together, tracing costs more than it saves,
_LEAST_WORK = 2**21
# and so it does with fewer masks than this, however large the image.
_FEWEST_MASKS = 64
# A fast GPU's float32 multiply-adds a second. A slower one gains more than this predicts.
_GPU_SPEED = 2e13
# Roughly what a stage costs there in every game, for launching its kernels,
_SECONDS_TO_LAUNCH = 4e-4
# and once, for its plan.
_SECONDS_TO_PLAN = 8e-3
# Those three are rough, so the predicted saving must be this many times the predicted cost.
_MARGIN = 2
# Shared sums are added in another order, so their rounding differs. A score may be off by this many
# machine epsilons of the largest score,
_EPSILONS_OF_SIZE = 64
# and this many of the scores' range. Both are judgements; in float32 they allow about 0.01%.
_EPSILONS_OF_RANGE = 512


class SharedConvolutions(Evaluator):
    """For a module in single or double precision, on an image that is divided by pixels."""

    masker: ArrayMasker
    path = "shared"
    checked_once = False

    def applies(self, coalitions: np.ndarray, path: str) -> bool:
        if not self.could_share(len(coalitions), path):
            return False
        return path == "shared" or self.network.device.type == "cpu" or self._pays(len(coalitions))

    def could_share(self, masks: int, path: str) -> bool:
        """Judged without tracing the model."""
        masker = self.masker
        module = self.network.module
        if path == "plain" or module is None or not isinstance(masker, ArrayMasker):
            return False
        can_share = (
            self.network.dtype in (torch.float32, torch.float64)
            and masker.kept.ndim == 3
            and masker.kept.dtype.kind == "f"
            and masker.partition.owners.shape == (1, *masker.kept.shape[1:])
            and 1 < np.count_nonzero(~masker.inert) <= MOST_SHARED_PLAYERS
        )
        if not can_share or path == "shared":
            return bool(can_share)
        kernels = sum(weight.ndim == 4 for weight in module.parameters())
        pixels = masks * masker.kept[0].size
        return kernels > 1 and masks >= _FEWEST_MASKS and pixels >= _LEAST_WORK

    def outputs(self, coalitions: np.ndarray) -> Outputs:
        kept, masked = self._ends()
        bitmasks = coalitions @ self._bits()[: len(self.masker.players)]
        yield from self._model().outputs(kept, masked, self._pixel_bits(), bitmasks)

    def give_way(self, cause: Exception) -> None:
        """Whatever went wrong, the plain path gives the right answer."""
        reason = str(cause) if isinstance(cause, Untraceable) else type(cause).__name__
        why = f"the model could not be traced ({reason})"
        if isinstance(cause, Disagreement):
            why = str(cause)
        note_assumption(f"No work was shared between masks, which is slower: {why}.")

    def tolerance(self, scores: np.ndarray, precision: float) -> float:
        """Rounding scales with the scores' size; anything more must be tiny beside their spread."""
        precision = torch.finfo(self.network.dtype or torch.float32).eps
        scale = _EPSILONS_OF_SIZE * np.abs(scores).max() + _EPSILONS_OF_RANGE * np.ptp(scores)
        return float(precision * scale)

    def _pays(self, masks: int) -> bool:
        """On an accelerator. The plan's cost is spread over as many games as have been played."""
        games = self.network.plans.get(SharedConvolutions, 0) + 1
        self.network.plans[SharedConvolutions] = games
        try:
            saved, stages = self._model().saving(self._pixel_bits(), masks)
        except Exception:  # Nothing was promised, and the plain path gives the right answer.
            return False
        cost = stages * (_SECONDS_TO_LAUNCH + _SECONDS_TO_PLAN / games)
        return bool(saved / _GPU_SPEED > _MARGIN * cost)

    def _ends(self) -> torch.Tensor:
        """The image with every player present, and with none."""
        both = self.masker(full_and_empty(len(self.masker.players)))
        return cast(torch.Tensor, self.network.prepare(both))

    def _bits(self) -> np.ndarray:
        """Each player's bit, or 0 if inert, and then 0 for the owners ``KEPT`` and ``MASKED``."""
        bits = np.zeros(len(self.masker.players) + 2, dtype=np.int64)
        bits[self.masker.active] = 1 << np.arange(len(self.masker.active))
        return bits

    def _pixel_bits(self) -> np.ndarray:
        """``(h, w)``: the bit of each pixel's player."""
        return np.asarray(self._bits()[self.masker.partition.owners[0]])

    def _model(self) -> SharedModel:
        """Traced once for a network, or found once to be untraceable."""
        network = self.network
        key = (SharedModel, self.masker.kept.shape)
        if key not in network.plans:
            try:
                network.plans[key] = SharedModel(
                    network.caller.function, self._ends()[0], batch_size=network.given_batch_size
                )
            except Untraceable as reason:
                network.plans[key] = str(reason)
        model = network.plans[key]
        if isinstance(model, str):
            raise Untraceable(model)
        return cast(SharedModel, model)
