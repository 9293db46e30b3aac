"""One concept at one layer: its CAV, its sensitivities and its null distribution."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import Advance, track
from conceptlens.core.seeding import generator
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.tcav import probes, significance
from conceptlens.directions.tcav.span import Pool, Span, products


@dataclass(frozen=True)
class Trial:
    """``rank`` is the number of directions in which the examples vary."""

    direction: np.ndarray
    sensitivities: np.ndarray
    null: np.ndarray
    p_value: float
    accuracy: float
    rank: int


@dataclass(frozen=True)
class Trials:
    """Tests concepts against the inputs' ``gradients``, a matrix ``(n, width)`` for each layer."""

    gradients: Mapping[str, np.ndarray]
    method: str
    test: str
    shuffles: significance.Shuffles
    seed: int
    progress: bool

    def of_concept(
        self,
        name: str,
        positives: Mapping[str, np.ndarray],
        pools: Mapping[str, Pool],
        kept: np.ndarray,
    ) -> list[Trial]:
        """One trial a layer, against the rows ``kept`` of the pools."""
        if len(kept) < 2:
            raise ConceptLensError(
                f"The concept {name!r} holds all, or all but one, of the examples that it is set "
                "against. Give other examples to tell it from."
            )
        total = self.shuffles.count * len(self.gradients)
        with track(f"Testing {name}", total, enabled=self.progress) as advance:
            return [
                self._fitted(name, layer, positives[layer], pools[layer], kept, advance)
                for layer in self.gradients
            ]

    def of_directions(
        self, given: Mapping[str, Concepts], random: Mapping[str, np.ndarray]
    ) -> list[list[Trial]]:
        """Trials by concept and layer, against CAVs that split the random examples in half."""
        by_layer = []
        total = self.shuffles.count * len(given)
        with track("Fitting random CAVs", total, enabled=self.progress) as advance:
            for layer, concepts in given.items():
                rows = random[layer]
                span = Span(rows[:0], Pool(rows), np.arange(len(rows)))
                null = self._null(layer, span, np.arange(len(rows)) < len(rows) // 2, advance)
                slopes = products(concepts.directions, self.gradients[layer])
                p_values = [significance.permutation_p_value(row.mean(), null) for row in slopes]
                by_layer.append(
                    [
                        Trial(direction, row, null, p, np.nan, len(span.spectrum))
                        for direction, row, p in zip(
                            concepts.directions, slopes, p_values, strict=True
                        )
                    ]
                )
        return [list(row) for row in zip(*by_layer, strict=True)]

    def _fitted(
        self,
        name: str,
        layer: str,
        positives: np.ndarray,
        pool: Pool,
        kept: np.ndarray,
        advance: Advance,
    ) -> Trial:
        span, gradients = Span(positives, pool, kept), self.gradients[layer]
        labels = np.arange(len(span.coordinates)) < len(positives)
        difference = np.linalg.norm(span.coordinates[labels].mean(axis=0))
        # Equal examples in batches of different sizes are rounded differently.
        size = np.linalg.norm(pool.origin) + np.sqrt(span.spectrum.sum() / len(labels))
        if difference <= 8 * np.finfo(positives.dtype).eps * size:
            raise ConceptLensError(
                f"At the layer {layer!r} the concept {name!r} does not differ at all from the "
                "other examples, so it has no direction. Choose another layer or other examples."
            )
        direction = span.direction(probes.fit(span, labels[None], self.method)[0])
        direction /= np.linalg.norm(direction)
        slopes = products(direction[None], gradients)[0]
        null = self._null(layer, span, labels, advance)
        if self.test == "permutation":
            p_value = significance.permutation_p_value(slopes.mean(), null)
        else:
            sets = significance.random_sets(kept, len(positives), self.seed)
            p_value = significance.t_test_p_value(
                positives, pool, sets, gradients, method=self.method, test=self.test
            )
        folds = generator(self.seed, "folds")
        accuracy = probes.held_out_accuracy(span, labels, self.method, folds)
        return Trial(direction, slopes, null, p_value, accuracy, len(span.spectrum))

    def _null(self, layer: str, span: Span, labels: np.ndarray, advance: Advance) -> np.ndarray:
        mean_gradient = self.gradients[layer].mean(axis=0, dtype=np.float64)
        null = significance.shuffled_means(
            span, self.shuffles.of(labels), mean_gradient, method=self.method, advance=advance
        )
        if null.std() <= 1e-10 * np.linalg.norm(mean_gradient):
            raise ConceptLensError(
                f"At the layer {layer!r} the examples do not vary in any direction that moves the "
                "mean score, so chance cannot be measured. Give more varied random examples, "
                "or choose another layer."
            )
        return null
