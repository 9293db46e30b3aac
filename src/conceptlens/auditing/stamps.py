"""Marks that recur pixel for pixel, such as a watermark, a sticker or a border.

A layer's map places a concept only roughly. Where its inputs agree in their fine detail, that
agreement outlines it exactly, and a cutting then carries the mark without the class around it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft, ndimage

from conceptlens.auditing.edits import Paste

DONORS = 12
_COMPARED, _FEWEST = 32, 6
# Unrelated photos agree at about 1/n. Those that were shifted to match agree more by chance.
_IN_PLACE, _SHIFTED = 0.3, 0.6
_OF_THE_PEAK, _FRINGE, _FLAT, _SHARED, _ALIKE = 0.6, 0.2, 0.15, 0.75, 0.3


@dataclass(frozen=True)
class Mark:
    """``template`` ``(channels, h, w)`` is the detail that its images share, and else zero."""

    edit: Paste
    template: np.ndarray
    moves: bool

    def strengths(self, pictures: np.ndarray) -> np.ndarray:
        """How well each image matches. Those that it was cut from are near 1."""
        details = _details(pictures)
        if self.moves:
            products = _correlations(fft.rfft2(details), self.template).max(axis=(1, 2))
        else:
            products = np.tensordot(details, self.template, 3)
        return np.asarray(products / (np.square(self.template).sum() or 1))


@dataclass(frozen=True)
class Stamps:
    """Searches the images ``own`` of one class. ``others`` come class by class."""

    own: np.ndarray
    others: np.ndarray

    def in_place(self) -> Mark | None:
        """A mark that many of the images have at the same place."""
        elsewhere = _details(self.others)
        details = (self._own_details - elsewhere.mean(axis=0)).reshape(len(self.own), -1)
        products = details @ details.T
        np.fill_diagonal(products, 0)
        chosen = np.ones(len(products), dtype=bool)
        for _ in range(3):
            likeness = products[:, chosen].mean(axis=1)
            chosen = likeness > np.quantile(likeness, 0.9) / 2
            if chosen.sum() < _FEWEST:
                return None
        rows = np.flatnonzero(chosen)[:_COMPARED]
        own, others = map(_agreement, (self._own_details[rows], elsewhere))
        # What the other classes have too, such as a frame, is no mark of this one.
        agreement = np.where(others < _SHARED * own, own, 0)
        return self._cut(rows, np.zeros((len(rows), 2), int), agreement, _IN_PLACE + 1 / len(rows))

    def around(self, rows: np.ndarray, heat: np.ndarray) -> tuple[float, Mark | None]:
        """How well ``rows`` agree near the peaks of ``heat`` ``(m, h, w)``, and their mark."""
        best: tuple[float, Mark | None] = 0, None
        if len(rows) < 2 * _FEWEST or self._is_centred:
            return best
        windows = self._own_details[rows] * (heat > 0.3)[:, None]
        spectra = fft.rfft2(windows)
        for template in windows[:2]:
            for _ in range(2):  # The mean of the matches is a cleaner template than one image.
                matches = _correlations(spectra, template)
                kept = np.argsort(-matches.max(axis=(1, 2)))[: max(2 * len(rows) // 3, _FEWEST)]
                peaks = matches[kept].reshape(len(kept), -1).argmax(axis=1)
                shifts = np.column_stack(np.unravel_index(peaks, heat.shape[1:]))
                template = _rolled(windows[kept], shifts).mean(axis=0)
            agreement = _agreement(_rolled(self._own_details[rows[kept]], shifts))
            if agreement.max() > best[0]:
                best = float(agreement.max()), self._cut(rows[kept], shifts, agreement, _SHIFTED)
        return best

    @cached_property
    def _own_details(self) -> np.ndarray:
        return _details(self.own)

    @cached_property
    def _is_centred(self) -> bool:
        """Whether the other classes' images are alike too, as scanned digits or portraits are."""
        rows = _details(self.others).reshape(len(self.others), -1)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12
        return bool(np.median((rows[1:] * rows[:-1]).sum(axis=1)) > _ALIKE)

    def _cut(
        self, rows: np.ndarray, shifts: np.ndarray, agreement: np.ndarray, least: float
    ) -> Mark | None:
        if agreement.max() < least:
            return None
        aligned = _rolled(self.own[rows], shifts)
        centre = np.median(aligned, axis=0)
        own, others = (np.abs(each - centre).sum(axis=1) for each in (aligned, self.others))
        spread = np.quantile(own, 0.75, axis=0)
        if self._is_centred:
            # Agreement says little there. A mark has exact values, which other classes never have.
            ink = np.abs(centre - np.median(self.others, axis=(0, 2, 3))[:, None, None]).sum(axis=0)
            is_exact = spread < _FLAT * np.minimum(others.min(axis=0), ink)
            mask = ndimage.binary_opening(is_exact, np.ones((2, 2)))
        else:
            # It grows into parts that vary, such as a date's digits, and into plain ones.
            is_flat = spread < _FLAT * np.quantile(others, 0.75, axis=0)
            fringe = agreement >= min(_FRINGE * agreement.max() + 2 / len(rows), least)
            edges = agreement >= _OF_THE_PEAK * agreement.max()
            mask = ndimage.binary_propagation(edges, mask=edges | fringe | is_flat)
        if not mask.any():
            return None
        masks = _rolled(np.repeat(mask[None], len(rows), axis=0), -shifts)
        template = _rolled(self._own_details[rows], shifts).mean(axis=0) * mask
        edit = Paste.of(self.own[rows[:DONORS]], masks[:DONORS], is_mark=True)
        return Mark(edit, template, moves=bool(shifts.any()))


def _blurred(values: np.ndarray, widths: float = 1) -> np.ndarray:
    width = widths * max(max(values.shape[-2:]) / 96, 0.8)
    return np.asarray(ndimage.gaussian_filter(values, width, axes=(-2, -1)))


def _details(pictures: np.ndarray) -> np.ndarray:
    """Edges at an even contrast, so that every image has one vote."""
    detail = pictures - _blurred(pictures)
    energy = _blurred(np.square(detail).sum(axis=1, keepdims=True), 2)
    return np.asarray(detail / np.sqrt(energy + 0.1 * energy.mean((2, 3), keepdims=True) + 1e-12))


def _agreement(details: np.ndarray) -> np.ndarray:
    """``(h, w)``: the share of the local detail that the images have in common."""
    common = _blurred(np.square(details.mean(axis=0)).sum(axis=0))
    return np.asarray(common / (_blurred(np.square(details).mean(axis=0).sum(axis=0)) + 0.05))


def _correlations(spectra: np.ndarray, template: np.ndarray) -> np.ndarray:
    """``(m, h, w)``: each image's product with the template, once it is rolled that far."""
    products = (spectra.conj() * fft.rfft2(template)).sum(axis=1)
    return np.asarray(fft.irfft2(products, template.shape[1:]))


def _rolled(arrays: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return np.stack([np.roll(a, by, (-2, -1)) for a, by in zip(arrays, shifts, strict=True)])
