"""The concepts of each class of images: marks, styles, the surroundings, and regions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.special import expit

from conceptlens.auditing.candidates import (
    LEAST_IMPORTANCE,
    MOST_IN_A_CLASS,
    Candidate,
    Search,
    Show,
)
from conceptlens.auditing.findings import ADD, Previews
from conceptlens.auditing.holders import Strength, WithinClasses, cut_between
from conceptlens.auditing.images.labelled import LabelledImages, measured
from conceptlens.auditing.images.marks import DONORS, Mark, MarkFinder
from conceptlens.auditing.images.regions import Factorisation, cut_off, likeness
from conceptlens.auditing.images.styles import described, styles
from conceptlens.auditing.images.surroundings import Surroundings
from conceptlens.auditing.reliance import ClassTrials, TriedEdit
from conceptlens.core.progress import track
from conceptlens.discovery.searched import SearchedLayer, default_layer
from conceptlens.edits.base import CONTROL, EDITED, PLAIN
from conceptlens.edits.kinds.paste import Paste
from conceptlens.edits.trial import Trial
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
_MOVING_MARKS = 2  # The factors whose images agree best, whose marks are tried.
_FIRST_IMAGES = 4  # Those that show the layer's shape and pooling.
# Peaks double the features, whose covariance costs their number cubed.
_WIDEST_WITH_PEAKS = 1024
# A class's usual amount of a concept is at this quantile, since not all its images have it.
_USUAL_QUANTILE = 0.75
# A region is cut out where its heat has this share of its peak: the width at half maximum.
_REGION_HEAT = 0.5
# A gap in probability counts as at least this, or a weak model's concepts would all seem large.
_LEAST_PROBABILITY_GAP = 0.1


class ImageSearch(Search):
    """Factorises a sample of each class, runs all the inputs once, and then tests each class."""

    needs_names = True
    _data: LabelledImages

    def __init__(self, data: LabelledImages, layer: LayerSpec | None) -> None:
        super().__init__(data, layer)
        if layer is None:
            layer = default_layer(data.examples)
        self._hooks = HookedLayers(data.network, layer)
        self.layer = self._hooks.name
        first = self._searched(np.arange(_FIRST_IMAGES), int(data.classes[0]))
        self._pooling = first.pooling
        self._has_map = len(first.positions) == 2
        self.width = first.values.shape[2]
        self._factorisations = self._factorised()
        self._run_all()
        self.runner = data.runner(self._capture)
        self._within_classes = WithinClasses(self.outputs.features, data.classes)
        self._styles = measured(data, described)
        self._surroundings = Surroundings(data)
        self.without_subject = self._surroundings.accuracy_on_backgrounds()

    def candidates(self, target: int) -> list[Candidate]:
        """The most exact edits come first. Each absorbs the concepts that it turns out to add."""
        trials = self.trials(target)
        own = self._data.take(self._sample_of(target))
        exact: list[Candidate] = []
        for each in sorted(self._exact(own, trials), key=lambda each: -each.importance):
            if each.importance >= LEAST_IMPORTANCE and self._is_new(
                self._probe(each), trials, exact
            ):
                exact.append(each)
        around = [self._surroundings.background(trials), self._surroundings.frame(trials)]
        around = [self._less_what_it_carries(each, exact) for each in around if each is not None]
        known = exact + [each for each in around if each and each.importance >= LEAST_IMPORTANCE]

        found = list(known)
        factors = self._factorisations[target]
        gap = self._gap_in(factors.score, trials)
        for k, drop in enumerate(factors.drops.tolist()):
            values = self._likeness[target][:, k]
            cut = cut_off(values, trials.is_own)
            share = trials.share(values >= cut)
            # The drop is a mean over the whole class, and so has the share itself as a factor.
            importance = drop / gap / math.sqrt(share) if share else 0
            stronger = sum(each.importance > importance for each in found)
            matters = importance >= LEAST_IMPORTANCE and stronger < MOST_IN_A_CLASS
            if (matters or not found) and self._is_new(self._amounts(factors, k), trials, known):
                heat = factors.heat(k, self._data.size)[:DONORS]
                edit = Paste.of(own[factors.rows[k, :DONORS]], heat > _REGION_HEAT)
                edits = (trials.adding(edit, _ADDITIONS),)
                show = partial(self._shown_region, target, k)
                found.append(Candidate("region", importance, edits, values, cut, show))
        return found

    def _sample_of(self, target: int) -> np.ndarray:
        count = _SEARCHED if self._has_map else _SEARCHED_IN_CROPS
        return self._data.drawn(count, "searched", self._data.classes == target)

    def _searched(self, rows: np.ndarray, target: int) -> SearchedLayer:
        pictures = torch.from_numpy(self._data.take(rows))
        examples = Examples(self._data.network, pictures, name="a class")
        options = {"width": None, "score": None, "target": self._data.as_target(target)}
        return SearchedLayer(self._hooks, examples, **options, seed=self._data.seed, progress=False)

    def _factorised(self) -> dict[int, Factorisation]:
        targets = np.unique(self._data.classes).tolist()
        found = {}
        with track("Finding regions", len(targets), enabled=self._data.progress) as advance:
            for target in targets:
                found[target] = Factorisation.of(self._searched(self._sample_of(target), target))
                advance(1)
        return found

    def _run_all(self) -> None:
        """Keep each input's outputs and features, and its likeness to each class's regions."""
        directions = [each.directions for each in self._factorisations.values()]
        stacked = torch.from_numpy(np.concatenate(directions)).float()
        outputs = self._data.runner(partial(self._capture, directions=stacked))(self._data.examples)
        features, columns = np.hsplit(outputs.features, [outputs.features.shape[1] - len(stacked)])
        self.outputs = replace(outputs, features=features)
        ends = np.cumsum([len(each) for each in directions])
        self._likeness = dict(zip(self._factorisations, np.hsplit(columns, ends[:-1]), strict=True))

    def _capture(
        self, batch: Batch, directions: torch.Tensor | None = None
    ) -> tuple[Output, torch.Tensor]:
        features = []

        def keep(seen: LayerTensor) -> None:
            parts = [seen.rows(self._pooling).cpu()]
            # A small mark barely moves a map's mean, but it does move its peaks.
            if self._has_map and self.width <= _WIDEST_WITH_PEAKS:
                parts.append(seen.by_position("mean")[0].amax(dim=1))
            if directions is not None:
                parts.append(likeness(*seen.by_position(self._pooling), directions))
            features.append(torch.cat(parts, dim=1))

        output = self._hooks.run(batch, keep)
        return output, features[-1]

    def _gap_in(self, score: str, trials: ClassTrials) -> float:
        if score != "probability":
            return trials.gap
        chances = expit(self.outputs.scores[:, trials.target])
        gap = chances[trials.is_own].mean() - chances[~trials.is_own].mean()
        return float(max(gap, _LEAST_PROBABILITY_GAP))

    def _amounts(self, factors: Factorisation, factor: int) -> Strength:
        return lambda features: factors.amounts(features[:, : self.width], factor)

    def _probe(self, candidate: Candidate) -> Strength:
        return self._within_classes.probe(_addition(candidate))

    def _is_new(self, strength: Strength, trials: ClassTrials, known: list[Candidate]) -> bool:
        """Whether no known edit adds half of the amount by which a concept sets the class apart."""
        values = strength(self.outputs.features)
        usual = np.quantile(values[trials.is_own], _USUAL_QUANTILE)
        usual -= np.median(values[~trials.is_own])
        return all(_added(strength, _addition(each), PLAIN) < usual / 2 for each in known)

    def _less_what_it_carries(self, around: Candidate, exact: list[Candidate]) -> Candidate:
        """Margins and backgrounds bring marks and styles along, which have been counted."""
        trial = _addition(around)
        carried = sum(
            each.importance * float(np.clip(_added(self._probe(each), trial, CONTROL), 0, 1))
            for each in exact
        )
        return replace(around, importance=around.importance - carried)

    def _exact(self, own: np.ndarray, trials: ClassTrials) -> Iterator[Candidate]:
        """Marks and styles. The pixels tell their holders, since a layer responds to the class."""
        data = self._data
        contrasted = data.take(data.drawn(_CONTRASTED, "others", ~trials.is_own))

        def candidate(kind: str, tried: TriedEdit, values: np.ndarray, show: Show) -> Candidate:
            cut = cut_between(values)
            importance = trials.importance(tried, values >= cut)
            return Candidate(kind, importance, (tried,), values, cut, show)

        factors = self._factorisations[trials.target]
        finder = MarkFinder(own, contrasted)
        moving = [
            finder.around(rows, factors.heat(k, data.size)) for k, rows in enumerate(factors.rows)
        ]
        moving.sort(key=lambda pair: -pair[0])
        marks = [finder.in_place()] + [mark for _, mark in moving[:_MOVING_MARKS]]
        for mark in marks:
            if mark is None:
                continue
            tried = trials.adding(mark.edit, _ADDITIONS)
            if tried.reliance.value >= LEAST_IMPORTANCE:
                values = measured(data, mark.strengths)
                yield candidate("mark", tried, values, partial(self._shown_mark, mark))
        for kind, edit, values in styles(own, contrasted, self._styles):
            yield candidate(kind, trials.adding(edit, _ADDITIONS), values, data.outlined)

    def _shown_mark(self, mark: Mark, rows: np.ndarray) -> Previews:
        return self._data.outlined(rows, mark.places(self._data.take(rows)))

    def _shown_region(self, target: int, factor: int, rows: np.ndarray) -> Previews:
        heat = self._factorisations[target].heat_in(self._searched(rows, target), factor)
        return self._data.outlined(rows, heat)


def _addition(candidate: Candidate) -> Trial:
    return next(each.reliance.trial for each in candidate.edits if each.action == ADD)


def _added(strength: Strength, trial: Trial, against: str) -> float:
    """How much of a concept the edit adds, on average."""
    edited, other = (strength(trial.outputs[name].features) for name in (EDITED, against))
    return float((edited - other).mean())
