"""Integrated conceptual sensitivity (Schrouff et al., 2021).

For an activation a, a baseline b, a unit direction c and the score h,

    ICS = ((a − b)·c) ∫₀¹ ∇h(b + α(a − b))·c dα.

A direction over channels has such a term at each position, and they are summed.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import with_notes
from conceptlens.directions.checks import concept_layer, note_overlap, pooled_rows
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.importance.results.integrated import IntegratedSensitivity
from conceptlens.directions.sets import beside, open_inputs
from conceptlens.directions.tcav.span import products
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers import ENDS
from conceptlens.layers.split import SplitModel
from conceptlens.network.tasks import Score, Target, check_score
from conceptlens.readers.bundle import Model

_WORST_QUADRATURE = 0.05  # Of the change in score, as Sundararajan et al. (2017) advise.
_MOST_STEPS = 1600  # Five doublings of the default. A score that needs more has a jump.


@with_notes
def integrated_sensitivity(
    model: Model,
    inputs: Inputs,
    *,
    concepts: Concepts,
    reference: Inputs | None = None,
    shift: ArrayLike | None = None,
    baseline: Inputs | None = None,
    baseline_activations: ArrayLike | None = None,
    steps: int = 50,
    target: Target | None = None,
    score: Score = "logit",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> IntegratedSensitivity:
    """Measure how much of each input's score is due to each concept, by integrated gradients.

    The integral runs from a baseline b to the layer's activation a. By default b is a with the
    concept at its level in the concepts' ``reference_mean``. If they have none, its direction c is
    projected out, b = a − (a·c)c. To choose another baseline, give one of ``reference``, ``shift``,
    ``baseline`` and ``baseline_activations``. The other options are those of ``tcav``.

    Args:
        inputs: a set of examples, or one image, sentence or vector.
        reference: ordinary examples. A concept is set to its mean over them.
        shift: λ in b = a − λc; one number, or one for each concept.
        baseline: an input, such as a black image, or several, whose activations are averaged.
        baseline_activations: b itself: a number, a value for each channel, or the layer's values.
        steps: the least number of Gauss–Legendre points, for ``baseline`` and
            ``baseline_activations``. It doubles until the integral is accurate. The other baselines
            need none: the integral is exactly the score at a minus that at b.

    Examples:
        In a linear model, each concept's part is its weight times its activation.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2, bias=False))
        >>> model[1].weight.data = torch.tensor([[0.0, 0.0], [2.0, -1.0]])
        >>> concepts = cl.Concepts(np.eye(2), names=["striped", "wheels"], layer="0")
        >>> inputs = torch.tensor([[3.0, 4.0]])
        >>> result = cl.integrated_sensitivity(model, inputs, concepts=concepts, target=1)
        >>> result.values.round(3).tolist()
        [6.0, -4.0]
    """
    check_score(score)
    check_count("steps", steps)
    kind = _kind(
        reference=reference,
        shift=shift,
        baseline=baseline,
        baseline_activations=baseline_activations,
    )
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed)
    hooks = concept_layer(examples, concepts, independent=False)
    shifts = None if shift is None else _shifts(shift, len(concepts))
    others = None
    if baseline is not None:
        others = beside(examples, baseline, "the baseline", seed)
    elif reference is not None:
        others = beside(examples, reference, "the reference", seed)
    layer = SplitModel(
        hooks, examples, width=concepts.width, target=target, score=score, progress=progress
    )
    note_overlap(concepts)
    directions = torch.tensor(concepts.directions)
    starts = None
    if kind in ("inputs", "activations"):
        given = baseline_activations if others is None else _mean_of(others, layer, concepts)
        start = _as_baseline(given, layer)
        (local, scores, starts), steps = _accurate_integral(layer, directions, start, steps)
        levels = _mean_along(start, layer, concepts)
    else:
        levels = np.zeros(len(concepts))
        if others is not None:
            rows = pooled_rows(others, concepts, progress=progress)
            levels = products(rows, concepts.directions).mean(axis=0)
        elif kind == "projection" and concepts.reference_mean is not None:
            kind = "reference"
            levels = concepts.directions @ concepts.reference_mean
        local, scores = _remove_each(layer, directions, levels, shifts)
    return IntegratedSensitivity(
        names=tuple(concepts.names),
        layer=layer.name,
        local=local,
        scores=scores,
        baseline=kind,
        baseline_scores=starts,
        shifts=shifts,
        steps=None if starts is None else steps,
        amounts=_mean_along(layer.values, layer, concepts) - levels if shifts is None else None,
        seed=seed,
        **layer.scorer.about(),
    )


def _kind(**options: object) -> str:
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise ConceptLensError(f"{given[0]} and {given[1]} each choose a baseline. Give only one.")
    if isinstance(options["baseline"], int | float):
        raise ConceptLensError(
            "baseline is a number. Give it an input, such as torch.zeros_like(x), "
            "or give the number as baseline_activations."
        )
    kinds = {"baseline": "inputs", "baseline_activations": "activations"}
    return kinds.get(given[0], given[0]) if given else "projection"


def _shifts(shift: ArrayLike, count: int) -> np.ndarray:
    shifts = finite_numbers("shift", shift)
    if shifts.shape not in ((), (count,)):
        raise ConceptLensError(
            f"shift has shape {shifts.shape}. "
            f"Give one number, or one for each of the {count} concepts."
        )
    return np.full(count, shifts)


def _mean_of(examples: Examples, layer: SplitModel, concepts: Concepts) -> torch.Tensor:
    """Position by position, or by channel for sentences, whose positions do not correspond."""
    activation = layer.reader.activations(examples, pooled=False).tensors[layer.name]
    is_text = examples.kind in ("text", "pair", "tokens") or activation.is_real is not None
    pooling = concepts.pooling if concepts.pooling in ENDS else "mean"
    return (activation.rows(pooling) if is_text else activation.values).mean(dim=0)


def _mean_along(values: torch.Tensor, layer: SplitModel, concepts: Concepts) -> np.ndarray:
    """``(k,)``: the mean product of ``(n, T, d)`` with each direction, where the concepts lie."""
    read = layer.activation.read_by(concepts.pooling) if concepts.pooling in ENDS else layer.is_real
    total = sum(each[where].double().sum(dim=0) for each, where in zip(values, read, strict=True))
    return np.asarray(concepts.directions @ (total / read.sum()).numpy())


def _as_baseline(given: object, layer: SplitModel) -> torch.Tensor:
    """``(n, T, d)``, as a view where all the inputs share it."""
    values = layer.activation.values
    axis = layer.activation.channel_axis
    start = torch.from_numpy(finite_numbers("baseline_activations", given))
    one = values[:1]
    if start.shape in ((), one.shape, one.shape[1:]):
        start = start.expand(one.shape)
    elif start.shape == (one[0].numel(),):
        start = start.reshape(one.shape)
    elif start.shape == (one.shape[axis],):
        start = start.expand(one.movedim(axis, -1).shape).movedim(-1, axis)
    elif start.shape != values.shape:
        raise ConceptLensError(
            f"The baseline's activation has shape {tuple(start.shape)}, but the inputs have "
            f"{tuple(one.shape[1:])} at the layer {layer.name!r}. "
            "Give a baseline of the inputs' size."
        )
    by_position, _ = replace(layer.activation, values=start).by_position(layer.pooling)
    return by_position.expand(len(values), -1, -1)


def _remove_each(
    layer: SplitModel, directions: torch.Tensor, levels: np.ndarray, shifts: np.ndarray | None
) -> list[np.ndarray]:
    """h(a) − h(b) for each concept's own baseline, and h(a)."""

    @torch.no_grad()
    def work(values: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        points = values.double()
        scores = layer.scores(points, rows)
        without = []
        for k, direction in enumerate(directions):
            moved = points @ direction[:, None] - levels[k] if shifts is None else shifts[k]
            without.append(layer.scores(points - direction * moved, rows))
        return scores[:, None] - torch.stack(without, dim=1), scores

    return [each.numpy() for each in layer.each_batch(work, "Removing each concept")]


def _accurate_integral(
    layer: SplitModel, directions: torch.Tensor, start: torch.Tensor, steps: int
) -> tuple[list[np.ndarray], int]:
    """ICS, h(a) and h(b), and the steps with which the whole integral came to h(a) − h(b)."""
    while True:
        local, scores, starts, totals = _integrate(layer, directions, start, steps)
        change = np.abs(scores - starts).mean()
        error = np.abs(scores - starts - totals).mean()
        if error <= max(_WORST_QUADRATURE * change, layer.head.precision * np.abs(scores).mean()):
            return [local, scores, starts], steps
        if steps >= _MOST_STEPS:
            raise ConceptLensError(
                f"The score changes by {change:.3g} on average, and even with {steps:,} steps the "
                f"integral of its gradient misses that by {error:.3g}. The model may jump or be "
                "random after the layer. Use reference=, which needs no integral, or a later layer."
            )
        steps *= 2


def _integrate(
    layer: SplitModel, directions: torch.Tensor, start: torch.Tensor, steps: int
) -> list[np.ndarray]:
    """ICS, h(a), h(b), and the integral over all directions."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    columns = directions.T

    def work(values: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        points = values.double()
        begin = start[rows]
        path = points - begin
        mean = torch.zeros_like(points)
        for node, weight in zip((nodes + 1) / 2, weights / 2, strict=True):
            mean += layer.gradients(begin + path * node, rows)[1] * weight
        local = ((path @ columns) * (mean @ columns)).sum(dim=1)
        ends = [layer.scores(end, rows) for end in (points, begin)]
        return local, *ends, (path * mean).sum(dim=(1, 2))

    return [each.numpy() for each in layer.each_batch(work, "Integrating")]
