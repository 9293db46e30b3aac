"""Whether a concept's sensitivity is more than a random CAV would have."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import Advance, track
from conceptlens.core.seeding import generator
from conceptlens.core.significance import DEFAULT_LEVEL
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.tcav import isotropic, pairs, presence, probes
from conceptlens.directions.tcav.span import Pool, Span, mean_row, products, root_mean_square

_LABELS_IN_A_CHUNK = 2**19
_MANY_EXAMPLES = 5_000
_MOST_RANDOM_SETS = 50
_TYPICAL_CAVS = 200


def default_shuffles(method: str, negatives: int, tests: int) -> int:
    """At least so many that a lone finding among the ``tests`` can reach q = 0.05.

    Until that binds, the number does not depend on the other concepts, which then cannot move p.
    """
    usual = 9_999 if negatives <= _MANY_EXAMPLES else 1_999
    return max(999 if method in probes.ITERATIVE else usual, round(tests / DEFAULT_LEVEL))


class Shuffles:
    """Shuffled labellings. The last are kept, as layers and equally large concepts share them."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self._seed = count, seed
        self._labels = b""
        self._packed: list[np.ndarray] = []

    def of(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Boolean chunks ``(s, N)``."""
        if labels.tobytes() == self._labels:
            for chunk in self._packed:
                yield np.unpackbits(chunk, axis=1, count=len(labels)).view(bool)
            return
        random, packed = generator(self._seed, "shuffles"), []
        step = max(16, _LABELS_IN_A_CHUNK // len(labels))
        for start in range(0, self.count, step):
            chunk = random.permuted(np.tile(labels, (min(step, self.count - start), 1)), axis=1)
            packed.append(np.packbits(chunk, axis=1))
            yield chunk
        self._labels, self._packed = labels.tobytes(), packed


def permutation_p_value(observed: float, null: np.ndarray) -> float:
    """Two-sided, and counting the observed labelling as one shuffle, so that it is never 0."""
    # A shuffle that repeats the true labels must count, whichever way it was rounded.
    as_large = np.abs(null) >= abs(observed) * (1 - 1e-7)
    return (1 + int(as_large.sum())) / (1 + len(null))


def outside_concept(concept: Sequence[int], pool: Sequence[int]) -> np.ndarray:
    """The positions in the pool that are left once the concept's own examples are taken out.

    An example under both labels would make the true labelling unlike its shuffles. But discrete
    data repeats itself by chance, and dropping such matches would invent a difference. So they
    go only when there are more than the pool's own repeats explain.
    """
    places = defaultdict(list)
    for index, digest in enumerate(pool):
        places[digest].append(index)
    chance = sum(len(each) for each in places.values() if len(each) > 1) / len(pool)
    matches = sum(digest in places for digest in concept)
    expected = len(concept) * chance
    keep = np.ones(len(pool), dtype=bool)
    if matches > expected + 3 * np.sqrt(expected * (1 - chance)):
        for digest, copies in Counter(concept).items():
            keep[places[digest][:copies]] = False
    return np.flatnonzero(keep)


def random_sets(kept: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Disjoint sets of the pool for the t-tests, each as large as the concept."""
    count = min(len(kept) // size, _MOST_RANDOM_SETS)
    if count < 3:
        raise ConceptLensError(
            f"A t-test needs three random sets as large as the concept, which is {3 * size:,} "
            f"examples, and there are {len(kept):,}. Give more, or use the permutation test."
        )
    return generator(seed, "random sets").permutation(kept)[: count * size].reshape(count, size)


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
        layer, width, method = concepts.layer, concepts.width, concepts.probe or self.method
        span, halves = Span.of(random), np.arange(len(random)) < len(random) // 2
        nulls = [replace(self, method=method)._null(layer, span, halves, advance)[0]] * len(
            concepts
        )
        if concepts.probe is None:
            length = float(mean_row(self.gradients[layer]).norm())
            noise = isotropic.noise_sensitivities(length, width, self.shuffles.count, self.seed)
            cavs = probes.fit(span, next(self.shuffles.of(halves))[:_TYPICAL_CAVS], method)
            places = span.project(cavs.new_tensor(concepts.directions)).numpy(force=True)
            alike = isotropic.resemble_cavs(places, cavs.numpy(force=True), width, self.seed)
            nulls = [nulls[0] if is_cav else noise for is_cav in alike]
        slopes, floor = products(self.gradients[layer], concepts.directions).T, self._floor(layer)
        levels = (products(rows, concepts.directions).T for rows in (self.inputs[layer], random))
        shown = map(presence.of_direction, *levels)
        trials, rank, spread = [], len(span.spectrum), span.spread
        for direction, own, null, each in zip(
            concepts.directions, slopes, nulls, shown, strict=True
        ):
            p_value = permutation_p_value(own.mean(), null) if abs(own.mean()) > floor else 1.0
            trials.append(Trial(direction, own, null, p_value, np.nan, rank, spread, each))
        return trials

    def _floor(self, layer: str) -> float:
        """The mean sensitivity that rounding the gradients could leave where the true one is 0."""
        rows = self.gradients[layer]
        return 4 * torch.finfo(rows.dtype).eps * root_mean_square(rows)

    def _fitted(
        self,
        name: str,
        layer: str,
        positives: Tensor,
        pool: Pool,
        kept: np.ndarray,
        advance: Advance,
    ) -> Trial:
        span, gradients = _span(name, layer, positives, pool, kept), self.gradients[layer]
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
        margin = probes.margin(error, min(len(positives), len(kept)), self.method)
        shown = presence.of_examples(span, positives, self.inputs[layer], paired=False)
        rank = len(span.spectrum)
        return Trial(direction, slopes, null, p_value, accuracy, rank, span.spread, shown, margin)

    def _paired(self, name: str, layer: str, without: Tensor, with_it: Tensor) -> Trial:
        """The change must survive swapping the pairs' sides, and also exceed that along noise.

        Swaps alone would pass any steady change, however slight, and every edit causes one.
        """
        span = _span(name, layer, with_it, Pool(without), np.arange(len(without)))
        steps, mean_gradient = pairs.differences(span), mean_row(self.gradients[layer])
        step, gradient = steps.mean(dim=0), span.project(mean_gradient[None])[0]
        direction = span.direction(step / step.norm())
        slopes = products(self.gradients[layer], direction[None])[:, 0]
        changes, count = (steps @ gradient / step.norm()).numpy(force=True), self.shuffles.count
        length = float(mean_gradient.norm())
        nulls = (
            pairs.swapped_means(changes, count, self.seed),
            isotropic.noise_sensitivities(length, len(direction), count, self.seed),
        )
        if (null := max(nulls, key=np.std)).std() == 0:
            raise _no_chance(layer)
        p_value = max(permutation_p_value(slopes.mean(), each) for each in nulls)
        p_value = p_value if abs(slopes.mean()) > self._floor(layer) else 1.0
        accuracy = float((1 + np.sign(pairs.held_out_gaps(steps)).mean()) / 2)
        error = probes.jackknife(steps.sum(dim=0) - steps, gradient)
        margin = probes.margin(error, len(steps), "mean_difference")
        shown = presence.of_examples(span, with_it, self.inputs[layer], paired=True)
        rank, spread, change = len(span.spectrum), span.spread, float(step @ gradient)
        return Trial(
            direction, slopes, null, p_value, accuracy, rank, spread, shown, margin, change
        )

    def _null(
        self, layer: str, span: Span, labels: np.ndarray, advance: Advance
    ) -> tuple[np.ndarray, Tensor]:
        """The mean sensitivity along each shuffle's unit CAV, and the mean gradient in the span."""
        mean_gradient = mean_row(self.gradients[layer])
        gradient, means = span.project(mean_gradient[None])[0], []
        for chunk in self.shuffles.of(labels):
            weights = probes.fit(span, chunk, self.method)
            lengths = weights.norm(dim=1)
            means.append(weights @ gradient / lengths.where(lengths > 0, 1))
            advance(len(chunk))
        null = torch.cat(means).numpy(force=True)
        if null.std() <= 1e-10 * float(mean_gradient.norm()):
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
