"""Concepts with no place: a class's colours, and its sharpness or grain.

A layer's positions all hold such a concept alike, so no factorisation of them isolates it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import fft
from sklearn.covariance import OAS

from conceptlens.auditing.edits import BANDS, Restyle, bands_of

_FEWEST, _LEAST_SHARE, _UNUSUAL = 5, 0.25, 0.9


def styles(own: np.ndarray, others: np.ndarray) -> Iterator[tuple[str, Restyle]]:
    """Each kind of style that sets many of ``own`` apart, with the edit that gives it to others."""
    channels, both = own.shape[1], (own, others)
    ranges = [each(np.r_[own, others], axis=(0, 2, 3)) for each in (np.min, np.max)]
    same = Restyle(np.eye(channels), np.zeros(channels), np.ones(BANDS), *ranges)

    means, covariances = zip(*map(_colours, both), strict=True)
    upper = np.triu_indices(channels)
    described = [
        np.c_[m, _power(c, 0.5)[:, *upper]] for m, c in zip(means, covariances, strict=True)
    ]
    if (chosen := _unusual(*described)) is not None:
        # The linear map that moves one Gaussian onto another least (Pitié and Kokaram, 2007).
        source, wanted = covariances[1].mean(axis=0), covariances[0][chosen].mean(axis=0)
        root, inverse = _power(source, 0.5), _power(source, -0.5)
        matrix = inverse @ _power(root @ wanted @ root, 0.5) @ inverse
        offset = means[0][chosen].mean(axis=0) - matrix @ means[1].mean(axis=0)
        yield "colour", replace(same, matrix=matrix, offset=offset)

    spectra = [_log_amplitudes(each) for each in both]
    if (chosen := _unusual(*spectra)) is not None:
        gains = np.exp(spectra[0][chosen].mean(axis=0) - spectra[1].mean(axis=0))
        yield "texture", replace(same, gains=gains)


def _colours(pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each picture's mean colour, and the covariance of its pixels."""
    pixels = pictures.reshape(*pictures.shape[:2], -1)
    centred = pixels - pixels.mean(axis=2, keepdims=True)
    return pixels.mean(axis=2), (centred @ centred.mT).astype(float) / pixels.shape[2]


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrices)
    values = values.clip(min=1e-4 * values.max() + 1e-12)
    return np.asarray(vectors * values[..., None, :] ** exponent @ vectors.mT)


def _log_amplitudes(pictures: np.ndarray) -> np.ndarray:
    """``(m, BANDS)``, relative to the coarsest band, which is contrast and so counts as colour."""
    greys = pictures.mean(axis=1)
    power = np.square(fft.dctn(greys - greys.mean(axis=(1, 2), keepdims=True), axes=(1, 2)))
    bands = bands_of(greys.shape[1:]).ravel()
    sums = np.array([np.bincount(bands, each.ravel(), BANDS) for each in power])
    logs = np.log(sums + 1e-6 * sums.mean() + 1e-30) / 2
    return np.asarray(logs - logs[:, :1])


def _unusual(own: np.ndarray, others: np.ndarray) -> np.ndarray | None:
    """The rows of ``own`` that lie beyond nearly all ``others`` in one direction, if many do."""
    scale = others.std(axis=0) + 1e-3 * np.r_[own, others].std(axis=0) + 1e-12
    own, others = ((each - others.mean(axis=0)) / scale for each in (own, others))
    precision, chosen = OAS().fit(others).precision_, np.ones(len(own), dtype=bool)
    for _ in range(3):
        direction = precision @ own[chosen].mean(axis=0)
        chosen = own @ direction > np.quantile(others @ direction, _UNUSUAL)
        if chosen.sum() < max(_FEWEST, _LEAST_SHARE * len(own)):
            return None
    return chosen
