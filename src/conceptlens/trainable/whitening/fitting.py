"""Putting whitening layers into a trained model, and training it around them."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count, cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from conceptlens.core.errors import ConceptLensError, check_count, suggest
from conceptlens.core.notes import with_notes
from conceptlens.core.seeding import generator
from conceptlens.directions.completeness.scoring import Answers, as_labels, model_answers
from conceptlens.directions.sets import open_inputs
from conceptlens.inputs.classes import classes_in_training
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.sets.labels import is_matrix
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.hooks import hooked
from conceptlens.layers.naming import Layer, Layers, find_layers, module_of
from conceptlens.network.batches import Batch, length
from conceptlens.network.modes import frozen
from conceptlens.network.network import Network
from conceptlens.network.outputs import output_matrix
from conceptlens.network.tasks import classifier_task
from conceptlens.network.training import train
from conceptlens.trainable.fitting import batches_at, check_positive
from conceptlens.trainable.padding import padding_of, unpadded
from conceptlens.trainable.whitening.alignment import (
    align,
    concept_sets,
    in_running_order,
    measure,
    whitening_layers,
)
from conceptlens.trainable.whitening.layer import ConceptWhitening, pool

_MOST_TO_ALIGN = 256  # Examples of each concept, in one update during training. It bounds the time.
_FLAT_AXIS = 1e-4  # An axis that varies less has no correlation, and would get a huge gradient.


def add_whitening(
    model: nn.Module,
    *,
    layers: Layers,
    concepts: Iterable[str],
    pooling: str = "max_pool",
) -> nn.Module:
    """A copy of ``model`` with ``ConceptWhitening`` in place of the batch norms ``layers``.

    Each new layer starts from its batch norm's statistics, scale and shift, so the copy predicts
    as ``model`` does until it is trained, by ``fit_whitening`` or by your own loop.

    Args:
        concepts: the names of the first axes, or a dictionary with those keys.
        pooling: as for ``ConceptWhitening``.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
        >>> whitened = cl.add_whitening(model, layers="1", concepts=["striped"])
        >>> type(whitened[1]).__name__
        'ConceptWhitening'
        >>> inputs = torch.randn(5, 3)
        >>> torch.allclose(whitened(inputs), model(inputs), atol=1e-4)
        True
    """
    network = Network(model)
    root = module_of(network)
    names = (concepts,) if isinstance(concepts, str) else tuple(concepts)
    replacements = {
        id(layer.module): _replacement(layer, root, names, pooling)
        for layer in find_layers(network, layers)
    }
    # As deepcopy's memo, they take effect wherever the model refers to the batch norm.
    return copy.deepcopy(root, replacements)


@torch.no_grad()
def _replacement(layer: Layer, root: nn.Module, names: tuple[str, ...], pooling: str) -> nn.Module:
    norm = layer.module
    if not isinstance(norm, _BatchNorm):
        norms = [name for name, each in root.named_modules() if isinstance(each, _BatchNorm)]
        remedy = "The model has none: put a ConceptWhitening layer into it by hand."
        raise ConceptLensError(
            f"The layer {layer.name!r} is a {type(norm).__name__}, not a batch norm. "
            + (suggest(layer.name, norms) if norms else remedy)
        )
    new = ConceptWhitening(norm.num_features, concepts=names, pooling=pooling, affine=norm.affine)
    like = next(iter(norm.state_dict().values()), None)
    if like is not None:
        new.to(like)
    if norm.running_mean is not None and norm.running_var is not None:
        new.running_mean.copy_(norm.running_mean)
        new.running_covariance.copy_((norm.running_var + norm.eps).diag())
    for name, parameter in new.named_parameters():
        parameter.copy_(getattr(norm, name)).requires_grad_(getattr(norm, name).requires_grad)
    if type(norm).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        return new.train(norm.training)
    if [name for name, _ in norm.named_children()] == ["drop", "act"]:  # timm's BatchNormAct2d.
        return nn.Sequential(new, *copy.deepcopy(list(norm.children()))).train(norm.training)
    raise ConceptLensError(
        f"The layer {layer.name!r} is a {type(norm).__name__}, which does more than batch norm. "
        "Put a ConceptWhitening layer in its place by hand."
    )


@with_notes
def fit_whitening(
    model: nn.Module,
    inputs: Inputs,
    labels: ArrayLike,
    *,
    concepts: Mapping[str, Inputs],
    epochs: int = 3,
    learning_rate: float = 1e-3,
    align_every: int = 30,
    concept_weight: float = 0.3,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int = 64,
    progress: bool = True,
) -> list[float]:
    """Train a classifier that has whitening layers, in place; return each epoch's mean loss.

    Adam minimises the cross-entropy and a concept loss, and the rotations are updated every
    ``align_every`` steps. Then the statistics and rotations are set from all the examples. To adapt
    to that last rotation, the weights after the last whitening layer train for half as many epochs
    again, on the cross-entropy alone. The model is left in evaluation mode.

    Args:
        labels: each input's class, by its position among the model's outputs or by name. For a
            multi-label model, a row of 0 and 1.
        concepts: from each concept's name to its examples.
        concept_weight: the weight of the concept loss, which is 1 − the correlation between an axis
            and its concept. It teaches the earlier layers to separate the concepts. The paper has
            no such loss, which corresponds to 0.

    Examples:
        The concept's examples are high in feature 2, so its axis comes to follow that feature.

        >>> model = nn.Sequential(cl.ConceptWhitening(3, concepts=["striped"]), nn.Linear(3, 2))
        >>> inputs = torch.randn(200, 3)
        >>> labels, striped = (inputs[:, 0] > 0).long(), inputs[inputs[:, 2] > 0.5]
        >>> losses = cl.fit_whitening(model, inputs, labels, concepts={"striped": striped})
        >>> axis = cl.whitening_scores(model, inputs)["striped"]
        >>> bool(np.corrcoef(axis, inputs[:, 2].numpy())[0, 1] > 0.9)
        True
    """
    check_count("epochs", epochs)
    check_count("align_every", align_every)
    check_count("batch_size", batch_size)
    check_positive("learning_rate", learning_rate)
    if concept_weight != 0:
        check_positive("concept_weight", concept_weight)
    classes = None if is_matrix(labels) else labels
    examples = open_inputs(
        model, inputs, tokenizer, batch_size, seed, labelled=True, labels=classes
    )
    network = examples.network
    module, layers = module_of(network), whitening_layers(network)
    answers = _answers(examples, labels)
    sets = concept_sets(network, layers, concepts, seed)
    layers = {name: layers[name] for name in in_running_order(layers, examples)}
    random = generator(seed, "concept examples")
    steps = count(1)
    turns = cycle(sets)
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    if not weights:
        raise ConceptLensError("All the model's weights are frozen. Call requires_grad_() on it.")

    def matrix(batch: Batch) -> Tensor:
        return answers.task.matrix(network(batch), length(batch))

    def loss(rows: Tensor) -> Tensor:
        if module.training and next(steps) % align_every == 0:
            drawn = {name: _sample(each, random) for name, each in sets.items()}
            for name, layer in layers.items():
                align(name, layer, drawn, progress=False)
        batches = batches_at(examples, rows)
        outputs = torch.cat([unpadded(network, batch, matrix) for batch in batches])
        error = answers.losses(outputs, rows)
        if not (module.training and concept_weight):
            return error
        concept = next(turns)
        half = math.ceil(len(rows) / 2)
        members = random.integers(len(sets[concept]), size=half)
        batches = batches_at(sets[concept], members) + batches_at(examples, rows[:half])
        return error + concept_weight * _misalignment(network, layers, concept, batches)

    def settle() -> None:
        for name, layer in layers.items():
            measure(name, layer, examples, progress)
            align(name, layer, sets, progress)

    run = partial(
        train,
        loss,
        examples=len(examples),
        batch_size=batch_size,
        seed=seed,
        progress=progress,
        anneal=True,
    )
    settle()
    module.train()
    try:
        history = run(torch.optim.Adam(weights, learning_rate), epochs=epochs)
    finally:
        module.eval()
    settle()
    with _earlier_frozen(weights, layers, examples) as later:
        if later:
            history += run(torch.optim.Adam(later, learning_rate), epochs=math.ceil(epochs / 2))
    return history


@contextmanager
def _earlier_frozen(
    weights: list[nn.Parameter], layers: Mapping[str, ConceptWhitening], examples: Examples
) -> Iterator[list[nn.Parameter]]:
    """Freeze the weights on which any axis depends, and yield the others."""
    sums: list[Tensor] = []
    hooks = [(each.axes, lambda _, __, axes: sums.append(axes.sum())) for each in layers.values()]
    with hooked(module_of(examples.network), hooks), torch.enable_grad():
        examples.network(examples.first())
    reached = [each for each in sums if each.requires_grad]
    gradients = torch.autograd.grad(reached, weights, allow_unused=True) if reached else ()
    pairs = zip(weights, gradients, strict=False)
    with frozen(weight for weight, gradient in pairs if gradient is not None):
        yield [weight for weight in weights if weight.requires_grad]


def _sample(examples: Examples, random: np.random.Generator) -> Examples:
    if len(examples) <= _MOST_TO_ALIGN:
        return examples
    rows = random.choice(len(examples), _MOST_TO_ALIGN, replace=False).tolist()
    return Examples(examples.network, [examples[row] for row in rows], name=examples.name)


def _misalignment(
    network: Network, layers: Mapping[str, ConceptWhitening], concept: str, batches: list[Batch]
) -> Tensor:
    """1 − the correlation of the concept's axis with being in the first half of the examples.

    It runs in evaluation mode, so the concept's examples stay out of all statistics. Those are then
    constants, but a correlation gains nothing from shifting or stretching the axis.
    """
    owners = [layer for layer in layers.values() if concept in layer.concepts]
    found: dict[nn.Module, Tensor] = {}

    def keep(layer: ConceptWhitening, module: nn.Module, arguments: Any, axes: Tensor) -> None:
        found[layer] = axes[:, [layer.concepts.index(concept)]].float()

    def along_axis(batch: Batch) -> Tensor:
        network(batch)
        padding = padding_of(module_of(network), batch)
        is_real = None if padding is None else ~padding
        return torch.cat([pool(found[layer], layer.pooling, is_real) for layer in owners], dim=1)

    hooks = [(layer.axes, partial(keep, layer)) for layer in owners]
    with network.running(), torch.enable_grad(), hooked(module_of(network), hooks):
        activations = torch.cat([unpadded(network, batch, along_axis) for batch in batches]).T
    signs = activations.new_tensor([1, -1]).repeat_interleave(activations.shape[1] // 2)
    centred = activations - activations.mean(dim=1, keepdim=True)
    return 1 - nn.functional.cosine_similarity(centred, signs[None], eps=_FLAT_AXIS).mean()


def _answers(examples: Examples, labels: Any) -> Answers:
    network = examples.network
    with network.running():
        outputs = output_matrix(network(examples.first()), 1).cpu()
    if is_matrix(labels):
        return model_answers(network, outputs, as_labels(labels, len(examples)), None)
    task = classifier_task(network, outputs, multi_label=False)
    return Answers(task, torch.from_numpy(classes_in_training(examples, task).indices)[:, None])
