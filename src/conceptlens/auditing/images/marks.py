"""Marks that recur pixel for pixel, such as a watermark, a sticker or a border.

A layer's map places a concept only roughly. Where its inputs agree in their fine detail, that
agreement outlines it exactly, and a cutting then carries the mark without the class around it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft, ndimage

from conceptlens.edits.kinds.paste import Paste

# The numbers here are judgements. The planted marks of the auditing experiment test them together.

# The images that an edit's cuttings come from. Each is stored with the audit.
DONORS = 12
# The images whose detail is compared: with fewer, chance makes them agree, and more add only time.
_FEWEST = 6
_MOST_COMPARED = 32
# The least agreement of a mark in a fixed place, beyond the 1/n at which unrelated photos agree.
_AGREEMENT_IN_PLACE = 0.3
# That of a mark that moves. Images that were shifted to match agree more by chance.
_AGREEMENT_SHIFTED = 0.6
# A mark's edges have this share of the peak agreement, and the fringe that they grow into this.
_EDGE = 0.6
_FRINGE = 0.2
# A pixel is plain if it varies among a mark's images by under this share of what it does in others.
_FLAT = 0.15
# A pixel is the mark's own if it varies by under this share, as it does under a veil of half.
_COVERED = 0.5
# Agreement spreads this many blurs beyond a mark's edge: those of the detail and of its mean.
_RIM = 3
# A pixel's variation is this quantile of its deviations, so that a few images may lack the mark.
_VARIATION_QUANTILE = 0.75
# Detail is no mark of this class if the others agree on it by this share of its own agreement.
_SHARED = 0.75
# Images whose details have this median cosine are laid out alike. For photos it is near 0.
_ALIKE = 0.3
# An image has a fixed mark if it is half as like the rest as those at this quantile are.
_CLEAR_HOLDERS = 0.9
# The rounds of choosing those images, each time by their likeness to the last round's.
_CHOICE_ROUNDS = 3
# A moving mark is sought where a region's heat has this share of its peak.
_WINDOW = 0.3
# The images that each serve as its first template, since one may lack the mark.
_FIRST_TEMPLATES = 2
# The rounds of matching. The mean of the matches is a cleaner template than one image.
_MATCH_ROUNDS = 2
# Detail is what a blur removes. Its width is the image's longer side over this: 2.3 pixels of 224,
_SIDE_IN_BLURS = 96
# but at least this many pixels, or in a small image it would remove nothing.
_NARROWEST_BLUR = 0.8
# Added to the local energy, so that the noise of a plain area is not taken for detail: as a share
# of the image's mean energy, and then in the even units of the details.
_ENERGY_FLOOR = 0.1
_AGREEMENT_FLOOR = 0.05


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

    def places(self, pictures: np.ndarray) -> np.ndarray:
        """Boolean ``(m, h, w)``: where each image matches best."""
        masks = np.repeat(self.template.any(axis=0, keepdims=True), len(pictures), axis=0)
        if not self.moves:
            return masks
        matches = _correlations(fft.rfft2(_details(pictures)), self.template)
        peaks = matches.reshape(len(pictures), -1).argmax(axis=1)
        return _rolled(masks, -np.column_stack(np.unravel_index(peaks, masks.shape[1:])))


@dataclass(frozen=True)
class MarkFinder:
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
        for _ in range(_CHOICE_ROUNDS):
            likeness = products[:, chosen].mean(axis=1)
            chosen = likeness > np.quantile(likeness, _CLEAR_HOLDERS) / 2
            if chosen.sum() < _FEWEST:
                return None
        rows = np.flatnonzero(chosen)[:_MOST_COMPARED]
        own = _agreement(self._own_details[rows])
        others = _agreement(elsewhere)
        # What the other classes have too, such as a frame, is no mark of this one.
        agreement = np.where(others < _SHARED * own, own, 0)
        no_shifts = np.zeros((len(rows), 2), int)
        return self._cut(rows, no_shifts, agreement, _AGREEMENT_IN_PLACE + 1 / len(rows))

    def around(self, rows: np.ndarray, heat: np.ndarray) -> tuple[float, Mark | None]:
        """How well ``rows`` agree near the peaks of ``heat`` ``(m, h, w)``, and their mark."""
        best_agreement = 0.0
        best_mark = None
        if len(rows) < 2 * _FEWEST or self._is_centred:
            return best_agreement, best_mark
        windows = self._own_details[rows] * (heat > _WINDOW)[:, None]
        spectra = fft.rfft2(windows)
        matching = max(2 * len(rows) // 3, _FEWEST)  # The other third may lack the mark.
        for template in windows[:_FIRST_TEMPLATES]:
            for _ in range(_MATCH_ROUNDS):
                matches = _correlations(spectra, template)
                kept = np.argsort(-matches.max(axis=(1, 2)))[:matching]
                peaks = matches[kept].reshape(len(kept), -1).argmax(axis=1)
                shifts = np.column_stack(np.unravel_index(peaks, heat.shape[1:]))
                template = _rolled(windows[kept], shifts).mean(axis=0)
            agreement = _agreement(_rolled(self._own_details[rows[kept]], shifts))
            if agreement.max() > best_agreement:
                best_agreement = float(agreement.max())
                best_mark = self._cut(rows[kept], shifts, agreement, _AGREEMENT_SHIFTED)
        return best_agreement, best_mark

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
        own = np.abs(aligned - centre).sum(axis=1)
        others = np.abs(self.others - centre).sum(axis=1)
        spread = np.quantile(own, _VARIATION_QUANTILE, axis=0)
        usual = np.quantile(others, _VARIATION_QUANTILE, axis=0)
        if self._is_centred:
            # Agreement says little there. A mark has exact values, which other classes never have.
            ink = np.abs(centre - np.median(self.others, axis=(0, 2, 3))[:, None, None]).sum(axis=0)
            is_exact = spread < _FLAT * np.minimum(others.min(axis=0), ink)
            mask = ndimage.binary_opening(is_exact, np.ones((2, 2)))
        else:
            # It grows into parts that vary, such as a date's digits, and into plain ones.
            is_flat = spread < _FLAT * usual
            by_chance = 1 / len(rows)
            fringe = agreement >= min(_FRINGE * agreement.max() + 2 * by_chance, least)
            edges = agreement >= _EDGE * agreement.max()
            mask = ndimage.binary_propagation(edges, mask=edges | fringe | is_flat)
        if not mask.any():
            return None
        outline = _without_rim(mask, spread < _COVERED * usual)
        masks = _rolled(np.repeat(outline[None], len(rows), axis=0), -shifts)
        template = _rolled(self._own_details[rows], shifts).mean(axis=0) * mask
        edit = Paste.of(self.own[rows[:DONORS]], masks[:DONORS], is_mark=True)
        return Mark(edit, template, moves=bool(shifts.any()))


def _without_rim(mask: np.ndarray, is_covered: np.ndarray) -> np.ndarray:
    """A rim of the donor's pixels leaves a seam, by which a refit tells the edit from the mark."""
    covered = mask & is_covered
    if not covered.any():
        return mask
    is_near = ndimage.distance_transform_edt(~covered) <= _RIM * _blur_of(mask)
    return np.asarray(covered | (mask & ~is_near))


