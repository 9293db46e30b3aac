"""Images that are copies of each other, though they may have been resized or compressed again."""

import numpy as np
from scipy import fft, sparse
from scipy.spatial import KDTree

from conceptlens.edits.pixels import resized

_SIDE = 16  # Of the thumbnails that are compared.
# Two are copies if they differ by under this share of their contrast. Saving a photo again as JPEG
# changes its thumbnail by about a hundredth, and two X-rays differ by several tenths.
_MOST_DIFFERENCE = 0.05
# Neighbours are sought by the lowest frequencies, which a tree can index, and then compared whole.
_FREQUENCIES = 4
_NEIGHBOURS = 3


def thumbnail_of(image: np.ndarray) -> np.ndarray:
    return resized(image, (_SIDE, _SIDE))


def groups_of_copies(thumbnails: np.ndarray) -> np.ndarray:
    """``(n,)``, a number that only copies share."""
    count = len(thumbnails)
    spectra = fft.dctn(thumbnails.mean(axis=1), axes=(1, 2))
    coarse = spectra[:, :_FREQUENCIES, :_FREQUENCIES].reshape(count, -1)
    _, neighbours = KDTree(coarse).query(coarse, range(1, min(1 + _NEIGHBOURS, count) + 1))
    contrast = thumbnails.std(axis=(2, 3)).mean(axis=1)
    links = sparse.lil_matrix((count, count), dtype=bool)
    for others in neighbours.T:
        difference = np.sqrt(np.square(thumbnails - thumbnails[others]).mean(axis=(1, 2, 3)))
        rows = np.flatnonzero(difference <= _MOST_DIFFERENCE * contrast)
        links[rows, others[rows]] = True
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1])
