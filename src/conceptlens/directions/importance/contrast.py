"""The model contrast score (Yang and Kim, 2019), for concepts and for attribution maps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import pass_on, with_notes
from conceptlens.core.text import unique_names
from conceptlens.directions.importance.results.contrast import INSIGNIFICANT, ModelContrast
from conceptlens.directions.sets import ConceptsLike, given_directions, open_inputs
from conceptlens.directions.tcav.call import tcav
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.calls import default_layers
from conceptlens.layers.naming import Layers, find_layers
from conceptlens.network.tasks import Score, Target
from conceptlens.readers.bundle import Model

_NAMES = ("the first model", "the second model")
_CLIPPED_PERCENTILE = 99  # As in Yang and Kim's code.


class SharedOptions(TypedDict, total=False):
    """The options of ``tcav`` that are the same for both models."""

    score: Score
    method: str
    shuffles: int | None
    level: float
    pooling: str


@with_notes
def model_contrast(
    first: Model,
    second: Model,
    inputs: Inputs,
    *,
    concepts: ConceptsLike,
    random: Inputs,
    targets: Sequence[Target | None] = (None, None),
    layers: Layers | None = None,
    second_concepts: ConceptsLike | None = None,
    second_layers: Layers | None = None,
    names: Sequence[str] = _NAMES,
    insignificant: str = "half",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
    **options: Unpack[SharedOptions],
) -> ModelContrast:
    """Each concept's TCAV score in ``first`` minus that in ``second``, on the same inputs.

    Args:
        concepts: sets of examples, from which each model gets CAVs of its own. Or the first
            model's ``Concepts``, with the second model's in ``second_concepts``.
        targets: the class in each model; by default the one that it predicts most often.
        layers: the layers of both models, unless ``second_layers`` names those of the second.
        names: what the result calls the two models.
        insignificant: what a TCAV score counts as if it is not significant: ``"zero"``,
            ``"half"``, or ``"keep"`` for its raw value, which can be anywhere from 0 to 1.
        **options: ``score``, ``method``, ``shuffles``, ``level`` and ``pooling``, which ``tcav``
            gets for both models.

    Examples:
        Feature 0 raises the logit of class 0 in the first model, and lowers it in the second.

        >>> models = [nn.Sequential(nn.Identity(), nn.Linear(40, 2)) for _ in range(2)]
        >>> models[0][1].weight.data, models[1][1].weight.data = torch.eye(2, 40), -torch.eye(2, 40)
        >>> inputs, random, striped = torch.randn(400, 40).split([50, 300, 50])
        >>> striped[:, 0] += 5
        >>> result = cl.model_contrast(
        ...     *models, inputs, concepts={"striped": striped}, random=random, targets=(0, 0)
        ... )
        >>> result.scores.ravel().tolist(), result.contrasts.item()
        ([1.0, 0.0], 1.0)
    """
    for option in options:
        check_choice("option", option, SharedOptions.__annotations__)
    check_choice("rule for insignificant TCAV scores", insignificant, INSIGNIFICANT)
    targets = _pair("targets", targets)
    names = unique_names(_pair("names", names))
    inputs, random, concepts, layers = map(_reusable, (inputs, random, concepts, layers))
    both = [open_inputs(each, inputs, tokenizer, batch_size) for each in (first, second)]
    both_concepts = (concepts, concepts if second_concepts is None else second_concepts)
    wanted = (layers, layers if second_layers is None else second_layers)
    found = _layers(both, both_concepts, wanted, paired=second_concepts is not None)
    tests = tuple(
        tcav(
            examples.network.bundle,
            inputs,
            concepts=own_concepts,
            random=random,
            layers=own_layers,
            target=target,
            seed=seed,
            batch_size=batch_size,
            progress=progress,
            **options,
        )
        for examples, own_concepts, own_layers, target in zip(
            both, both_concepts, found, targets, strict=True
        )
    )
    importances = np.array([test.sensitivities > 0 for test in tests], dtype=float)
    if insignificant != "keep":
        significant = np.array([test.significant for test in tests])
        importances[~significant] = 0.5 if insignificant == "half" else 0.0
    for name, test in zip(names, tests, strict=True):
        pass_on(test.notes, prefix=f"In {name}: ")
    return ModelContrast(
        models=names,
        names=tests[0].names,
        layers=tuple(a if a == b else f"{a} / {b}" for a, b in zip(*found, strict=True)),
        importances=importances,
        insignificant=insignificant,
        tests=tests,
    )


def attribution_contrast(
    first: ArrayLike,
    second: ArrayLike,
    *,
    masks: ArrayLike | Mapping[str, ArrayLike],
    correct: ArrayLike | None = None,
    names: Sequence[str] = _NAMES,
    normalise: bool = True,
) -> ModelContrast:
    """The mean attribution inside a mask under one model, minus that under another.

    Args:
        first: one model's attribution maps, ``(n, h, w)`` or ``(n, channels, h, w)``.
        second: the other model's maps of the same inputs.
        masks: booleans ``(n, h, w)``, true on the object; or a dictionary of them, by name.
        correct: booleans ``(n,)``, the inputs to use. Yang and Kim keep those that both models
            classify correctly.
        normalise: as in their code, drop negative attributions, and scale each map from its
            minimum to its 99th percentile onto [0, 1]. Channels are summed either way.

    Examples:
        One model attributes everything to the object, and the other to the background.

        >>> masks = np.zeros((2, 8, 8), dtype=bool)
        >>> masks[:, :4, :4] = True
        >>> on_object, on_background = 1.0 * masks, 1.0 - masks
        >>> cl.attribution_contrast(on_object, on_background, masks=masks).contrasts.item()
        1.0
    """
    names = unique_names(_pair("names", names))
    maps = [_planes(each, normalise) for each in (first, second)]
    regions = masks if isinstance(masks, Mapping) else {"object": masks}
    areas = [_booleans("masks", each) for each in regions.values()]
    areas = [area[:, 0] if area.ndim == 4 and area.shape[1] == 1 else area for area in areas]
    if not areas or len({each.shape for each in maps + areas}) > 1:
        shapes = ", ".join(str(each.shape) for each in maps + areas)
        raise ConceptLensError(
            f"Without channels, the maps and masks have the shapes {shapes}. "
            "Give both models' maps of the same inputs, and a mask of the same size for each."
        )
    kept = np.ones(len(maps[0]), bool) if correct is None else _booleans("correct", correct)
    if kept.shape != (len(maps[0]),) or kept.sum() < 2:
        raise ConceptLensError(
            f"{kept.sum()} of {kept.size} inputs are kept, and there are {len(maps[0])} maps. "
            "Give one boolean for each map, and keep at least 2."
        )
    for name, area in zip(regions, areas, strict=True):
        empty = kept & ~area.any(axis=(1, 2))
        if empty.any():
            raise ConceptLensError(
                f"The mask {name!r} of input {empty.argmax()} is empty. Leave it out with correct=."
            )
    means = [[each[kept].mean(axis=(1, 2), where=area[kept]) for area in areas] for each in maps]
    return ModelContrast(
        models=names,
        names=unique_names(regions),
        layers=("input",),
        importances=np.array(means)[:, :, None],
    )


def _layers(
    both: list[Examples], concepts: Sequence[ConceptsLike], wanted: Sequence[Any], *, paired: bool
) -> list[list[str]]:
    """Both models' layers, so that a mistake about the second is found before the first runs."""
    found = []
    names = []
    for examples, own_concepts, layers in zip(both, concepts, wanted, strict=True):
        network = examples.network
        if len(examples) < 2:
            raise ConceptLensError("One input gives no standard error. Give at least 2.")
        given = given_directions(network, own_concepts, layers)
        if bool(given) != paired:
            raise ConceptLensError(
                "Directions belong to one model. Give the first model's as concepts and the "
                "second's as second_concepts, or give only concepts, as sets of examples."
            )
        names.append([tuple(each.names) for each in given.values()][:1])
        if given or layers is None:
            layers = list(given) or default_layers(network, examples.first())
        found.append([layer.name for layer in find_layers(network, layers)])
    if names[0] != names[1]:
        raise ConceptLensError(
            "The two models' concepts differ. Give the same names, in the same order."
        )
    if not paired and all(layers is None for layers in wanted):
        # Both lists are defaults, so the deepest layers of each are compared.
        count = min(map(len, found))
        return [each[-count:] for each in found]
    if len(found[0]) != len(found[1]):
        raise ConceptLensError(
            f"The models have {len(found[0])} and {len(found[1])} layers to compare. "
            "Give the same number for each."
        )
    return found


