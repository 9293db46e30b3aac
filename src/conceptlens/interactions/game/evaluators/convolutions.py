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

# With fewer pixels than this in all masks together, tracing costs more than it saves.
_LEAST_WORK = 2**21
# A GPU's speed in float32 multiply-adds a second, and what a stage costs it in seconds: for its
# kernels' launches, and once for its plan. A slower GPU gains more than these predict.
_GPU_SPEED, _LAUNCHES, _PLANNING = 2e13, 4e-4, 8e-3
_MARGIN = 2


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
        masker, module = self.masker, self.network.module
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
        return kernels > 1 and masks >= 64 and masks * masker.kept[0].size >= _LEAST_WORK

    def outputs(self, coalitions: np.ndarray) -> Outputs:
        (kept, masked), bits = self._ends(), self._bits()
        sights = bits[self.masker.partition.owners[0]]
        yield from self._model().outputs(kept, masked, sights, coalitions @ bits[:-2])

    def give_way(self, cause: Exception) -> None:
        """Whatever went wrong, the plain path gives the right answer."""
        reason = str(cause) if isinstance(cause, Untraceable) else type(cause).__name__
        why = (
            cause
            if isinstance(cause, Disagreement)
            else f"the model could not be traced ({reason})"
        )
        note_assumption(f"No work was shared between masks, which is slower: {why}.")

    def tolerance(self, scores: np.ndarray, precision: float) -> float:
        """Rounding scales with the scores' size; anything more must be tiny beside their spread."""
        precision = torch.finfo(self.network.dtype or torch.float32).eps
        return float(precision * (64 * np.abs(scores).max() + 512 * np.ptp(scores)))

    def _pays(self, masks: int) -> bool:
        """On an accelerator. The plan's cost is spread over as many games as have been played."""
        games = self.network.plans[SharedConvolutions] = (
            self.network.plans.get(SharedConvolutions, 0) + 1
        )
        try:
            sights = self._bits()[self.masker.partition.owners[0]]
            saved, stages = self._model().saving(sights, masks)
        except Exception:  # Nothing was promised, and the plain path gives the right answer.
            return False
        return bool(saved / _GPU_SPEED > _MARGIN * stages * (_LAUNCHES + _PLANNING / games))

    def _ends(self) -> torch.Tensor:
        """The image with every player present, and with none."""
        both = self.masker(full_and_empty(len(self.masker.players)))
        return cast(torch.Tensor, self.network.prepare(both))

    def _bits(self) -> np.ndarray:
        """Each player's bit, or 0 if inert, and then 0 for the owners ``KEPT`` and ``MASKED``."""
        bits = np.zeros(len(self.masker.players) + 2, dtype=np.int64)
        bits[self.masker.active] = 1 << np.arange(len(self.masker.active))
        return bits

    def _model(self) -> SharedModel:
        """Traced once for a network, or found once to be untraceable."""
        network, key = self.network, (SharedModel, self.masker.kept.shape)
        if key not in network.plans:
            try:
                network.plans[key] = SharedModel(
                    network.caller.function, self._ends()[0], batch_size=network.given_batch_size
                )
            except Untraceable as reason:
                network.plans[key] = str(reason)
        if isinstance(model := network.plans[key], str):
            raise Untraceable(model)
        return cast(SharedModel, model)
