"""A transformer's masks, without the last products at the positions that its score never reads.

A classifier that reads only its first or last token needs most of its last block there alone. One
gradient suggests which linear layers those are. What is skipped is then filled with NaN, so any
score that did read it would be NaN too: every finite score proves the skip for its own mask.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from conceptlens.interactions.game.evaluators.plain import Plain
from conceptlens.network.outputs import Output

# With fewer masks, the one gradient costs more than the skip saves. A judgement, of speed alone.
_FEWEST_MASKS = 128
# So does intercepting each call, if no linear layer has as many inputs as this.
_NARROWEST = 64


class ReadPositions(Plain):
    """For a module with wide linear layers, other than PyTorch's own fused attention."""

    checked_masks = 2  # If it gives way, the plain path's checks must fit the budget too.

    def applies(self, coalitions: np.ndarray, path: str) -> bool:
        module = self.network.module
        plans = self.network.plans
        if path != "auto" or len(coalitions) < _FEWEST_MASKS or module is None:
            return False
        if ReadPositions not in plans:
            layers = list(module.modules())
            is_wide = any(getattr(each, "in_features", 0) >= _NARROWEST for each in layers)
            is_fused = any(isinstance(each, torch.nn.MultiheadAttention) for each in layers)
            would_keep_nan = any(hasattr(each, "observer_enabled") for each in layers)
            suits = is_wide and not (is_fused or would_keep_nan or self.masker.hidden_state)
            plans[ReadPositions] = self._read_positions() if suits else {}
        return bool(plans[ReadPositions])

    def give_way(self, cause: Exception) -> None:
        """The plain path then gives the right answer, or names the fault."""
        self.network.plans[ReadPositions] = {}

    def _runner(self, coalitions: np.ndarray) -> Callable[[slice], Output]:
        run = super()._runner(coalitions)
        positions = self.network.plans[ReadPositions]

        def at_one_position(call: int, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
            if call not in positions:
                return functional.linear(x, *weights)
            result = x.new_full((*x.shape[:2], len(weights[0])), torch.nan)
            result[:, positions[call]] = functional.linear(x[:, positions[call]], *weights)
            return result

        def skipping(rows: slice) -> Output:
            with self.network.intercepted(_SequenceLinears(at_one_position)):
                return run(rows)

        return skipping

    def _read_positions(self) -> dict[int, int]:
        """0 or −1, for each linear layer whose result has a gradient at that position alone."""
        probes: list[torch.Tensor] = []

        def probed(call: int, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
            result = functional.linear(x, *weights)
            probes.append(torch.zeros_like(result, requires_grad=True))
            return result + probes[-1]

        assert self.scorer is not None
        run = super()._runner(np.ones((1, len(self.masker.players)), dtype=bool))
        try:
            with torch.enable_grad():
                with self.network.intercepted(_SequenceLinears(probed)):
                    score = self.scorer(run(slice(None)), 1).sum()
                slopes = torch.autograd.grad(score, probes, materialize_grads=True)
        except Exception:  # No such layer, or no gradient: there is nothing to skip.
            return {}
        sizes = [slope.shape[1] for slope in slopes]
        is_read = torch.cat([slope.any(dim=2).any(dim=0) for slope in slopes]).cpu().split(sizes)
        return {
            call: end
            for call, read in enumerate(is_read)
            for end in (0, -1)
            if len(read) > 1 and read.sum() == 1 and read[end]
        }


class _SequenceLinears(TorchFunctionMode):
    """Gives each linear layer on ``(batch, positions, width)`` to ``handle``, with its number."""

    def __init__(self, handle: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._handle = handle
        self._calls = 0

    def __enter__(self) -> Self:
        self._calls = 0
        super().__enter__()
        return self

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is not functional.linear or kwargs or args[0].ndim != 3:
            return func(*args, **(kwargs or {}))
        self._calls += 1
        return self._handle(self._calls - 1, *args)
