"""The layers that one pass goes through: listed for a person, and a default choice among them."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch.nn.utils.rnn import PackedSequence

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers, hooked
from conceptlens.layers.naming import LayerSpec, module_of, named_layers, tensors_in
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.readers.images import picture_to_input
from conceptlens.readers.inspection import first_with_weights

Row = dict[str, Any]

# A judgement: concepts form late in a network, and three layers show whether a finding holds.
_DEPTHS = (0.5, 0.75, 1.0)
_ROWS_ON_A_SCREEN = 60  # Of a tall terminal.
_PICTURE_SIZE = (224, 224)  # Any would do, as the model's own preprocessing is applied to it.


@dataclass(eq=False)
class Call:
    """One call of a module, with the shapes that it returned and the calls that it made."""

    name: str
    module: torch.nn.Module
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)

    def walk(self, depth: int = 0) -> list[tuple[int, "Call"]]:
        """The calls within this one, in the order in which they began, each with its depth."""
        found = []
        for call in self.children:
            found.append((depth, call))
            found.extend(call.walk(depth + 1))
        return found

    @property
    def size(self) -> int:
        return sum(call.size for call in self.children) or 1

    @property
    def has_weights(self) -> bool:
        return any(weight.ndim > 1 for weight in self.module.parameters())


def trace(network: Network, batch: Batch) -> Call:
    """Run one batch, and return the tree of calls under names that ``find_layers`` accepts."""
    root = module_of(network)
    names = {module: name for name, module in reversed(named_layers(network).items())}
    stack = [Call("", root)]

    def enter(module: torch.nn.Module, arguments: Any) -> None:
        stack.append(Call(names[module], module))
        stack[-2].children.append(stack[-1])

    def leave(module: torch.nn.Module, arguments: Any, output: Any) -> None:
        parts = [p.data if isinstance(p, PackedSequence) else p for p in tensors_in(output)]
        stack.pop().shapes = [tuple(part.shape) for part in parts]

    with network.running(), hooked(root, [(m, leave) for m in names], [(m, enter) for m in names]):
        network(batch)
    calls = [call for _, call in stack[0].walk()]
    totals = Counter(call.module for call in calls)
    seen: Counter[torch.nn.Module] = Counter()
    for call in calls:
        if totals[call.module] > 1:
            call.name += f"@{seen[call.module]}"
        seen[call.module] += 1
    return stack[0]


def default_layers(network: Network, one: Batch, tree: Call | None = None) -> list[str]:
    """Up to three layers, from the middle of the model to its last hidden stage."""
    tree = tree or trace(network, one)
    stages = [stage for stage in _stages(tree, tree.size) if stage.shapes]
    weighted = [index for index, stage in enumerate(stages) if stage.has_weights]
    hidden = stages[: weighted[-1]] if weighted else stages[:-1]
    blocks = [stage for stage in hidden if stage.children and stage.has_weights]
    # Blocks serve only if there are several, and they make up half of the model.
    if len(blocks) < 2 or 2 * sum(block.size for block in blocks) < tree.size:
        blocks = _ends_of_steps(hidden)
    if not blocks:
        raise ConceptLensError("The model has no hidden layer to choose by default. Name a layer.")
    chosen = dict.fromkeys(blocks[math.ceil(depth * len(blocks)) - 1] for depth in _DEPTHS)
    return [_used_part(network, one, call) for call in chosen]


def one_layer(examples: Examples, layer: LayerSpec | None) -> HookedLayers:
    """The layer that the user names, or else the last hidden stage."""
    network = examples.network
    return HookedLayers(
        network, default_layers(network, examples.first())[-1] if layer is None else layer
    )


def _stages(call: Call, total: int) -> list[Call]:
    """The model as a chain, in which any call that makes over half of it is opened up."""
    if not call.children or 2 * call.size <= total:
        return [call]
    return [stage for child in call.children for stage in _stages(child, total)]


def _ends_of_steps(stages: list[Call]) -> list[Call]:
    """For each stage with weights, the activation function that follows it, or else itself."""
    ends: list[Call] = []
    for stage in stages:
        if stage.has_weights:
            ends.append(stage)
        elif type(stage.module).__module__ == torch.nn.ReLU.__module__:
            ends[-1:] = [stage]
    return ends or stages[-1:]


def _used_part(network: Network, one: Batch, call: Call) -> str:
    """A recurrent layer's outputs, or its final state if the model reads only that."""
    if not isinstance(call.module, torch.nn.RNNBase):
        return call.name

    def first_value(output: Any) -> torch.Tensor:
        return tensors_in(output)[0].flatten()[:1]

    with network.running(gradients=True):
        gradients = HookedLayers(network, call.name).gradients(one, first_value)
    return call.name if gradients[call.name].values.any() else f"{call.name}[1]"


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
    rows = []
    for depth, call in tree.walk():
        for part, shape in enumerate(call.shapes):
            name = f"{call.name}[{part}]" if part else call.name
            rows.append(_row(name, call.module, depth, shape, name in defaults))
    return rows


def _row(
    name: str, module: torch.nn.Module, depth: int, shape: tuple[int, ...] | None, default: bool
) -> Row:
    kind = type(module).__name__
    return {"layer": name, "type": kind, "depth": depth, "shape": shape, "default": default}


def _made_up_inputs(network: Network, root: torch.nn.Module) -> Iterator[Batch]:
    """Only inputs whose size the model itself states, so that no shape is a guess."""
    if network.takes_text:
        yield ["An example of a sentence."]
    if network.bundle.preprocess is not None:
        yield picture_to_input(network.bundle, Image.new("RGB", _PICTURE_SIZE, "grey"))[None]
    first = first_with_weights(root)
    if isinstance(first, torch.nn.Linear):
        yield torch.ones(1, first.in_features)
