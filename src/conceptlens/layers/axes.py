"""Which axes of a layer's output are the batch, the channels and the positions."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.layers.naming import Layer
from conceptlens.layers.poolings import ENDS
from conceptlens.network.batches import Batch

_PADDING_FLAGS = ("src_key_padding_mask", "key_padding_mask")


@dataclass(frozen=True)
class Activation:
    """A layer's output, or a gradient of its shape, with the batch axis first.

    Attributes:
        values: ``(m, ...)``.
        channel_axis: 1 for a convolution's maps, and -1 for tokens and vectors.
        real: boolean ``(m, tokens)``, false on padding; None where there is no padding.
        is_sequence: whether the positions are tokens or time steps.
        reads_padding: whether the model may read the padding, as nothing told it where that is.
    """

    values: torch.Tensor
    channel_axis: int
    real: torch.Tensor | None
    is_sequence: bool
    reads_padding: bool = False

    def rows(self, pooling: str, *, gradient: bool = False) -> torch.Tensor:
        """One new vector an example: all the values, their mean over real positions, or an end's.

        Moving every position along c moves the mean along c, and changes the score by the sum of
        the positions' gradients. So a gradient is summed where an activation is averaged.
        """
        values = self.values.detach()
        dtype = torch.promote_types(values.dtype, torch.float32)
        values = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        is_averaged = pooling == "mean" and not gradient
        if self.real is not None and (is_averaged or not self.reads_padding):
            padding = ~self.real.to(values.device)
            values.masked_fill_(padding.unsqueeze(self.channel_axis), 0)
        if pooling == "flatten" or values.ndim < 3:
            return values.reshape(len(values), -1)
        values = values.movedim(self.channel_axis, 1).flatten(2)
        total = values.sum(dim=2)
        if gradient:
            return total
        if pooling != "mean":
            return values[torch.arange(len(values)), :, self.end(pooling, values.shape[2])]
        if self.real is None:
            return total / values.shape[2]
        return total / self.real.sum(dim=1, keepdim=True).clamp(min=1).to(total)

    def end(self, which: str, positions: int) -> torch.Tensor:
        """``(m,)``: each example's ``"first"`` or ``"last"`` real position."""
        real = torch.ones(len(self.values), positions, dtype=torch.int)
        if self.real is not None:
            real = self.real.cpu().int()
        return real.argmax(dim=1) if which == "first" else positions - 1 - real.flip(1).argmax(1)


def batch_axis(layer: Layer, shape: torch.Size, rows: int) -> int | None:
    """0, or 1 for the layers that put time first. None if both axes have the batch's length."""
    if isinstance(layer.module, torch.nn.RNNBase) and len(shape) == 3:
        return 0 if layer.module.batch_first and layer.part == 0 else 1
    if len(shape) != 3 or shape[1] != rows:
        return 0
    return 1 if shape[0] != rows else None


def channel_axis(root: torch.nn.Module, layer: Layer, shape: torch.Size) -> int:
    """Where the nearest module upstream that states its width has put that many values."""
    if len(shape) < 3:
        return -1
    for module in _upstream(root, layer):
        sizes = vars(module)
        if shape[1] in map(sizes.get, ("out_channels", "num_features", "num_channels")):
            if not isinstance(module, torch.nn.Linear) and not list(module.children()):
                return 1
        elif isinstance(module, torch.nn.RNNBase):
            return -1
        last = shape[-1]
        if last in map(sizes.get, ("out_features", "embedding_dim")) or (
            type(module) is torch.nn.LayerNorm and module.normalized_shape == (last,)
        ):
            return -1
    return -1 if len(shape) == 3 else 1


def real_tokens(root: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor | None, bool]:
    """Boolean ``(m, tokens)``, and whether the model may read the padding all the same.

    A mask or lengths tell the model to skip it. A padding index only fixes one embedding.
    """
    if isinstance(batch, Mapping):
        arguments = dict(batch)
    else:
        given = batch if isinstance(batch, tuple) else (batch,)
        names = [*inspect.signature(root.forward).parameters, *range(len(given))]
        arguments = dict(zip(names, given, strict=False))
    tensors = {str(name): each for name, each in arguments.items() if torch.is_tensor(each)}
    first = next(iter(tensors.values()), None)
    if first is None or first.ndim < 2:
        return None, False
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and "mask" in name:
            return _real_in_mask(name, tensor != 0), False
        if tensor.ndim == 1 and name.endswith(("lengths", "lens")):
            return torch.arange(first.shape[1], device=tensor.device) < tensor[:, None], False
    embedding = next((each for each in root.modules() if type(each) is torch.nn.Embedding), None)
    if embedding is None or embedding.padding_idx is None or first.is_floating_point():
        return None, False
    return (first != embedding.padding_idx if first.ndim == 2 else None), True


def choose_pooling(activation: Activation, name: str, pooling: str, width: int | None) -> str:
    """Settle ``"auto"``: by the ``width`` of given directions, or else by the kind of layer."""
    if pooling == "auto":
        pooling = "mean" if activation.is_sequence else "flatten"
    if width is None:
        return pooling
    values = activation.values
    flat = values[0].numel()
    channels = values.shape[activation.channel_axis] if values.ndim > 1 else 1
    if width not in (flat, channels):
        choices = f"{flat:,}" if flat == channels else f"{flat:,}, or {channels:,} for its channels"
        raise ConceptLensError(
            f"The directions are {width:,} wide, but the layer {name!r} has shape "
            f"{tuple(values.shape[1:])}, which takes a width of {choices}. "
            "Give directions from this layer of this model, for inputs of this size."
        )
    if width != channels:
        return "flatten"
    return "mean" if pooling == "flatten" else pooling


def ends_that_hold(gradient: Activation) -> set[str]:
    """The ends of a sequence outside which a gradient is zero, as when a class token is read."""
    if not gradient.is_sequence:
        return set()
    reached = gradient.values.any(dim=gradient.channel_axis).cpu()
    places = {which: gradient.end(which, reached.shape[1])[:, None] for which in ENDS}
    return {which for which, at in places.items() if reached.gather(1, at).sum() == reached.sum()}


def _real_in_mask(name: str, flags: torch.Tensor) -> torch.Tensor:
    if name == "attention_mask":
        return flags
    if name in _PADDING_FLAGS:
        return ~flags
    # Other masks follow either convention. One end is real in every row, whichever side is padded.
    return flags == flags[0, 0 if (flags[:, 0] == flags[0, 0]).all() else -1]


def _upstream(root: torch.nn.Module, layer: Layer) -> list[torch.nn.Module]:
    """The layer's own modules and those defined before it, nearest first."""
    modules = list(root.modules())
    return modules[max(map(modules.index, layer.module.modules())) :: -1]
