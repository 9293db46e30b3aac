"""The concepts of each class of images: ``discover``'s, marks that recur, and styles."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from skimage.filters import threshold_otsu
from torch.nn import functional

from conceptlens.auditing.candidates import LEAST_IMPORTANCE, MOST_IN_A_CLASS, Candidate, Search
from conceptlens.auditing.holders import Strength, WithinClasses, cut_between
from conceptlens.auditing.images.labelled import measured
from conceptlens.auditing.images.marks import DONORS, MarkFinder
from conceptlens.auditing.images.styles import described, styles
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import OtherClasses, Reliance
from conceptlens.discovery.evaluation.ablation import Ablation, encode
from conceptlens.discovery.methods import METHODS, default_method
from conceptlens.discovery.pieces import pieces_of
from conceptlens.discovery.searched import SearchedLayer, default_layer
from conceptlens.edits.base import EDITED, PLAIN, Edit
from conceptlens.edits.kinds.paste import Paste
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import LayerTensor
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import LayerSpec
from conceptlens.network.batches import Batch
from conceptlens.network.outputs import Output

# The counts are judgements, which set the cost of a class.
_SEARCHED = 120  # Its own images that are searched,
_SEARCHED_IN_CROPS = 32  # or fewer for a layer with no map, which runs nine crops of each.
_CONTRASTED = 64  # Images of other classes that marks and styles must be absent from.
_ADDITIONS = 32  # Images of other classes that each concept is added to.
_FACTORS = 12  # Concepts of the factorisation: over twice as many as are kept.
_MATCHED = 18  # A factor's strongest images. Two thirds of them give a mark its 12 donors.
_MOVING_MARKS = 2  # The factors whose images agree best, whose marks are tried.
_FIRST_IMAGES = 4  # Those that show the layer's shape and pooling.
# Peaks double the features, whose covariance costs their number cubed.
_WIDEST_WITH_PEAKS = 1024
# A class's usual amount of a concept is at this quantile, since not all its images have it.
_USUAL_QUANTILE = 0.75
# A region's strength is 1 at this quantile of its class, which a few outliers cannot move.
_FULL_QUANTILE = 0.9
# A region is cut out where its heat has this share of its peak: the width at half maximum.
_REGION_HEAT = 0.5
# A gap in probability counts as at least this, or a weak model's concepts would all seem large.
_LEAST_PROBABILITY_GAP = 0.1
# Above zero, so that an image with none of a region never holds it.
_LEAST_CUT = 1e-6


@dataclass(frozen=True)
class _Factor:
    """One concept of the factorisation, with ``heat`` ``(m, h, w)`` in its strongest ``rows``."""

    importance: float
    strength: Strength
    rows: np.ndarray
    heat: np.ndarray


class ImageSearch(Search):
    """Runs all the inputs once, keeping their pooled activations, and then samples each class."""

    needs_names = True

    def __init__(self, data: Labelled, layer: LayerSpec | None) -> None:
        super().__init__(data, layer)
        if layer is None:
            layer = default_layer(data.examples)
        self._hooks = HookedLayers(data.network, layer)
        self.layer = self._hooks.name
        first = self._searched(data.take(np.arange(_FIRST_IMAGES)), int(data.classes[0]))
        self._pooling = first.pooling
        self._has_map = len(first.positions) == 2
        self.width = first.values.shape[2]
        self._runner = data.runner(self._capture)
        self.outputs = self._runner(data.examples)
        self._within_classes = WithinClasses(self.outputs.features, data.classes)
        self._styles = measured(data, described)

    def candidates(self, target: int) -> list[Candidate]:
        """Exact edits are tried first. Each absorbs the concepts that it turns out to add."""
        data = self._data
        is_own = data.classes == target
        searched = _SEARCHED if self._has_map else _SEARCHED_IN_CROPS
        own = data.take(data.drawn(searched, "searched", is_own))
        contrasted = data.take(data.drawn(_CONTRASTED, "others", ~is_own))
        others = OtherClasses.drawn(data, self._runner, self.outputs, target, _ADDITIONS)
        factors = self._factors(own, others)

        exact: list[Candidate] = []
        tested = self._exact(own, contrasted, factors, others)
        for each in sorted(tested, key=lambda each: -each.importance):
            if each.importance >= LEAST_IMPORTANCE:
                strength = self._within_classes.probe(each.reliance.trial)
                if self._is_new(strength, is_own, exact):
                    exact.append(each)

        found = list(exact)
        for factor in factors:
            stronger = sum(each.importance > factor.importance for each in found)
            matters = factor.importance >= LEAST_IMPORTANCE and stronger < MOST_IN_A_CLASS
            if (matters or not found) and self._is_new(factor.strength, is_own, exact):
                found.append(self._region(factor, own, others))
        return found

    def _is_new(self, strength: Strength, is_own: np.ndarray, known: list[Candidate]) -> bool:
        """Whether no known edit adds half of the amount by which a concept sets the class apart."""
        values = strength(self.outputs.features)
        usual = np.quantile(values[is_own], _USUAL_QUANTILE) - np.median(values[~is_own])

        def added_by(candidate: Candidate) -> float:
            outputs = candidate.reliance.trial.outputs
            added = strength(outputs[EDITED].features) - strength(outputs[PLAIN].features)
            return float(added.mean())

        return all(added_by(each) < usual / 2 for each in known)

    def _capture(self, batch: Batch) -> tuple[Output, torch.Tensor]:
        features = []

        def keep(seen: LayerTensor) -> None:
            parts = [seen.rows(self._pooling).cpu()]
            # A small mark barely moves a map's mean, but it does move its peaks.
            if self._has_map and self.width <= _WIDEST_WITH_PEAKS:
                parts.append(seen.by_position("mean")[0].amax(dim=1))
            features.append(torch.cat(parts, dim=1))

        output = self._hooks.run(batch, keep)
        return output, features[-1]

    def _searched(self, pictures: np.ndarray, target: int) -> SearchedLayer:
        examples = Examples(self._data.network, torch.from_numpy(pictures), name="a class")
        options = {"width": None, "score": None, "target": self._data.as_target(target)}
        return SearchedLayer(self._hooks, examples, **options, seed=self._data.seed, progress=False)

    def _factors(self, pictures: np.ndarray, others: OtherClasses) -> list[_Factor]:
        """As ``discover`` finds and weighs them, strongest first."""
        layer = self._searched(pictures, others.target)
        rows = np.arange(len(layer.places))
        method = METHODS[default_method(layer)]
        found = method(layer, rows, count=_FACTORS, seed=layer.seed).directions
        lengths = np.linalg.norm(found, axis=1)
        directions = found[lengths > 0] / lengths[lengths > 0, None]
        gap = others.gap
        if layer.scorer.name == "probability":
            chances = expit(self.outputs.scores[:, others.target])
            is_own = self._data.classes == others.target
            gap = max(chances[is_own].mean() - chances[~is_own].mean(), _LEAST_PROBABILITY_GAP)
        drops = Ablation(layer, rows, directions, "non_negative").drops() / gap
        pieces = pieces_of(layer, rows)
        scores = encode(pieces.vectors, directions, "non_negative").numpy()
        owners = np.unique(pieces.owners)

        def factor(k: int) -> _Factor:
            assert pieces.spread is not None
            maps = np.array(
                [pieces.spread(row, scores[pieces.owners == row, k])[0] for row in owners]
            )
            best = np.argsort(-maps.max(axis=(1, 2)), kind="stable")[:_MATCHED]
            heat = functional.interpolate(
                torch.from_numpy(maps[best, None]), pictures.shape[2:], mode="bilinear"
            )[:, 0]
            heat /= heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)

            def strength(pooled: np.ndarray) -> np.ndarray:
                means = torch.from_numpy(pooled[:, : self.width])
                return encode(means, directions, "non_negative")[:, k].numpy()

            return _Factor(float(drops[k]), strength, layer.places[owners[best]], heat.numpy())

        return [factor(k) for k in np.argsort(-drops).tolist()]

    def _exact(
        self, own: np.ndarray, contrasted: np.ndarray, factors: list[_Factor], others: OtherClasses
    ) -> Iterator[Candidate]:
        """Marks and styles. The pixels tell their holders, since a layer responds to the class."""
        is_own = self._data.classes == others.target

        def candidate(kind: str, edit: Edit, reliance: Reliance, values: np.ndarray) -> Candidate:
            cut = cut_between(values)
            importance = float(reliance.value * (values[is_own] >= cut).mean())
            return Candidate(kind, importance, edit, reliance, values, cut)

        finder = MarkFinder(own, contrasted)
        moving = [finder.around(factor.rows, factor.heat) for factor in factors]
        moving.sort(key=lambda pair: -pair[0])
        marks = [finder.in_place()] + [mark for _, mark in moving[:_MOVING_MARKS]]
        for mark in marks:
            if mark is None:
                continue
            reliance = others.reliance_on(mark.edit)
            if reliance.value >= LEAST_IMPORTANCE:
                yield candidate("mark", mark.edit, reliance, measured(self._data, mark.strengths))
        for kind, edit, values in styles(own, contrasted, self._styles):
            yield candidate(kind, edit, others.reliance_on(edit), values)

    def _region(self, factor: _Factor, own: np.ndarray, others: OtherClasses) -> Candidate:
        edit = Paste.of(own[factor.rows[:DONORS]], factor.heat[:DONORS] > _REGION_HEAT)
        is_own = self._data.classes == others.target
        values = factor.strength(self.outputs.features)
        values = values / (np.quantile(values[is_own], _FULL_QUANTILE) or 1)
        balanced = np.r_[values[is_own], np.resize(values[~is_own], is_own.sum())]
        # The root keeps a few very strong inputs from drawing the cut up to themselves. In single
        # precision, nearly equal strengths would leave no room for the bins of a histogram.
        cut = max(float(threshold_otsu(np.sqrt(balanced, dtype=float))) ** 2, _LEAST_CUT)
        return Candidate("region", factor.importance, edit, others.reliance_on(edit), values, cut)
