"""Testing with concept activation vectors (Kim et al., 2018), and applying them to new examples."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from operator import attrgetter

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, t

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import with_notes
from conceptlens.core.significance import DEFAULT_LEVEL, check_level
from conceptlens.directions.checks import concept_reader, concepts_of, pooled_rows, require_concepts
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.paired_sets import Pairs, paired_sets
from conceptlens.directions.sets import (
    ConceptsLike,
    beside,
    concept_sets,
    given_directions,
    open_inputs,
)
from conceptlens.directions.standard_errors import UPPER_QUANTILE
from conceptlens.directions.tcav.notes import note_doubts
from conceptlens.directions.tcav.pairs import FEWEST_PAIRS
from conceptlens.directions.tcav.presence import is_present
from conceptlens.directions.tcav.probes import METHODS
from conceptlens.directions.tcav.readings import (
    Findings,
    against_each_other,
    against_random,
    held_fixed,
)
from conceptlens.directions.tcav.result import POOR_ACCURACY, TCAVResult
from conceptlens.directions.tcav.rounding import rounded_layers
from conceptlens.directions.tcav.significance import (
    FEWEST_SHUFFLES,
    Shuffles,
    default_shuffles,
    random_sets,
)
from conceptlens.directions.tcav.span import products
from conceptlens.directions.tcav.trials import Trial, Trials
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers import POOLINGS
from conceptlens.layers.calls import default_layers
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import Layers
from conceptlens.layers.reader import Gradients, LayerReader
from conceptlens.network.tasks import Score, Target, check_score
from conceptlens.readers.bundle import Model

_TESTS = ("permutation", "one_sample_t", "two_sample_t")
_PREVIEWS = 6  # Of each concept: enough to recognise it, and they are stored with the result.
# Presence needs only a sample of the inputs: with this many, a share is known to 3 points.
_SAMPLED_INPUTS = 256
_FEWEST_IN_A_CLASS = 2  # A probe is checked by leaving one example out.


@with_notes
def tcav(
    model: Model,
    inputs: Inputs,
    *,
    concepts: ConceptsLike | None = None,
    random: Inputs | None = None,
    pairs: Pairs | None = None,
    layers: Layers | None = None,
    target: Target | None = None,
    score: Score = "logit",
    method: str = "ridge",
    relative: bool = False,
    test: str = "permutation",
    shuffles: int | None = None,
    level: float = DEFAULT_LEVEL,
    pooling: str = "auto",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> TCAVResult:
    """Test whether a model's score responds to concepts that are given by examples.

    A concept activation vector (CAV) is the unit direction in a layer that separates a concept's
    examples from random ones. An input's sensitivity is the derivative of its score along the CAV.
    The mean sensitivity is compared with that of random CAVs, which are fitted to shuffled labels.

    A set of examples is a tensor, an array, a list, a dataset, a loader, a DataFrame, a folder, or
    a file of sentences or rows.

    Args:
        model: a PyTorch module, a ``ModelBundle``, or a spec such as ``"timm:resnet18"``.
        inputs: the examples whose score is explained, usually of one class.
        concepts: a dictionary from names to sets of examples, or a list of paths. Or directions:
            ``Concepts``, or an earlier result's ``cavs``, which get a weaker test.
        random: examples of no concept in particular; several hundred work well.
        pairs: ``(without, with_it)``: the same examples in the same order, differing only in a
            concept. They need no ``random``. To name the concept, or to test several, give a
            dictionary, as in ``{"watermark": (without, with_it)}``.
        layers: names or modules. By default, up to three across the depth.
        target: a class's index or label. By default, the class predicted most often.
        score: ``"logit"``, ``"log_probability"``, ``"log_odds"``, ``"probability"``, or a function
            from the model's output to one number per example.
        method: how to fit a CAV: ``"ridge"``, ``"logistic"``, ``"hinge"``, or ``"mean_difference"``
            for a Pattern-CAV.
        relative: compare each concept with the other concepts rather than with ``random``.
        test: ``"permutation"``, or the miscalibrated ``"one_sample_t"`` and ``"two_sample_t"``.
        shuffles: the number of random CAVs. By default 9,999, or 1,999 if there are more than 5,000
            random examples, or 999 for the logistic and hinge methods; but at least 20 for each
            pair of concept and layer.
        level: the significance level, as a false discovery rate over all concepts and layers.
        pooling: how to treat a layer's positions: ``"flatten"`` them, or take their ``"mean"``, the
            ``"first"`` or the ``"last"``. ``"auto"`` flattens feature maps, and averages a sequence
            unless the model reads only one end of it.

    Examples:
        The logit of class 0 is feature 0, and the concept's examples are high in that feature.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(40, 2))
        >>> model[1].weight.data = torch.eye(2, 40)
        >>> inputs, random, striped = torch.randn(400, 40).split([50, 300, 50])
        >>> striped[:, 0] += 5
        >>> result = cl.tcav(model, inputs, concepts={"striped": striped}, random=random, target=0)
        >>> result.scores.item(), result.significant.item()
        (1.0, True)
    """
    check_score(score)
    check_choice("method", method, METHODS)
    check_choice("test", test, _TESTS)
    check_choice("pooling", pooling, POOLINGS)
    level = check_level(level)
    if shuffles is not None:
        check_count("shuffles", shuffles, least=FEWEST_SHUFFLES)
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed)
    network = examples.network
    given = given_directions(network, concepts, layers)
    for each in given.values():
        check_choice("probe", each.probe or method, METHODS)
    paired = {}
    if pairs is not None:
        paired = paired_sets(examples, pairs, seed, unnamed="the edit", fewest=FEWEST_PAIRS)
    only_pairs = bool(paired) and concepts is None
    sets = {} if given or only_pairs else concept_sets(examples, concepts, seed)
    _check_forms(sets, paired, is_given=bool(given), refits=relative or test != "permutation")
    pool = None
    if sets or given:
        pool = _random_examples(examples, random, sets, relative=relative, seed=seed)
    if test != "permutation" and pool is not None:
        # This refuses too small a pool before the long work.
        random_sets(np.arange(len(pool)), max(map(len, sets.values())), seed)
    if given:
        reader = concept_reader(examples, [*given.values()], pooling=pooling, progress=progress)
    else:
        layers = default_layers(network, examples.first()) if layers is None else layers
        reader = LayerReader(HookedLayers(network, layers), pooling=pooling, progress=progress)

    layer_names = tuple(layer.name for layer in reader.hooks.layers)
    negatives = sum(map(len, sets.values())) if pool is None else len(pool)
    shown_by = sets | {name: with_it for name, (_, with_it) in paired.items()}
    names = tuple(shown_by or given[layer_names[0]].names)
    tests = len(names) * len(layer_names)
    shuffled = Shuffles(shuffles or default_shuffles(method, negatives, tests), seed)

    def tested() -> tuple[Gradients, Findings]:
        # The inputs go first: their pass finds most mistakes, and lets the others stop early.
        gradients = reader.gradients(examples, target=target, score=score, sample=_SAMPLED_INPUTS)
        rows = {layer: gradients.rows[layer] for layer in layer_names}
        sample = {layer: gradients.sample[layer, reader.poolings[layer]] for layer in layer_names}
        trials = Trials(rows, sample, method, test, shuffled, seed, progress)
        if pool is None:
            found = against_each_other(trials, reader, sets)
        elif given:
            found = Findings(trials.of_directions(given, reader.activations(pool).rows))
        else:
            found = against_random(trials, reader, sets, pool)
        for name, both in paired.items():
            without, with_it = (reader.activations(side).rows for side in both)
            found.add_reference(without)
            found.table.append(trials.of_pairs(name, without, with_it))
        return gradients, found

    gradients, found = reader.on_device(tested)
    table = found.table

    def gathered(field: str) -> np.ndarray:
        return np.array([[attrgetter(field)(trial) for trial in row] for row in table])

    spreads = dict(zip(layer_names, gathered("spread").max(axis=0), strict=True))
    rounded = rounded_layers(reader.hooks, examples, gradients, spreads)
    for row, k in product(table, map(layer_names.index, rounded)):
        row[k] = replace(row[k], sensitivities=np.zeros(len(examples)), p_value=1.0, margin=0.0)
    cavs = dict(given)
    if not given:
        for k, layer in enumerate(layer_names):
            fitted = concepts_of(
                reader, examples, [row[k].direction for row in table], names, layer
            )
            mean = np.mean(found.references[layer], axis=0) if found.references else None
            cavs[layer] = replace(fitted, probe=None if paired else method, reference_mean=mean)
    conditional_effects, conditional_p_values = held_fixed(found)
    result = TCAVResult(
        names=names,
        layers=layer_names,
        sensitivities=gathered("sensitivities"),
        null=gathered("null"),
        p_values=gathered("p_value"),
        q_values=false_discovery_control(gathered("p_value"), axis=None).reshape(len(table), -1),
        accuracies=gathered("accuracy"),
        cavs=cavs,
        **gradients.scorer.about(),
        seed=seed,
        test="random_splits" if given else test,
        method=method if sets or given else "mean_difference",
        relative=relative,
        sizes=tuple(map(len, shown_by.values())),
        random_size=0 if pool is None else len(pool),
        concept_previews={
            name: tuple(map(each.preview, range(min(len(each), _PREVIEWS))))
            for name, each in shown_by.items()
        },
        margins=np.hypot(gathered("margin"), _margins_over_inputs(gathered("sensitivities"))),
        conditional_effects=conditional_effects,
        conditional_p_values=conditional_p_values,
        presence=gathered("presence.level"),
        present=np.array([_is_present(row) for row in table]),
        ranks=gathered("rank").max(axis=0),
        paired=tuple(paired),
        level=level,
    )
    note_doubts(result, gradients, found, rounded, chose_target=target is None)
    ends = [end for pair in product(names, layer_names) for end in result.extremes(*pair)]
    shown = sorted({index for end in ends for index in end})
    return replace(result, input_previews={index: examples.preview(index) for index in shown})


def _check_forms(
    sets: Mapping[str, object], paired: Mapping[str, object], *, is_given: bool, refits: bool
) -> None:
    if is_given and paired:
        raise ConceptLensError("Directions and pairs cannot be tested together. Use two calls.")
    if refits and (is_given or paired):
        raise ConceptLensError(
            "Relative CAVs and t-tests refit each concept, so they need its examples. "
            f"Give examples rather than {'directions' if is_given else 'pairs'}."
        )
    repeated = [name for name in sets if name in paired]
    if repeated:
        raise ConceptLensError(
            f"{repeated[0]!r} names both a set of examples and pairs. Rename one."
        )


def _is_present(trials: list[Trial]) -> bool:
    """From the layers whose probe is accurate. Given directions, with no accuracy, all count."""
    return is_present([trial.presence for trial in trials if not trial.accuracy < POOR_ACCURACY])


def _margins_over_inputs(slopes: np.ndarray) -> np.ndarray:
    freedom = max(slopes.shape[-1] - 1, 1)
    return np.asarray(t.ppf(UPPER_QUANTILE, freedom) * slopes.std(axis=-1) / np.sqrt(freedom))


def _random_examples(
    inputs: Examples,
    random: Inputs | None,
    sets: Mapping[str, Examples],
    *,
    relative: bool,
    seed: int,
) -> Examples | None:
    if relative:
        if len(sets) < 2:
            raise ConceptLensError(
                "A relative CAV compares concepts with each other. Give two or more."
            )
        return None
    if random is None:
        raise ConceptLensError(
            "There are no random examples to set the concepts against. Give random= (--random) a "
            "few hundred ordinary examples, or compare concepts with relative=True (--relative)."
        )
    pool = beside(inputs, random, "the random examples", seed)
    # For given directions, the random examples are halved to make both classes.
    least = _FEWEST_IN_A_CLASS if sets else 2 * _FEWEST_IN_A_CLASS
    if len(pool) < least:
        raise ConceptLensError(
            f"There are too few random examples ({len(pool)}). Give at least {least}; "
            "several hundred work well."
        )
    return pool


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

    ``inputs`` is a set of examples or one image or vector. The options are those of ``tcav``.

    Examples:
        In a linear model they are the weights, for every input.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2))
        >>> model[1].weight.data = torch.tensor([[0.0, 0.0], [2.0, -1.0]])
        >>> concepts = cl.Concepts(np.eye(2), names=["striped", "wheels"], layer="0")
        >>> cl.sensitivities(model, torch.randn(3, 2), concepts=concepts, target=1).tolist()
        [[2.0, -1.0], [2.0, -1.0], [2.0, -1.0]]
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

    Args:
        concept: the concept's name. It may be left out if ``concepts`` has only one.

    Returns:
        A table, strongest first, with each example's ``position`` in ``inputs``, its ``strength``
        (the concept activation), and as ``example`` its path or sentence, where there is one.

    Examples:
        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2))
        >>> striped = cl.Concepts([[1, 0]], layer="0")
        >>> inputs = torch.tensor([[1.0, 9.0], [3.0, 0.0], [2.0, 5.0]])
        >>> ranked = cl.rank_examples(model, inputs, concepts=striped)
        >>> ranked["position"].tolist(), ranked["strength"].tolist()
        ([1, 2, 0], [3.0, 2.0, 1.0])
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
