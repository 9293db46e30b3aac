"""Which steps of a trace are provably local, and the operation on tables for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch

from conceptlens.network.fast.operations import Convolution, Maximum, Operation, Pointwise, Sum
from conceptlens.network.fast.tables import PADDING
from conceptlens.network.fast.trace import BatchSize, Step, Trace, Value
from conceptlens.network.fast.winograd import SPEED_UP, suits_winograd

# Operations on each channel or position by itself that PyTorch does not tag as pointwise.
_ALSO_POINTWISE = {
    "batch_norm",
    "celu",
    "clip",
    "clone",
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_sigmoid",
    "mish",
    "prelu",
    "relu6",
    "selu",
    "silu",
    "softplus",
}
_FLATTENING = ("flatten", "view", "reshape")


@dataclass(frozen=True, eq=False)
class Stage:
    """Steps that run as one on tables: an operation, then functions of its result alone."""

    steps: list[Step]
    operation: Operation
    followers: list[Step]

    @property
    def inputs(self) -> list[Value]:
        return self.steps[0].inputs

    @property
    def result(self) -> Value:
        return [*self.steps, *self.followers][-1].result


def local_stages(traced: Trace) -> list[Stage]:
    """The longest start of the trace that can run on tables."""
    stages: list[Stage] = []
    uses = traced.uses()
    steps = traced.steps
    position = 0
    while position < len(steps):
        step, *later = steps[position:]
        if later and uses[step.result] == 1 and _is_linear_on_a_map(step, later[0]):
            return [*stages, Stage([step, later[0]], _linear_on_a_map(step, later[0]), [])]
        operation = _operation(step)
        if operation is None:
            break
        continues = stages and step.inputs == [stages[-1].result] and uses[step.inputs[0]] == 1
        if continues and isinstance(operation, Pointwise) and _keeps_shape(step):
            stages[-1].followers.append(step)
        else:
            stages.append(Stage([step], operation, []))
        position += 1
    return stages


def _operation(step: Step) -> Operation | None:
    values = [step.result, *step.inputs]
    if not step.inputs or any(len(value.shape or ()) != 3 for value in values):
        return None
    if not step.keeps_dtype or any(isinstance(leaf, BatchSize) for leaf in step.leaves):
        return None
    if _is_pointwise(step):
        return Pointwise(prod(_size(step.result)), _on_positions(step))
    if step.name in _WINDOWED and step.inputs == [step.args[0]]:
        return _WINDOWED[step.name](step)
    return None


def _keeps_shape(step: Step) -> bool:
    return step.result.shape == step.inputs[0].shape


def _size(value: Value) -> tuple[int, ...]:
    return (value.shape or ())[1:]


def _is_pointwise(step: Step) -> bool:
    if any(_size(value) != _size(step.result) for value in step.inputs):
        return False
    constants = [leaf for leaf in step.leaves if isinstance(leaf, torch.Tensor)]
    if step.name in ("cat", "concat", "concatenate", "slice"):
        return step.options["dim"] in (1, -3) and not constants
    if step.name == "pad":
        widths = step.options["pad"]
        return step.options["mode"] == "constant" and not any([*widths[:4], *widths[6:]])
    if step.name in ("batch_norm", "prelu", "to"):
        return step.inputs == [step.args[0]]
    same_everywhere = all(
        prod(constant.shape[-2:]) == 1 and prod(constant.shape[:-3]) == 1 for constant in constants
    )
    tagged = torch.Tag.pointwise in getattr(step.function, "tags", ())
    return same_everywhere and (tagged or step.name in _ALSO_POINTWISE)


def _on_positions(step: Step) -> Callable[..., torch.Tensor]:
    return lambda *rows: step(dict(zip(step.inputs, rows, strict=True)), 0)


def _pair(option: Any) -> tuple[int, int]:
    sides = [option] if isinstance(option, int) else option
    return sides[0], sides[-1]


def _windows(step: Step, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> np.ndarray:
    """The sources of a sliding window. The traced result's size settles any rounding."""
    axes = [
        np.arange(length)[:, None] * move - pad + np.arange(taps) * gap
        for length, taps, move, pad, gap in zip(
            _size(step.result),
            *map(_pair, (kernel, stride or kernel, padding, dilation)),
            strict=True,
        )
    ]
    return _sources(axes, _size(step.inputs[0]))


