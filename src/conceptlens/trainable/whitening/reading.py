"""Finding a model's whitening layers, and reading their axes."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
from torch import Tensor, nn

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import module_of
from conceptlens.layers.pooled import read_each
from conceptlens.network.batches import in_order
from conceptlens.network.network import Network
from conceptlens.trainable.whitening.layer import ConceptWhitening, pool


@with_notes
def whitening_scores(
    model: nn.Module,
    inputs: Any,
    *,
    layer: str | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Each input's score on each concept's axis. Name the ``layer`` if the model has several."""
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    layers = whitening_layers(network)
    names = [name for name in layers if layer is None or layer in (name, name.removesuffix(".0"))]
    if len(names) != 1:
        raise ConceptLensError(
            f"The whitening layers are {', '.join(map(repr, layers))}. Give one of them as layer."
        )
    chosen = layers[names[0]]
    scores = read_reduced(
        Examples(network, inputs, name="the inputs", labelled=True),
        f"{names[0]}.axes",
        lambda axes: pool(axes[:, : len(chosen.concepts)], chosen.pooling).cpu().double(),
        progress,
    )
    return pd.DataFrame(in_order(scores).numpy(), columns=list(chosen.concepts))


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
    network, order = examples.network, []
    hooks = HookedLayers(network, [f"{name}.axes" for name in layers])
    with network.running():
        hooks.run(examples.first(), lambda layer, _: order.append(layer.name))
    return [name.removesuffix(".axes") for name in order]


def read_reduced(
    examples: Examples, layer: str, reduce: Callable[[Tensor], Any], progress: bool
) -> list[Any]:
    """``reduce`` of each batch's activations, in evaluation mode."""
    hooks = HookedLayers(examples.network, layer)
    return read_each(hooks, examples, lambda read: reduce(read.values), progress=progress)
