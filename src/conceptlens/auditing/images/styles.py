"""Concepts with no place: a class's colours, and its sharpness or grain.

A layer's positions all hold such a concept alike, so no factorisation of them isolates it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import fft
from sklearn.covariance import OAS

from conceptlens.edits.kinds.restyle import BANDS, Restyle, bands_of

# The numbers here are judgements. The planted styles of the auditing experiment test them together.

# An image has a style if it lies beyond this quantile of the other classes' images,
_BEYOND_OTHERS = 0.9
# and reaches this share of the way to its own class's clearest holders, who are at this quantile.
# That leaves out those that differ only as the class itself does.
_OF_THE_CLEAREST = 0.6
_CLEAREST = 0.8
# A style needs this many holders, and this share of the class: well over the tenth that would lie
# beyond the others by chance.
_FEWEST = 5
_LEAST_SHARE = 0.25
# The rounds of choosing the holders, each time along the direction of the last round's.
_CHOICE_ROUNDS = 5
# Floors under what is divided by or taken the logarithm of, each as a share of its own scale.
_VARIANCE_FLOOR = 1e-4  # A grey image has no variance along two axes of colour.
_POWER_FLOOR = 1e-6  # A band may be empty, in a tiny or an enlarged image.
_SCALE_FLOOR = 1e-3  # A feature may be constant in the other classes.


def described(pictures: np.ndarray) -> np.ndarray:
    """``(m, d)``: the mean colour, the colours' covariance in two forms, and the spectrum."""
    means, covariances = _colours(pictures)
    upper = _power(covariances, 0.5)[:, *np.triu_indices(pictures.shape[1])]
    # In logarithms, one tone, such as sepia, lies far from a photo that is merely brownish.
    variances = np.linalg.eigvalsh(covariances).clip(min=0)
    logs = np.log(variances + _VARIANCE_FLOOR * variances[:, -1:] + 1e-12)
    return np.column_stack([means, upper, logs, _log_amplitudes(pictures)])


def styles(
    own: np.ndarray, others: np.ndarray, everything: np.ndarray
) -> Iterator[tuple[str, Restyle, np.ndarray]]:
    """Each kind of style that sets many of ``own`` apart, and the edit that gives it to others.

    With each comes its strength in ``everything``, which are the ``described`` inputs.
    """
    channels = own.shape[1]
    unchanged = Restyle(
        matrix=np.eye(channels),
        offset=np.zeros(channels),
        gains=np.ones(BANDS),
        low=np.minimum(own.min(axis=(0, 2, 3)), others.min(axis=(0, 2, 3))),
        high=np.maximum(own.max(axis=(0, 2, 3)), others.max(axis=(0, 2, 3))),
    )
    descriptions = described(own), described(others), everything

    colour = _unusual(*(each[:, :-BANDS] for each in descriptions))
    if colour is not None:
        holders, strengths = colour
        matrix, offset = _colour_map(others, own[holders])
        yield "colour", replace(unchanged, matrix=matrix, offset=offset), strengths

    own_spectra, other_spectra, all_spectra = (each[:, -BANDS:] for each in descriptions)
    texture = _unusual(own_spectra, other_spectra, all_spectra)
    if texture is not None:
        holders, strengths = texture
        gains = np.exp(own_spectra[holders].mean(axis=0) - other_spectra.mean(axis=0))
        yield "texture", replace(unchanged, gains=gains), strengths


def _colour_map(source: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and offset that give some images the colours of others.

    It is the linear map that moves one Gaussian onto another least (Pitié and Kokaram, 2007).
    """
    source_means, source_covariances = _colours(source)
    wanted_means, wanted_covariances = _colours(wanted)
    covariance = _typical(source_covariances)
    root = _power(covariance, 0.5)
    inverse = _power(covariance, -0.5)
    matrix = inverse @ _power(root @ _typical(wanted_covariances) @ root, 0.5) @ inverse
    return matrix, wanted_means.mean(axis=0) - matrix @ source_means.mean(axis=0)


def _colours(pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's mean colour, and the covariance of its pixels."""
    pixels = pictures.reshape(*pictures.shape[:2], -1)
    centred = pixels - pixels.mean(axis=2, keepdims=True)
    return pixels.mean(axis=2), (centred @ centred.mT).astype(float) / pixels.shape[2]


def _typical(covariances: np.ndarray) -> np.ndarray:
    """Their median along the axes of their mean: a few colourful strays must not undo a grey."""
    axes = np.linalg.eigh(covariances.mean(axis=0))[1]
    variances = np.einsum("ik,mij,jk->mk", axes, covariances, axes)
    return np.asarray(axes * np.median(variances, axis=0) @ axes.T)


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrices)
    floor = _VARIANCE_FLOOR * values.max() + 1e-12 if exponent < 0 else 0
    values = values.clip(min=floor)
    return np.asarray(vectors * values[..., None, :] ** exponent @ vectors.mT)


def _log_amplitudes(pictures: np.ndarray) -> np.ndarray:
    """``(m, BANDS)``, relative to the coarsest band, which is contrast and so counts as colour."""
    greys = pictures.mean(axis=1)
    power = np.square(fft.dctn(greys - greys.mean(axis=(1, 2), keepdims=True), axes=(1, 2)))
    bands = bands_of(greys.shape[1:]).ravel()
    sums = np.array([np.bincount(bands, each.ravel(), BANDS) for each in power])
    logs = np.log(sums + _POWER_FLOOR * sums.mean(axis=1, keepdims=True) + 1e-30) / 2
    return np.asarray(logs - logs[:, :1])


def _unusual(
    own: np.ndarray, others: np.ndarray, everything: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows of ``own`` that lie beyond nearly all ``others`` in one direction, if many do.

    Also how far ``everything`` lies along it: 0 is the mean of the others, and 1 that of those.
    """
    scale = others.std(axis=0) + _SCALE_FLOOR * np.r_[own, others].std(axis=0) + 1e-12
    own, others, everything = ((x - others.mean(axis=0)) / scale for x in (own, others, everything))
    chosen = np.ones(len(own), dtype=bool)
    for _ in range(_CHOICE_ROUNDS):
        centre = own[chosen].mean(axis=0)
        direction = OAS().fit(np.r_[others, own[chosen] - centre]).precision_ @ centre
        values = own @ direction
        is_beyond_others = values > np.quantile(others @ direction, _BEYOND_OTHERS)
        is_clear = values > _OF_THE_CLEAREST * np.quantile(values, _CLEAREST)
        chosen = is_beyond_others & is_clear
        if chosen.sum() < max(_FEWEST, _LEAST_SHARE * len(own)):
            return None
    return chosen, everything @ direction / (own[chosen] @ direction).mean()
