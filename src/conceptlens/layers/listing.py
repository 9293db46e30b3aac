"""A model's layers as rows, for a person who has to choose among them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from PIL import Image

from conceptlens.core.errors import ConceptLensError
from conceptlens.layers.calls import Call, default_layers, trace
from conceptlens.layers.naming import module_of
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.readers.images import picture_to_input
from conceptlens.readers.inspection import first_with_weights

Row = dict[str, Any]

_ROWS_ON_A_SCREEN = 60


def list_layers(network: Network, one: Batch | None = None) -> list[Row]:
    """``layer``, ``type``, ``depth``, ``shape`` and ``default`` for each tensor of each call.

    Shapes are those for a batch of one example. If none is given and none can be made up, the
    modules are listed as they are defined, without shapes.
    """
    root = module_of(network)
    if one is not None:
        return _traced(network, one)
    for guess in _made_up_inputs(network, root):
        with suppress(ConceptLensError):
            return _traced(network, guess)
    modules = [(name, module) for name, module in root.named_modules() if name]
    return [_row(name, module, name.count("."), None, False) for name, module in modules]


def outline(rows: list[Row]) -> list[Row]:
    """As many levels as fit a screen, and at least those down to the default layers."""
    depth = max((row["depth"] for row in rows if row["default"]), default=0)
    while depth < len(rows) and sum(row["depth"] <= depth + 1 for row in rows) <= _ROWS_ON_A_SCREEN:
        depth += 1
    return [row for row in rows if row["depth"] <= depth]


def _traced(network: Network, one: Batch) -> list[Row]:
    tree = trace(network, one)
    defaults: list[str] = []
    with suppress(ConceptLensError):
        defaults = default_layers(network, one, tree)
    return [
        _row(name, call.module, depth, shape, name in defaults)
        for depth, call in tree.walk()
        for name, shape in _tensors(call)
    ]


def _tensors(call: Call) -> list[tuple[str, tuple[int, ...]]]:
    return [(f"{call.name}[{k}]" if k else call.name, shape) for k, shape in enumerate(call.shapes)]


def _row(
    name: str, module: torch.nn.Module, depth: int, shape: tuple[int, ...] | None, default: bool
) -> Row:
    kind = type(module).__name__
    return {"layer": name, "type": kind, "depth": depth, "shape": shape, "default": default}


def _made_up_inputs(network: Network, root: torch.nn.Module) -> Iterator[Batch]:
    """Only inputs whose size the model itself states, so that no shape is a guess."""
    if network.bundle.tokenizer is not None:
        yield ["An example of a sentence."]
    if network.bundle.preprocess is not None:
        yield picture_to_input(network.bundle, Image.new("RGB", (224, 224), "grey"))[None]
    first = first_with_weights(root)
    if isinstance(first, torch.nn.Linear):
        yield torch.ones(1, first.in_features)
