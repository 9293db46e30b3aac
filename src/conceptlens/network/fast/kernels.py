"""Float32 matrix products on the CPU through oneDNN.

PyTorch sends convolutions to oneDNN but linear layers to MKL, which runs at half speed on AMD
processors. The precision is the same.
"""

import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Under this many multiply-adds, setting the kernel up costs more than it saves.
_SMALLEST_PRODUCT = 2**22
# By judgement, a model with only narrower matrices loses more to interception than it gains.
_LEAST_WIDTH = 64
_EXPECTED_ROWS = 128  # Only a hint for the layout of a packed weight: any number of rows works.
_AVAILABLE = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """``torch.nn.functional.linear``, faster where no gradient is needed."""
    if not _suits_onednn(x, weight, bias):
        return functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product.view(*x.shape[:-1], len(weight))


def packed_linear(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """``x @ weight.T`` for a weight that many small batches reuse, laid out for the kernel once."""
    if not (_AVAILABLE and _is_plain(weight)):
        return lambda x: functional.linear(x, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _EXPECTED_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(
        x.contiguous(), packed, None, "none", [], ""
    )


def reuse_freed_memory() -> None:
    """Keep a batch's temporaries from being mapped afresh, page by page, for every batch.

    glibc serves blocks from its heap up to the largest size freed so far, at most 32 MB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


class FastLinear(TorchFunctionMode):
    """Routes a model's linear layers through ``linear`` without touching the model."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3:  # As GPT-2 spells it.
            bias, x, weight = args
            if _suits_onednn(x, weight.T, bias):
                return linear(x, weight.T, bias)
        return func(*args, **(kwargs or {}))


def gains_from_fast_linear(module: torch.nn.Module) -> bool:
    """Whether a module has a matrix wide enough to repay intercepting its every call."""
    return (
        _AVAILABLE
        and not _is_intel()
        and any(
            weight.ndim == 2 and weight.is_cpu and min(weight.shape) >= _LEAST_WIDTH
            for weight in module.parameters()
        )
    )


@cache
def _is_intel() -> bool:
    """There MKL already runs at the processor's peak, and intercepting it only costs."""
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="ascii", errors="ignore") as about:
        return "GenuineIntel" in about.read(200)
    return "GenuineIntel" in platform.processor()


def _suits_onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (
        _AVAILABLE
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and all(_is_plain(tensor) for tensor in (x, weight, bias) if tensor is not None)
        and weight.ndim == 2
        and x.numel() * len(weight) >= _SMALLEST_PRODUCT
        and x.shape[-1] == weight.shape[1]
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )
