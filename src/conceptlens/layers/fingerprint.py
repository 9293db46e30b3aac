"""A fingerprint of the weights up to a layer, by which directions notice other weights.

It has a row for each tensor: a count sketch (Charikar et al., 2002) of a sample of its values, and
their norm. Sketches lie about as far apart as their samples do, so rounding is told from training.
Names play no part, since wrappers change them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import module_of

_SAMPLED, _BUCKETS = 2**15, 16
# Of a tensor's norm. bfloat16 rounds a value by at most 0.004 of itself, and on average by 0.0015.
_ROUNDING = 0.006
_SMALLEST = 2e-5  # Below this, float16 rounds by a fixed amount.


def fingerprint(hooks: HookedLayers, examples: Examples, layer: str) -> np.ndarray:
    """Float32 ``(tensors, 17)``. One example's pass shows which weights precede each layer."""
    network = hooks.network
    if ("fingerprint", layer) not in network.plans:
        weights, one = _weights(module_of(network)), network.prepare(examples.first())
        uses, counts = _FirstUses(weights), {}
        with network.running(), uses:
            hooks.run(one, lambda seen: counts.update({seen.layer: len(uses.order)}))
        rows, place = [], 0
        for weight in weights:
            # One that this example did not use, such as an expert's, goes with the one before it.
            if (place := uses.order.get(id(weight), place)) < max(counts.values()):
                rows.append((place, _sketch(weight)))
        for name, count in counts.items():
            earlier = np.array([row for place, row in rows if place < count], np.float32)
            network.plans["fingerprint", name] = earlier.reshape(-1, _BUCKETS + 1)
    return np.asarray(network.plans["fingerprint", layer])


def same_weights(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two fingerprints differ by no more than a change of dtype explains."""
    if first.shape != second.shape:
        return False
    return bool((np.linalg.norm(first - second, axis=1) <= _ROUNDING * first[:, -1]).all())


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
    """What a checkpoint would hold, less counters, and less LoRA adapters that add nothing."""
    state = {
        name: each
        for name, each in root.state_dict(keep_vars=True).items()
        if isinstance(each, torch.Tensor) and each.layout == torch.strided and not each.is_meta
        if each.is_floating_point() or isinstance(each, torch.nn.Parameter)
    }
    for name in [name for name in state if ".lora_B." in name and not state[name].any()]:
        del state[name]
        state.pop(name.replace(".lora_B.", ".lora_A."), None)
    return list({id(each): each for each in state.values()}.values())


def _sketch(weight: torch.Tensor) -> np.ndarray:
    step = (weight.numel() // _SAMPLED) | 1  # Odd, so that it seldom keeps to a few columns.
    sample = weight.detach().reshape(-1)[::step].cpu().double().nan_to_num(0, 0, 0).numpy()
    places = np.arange(len(sample))
    # Stored fingerprints rest on these signs, so they come from no generator that could change.
    signs = 1 - 2 * (places**2 * 40503 % 65521 % 2)
    sums = np.bincount(places % _BUCKETS, sample * signs, _BUCKETS)
    return np.append(sums, np.linalg.norm(sample) + _SMALLEST * len(sample) ** 0.5)
