"""Running a trace on many masks of one image: on tables while that pays, then densely."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch

from conceptlens.core.batching import in_batches
from conceptlens.network.fast.local import Stage, local_stages
from conceptlens.network.fast.tables import Arena, Fixed, Layout, Table
from conceptlens.network.fast.trace import Step, Value, trace, values_in
from conceptlens.network.fast.winograd import Winograd, suits_winograd

MOST_SHARED_PLAYERS = 62

# Values in one table. A larger one is halved by fixing a player, which bounds memory.
_LARGEST_TABLE = 2**24
# Beyond this many players in sight, a position has more states than any run has masks.
_MOST_IN_SIGHT = 30
_VALUES_IN_A_DENSE_BATCH = {"cpu": 2**22, "accelerator": 2**26}

DenseStep = Callable[[dict[Value, Any], int], Any]
Outputs = Iterator[tuple[np.ndarray, Any]]


class SharedModel:
    """A module traced for images like ``example``. Use it inside ``Network.running``."""

    def __init__(
        self, module: torch.nn.Module, example: torch.Tensor, *, batch_size: int | None = None
    ) -> None:
        self._trace = trace(module, example)
        self._stages = local_stages(self._trace)
        self._arena, self._batch_size = Arena(example), batch_size
        self._device = "cpu" if example.is_cpu else "accelerator"
        self._dense_steps: dict[Value, DenseStep] = {}
        self._starts = np.cumsum([0, *(len(s.steps) + len(s.followers) for s in self._stages)])
        steps = self._trace.steps
        self._last_use = {value: k for k, step in enumerate(steps) for value in step.inputs}
        self._last_use |= dict.fromkeys(values_in(self._trace.outputs), len(steps))

    def outputs(
        self, kept: torch.Tensor, masked: torch.Tensor, sights: np.ndarray, bitmasks: np.ndarray
    ) -> Outputs:
        """Yield positions in ``bitmasks``, in no set order, with the model's output for them.

        Args:
            kept, masked: the image ``(channels, h, w)`` with every player present, and with none.
            sights: ``(h, w)``, the bit of each pixel's player, or 0 for a pixel that never changes.
        """
        table = self._arena.table(Layout(sights.reshape(-1)), len(kept))
        first = table.layout.offsets[:-1]
        table.values[first] = masked.flatten(1).T
        table.values[first + (table.layout.sights != 0)] = kept.flatten(1).T
        return self._continue(
            0, {self._trace.input: table}, Fixed(), bitmasks, np.arange(len(bitmasks))
        )

    def _continue(
        self,
        first: int,
        tables: dict[Value, Table],
        fixed: Fixed,
        bitmasks: np.ndarray,
        places: np.ndarray,
    ) -> Outputs:
        for index, stage in enumerate(self._stages[first:], first):
            layout = self._layout(stage, tables, fixed, len(places))
            if layout is None:
                break
            if layout.rows * _channels(stage.result) > _LARGEST_TABLE and layout.sights.any():
                bit = _most_seen(layout)
                for present in (0, bit):
                    half = bitmasks & bit == present
                    if half.any():
                        settled = Fixed(fixed.players | bit, fixed.present | present)
                        yield from self._continue(
                            index, dict(tables), settled, bitmasks[half], places[half]
                        )
                return
            tables[stage.result] = self._compute(stage, tables, layout, fixed)
            self._drop_unneeded(tables, self._starts[index + 1])
        else:
            index = len(self._stages)
        yield from self._finish_densely(int(self._starts[index]), tables, bitmasks, places)

    def _layout(
        self, stage: Stage, tables: dict[Value, Table], fixed: Fixed, masks: int
    ) -> Layout | None:
        """The layout of the stage's result, or None if dense batches are cheaper from here."""
        inputs = [tables[value] for value in stage.inputs]
        sights = stage.operation.sights(inputs, fixed)
        if np.bitwise_count(sights).max() > _MOST_IN_SIGHT:
            return None
        layout = Layout(sights)
        return layout if stage.operation.pays(inputs, layout, masks) else None

    def _compute(
        self, stage: Stage, tables: dict[Value, Table], layout: Layout, fixed: Fixed
    ) -> Table:
        inputs = [tables[value] for value in stage.inputs]
        result = self._arena.table(layout, _channels(stage.result))
        for rows, values in stage.operation.compute(inputs, result, fixed, self._arena):
            maps = values[..., None, None]
            for step in stage.followers:
                maps = step({step.inputs[0]: maps}, 0)
            result.values[rows] = maps.flatten(1)
        return result

    def _finish_densely(
        self, start: int, tables: dict[Value, Table], bitmasks: np.ndarray, places: np.ndarray
    ) -> Outputs:
        steps = self._trace.steps[start:]
        widest = max(prod(value.shape or ()) for value in [*tables, *(s.result for s in steps)])
        room = _VALUES_IN_A_DENSE_BATCH[self._device] // widest
        size = self._batch_size or 1 << int(np.log2(np.clip(room, 2, 1024)))

        def finish(rows: slice) -> tuple[np.ndarray, Any]:
            masks = bitmasks[rows]
            known = {
                value: table.dense(masks, value.shape or ()) for value, table in tables.items()
            }
            for position, step in enumerate(steps, start):
                known[step.result] = self._dense_form(step)(known, len(masks))
                self._drop_unneeded(known, position + 1)
            return places[rows], self._trace.output(known, len(masks))

        return in_batches(len(places), size, finish)

    def _dense_form(self, step: Step) -> DenseStep:
        if step.name != "conv2d" or not isinstance(step.args[1], torch.Tensor):
            return step
        if step.result not in self._dense_steps:
            self._dense_steps[step.result] = _tuned_convolution(step)
        return self._dense_steps[step.result]

    def _drop_unneeded(self, known: dict[Value, Any], next_step: int) -> None:
        for value in [value for value in known if self._last_use.get(value, -1) < next_step]:
            del known[value]


def _tuned_convolution(step: Step) -> DenseStep:
    source, weight, *options = step.args
    if suits_winograd(step):
        convolve = Winograd(weight, step.options["bias"])
        return lambda known, rows: convolve(known[source])
    weight = weight.contiguous(memory_format=torch.channels_last)
    return replace(step, args=(source, weight, *options))


def _channels(value: Value) -> int:
    return (value.shape or (1,))[0]


def _most_seen(layout: Layout) -> int:
    """The bit of the player that the most rows see: fixing it repeats the least work."""
    states = np.exp2(np.bitwise_count(layout.sights), dtype=np.float64)
    bits = [1 << player for player in range(int(layout.sights.max()).bit_length())]
    return max(bits, key=lambda bit: float(states[layout.sights & bit != 0].sum()))
