"""Marks that recur pixel for pixel, such as a watermark, a sticker or a border.

A layer's map places a concept only roughly. Where its inputs agree in their fine detail, that
agreement outlines it exactly, and a cutting then carries the mark without the class around it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft, ndimage

from conceptlens.auditing.edits import Paste

DONORS = 8
_COMPARED, _FEWEST = 32, 6
# Unrelated photos agree at about 1/n. Those that were shifted to match agree more by chance.
_IN_PLACE, _SHIFTED, _OF_THE_PEAK = 0.3, 0.6, 0.6
_FLAT = 0.15


@dataclass(frozen=True)
class Stamps:
    """Searches the pictures ``own`` of one class. ``others`` show what all classes share."""

    own: np.ndarray
    others: np.ndarray

    def in_place(self) -> Paste | None:
        """A mark that many of the pictures have at the same place."""
        shared = self._detail(self.others).mean(axis=0)
        details = (self._details - shared).reshape(len(self.own), -1)
        products = details @ details.T
        np.fill_diagonal(products, 0)
        chosen = np.ones(len(products), dtype=bool)
        for _ in range(3):
            likeness = products[:, chosen].mean(axis=1)
            chosen = likeness > np.quantile(likeness, 0.9) / 2
            if chosen.sum() < _FEWEST:
                return None
        rows = np.flatnonzero(chosen)[:_COMPARED]
        agreement = self._agreement(self._details[rows]) - self._agreement(
            self._detail(self.others)
        )
        return self._cut(rows, np.zeros((len(rows), 2), int), agreement, _IN_PLACE + 1 / len(rows))

    def around(self, rows: np.ndarray, heat: np.ndarray) -> tuple[float, Paste | None]:
        """A mark near the peaks of ``heat`` ``(m, h, w)`` in the pictures ``rows``, and its agreement."""
        if len(rows) < 2 * _FEWEST:
            return 0, None
        windows = self._details[rows] * (heat > 0.3)[:, None]
        spectra = fft.rfft2(windows)
        best: tuple[float, Paste | None] = 0, None
        for template in spectra[:2]:
            for _ in range(2):  # The mean of the matches is a cleaner template than one picture.
                matches = fft.irfft2((spectra.conj() * template).sum(axis=1), heat.shape[1:])
                kept = np.argsort(-matches.max(axis=(1, 2)))[: max(2 * len(rows) // 3, _FEWEST)]
                peaks = matches[kept].reshape(len(kept), -1).argmax(axis=1)
                shifts = np.column_stack(np.unravel_index(peaks, heat.shape[1:]))
                template = fft.rfft2(_rolled(windows[kept], shifts).mean(axis=0))
            agreement = self._agreement(_rolled(self._details[rows[kept]], shifts))
            if agreement.max() > best[0]:
                best = float(agreement.max()), self._cut(rows[kept], shifts, agreement, _SHIFTED)
        return best

    @cached_property
    def _width(self) -> float:
        return float(max(max(self.own.shape[2:]) / 96, 0.8))

    @cached_property
    def _details(self) -> np.ndarray:
        return self._detail(self.own)

    def _blurred(self, values: np.ndarray, widths: float = 1) -> np.ndarray:
        return np.asarray(ndimage.gaussian_filter(values, widths * self._width, axes=(-2, -1)))

    def _detail(self, pictures: np.ndarray) -> np.ndarray:
        """Edges at an even contrast, so that every picture has one vote."""
        detail = pictures - self._blurred(pictures)
        energy = self._blurred(np.square(detail).sum(axis=1, keepdims=True), 2)
        return np.asarray(detail / np.sqrt(energy + 0.1 * energy.mean() + 1e-12))

    def _agreement(self, details: np.ndarray) -> np.ndarray:
        """``(h, w)``: the share of the local detail that the pictures have in common."""
        common = self._blurred(np.square(details.mean(axis=0)).sum(axis=0))
        return np.asarray(
            common / (self._blurred(np.square(details).mean(axis=0).sum(axis=0)) + 0.05)
        )

    def _cut(
        self, rows: np.ndarray, shifts: np.ndarray, agreement: np.ndarray, least: float
    ) -> Paste | None:
        if agreement.max() < least:
            return None
        edges = agreement >= _OF_THE_PEAK * agreement.max()
        # Inside a plain mark there is no detail, but every picture has the same colour.
        own, others = (_spread(each) for each in (_rolled(self.own[rows], shifts), self.others))
        is_flat = own < _FLAT * (others if not shifts.any() else np.median(others))
        mask = ndimage.binary_propagation(edges, mask=edges | is_flat)
        masks = _rolled(np.repeat(mask[None], len(rows), axis=0), -shifts)
        return Paste.of(self.own[rows[:DONORS]], masks[:DONORS])


def _rolled(arrays: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return np.stack([np.roll(a, by, (-2, -1)) for a, by in zip(arrays, shifts, strict=True)])


def _spread(pictures: np.ndarray) -> np.ndarray:
    """``(h, w)``: how far three in four of the pictures lie from their median."""
    distances = np.abs(pictures - np.median(pictures, axis=0)).sum(axis=1)
    return np.asarray(np.quantile(distances, 0.75, axis=0))
