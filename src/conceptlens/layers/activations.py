"""A set's whole activations at one layer, read once, with the model's outputs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import Activation
from conceptlens.layers.hooks import Taps
from conceptlens.layers.naming import Layer, tensors_in
from conceptlens.network.batches import Batch, in_order
from conceptlens.network.outputs import output_matrix


@dataclass(frozen=True)
class Unpooled:
    """What one pass over a set showed. The tensors are on the CPU, in at least float32.

    Attributes:
        activation: of all the examples. Short sequences are padded with zeros on the right.
        outputs: ``(examples, classes)``; for another form of output, ``(examples, 1)`` digests.
        has_classes: whether the model's output is one row of scores an example.
    """

    taps: Taps
    examples: Examples
    activation: Activation
    outputs: torch.Tensor
    has_classes: bool


def read_unpooled(taps: Taps, examples: Examples, *, progress: bool) -> Unpooled:
    """Run every example once, and keep the activations of the one layer of ``taps``."""
    collector = _Collector(examples)
    outputs, has_classes = [], []

    def work(rows: np.ndarray, batch: Batch) -> None:
        count = len(rows)
        output = taps.run(batch, count, lambda layer, found: collector.add(layer, found, rows))
        matrix, is_classes = comparable(output, count)
        outputs.append((rows, matrix))
        has_classes.append(is_classes)

    with taps.network.running():
        examples.each_batch(work, progress=progress)
    return Unpooled(taps, examples, collector.result(), in_order(outputs), all(has_classes))


def comparable(output: Any, rows: int) -> tuple[torch.Tensor, bool]:
    """A row of numbers an example by which outputs can be compared, and if it holds classes."""
    try:
        return _widened(output_matrix(output, rows)), True
    except ConceptLensError:
        first = next((each for each in tensors_in(output) if len(each) == rows), None)
        if first is None:
            raise
        return _widened(first).reshape(rows, -1).norm(dim=1, keepdim=True), False


def position_axis(activation: Activation) -> int:
    """The axis of a sequence's tokens."""
    return 1 if activation.channel_axis == -1 else 2


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.detach().to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True)


class _Collector:
    """Writes batches into one tensor, which grows when a longer sequence arrives."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._all: Activation | None = None

    def add(self, layer: Layer, found: Activation, rows: np.ndarray) -> None:
        values = _widened(found.values)
        if not (finite := values.reshape(len(values), -1).isfinite().all(dim=1)).all():
            where = self._examples.describe(rows[int(finite.int().argmin())])
            raise ConceptLensError(
                f"The activations at the layer {layer.name!r} hold NaN or infinity for {where}. "
                "Check the model's weights, and that it can take this example."
            )
        whole = self._all or self._empty(found, values)
        if whole.real is not None:
            length = values.shape[position_axis(found)]
            whole = _padded(whole, length)
            assert whole.real is not None
            whole.real[rows, :length] = True if found.real is None else found.real.cpu()
            place = whole.values.narrow(position_axis(found), 0, length)
        else:
            place = whole.values
        if place.shape[1:] != values.shape[1:]:
            raise ConceptLensError(
                f"The layer {layer.name!r} has shape {tuple(values.shape[1:])} for "
                f"{self._examples.describe(rows[0])}, and {tuple(place.shape[1:])} for earlier "
                "examples. Give examples of one size."
            )
        place[rows] = values
        self._all = whole

    def result(self) -> Activation:
        assert self._all is not None
        real = self._all.real
        return replace(self._all, real=None if real is None or real.all() else real)

    def _empty(self, found: Activation, values: torch.Tensor) -> Activation:
        count, real = len(self._examples), None
        if found.is_sequence:
            real = torch.zeros(count, values.shape[position_axis(found)], dtype=torch.bool)
        return replace(found, values=values.new_zeros(count, *values.shape[1:]), real=real)


def _padded(whole: Activation, length: int) -> Activation:
    assert whole.real is not None
    if (more := length - whole.real.shape[1]) <= 0:
        return whole
    sides = (0, 0, 0, more) if position_axis(whole) == 1 else (0, more)
    values, real = functional.pad(whole.values, sides), functional.pad(whole.real, (0, more))
    return replace(whole, values=values, real=real)
