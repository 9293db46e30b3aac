"""The part of an unmodified model that follows a layer."""

from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from conceptlens.core.batching import in_batches
from conceptlens.inputs import items
from conceptlens.layers.activations import Unpooled, comparable, position_axis
from conceptlens.layers.axes import Activation
from conceptlens.layers.naming import Layer
from conceptlens.network.batches import Batch, length
from conceptlens.network.fast.trace import Trace, Untraceable, trace

_SWAPPED_EXAMPLES = 64
# Neither of the batch sizes that are traced, so that anything kept from them fails to fit.
_LEAST_CHECKED = 5
_VALUES_IN_A_BATCH = 2**22


class Head:
    """The model's output when a layer's activation is replaced, differentiable in the new values.

    The steps after the layer are recorded and used alone, if they give the model's own output for
    every example of the set. Otherwise, as when a skip connection or an attention mask passes the
    layer by, the whole model runs on the examples' own inputs.

    Attributes:
        batch_size: how many rows suit one call.
    """

    def __init__(self, found: Unpooled) -> None:
        self._found, self._network = found, found.taps.network
        self._trace: Trace | None = None
        self.batch_size = self._network.given_batch_size or max(
            1, _VALUES_IN_A_BATCH // found.activation.values[0].numel()
        )
        self._whole_batch_size = self._network.batch_size(found.examples.first())
        try:
            self._trace = self._record()
            if not self._repeats_model():
                self._trace = None
        except Exception:  # Whatever went wrong, the whole model gives the right answer.
            self._trace = None
        if self._trace is None:
            self.batch_size = self._whole_batch_size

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
        hosts, donors = _pairs(self._found.activation)
        return not len(hosts) or self._gives(donors, hosts)

    def __call__(self, values: torch.Tensor, examples: Any = None) -> Any:
        """The model's own form of output. Call it inside ``Network.running``, in batches.

        Args:
            values: ``(m, ...)``, laid out as the set's activations are.
            examples: for each row, the position in the set of the example whose activation it
                replaces. By default all rows belong to the first example.
        """
        values = values.to(self._network.device, self._network.dtype)
        if self._trace is not None:
            known = {self._trace.input: values.clone()}
            for step in self._trace.steps:
                known[step.result] = step(known, len(values))
            return self._trace.output(known, len(values))
        positions = [0] * len(values) if examples is None else torch.as_tensor(examples).tolist()
        batches = self._inputs(positions)
        parts = values.split([length(batch) for batch in batches])
        outputs = list(map(self._whole, batches, parts))
        return outputs[0] if len(outputs) == 1 else pytree.tree_map(_joined, *outputs)

    def _inputs(self, positions: list[int]) -> list[Batch]:
        decoded = {position: self._found.examples[position] for position in set(positions)}
        return items.join([decoded[position] for position in positions])

    def _whole(self, batch: Batch, values: torch.Tensor) -> Any:
        return self._found.taps.run(batch, len(values), lambda _, old: _fitted(values, old))

    def _record(self) -> Trace:
        activation = self._found.activation
        longest = 0 if activation.real is None else int(activation.real.sum(dim=1).argmax())

        def after_layer(values: torch.Tensor) -> Any:
            with ExitStack() as before:

                def start_recording(layer: Layer, old: Activation) -> torch.Tensor:
                    before.close()
                    return values.clone()

                # What precedes the layer runs unrecorded, so it may do anything.
                before.enter_context(disable_proxy_modes_tracing())
                (batch,) = self._inputs([longest] * len(values))
                return self._found.taps.run(batch, len(values), start_recording)

        with self._network.running(gradients=True):
            one = activation.values[longest].to(self._network.device, self._network.dtype)
            recorded = trace(after_layer, one)
        if any(map(torch.is_tensor, recorded.outputs)):
            raise Untraceable("part of its output comes from before the layer")
        return recorded

    def _repeats_model(self) -> bool:
        count = len(self._found.outputs)
        rows = torch.arange(max(count, _LEAST_CHECKED)) % count
        return self._gives(rows, rows) and self._gives(rows[:1], rows[:1])

    def _gives(self, donors: torch.Tensor, hosts: torch.Tensor) -> bool:
        """Whether the donors' activations, put into the hosts, give the donors' outputs."""
        found = self._found

        def work(rows: slice) -> torch.Tensor:
            output = self(found.activation.values[donors[rows]], hosts[rows])
            return comparable(output, rows.stop - rows.start)[0]

        with self._network.running():
            outputs = torch.cat(list(in_batches(len(hosts), self._whole_batch_size, work)))
        precision = max(1e-4, 8 * torch.finfo(self._network.dtype or torch.float32).eps)
        tolerance = precision * float(found.outputs.nan_to_num(0, 0, 0).abs().max())
        expected = found.outputs[donors]
        return outputs.shape == expected.shape and torch.allclose(outputs, expected, 0, tolerance)


def _fitted(values: torch.Tensor, old: Activation) -> torch.Tensor:
    """A copy that the model may overwrite, without the padding that this batch does not need."""
    if values.shape != old.values.shape:
        values = values.narrow(position_axis(old), 0, old.values.shape[position_axis(old)])
    return values.to(old.values, copy=True, memory_format=torch.contiguous_format)


def _joined(*parts: Any) -> Any:
    return torch.cat(list(map(torch.atleast_1d, parts))) if torch.is_tensor(parts[0]) else parts[0]


def _pairs(activation: Activation) -> tuple[torch.Tensor, torch.Tensor]:
    """Some examples from all over the set, and for each another with the same padding."""
    groups = defaultdict(list)
    for row in range(len(activation.values)):
        groups[b"" if activation.real is None else activation.real[row].numpy().tobytes()].append(
            row
        )
    pairs = [
        (row, rows[(place + len(rows) // 2) % len(rows)])
        for rows in groups.values()
        for place, row in enumerate(rows)
        if len(rows) > 1
    ]
    chosen = torch.tensor(pairs[:: max(1, len(pairs) // _SWAPPED_EXAMPLES)]).reshape(-1, 2)
    return chosen[:, 0], chosen[:, 1]
