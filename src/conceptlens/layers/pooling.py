"""How each layer's positions become one vector: settled once, and then the same for every set."""

from collections.abc import Mapping

import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.inputs.examples import Examples
from conceptlens.layers import ENDS, POOLINGS
from conceptlens.layers.axes import LayerTensor, only_end
from conceptlens.layers.hooks import HookedLayers
from conceptlens.network.batches import is_tokenized, pick


class Pooling:
    """The pooling and the width of each layer, as the first examples and gradients settle them.

    Args:
        given: for layers whose directions are given, their width and pooling.

    Attributes:
        settled: the pooling of each layer that has been read, which is never ``"auto"``.
    """

    def __init__(
        self, hooks: HookedLayers, wanted: str, given: Mapping[str, tuple[int, str]]
    ) -> None:
        check_choice("pooling", wanted, POOLINGS)
        self.settled: dict[str, str] = {}
        self._hooks = hooks
        self._wanted = {layer.name: wanted for layer in hooks.layers}
        self._widths: dict[str, int] = {}
        for name, (width, pooling) in given.items():
            self._widths[name] = width
            if wanted == "auto":
                self._wanted[name] = pooling
        # For each of ENDS, whether all gradients so far were zero elsewhere.
        self._ends: dict[str, torch.Tensor] = {}

    def fit_longest_text(self, examples: Examples) -> None:
        """A flattened text is followed by zeros, up to the length of the first set's longest."""
        if self._widths:
            return
        network = self._hooks.network
        first = network.prepare(examples.first())
        if not is_tokenized(first):
            return

        def keep_width(tensor: LayerTensor) -> None:
            if tensor.length and tensor.pooling(self._wanted[tensor.layer], None) == "flatten":
                self._widths[tensor.layer] = tensor.values[0].numel()

        self._hooks.read(first, keep_width)
        if self._widths:
            batches = map(network.prepare, examples.batches(slice(0, len(examples))))
            longest = max(batches, key=lambda batch: batch["input_ids"].shape[1])
            self._hooks.read(pick(longest, slice(0, 1)), keep_width)

    def pooled(
        self, tensor: LayerTensor, examples: Examples, *, gradient: bool = False
    ) -> LayerTensor:
        """A batch of the examples, as new values ``(m, width)``."""
        name = tensor.layer
        if name not in self.settled:
            self.settled[name] = tensor.pooling(self._wanted[name], self._widths.get(name))
        if gradient and self._wanted[name] == "auto":
            self._ends[name] = tensor.ends_that_hold() & self._ends.get(name, True)
        if tensor.of_text:
            tensor = tensor.padded(self._widths.get(name, 0))
        rows = tensor.rows(self.settled[name], gradient=gradient)
        width = self._widths.setdefault(name, rows.shape[1])
        if rows.shape[1] != width:
            raise ConceptLensError(
                f"The layer {name!r} is {rows.shape[1]:,} wide for some of {examples.name}, and "
                f"{width:,} wide for earlier examples. Give examples of one size, "
                'or average over positions with pooling="mean".'
            )
        return LayerTensor(name, rows)

    def candidates(
        self, tensor: LayerTensor, examples: Examples
    ) -> dict[tuple[str, str], torch.Tensor]:
        """A batch's rows by layer and pooling, for each that ``follow_gradients`` may choose."""
        name = tensor.layer
        rows = self.pooled(tensor, examples).values
        found = {(name, self.settled[name]): rows}
        if tensor.is_sequence and self._wanted[name] == "auto":
            for end in ENDS:
                found[name, end] = tensor.rows(end)
        return found

    def follow_gradients(self) -> None:
        """Pool a sequence at one end, if the gradients show that the model reads only that one.

        A mean over positions that the model never reads would hide the concept.
        """
        for name, ends in self._ends.items():
            if self.settled[name] == "mean":
                self.settled[name] = only_end(ends) or "mean"
