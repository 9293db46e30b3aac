"""Scoring an image's masks with shared work, checked against the user's own module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from conceptlens.core.progress import Advance
from conceptlens.core.seeding import generator
from conceptlens.interactions.masking.arrays import ArrayMasker
from conceptlens.interactions.masking.base import Masker
from conceptlens.network.fast.run import MOST_SHARED_PLAYERS, SharedModel
from conceptlens.network.fast.trace import Untraceable
from conceptlens.network.network import Network

_CHECKED_MASKS = 4
# With fewer pixels than this in all masks together, tracing costs more than it saves.
_LEAST_WORK = 2**21


class NotShared(Exception):
    """Why the plain path must run instead."""


def can_share(network: Network, masker: Masker) -> bool:
    """Whether this is a module in single or double precision, on an image divided by pixels."""
    return (
        network.dtype in (torch.float32, torch.float64)
        and isinstance(masker, ArrayMasker)
        and masker.kept.ndim == 3
        and masker.kept.dtype.kind == "f"
        and masker.partition.owners.shape == (1, *masker.kept.shape[1:])
        and 1 < int(np.count_nonzero(~masker.inert)) <= MOST_SHARED_PLAYERS
    )


def gains_from_sharing(network: Network, masker: Masker, masks: int) -> bool:
    """Whether there are convolutions, and enough work, to share."""
    if network.module is None or not isinstance(masker, ArrayMasker):
        return False
    kernels = sum(weight.ndim == 4 for weight in network.module.parameters())
    return kernels > 1 and masks >= 64 and masks * masker.kept[0].size >= _LEAST_WORK


def shared_scores(
    network: Network,
    masker: Any,
    bitmasks: np.ndarray,
    *,
    score: Callable[[Any, int], np.ndarray],
    advance: Advance,
) -> np.ndarray:
    """The scores of ``bitmasks``, which range over the masker's active players."""
    # The two extra bits belong to the owners KEPT and MASKED, which never change.
    bits = np.zeros(len(masker.players) + 2, dtype=np.int64)
    bits[np.flatnonzero(~masker.inert)] = 1 << np.arange(np.count_nonzero(~masker.inert))
    kept, masked = network.prepare(masker(np.repeat([[True], [False]], len(masker.players), 1)))
    scores, done = np.empty(len(bitmasks)), 0
    try:
        model = _shared_model(network, kept)
        for places, output in model.outputs(
            kept, masked, bits[masker.partition.owners[0]], bitmasks
        ):
            scores[places] = score(output, len(places))
            done += len(places)
            advance(len(places))
        checked = generator(0, "checked masks").permutation(len(bitmasks))[:_CHECKED_MASKS]
        coalitions = bitmasks[checked, None] & bits[:-2] != 0
        real = np.concatenate([score(network(masker(row[None])), 1) for row in coalitions])
        _check_agreement(scores, checked, real, torch.finfo(kept.dtype).eps)
    except Exception as error:  # Whatever went wrong, the plain path gives the right answer.
        advance(-done)
        if isinstance(error, NotShared):
            raise
        reason = str(error) if isinstance(error, Untraceable) else type(error).__name__
        raise NotShared(f"the model could not be traced ({reason})") from error
    return scores


def _shared_model(network: Network, example: torch.Tensor) -> SharedModel:
    shape = tuple(example.shape)
    if shape not in network.traces:
        network.traces[shape] = SharedModel(
            network.bundle.model, example, batch_size=network.given_batch_size
        )
    model: SharedModel = network.traces[shape]
    return model


def _check_agreement(
    scores: np.ndarray, checked: np.ndarray, real: np.ndarray, precision: float
) -> None:
    # Rounding scales with the scores' size; anything more must be tiny beside their spread.
    tolerance = precision * (64 * np.abs(real).max() + 512 * np.ptp(scores))
    difference = np.abs(scores[checked] - real).max()
    if not difference <= tolerance:
        raise NotShared(f"it differed from the model's own forward pass by {difference:.2g}")
