"""Debiasing concepts by the label as an instrument (Bahadori and Heckerman, 2021).

An annotation is c = d + h(u), for the true concept d and a confounder u that the input also shows.
If u is independent of the label y, then E[c | y] holds nothing of u.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.linear_model import RidgeCV

from conceptlens.core.arrays import is_continuous, one_each
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.directions.checks import concepts_of
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.sets import open_inputs
from conceptlens.directions.tcav.span import Span
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import LayerSpec
from conceptlens.layers.reader import LayerReader
from conceptlens.readers.bundle import Model
from conceptlens.trainable.annotations import (
    ConceptLabels,
    check_varies,
    class_codes,
    read_columns,
)

_PENALTIES = np.logspace(-6, 3, 19)  # Multiples of the mean variance along a principal axis.
# The first stage's p-value: stricter than 0.05, since a barely significant instrument is weak.
_WEAK_INSTRUMENT = 0.01


def debias_concepts(concept_labels: ConceptLabels, labels: ArrayLike) -> ConceptLabels:
    """Debias concept labels by replacing each with its mean over the example's class, E[c | y].

    Binary concepts become probabilities, which a bottleneck takes as their labels. If the label is
    continuous, each concept is replaced by its least-squares fit to the label.

    Args:
        concept_labels: ``(n, k)``, as an array, tensor, DataFrame or dictionary of columns.
            Missing values (NaN) are filled in, unless the concept is missing for the whole class.
        labels: ``(n,)``. Whole numbers and text are classes.

    Returns:
        The debiased labels, in the form and shape of ``concept_labels``.

    Examples:
        One horse in ten is annotated as striped, and nine zebras in ten.

        >>> striped = np.array([1] + [0] * 9 + [1] * 9 + [0])
        >>> debiased = cl.debias_concepts(striped, ["horse"] * 10 + ["zebra"] * 10)
        >>> set(debiased[:10].tolist()), set(debiased[10:].tolist())
        ({0.1}, {0.9})
    """
    names, values = read_columns(concept_labels, "concept labels")
    targets = _targets(names, values, one_each("labels", labels, len(values)))
    if isinstance(concept_labels, pd.DataFrame):
        return pd.DataFrame(targets, index=concept_labels.index, columns=concept_labels.columns)
    if isinstance(concept_labels, pd.Series):
        return pd.Series(targets[:, 0], index=concept_labels.index, name=concept_labels.name)
    if isinstance(concept_labels, Mapping):
        if len(concept_labels) < len(names):
            raise ConceptLensError("A concept has several columns. Give each a name of its own.")
        return dict(zip(concept_labels, targets.T, strict=True))
    targets = targets.reshape(np.shape(concept_labels))
    if isinstance(concept_labels, torch.Tensor):
        dtype = torch.result_type(concept_labels, 1.0)
        return torch.as_tensor(targets, dtype=dtype, device=concept_labels.device)
    return targets


@with_notes
def debiased_cavs(
    model: Model,
    inputs: Inputs,
    concept_labels: ConceptLabels,
    labels: ArrayLike,
    *,
    layer: LayerSpec,
    pooling: str = "auto",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Concepts:
    """The directions in ``layer`` that predict ``debias_concepts(concept_labels, labels)``.

    Each is a ridge regression, with its penalty chosen by leave-one-out error. The options are
    those of ``tcav``.

    Examples:
        The annotation mixes the class (feature 0) with a confounder (feature 1), which drops out.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2))
        >>> inputs = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]).repeat(10, 1)
        >>> annotated, labels = {"striped": inputs.sum(dim=1)}, inputs[:, 0].long()
        >>> cavs = cl.debiased_cavs(model, inputs, annotated, labels, layer="0")
        >>> abs(cavs.directions).round(3).tolist()
        [[1.0, 0.0]]
    """
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed, labels=labels)
    hooks = HookedLayers(examples.network, layer)
    layer = hooks.name
    reader = LayerReader(hooks, pooling=pooling, progress=progress)
    names, values = read_columns(concept_labels, "concept labels")
    if len(values) != len(examples):
        raise ConceptLensError(
            f"The concept labels have shape {values.shape}. "
            f"Give a row for each of the {len(examples):,} inputs."
        )
    labels = one_each("labels", examples.labels, len(examples))
    targets = _targets(names, values, labels)
    if len(names) > 1 and (is_continuous(labels) or len(np.unique(class_codes(labels))) == 2):
        raise ConceptLensError(
            "With two classes or a continuous label, all debiased CAVs lie on one line, so these "
            "concepts could not be told apart. Give one concept, or more classes; or use tcav."
        )
    rows = reader.activations(examples).rows[layer]
    if not np.ptp(rows.numpy(), axis=0).any():
        raise ConceptLensError(
            f"The inputs do not differ at the layer {layer!r}. Choose another layer."
        )
    span = Span.of(rows)
    directions = [span.direction(each) for each in _ridge(span, targets)]
    return concepts_of(reader, examples, directions, names, layer)


def _ridge(span: Span, targets: np.ndarray) -> np.ndarray:
    """Weights ``(k, r)``. Concepts that are known for the same examples share one fit."""
    points = span.standard
    weights = np.empty((targets.shape[1], points.shape[1]))
    patterns, groups = np.unique(~np.isnan(targets.T), axis=0, return_inverse=True)
    for group, known in enumerate(patterns):
        columns = groups.ravel() == group
        ridge = RidgeCV(_PENALTIES, alpha_per_target=True)
        weights[columns] = ridge.fit(points[known], targets[known][:, columns]).coef_
    return weights


def _targets(names: tuple[str, ...], values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    for name, column in zip(names, values.T, strict=True):
        check_varies(name, column)
    if is_continuous(labels):
        targets = np.column_stack([_line(column, labels) for column in values.T])
        parameters = np.full(len(names), 2)
    else:
        codes = class_codes(labels)
        means = pd.DataFrame(values).groupby(codes).mean()
        targets = means.to_numpy()[codes]
        parameters = means.count().to_numpy()
    weak = [
        repr(name)
        for name, column, fitted, used in zip(names, values.T, targets.T, parameters, strict=True)
        if not _label_predicts(column, fitted, int(used))
    ]
    if weak:
        raise ConceptLensError(
            f"The label does not clearly predict {', '.join(weak)} (F-test, p > "
            f"{_WEAK_INSTRUMENT}), so what debiasing leaves is mostly noise. Annotate more "
            "examples, or leave these concepts out and use their annotations as they are."
        )
    return targets


def _line(column: np.ndarray, labels: np.ndarray) -> np.ndarray:
    known = ~np.isnan(column)
    if np.ptp(labels[known]) == 0:
        raise ConceptLensError("All annotated examples have the same label. Annotate others too.")
    line = stats.linregress(labels[known], column[known])
    return np.asarray(line.intercept + line.slope * labels)


def _label_predicts(column: np.ndarray, fitted: np.ndarray, parameters: int) -> bool:
    """The first stage's F-test, in the form of R², which is beta-distributed under the null."""
    known = ~np.isnan(column)
    r2 = fitted[known].var() / column[known].var()
    spare = known.sum() - parameters
    return bool(stats.beta.sf(r2, (parameters - 1) / 2, spare / 2) <= _WEAK_INSTRUMENT)
