"""The model's own scores that a page carries, for its what-if panel and its fidelity chart."""

import base64
from typing import Any

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.games.transform import coalitions_of, orders
from conceptlens.interactions.single.explanation import Explanation

# These bound the size of a page.
MOST_TABULATED_PLAYERS = 16  # 2¹⁶ scores in float32 take 350 kB as base64.
NEARBY_SWITCHES = 2  # The masks within this reach grow only as the square of the players.
_LISTED_BYTES = 100_000  # For the masks of a sampled game.
_BYTES_FOR_A_SCORE = 25  # Its digits, and the JSON around it and its mask.


def known_scores(explanation: Explanation) -> dict[str, Any]:
    """What ``modelScore`` in whatif.js looks in. It holds only masks that were really run.

    ``listed`` maps a mask, written as a 0 or 1 for each player, to its score; a player that equals
    its baseline is always 1. ``table`` holds every score of a small exact game by bitmask, in
    float32 as ``(score − offset) / scale``.
    """
    n = len(explanation.players)
    inert = np.isin(np.arange(n), explanation.inert)

    def key(mask: np.ndarray) -> str:
        return "".join(np.where(mask | inert, "1", "0"))

    listed = {key(inert): explanation.intercept, "1" * n: explanation.prediction}
    sampling = explanation.sampling
    if sampling is not None:
        # A reader starts from all on or all off, so the masks nearest to those are kept.
        sizes = sampling.coalitions.sum(axis=1)
        room = _LISTED_BYTES // (n + _BYTES_FOR_A_SCORE)
        kept = np.argsort(np.minimum(sizes, n - sizes), kind="stable")
        kept = (kept[sampling.held_out[kept]] if sampling.is_estimated else kept)[:room]
        keys = map(key, sampling.coalitions[kept])
        missing = (
            "was not run" if len(kept) == len(sizes) else "was not run, or is not on this page"
        )
        return {
            "listed": dict(zip(keys, sampling.values[kept].tolist(), strict=True)) | listed,
            "missing": f"Masks were sampled, and this one {missing}. The sum is an estimate.",
        }
    if explanation.interactions is None:
        return {"listed": listed, "missing": "The model’s score for this mask is not known."}
    values = explanation.interactions.values
    if n <= MOST_TABULATED_PLAYERS:
        offset = float(values[0])
        scale = float(np.ptp(values)) or 1.0
        table = base64.b64encode(((values - offset) / scale).astype("<f4").tobytes()).decode()
        return {"listed": listed, "table": table, "offset": offset, "scale": scale}
    sizes = orders(n)
    nearby = np.flatnonzero((sizes <= NEARBY_SWITCHES) | (sizes >= n - NEARBY_SWITCHES))
    return {
        "listed": {key(mask >> np.arange(n) & 1): float(values[mask]) for mask in nearby} | listed,
        "missing": "To stay small, this page keeps the model’s score only within "
        f"{NEARBY_SWITCHES} switches of all on or all off.",
    }


def scored_masks(explanation: Explanation, *, limit: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Up to ``limit`` random masks ``(m, n)`` with the model's scores, if the result keeps them.

    Of sampled masks, only those that the fit never saw.
    """
    sampling = explanation.sampling
    if sampling is not None:
        rows = generator(0, "shown masks").permutation(np.flatnonzero(sampling.held_out))[:limit]
        return sampling.coalitions[rows], sampling.values[rows]
    if explanation.interactions is None:
        return None
    values = explanation.interactions.values
    masks = generator(0, "shown masks").choice(len(values), min(limit, len(values)), replace=False)
    return coalitions_of(masks, len(explanation.players)), values[masks]
