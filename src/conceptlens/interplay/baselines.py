"""The scores that absent concepts take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError, check_choice, position
from conceptlens.directions.checks import concept_layer, concept_reader
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network

_ZERO_BY_DEFAULT = (
    "With no reference data, an absent concept's score was set to zero, which need not mean "
    "absence in this layer. Give reference= inputs that lack the concepts, or baseline=."
)


@dataclass(frozen=True, eq=False)
class BaselineScores:
    """``values`` is a number, ``(k,)`` or ``(*positions, k)``."""

    values: np.ndarray
    description: str
    notes: tuple[str, ...] = ()

    def like(self, scores: torch.Tensor) -> torch.Tensor:
        """The values in the shape of one input's ``scores`` ``(1, *positions, k)``."""
        shape = tuple(scores.shape)
        if self.values.shape not in ((), shape[-1:], (1, shape[-1]), shape[1:], shape):
            by_position = f", or an array of shape {shape[1:]}" if len(shape) > 2 else ""
            raise ConceptLensError(
                f"The baseline has shape {self.values.shape}, but it is made of concept scores. "
                f"Give a number, or one for each of the {shape[-1]} concepts{by_position}. "
                "To take the scores from inputs, give those as reference=."
            )
        return scores.new_tensor(self.values).expand(shape)


def baseline_scores(
    network: Network, concepts: Concepts, baseline: Any, reference: Any, *, progress: bool
) -> BaselineScores:
    """Read the user's ``baseline``, running the model on ``reference`` for a mean."""
    if baseline is None and reference is None:
        return BaselineScores(np.zeros(()), "a concept score of 0", (_ZERO_BY_DEFAULT,))
    if baseline is not None and not isinstance(baseline, str):
        return _given(concepts, baseline)
    check_choice(
        "baseline for concepts", "mean" if baseline is None else baseline, ("mean", "zero")
    )
    if baseline == "zero":
        return _given(concepts, 0)
    if reference is None:
        raise ConceptLensError('baseline="mean" needs inputs to average. Give reference=.')
    examples = Examples(network, reference, name="the reference")
    concept_layer(examples, concepts)
    reader = concept_reader(examples, [concepts], progress=progress)
    rows = reader.activations(examples).rows
    mean = rows[concepts.layer].mean(axis=0, keepdims=True, dtype=np.float64)
    return BaselineScores(concepts.encode(mean)[0], "the reference's mean concept scores")


def _given(concepts: Concepts, baseline: Any) -> BaselineScores:
    if isinstance(baseline, pd.Series) and not pd.api.types.is_integer_dtype(baseline.index):
        baseline = baseline.to_dict()
    if isinstance(baseline, Mapping):
        for name in baseline:
            position("concept", name, concepts.names)
        if missing := [name for name in concepts.names if name not in baseline]:
            raise ConceptLensError(
                f"The baseline lacks {missing[0]!r}. Give every concept a score."
            )
        baseline = [baseline[name] for name in concepts.names]
    values = finite_numbers("the baseline's concept scores", baseline)
    return BaselineScores(
        values, "the given concept scores" if values.ndim else f"a concept score of {values:g}"
    )
