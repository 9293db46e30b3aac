"""Reading a model's whitening layers, setting their statistics, and turning their axes."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.directions.sets import open_inputs
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import module_of
from conceptlens.layers.reader import LayerReader
from conceptlens.network.batches import in_order
from conceptlens.network.network import Network
from conceptlens.trainable.whitening.layer import ConceptWhitening, mix, moments, pool

_SETTLED = 1000  # As a count of batches: the next one must not displace measured statistics.
_TIE_BREAK = 1e-6  # A pull towards the present axes, too weak to matter unless there is a tie.


@with_notes
def align_whitening(
    model: nn.Module,
    *,
    concepts: Mapping[str, Inputs],
    tokenizer: Tokenizer | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> None:
    """Update the rotation of every whitening layer, so each axis is high on its concept's examples.

    Call it every few dozen steps of your own training loop. The examples can be in any form that
    ``tcav`` takes. They are whitened with the running statistics, because subtracting their own
    mean would remove the concept.

    Examples:
        The concept's examples are high in channel 1, so its axis turns to that channel.

        >>> model = nn.Sequential(cl.ConceptWhitening(2, concepts=["striped"]))
        >>> cl.align_whitening(model, concepts={"striped": torch.tensor([[0.0, 3], [0, 5]])})
        >>> [round(value) for value in model[0].rotation[0].tolist()]
        [0, 1]
    """
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    layers = whitening_layers(network)
    sets = concept_sets(network, layers, concepts, seed=0)
    for name in in_running_order(layers, next(iter(sets.values()))):
        align(name, layers[name], sets, progress)


def concept_sets(
    network: Network, layers: Mapping[str, ConceptWhitening], concepts: object, seed: int
) -> dict[str, Examples]:
    wanted = list(dict.fromkeys(name for layer in layers.values() for name in layer.concepts))
    if not wanted:
        raise ConceptLensError("No whitening layer has concepts. Build it with concepts=names.")
    if not isinstance(concepts, Mapping) or set(map(str, concepts)) != set(wanted):
        raise ConceptLensError(
            f"The model has axes for {', '.join(map(repr, wanted))}. "
            "Give concepts as a dictionary from exactly these names to their examples."
        )
    return {
        str(name): Examples(network, source, name=f"the concept {name!r}", seed=seed)
        for name, source in concepts.items()
    }


def measure(name: str, layer: ConceptWhitening, examples: Examples, progress: bool) -> None:
    """Set the layer's statistics to those of all the examples."""
    total = layer.running_mean.cpu().double(), layer.running_covariance.cpu().double()
    seen = 0

    def add(values: Tensor, is_real: Tensor | None) -> None:
        nonlocal total, seen
        if is_real is not None:
            values = values.movedim(1, -1)[is_real.to(values.device)]
        seen += values.numel()
        total = mix(total, moments(values.cpu().double()), values.numel() / seen)

    _read_reduced(examples, f"{name}._incoming", add, progress)
    layer.running_mean.copy_(total[0])
    layer.running_covariance.copy_(total[1])
    layer.num_batches_tracked.clamp_(min=_SETTLED)


def align(name: str, layer: ConceptWhitening, sets: Mapping[str, Examples], progress: bool) -> None:
    def gradient(axis: int, examples: Examples) -> Tensor:
        def summed(axes: Tensor, is_real: Tensor | None) -> Tensor:
            with torch.enable_grad():
                row = (torch.arange(layer.channels, device=axes.device) == axis).float()
                maps = axes.float().movedim(1, -1) @ row.requires_grad_()
                pooled = pool(maps[:, None], layer.pooling, is_real)
                return torch.autograd.grad(pooled.sum(), row)[0]

        parts = _read_reduced(examples, f"{name}.axes", summed, progress)
        return torch.stack([part for _, part in parts]).sum(dim=0) / len(examples)

    if layer.concepts:
        _rotate(layer, torch.stack([gradient(j, sets[c]) for j, c in enumerate(layer.concepts)]))


@torch.no_grad()
def _rotate(layer: ConceptWhitening, gradients: Tensor) -> None:
    """Update R, given the gradient ``(k, C)`` of each concept activation along the present axes.

    With gⱼ the gradients in the unrotated axes, the concepts' rows maximise Σⱼ rⱼ·gⱼ. This is a
    Procrustes problem, so one SVD solves it exactly. The other rows move as little as they can.
    """
    old = layer.rotation.cpu().double()
    count = len(gradients)
    targets = gradients.cpu().double() @ old
    # Concepts that cover all the data have dependent means; the tie goes to the present axes.
    left, _, right = torch.linalg.svd(targets + _TIE_BREAK * old[:count])
    rest = right[count:]
    near_left, _, near_right = torch.linalg.svd(old[count:] @ rest.T)
    rotation = torch.cat([left @ right[:count], near_left @ near_right @ rest])
    layer.rotation = rotation.to(layer.rotation)


@with_notes
def whitening_scores(
    model: nn.Module,
    inputs: Inputs,
    *,
    layer: str | None = None,
    tokenizer: Tokenizer | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """The concept activations in a whitening layer: one row per input, one column per concept.

    Args:
        layer: the whitening layer's name, if the model has several.

    Examples:
        A new layer has not been rotated yet, so its concepts are the first channels.

        >>> model = nn.Sequential(cl.ConceptWhitening(3, concepts=["striped", "legs"]))
        >>> cl.whitening_scores(model, torch.tensor([[1.0, 2, 3], [4, 5, 6]])).round(3)
           striped  legs
        0      1.0   2.0
        1      4.0   5.0
    """
    examples = open_inputs(model, inputs, tokenizer, batch_size, labelled=True)
    layers = whitening_layers(examples.network)
    names = [name for name in layers if layer is None or layer in (name, name.removesuffix(".0"))]
    if len(names) != 1:
        raise ConceptLensError(
            f"The whitening layers are {', '.join(map(repr, layers))}. Give one of them as layer."
        )
    chosen = layers[names[0]]

    def pooled(axes: Tensor, is_real: Tensor | None) -> Tensor:
        return pool(axes[:, : len(chosen.concepts)], chosen.pooling, is_real).cpu().double()

    activations = _read_reduced(examples, f"{names[0]}.axes", pooled, progress)
    return pd.DataFrame(in_order(activations).numpy(), columns=list(chosen.concepts))


def whitening_layers(network: Network) -> dict[str, ConceptWhitening]:
    modules = module_of(network).named_modules()
    layers = {name: each for name, each in modules if name and isinstance(each, ConceptWhitening)}
    if not layers:
        raise ConceptLensError(
            "There is no ConceptWhitening layer inside the model. "
            "Give the model that add_whitening returns, or wrap a lone layer in nn.Sequential."
        )
    return layers


def in_running_order(layers: Mapping[str, ConceptWhitening], examples: Examples) -> list[str]:
    """A change to one layer alters what the later ones see, so the earliest must go first."""
    hooks = HookedLayers(examples.network, [f"{name}.axes" for name in layers])
    return [name.removesuffix(".axes") for name in hooks.read(examples.first(), lambda _: None)]


def _read_reduced(
    examples: Examples, layer: str, reduce: Callable[[Tensor, Tensor | None], Any], progress: bool
) -> list[Any]:
    """``reduce`` of each batch's activations and real tokens, in evaluation mode."""
    reader = LayerReader(HookedLayers(examples.network, layer), progress=progress)
    return reader.reduced(examples, lambda read: reduce(read.values, read.is_real))
