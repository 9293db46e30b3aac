"""One concept at one layer: its CAV, its sensitivities, and how they compare with chance."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import Advance, track
from conceptlens.core.seeding import generator
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.tcav import isotropic, pairs, presence, probes
from conceptlens.directions.tcav.significance import Shuffles, permutation_p_value, random_sets
from conceptlens.directions.tcav.span import Pool, Span, mean_row, products, root_mean_square

_TYPICAL_CAVS = 200  # Their mean square along each axis is then known to about a tenth.
# A judgement: how many times their precision the gradients may be wrong by.
_GRADIENT_ROUNDINGS = 4
# Of the mean gradient's length. A narrower null distribution is float64's rounding.
_LEAST_NULL_SPREAD = 1e-10


@dataclass(frozen=True)
class Trial:
    """The examples vary in ``rank`` directions, and lie about ``spread`` from their mean.

    ``margin`` is half of the 95% interval on the mean sensitivity that the examples leave.
    ``change`` is what the pairs' mean difference adds to the score, to first order.
    """

    direction: np.ndarray
    sensitivities: np.ndarray
    null: np.ndarray
    p_value: float
    accuracy: float
    rank: int
    spread: float
    presence: presence.Presence
    margin: float = 0.0
    change: float = np.nan


@dataclass(frozen=True)
class Trials:
    """Tests concepts against the inputs' ``gradients``, a matrix ``(n, width)`` for each layer.

    ``inputs`` holds the activations of some of them.
    """

    gradients: Mapping[str, Tensor]
    inputs: Mapping[str, Tensor]
    method: str
    test: str
    shuffles: Shuffles
    seed: int
    progress: bool

    def of_concept(
        self,
        name: str,
        positives: Mapping[str, Tensor],
        pools: Mapping[str, Pool],
        kept: np.ndarray,
    ) -> list[Trial]:
        """One trial per layer, against the rows ``kept`` of the pools."""
        if len(kept) < 2:
            raise ConceptLensError(
                f"The concept {name!r} includes all, or all but one, of the examples that it is "
                "compared with. Give other examples to compare it with."
            )
        total = self.shuffles.count * len(self.gradients)
        with track(f"Testing {name}", total, enabled=self.progress) as advance:
            return [
                self._fitted(name, layer, positives[layer], pools[layer], kept, advance)
                for layer in self.gradients
            ]

    def of_pairs(
        self, name: str, without: Mapping[str, Tensor], with_it: Mapping[str, Tensor]
    ) -> list[Trial]:
        """One trial per layer."""
        return [self._paired(name, at, without[at], with_it[at]) for at in self.gradients]

    def of_directions(
        self, given: Mapping[str, Concepts], random: Mapping[str, Tensor]
    ) -> list[list[Trial]]:
        """Trials by concept and layer, against noise or CAVs that halve the random examples."""
        total = self.shuffles.count * len(given)
        with track("Fitting random CAVs", total, enabled=self.progress) as advance:
            columns = [self._given(each, random[at], advance) for at, each in given.items()]
        return [list(row) for row in zip(*columns, strict=True)]

    def _given(self, concepts: Concepts, random: Tensor, advance: Advance) -> list[Trial]:
        layer = concepts.layer
        span = Span.of(random)
        nulls = self._nulls_of_given(concepts, span, advance)
        slopes = products(self.gradients[layer], concepts.directions).T
        in_inputs = products(self.inputs[layer], concepts.directions).T
        in_random = products(random, concepts.directions).T
        floor = self._floor(layer)
        trials = []
        for k, direction in enumerate(concepts.directions):
            mean = slopes[k].mean()
            trial = Trial(
                direction=direction,
                sensitivities=slopes[k],
                null=nulls[k],
                p_value=permutation_p_value(mean, nulls[k]) if abs(mean) > floor else 1.0,
                accuracy=np.nan,
                rank=len(span.spectrum),
                spread=span.spread,
                presence=presence.of_direction(in_inputs[k], in_random[k]),
            )
            trials.append(trial)
        return trials

    def _nulls_of_given(self, concepts: Concepts, span: Span, advance: Advance) -> list[np.ndarray]:
        """For each direction, the null distribution of random directions of its own kind."""
        method = concepts.probe or self.method
        count = len(span.coordinates)
        halves = np.arange(count) < count // 2
        of_cavs, _ = replace(self, method=method)._null(concepts.layer, span, halves, advance)
        if concepts.probe is not None:
            return [of_cavs] * len(concepts)
        width = concepts.width
        length = float(mean_row(self.gradients[concepts.layer]).norm())
        of_noise = isotropic.noise_sensitivities(length, width, self.shuffles.count, self.seed)
        cavs = probes.fit(span, next(self.shuffles.of(halves))[:_TYPICAL_CAVS], method)
        places = span.project(cavs.new_tensor(concepts.directions)).numpy(force=True)
        alike = isotropic.resemble_cavs(places, cavs.numpy(force=True), width, self.seed)
        return [of_cavs if is_cav else of_noise for is_cav in alike]

    def _floor(self, layer: str) -> float:
        """The mean sensitivity that rounding the gradients could leave where the true one is 0."""
        rows = self.gradients[layer]
        return _GRADIENT_ROUNDINGS * torch.finfo(rows.dtype).eps * root_mean_square(rows)

    def _fitted(
        self,
        name: str,
        layer: str,
        positives: Tensor,
        pool: Pool,
        kept: np.ndarray,
        advance: Advance,
    ) -> Trial:
        span = _span(name, layer, positives, pool, kept)
        gradients = self.gradients[layer]
        labels = np.arange(len(span.coordinates)) < len(positives)
        direction = span.direction(probes.fit(span, labels[None], self.method)[0])
        direction /= np.linalg.norm(direction)
        slopes = products(gradients, direction[None])[:, 0]
        null, gradient = self._null(layer, span, labels, advance)
        if abs(slopes.mean()) <= self._floor(layer):
            p_value = 1.0
        elif self.test == "permutation":
            p_value = permutation_p_value(slopes.mean(), null)
        else:
            sets = random_sets(kept, len(positives), self.seed)
            p_value = self._t_test(positives, pool, sets, gradients)
        folds = generator(self.seed, "folds")
        accuracy = probes.held_out_accuracy(span, labels, self.method, folds)
        error = probes.sampling_error(span, labels, self.method, gradient, folds)
        return Trial(
            direction=direction,
            sensitivities=slopes,
            null=null,
            p_value=p_value,
            accuracy=accuracy,
            rank=len(span.spectrum),
            spread=span.spread,
            presence=presence.of_examples(span, positives, self.inputs[layer], paired=False),
            margin=probes.margin(error, min(len(positives), len(kept)), self.method),
        )

    def _paired(self, name: str, layer: str, without: Tensor, with_it: Tensor) -> Trial:
        """The change must survive swapping the pairs' sides, and also exceed that along noise.

        Swaps alone would pass any steady change, however slight, and every edit causes one.
        """
        span = _span(name, layer, with_it, Pool(without), np.arange(len(without)))
        steps = pairs.differences(span)
        step = steps.mean(dim=0)
        mean_gradient = mean_row(self.gradients[layer])
        gradient = span.project(mean_gradient[None])[0]
        direction = span.direction(step / step.norm())
        slopes = products(self.gradients[layer], direction[None])[:, 0]
        changes = (steps @ gradient / step.norm()).numpy(force=True)
        count = self.shuffles.count
        length = float(mean_gradient.norm())
        nulls = (
            pairs.swapped_means(changes, count, self.seed),
            isotropic.noise_sensitivities(length, len(direction), count, self.seed),
        )
        null = max(nulls, key=np.std)
        if null.std() == 0:
            raise _no_chance(layer)
        p_value = 1.0
        if abs(slopes.mean()) > self._floor(layer):
            p_value = max(permutation_p_value(slopes.mean(), each) for each in nulls)
        error = probes.jackknife(steps.sum(dim=0) - steps, gradient)
        return Trial(
            direction=direction,
            sensitivities=slopes,
            null=null,
            p_value=p_value,
            # The share of pairs that the others' direction orders rightly. Ties count half.
            accuracy=float((1 + np.sign(pairs.held_out_gaps(steps)).mean()) / 2),
            rank=len(span.spectrum),
            spread=span.spread,
            presence=presence.of_examples(span, with_it, self.inputs[layer], paired=True),
            margin=probes.margin(error, len(steps), "mean_difference"),
            change=float(step @ gradient),
        )

    def _null(
        self, layer: str, span: Span, labels: np.ndarray, advance: Advance
    ) -> tuple[np.ndarray, Tensor]:
        """The mean sensitivity along each shuffle's unit CAV, and the mean gradient in the span."""
        mean_gradient = mean_row(self.gradients[layer])
        gradient = span.project(mean_gradient[None])[0]
        means = []
        for chunk in self.shuffles.of(labels):
            weights = probes.fit(span, chunk, self.method)
            lengths = weights.norm(dim=1)
            means.append(weights @ gradient / lengths.where(lengths > 0, 1))
            advance(len(chunk))
        null = torch.cat(means).numpy(force=True)
        if null.std() <= _LEAST_NULL_SPREAD * float(mean_gradient.norm()):
            raise _no_chance(layer)
        return null, gradient

    def _t_test(self, positives: Tensor, pool: Pool, sets: np.ndarray, gradients: Tensor) -> float:
        """The tests of Kim et al. (2018) and their code, on one TCAV score for each random set."""

        def score(rows: Tensor, negatives: np.ndarray) -> float:
            span = Span(rows, Pool(pool.rows[negatives]), np.arange(len(negatives)))
            labels = np.arange(len(span.coordinates)) < len(rows)
            weights = probes.fit(span, labels[None], self.method)[0]
            return float((span.project(gradients) @ weights > 0).double().mean())

        scores = [score(positives, negatives) for negatives in sets]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # Saturated scores have no variance.
            if self.test == "one_sample_t":
                p_value = stats.ttest_1samp(scores, 0.5).pvalue
            else:
                chance = [score(pool.rows[sets[k - 1]], sets[k]) for k in range(len(sets))]
                p_value = stats.ttest_ind(scores, chance).pvalue
        return float(np.nan_to_num(p_value, nan=1.0))  # 0/0: the scores do not differ at all.


def _span(name: str, layer: str, positives: Tensor, pool: Pool, kept: np.ndarray) -> Span:
    span = Span(positives, pool, kept)
    if span.is_rounding(float(span.coordinates[: len(positives)].mean(dim=0).norm())):
        raise ConceptLensError(
            f"At the layer {layer!r} the concept {name!r} does not differ at all from the "
            "other examples, so it has no direction. Choose another layer or other examples."
        )
    return span


def _no_chance(layer: str) -> ConceptLensError:
    return ConceptLensError(
        f"At the layer {layer!r} the examples do not vary in any direction that moves the "
        "mean score, so chance cannot be measured. Give more varied random examples, "
        "or choose another layer."
    )
