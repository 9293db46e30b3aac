"""Where an explanation's players lie among a layer's positions.

A function here gives weights ``(players, positions)``: how much of a position each player covers.
"""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.views import TextView

_MOST_EXTRA_TOKENS = 8


def region_weights(regions: np.ndarray, players: int, positions: tuple[int, ...]) -> np.ndarray:
    """For a map ``(h, w)``, or for patches in row-major order after a few class tokens."""
    grid = positions if len(positions) == 2 else _patch_grid(regions.shape, positions)
    owners = torch.from_numpy(regions.astype(np.int64))[None]
    cover = [
        adaptive_avg_pool2d((owners == k).double(), (grid[0], grid[1])) for k in range(players)
    ]
    weights = torch.cat(cover).flatten(1).numpy()
    return np.pad(weights, ((0, 0), (math.prod(positions) - weights.shape[1], 0)))


def word_weights(tokenizer: Any, view: TextView) -> np.ndarray:
    """The tokens that overlap each player's characters."""
    offsets = tokenizer(view.text, return_offsets_mapping=True)["offset_mapping"]
    (first, last), (start, end) = np.array(offsets).T, np.array(view.spans).T[:, :, None]
    return np.asarray((first < end) & (last > start), dtype=np.float64)


def run_weights(words: np.ndarray, lengths: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random run of each length among the tokens that the boolean ``words`` marks."""
    ranks, count = np.cumsum(words) - 1, int(words.sum())
    starts = random.integers(0, np.maximum(count - lengths, 0) + 1)[:, None]
    return np.asarray(words & (ranks >= starts) & (ranks < starts + lengths[:, None]), np.float64)


def _patch_grid(picture: tuple[int, ...], positions: tuple[int, ...]) -> tuple[int, ...]:
    tokens = positions[0] if len(positions) == 1 else 0
    for side in range(1, min(picture) + 1):
        height, width = (size // side for size in picture)
        is_whole = all(size % side == 0 for size in picture)
        if is_whole and 0 <= tokens - height * width <= min(_MOST_EXTRA_TOKENS, height * width - 1):
            return height, width
    raise ConceptLensError(
        f"The layer's positions, of shape {positions}, are no grid over a picture of shape "
        f"{picture}. Give concepts from a layer with a map, or with one token for each patch."
    )
