"""What each concept looks like: its closest pieces, and where it fires."""

import numpy as np

from conceptlens.discovery.pieces import Pieces
from conceptlens.discovery.result import Firing

_CLOSEST = 8
_FIRINGS = 4


def closest(pieces: Pieces, scores: np.ndarray) -> tuple[bytes | str, ...]:
    """Previews of the pieces with the highest ``scores`` ``(N,)``, no two from one input."""
    return tuple(dict.fromkeys(map(pieces.show, _best_of_inputs(pieces, scores)[:_CLOSEST])))


def firings(pieces: Pieces, scores: np.ndarray, positions: np.ndarray) -> tuple[Firing, ...]:
    """Maps of the inputs with the highest scores, numbered by their ``positions`` as given."""
    if pieces.spread is None:
        return ()
    rows = pieces.owners[_best_of_inputs(pieces, scores)[:_FIRINGS]].tolist()
    maps = [pieces.spread(row, scores[pieces.owners == row].clip(min=0)) for row in rows]
    peak = max((heat.max(initial=0) for heat, _ in maps), default=0) or 1
    return tuple(
        Firing(input=int(positions[row]), heat=(heat / peak).astype(np.float32), words=words)
        for row, (heat, words) in zip(rows, maps, strict=True)
    )


def _best_of_inputs(pieces: Pieces, scores: np.ndarray) -> list[int]:
    order = np.argsort(-scores, kind="stable")[: int((scores > 0).sum())]
    firsts = np.unique(pieces.owners[order], return_index=True)[1]
    return list(map(int, order[np.sort(firsts)]))
