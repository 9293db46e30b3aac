"""Interpretable basis decomposition (Zhou et al., 2018).

After a layer with a linear head the logit is Σₜ gₜ·aₜ + b, over positions t. The class's weight
vector is w = Σₜ gₜ, and the head reads position t with the share pₜ = gₜ·w / ‖w‖², which is 1/T
under average pooling. With w ≈ Σⱼ αⱼcⱼ, concept j contributes Σₜ pₜ αⱼ cⱼ·aₜ.
"""

import numpy as np
import torch
from scipy.optimize import nnls

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.seeding import generator
from conceptlens.directions.checks import concept_layer, note_overlap
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.importance.results.basis import BasisDecomposition
from conceptlens.directions.sets import open_inputs
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.hooks import no_gradient
from conceptlens.layers.split import SplitModel
from conceptlens.network.batches import leaves
from conceptlens.network.tasks import Target
from conceptlens.readers.bundle import Model

_MAPPED_INPUTS = 8  # Heat maps are stored with the result, so only a few inputs get them.
_LEAST_GAIN = 1e-10  # Of ‖w‖². Less is the rounding error of a float32 gradient.


@with_notes
def basis_decomposition(
    model: Model,
    inputs: Inputs,
    *,
    concepts: Concepts,
    target: Target | None = None,
    max_concepts: int = 7,
    approximate: bool = False,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> BasisDecomposition:
    """Write a class's weight vector as a few concepts with positive weights, plus a residual.

    The weight vector is the gradient of the logit at the concepts' layer, so any linear head will
    do. Concepts are added greedily, with a non-negative least-squares refit at each step. The other
    options are those of ``tcav``.

    Args:
        inputs: one input or a set, whose logits are split among the concepts. The first 8 get heat
            maps.
        max_concepts: the most concepts that get a weight.
        approximate: if the model is not linear after the layer, decompose the inputs' mean
            gradient instead of raising an error.

    Examples:
        >>> model = nn.Sequential(nn.Identity(), nn.Linear(3, 2, bias=False))
        >>> model[1].weight.data = torch.tensor([[0.0, 0.0, 0.0], [2.0, 1.0, 0.0]])
        >>> concepts = cl.Concepts(np.eye(3), names=["striped", "legs", "wheels"], layer="0")
        >>> result = cl.basis_decomposition(model, torch.ones(4, 3), concepts=concepts, target=1)
        >>> result.weights.round(3).tolist()
        [2.0, 1.0, 0.0]
        >>> result.shares.round(3).tolist()  # Of the squared length, 2² + 1².
        [0.8, 0.2, 0.0]
    """
    check_count("max_concepts", max_concepts)
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed)
    hooks = concept_layer(examples, concepts, independent=False)
    layer = SplitModel(
        hooks, examples, width=concepts.width, target=target, score="logit", progress=progress
    )
    vector, linear = _weight_vector(layer, seed)
    if not linear and not approximate:
        remedy = "Fit the concepts at the layer that feeds the final linear one"
        if layer.scorer.task.gives_probabilities:
            remedy = "Give the model without its final softmax"
        raise ConceptLensError(
            f"The model is not linear after the layer {layer.name!r}, so the class has no single "
            f"weight vector there. {remedy}, or decompose the mean gradient with approximate=True."
        )
    weights = sparse_non_negative(concepts.directions, vector, max_concepts)
    parts, logits, maps = _split_logits(layer, vector, concepts.directions * weights[:, None])
    biases = logits - parts.sum(axis=1)
    shown = range(min(len(examples), _MAPPED_INPUTS))
    if not linear:
        note_doubt(
            f"The model is not linear after {layer.name}, so the basis decomposes the inputs' "
            "mean gradient there. Whatever the gradient misses of a logit is counted as its bias."
        )
    elif np.ptp(biases) > layer.head.precision * np.abs(logits).max():
        note_doubt(
            f"Part of the logit bypasses {layer.name}, as through a skip connection. "
            "It is counted as the bias, which therefore differs between inputs."
        )
    note_overlap(concepts)
    tokens = {at: _tokens(examples, at) for at in maps}
    return BasisDecomposition(
        names=tuple(concepts.names),
        weights=weights,
        residual=vector - weights @ concepts.directions,
        shares=weights * (concepts.directions @ vector) / (vector @ vector) + 0.0,  # No -0.0.
        contributions=parts[:, :-1],
        residual_contributions=parts[:, -1],
        biases=biases,
        logits=logits,
        linear=linear,
        max_concepts=max_concepts,
        seed=seed,
        heat_maps=maps,
        previews={index: examples.preview(index) for index in shown},
        tokens={at: each for at, each in tokens.items() if len(each) == maps[at][0].size},
        layer=layer.name,
        **layer.scorer.about(),
    )


