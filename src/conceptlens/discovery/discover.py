"""``discover``: which concepts does a model use, when nobody has named any?"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.stats import false_discovery_control

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
from conceptlens.core.seeding import generator
from conceptlens.core.significance import DEFAULT_LEVEL, check_level
from conceptlens.directions.checks import concept_layer
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.sets import ConceptSets, beside, concept_sets, open_inputs
from conceptlens.discovery.evaluation import evidence, significance
from conceptlens.discovery.evaluation.ablation import Ablation, encode, without_cancelling
from conceptlens.discovery.evaluation.masking import input_curves
from conceptlens.discovery.methods import METHODS, Dictionary, default_method
from conceptlens.discovery.pieces import pieces_of
from conceptlens.discovery.result import BYPASSED, Discovery
from conceptlens.discovery.searched import SearchedLayer, default_layer
from conceptlens.inputs.checks.pictures import at_one_size
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.fingerprint import fingerprint
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import LayerSpec
from conceptlens.network.tasks import Score, Target, check_score
from conceptlens.readers.bundle import Model

_LEAST_INPUTS = 8  # Four to form the concepts, and four to test them.
_MOST_GIVEN = 25  # Each costs ablations of its own. It is ACE's count, the largest default.
_MOST_TESTED = 256  # Inputs in the mean gradient, each of which costs a backward pass.
_SAME_DIRECTION = 0.9999  # A cosine that only a copy reaches, up to rounding.
# With a smaller share of the inputs in the target's class, a note says that they are a mixture.
# It leaves room for a model's ordinary errors.
_MOSTLY_TARGET = 0.75
_BY_TCAV = (
    "The concepts are ranked and tested by TCAV, against the random examples. Patches differ from "
    "whole inputs in more than their concept, so more concepts pass than in the default test."
)


@torch.inference_mode(False)
@with_notes
def discover(
    model: Model,
    inputs: Inputs,
    *,
    target: Target | None = None,
    layer: LayerSpec | None = None,
    method: str = "auto",
    count: int | None = None,
    concepts: Concepts | None = None,
    random: Inputs | None = None,
    name_from: ConceptSets | None = None,
    score: Score | None = None,
    level: float = DEFAULT_LEVEL,
    rank: str = "importance",
    mask_inputs: bool = False,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Discovery:
    """Find the concepts behind a model's score, with no concept labels, and test them.

    Half of the inputs form and rank the concepts. The other half gives their significance,
    completeness, curves and interactions.

    Args:
        model: a PyTorch module, a ``ModelBundle``, or a spec such as ``"timm:resnet18"``.
        inputs: images, sentences or rows, usually of one class, in any form that ``tcav`` takes.
        target: a class's index or label. By default, the class predicted most often.
        layer: a name or a module. By default the last hidden stage; for images, the last that
            gives a feature map.
        method: ``"nmf"``, ``"signed_nmf"``, ``"ace"``, ``"pca"``, ``"kmeans"`` or
            ``"completeness"``. ``"auto"`` is NMF, signed if the layer has negative values.
        count: how many concepts to look for; by default 10, or 25 clusters for ACE.
        concepts: directions of your own, to evaluate in place of finding new ones. If there are
            more than ``count`` (by default 25), those that contribute most to the score are shown.
        random: examples of other classes, to show which concepts are particular to the inputs.
        name_from: a dictionary from names to sets of examples, or a list of paths, from which
            names are suggested.
        score: as in ``tcav``. By default the log-odds, or the probability if the model gives that.
        level: the significance level, as a false discovery rate over all the concepts.
        rank: ``"tcav"`` ranks and tests ACE's clusters as its paper does: by ``tcav``, with their
            members as the examples. It needs ``method="ace"`` and ``random``.
        mask_inputs: also keep and delete the concepts in the images or texts themselves.

    Examples:
        Each input has one of four features, and the model reads only the third.

        >>> inputs = torch.eye(4).repeat(25, 1) * torch.linspace(1, 2, 100)[:, None]
        >>> model = nn.Sequential(nn.ReLU(), nn.Linear(4, 2, bias=False))
        >>> model[1].weight.data = torch.tensor([[0.0, 0, 0, 0], [0, 0, 5, 0]])
        >>> found = cl.discover(model, inputs, layer="0", target=1, count=4)
        >>> [round(value) for value in found.concepts.directions[0].tolist()]
        [0, 0, 1, 0]
    """
    if isinstance(method, Concepts):
        raise ConceptLensError("Give a dictionary of your own as concepts=, not as the method.")
    check_choice("method", method, ("auto", *METHODS))
    check_choice("rank", rank, ("importance", "tcav"))
    if rank == "tcav" and (method != "ace" or random is None):
        raise ConceptLensError(
            'Ranking by TCAV sets ACE\'s clusters against random examples. Give method="ace" and '
            "random= (--method ace, --random)."
        )
    level = check_level(level)
    if count is not None:
        check_count("count", count)
    if score is not None:
        check_score(score)
    if concepts is not None and (method != "auto" or layer is not None):
        raise ConceptLensError(
            "Given concepts have a layer of their own and need no method. Leave both out."
        )
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed)
    if examples.network.bundle.preprocess is None:
        examples = at_one_size(examples, progress=progress)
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
    if mask_inputs and searched.kind == "other":
        raise ConceptLensError(
            "Only images and single texts can be masked. Leave out mask_inputs= (--mask-inputs)."
        )
    shuffled = generator(seed, "halves").permutation(len(searched.places))
    forming, held_out = np.array_split(shuffled, 2)
    if concepts is None:
        if method == "auto":
            method = default_method(searched)
        count = count or METHODS[method].count
        found = _distinct(METHODS[method](searched, forming, count=count, seed=seed))
        shown = np.arange(len(found.directions))
    else:
        method = "given"
        count = count or _MOST_GIVEN
        found = Dictionary(concepts.directions, concepts.coding or "non_negative")
        shown = _strongest(searched, forming, found.directions, count)

    candidates = len(shown)
    shown = shown[
        without_cancelling(searched.values[forming], found.directions[shown], found.coding)
    ]
    ranking = Ablation(searched, forming, found.directions[shown], found.coding)
    importance, drops = ranking.sobol(), ranking.drops()
    order = np.lexsort((-importance, drops <= 0))
    test = None
    if rank == "tcav":
        test = significance.by_tcav(searched, held_out[:_MOST_TESTED], found, pool)
        order = np.lexsort((-test.effects[:, 0], -test.scores[:, 0], test.q_values[:, 0] > level))
    shown, directions = shown[order], ranking.directions[order]
    names = tuple(
        f"concept {place}" if concepts is None else concepts.names[k]
        for place, k in enumerate(shown.tolist(), start=1)
    )
    if concepts is None:
        stability = evidence.stability(searched, METHODS[method], forming, directions, count)
        weights: np.ndarray | None = fingerprint(searched.hooks, examples, searched.name)
    else:
        stability = np.full(len(shown), np.nan)
        weights = concepts.fingerprint

    pieces = pieces_of(searched, shuffled)
    activations = encode(pieces.vectors, directions, found.coding).numpy().T
    gradients = significance.tested_gradients(searched, held_out[:_MOST_TESTED])
    live = searched.values.any(dim=1).any(dim=0).numpy()
    mean = gradients.mean(axis=0)
    # The correction counts every direction, including those that are not shown.
    effects, p_values = significance.against_random_directions(found.directions, mean, live)
    if found.coding != "signed":  # Principal components hold only what differs among the pieces.
        own = significance.without_shared_part(directions, activations, pieces.vectors.numpy())
        p_values[shown] = significance.joint_p_values(directions, own, mean, live, names, level)
    selectivity, suggestions = evidence.contrasts(searched, held_out, directions, pool, sets)

    ablation = Ablation(searched, held_out, directions, found.coding)
    completeness, random_completeness = ablation.completeness(forming)
    chosen = held_out[searched.scorer.chooses(searched.outputs[held_out])]
    of_target = Ablation(searched, chosen, directions, found.coding) if len(chosen) else ablation

    firings = tuple(pieces.firings(each, searched.places) for each in activations)
    if found.closest is None:
        closest = [pieces.closest(each) for each in activations]
    else:
        closest = [found.closest(k) for k in shown.tolist()]
    fired_on = {firing.input for each in firings for firing in each}
    result = Discovery(
        concepts=Concepts(
            directions,
            names=names,
            layer=searched.name,
            pooling=searched.pooling,
            coding=found.coding,
            fingerprint=weights,
        ),
        closest=tuple(closest),
        firings=firings,
        input_previews={k: examples.preview(k) for k in fired_on},
        importance=importance[order],
        drops=drops[order],
        tcav_scores=(gradients @ directions.T > 0).mean(axis=0),
        effects=effects[shown],
        p_values=p_values[shown],
        q_values=false_discovery_control(p_values)[shown],
        stability=stability,
        selectivity=selectivity,
        suggestions=suggestions,
        completeness=completeness,
        random_completeness=random_completeness,
        curves=of_target.curves(with_wins=len(chosen) > 0),
        interactions=of_target.interactions(names),
        method=method,
        inputs=len(searched.places),
        held_out=len(held_out),
        level=level,
        **searched.scorer.about(),
        seed=seed,
    )
    if mask_inputs:
        masked = chosen if len(chosen) else held_out
        curves = input_curves(searched, masked, directions, found.coding, with_wins=len(chosen) > 0)
        result = replace(result, input_curves=curves)
    if test is not None:
        result = replace(
            result,
            tcav_scores=test.scores[order, 0],
            effects=test.effects[order, 0],
            p_values=test.p_values[order, 0],
            q_values=test.q_values[order, 0],
        )
        note_doubt(_BY_TCAV)
    _note_limits(searched, result, len(examples), len(found.directions), candidates)
    return result


def _other_sets(
    inputs: Examples, random: Inputs | None, name_from: ConceptSets | None, seed: int
) -> tuple[Examples | None, dict[str, Examples]]:
    if len(inputs) < _LEAST_INPUTS:
        raise ConceptLensError(
            f"There are only {len(inputs)} inputs, too few to find concepts in some and test them "
            f"on others. Give at least {_LEAST_INPUTS}; about 50 work well."
        )
    sets = {} if name_from is None else concept_sets(inputs, name_from, seed)
    if random is not None:
        return beside(inputs, random, "the random examples", seed), sets
    if len(sets) == 1:
        raise ConceptLensError(
            "To suggest a name, its examples must be compared with other examples. "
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
    kept = np.flatnonzero((lengths[:, 0] > 0) & ~repeats)
    if not len(kept):
        raise ConceptLensError("No direction was found. Give more varied inputs, or another layer.")

    def renumbered(of: Callable[[int], Any] | None) -> Callable[[int], Any] | None:
        return None if of is None else lambda k: of(int(kept[k]))

    closest, members = renumbered(found.closest), renumbered(found.members)
    return replace(found, directions=units[kept], closest=closest, members=members)


def _strongest(
    layer: SearchedLayer, rows: np.ndarray, directions: np.ndarray, count: int
) -> np.ndarray:
    """The directions with the largest product of presence and sensitivity."""
    if len(directions) <= count:
        return np.arange(len(directions))
    rows = rows[:_MOST_TESTED]
    matrix = layer.values.new_tensor(directions).T
    present = [(layer.values[k, layer.is_real[k]] @ matrix).relu().mean(dim=0) for k in rows]
    sensitivities = significance.summed_gradients(layer, rows)[0] @ directions.T
    return np.argsort(-np.abs(torch.stack(present).numpy() * sensitivities).mean(axis=0))[:count]


def _note_limits(
    layer: SearchedLayer, result: Discovery, given: int, directions: int, candidates: int
) -> None:
    if given > result.inputs:
        note_assumption(f"A random {result.inputs:,} of the {given:,} inputs were read.")
    if directions > candidates:
        note_assumption(f"The {candidates} strongest of the {directions:,} directions are shown.")
    if candidates > len(result.names):
        note_assumption(
            f"Of {candidates} directions, {len(result.names)} were kept. The others nearly cancel "
            "these, which would exaggerate every drop."
        )
    chosen = layer.scorer.chooses(layer.outputs).sum()
    has_classes = layer.scorer.task.has_classes
    if has_classes and result.target is not None and chosen < _MOSTLY_TARGET * result.inputs:
        note_doubt(
            f"The model assigns only {chosen} of the {result.inputs} inputs to the target, so its "
            "concepts may be lost among those of other classes. Give inputs of that class."
        )
    if not layer.head.is_cut:
        note_doubt(BYPASSED)
    found_any = (result.q_values <= result.level).any()
    if not found_any and result.concepts.width < significance.FEW_CHANNELS:
        note_doubt(
            f"Among only {result.concepts.width} channels a random direction often lies near one "
            "that the model uses, so the test is weak. Read the drops, or choose a wider layer."
        )
