"""Checking a ``Concepts`` argument against a model, before the long work."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt
from conceptlens.core.text import listed
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.standard_errors import MOST_NAMED
from conceptlens.directions.tcav.rounding import note_rounded, rounded_layers
from conceptlens.inputs.examples import Examples
from conceptlens.layers.fingerprint import fingerprint, same_weights
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import module_of
from conceptlens.layers.reader import Gradients, LayerReader

# A unit direction this near the span of the others differs from it by little more than rounding.
_COLLINEAR = 1e-4
# A judgement: with a larger cosine, two directions share over four fifths of their variance.
_ALIKE = 0.9
# Of the largest weight in a vanishing combination. A concept with less is no part of it.
_LEAST_INVOLVED = 1e-3
_MOST_INVOLVED_NAMED = 8  # More than in a headline, since the user must choose one to remove.


def require_concepts(concepts: object) -> Concepts:
    """Refuse anything but ``Concepts``."""
    if not isinstance(concepts, Concepts):
        raise ConceptLensError(
            f"concepts is a {type(concepts).__name__}. "
            'Give the Concepts of one layer, such as result.cavs["layer3"].'
        )
    return concepts


def check_concepts(given: object, *, independent: bool = True) -> Concepts:
    """Refuse duplicates too; and if ``independent``, directions that are collinear."""
    concepts = require_concepts(given)
    cosines = concepts.directions @ concepts.directions.T
    for first, second in np.argwhere(np.triu(1 - cosines**2 < _COLLINEAR**2, 1))[:1]:
        # Opposite directions differ to a method whose weights cannot be negative.
        if independent or cosines[first, second] > 0:
            raise ConceptLensError(
                f"The concepts {concepts.names[first]!r} and {concepts.names[second]!r} are "
                "duplicates: their directions are collinear, so their effects cannot be told "
                "apart. Remove one."
            )
    if not independent:
        return concepts
    values, vectors = np.linalg.eigh(cosines)
    if values[0] < _COLLINEAR**2:
        weights = np.abs(vectors[:, 0])
        involved = np.flatnonzero(weights > _LEAST_INVOLVED * weights.max()).tolist()
        names = [repr(concepts.names[k]) for k in involved]
        named = listed(names, limit=_MOST_INVOLVED_NAMED)
        raise ConceptLensError(
            f"The concepts {named} are collinear: one is a combination of the "
            "others, so their effects cannot be told apart. Remove one of them."
        )
    return concepts


def concept_layer(
    examples: Examples, concepts: Concepts, *, independent: bool = True
) -> HookedLayers:
    """The concepts' layer, once they pass ``check_concepts`` and fit it on the first example."""
    check_concepts(concepts, independent=independent)
    network = examples.network
    module_of(network)  # A model with no layers gets its own error, not the one below.
    try:
        hooks = HookedLayers(network, concepts.layer)
    except ConceptLensError as error:
        raise ConceptLensError(f"The concepts may come from another model. {error}") from error
    hooks.read(examples.first(), lambda seen: seen.pooling("auto", concepts.width))
    _check_weights(hooks, examples, concepts)
    return hooks


def concept_reader(
    examples: Examples, given: Sequence[Concepts], *, pooling: str = "auto", progress: bool
) -> LayerReader:
    """Reads examples as those that formed the concepts of each layer were read."""
    hooks = HookedLayers(examples.network, [require_concepts(each).layer for each in given])
    for concepts in given:
        _check_weights(hooks, examples, concepts)
    forms = {each.layer: (each.width, each.pooling) for each in given}
    return LayerReader(hooks, pooling=pooling, given=forms, progress=progress)


def pooled_rows(examples: Examples, concepts: Concepts, *, progress: bool) -> torch.Tensor:
    """The examples' activations ``(n, width)``, in the form of the directions."""
    reader = concept_reader(examples, [concepts], progress=progress)
    return reader.activations(examples).rows[concepts.layer]


def concepts_of(
    reader: LayerReader, examples: Examples, directions: ArrayLike, names: Sequence[str], layer: str
) -> Concepts:
    """Directions that were found among the rows that ``reader`` gave for a layer."""
    weights = fingerprint(reader.hooks, examples, layer)
    pooling = reader.poolings[layer]
    return Concepts(
        np.array(directions), names=names, layer=layer, pooling=pooling, fingerprint=weights
    )


def _check_weights(hooks: HookedLayers, examples: Examples, concepts: Concepts) -> None:
    """Refuse concepts that were found on other weights."""
    own = concepts.fingerprint
    if own is not None and not same_weights(own, fingerprint(hooks, examples, concepts.layer)):
        raise ConceptLensError(
            "The concepts were found on other weights: this model differs at or before "
            f"{concepts.layer}, so their directions mean something else here. Find them again on "
            "this model. If you do mean these very directions, give "
            "dataclasses.replace(concepts, fingerprint=None); for a command, save that with "
            "cl.save."
        )


def without_rounding(
    hooks: HookedLayers, examples: Examples, gradients: Gradients, activations: torch.Tensor
) -> torch.Tensor:
    """One layer's gradients, or zeros and a note if they are nothing but rounding."""
    rows = gradients.rows[hooks.name]
    spread = activations.var(dim=0, correction=0).sum().sqrt()
    if not rounded_layers(hooks, examples, gradients, {hooks.name: float(spread)}):
        return rows
    note_rounded([hooks.name])
    return torch.zeros_like(rows)


def note_overlap(concepts: Concepts) -> None:
    """Name the pairs that are nearly parallel, or else say if the whole set is collinear."""
    names = concepts.names
    cosines = concepts.directions @ concepts.directions.T
    pairs = np.argwhere(np.triu(np.abs(cosines) > _ALIKE, 1))
    if len(pairs):
        named = [f"“{names[a]}” and “{names[b]}” (cosine {cosines[a, b]:.2f})" for a, b in pairs]
        note_doubt(
            f"These directions are collinear, or nearly: {listed(named, limit=MOST_NAMED)}. "
            "What is credited to one could as well be credited to the other."
        )
    elif np.linalg.eigvalsh(cosines)[0] < _COLLINEAR**2:
        note_doubt(
            "The directions are collinear: some are combinations of the others. "
            "What is credited to one could as well be credited to those."
        )
