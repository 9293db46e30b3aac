"""``discover``: which concepts does a model use, when nobody has named any?"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.stats import false_discovery_control

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import with_notes
from conceptlens.core.seeding import generator
from conceptlens.directions.checks import concept_layer
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.sets import concept_sets
from conceptlens.discovery import gallery
from conceptlens.discovery.coding import cancellation_note, encode
from conceptlens.discovery.evaluation import evidence
from conceptlens.discovery.evaluation.ablation import Ablation
from conceptlens.discovery.methods import METHODS, Dictionary
from conceptlens.discovery.pieces import pieces_of
from conceptlens.discovery.result import Discovery
from conceptlens.discovery.searched import SearchedLayer, at_one_size, default_layer
from conceptlens.inputs.examples import Examples
from conceptlens.layers.fingerprint import fingerprint
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import LayerSpec, module_of
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target, check_score

_LEAST_INPUTS = 8
_MOST_GIVEN = 25
_MOST_TESTED = 256
_FEW_CHANNELS = 32
_SAME_DIRECTION = 0.9999


@torch.inference_mode(False)
@with_notes
def discover(
    model: Any,
    inputs: Any,
    *,
    target: Target | None = None,
    layer: LayerSpec | None = None,
    method: str = "auto",
    count: int | None = None,
    concepts: Concepts | None = None,
    random: Any = None,
    name_from: Any = None,
    score: Score | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Discovery:
    """Find the concepts behind a model's score, with no concept labels, and test them.

    Half of the inputs form and rank the concepts. The other half gives their significance,
    completeness, curves and interactions.

    Args:
        model: a PyTorch module, a ``ModelBundle``, or a spec such as ``"timm:resnet18"``.
        inputs: pictures, sentences or rows, usually of one class, in any form that ``tcav`` takes.
        target: a class's index or label. By default, the class predicted most often.
        layer: a name or a module. By default the last hidden stage that has positions.
        method: ``"nmf"``, ``"signed_nmf"``, ``"ace"``, ``"pca"``, ``"kmeans"`` or
            ``"completeness"``. ``"auto"`` is NMF, signed if the layer has negative values.
        count: how many concepts to look for; by default 10, or 25 clusters for ACE.
        concepts: a dictionary of your own to judge in place of finding one. Of a large one, the
            ``count`` (25) that contribute most to the score are shown.
        random: examples of other classes, to show which concepts are particular to the inputs.
        name_from: a dictionary from names to sets of examples, or a list of paths, from which
            names are suggested.
        score: as in ``tcav``. By default the log-odds, or the probability if the model gives that.
    """
    _check_options(method, count, concepts, layer, score, seed)
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    module_of(network)
    network, resized = at_one_size(network, inputs)
    examples = Examples(network, inputs, name="the inputs", seed=seed)
    pool, sets = _other_sets(examples, random, name_from, seed)
    searched = SearchedLayer(
        _hooks(examples, layer, concepts),
        examples,
        target=target,
        score=score,
        width=None if concepts is None else concepts.width,
        seed=seed,
        progress=progress,
    )
    shuffled = generator(seed, "halves").permutation(len(searched.places))
    forming, held_out = np.array_split(shuffled, 2)
    if concepts is None:
        if method == "auto":
            method = "nmf" if searched.values.min() >= 0 else "signed_nmf"
        count = count or METHODS[method].count
        found = _distinct(METHODS[method](searched, forming, count=count, seed=seed))
        shown = np.arange(len(found.directions))
    else:
        method, count = "given", count or _MOST_GIVEN
        found = Dictionary(concepts.directions, concepts.coding or "non_negative")
        shown = _strongest(searched, forming, found.directions, count)

    ranking = Ablation(searched, forming, found.directions[shown], found.coding)
    importance, drops = ranking.sobol(), ranking.drops()
    order = np.lexsort((-importance, drops <= 0))
    shown, directions = shown[order], ranking.directions[order]
    names = tuple(
        f"concept {place}" if concepts is None else concepts.names[k]
        for place, k in enumerate(shown.tolist(), start=1)
    )
    stability = np.full(len(shown), np.nan)
    if concepts is None:
        stability = evidence.stability(searched, METHODS[method], forming, directions, count)
    weights = (
        fingerprint(searched.hooks, examples, searched.name)
        if concepts is None
        else concepts.fingerprint
    )
    result = Discovery(
        concepts=Concepts(
            directions,
            names=names,
            layer=searched.name,
            pooling=searched.pooling,
            coding=found.coding,
            fingerprint=weights,
        ),
        importance=importance[order],
        drops=drops[order],
        stability=stability,
        **_significance(searched, held_out, found.directions, shown),
        **_as_a_set(searched, forming, held_out, directions, found.coding, names),
        **_contrasts(searched, held_out, directions, pool, sets),
        **_gallery(searched, shuffled, found, shown, examples),
        method=method,
        inputs=len(searched.places),
        held_out=len(held_out),
        **searched.scorer.about(),
        seed=seed,
    )
    notes = _notes(searched, result, len(examples), len(found.directions))
    cancelling = cancellation_note(searched.values, directions, found.coding)
    return replace(result, notes=(*resized, *found.notes, *cancelling, *notes))


def _check_options(
    method: str, count: int | None, concepts: object, layer: object, score: Score | None, seed: int
) -> None:
    if isinstance(method, Concepts):
        raise ConceptLensError("Give a dictionary of your own as concepts=, not as the method.")
    check_choice("method", method, ("auto", *METHODS))
    check_count("seed", seed, least=0)
    if count is not None:
        check_count("count", count)
    if score is not None:
        check_score(score)
    if concepts is not None and (method != "auto" or layer is not None):
        raise ConceptLensError(
            "Given concepts have a layer of their own and need no method. Leave both out."
        )


def _other_sets(
    inputs: Examples, random: Any, name_from: Any, seed: int
) -> tuple[Examples | None, dict[str, Examples]]:
    if len(inputs) < _LEAST_INPUTS:
        raise ConceptLensError(
            f"The inputs number only {len(inputs)}, too few to find concepts in some and test them "
            f"on others. Give at least {_LEAST_INPUTS}; about 50 work well."
        )
    sets = {} if name_from is None else concept_sets(inputs, name_from, seed)
    if random is not None:
        name = "the random examples"
        return Examples(inputs.network, random, name=name, columns=inputs.columns, seed=seed), sets
    if len(sets) == 1:
        raise ConceptLensError(
            "A name is suggested when a concept tells its set from other examples. "
            "Give a second named set, or random= (--random)."
        )
    return None, sets


def _hooks(examples: Examples, layer: LayerSpec | None, concepts: Concepts | None) -> HookedLayers:
    if concepts is not None:
        # A sparse autoencoder has too many directions to compare in pairs, so one stands for all.
        first = concepts[concepts.names[0]] if isinstance(concepts, Concepts) else concepts
        return concept_layer(examples, first)
    return HookedLayers(examples.network, default_layer(examples) if layer is None else layer)


def _distinct(found: Dictionary) -> Dictionary:
    """With unit directions, and without those that are zero or repeat an earlier one."""
    lengths = np.linalg.norm(found.directions.astype(np.float64), axis=1, keepdims=True)
    units = found.directions / np.where(lengths > 0, lengths, 1)
    repeats = np.triu(units @ units.T > _SAME_DIRECTION, 1).any(axis=0)
    kept, closest = np.flatnonzero((lengths[:, 0] > 0) & ~repeats), found.closest
    if not len(kept):
        raise ConceptLensError("No direction was found. Give more varied inputs, or another layer.")
    renumbered = None if closest is None else lambda k: closest(int(kept[k]))
    return replace(found, directions=units[kept], closest=renumbered)


def _strongest(
    layer: SearchedLayer, rows: np.ndarray, directions: np.ndarray, count: int
) -> np.ndarray:
    """The directions with the largest product of presence and sensitivity."""
    if len(directions) <= count:
        return np.arange(len(directions))
    rows, matrix = rows[:_MOST_TESTED], layer.values.new_tensor(directions).T
    present = [(layer.values[k, layer.is_real[k]] @ matrix).relu().mean(dim=0) for k in rows]
    sensitivities = evidence.summed_gradients(layer, rows) @ directions.T
    return np.argsort(-np.abs(torch.stack(present).numpy() * sensitivities).mean(axis=0))[:count]


def _significance(
    layer: SearchedLayer, held_out: np.ndarray, directions: np.ndarray, shown: np.ndarray
) -> dict[str, Any]:
    """The correction counts every direction, including those that are not shown."""
    gradients = evidence.summed_gradients(layer, held_out[:_MOST_TESTED])
    live = layer.values.any(dim=1).any(dim=0).numpy()
    effects, p_values = evidence.against_random_directions(directions, gradients.mean(axis=0), live)
    return {
        "tcav_scores": (gradients @ directions[shown].T > 0).mean(axis=0),
        "effects": effects[shown],
        "p_values": p_values[shown],
        "q_values": false_discovery_control(p_values)[shown],
    }


def _as_a_set(
    layer: SearchedLayer,
    forming: np.ndarray,
    held_out: np.ndarray,
    directions: np.ndarray,
    coding: str,
    names: tuple[str, ...],
) -> dict[str, Any]:
    ablation = Ablation(layer, held_out, directions, coding)
    completeness, random = ablation.completeness(forming)
    chosen = held_out[layer.scorer.chooses(layer.outputs[held_out])]
    of_target = Ablation(layer, chosen, directions, coding) if len(chosen) else ablation
    return {
        "completeness": completeness,
        "random_completeness": random,
        "curves": of_target.curves(with_wins=len(chosen) > 0),
        "interactions": of_target.interactions(names),
    }


def _contrasts(
    layer: SearchedLayer,
    held_out: np.ndarray,
    directions: np.ndarray,
    pool: Examples | None,
    sets: Mapping[str, Examples],
) -> dict[str, Any]:
    random, selectivity = None, np.full(len(directions), np.nan)
    if pool is not None:
        random = evidence.presence(layer, layer.sample(pool)[0], directions)
        own = evidence.peaks(directions, layer.values, layer.is_real).numpy()[held_out]
        selectivity = evidence.area_under_curve(own, random)
    scores = {name: evidence.presence(layer, sets[name], directions) for name in sets}
    suggestions = evidence.suggestions(scores, random, len(directions))
    return {"selectivity": selectivity, "suggestions": suggestions}


def _gallery(
    layer: SearchedLayer,
    rows: np.ndarray,
    found: Dictionary,
    shown: np.ndarray,
    examples: Examples,
) -> dict[str, Any]:
    pieces = pieces_of(layer, rows)
    scores = encode(pieces.vectors, found.directions[shown], found.coding).numpy().T
    firings = tuple(gallery.firings(pieces, each, layer.places) for each in scores)
    if found.closest is None:
        closest = tuple(gallery.closest(pieces, each) for each in scores)
    else:
        closest = tuple(map(found.closest, shown.tolist()))
    previews = {k: examples.preview(k) for k in {f.input for each in firings for f in each}}
    return {"closest": closest, "firings": firings, "input_previews": previews}


def _notes(layer: SearchedLayer, result: Discovery, given: int, directions: int) -> Iterator[str]:
    if given > result.inputs:
        yield f"A random {result.inputs:,} of the {given:,} inputs were read."
    if directions > len(result.names):
        yield f"The {len(result.names)} strongest of the {directions:,} directions are shown."
    chosen = int(layer.scorer.chooses(layer.outputs).sum())
    if (
        result.target is not None
        and layer.scorer.task.has_classes
        and 4 * chosen < 3 * result.inputs
    ):
        yield (
            f"The model assigns only {chosen} of the {result.inputs} inputs to the target, so its "
            "concepts may be lost among those of other classes. Give inputs of that class."
        )
    if not layer.head.is_cut:
        yield "Other paths pass this layer by, so the model may use concepts that are not here."
    if not (result.q_values <= 0.05).any():
        text = "The score follows none of these directions more than it might a random one."
        if result.concepts.width < _FEW_CHANNELS:
            text += " In so narrow a layer that test is weak: read the drops."
        yield text
