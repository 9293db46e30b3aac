"""Keeping and deleting concepts in the input (Ghorbani et al., 2019).

Each part of an input belongs to the concept that is most active there. A deleted part of an image
turns grey, and a deleted word is left out.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from conceptlens.core.progress import track
from conceptlens.discovery.evaluation.ablation import curves_of, encode, prefix_masks
from conceptlens.discovery.pieces import grey_of, in_place, picture, pieces_of
from conceptlens.discovery.result import Curves
from conceptlens.discovery.searched import SearchedLayer
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch, in_order

_MOST_INPUTS = 25  # Each costs a pass of the whole model for every distinct mask.


def input_curves(
    layer: SearchedLayer, rows: np.ndarray, directions: np.ndarray, coding: str, *, with_wins: bool
) -> Curves:
    """For the concepts in their own order, on the first of the inputs ``rows``."""
    pieces = pieces_of(layer, rows[:_MOST_INPUTS])
    assert pieces.spread is not None
    activations = encode(pieces.vectors, directions, coding).numpy()
    rows = np.unique(pieces.owners)
    prefixes = prefix_masks(len(rows), len(directions), 1, layer.seed)
    found = []
    with track("Masking concepts in the inputs", len(rows), enabled=layer.progress) as advance:
        for row, masks in zip(rows.tolist(), prefixes, strict=True):
            maps = [
                pieces.spread(row, each) for each in np.abs(activations[pieces.owners == row]).T
            ]
            owners = np.argmax([heat for heat, _ in maps], axis=0)
            _, words = maps[0]
            # Concepts that own nothing here make many masks alike.
            present = np.r_[masks, ~masks][:, owners]
            distinct, places = np.unique(present, axis=0, return_inverse=True)
            masked = _masker(layer, row, words)
            matrix = _outputs(layer, [masked(each) for each in distinct])[places.ravel()]
            found.append([layer.scorer.of_matrix(matrix).numpy(), layer.scorer.chooses(matrix)])
            advance(1)
    kept, deleted = np.split(np.array(found).swapaxes(0, 1), 2, axis=2)
    return curves_of([*kept], [*deleted], len(directions), with_wins=with_wins)


def _masker(layer: SearchedLayer, row: int, words: tuple[str, ...]) -> Callable[[np.ndarray], Any]:
    if layer.kind == "text":
        return lambda present: " ".join(compress(words, present)) or "."
    whole = picture(layer, row)

    def masked(present: np.ndarray) -> Any:
        cells = torch.from_numpy(present)[None, None].float()
        kept = functional.interpolate(cells, whole.shape[1:], mode="nearest")[0] > 0
        return in_place(torch.where(kept, whole, grey_of(layer, whole)), layer.examples[row])

    return masked


def _outputs(layer: SearchedLayer, inputs: list[Any]) -> torch.Tensor:
    parts = []

    def work(rows: np.ndarray, batch: Batch) -> None:
        parts.append((rows, layer.scorer.task.matrix(layer.network(batch), len(rows)).cpu()))

    with layer.network.running():
        Examples(layer.network, inputs, name="the masked inputs").each_batch(work, progress=False)
    return in_order(parts)
