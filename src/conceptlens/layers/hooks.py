"""Reading a layer, replacing it, and differentiating with respect to it.

Hooks exist only during one pass. Call ``run`` and ``gradients`` inside ``Network.running``.
"""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from conceptlens.core.errors import ConceptLensError
from conceptlens.layers.axes import LayerTensor, batch_axis, channel_axis, real_tokens
from conceptlens.layers.naming import Layer, Layers, find_layers, module_of, swapped
from conceptlens.network.batches import Batch, is_tokenized, length, map_leaves
from conceptlens.network.modes import layer_by_layer
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer
from conceptlens.network.tokens import decoder_opening
from conceptlens.readers.inspection import unwrapped

_T = TypeVar("_T")
# Given a layer's activation, returns values to put in its place, or None to leave it.
Visit = Callable[[LayerTensor], torch.Tensor | None]


class _Stop(BaseException):
    """Ends a pass early. It is no ``Exception``, so no handler in the model can swallow it."""


class _AmbiguousAxes(BaseException):
    """Ends a pass in which a layer's first two axes both have the batch's length."""


@contextmanager
def hooked(
    root: torch.nn.Module,
    after: Sequence[tuple[torch.nn.Module, Callable[..., Any]]],
    before: Sequence[tuple[torch.nn.Module, Callable[..., Any]]] = (),
) -> Iterator[None]:
    """Place forward hooks that fire in this thread alone, and remove them however it ends."""
    thread = threading.get_ident()

    def in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: hook(*arguments) if threading.get_ident() == thread else None

    with layer_by_layer(root), ExitStack() as stack:
        for module, hook in before:
            stack.enter_context(module.register_forward_pre_hook(in_this_thread(hook)))
        for module, hook in after:
            stack.enter_context(module.register_forward_hook(in_this_thread(hook)))
        yield


class HookedLayers:
    """Some layers of a network. It remembers their axes, so that all batches are read alike.

    Attributes:
        completed: appends a language model's target to each prompt. The layers are still read and
            replaced at the prompt's own positions alone.
    """

    completed: Callable[[Batch], Batch] | None = None

    def __init__(self, network: Network, layers: Layers) -> None:
        self.network = network
        self.layers = find_layers(network, layers)
        self._root = module_of(network)
        self._axes: dict[str, tuple[int, int]] = {}
        self._calls_checked = False

    @property
    def name(self) -> str:
        """That of the only layer."""
        if len(self.layers) > 1:
            raise ConceptLensError(
                "This method works in one layer at a time. Call it once per layer."
            )
        return self.layers[0].name

    def scorer(self, first: Batch, *, target: Target | None, score: Score) -> Scorer:
        """The scorer that suits a batch of one example. Later passes give what it needs."""
        with self.network.running():
            scorer = choose_scorer(self.network, self.network(first), 1, target=target, score=score)
        self.completed = scorer.task.completed if scorer.task.lengthens else None
        return scorer

    def run(self, batch: Batch, visit: Visit, *, stop: bool = False) -> Any:
        """Run the model, showing each layer to ``visit``, which may replace it.

        What ``visit`` keeps it must copy, as a later in-place operation may overwrite it. With
        ``stop`` the pass ends at the deepest layer, once a whole pass has counted the calls.
        """
        batch = self.network.prepare(batch)
        try:
            return self._pass(batch, visit, stop=stop)
        except _AmbiguousAxes:
            # With one more example, only the batch axis grows.
            self._pass(map_leaves(_repeat_first, batch), lambda _: None, axis_if_ambiguous=0)
            return self._pass(batch, visit, stop=stop)

    def read(self, batch: Batch, reduce: Callable[[LayerTensor], _T]) -> dict[str, _T]:
        """``reduce`` of each layer's activation, in the order in which the layers run."""
        found: dict[str, _T] = {}
        with self.network.running():
            self.run(batch, lambda seen: found.update({seen.layer: reduce(seen)}), stop=True)
        return found

    def _pass(
        self,
        batch: Batch,
        visit: Visit,
        *,
        stop: bool = False,
        axis_if_ambiguous: int | None = None,
    ) -> Any:
        calls: Counter[str] = Counter()
        waiting = {layer.name for layer in self.layers}
        whole = batch if self.completed is None else self.completed(batch)

        def hook(layer: Layer, module: Any, arguments: Any, output: Any) -> Any:
            calls[layer.name] += 1
            if calls[layer.name] != (layer.call or 0) + 1:
                return None
            old = layer.select(output)
            appended = 0 if whole is batch else self._appended(layer, old, batch, whole)
            own = old[:, :-appended] if appended else old
            new = visit(self._activation(layer, own, batch, axis_if_ambiguous))
            waiting.remove(layer.name)
            if stop and self._calls_checked and not waiting:
                raise _Stop
            if new is None:
                return None
            new = self._restore(layer, own, new)
            if appended:
                new = torch.cat([new, old[:, -appended:]], dim=1)
            return swapped(output, old, new)

        output = None
        with (
            hooked(self._root, [(each.module, partial(hook, each)) for each in self.layers]),
            suppress(_Stop),
        ):
            output = self.network(whole)
        for layer in self.layers:
            _check_calls(layer, calls[layer.name])
        self._calls_checked = True
        return output

    def _appended(self, layer: Layer, values: torch.Tensor, batch: Batch, whole: Batch) -> int:
        """How many of a layer's last positions belong to the target."""
        tokens = whole["input_ids"]
        own = batch["input_ids"].shape[1]
        if "decoder_input_ids" in whole:
            if layer.module not in unwrapped(self._root, adapters=True).get_decoder().modules():
                return 0
            tokens = whole["decoder_input_ids"]
            own = len(decoder_opening(self.network.bundle))
        return int(tokens.shape[1] - own) if values.shape[:2] == tokens.shape else 0

    def gradients(
        self,
        batch: Batch,
        score: Callable[[Any], torch.Tensor],
        *,
        nudge: float = 0,
        watch: Callable[[LayerTensor], None] = lambda _: None,
    ) -> dict[str, LayerTensor]:
        """The gradient of each example's ``score(output)`` at each layer, from one pass.

        ``watch`` sees the activations, which then grow by the share ``nudge``.
        """
        probes: dict[str, LayerTensor] = {}

        def add_probe(activation: LayerTensor) -> torch.Tensor:
            watch(activation)
            # The sum is a new tensor, so an in-place operation downstream leaves the probe whole.
            probe = torch.zeros_like(activation.values, requires_grad=True)
            probes[activation.layer] = dataclasses.replace(activation, values=probe)
            return (activation.values * (1 + nudge) if nudge else activation.values) + probe

        total = score(self.run(batch, add_probe)).sum()
        zeros = [probe.values for probe in probes.values()]
        found = _differentiate(total, zeros) if total.requires_grad else zeros
        return {
            name: dataclasses.replace(probe, values=gradient)
            for (name, probe), gradient in zip(probes.items(), found, strict=True)
        }

    def _activation(
        self, layer: Layer, tensor: Any, batch: Batch, axis_if_ambiguous: int | None
    ) -> LayerTensor:
        name = layer.name
        rows = length(batch)
        if isinstance(tensor, PackedSequence):
            values, lengths = pad_packed_sequence(tensor, batch_first=True)
            is_step = torch.arange(values.shape[1]) < lengths[:, None]
            return LayerTensor(name, values, is_real=is_step, is_sequence=True)
        if name not in self._axes:
            axis = batch_axis(layer, tensor.shape, rows)
            if axis is None:
                axis = axis_if_ambiguous
            if axis is None:
                raise _AmbiguousAxes
            self._axes[name] = axis, channel_axis(self._root, layer, tensor.movedim(axis, 0).shape)
        axis, channels = self._axes[name]
        if tensor.ndim <= axis or tensor.shape[axis] != rows:
            raise ConceptLensError(
                f"For {rows} examples the layer {name!r} has shape {tuple(tensor.shape)}, which is "
                "not one activation per example. Choose another layer."
            )
        values = tensor.movedim(axis, 0)
        is_state = isinstance(layer.module, torch.nn.RNNBase) and layer.part > 0
        if values.ndim != 3 or is_state:
            return LayerTensor(name, values, channels)
        is_real, reads_padding = real_tokens(self._root, batch)
        tokens = values.shape[1 if channels == -1 else 2]
        if is_real is not None and is_real.shape != (rows, tokens):
            is_real = None
        return LayerTensor(
            name,
            values,
            channel_axis=channels,
            is_real=is_real,
            is_sequence=channels == -1 or is_real is not None,
            reads_padding=reads_padding,
            of_text=is_tokenized(batch),
        )

    def _restore(self, layer: Layer, old: Any, new: torch.Tensor) -> Any:
        """Put values whose batch axis is first back into the form that the module gave."""
        if not isinstance(old, PackedSequence):
            return new.movedim(0, self._axes[layer.name][0])
        lengths = (old.batch_sizes > torch.arange(len(new))[:, None]).sum(dim=1)
        ordered = new if old.sorted_indices is None else new[old.sorted_indices]
        return old._replace(data=pack_padded_sequence(ordered, lengths, batch_first=True).data)


