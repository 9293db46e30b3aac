"""Regression concept vectors: directions for continuous measures (Graziani et al., 2018)."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from conceptlens.core.arrays import finite_numbers, one_each
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.progress import Advance, track
from conceptlens.core.seeding import generator
from conceptlens.core.text import unique_names
from conceptlens.directions.checks import concepts_of, note_overlap, without_rounding
from conceptlens.directions.importance.results.regression import WEAK_FIT, RegressionConcepts
from conceptlens.directions.sets import beside, open_inputs
from conceptlens.directions.tcav.span import Span, products
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.calls import one_layer
from conceptlens.layers.naming import LayerSpec
from conceptlens.layers.reader import LayerReader
from conceptlens.network.tasks import Score, Target, check_score
from conceptlens.readers.bundle import Model

_FOLDS = 5  # The usual number for cross-validation.
_FEWEST_EXAMPLES = 2 * _FOLDS  # Two in each fold.
# Multiples of the mean variance along a principal axis, two in each decade, to choose among.
_PENALTIES = np.logspace(-8, 2, 21)


@with_notes
def regression_concepts(
    model: Model,
    examples: Inputs,
    *,
    measures: Mapping[str, ArrayLike] | pd.DataFrame | pd.Series,
    layer: LayerSpec | None = None,
    inputs: Inputs | None = None,
    target: Target | None = None,
    score: Score = "logit",
    pooling: str = "auto",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> RegressionConcepts:
    """Find the direction in which each continuous measure grows, and whether the score follows.

    Each measure is regressed on the layer's activations by ridge regression. With S the derivative
    of an input's score along the unit direction, the bidirectional relevance is
    Br = max(R², 0) · mean(S) / std(S). The other options are those of ``tcav``.

    Args:
        examples: the examples that were measured, in any form that ``tcav`` takes.
        measures: a dictionary or DataFrame, from a name to one number for each example.
        layer: by default, the last hidden stage.
        inputs: the examples whose score is explained; by default, ``examples``.

    Examples:
        The measure is feature 0, which the logit weights by 2.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(3, 2))
        >>> model[1].weight.data = torch.tensor([[0.0, 0.0, 0.0], [2.0, -1.0, 0.0]])
        >>> examples = torch.randn(100, 3)
        >>> size = {"size": examples[:, 0]}
        >>> result = cl.regression_concepts(model, examples, measures=size, layer="0", target=1)
        >>> result.r2.round(2).tolist(), round(float(result.sensitivities.mean()), 2)
        ([1.0], 2.0)
    """
    check_score(score)
    measured = open_inputs(
        model, examples, tokenizer, batch_size, seed, labelled=True, name="the examples"
    )
    names, values = _measured(measures, len(measured))
    scored = measured if inputs is None else beside(measured, inputs, "the inputs", seed)
    hooks = one_layer(measured, layer)
    layer = hooks.name
    reader = LayerReader(hooks, pooling=pooling, progress=progress)
    gradients = reader.gradients(scored, target=target, score=score)
    read = reader.activations(measured)
    distinct = len(set(read.fingerprints))
    if distinct < _FEWEST_EXAMPLES:
        raise ConceptLensError(
            f"There are only {distinct} distinct examples, too few to check a fit. "
            f"Give at least {_FEWEST_EXAMPLES}; a few hundred work well."
        )
    folds = read.folds(_FOLDS, generator(seed, "folds"))
    with track("Fitting the measures", _FOLDS + 1, enabled=progress) as advance:
        directions, r2 = _regress(read.rows[layer], values, folds, layer, advance)
    concepts = concepts_of(reader, measured, directions, names, layer)
    weak = [f"“{name}”" for name, fit in zip(names, r2, strict=True) if fit < WEAK_FIT]
    if weak:
        note_doubt(
            f"Held-out R² is under {WEAK_FIT} for {', '.join(weak)}. The layer barely encodes such "
            "a measure linearly, so its direction says little."
        )
    note_overlap(concepts)
    rows = without_rounding(hooks, scored, gradients, read.rows[layer])
    slopes = rows.numpy()
    return RegressionConcepts(
        concepts=concepts,
        r2=r2,
        sensitivities=products(rows, concepts.directions),
        gradient_length=float(np.sqrt(np.einsum("ij,ij->i", slopes, slopes, dtype=float).mean())),
        examples=len(measured),
        **gradients.scorer.about(),
        seed=seed,
    )


def _measured(measures: object, count: int) -> tuple[tuple[str, ...], np.ndarray]:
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


def _numbers(name: object, values: ArrayLike, count: int) -> np.ndarray:
    what = f"values of the measure {name!r}"
    numbers = finite_numbers(f"the {what}", one_each(what, values, count))
    if np.ptp(numbers) == 0:
        raise ConceptLensError(
            f"The measure {name!r} is the same for every example, so it has no direction. "
            "Give examples over which it varies."
        )
    return numbers


def _regress(
    rows: torch.Tensor, values: np.ndarray, folds: np.ndarray, layer: str, advance: Advance
) -> tuple[np.ndarray, np.ndarray]:
    """Directions ``(k, width)`` from all the examples, and R² ``(k,)`` over held-out folds."""
    span = Span.of(rows)
    if span.is_rounding(span.spread):
        raise ConceptLensError(
            f"The examples do not differ at the layer {layer!r}, so no measure has a direction "
            "there. Choose another layer."
        )
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    # The penalty is chosen within the training folds, which keeps R² honest.
    ridge = RidgeCV(_PENALTIES, alpha_per_target=True)
    predicted = cross_val_predict(ridge, span.standard, values, cv=PredefinedSplit(folds))
    advance(_FOLDS)
    weights = np.atleast_2d(ridge.fit(span.standard, values).coef_)
    advance(1)
    directions = np.array([span.direction(each) for each in weights])
    return directions, r2_score(values, predicted, multioutput="raw_values")
