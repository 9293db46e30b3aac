"""Many prompts through a causal language model, with each distinct beginning computed once.

Sorted, the prompts are the paths of a tree. Its nodes go to the unmodified model as one sequence,
with their depths as positions and a mask in which each sees only its ancestors. From one pass to
the next, the keys and values of the last path are kept.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from conceptlens.core.batching import in_batches
from conceptlens.network.network import Network
from conceptlens.readers.inspection import unwrapped

# Attention within a pass is quadratic, and a pass with few tokens leaves the device idle.
# These are a judgement between the two.
_TOKENS_IN_A_CPU_PASS = 384
_TOKENS_IN_AN_ACCELERATOR_PASS = 2048
NO_TOKEN = -1


@dataclass(frozen=True)
class Tree:
    """Prompts in sorted order, which was the ``order`` of those given.

    Attributes:
        tokens: ``(m, longest)``, filled up with ``NO_TOKEN``.
        shared: how many first tokens each takes over from the one before it.
    """

    order: np.ndarray
    tokens: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, before: np.ndarray, steps: int) -> Self:
        """``before`` ran last. A prompt's last ``steps`` tokens are its own, for their logits."""
        order = np.lexsort(tokens.T[::-1])
        tokens = tokens[order]
        first = np.full(tokens.shape[1], NO_TOKEN)
        first[: len(before)] = before[: len(first)]
        same = np.logical_and.accumulate(tokens == np.vstack([first, tokens[:-1]]), axis=1)
        lengths = (tokens != NO_TOKEN).sum(axis=1)
        return cls(order, tokens, lengths, np.minimum(same.sum(axis=1), lengths - steps))

    @property
    def nodes(self) -> int:
        return int((self.lengths - self.shared).sum())


class PrefixModel:
    """A Hugging Face language model. Use it inside ``Network.running``.

    Attributes:
        last: the tokens of the path whose keys and values are kept.
    """

    def __init__(self, network: Network, steps: int) -> None:
        self._network = network
        self.steps = steps
        self.last = np.zeros(0, dtype=np.int64)
        takes = inspect.signature(unwrapped(network.module, adapters=True).forward).parameters
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        self._kept: list[list[torch.Tensor]] = []

    def logits(self, tree: Tree) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield positions among the given prompts, with their logits ``(m, steps, vocabulary)``."""
        is_cpu = self._network.device.type == "cpu"
        room = _TOKENS_IN_A_CPU_PASS if is_cpu else _TOKENS_IN_AN_ACCELERATOR_PASS
        usual = np.mean((tree.lengths - tree.shared)[1:]) if len(tree.order) > 1 else 1
        size = self._network.given_batch_size or max(int(room / usual), 1)
        return in_batches(len(tree.order), size, lambda rows: self._pass(tree, rows))

    def _pass(self, tree: Tree, rows: slice) -> tuple[np.ndarray, torch.Tensor]:
        from transformers import DynamicCache

        shared = tree.shared[rows]
        lengths = tree.lengths[rows]
        places = np.arange(tree.tokens.shape[1])
        known = int(shared[0])
        is_new = (places >= shared[:, None]) & (places < lengths[:, None])
        ends = np.cumsum(lengths - shared)
        sees, path = _ancestors(shared, ends)
        wanted = (ends[:, None] + np.arange(-self.steps, 0)).ravel()
        wanted_here = self._on_device(wanted)
        path_here = self._on_device(path)
        mask = torch.zeros(sees.shape, dtype=self._network.dtype, device=self._network.device)
        mask.masked_fill_(~self._on_device(sees), torch.finfo(mask.dtype).min)
        cache: Any = DynamicCache()
        for layer, (keys, values) in enumerate(self._kept if known else ()):
            cache.update(keys[:, :, :known], values[:, :, :known], layer)
        batch = {
            "input_ids": self._on_device(tree.tokens[rows][is_new])[None],
            "position_ids": self._on_device(is_new.nonzero()[1])[None],
            "attention_mask": mask[None, None],
            "logits_to_keep": wanted_here,
            self._cache_argument: cache,
            "use_cache": True,
        }
        logits = self._network(batch).logits[0]
        if len(logits) != len(wanted):  # The model gives those of every position.
            logits = logits[wanted_here]
        self._kept = [[part[:, :, path_here] for part in layer[:2]] for layer in cache]
        self.last = tree.tokens[rows][-1, : lengths[-1]]
        return tree.order[rows], logits.unflatten(0, (-1, self.steps))

    def _on_device(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._network.device, non_blocking=True)


def _ancestors(shared: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each new node sees among the kept nodes and the new ones, and the last prompt's path."""
    known = shared[0]
    sees = np.zeros((ends[-1], known + ends[-1]), dtype=bool)
    path = np.arange(known)
    start = 0
    for inherited, end in zip(shared, ends, strict=True):
        sees[start:end, path[:inherited]] = True
        sees[start:end, known + start : known + end] = np.tri(end - start, dtype=bool)
        path = np.append(path[:inherited], np.arange(known + start, known + end))
        start = end
    return sees, path