def sparse_non_negative(directions: np.ndarray, vector: np.ndarray, limit: int) -> np.ndarray:
    """Weights ``(k,)``, at most ``limit`` of them positive, that bring Σ αⱼcⱼ near ``vector``."""
    length = np.linalg.norm(vector)
    # The triangular factor keeps all inner products, in at most k + 1 dimensions.
    reduced = np.asarray(np.linalg.qr(np.vstack([directions, vector / length]).T, mode="r"))
    columns = reduced[:, :-1]
    wanted = reduced[:, -1]
    weights = np.zeros(len(directions))
    error = 1.0
    while np.count_nonzero(weights) < limit:
        chosen = np.flatnonzero(weights)
        helps = (wanted - columns @ weights) @ columns > 0
        trials = [[*chosen, k] for k in np.flatnonzero(helps & (weights == 0))]
        fits = [(nnls(columns[:, trial], wanted), trial) for trial in trials]
        if not fits:
            break
        (found, distance), trial = min(fits, key=lambda fit: fit[0][1])
        if error - distance**2 < _LEAST_GAIN:
            break
        weights[trial] = found
        error = distance**2
    return np.asarray(weights * length)


def _weight_vector(layer: SplitModel, seed: int) -> tuple[np.ndarray, bool]:
    """The mean of w over the inputs, and whether it is the same wherever it is taken."""
    first: torch.Tensor | None = None

    def work(values: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        nonlocal first
        points = values.double()
        _, slopes = layer.gradients(points, rows)
        vectors = slopes.sum(dim=1)
        if first is None:
            first = vectors[0]
        linear = _alike(vectors, first, layer)
        if linear and rows[0] == 0:
            linear = _holds_elsewhere(layer, points, slopes, rows, seed)
        return vectors.sum(dim=0, keepdim=True), torch.tensor([linear])

    sums, linear = layer.each_batch(work, "Finding the weights")
    vector = sums.sum(dim=0).numpy() / len(layer.values)
    if not vector.any():
        raise no_gradient(layer.hooks.layers[0])
    return vector, bool(linear.all())


def _holds_elsewhere(
    layer: SplitModel, points: torch.Tensor, slopes: torch.Tensor, rows: np.ndarray, seed: int
) -> bool:
    """Similar inputs may share one linear piece of a ReLU head, so try far from them as well."""
    noise = torch.from_numpy(generator(seed, "linearity").normal(size=points.shape))
    noise *= float(points.square().mean().sqrt()) or 1.0
    try:
        return all(_alike(layer.gradients(far, rows)[1], slopes, layer) for far in (noise, -noise))
    except ConceptLensError:  # A linear head takes any activation.
        return False


def _alike(found: torch.Tensor, expected: torch.Tensor, layer: SplitModel) -> bool:
    return bool((found - expected).abs().max() <= layer.head.precision * expected.abs().max())


def _split_logits(
    layer: SplitModel, vector: np.ndarray, weighted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
    """Contributions ``(n, k + 1)`` with the residual's last, the logits, and the heat maps."""
    whole = torch.from_numpy(vector)
    scaled = torch.from_numpy(weighted)
    maps = {}

    def work(values: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        points = values.double()
        logits, slopes = layer.gradients(points, rows)
        read = points * (slopes @ whole / (whole @ whole))[..., None]
        parts = read.sum(dim=1) @ scaled.T
        for own, at in enumerate(rows[rows < _MAPPED_INPUTS].tolist()):
            maps[at] = _heat_maps(layer, at, read[own], scaled, slopes[own] * points[own])
        rest = (slopes * points).sum(dim=(1, 2)) - parts.sum(dim=1)
        return torch.column_stack([parts, rest]), logits

    parts, logits = layer.each_batch(work, "Splitting the logits")
    with_positions = {at: each for at, each in maps.items() if each[0].size > 1}
    return parts.numpy() + 0.0, logits.numpy(), with_positions


def _heat_maps(
    layer: SplitModel, at: int, read: torch.Tensor, scaled: torch.Tensor, total: torch.Tensor
) -> np.ndarray:
    """``(k + 1, *positions)`` for one input, without its padding."""
    activation = layer.activation

    def over_positions(terms: torch.Tensor) -> torch.Tensor:
        return layer.as_layer(terms[None]).sum(dim=activation.channel_axis)[0]

    maps = torch.stack([over_positions(read * direction) for direction in scaled])
    maps = torch.cat([maps, (over_positions(total) - maps.sum(dim=0))[None]])
    if activation.is_real is not None and not activation.reads_padding:
        maps = maps[:, activation.is_real[at]]
    return maps.float().numpy()


def _tokens(inputs: Examples, at: int) -> tuple[str, ...]:
    tokenizer = inputs.network.bundle.tokenizer
    if inputs.kind not in ("text", "pair") or tokenizer is None:
        return ()
    texts = leaves(inputs[at])
    return tuple(tokenizer.convert_ids_to_tokens(tokenizer(*texts)["input_ids"]))
