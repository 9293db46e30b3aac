"""The concepts of each class of images: ``discover``'s, marks that recur, and styles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from skimage.filters import threshold_otsu
from torch.nn import functional

from conceptlens.auditing.candidates import (
    LEAST_IMPORTANCE,
    MOST_IN_A_CLASS,
    Candidate,
    Detectors,
    cut_between,
    strongest,
)
from conceptlens.auditing.edits import Edit, Paste
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.stamps import DONORS, Stamps
from conceptlens.auditing.styles import described, styles
from conceptlens.auditing.trial import Hosts, Trial
from conceptlens.discovery.evaluation.ablation import Ablation, encode
from conceptlens.discovery.methods import METHODS, default_method
from conceptlens.discovery.pieces import pieces_of
from conceptlens.discovery.searched import SearchedLayer, default_layer
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import LayerTensor
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import LayerSpec
from conceptlens.network.batches import Batch
from conceptlens.network.outputs import Output

_FACTORS, _HOSTS, _OTHERS, _MATCHED, _MOVING_MARKS = 12, 32, 64, 18, 2
# A layer with no map runs nine crops of each image.
_SEARCHED, _SEARCHED_IN_CROPS = 120, 32
_WIDEST_WITH_PEAKS = 1024

Strength = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Factor:
    """One concept of the factorisation, with ``heat`` ``(m, h, w)`` in its strongest ``rows``."""

    importance: float
    strength: Strength
    rows: np.ndarray
    heat: np.ndarray


class PictureSearch:
    """Runs all the inputs once, and then a sample of one class at a time.

    Attributes:
        seen: the model on all the inputs, with their pooled activations.
    """

    def __init__(self, data: Labelled, layer: LayerSpec | None) -> None:
        self._data = data
        self.hooks = HookedLayers(
            data.network, default_layer(data.examples) if layer is None else layer
        )
        first = self._searched(data.take(np.arange(4)), int(data.classes[0]))
        self._pooling, self._has_map = first.pooling, len(first.positions) == 2
        self.width = first.values.shape[2]
        self.seen = data.run(capture=self._capture)
        self._detectors = Detectors(self.seen.rows, data.classes)
        self._styles = data.measured(described)

    def candidates(self, target: int) -> list[Candidate]:
        """Exact edits are tried first. Each absorbs the concepts that it turns out to add."""
        data, is_own = self._data, self._data.classes == target
        own = data.take(
            data.drawn(is_own, _SEARCHED if self._has_map else _SEARCHED_IN_CROPS, "searched")
        )
        others = data.take(data.drawn(~is_own, _OTHERS, "others"))
        hosts = Hosts.of(data, self.seen, target, _HOSTS, self._capture)
        factors = self._factors(own, hosts)
        tested = list(self._exact(own, others, factors, hosts))
        found: list[Candidate] = []

        def is_new(strength: Strength) -> bool:
            values = strength(self.seen.rows)
            usual = np.quantile(values[is_own], 0.75) - np.median(values[~is_own])
            trials = (each.trial for each in found if each.kind != "region")
            return all(
                (strength(t.edited.rows) - strength(t.plain.rows)).mean() < usual / 2
                for t in trials
            )

        for each in sorted(tested, key=lambda each: -each.importance):
            sides = each.trial.plain.rows, each.trial.edited.rows
            if each.importance >= LEAST_IMPORTANCE and is_new(self._detectors.of_pairs(*sides)):
                found.append(each)
        for factor in factors:
            stronger = sum(each.importance > factor.importance for each in found)
            matters = stronger < MOST_IN_A_CLASS and (
                factor.importance >= LEAST_IMPORTANCE or not found
            )
            if matters and is_new(factor.strength):
                found.append(self._region(factor, own, hosts))
        return strongest(found)

    def _capture(self, batch: Batch) -> tuple[Output, torch.Tensor]:
        rows = []

        def keep(seen: LayerTensor) -> None:
            # A small mark barely moves a map's mean, but it does move its peaks.
            has_peaks = self._has_map and self.width <= _WIDEST_WITH_PEAKS
            peaks = [seen.by_position("mean")[0].amax(dim=1)] if has_peaks else []
            rows.append(torch.cat([seen.rows(self._pooling).cpu(), *peaks], dim=1))

        return self.hooks.run(batch, keep), rows[-1]

    def _searched(self, pictures: np.ndarray, target: int) -> SearchedLayer:
        examples = Examples(self._data.network, torch.from_numpy(pictures), name="a class")
        options = {"width": None, "score": None, "target": self._data.as_target(target)}
        return SearchedLayer(self.hooks, examples, **options, seed=self._data.seed, progress=False)

    def _factors(self, pictures: np.ndarray, hosts: Hosts) -> list[_Factor]:
        """As ``discover`` finds and weighs them, strongest first."""
        layer = self._searched(pictures, hosts.target)
        rows, method = np.arange(len(layer.places)), METHODS[default_method(layer)]
        found = method(layer, rows, count=_FACTORS, seed=layer.seed).directions
        lengths = np.linalg.norm(found, axis=1)
        directions = found[lengths > 0] / lengths[lengths > 0, None]
        gap = hosts.gap
        if layer.scorer.name == "probability":
            chances, is_own = (
                expit(self.seen.log_odds(hosts.target)),
                self._data.classes == hosts.target,
            )
            gap = max(chances[is_own].mean() - chances[~is_own].mean(), 0.1)
        drops = Ablation(layer, rows, directions, "non_negative").drops() / gap
        pieces = pieces_of(layer, rows)
        scores, owners = (
            encode(pieces.vectors, directions, "non_negative").numpy(),
            np.unique(pieces.owners),
        )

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
        self, own: np.ndarray, others: np.ndarray, factors: list[_Factor], hosts: Hosts
    ) -> Iterator[Candidate]:
        """Their holders are told by the pixels. A layer would also respond to the class."""
        is_own = self._data.classes == hosts.target

        def candidate(kind: str, edit: Edit, trial: Trial, values: np.ndarray) -> Candidate:
            importance = trial.reliance * (values[is_own] >= (cut := cut_between(values))).mean()
            return Candidate(kind, float(importance), edit, trial, values, cut)

        stamps = Stamps(own, others)
        moving = sorted((stamps.around(f.rows, f.heat) for f in factors), key=lambda pair: -pair[0])
        for mark in (stamps.in_place(), *(mark for _, mark in moving[:_MOVING_MARKS])):
            if mark and (trial := hosts.tried(mark.edit)).reliance >= LEAST_IMPORTANCE:
                yield candidate("mark", mark.edit, trial, self._data.measured(mark.strengths))
        for kind, edit, values in styles(own, others, self._styles):
            yield candidate(kind, edit, hosts.tried(edit), values)

    def _region(self, factor: _Factor, own: np.ndarray, hosts: Hosts) -> Candidate:
        edit = Paste.of(own[factor.rows[:DONORS]], factor.heat[:DONORS] > 0.5)
        values, is_own = factor.strength(self.seen.rows), self._data.classes == hosts.target
        values = values / (np.quantile(values[is_own], 0.9) or 1)
        # The root keeps a few very strong inputs from drawing the cut up to themselves.
        weighed = np.r_[values[is_own], np.resize(values[~is_own], is_own.sum())]
        # In single precision, nearly equal strengths leave no room for the bins of a histogram.
        cut = max(float(threshold_otsu(np.sqrt(weighed, dtype=float))) ** 2, 1e-6)
        return Candidate("region", factor.importance, edit, hosts.tried(edit), values, cut)