def _sources(axes: Sequence[np.ndarray], size: Sequence[int]) -> np.ndarray:
    """Flat positions ``(positions, taps)`` from each axis's coordinates ``(length, taps)``."""
    rows = axes[0][:, None, :, None]
    columns = axes[1][None, :, None, :]
    inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    return np.where(inside, rows * size[1] + columns, PADDING).reshape(
        len(axes[0]) * len(axes[1]), -1
    )


def _convolution(step: Step) -> Operation:
    options = step.options
    weight = options["weight"]
    padding = options["padding"]
    dilation = _pair(options["dilation"])
    if isinstance(padding, str):
        reach = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
        padding = [span // 2 if padding == "same" else 0 for span in reach]
    sources = _windows(step, weight.shape[2:], options["stride"], padding, dilation)
    return Convolution(
        sources,
        weight.flatten(2),
        options["bias"],
        groups=options["groups"],
        dense_speed_up=SPEED_UP if suits_winograd(step) else 1,
    )


def _max_pool(step: Step) -> Operation | None:
    geometry = (step.options[key] for key in ("kernel_size", "stride", "padding", "dilation"))
    sources = _windows(step, *geometry)
    return Maximum(sources) if (sources != PADDING).any(axis=1).all() else None


def _average_pool(step: Step) -> Operation:
    geometry = (step.options[key] for key in ("kernel_size", "stride", "padding"))
    return _averaging(step, _windows(step, *geometry))


def _adaptive_pool(step: Step) -> Operation:
    axes = []
    for length, size in zip(_size(step.result), _size(step.inputs[0]), strict=True):
        starts = np.arange(length) * size // length
        ends = -(-np.arange(1, length + 1) * size // length)  # Rounded up.
        window = starts[:, None] + np.arange((ends - starts).max())
        axes.append(np.where(window < ends[:, None], window, PADDING))
    return _averaging(step, _sources(axes, _size(step.inputs[0])))


def _averaging(step: Step, sources: np.ndarray) -> Operation:
    """The step's own result on ones gives each window's divisor, whatever its options."""
    ones = torch.ones(1, 1, *_size(step.inputs[0]), dtype=torch.float64)
    counts = torch.from_numpy((sources != PADDING).sum(axis=1))
    return Sum(sources, step({step.inputs[0]: ones}, 1).flatten() / counts)


def _rearrangement(step: Step) -> Operation | None:
    """Padding, slicing and nearest upsampling copy positions; a map of numbers shows which."""
    (source,) = step.inputs
    options = step.options
    pads_channels = len(options.get("pad", ())) > 4
    slices_batch_or_channels = options.get("dim", 2) % 4 < 2
    if options.get("value") or pads_channels or slices_batch_or_channels:
        return None
    numbers = torch.arange(1.0, prod(_size(source)) + 1, dtype=torch.float64)
    moved = step({source: numbers.view(1, 1, *_size(source))}, 1)
    return Sum(moved.long().reshape(-1, 1).numpy() - 1)


_WINDOWED: dict[str, Callable[[Step], Operation | None]] = {
    "conv2d": _convolution,
    "max_pool2d": _max_pool,
    "avg_pool2d": _average_pool,
    "adaptive_avg_pool2d": _adaptive_pool,
    "pad": _rearrangement,
    "slice": _rearrangement,
    "upsample_nearest2d": _rearrangement,
}


def _is_linear_on_a_map(flatten: Step, linear: Step) -> bool:
    if flatten.name not in _FLATTENING or linear.name != "linear" or len(flatten.inputs) != 1:
        return False
    shape = flatten.inputs[0].shape or ()
    return (
        len(shape) == 3
        and flatten.result.shape == (prod(shape),)
        and linear.inputs == [flatten.result] == [linear.args[0]]
        and len(linear.result.shape or ()) == 1
    )


def _linear_on_a_map(flatten: Step, linear: Step) -> Operation:
    """A linear layer on a flattened map is a convolution whose one window is the whole map."""
    weight = linear.options["weight"]
    positions = prod(_size(flatten.inputs[0]))
    taps = weight.reshape(len(weight), -1, positions)
    return Convolution(np.arange(positions)[None], taps, linear.options["bias"])
