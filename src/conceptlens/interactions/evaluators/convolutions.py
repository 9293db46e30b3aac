"""An image's masks, with the work of the convolutions shared between them."""

from typing import cast

import numpy as np
import torch

from conceptlens.core.notes import note
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.interactions.evaluators.base import Disagreement, Evaluator, Outputs
from conceptlens.network.fast.run import MOST_SHARED_PLAYERS, SharedModel
from conceptlens.network.fast.trace import Untraceable

# With fewer pixels than this in all masks together, tracing costs more than it saves.
_LEAST_WORK = 2**21


class SharedConvolutions(Evaluator):
    """For a module in single or double precision, on an image that is divided by pixels."""

    masker: ArrayMasker
    path = "shared"
    checked_once = False

    def applies(self, masks: int, path: str) -> bool:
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
        network, masker, players = self.network, self.masker, len(self.masker.players)
        # The two extra bits belong to the owners KEPT and MASKED, which never change.
        bits = np.zeros(players + 2, dtype=np.int64)
        bits[np.flatnonzero(~masker.inert)] = 1 << np.arange(np.count_nonzero(~masker.inert))
        kept, masked = network.prepare(masker(np.repeat([[True], [False]], players, 1)))
        if (key := (SharedModel, kept.shape)) not in network.plans:
            network.plans[key] = SharedModel(
                cast(torch.nn.Module, network.caller.function),
                kept,
                batch_size=network.given_batch_size,
            )
        sights = bits[masker.partition.owners[0]]
        yield from network.plans[key].outputs(kept, masked, sights, coalitions @ bits[:-2])

    def give_way(self, cause: Exception) -> None:
        """Whatever went wrong, the plain path gives the right answer."""
        reason = str(cause) if isinstance(cause, Untraceable) else type(cause).__name__
        why = (
            cause
            if isinstance(cause, Disagreement)
            else f"the model could not be traced ({reason})"
        )
        note(f"No work was shared between masks, which is slower: {why}.")

    def tolerance(self, scores: np.ndarray, precision: float) -> float:
        """Rounding scales with the scores' size; anything more must be tiny beside their spread."""
        precision = torch.finfo(self.network.dtype or torch.float32).eps
        return float(precision * (64 * np.abs(scores).max() + 512 * np.ptp(scores)))
