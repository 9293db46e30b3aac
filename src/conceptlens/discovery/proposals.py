"""Directions proposed for a person to name, after Janik and Sankaran (2019).

They draw candidates at random. Ranked among other random directions, those have uniform p-values
whatever the model does, so the candidates here come from the structure of the activations.

Shapes: n examples, d channels, k candidates.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.stats import false_discovery_control

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.seeding import generator
from conceptlens.core.significance import DEFAULT_LEVEL, check_level
from conceptlens.directions.checks import without_rounding
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.sets import open_inputs
from conceptlens.directions.tcav.significance import permutation_p_value
from conceptlens.directions.tcav.span import products
from conceptlens.discovery.evaluation.significance import FEW_CHANNELS
from conceptlens.discovery.methods.factors import DUPLICATE_COSINE, clusters
from conceptlens.discovery.result import EXPLORED, Proposals
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.calls import one_layer
from conceptlens.layers.fingerprint import fingerprint
from conceptlens.layers.naming import LayerSpec
from conceptlens.layers.reader import LayerReader
from conceptlens.network.tasks import Score, Target, check_score
from conceptlens.readers.bundle import Model

_LEAST_INPUTS = 16  # Eight form the candidates, which allows two clusters, and eight test them.
_LEAST_IN_A_CLUSTER = 3  # One or two inputs are outliers, not a kind of input.
_STARTS = 4  # Of k-means, which can settle badly from one.
_RANDOM_DIRECTIONS = 9_999  # The least p-value is then 0.0001.
_CHUNKS = 20  # They are drawn in parts, to bound the memory.
_MOST_PREVIEWS = 240  # Twenty for each candidate that the report offers.
_OWN_RANK_WEIGHT = 0.25  # A candidate's own examples are shown four times as deep as a blend's.
_ROUNDING_MARGIN = 8  # Machine epsilons of the activations' norm, below which a spread is rounding.
_AT_THE_MEAN = 1e-6  # Of the largest deviation. A centre this near the mean has no direction.


@with_notes
def propose_directions(
    model: Model,
    inputs: Inputs,
    *,
    layer: LayerSpec | None = None,
    target: Target | None = None,
    score: Score = "logit",
    candidates: int = 24,
    level: float = DEFAULT_LEVEL,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Proposals:
    """Propose directions in which the inputs differ and to which the model's score responds.

    Half of the inputs form the candidates: the centres of their clusters and their principal axes,
    in activations averaged over positions. On the other half, each candidate's root mean square
    sensitivity is ranked among those of random directions.

    Args:
        inputs: a varied set of examples, in any form that ``tcav`` takes.
        layer: a name or a module. By default, the last hidden stage.
        target: a class's index or label. By default, the class predicted most often.
        candidates: the most directions to test.
        level: the significance level, as a false discovery rate over all the candidates.

    Examples:
        The inputs differ most in feature 5 of 64, which is also the one that the model reads.

        >>> inputs = torch.randn(200, 64)
        >>> inputs[:, 5] *= 20
        >>> model = nn.Sequential(nn.Identity(), nn.Linear(64, 1))
        >>> model[1].weight.data = torch.eye(64)[[5]]
        >>> found = cl.propose_directions(model, inputs, layer="0")
        >>> int(np.abs(found.concepts.directions[0]).argmax())
        5
    """
    check_score(score)
    check_count("candidates", candidates, least=2)
    level = check_level(level)
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed)
    if len(examples) < _LEAST_INPUTS:
        raise ConceptLensError(
            f"There are {len(examples)} inputs, too few to form directions on some and test them "
            f"on others. Give at least {_LEAST_INPUTS}, and hundreds if you can."
        )
    hooks = one_layer(examples, layer)
    name = hooks.name
    reader = LayerReader(hooks, pooling="mean", progress=progress)
    gradients = reader.gradients(examples, target=target, score=score)
    read = reader.activations(examples)
    rows = read.rows[name].numpy()
    is_held_out = read.folds(2, generator(seed, "held out")) == 1

    formed = _candidates(rows[~is_held_out], candidates, name, seed)
    slopes = without_rounding(hooks, examples, gradients, read.rows[name])[is_held_out]
    sensitivities = products(slopes, formed.directions).T
    strengths = np.sqrt(np.mean(sensitivities**2, axis=1))
    null = random_strengths(slopes.numpy()[:, np.ptp(rows[~is_held_out], axis=0) > 0], seed)
    order = np.argsort(-strengths, kind="stable")
    ranked = replace(
        formed[[formed.names[k] for k in order]], fingerprint=fingerprint(hooks, examples, name)
    )
    p_values = np.array([permutation_p_value(each, null) for each in strengths[order]])

    projections = products(read.rows[name], ranked.directions)
    projections -= projections.mean(axis=0)
    shown = _worth_showing(projections[:, :EXPLORED])
    result = Proposals(
        candidates=ranked,
        sensitivities=sensitivities[order],
        null=null,
        p_values=p_values,
        q_values=false_discovery_control(p_values),
        false_discovery_rate=level,
        held_out=np.flatnonzero(is_held_out),
        inputs=len(examples),
        shown=shown,
        projections=projections[shown],
        previews=tuple(map(examples.preview, shown.tolist())),
        **gradients.scorer.about(),
        seed=seed,
    )
    if not result.significant.any() and ranked.width < FEW_CHANNELS:
        note_doubt(
            f"Among only {ranked.width} channels a random direction often lies near one that the "
            "model uses, so the screening is weak. A wider layer gives it more power."
        )
    return result


def random_strengths(gradients: np.ndarray, seed: int) -> np.ndarray:
    """The root mean square of ``gradients`` ``(n, d)`` along uniformly random unit directions.

    The directions are drawn on the gradients' singular vectors, so only their length matters in
    the other dimensions, and its square is χ².
    """
    count, width = gradients.shape
    powers = np.linalg.svd(gradients.astype(np.float64), compute_uv=False) ** 2 / count
    random = generator(seed, "random directions")
    found = []
    for chunk in np.array_split(np.arange(_RANDOM_DIRECTIONS), _CHUNKS):
        squares = random.normal(size=(len(chunk), len(powers))) ** 2
        rest = random.chisquare(width - len(powers), len(chunk)) if width > len(powers) else 0
        found.append(np.sqrt(squares @ powers / (squares.sum(axis=1) + rest)))
    return np.concatenate(found)


def _candidates(rows: np.ndarray, limit: int, layer: str, seed: int) -> Concepts:
    """Clusters and then axes, less any that nearly repeats an earlier one."""
    centred = rows - rows.mean(axis=0, dtype=np.float64)
    left, spreads, axes = np.linalg.svd(centred, full_matrices=False)
    rounding = _ROUNDING_MARGIN * np.finfo(rows.dtype).eps * np.linalg.norm(rows)
    rank = int((spreads > rounding).sum())
    if not rank:
        raise ConceptLensError(
            f"At the layer {layer!r} the inputs do not differ, or too few do, so they point in no "
            "direction. Give more varied inputs, or choose another layer."
        )
    centres = _cluster_centres(left[:, :rank] * spreads[:rank], limit // 2, seed) @ axes[:rank]
    # An axis points to its longer tail, where the distinctive examples are.
    axes = (axes * np.where((left**3).sum(axis=0) < 0, -1, 1)[:, None])[:rank]
    kept: dict[str, np.ndarray] = {}
    for kind, directions in {"cluster": centres, "axis": axes[: limit - len(centres)]}.items():
        for number, direction in enumerate(directions, start=1):
            unit = direction / np.linalg.norm(direction)
            if all(abs(unit @ other) < DUPLICATE_COSINE for other in kept.values()):
                kept[f"{kind} {number}"] = unit
    return Concepts(np.array(list(kept.values())), names=list(kept), layer=layer)


def _cluster_centres(centred: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """The k-means centres that have a few members and lie off the mean, largest cluster first."""
    count = max(1, min(limit, len(centred) // _LEAST_IN_A_CLUSTER))
    fitted = clusters(centred, count, seed, starts=_STARTS, purpose="clusters")
    sizes = np.bincount(fitted.labels_, minlength=count)
    order = np.argsort(-sizes, kind="stable")
    centres: np.ndarray = fitted.cluster_centers_[order[sizes[order] >= _LEAST_IN_A_CLUSTER]]
    return centres[np.linalg.norm(centres, axis=1) > _AT_THE_MEAN * np.abs(centred).max()]


def _worth_showing(projections: np.ndarray) -> np.ndarray:
    """The examples that rank highest along a candidate, or along a blend of two."""
    blends = [
        share * first + (1 - share) * second
        for first, second in combinations(projections.T, 2)
        for share in (0.25, 0.5, 0.75)
    ]
    best = np.full(len(projections), np.inf)
    for weight, columns in ((_OWN_RANK_WEIGHT, list(projections.T)), (1.0, blends)):
        for column in columns:
            best = np.minimum(best, weight * np.argsort(np.argsort(-column, kind="stable")))
    return np.sort(np.argsort(best, kind="stable")[:_MOST_PREVIEWS])
