"""Regression concept vectors: directions for continuous measures (Graziani et al., 2018)."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

from conceptlens.core.arrays import finite_numbers, one_each
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import with_notes
from conceptlens.core.progress import Advance, track
from conceptlens.core.seeding import generator
from conceptlens.core.text import unique_names
from conceptlens.directions.checks import concepts_of
from conceptlens.directions.importance.regression_result import WEAK_FIT, RegressionConcepts
from conceptlens.directions.overlap import on_overlap
from conceptlens.directions.tcav.span import Pool, Span, products
from conceptlens.inputs.examples import Examples
from conceptlens.layers.calls import one_layer
from conceptlens.layers.naming import LayerSpec
from conceptlens.layers.pooled import LayerReader
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target, check_score

_FOLDS = 5
_FEWEST_EXAMPLES = 10
_PENALTIES = np.logspace(-8, 2, 21)  # Multiples of the mean variance along a principal axis.


@with_notes
def regression_concepts(
    model: Any,
    examples: Any,
    *,
    measures: Any,
    layer: LayerSpec | None = None,
    inputs: Any = None,
    target: Target | None = None,
    score: Score = "logit",
    pooling: str = "auto",
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> RegressionConcepts:
    """Find the direction in which each continuous measure grows, and whether the score follows.

    Each measure is regressed on the layer's activations by ridge. With S the derivative of an
    input's score along the unit direction, Br = max(R², 0) · mean(S) / std(S).

    Args:
        examples: the examples that were measured, in any form that ``tcav`` takes.
        measures: a dictionary or DataFrame, from a name to one number for each example.
        layer: by default, the last hidden stage.
        inputs: the examples whose score is in question; by default, ``examples``.

    The other options are those of ``tcav``.
    """
    check_score(score)
    check_count("seed", seed, least=0)
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    examples = Examples(network, examples, name="the examples", seed=seed, labelled=True)
    names, values = _measured(measures, len(examples))
    if inputs is not None:
        inputs = Examples(network, inputs, name="the inputs", columns=examples.columns, seed=seed)
    hooks = one_layer(examples, layer)
    layer, reader = hooks.name, LayerReader(hooks, pooling=pooling, progress=progress)
    gradients = reader.gradients(inputs or examples, target=target, score=score)
    read = reader.activations(examples)
    folds = _folds(read.fingerprints, seed)
    with track("Fitting the measures", _FOLDS + 1, enabled=progress) as advance:
        directions, r2 = _regress(read.rows[layer], values, folds, layer, advance)
    concepts = concepts_of(reader, examples, directions, names, layer)
    slopes = gradients.rows[layer]
    return RegressionConcepts(
        concepts=concepts,
        r2=r2,
        sensitivities=products(slopes, concepts.directions),
        gradient_length=float(np.sqrt(np.einsum("ij,ij->i", slopes, slopes, dtype=float).mean())),
        examples=len(examples),
        **gradients.scorer.about(),
        seed=seed,
        notes=(*_on_fits(names, r2), *on_overlap(concepts)),
    )


def _measured(measures: Any, count: int) -> tuple[tuple[str, ...], np.ndarray]:
    """The names, and the values as ``(count, k)``."""
    if isinstance(measures, pd.Series):
        measures = {"measure" if measures.name is None else measures.name: measures}
    pairs = list(measures.items()) if isinstance(measures, Mapping | pd.DataFrame) else []
    if not pairs:
        raise ConceptLensError(
            'No measure was named. Give measures={"size": values}, with a number for each example.'
        )
    return unique_names(name for name, _ in pairs), np.column_stack(
        [_numbers(name, values, count) for name, values in pairs]
    )


def _numbers(name: object, values: Any, count: int) -> np.ndarray:
    what = f"values of the measure {name!r}"
    numbers = finite_numbers(f"the {what}", one_each(what, values, count))
    if np.ptp(numbers) == 0:
        raise ConceptLensError(
            f"The measure {name!r} is the same for every example, so it has no direction. "
            "Give examples over which it varies."
        )
    return numbers


def _folds(fingerprints: list[bytes], seed: int) -> np.ndarray:
    """Each example's fold. Copies share one, or they would give away their own measures."""
    groups, distinct = pd.factorize(pd.Series(fingerprints, dtype=object))
    if len(distinct) < _FEWEST_EXAMPLES:
        raise ConceptLensError(
            f"The distinct examples number only {len(distinct)}, too few to check a fit. "
            f"Give at least {_FEWEST_EXAMPLES}; a few hundred work well."
        )
    return np.asarray(generator(seed, "folds").permutation(len(distinct))[groups] % _FOLDS)


def _regress(
    rows: np.ndarray, values: np.ndarray, folds: np.ndarray, layer: str, advance: Advance
) -> tuple[np.ndarray, np.ndarray]:
    """Directions ``(k, width)`` from all the examples, and R² ``(k,)`` over held-out folds."""
    pool = Pool(rows)
    span = Span(rows[:0], pool, np.arange(len(rows)))
    spread = np.sqrt(span.spectrum.sum() / len(rows))
    if spread <= 8 * np.finfo(rows.dtype).eps * np.linalg.norm(pool.origin):
        raise ConceptLensError(
            f"The examples do not differ at the layer {layer!r}, so no measure has a direction "
            "there. Choose another layer."
        )
    points = span.coordinates / np.sqrt(span.spectrum.mean())
    values = (values - values.mean(axis=0)) / values.std(axis=0)

    def fit(kept: np.ndarray) -> RidgeCV:
        # The penalty is chosen within the training folds, which keeps R² honest.
        ridge = RidgeCV(_PENALTIES, alpha_per_target=True).fit(points[kept], values[kept])
        advance(1)
        return ridge

    predicted = np.empty_like(values)
    for fold in range(_FOLDS):
        held_out = folds == fold
        predicted[held_out] = fit(~held_out).predict(points[held_out]).reshape(held_out.sum(), -1)
    weights = np.atleast_2d(fit(np.ones(len(rows), dtype=bool)).coef_)
    directions = np.array([span.direction(each) for each in weights])
    return directions, r2_score(values, predicted, multioutput="raw_values")


def _on_fits(names: tuple[str, ...], r2: np.ndarray) -> Iterator[str]:
    if weak := [f"“{name}”" for name, fit in zip(names, r2, strict=True) if fit < WEAK_FIT]:
        yield (
            f"Held-out R² is under {WEAK_FIT} for {', '.join(weak)}. The layer barely holds such "
            "a measure linearly, so its direction says little."
        )
