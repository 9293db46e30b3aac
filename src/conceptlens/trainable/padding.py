"""Running a batch of texts so that padding reaches no batch statistics.

Texts run in parts of equal length, but batch norm and whitening must see the whole batch at once.
So every part runs up to the next such layer, that layer is called once on all their real positions,
and the parts run again with its result. With k such layers in training, that takes k + 1 passes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from conceptlens.layers.axes import real_tokens
from conceptlens.layers.hooks import hooked
from conceptlens.network.batches import Batch, in_order
from conceptlens.network.network import Network
from conceptlens.trainable.whitening.layer import ConceptWhitening


def unpadded(network: Network, batch: Batch, run: Callable[[Batch], Tensor]) -> Tensor:
    """``run`` on each part of a batch that needs no padding, with the rows back in their order."""
    rows, batches = zip(*network.unpadded(batch), strict=True)
    prepared = [network.prepare(each) for each in batches]
    root = network.module
    norms: list[nn.Module] = [
        each
        for each in (() if root is None else root.modules())
        if each.training and isinstance(each, _BatchNorm | ConceptWhitening)
    ]
    if root is None or not norms or (len(prepared) == 1 and padding_of(root, prepared[0]) is None):
        outputs = [run(each) for each in prepared]
    else:
        outputs = _run_together([_Part(root, each) for each in prepared], norms, run)
    return in_order(list(zip(rows, outputs, strict=True)))


def padding_of(root: nn.Module, batch: Batch) -> Tensor | None:
    """Boolean ``(m, tokens)``, true where the user padded the batch; None if they did not."""
    is_real, _ = real_tokens(root, batch)
    return None if is_real is None or is_real.all() else ~is_real


class _ReachedNorm(BaseException):
    """Ends a pass early. It is no ``Exception``, so no handler in the model can swallow it."""


class _Part:
    """Some rows of a batch, on their way through the model.

    Attributes:
        results: what each call of a norm so far gives at the real positions, ``(positions, C)``.
        norm: the norm at which the last pass stopped.
        incoming: its input at the real positions, ``(positions, C, 1, ...)``.
        output: what ``run`` gave, once a pass has reached the end.
    """

    norm: nn.Module
    incoming: Tensor

    def __init__(self, root: nn.Module, batch: Batch) -> None:
        self._root = root
        self._batch = batch
        self._padding = padding_of(root, batch)
        self.results: list[Tensor] = []
        self.output: Tensor | None = None

    def advance(self, norms: list[nn.Module], run: Callable[[Batch], Tensor]) -> None:
        """Run up to the first call of a norm that has no result yet, or to the end."""
        unused = list(self.results)

        def wait(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if not unused:
                values = arguments[0]
                real = values.movedim(1, -1)[self._real(values)]
                self.norm = norm
                self.incoming = real.view(*real.shape, *[1] * (values.ndim - 2))
                raise _ReachedNorm

        def replace(norm: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            placed = output.movedim(1, -1).index_put((self._real(output),), unused.pop(0))
            return placed.movedim(-1, 1).contiguous()

        before = [(norm, wait) for norm in norms]
        after = [(norm, replace) for norm in norms]
        with _evaluating(norms), hooked(self._root, after, before), suppress(_ReachedNorm):
            self.output = run(self._batch)

    def _real(self, values: Tensor) -> Tensor:
        """Boolean ``(m, *positions)`` for ``(m, C, *positions)``."""
        shape = (len(values), *values.shape[2:])
        padding = self._padding
        # A model may also fold the tokens into the batch axis.
        if padding is not None and shape in (padding.shape, (padding.numel(),)):
            return ~padding.reshape(shape).to(values.device)
        return values.new_ones(shape, dtype=torch.bool)


def _run_together(
    parts: list[_Part], norms: list[nn.Module], run: Callable[[Batch], Tensor]
) -> list[Tensor]:
    waiting = parts
    while waiting:
        for part in waiting:
            part.advance(norms, run)
        waiting = [part for part in waiting if part.output is None]
        for norm in norms:
            arrived = [part for part in waiting if part.norm is norm]
            if arrived:
                joint = norm(torch.cat([part.incoming for part in arrived])).flatten(1)
                pieces = joint.split([len(part.incoming) for part in arrived])
                for part, piece in zip(arrived, pieces, strict=True):
                    part.results.append(piece)
    return [part.output for part in parts if part.output is not None]


@contextmanager
def _evaluating(norms: list[nn.Module]) -> Iterator[None]:
    """One part alone must not update the statistics. Padding gets the running ones."""
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True
