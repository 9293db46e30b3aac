"""Known directions, applied to new examples."""

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.directions.checks import concept_reader, pooled_rows, require_concepts
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.sets import open_inputs
from conceptlens.directions.tcav.span import products
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.tasks import Score, Target
from conceptlens.readers.bundle import Model


@with_notes
def sensitivities(
    model: Model,
    inputs: Inputs,
    *,
    concepts: Concepts,
    target: Target | None = None,
    score: Score = "logit",
    tokenizer: Tokenizer | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> np.ndarray:
    """The derivative of each input's score along each direction, as an array ``(n, k)``.

    ``inputs`` is a set of examples or one picture or vector. The options are those of ``tcav``.
    """
    examples = open_inputs(model, inputs, tokenizer, batch_size)
    reader = concept_reader(examples, [concepts], progress=progress)
    gradients = reader.gradients(examples, target=target, score=score)
    return products(gradients.rows[concepts.layer], concepts.directions)


@with_notes
def rank_examples(
    model: Model,
    inputs: Inputs,
    *,
    concepts: Concepts,
    concept: str | None = None,
    tokenizer: Tokenizer | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Sort examples by how far their activations lie along one concept's direction.

    Returns a frame, strongest first, with ``position`` in the given set, ``strength``, and
    ``example``: the path or the sentence, where there is one. ``concept`` may be left out if
    ``concepts`` holds only one.
    """
    examples = open_inputs(model, inputs, tokenizer, batch_size)
    if len(require_concepts(concepts)) > 1 and concept is None:
        raise ConceptLensError(
            f"There are {len(concepts)} concepts. Name one, as in concept={concepts.names[0]!r}."
        )
    direction = (concepts if concept is None else concepts[concept]).directions
    strengths = products(pooled_rows(examples, concepts, progress=progress), direction)[:, 0]
    order = np.argsort(-strengths, kind="stable")
    labels = [examples.label(index) for index in order]
    return pd.DataFrame({"position": order, "strength": strengths[order], "example": labels})
