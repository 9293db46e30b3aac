"""Checking a ``Concepts`` argument against a model, before the long work."""

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import listed
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import Activation, choose_pooling
from conceptlens.layers.hooks import Taps
from conceptlens.layers.naming import Layer, find_layers, module_of
from conceptlens.layers.pooled import LayerReader
from conceptlens.network.network import Network

# A unit direction this near the span of the others differs from it by little more than rounding.
_COLLINEAR = 1e-4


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
    if independent:
        _check_independent(concepts, cosines)
    return concepts


def concept_taps(
    network: Network, concepts: object, examples: Examples, *, independent: bool = True
) -> Taps:
    """The concepts' layer, once they pass ``check_concepts`` and fit it on the first example."""
    checked = check_concepts(concepts, independent=independent)
    module_of(network)
    try:
        taps = Taps(network, find_layers(network, checked.layer))
    except ConceptLensError as error:
        raise ConceptLensError(f"The concepts may come from another model. {error}") from error

    def check_width(layer: Layer, activation: Activation) -> None:
        choose_pooling(activation, layer.name, "auto", checked.width)

    with network.running():
        taps.run(examples.first(), 1, check_width)
    return taps


def concept_reader(taps: Taps, concepts: Concepts, *, progress: bool) -> LayerReader:
    """Reads examples as those that formed the concepts were read."""
    given = {concepts.layer: (concepts.width, concepts.pooling)}
    return LayerReader(taps, given=given, progress=progress)


def _check_independent(concepts: Concepts, cosines: np.ndarray) -> None:
    values, vectors = np.linalg.eigh(cosines)
    if values[0] < _COLLINEAR**2:
        weights = np.abs(vectors[:, 0])
        involved = np.flatnonzero(weights > 1e-3 * weights.max()).tolist()
        names = [repr(concepts.names[k]) for k in involved]
        raise ConceptLensError(
            f"The concepts {listed(names, most=8)} are collinear: one is a combination of the "
            "others, so their effects cannot be told apart. Remove one of them."
        )