def _reusable(source: Any) -> Any:
    """Both models read every set, which would exhaust an iterator."""
    if isinstance(source, Mapping):
        return {key: _reusable(value) for key, value in source.items()}
    return list(source) if isinstance(source, Iterator) else source


def _pair(option: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ConceptLensError(f"{option} is {value!r}. Give a pair: one for each model.")
    return value


def _booleans(option: str, values: ArrayLike) -> np.ndarray:
    numbers = finite_numbers(option, values)
    if not np.isin(numbers, (0, 1)).all():
        raise ConceptLensError(
            f"{option} has values other than 0 and 1. Give booleans, as in x > 0.5."
        )
    return numbers.astype(bool)


def _planes(maps: ArrayLike, normalise: bool) -> np.ndarray:
    """Maps as ``(n, h, w)``."""
    planes = finite_numbers("the maps", maps)
    if planes.ndim not in (3, 4) or not planes.size:
        raise ConceptLensError(
            f"The maps have shape {planes.shape}. Give (n, h, w) or (n, channels, h, w)."
        )
    planes = planes.clip(0) if normalise else planes
    planes = planes.sum(axis=1) if planes.ndim == 4 else planes
    if not normalise:
        return planes
    planes = planes - planes.min(axis=(1, 2), keepdims=True)
    top = np.percentile(planes, _CLIPPED_PERCENTILE, axis=(1, 2), keepdims=True)
    # A map that lights under 1% of the pixels has a percentile of zero.
    top = np.where(top > 0, top, planes.max(axis=(1, 2), keepdims=True))
    return np.asarray((planes / np.where(top > 0, top, 1)).clip(max=1))
