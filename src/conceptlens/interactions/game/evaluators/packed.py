"""Many small exact games in one call of the model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils import _pytree as pytree

from conceptlens.core.errors import ConceptLensError
from conceptlens.games.transform import every_coalition, full_and_empty
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.game.evaluators.base import Evaluator, Outputs
from conceptlens.network.batches import Batch, concatenate, leaves
from conceptlens.network.network import Network
from conceptlens.network.oracle import check_batches
from conceptlens.network.outputs import output_matrix

_Form = tuple[object, ...]


class Packed(Evaluator):
    """Looks outputs up in a batch that ``pack`` has run for several games together."""

    def applies(self, coalitions: np.ndarray, path: str) -> bool:
        return self.masker in self.network.plans.get(Packed, ())

    def outputs(self, coalitions: np.ndarray) -> Outputs:
        output, first, total = self.network.plans[Packed][self.masker]
        active = coalitions[:, ~self.masker.inert]
        rows = first + active @ (1 << np.arange(active.shape[1]))

        def picked(leaf: Any) -> Any:
            return leaf[rows] if getattr(leaf, "shape", ())[:1] == (total,) else leaf

        yield np.arange(len(rows)), pytree.tree_map(picked, output)

    def give_way(self, cause: Exception) -> None:
        """Run apart, the games show what is wrong."""
        self.network.plans[Packed] = {}
        self.network.plans[pack] = "given up"


def pack(network: Network, group: Sequence[Masker]) -> None:
    """Run every mask of one of the ``packs``, or of some of its inputs, in one call."""
    network.plans[Packed] = {}
    if len(group) < 2:
        return
    starts = np.cumsum([0, *map(_masks, group)]).tolist()
    with suppress(ConceptLensError, MemoryError, RuntimeError):
        batch = concatenate([_every_mask(masker) for masker in group])
        check_batches(network, batch)
        if pack in network.plans or network.is_random or network.given_batch_size == 1:
            return
        output = network(batch)
        if isinstance(output, list) and np.isscalar(output[0]):
            output = np.array(output)
        output_matrix(output, starts[-1])  # Any other output may be too large to keep.
        network.plans[Packed] = {
            masker: (output, k, starts[-1]) for masker, k in zip(group, starts, strict=False)
        }


def packs(network: Network, maskers: Sequence[Masker]) -> Iterator[list[Masker]]:
    """Two or more inputs of one form whose masks all fit one batch."""
    alike: dict[_Form, list[Masker]] = defaultdict(list)
    room: dict[_Form, int] = {}
    for masker in maskers:
        ends = full_and_empty(len(masker.players))
        is_apart = masker.hidden_state or masker.first_tower is not None
        if not is_apart and not np.ptp(masker.lengths(ends)):
            whole = masker(ends[:1])
            form = _form(whole)
            alike[form].append(masker)
            room[form] = network.batch_size(whole)
    for form, some in alike.items():
        yield from (group for group in _filled(some, room[form]) if len(group) > 1)


def _filled(maskers: list[Masker], room: int) -> Iterator[list[Masker]]:
    """Consecutive groups, each closed when the next input's masks would exceed ``room``."""
    group: list[Masker] = []
    rows = 0
    for masker in maskers:
        if rows + _masks(masker) > room:
            yield group
            group = []
            rows = 0
        group.append(masker)
        rows += _masks(masker)
    yield group


def _masks(masker: Masker) -> int:
    return 1 << len(masker.active)


def _every_mask(masker: Masker) -> Batch:
    return masker(masker.with_inert(every_coalition(len(masker.active))))


def _form(batch: Batch) -> _Form:
    """Equal for batches that can be joined with no padding and no change of type."""

    def form(leaf: Any) -> Hashable:
        if isinstance(leaf, pd.DataFrame):
            return tuple(leaf.dtypes.items())
        if isinstance(leaf, np.ndarray | torch.Tensor):
            return str(leaf.dtype), tuple(leaf.shape)
        # Any other argument, such as a flag, has no rows to join.
        return "texts" if isinstance(leaf, list) and isinstance(leaf[0], str) else object()

    return (tuple(batch) if isinstance(batch, dict) else type(batch), *map(form, leaves(batch)))
