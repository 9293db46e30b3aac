"""From the layer that a user names to one tensor of one call of one module."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.network.network import Network
from conceptlens.readers.inspection import comes_from, unwrapped

LayerSpec = str | torch.nn.Module
Layers = LayerSpec | Iterable[LayerSpec]

_WRAPPERS = re.compile(r"^(?:_orig_mod\.|module\.|base_model\.model\.)+|\._orig_mod\b")
_SPEC = re.compile(r"(?P<name>.*?)(?:@(?P<call>\d+))?(?:\[(?P<part>\d+)\])?", re.DOTALL)


@dataclass(frozen=True)
class Layer:
    """A place in a model, written ``path``, ``path@call``, ``path[part]`` or ``path@call[part]``.

    Attributes:
        name: the written form.
        call: which call of the module, from 0. None asks that there be only one.
        part: which tensor of its output, from 0, in depth-first order.
    """

    name: str
    module: torch.nn.Module
    call: int | None = None
    part: int = 0

    def select(self, output: Any) -> Any:
        """This layer's tensor, or packed sequence, within the module's output."""
        parts = tensors_in(output)
        if self.part >= len(parts):
            raise ConceptLensError(
                f"The layer {self.name!r} does not exist, as its module returns {len(parts)} "
                "floating-point tensors, counted from 0. Choose another tensor or layer."
            )
        return parts[self.part]


def module_of(network: Network) -> torch.nn.Module:
    """The network's module, for work that has to look inside it."""
    if comes_from(unwrapped(network.bundle.model), "keras"):
        raise ConceptLensError(
            "The layers of a Keras model cannot be read. With KERAS_BACKEND=torch, you can give a "
            "sequential model as torch.nn.Sequential(*model.layers). Otherwise use explain, which "
            "needs no layers."
        )
    if network.module is None:
        raise ConceptLensError(
            f"{network.bundle.name} is not a PyTorch module, so it has no layers to look into. "
            "Give the module itself, or use explain, which works on any model."
        )
    if isinstance(network.module, torch.jit.ScriptModule):
        raise ConceptLensError(
            "The layers of a TorchScript model cannot be read. Give the original PyTorch module."
        )
    if isinstance(network.module, torch.fx.GraphModule) and "train" in vars(network.module):
        raise ConceptLensError(
            "An exported program's module() is one flat graph, with no layers to read. "
            "Give torch.export.unflatten(program), or the original PyTorch module."
        )
    return network.module


def named_layers(network: Network) -> dict[str, torch.nn.Module]:
    """The modules inside the model, under the names that the user's own object gives them."""
    root = module_of(network)
    given = network.bundle.model
    outer = getattr(given, "_orig_mod", given) if isinstance(given, torch.nn.Module) else root
    inside = set(root.modules()) - {root}
    return {name: m for name, m in outer.named_modules(remove_duplicate=False) if m in inside}


def find_layers(network: Network, specs: Layers) -> list[Layer]:
    """Resolve one layer or several, each a name or a module."""
    alone = isinstance(specs, str | torch.nn.Module) or not isinstance(specs, Iterable)
    given: list[Any] = [specs] if alone else list(specs)  # type: ignore[arg-type]
    layers = [_resolve(network, spec) for spec in given]
    if not layers:
        raise ConceptLensError("The list of layers is empty. Name one, or leave the option out.")
    names = [layer.name for layer in layers]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise ConceptLensError(f"The layer {repeated[0]!r} is given twice. Give it once.")
    return layers


def tensors_in(output: Any) -> list[Any]:
    """The floating-point tensors and packed sequences in a module's output, depth first."""
    if isinstance(output, PackedSequence):
        return [output]
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() and output.ndim > 0 else []
    return [tensor for child in _children(output).values() for tensor in tensors_in(child)]


def swapped(output: Any, old: Any, new: Any) -> Any:
    """``output`` with ``new`` wherever it holds ``old``. The rest passes through."""
    if output is old:
        return new
    children = _children(output)
    changed = {}
    for key, child in children.items():
        after = swapped(child, old, new)
        if after is not child:
            changed[key] = after
    if not changed:
        return output
    if isinstance(output, tuple):
        items = (children | changed).values()
        return output._make(items) if hasattr(output, "_make") else type(output)(items)
    result = copy.copy(output)
    for key, value in changed.items():
        if isinstance(output, Mapping | list):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def _children(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return {}


def _resolve(network: Network, spec: object) -> Layer:
    root = module_of(network)
    modules = named_layers(network)
    if not modules:
        raise ConceptLensError(
            f"The model is a single {type(root).__name__}, with no layers inside it. "
            "Wrap it as torch.nn.Sequential(torch.nn.Identity(), model) to look at its input."
        )
    if isinstance(spec, torch.nn.Module):
        name = next((name for name, module in modules.items() if module is spec), None)
        if name is None:
            raise ConceptLensError(
                f"The {type(spec).__name__} given as a layer is not inside this model. "
                "Give one of the model's own modules, or its name."
            )
        return Layer(name, spec)
    written = str(spec)
    if written in modules:
        return Layer(written, modules[written])
    match = _SPEC.fullmatch(written)
    assert match is not None
    # A name holds with or without torch.compile, DataParallel and PEFT. The innermost module wins.
    bare = {_WRAPPERS.sub("", name): module for name, module in modules.items()}
    bare |= dict(list(unwrapped(root, adapters=True).named_modules())[1:])
    module = modules.get(match["name"], bare.get(_WRAPPERS.sub("", match["name"])))
    if module is None:
        raise ConceptLensError(
            f"The model has no layer {written!r}. {suggest(written, modules)} "
            "The command `conceptlens layers` lists them."
        )
    call = None if match["call"] is None else int(match["call"])
    return Layer(written, module, call, int(match["part"] or 0))
