"""Completeness-aware discovery (Yeh et al., 2020).

Unit directions C, and a decoder g from their activations back to the layer, together minimise

    error of head(g(activations)) − λ₁·mean(each concept's top-K cosines) + λ₂·mean((CCᵀ − I)⁺).

There are no labels, so the error is against the model's own output.

Shapes: m inputs, p positions, d channels, k concepts.
"""

import math
from contextlib import suppress

import numpy as np
import torch
from torch.nn import functional

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt
from conceptlens.core.seeding import generator
from conceptlens.directions.completeness.decoder import Decoders, Moments
from conceptlens.discovery.methods import Dictionary
from conceptlens.discovery.methods.factors import DUPLICATE_COSINE, clusters
from conceptlens.discovery.pieces import pieces_of
from conceptlens.discovery.searched import SearchedLayer
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.network.training import train

# The cosine below which a part does not show a concept: β in the authors' code.
_THRESHOLD = 0.2
_TEXT_THRESHOLD = 0.3
_COHERENCE = 0.1  # λ₁ above, as in the authors' code.
_DISTINCTNESS = 0.1  # λ₂ above, likewise.
_INPUTS_FOR_A_NEIGHBOUR = 4  # K above is a quarter of the batch, likewise.
# The rest are training settings, chosen so that a fit takes seconds. They have no other source.
_CLUSTERED = 4096  # Parts, whose clusters are the first directions.
_RATE = 0.03
_BETAS = (0.9, 0.99)  # A short memory, for a short fit.
_STEPS = 300
_BATCH = 32
_COSTLY_STEPS = 50  # When the layers after this one are costly.
_COSTLY_BATCH = 8
_CONSTANT_SCORE = 1e-12  # A variance below this share of the mean square is float32's rounding.
_TINY = 1e-300  # With no gradient anywhere, all parts are drawn alike.
_COSTLY = (
    "The layers after this one are costly, so the concepts were fitted only briefly. "
    "A later layer gets a longer fit."
)


