"""A fingerprint of the weights up to a layer, by which directions notice other weights.

It has a row for each tensor: a count sketch (Charikar et al., 2002) of a sample of its values, and
their norm. Sketches lie about as far apart as their samples do, so rounding is told from training.
Names and order play no part, since wrappers change them. A last column is 1 if the tensor lay idle,
as a training-only head does. An idle tensor may change, come or go, unless the other model uses it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers, hooked
from conceptlens.layers.naming import module_of

# Stored fingerprints rest on these four numbers, so none may change.
_SAMPLED = 2**15  # About this many values of a tensor, so that a large model takes little time.
_BUCKETS = 16  # A sketch then keeps distances to about a fifth.
# The sign at place i is the parity of i² × factor, modulo the largest prime under 2¹⁶. No random
# generator is used, as its stream could change.
_SIGN_FACTOR = 40503
_SIGN_MODULUS = 65521

# Of a tensor's norm. bfloat16 rounds a value by at most 0.004 of itself, and on average by 0.0015.
_ROUNDING = 0.006
_SMALLEST = 2e-5  # Below this, float16 rounds by a fixed amount.
_NO_CHANGE = 1e-5  # Of an output. A new DoRA adapter rescales by 1, up to float32 rounding.


def fingerprint(hooks: HookedLayers, examples: Examples, layer: str) -> np.ndarray:
    """Float32 ``(tensors, 18)``. One example's pass shows which weights precede each layer."""
    plans = hooks.network.plans
    if ("fingerprint", layer) not in plans:
        for name, found in _of_each_layer(hooks, examples).items():
            plans["fingerprint", name] = found
    return np.asarray(plans["fingerprint", layer])


def _of_each_layer(hooks: HookedLayers, examples: Examples) -> dict[str, np.ndarray]:
    network = hooks.network
    root = module_of(network)
    one = network.prepare(examples.first())
    weights = _weights(root)
    uses = _FirstUses(weights)
    adapters = _IdleAdapters(root)
    used_before: dict[str, int] = {}
    with network.running(), hooked(root, adapters.hooks), uses:
        hooks.run(one, lambda tensor: used_before.update({tensor.layer: len(uses.order)}))
    without_effect = adapters.weights()
    rows = []
    place = 0
    for weight in weights:
        # One that this example did not use, such as an expert's, goes with the one before it.
        place = uses.order.get(id(weight), place)
        if place < max(used_before.values()):
            is_idle = id(weight) not in uses.order or id(weight) in without_effect
            rows.append((place, np.append(_sketch(weight), is_idle)))
    found = {}
    for name, count in used_before.items():
        earlier = np.array([row for place, row in rows if place < count], np.float32)
        found[name] = earlier.reshape(-1, _BUCKETS + 2)
    return found


def same_weights(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether each model has every tensor that the other uses, up to a change of dtype."""
    return _has_used(first, second) and _has_used(second, first)


def _has_used(holder: np.ndarray, user: np.ndarray) -> bool:
    # Stored fingerprints may lack the last column, and then all their tensors count as used.
    used = user[~user[:, _BUCKETS + 1 :].any(axis=1), : _BUCKETS + 1]
    distances, _ = KDTree(holder[:, : _BUCKETS + 1]).query(used)
    return bool((distances <= _ROUNDING * used[:, _BUCKETS]).all())


class _IdleAdapters:
    """Finds the PEFT adapters that return what the layer within them does, as new ones do."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._idle: set[Any] = {each for each in root.modules() if "base_layer" in each._modules}
        self.hooks = [(adapter, self._compare) for adapter in self._idle]

    def weights(self) -> set[int]:
        """The ids of their own tensors. Call it after a pass with ``hooks``."""
        own = {id(each) for adapter in self._idle for each in _weights(adapter)}
        return own - {id(each) for adapter in self._idle for each in _weights(adapter.base_layer)}

    def _compare(self, adapter: Any, arguments: tuple[Any, ...], output: Any) -> None:
        if len(arguments) == 1 and torch.is_tensor(output):
            plain = adapter.base_layer.forward(*arguments).float()
            if (output.float() - plain).norm() <= _NO_CHANGE * plain.norm():
                return
        self._idle.discard(adapter)


class _FirstUses(TorchFunctionMode):
    """Numbers some tensors in the order in which they first enter a computation."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._watched = set(map(id, tensors))
        self.order: dict[int, int] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) or type(result) is tuple:  # Not a shape or a dtype.
            for key in map(id, pytree.tree_leaves((args, kwargs))):
                if key in self._watched:
                    self.order.setdefault(key, len(self.order))
        return result


def _weights(root: torch.nn.Module) -> list[torch.Tensor]:
    """What a checkpoint would hold, less counters."""
    distinct = {
        id(each): each
        for each in root.state_dict(keep_vars=True).values()
        if isinstance(each, torch.Tensor) and each.layout == torch.strided and not each.is_meta
        if each.is_floating_point() or isinstance(each, torch.nn.Parameter)
    }
    return list(distinct.values())


def _sketch(weight: torch.Tensor) -> np.ndarray:
    step = (weight.numel() // _SAMPLED) | 1  # Odd, so that it seldom keeps to a few columns.
    sample = weight.detach().reshape(-1)[::step].cpu().double().nan_to_num(0, 0, 0).numpy()
    places = np.arange(len(sample))
    signs = 1 - 2 * (places**2 * _SIGN_FACTOR % _SIGN_MODULUS % 2)
    sums = np.bincount(places % _BUCKETS, sample * signs, _BUCKETS)
    return np.append(sums, np.linalg.norm(sample) + _SMALLEST * len(sample) ** 0.5)