def _blur_of(values: np.ndarray) -> float:
    return float(max(max(values.shape[-2:]) / _SIDE_IN_BLURS, _NARROWEST_BLUR))


def _blurred(values: np.ndarray, widths: float = 1) -> np.ndarray:
    width = widths * _blur_of(values)
    return np.asarray(ndimage.gaussian_filter(values, width, axes=(-2, -1)))


def _details(pictures: np.ndarray) -> np.ndarray:
    """Edges at an even contrast, so that every image has one vote."""
    detail = pictures - _blurred(pictures)
    energy = _blurred(np.square(detail).sum(axis=1, keepdims=True), widths=2)
    floor = _ENERGY_FLOOR * energy.mean((2, 3), keepdims=True)
    return np.asarray(detail / np.sqrt(energy + floor + 1e-12))


def _agreement(details: np.ndarray) -> np.ndarray:
    """``(h, w)``: the share of the local detail that the images have in common."""
    common = _blurred(np.square(details.mean(axis=0)).sum(axis=0))
    total = _blurred(np.square(details).mean(axis=0).sum(axis=0))
    return np.asarray(common / (total + _AGREEMENT_FLOOR))


def _correlations(spectra: np.ndarray, template: np.ndarray) -> np.ndarray:
    """``(m, h, w)``: each image's product with the template, once it is rolled that far."""
    products = (spectra.conj() * fft.rfft2(template)).sum(axis=1)
    return np.asarray(fft.irfft2(products, template.shape[1:]))


def _rolled(arrays: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return np.stack([np.roll(a, by, (-2, -1)) for a, by in zip(arrays, shifts, strict=True)])