def completeness_aware(
    layer: SearchedLayer, rows: np.ndarray, *, count: int, seed: int
) -> Dictionary:
    """Directions whose activations suffice for the output, each near some patches or phrases."""
    pieces = pieces_of(layer, rows)
    random = generator(seed, "neighbours")
    owners = len(np.unique(pieces.owners))
    total = len(pieces.vectors)
    sampled = min(_BATCH, owners)  # Each step sees as many pieces as this many inputs have.
    neighbours = max(1, sampled // _INPUTS_FOR_A_NEIGHBOUR)
    steps = _STEPS if layer.has_cheap_head else _COSTLY_STEPS
    batch = min(_BATCH if layer.has_cheap_head else _COSTLY_BATCH, layer.head.batch_size)
    inputs = torch.from_numpy(rows)

    with layer.network.running(gradients=True):
        output = _Output(layer, inputs, batch)
        start = _start(layer, inputs, output.influence(seed), count, seed)
        bottleneck = _Bottleneck(layer, inputs, start, seed)

        def loss(places: torch.Tensor) -> torch.Tensor:
            drawn = pieces.vectors[random.choice(total, total * sampled // owners, replace=False)]
            error = output.error(bottleneck(inputs[places]), places)
            return error + regulariser(bottleneck.units(), drawn, neighbours)

        train(
            loss,
            bottleneck.optimizer(),
            examples=len(rows),
            epochs=math.ceil(steps / math.ceil(len(rows) / batch)),
            batch_size=batch,
            seed=seed,
            progress=layer.progress,
            description="Fitting concepts",
            anneal=True,
        )
    units = bottleneck.units().detach()
    repeats = torch.triu(units @ units.T > DUPLICATE_COSINE, diagonal=1).any(dim=0)
    if not layer.has_cheap_head:
        note_doubt(_COSTLY)
    return Dictionary(units[~repeats].double().numpy())


def concept_activations(parts: torch.Tensor, units: torch.Tensor, threshold: float) -> torch.Tensor:
    """``(m, p, k)``: the products of parts and concepts, or 0 where their cosine is too small.

    The gradient ignores the threshold, so that a concept can move towards what it misses. The
    paper also normalises over concepts, which leaves no gradient where only one fires.
    """
    products = parts @ units.T
    misses = products <= threshold * torch.linalg.vector_norm(parts, dim=2, keepdim=True)
    return products - products.detach() * misses


def regulariser(units: torch.Tensor, pieces: torch.Tensor, neighbours: int) -> torch.Tensor:
    """Low when each concept is close to its nearest ``pieces`` and unlike the other concepts.

    The paper's likeness is signed, which rewards a concept for being the opposite of the others.
    """
    cosines = functional.normalize(pieces, dim=1) @ units.T
    coherence = cosines.topk(neighbours, dim=0).values.mean()
    likeness = (units @ units.T - torch.eye(len(units))).relu().mean()
    return _DISTINCTNESS * likeness - _COHERENCE * coherence


def _start(
    layer: SearchedLayer, rows: torch.Tensor, influence: torch.Tensor, count: int, seed: int
) -> torch.Tensor:
    """Clusters of the parts that move the output. The fit seldom finds one that is far off."""
    chances = ((influence + _TINY) * layer.is_real[rows]).flatten().numpy()
    drawn = generator(seed, "start").choice(len(chances), _CLUSTERED, p=chances / chances.sum())
    inputs, positions = np.divmod(drawn, influence.shape[1])
    parts = functional.normalize(layer.values[rows[inputs], positions].float(), dim=1)
    centres = torch.from_numpy(clusters(parts.numpy(), count, seed).cluster_centers_)
    return functional.normalize(centres[centres.any(dim=1)], dim=1)


class _Bottleneck:
    """The layer, rebuilt from its concept activations alone."""

    def __init__(
        self, layer: SearchedLayer, rows: torch.Tensor, start: torch.Tensor, seed: int
    ) -> None:
        self._layer = layer
        self._directions = torch.nn.Parameter(start.clone())
        self._threshold = _TEXT_THRESHOLD if layer.kind == "text" else _THRESHOLD
        # Positions after the last real one, such as all but a class token, need no decoding.
        self._used = int(layer.is_real[rows].any(dim=0).nonzero().max()) + 1
        parts, is_real = layer.values[:, : self._used], layer.is_real[:, : self._used]
        activations = torch.zeros(*is_real.shape, len(start))
        for some in rows.split(_BATCH):
            activations[some] = concept_activations(parts[some].float(), start, self._threshold)
        seen = activations[rows][is_real[rows]]
        flags = is_real[..., None].float()
        self._mean = seen.mean(dim=0)
        self._scale = float(seen.std()) or 1.0
        moments = Moments.of((activations - self._mean) / self._scale * flags, parts, flags, rows)
        self._decoder = Decoders(torch.ones(1, len(start)), moments, seed=seed)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        parts, rest = self._layer.values[rows].float().tensor_split([self._used], dim=1)
        activations = concept_activations(parts, self.units(), self._threshold)
        decoded = self._decoder((activations - self._mean) / self._scale)[0]
        decoded = torch.where(self._layer.is_real[rows, : self._used, None], decoded, parts)
        return torch.cat([decoded, rest], dim=1)

    def units(self) -> torch.Tensor:
        return functional.normalize(self._directions, dim=1)

    def optimizer(self) -> torch.optim.Optimizer:
        # Adam moves every channel at once, and a direction has length 1.
        turning = {"params": [self._directions], "lr": _RATE / self._directions.shape[1] ** 0.5}
        decoding = {"params": list(self._decoder.parameters())}
        return torch.optim.Adam([turning, decoding], _RATE, betas=_BETAS)


class _Output:
    """What the concepts must recover for the inputs ``rows``."""

    def __init__(self, layer: SearchedLayer, rows: torch.Tensor, batch: int) -> None:
        self._layer, self._rows, self._batch = layer, rows, batch
        answers = [self._answers(layer.values[some], some) for some in rows.split(batch)]
        self._wanted = torch.cat(answers).detach()
        self._weights = _weights(self._wanted)

    def error(self, parts: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """The squared error when ``rows[places]`` have these parts, as a share of the variance."""
        errors = self._answers(parts, self._rows[places]) - self._wanted[places]
        return errors.square().mean(dim=0) @ self._weights

    def influence(self, seed: int) -> torch.Tensor:
        """``(rows, p)``: |part · gradient|, for a random mixture of each input's outputs."""
        random = generator(seed, "mixtures")
        found = []
        for some in self._rows.split(self._batch):
            parts = self._layer.values[some].requires_grad_()
            answers = self._answers(parts, some) * self._weights.sqrt()
            signs = torch.from_numpy(random.choice([-1.0, 1.0], answers.shape))
            (slopes,) = torch.autograd.grad(answers, parts, signs)
            found.append((slopes * parts.detach()).sum(dim=2).abs().double())
        return torch.cat(found)

    def _answers(self, parts: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """The target's score, followed by all the outputs if they are class scores."""

        def read(output: Output, count: int) -> torch.Tensor:
            columns = [self._layer.scorer(output, count)[:, None]]
            with suppress(ConceptLensError):
                columns.append(output_matrix(output, count).cpu().double())
            return torch.cat(columns, dim=1)

        answers: torch.Tensor = self._layer.output(parts, rows, read)
        return answers


def _weights(answers: torch.Tensor) -> torch.Tensor:
    """The target's score counts as much as all the outputs, among which it would be lost."""
    variances = answers.var(dim=0)
    if not variances[0] > _CONSTANT_SCORE * answers[:, 0].square().mean():
        raise ConceptLensError(
            "The score is the same for all inputs, so there is nothing for concepts to recover. "
            "Give inputs of several classes, or use another method."
        )
    weights = torch.full_like(variances, 0.5 / (float(variances[1:].sum()) or 1))
    weights[0] = 0.5 / variances[0]
    return weights
