"""Automatic concept-based explanations (Ghorbani et al., 2019)."""

from functools import cache, partial

import numpy as np
import torch
from skimage.segmentation import slic

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.discovery.methods import Dictionary
from conceptlens.discovery.methods.factors import clusters
from conceptlens.discovery.pieces import (
    CLOSEST,
    Pieces,
    grey_of,
    in_place,
    patch_vectors,
    picture,
    pieces_of,
)
from conceptlens.discovery.searched import SearchedLayer
from conceptlens.inputs.kinds import preview
from conceptlens.readers.images import input_to_pixels

_KIND = "superpixels"
# As Ghorbani et al. set them, in the paper or in its code.
_SCALES = (15, 50, 80)  # Superpixels in an image.
_COMPACTNESS = 20
_SMOOTHING = 1
_SPECK = 1e-3  # Of the image's area.
_NEAR_COPY = 0.5  # The Jaccard index with a coarser superpixel.
_MOST_PICTURES = 50
_MEMBERS = 40
# The paper has no text. With this many phrases a cluster, one can fill its 40 members.
_PHRASES_A_CLUSTER = 60


def ace(layer: SearchedLayer, rows: np.ndarray, *, count: int, seed: int) -> Dictionary:
    """Cluster superpixels or phrases, and keep the clusters that recur among the inputs.

    A concept's direction is the Pattern-CAV of its cluster's 40 most central
    members against the other pieces.
    """
    is_pictures = layer.kind == "pictures"
    pieces = _segments(layer, rows) if is_pictures else pieces_of(layer, rows)
    vectors = pieces.vectors.numpy()
    if layer.kind == "text":  # A sentence has far fewer pieces than an image has.
        count = min(count, max(2, len(vectors) // _PHRASES_A_CLUSTER))
    fitted = clusters(vectors, count, seed)
    distances = fitted.transform(vectors).min(axis=1)
    central = np.argsort(distances, kind="stable")
    groups = [central[fitted.labels_[central] == k][:_MEMBERS] for k in range(count)]
    # The rule was made for 50 images: 40 members cannot come from half of many more inputs.
    inputs = min(len(set(pieces.owners)), _MOST_PICTURES)
    kept = [
        group
        for group in groups
        if len(group) < len(vectors) and recurs(len(group), len(set(pieces.owners[group])), inputs)
    ]
    if not kept:
        raise ConceptLensError(
            f"None of ACE's {count} clusters recurs in enough of the inputs. Ask for fewer "
            "with count= (--count), give more inputs of one class, or leave the method out."
        )
    cavs = [vectors[each].mean(axis=0) - np.delete(vectors, each, 0).mean(axis=0) for each in kept]
    patches = cache(partial(_patches, layer))

    def member(piece: int) -> object:
        row = int(pieces.owners[piece])
        if not is_pictures:
            return pieces.show(piece) if layer.kind == "text" else layer.examples[row]
        first = int((pieces.owners == row).argmax())
        return in_place(patches(row)[piece - first], layer.examples[row])

    note_assumption(f"{len(kept)} of ACE's {count} clusters recur in enough of the inputs.")
    return Dictionary(
        np.array(cavs),
        members=lambda k: [member(piece) for piece in kept[k].tolist()],
        closest=lambda k: tuple(pieces.show(int(piece)) for piece in kept[k][:CLOSEST]),
    )


def recurs(members: int, sources: int, inputs: int) -> bool:
    """The paper's filter: a cluster is frequent, or fairly frequent and large, or very large."""
    return (
        sources > inputs / 2 or (sources > inputs / 4 and members > inputs) or members > 2 * inputs
    )


def superpixels(pixels: np.ndarray) -> list[np.ndarray]:
    """Masks at three scales, without specks and without near copies of a coarser one."""
    masks = np.zeros((0, pixels[..., 0].size), dtype=bool)
    for scale in _SCALES:
        labels = slic(pixels, n_segments=scale, compactness=_COMPACTNESS, sigma=_SMOOTHING).ravel()
        new = labels == np.unique(labels)[:, None]
        shared = new.astype(np.float32) @ masks.T.astype(np.float32)
        jaccard = shared / (new.sum(axis=1)[:, None] + masks.sum(axis=1) - shared)
        is_kept = (new.mean(axis=1) > _SPECK) & ~(jaccard > _NEAR_COPY).any(axis=1)
        masks = np.vstack([masks, new[is_kept]])
    return list(masks.reshape(-1, *pixels.shape[:2]))


def _segments(layer: SearchedLayer, rows: np.ndarray) -> Pieces:
    # Refits use the images already segmented, as running the segments is nearly all the cost.
    segmented = [row for row in rows if row in layer.cache.get(_KIND, ())]
    rows = np.array(segmented or rows[:_MOST_PICTURES])
    vectors, owners = patch_vectors(layer, rows, _KIND, partial(_patches, layer))

    @cache
    def previews(row: int) -> list[bytes | str]:
        return [preview(layer.network, patch) for patch in _patches(layer, row)]

    def show(piece: int) -> bytes | str:
        return previews(int(owners[piece]))[piece - int((owners == owners[piece]).argmax())]

    return Pieces(vectors, owners, show)


def _patches(layer: SearchedLayer, row: int) -> list[torch.Tensor]:
    """Each superpixel on grey, cut to its box."""
    whole, bundle = picture(layer, row), layer.network.bundle
    grey = grey_of(layer, whole)
    patches = []
    for mask in superpixels(input_to_pixels(bundle, whole)):
        ys, xs = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
        box = (..., slice(ys[0], ys[-1] + 1), slice(xs[0], xs[-1] + 1))
        patches.append(torch.where(torch.from_numpy(mask[box]), whole[box], grey))
    return patches
