"""The kinds of region that a class's images hold, as ``discover`` finds and weighs them."""

from dataclasses import dataclass

import numpy as np
import torch
from skimage.filters import threshold_otsu
from torch.nn import functional

from conceptlens.discovery.evaluation.ablation import Ablation, encode
from conceptlens.discovery.methods import METHODS, default_method
from conceptlens.discovery.pieces import Pieces, pieces_of
from conceptlens.discovery.searched import SearchedLayer
from conceptlens.edits.pixels import resized

_FACTORS = 12  # Concepts of the factorisation: over twice as many as are kept.
_MATCHED = 18  # A factor's strongest images. Two thirds of them give a mark its 12 donors.


@dataclass(frozen=True)
class Factorisation:
    """Of one class's images at a layer, with the factor whose ablation costs most first.

    Attributes:
        directions: ``(k, channels)``, of unit length.
        drops: what ablating each costs, in the ``score``.
        rows: ``(k, m)``, the images in which each is strongest.
        maps: ``(k, m, h, w)``, its activations in those, at the layer's resolution.
    """

    directions: np.ndarray
    drops: np.ndarray
    score: str
    rows: np.ndarray
    maps: np.ndarray

    @classmethod
    def of(cls, layer: SearchedLayer) -> "Factorisation":
        rows = np.arange(len(layer.places))
        method = METHODS[default_method(layer)]
        found = method(layer, rows, count=_FACTORS, seed=layer.seed).directions
        lengths = np.linalg.norm(found, axis=1)
        directions = found[lengths > 0] / lengths[lengths > 0, None]
        drops = Ablation(layer, rows, directions, "non_negative").drops()
        order = np.argsort(-drops)
        pieces = pieces_of(layer, rows)
        maps = _maps(pieces, directions[order])
        best = np.argsort(-maps.max(axis=(2, 3)), axis=1, kind="stable")[:, :_MATCHED]
        return cls(
            directions=directions[order],
            drops=drops[order],
            score=layer.scorer.name,
            rows=layer.places[np.unique(pieces.owners)[best]],
            maps=np.take_along_axis(maps, best[..., None, None], axis=1),
        )

    def heat(self, factor: int, size: tuple[int, ...]) -> np.ndarray:
        """``(m, h, w)``: a factor's ``maps`` at the images' size, each with a peak of 1."""
        return _peaked(resized(self.maps[factor], size))

    def heat_in(self, layer: SearchedLayer, factor: int) -> np.ndarray:
        """The same for other images, at the layer's resolution."""
        pieces = pieces_of(layer, np.arange(len(layer.places)))
        return _peaked(_maps(pieces, self.directions)[factor])

    def amounts(self, pooled: np.ndarray, factor: int) -> np.ndarray:
        """How much of a factor the pooled activations ``(m, channels)`` have."""
        return encode(torch.from_numpy(pooled), self.directions, "non_negative")[:, factor].numpy()


def likeness(values: torch.Tensor, is_read: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """``(m, k)``: each direction's largest cosine with a position of ``values`` ``(m, p, d)``.

    Pooled amounts would not do. They must explain an image of another class by this class's
    factors, and so find its grass in snow. Faint positions are left out, as their angle is noise.
    """
    lengths = values.norm(dim=2) * is_read
    is_active = is_read & (lengths >= lengths.nanmedian(dim=1, keepdim=True).values)
    cosines = functional.normalize(values.float(), dim=2) @ directions.T
    return cosines.masked_fill(~is_active[..., None], -1).amax(dim=1)


def cut_off(values: np.ndarray, is_own: np.ndarray) -> float:
    """Otsu's threshold, with the class and the other classes weighted alike."""
    balanced = np.r_[values[is_own], np.resize(values[~is_own], is_own.sum())]
    # In single precision, nearly equal values would leave no room for the bins of a histogram.
    return float(threshold_otsu(balanced.astype(float)))


def _maps(pieces: Pieces, directions: np.ndarray) -> np.ndarray:
    """``(k, images, h, w)``."""
    assert pieces.spread is not None
    scores = encode(pieces.vectors, directions, "non_negative").numpy()
    maps = [
        [pieces.spread(row, column)[0] for column in scores[pieces.owners == row].T]
        for row in np.unique(pieces.owners)
    ]
    return np.array(maps).swapaxes(0, 1)


def _peaked(maps: np.ndarray) -> np.ndarray:
    return np.asarray(maps / maps.max(axis=(1, 2), keepdims=True).clip(min=1e-12))
