"""How much work suits a device."""

from functools import cache

import torch

# On a CPU small batches stay in the cache. This is eight colour images of 224 × 224.
_VALUES_ON_A_CPU = 5 * 2**18
# An accelerator needs large batches. By judgement, they stop growing at about 220 such images.
_MOST_VALUES = 2**25
_ASSUMED_BYTES = 2**33  # 8 GB, a modest guess for an accelerator other than CUDA.
# A wide network's activations take up to this much for each value of its input.
_BYTES_FOR_A_VALUE = 512


@cache
def memory_of(device: torch.device) -> int:
    """An accelerator's, in bytes."""
    is_cuda = device.type == "cuda"
    return torch.cuda.get_device_properties(device).total_memory if is_cuda else _ASSUMED_BYTES


def batch_values(device: torch.device) -> int:
    """The input values in one batch: 2²⁴ on a GPU of 8 GB, and at most twice that."""
    if device.type == "cpu":
        return _VALUES_ON_A_CPU
    return min(memory_of(device) // _BYTES_FOR_A_VALUE, _MOST_VALUES)


def in_double(values: torch.Tensor) -> torch.Tensor:
    """Float64, on the same device unless that has none."""
    return (values.cpu() if values.is_mps else values).double()
