"""The shapes benchmark of Yeh et al. (2020): fifteen shapes, of which five decide the labels."""

from dataclasses import dataclass

import numpy as np
import torch

from conceptlens.core.errors import check_count
from conceptlens.core.seeding import generator

_SLOTS_ACROSS = 5  # 25 cells leave room for 15 shapes to vary in place.
_RELEVANT = 5  # The shapes that decide the labels, as in the paper.
_COLOURS = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1), (1, 1, 1))
_GLYPHS = {
    "cross": "X...X .X.X. ..X.. .X.X. X...X",
    "square": "XXXXX X...X X...X X...X XXXXX",
    "plus": "..X.. ..X.. XXXXX ..X.. ..X..",
    "triangle": "..X.. ..X.. .XXX. .XXX. XXXXX",
    "diamond": "..X.. .X.X. X...X .X.X. ..X..",
    "disc": ".XXX. XXXXX XXXXX XXXXX .XXX.",
    "dot": "..... .XXX. .XXX. .XXX. .....",
    "rows": "XXXXX ..... XXXXX ..... XXXXX",
    "columns": "X.X.X X.X.X X.X.X X.X.X X.X.X",
    "slash": "...XX ..XXX .XXX. XXX.. XX...",
    "corner": "XX... XX... XX... XXXXX XXXXX",
    "tee": "XXXXX XXXXX ..X.. ..X.. ..X..",
    "cup": "X...X X...X X...X X...X .XXX.",
    "hourglass": "XXXXX .XXX. ..X.. .XXX. XXXXX",
    "checks": "X.X.X .X.X. X.X.X .X.X. X.X.X",
}
_GLYPH_SIDE = 5  # Of the drawings above.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ShapeScenes:
    """Images of coloured shapes on black, and the truth about them.

    Attributes:
        images: float32 ``(n, 3, side, side)`` in [0, 1].
        labels: int64 ``(n, 15)`` of 0 and 1, Boolean functions of the first five shapes alone.
        present: booleans ``(n, 15)``, which shapes each image contains.
        names: of the shapes.
    """

    images: torch.Tensor
    labels: torch.Tensor
    present: torch.Tensor
    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"<ShapeScenes: {len(self):,} images, labelled by {self.names[:_RELEVANT]}>"


def draw_shapes(count: int, *, slot: int = 8, seed: int = 0) -> ShapeScenes:
    """Draw images of up to 15 shapes, with labels that depend on only the first five.

    This is the benchmark of Yeh et al. (2020). Each shape is present with probability 1/2, in one
    of seven colours.

    Args:
        count: the number of images.
        slot: the width in pixels of each cell of a 5 × 5 grid. Each shape gets a cell of its own.

    Examples:
        >>> data = cl.draw_shapes(100)
        >>> tuple(data.images.shape), data.names[:2]
        ((100, 3, 40, 40), ('cross', 'square'))
        >>> cross, square = data.present[:, 0], data.present[:, 1]
        >>> bool((data.labels[:, 3] == cross ^ square).all())  # Label 3 is "cross XOR square".
        True
    """
    check_count("count", count)
    check_count("slot", slot, least=_GLYPH_SIDE + 1)
    zoom = slot // (_GLYPH_SIDE + 1)
    random = generator(seed, "shapes")
    size = (count, len(_GLYPHS))
    present = random.random(size) < 0.5
    slots = random.permuted(np.tile(np.arange(_SLOTS_ACROSS**2), (count, 1)), axis=1)
    corners = slot * np.stack(np.divmod(slots[:, : len(_GLYPHS)], _SLOTS_ACROSS))
    corners += random.integers(slot - zoom * _GLYPH_SIDE + 1, size=corners.shape)
    colours = np.array(_COLOURS)[random.integers(len(_COLOURS), size=size)]
    side = _SLOTS_ACROSS * slot
    images = np.zeros((count, 3, side, side), dtype=np.float32)
    for shape, glyph in enumerate(_GLYPHS.values()):
        ink = np.array([list(row) for row in glyph.split()]) == "X"
        down, across = ink.repeat(zoom, axis=0).repeat(zoom, axis=1).nonzero()
        rows = np.flatnonzero(present[:, shape])[:, None]
        top, left = corners[:, rows, shape]
        images[rows, :, top + down, left + across] = colours[rows, shape]
    return ShapeScenes(
        images=torch.from_numpy(images),
        labels=torch.from_numpy(_labels(*present.T[:_RELEVANT])),
        present=torch.from_numpy(present),
        names=tuple(_GLYPHS),
    )


def _labels(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, e: np.ndarray
) -> np.ndarray:
    columns = [
        ~(a & c) | d,
        b | (c & d),
        (d & e) | (b & c),
        a ^ b,
        b | e,
        ~(a | d | e),
        (b & c) ^ e,
        (a & e) | b,
        c,
        (a | b) ^ d,
        ~(c | e),
        a | d | e,
        b ^ c,
        ~((a & e) | d),
        d ^ e,
    ]
    return np.stack(columns, axis=1).astype(np.int64)
