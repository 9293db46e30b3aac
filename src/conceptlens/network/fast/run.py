"""Running a trace on many masks of one image: on tables while that pays, then densely."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from conceptlens.core.batching import in_batches, is_out_of_memory
from conceptlens.network.fast.local import Stage, local_stages
from conceptlens.network.fast.tables import Fixed, Layout, Sizes, Table, Workspace
from conceptlens.network.fast.trace import Step, Value, trace, values_in
from conceptlens.network.fast.winograd import Winograd, suits_winograd

MOST_SHARED_PLAYERS = 62  # A mask is the bits of an int64, with room to spare below its sign.

# Beyond this many players seen, a position has more states than any run has masks.
_MOST_SEEN = 30
_SMALLEST_TABLE = 2**16  # In values. If memory runs out even then, the tables are not the cause.
# By judgement, a larger dense batch runs no faster.
_LARGEST_CPU_BATCH = 1024
_LARGEST_ACCELERATOR_BATCH = 4096

DenseStep = Callable[[dict[Value, Any], int], Any]
Outputs = Iterator[tuple[np.ndarray, Any]]


class SharedModel:
    """A module traced for images like ``example``. Use it inside ``Network.running``."""

    def __init__(
        self, module: Callable[..., Any], example: torch.Tensor, *, batch_size: int | None = None
    ) -> None:
        self._trace = trace(module, example)
        self._stages = local_stages(self._trace)
        self._space = Workspace(example, Sizes.of(example.device))
        self._batch_size = batch_size
        self._partition = Layout(np.zeros(1, dtype=np.int64))
        self._is_cpu = example.is_cpu
        self._dense_steps: dict[Value, DenseStep] = {}
        self._starts = np.cumsum([0, *(len(s.steps) + len(s.followers) for s in self._stages)])
        steps = self._trace.steps
        self._last_use = {value: k for k, step in enumerate(steps) for value in step.inputs}
        self._last_use |= dict.fromkeys(values_in(self._trace.outputs), len(steps))

    def saving(self, players_seen: np.ndarray, masks: int) -> tuple[float, int]:
        """The multiply-adds that tables save on this many masks, and in how many stages."""

        def walk() -> tuple[float, int]:
            layouts = {self._trace.input: self._partition}
            saved = 0.0
            for stage in self._stages:
                inputs = [layouts[value] for value in stage.inputs]
                layout = _layout(stage, inputs, Fixed(), masks)
                if layout is None:
                    break
                layouts[stage.result] = layout
                saved += stage.operation.saving(inputs, layout, masks)
            return saved, len(layouts) - 1

        self._set_partition(players_seen)
        return self._space.planned(masks, walk)

    def outputs(
        self,
        kept: torch.Tensor,
        masked: torch.Tensor,
        players_seen: np.ndarray,
        bitmasks: np.ndarray,
    ) -> Outputs:
        """Yield positions in ``bitmasks``, in no set order, with the model's output for them.

        Args:
            kept, masked: the image ``(channels, h, w)`` with every player present, and with none.
            players_seen: ``(h, w)``, the bit of each pixel's player, or 0 if it never changes.
        """
        self._set_partition(players_seen)
        waiting = np.ones(len(bitmasks), dtype=bool)
        while waiting.any():
            try:
                tables = {self._trace.input: self._input_table(kept, masked)}
                for places, output in self._continue(
                    0, tables, Fixed(), bitmasks[waiting], np.flatnonzero(waiting)
                ):
                    waiting[places] = False
                    yield places, output
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or self._space.sizes.table <= _SMALLEST_TABLE:
                    raise
                self._space = Workspace(kept, self._space.sizes.halved())
                tables = {}  # Frees their memory before the next try.

    def _set_partition(self, players_seen: np.ndarray) -> None:
        if not np.array_equal(players_seen.reshape(-1), self._partition.players_seen):
            self._partition = Layout(players_seen.reshape(-1))
            self._space.forget_plan()

    def _input_table(self, kept: torch.Tensor, masked: torch.Tensor) -> Table:
        layout = self._partition
        table = self._space.table(layout, len(kept))
        rows = layout.offsets[:-1] + np.outer([0, 1], layout.players_seen != 0)
        absent, present = self._space.planned(
            layout, lambda: torch.from_numpy(rows).to(kept.device)
        )
        table.values[absent] = masked.flatten(1).T
        table.values[present] = kept.flatten(1).T
        return table

    def _continue(
        self,
        first: int,
        tables: dict[Value, Table],
        fixed: Fixed,
        bitmasks: np.ndarray,
        places: np.ndarray,
    ) -> Outputs:
        for index, stage in enumerate(self._stages[first:], first):
            inputs = tuple(tables[value].layout for value in stage.inputs)
            asked = stage, inputs, fixed, len(places)
            layout = self._space.planned(asked, partial(_layout, *asked))
            if layout is None:
                break
            width = max(_channels(stage.result), stage.operation.sources.shape[1])
            if layout.rows * width > self._space.sizes.table and layout.players_seen.any():
                bit = self._space.planned((_most_seen, layout), partial(_most_seen, layout))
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

    def _compute(
        self, stage: Stage, tables: dict[Value, Table], layout: Layout, fixed: Fixed
    ) -> Table:
        inputs = [tables[value] for value in stage.inputs]
        result = self._space.table(layout, _channels(stage.result))
        for rows, values in stage.operation.compute(inputs, result, fixed, self._space):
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
        room = self._space.sizes.dense // widest
        largest = _LARGEST_CPU_BATCH if self._is_cpu else _LARGEST_ACCELERATOR_BATCH
        power_of_two = 1 << int(np.log2(np.clip(room, 2, largest)))
        size = self._batch_size or power_of_two
        states = {
            value: self._space.planned(
                (table.layout, bitmasks.tobytes()),
                partial(table.layout.states_under, bitmasks, self._space.device),
            )
            for value, table in tables.items()
        }

        def maps(value: Value, rows: slice) -> torch.Tensor:
            """Ordinary feature maps: channels last for a processor's kernels, and else first."""
            of_masks, column, first = states[value]
            found = tables[value].gather(of_masks[rows][:, column] + first)
            shape = value.shape or ()
            if len(shape) == 1:
                return found[:, 0]
            found = found.view(len(found), *shape[1:], shape[0]).permute(0, 3, 1, 2)
            return found if self._is_cpu else found.contiguous()

        def finish(rows: slice) -> tuple[np.ndarray, Any]:
            masks = bitmasks[rows]
            known = {value: maps(value, rows) for value in tables}
            for position, step in enumerate(steps, start):
                known[step.result] = self._dense_form(step)(known, len(masks))
                self._drop_unneeded(known, position + 1)
            return places[rows], self._trace.output(known, len(masks))

        return in_batches(len(places), size, finish)

    def _dense_form(self, step: Step) -> DenseStep:
        if step.name != "conv2d" or not (self._is_cpu and torch.is_tensor(step.args[1])):
            return step
        if step.result not in self._dense_steps:
            self._dense_steps[step.result] = _tuned_convolution(step)
        return self._dense_steps[step.result]

    def _drop_unneeded(self, known: dict[Value, Any], next_step: int) -> None:
        for value in [value for value in known if self._last_use.get(value, -1) < next_step]:
            del known[value]


def _layout(stage: Stage, inputs: Sequence[Layout], fixed: Fixed, masks: int) -> Layout | None:
    """The layout of the stage's result, or None if dense batches are cheaper from here."""
    players_seen = stage.operation.players_seen(inputs, fixed)
    if np.bitwise_count(players_seen).max() > _MOST_SEEN:
        return None
    layout = Layout(players_seen)
    return layout if stage.operation.pays(inputs, layout, masks) else None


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
    bits = [1 << player for player in range(int(layout.players_seen.max()).bit_length())]
    return max(bits, key=lambda bit: int(layout.states[layout.players_seen & bit != 0].sum()))