def no_gradient(layer: Layer) -> ConceptLensError:
    remedy = 'Choose another layer, or score="logit" if a probability has saturated.'
    if isinstance(layer.module, torch.nn.RNNBase) and layer.part == 0:
        remedy = f"If the model reads the final hidden state, choose '{layer.name}[1]'."
    return ConceptLensError(
        f"The score has no gradient at the layer {layer.name!r}: it is zero for every input. "
        "Either the score does not depend on this layer, or the path between them passes through "
        "detach, no_grad, NumPy or dead units. " + remedy
    )


def _repeat_first(leaf: Any) -> Any:
    return torch.cat([leaf[:1], leaf]) if torch.is_tensor(leaf) else leaf[:1] + leaf


def _differentiate(total: torch.Tensor, probes: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    try:
        return torch.autograd.grad(total, probes, materialize_grads=True)
    except RuntimeError as error:
        if "inplace operation" not in str(error) and "not implemented" not in str(error):
            raise
        raise ConceptLensError(
            f"PyTorch cannot differentiate the model after the chosen layer: {error} "
            "Choose a later layer, or use explain, which needs no gradients."
        ) from error


def _check_calls(layer: Layer, calls: int) -> None:
    if calls == 0:
        raise ConceptLensError(
            f"The layer {layer.name!r} is never called when the model runs. "
            "Choose one that is: the command `conceptlens layers` lists them."
        )
    is_ambiguous = layer.call is None and calls > 1
    is_missing = layer.call is not None and layer.call >= calls
    if is_ambiguous or is_missing:
        path = layer.name.partition("[")[0].partition("@")[0]
        how = "once" if calls == 1 else f"{calls} times"
        raise ConceptLensError(
            f"The module of the layer {layer.name!r} is called {how} in one forward pass. Choose a "
            f"call, from '{path}@0' to '{path}@{calls - 1}'."
        )
