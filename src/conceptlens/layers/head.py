"""The part of an unmodified model that follows a layer."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from conceptlens.core.batching import in_batches
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import LayerTensor
from conceptlens.layers.hooks import HookedLayers
from conceptlens.network.batches import Batch, in_order, join, length
from conceptlens.network.fast.trace import Trace, Untraceable, trace
from conceptlens.network.outputs import Output

# From the model's output for a number of examples, to a tensor with a row for each.
Read = Callable[[Output, int], Any]

# A bypass changes nearly every output, so about one batch of swaps is enough to show it.
_SWAPPED_EXAMPLES = 64
# Neither of the batch sizes that are traced, so that anything kept from them fails to fit.
_LEAST_CHECKED = 5
# Of the layer's activations: 16 MB in float32, a judgement that leaves room for the gradients.
_VALUES_IN_A_BATCH = 2**22
# Far from the zeros that the model had there, so that a recording that reads padding goes wrong.
_PADDING_IN_CHECKS = 100.0
# A judgement: kernels sum in another order for other batch sizes, and errors grow with depth.
_FINEST_PRECISION = 1e-4
# The same allowance for 16-bit types, in units of their own precision.
_ROUNDINGS = 8


class Head:
    """The model's output when a layer's activation is replaced, differentiable in the new values.

    The steps after the layer are recorded and used alone, if they give the model's own output for
    every example of the set. Otherwise, as when a skip connection or an attention mask passes the
    layer by, the whole model runs on the examples' own inputs.

    Args:
        activation: that of all the examples, unpooled.
        expected: ``read`` of the model's own output for each example.
        traces: whether to try a recording.

    Attributes:
        batch_size: how many rows suit one call.
        precision: the relative error to expect of an output or a gradient.
    """

    def __init__(
        self,
        hooks: HookedLayers,
        examples: Examples,
        activation: LayerTensor,
        *,
        read: Read,
        expected: torch.Tensor,
        traces: bool,
    ) -> None:
        self._hooks = hooks
        self._network = hooks.network
        self._examples = examples
        self._activation = activation
        self._read = read
        self._expected = expected
        rounding = torch.finfo(self._network.dtype or torch.float32).eps
        self.precision = max(_FINEST_PRECISION, _ROUNDINGS * rounding)
        self.batch_size = self._network.batch_size(examples.first())
        self._trace: Trace | None = None
        if traces:
            with suppress(Exception):  # The whole model then gives the right answer.
                self._trace = self._checked(self._record())
        if self.is_traced and not self._network.given_batch_size:
            self.batch_size = max(1, _VALUES_IN_A_BATCH // activation.values[0].numel())

    @property
    def is_traced(self) -> bool:
        """Whether the layers before this one are skipped."""
        return self._trace is not None

    @cached_property
    def is_cut(self) -> bool:
        """Whether the output depends on the input through this layer alone, padding apart.

        Examples with the same padding swap activations, and their outputs must swap too. A set
        with no two such examples can show no bypass.
        """
        if self.is_traced:
            return True
        targets, sources = _pairs(self._activation)
        return not len(targets) or self._gives(None, sources, targets)

    def __call__(self, values: torch.Tensor, rows: list[int], read: Read) -> Any:
        """``read`` of the output when ``values`` replace the activations of ``rows``."""
        return self._run(self._trace, values, rows, read)

    def _run(
        self, recorded: Trace | None, values: torch.Tensor, rows: list[int], read: Read
    ) -> Any:
        values = values.to(self._network.device, self._network.dtype)
        if recorded is not None:
            known = {recorded.input: values.clone()}
            for step in recorded.steps:
                known[step.result] = step(known, len(values))
            return read(recorded.output(known, len(values)), len(values))
        # Each part is read apart, since the outputs for texts of two lengths need not fit together.
        parts = [
            (at, read(self._whole(batch, values[at]), len(at))) for at, batch in self._inputs(rows)
        ]
        return parts[0][1] if len(parts) == 1 else in_order(parts)

    def _inputs(self, rows: list[int]) -> Iterator[tuple[np.ndarray, Batch]]:
        """Batches that need no padding, each with its places among ``rows``."""
        decoded = {row: self._examples[row] for row in set(rows)}
        start = 0
        for whole in join([decoded[row] for row in rows]):
            yield from ((start + at, batch) for at, batch in self._network.unpadded(whole))
            start += length(whole)

    def _whole(self, batch: Batch, values: torch.Tensor) -> Output:
        def cut_to_length(old: LayerTensor) -> torch.Tensor:
            new = values.narrow(old.token_axis, 0, old.length) if old.length else values
            return new.to(old.values).contiguous()

        return self._hooks.run(batch, cut_to_length)

    def _record(self) -> Trace:
        lengths = self._activation.lengths
        longest = 0 if lengths is None else int(lengths.argmax())

        def after_layer(values: torch.Tensor) -> Output:
            with ExitStack() as before:

                def start_recording(old: LayerTensor) -> torch.Tensor:
                    before.close()
                    return values.clone()

                # What precedes the layer runs unrecorded, so it may do anything.
                before.enter_context(_disable_current_modes())
                ((_, batch),) = self._inputs([longest] * len(values))
                return self._hooks.run(batch, start_recording)

        with self._network.running(gradients=True):
            one = self._activation.values[longest]
            return trace(after_layer, one.to(self._network.device, self._network.dtype))

    def _checked(self, recorded: Trace) -> Trace:
        if any(map(torch.is_tensor, recorded.outputs)):
            raise Untraceable("part of its output comes from before the layer")
        count = len(self._examples)
        rows = torch.arange(max(count, _LEAST_CHECKED)) % count
        if not all(self._gives(recorded, some, some) for some in (rows, rows[:1])):
            raise Untraceable("it does not repeat the model")
        return recorded

    def _gives(self, recorded: Trace | None, sources: torch.Tensor, targets: torch.Tensor) -> bool:
        """Whether the sources' activations, patched into the targets, give the sources' outputs."""
        activation = self._activation

        def work(part: slice) -> torch.Tensor:
            values = activation.values[sources[part]]
            # A recording may be given padding only if it never reads any.
            if activation.lengths is not None:
                padding = torch.arange(activation.length) >= activation.lengths[sources[part], None]
                values.masked_fill_(padding.unsqueeze(activation.channel_axis), _PADDING_IN_CHECKS)
            found = self._run(recorded, values, targets[part].tolist(), self._read)
            return found.to(self._expected)

        with self._network.running():
            outputs = torch.cat(list(in_batches(len(targets), self.batch_size, work)))
        largest = float(self._expected.nan_to_num(0, 0, 0).abs().max())
        expected = self._expected[sources]
        if outputs.shape != expected.shape:
            return False
        return torch.allclose(outputs, expected, rtol=0, atol=self.precision * largest)


def _pairs(activation: LayerTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Some examples from all over the set, and for each another with the same padding."""
    groups = defaultdict(list)
    for row, flags in enumerate(activation.read_by("mean").numpy()):
        groups[flags.tobytes()].append(row)
    pairs: list[tuple[int, int]] = []
    for rows in groups.values():
        if len(rows) > 1:
            half = len(rows) // 2
            pairs.extend(zip(rows, rows[half:] + rows[:half], strict=True))
    stride = max(1, len(pairs) // _SWAPPED_EXAMPLES)
    chosen = torch.tensor(pairs[::stride]).reshape(-1, 2)
    return chosen[:, 0], chosen[:, 1]
