"""Concepts with no place: a class's colours, and its sharpness or grain.

A layer's positions all hold such a concept alike, so no factorisation of them isolates it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import fft
from sklearn.covariance import OAS

from conceptlens.auditing.edits import BANDS, Restyle, bands_of

_FEWEST, _LEAST_SHARE, _UNUSUAL, _OF_THE_TOP = 5, 0.25, 0.9, 0.6


def described(pictures: np.ndarray) -> np.ndarray:
    """``(m, d)``: the mean colour, the colours' covariance in two forms, and the spectrum."""
    means, covariances = _colours(pictures)
    upper = _power(covariances, 0.5)[:, *np.triu_indices(pictures.shape[1])]
    # In logarithms, one tone, such as sepia, lies far from a photo that is merely brownish.
    variances = np.linalg.eigvalsh(covariances).clip(min=0)
    logs = np.log(variances + 1e-4 * variances[:, -1:] + 1e-12)
    return np.column_stack([means, upper, logs, _log_amplitudes(pictures)])


def styles(
    own: np.ndarray, others: np.ndarray, everything: np.ndarray
) -> Iterator[tuple[str, Restyle, np.ndarray]]:
    """Each kind of style that sets many of ``own`` apart, and the edit that gives it to others.

    With each comes its strength in ``everything``, which are the ``described`` inputs.
    """
    channels, both = own.shape[1], (own, others)
    ranges = [each(np.r_[own, others], axis=(0, 2, 3)) for each in (np.min, np.max)]
    same = Restyle(np.eye(channels), np.zeros(channels), np.ones(BANDS), *ranges)
    rows = [*map(described, both), everything]

    if found := _unusual(*(each[:, :-BANDS] for each in rows)):
        chosen, (means, covariances) = found[0], zip(*map(_colours, both), strict=True)
        # The linear map that moves one Gaussian onto another least (Pitié and Kokaram, 2007).
        source, wanted = _typical(covariances[1]), _typical(covariances[0][chosen])
        root, inverse = _power(source, 0.5), _power(source, -0.5)
        matrix = inverse @ _power(root @ wanted @ root, 0.5) @ inverse
        offset = means[0][chosen].mean(axis=0) - matrix @ means[1].mean(axis=0)
        yield "colour", replace(same, matrix=matrix, offset=offset), found[1]

    if found := _unusual(*(spectra := [each[:, -BANDS:] for each in rows])):
        gains = np.exp(spectra[0][found[0]].mean(axis=0) - spectra[1].mean(axis=0))
        yield "texture", replace(same, gains=gains), found[1]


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
    values = values.clip(min=(1e-4 * values.max() + 1e-12) * (exponent < 0))
    return np.asarray(vectors * values[..., None, :] ** exponent @ vectors.mT)


def _log_amplitudes(pictures: np.ndarray) -> np.ndarray:
    """``(m, BANDS)``, relative to the coarsest band, which is contrast and so counts as colour."""
    greys = pictures.mean(axis=1)
    power = np.square(fft.dctn(greys - greys.mean(axis=(1, 2), keepdims=True), axes=(1, 2)))
    bands = bands_of(greys.shape[1:]).ravel()
    sums = np.array([np.bincount(bands, each.ravel(), BANDS) for each in power])
    logs = np.log(sums + 1e-6 * sums.mean(axis=1, keepdims=True) + 1e-30) / 2
    return np.asarray(logs - logs[:, :1])


def _unusual(
    own: np.ndarray, others: np.ndarray, everything: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows of ``own`` that lie beyond nearly all ``others`` in one direction, if many do.

    Also how far ``everything`` lies along it: 0 is the mean of the others, and 1 that of those.
    """
    scale = others.std(axis=0) + 1e-3 * np.r_[own, others].std(axis=0) + 1e-12
    own, others, everything = ((x - others.mean(axis=0)) / scale for x in (own, others, everything))
    chosen = np.ones(len(own), dtype=bool)
    for _ in range(5):
        centre = own[chosen].mean(axis=0)
        direction = OAS().fit(np.r_[others, own[chosen] - centre]).precision_ @ centre
        # The second bound leaves out those that differ only as the class itself does.
        values = own @ direction
        least = np.quantile(others @ direction, _UNUSUAL), _OF_THE_TOP * np.quantile(values, 0.8)
        chosen = values > max(least)
        if chosen.sum() < max(_FEWEST, _LEAST_SHARE * len(own)):
            return None
    return chosen, everything @ direction / (own[chosen] @ direction).mean()
