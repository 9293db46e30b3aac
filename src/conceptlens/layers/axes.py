"""Which axes of a layer's output are the batch, the channels and the positions."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from conceptlens.core.errors import ConceptLensError
from conceptlens.layers import ENDS
from conceptlens.layers.naming import Layer
from conceptlens.network.batches import Batch

_PADDING_FLAGS = ("src_key_padding_mask", "key_padding_mask")


@dataclass(frozen=True)
class LayerTensor:
    """A layer's output, or a gradient of its shape, with the batch axis first.

    Attributes:
        layer: the layer's name.
        values: ``(m, ...)``.
        channel_axis: 1 for a convolution's maps, and -1 for tokens and vectors.
        is_real: boolean ``(m, tokens)``, false on padding; None where there is no padding.
        is_sequence: whether the positions are tokens or time steps.
        reads_padding: whether the model may read the padding, as nothing told it where that is.
        of_text: whether the examples are texts, which differ in length at any layer.
        lengths: ``(m,)``, each sequence's length in its own batch, where batches were joined.
    """

    layer: str
    values: torch.Tensor
    channel_axis: int = -1
    is_real: torch.Tensor | None = None
    is_sequence: bool = False
    reads_padding: bool = False
    of_text: bool = False
    lengths: torch.Tensor | None = None

    @property
    def token_axis(self) -> int:
        return 1 if self.channel_axis == -1 else 2

    @property
    def channels(self) -> int:
        return self.values.shape[self.channel_axis] if self.values.ndim > 1 else 1

    @property
    def length(self) -> int:
        """How many tokens or steps there are; 0 if the examples cannot differ in that."""
        return self.values.shape[self.token_axis] if self.is_sequence or self.of_text else 0

    def padded(self, width: int) -> "LayerTensor":
        """A sequence with zeros after it, until an example holds ``width`` values."""
        if not self.length:
            return self
        more = width // self.channels - self.length
        if more <= 0:
            return self
        values = functional.pad(self.values, (0, 0, 0, more) if self.token_axis == 1 else (0, more))
        return replace(self, values=values, is_real=functional.pad(self.read_by("mean"), (0, more)))

    def by_position(self, pooling: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The values ``(m, positions, channels)``, and which of those ``pooling`` reads."""
        values = widened(self.values).cpu()
        if pooling == "flatten" or values.ndim < 3:
            return values.reshape(len(values), 1, -1), torch.ones(len(values), 1, dtype=torch.bool)
        return values.movedim(self.channel_axis, -1).flatten(1, -2), self.read_by(pooling).cpu()

    def read_by(self, pooling: str) -> torch.Tensor:
        """Boolean ``(m, positions)``: the real ones, or the first or last of those."""
        positions = self.values[0].numel() // self.channels
        device = self.values.device
        if self.is_real is None:
            flags = torch.ones(len(self.values), positions, dtype=torch.bool, device=device)
        else:
            flags = self.is_real.to(device)
        if pooling not in ENDS:
            return flags
        # argmax gives the first of equal values, and the count of real positions peaks at the last.
        counts = flags if pooling == "first" else flags.cumsum(dim=1)
        places = counts.int().argmax(dim=1)
        return torch.arange(positions, device=device) == places[:, None]

    def rows(self, pooling: str, *, gradient: bool = False) -> torch.Tensor:
        """One new vector an example: all the values, their mean over real positions, or an end's.

        Moving every position along c moves the mean along c, and changes the score by the sum of
        the positions' gradients. So a gradient is summed where an activation is averaged.
        """
        values = widened(self.values).clone(memory_format=torch.contiguous_format)
        is_averaged = pooling == "mean" and not gradient
        if self.is_real is not None and (is_averaged or not self.reads_padding):
            padding = ~self.is_real.to(values.device)
            values.masked_fill_(padding.unsqueeze(self.channel_axis), 0)
        if pooling == "flatten" or values.ndim < 3:
            return values.reshape(len(values), -1)
        values = values.movedim(self.channel_axis, 1).flatten(2)
        total = values.sum(dim=2)
        if gradient:
            return total
        if pooling != "mean":
            return values.masked_fill_(~self.read_by(pooling)[:, None], 0).sum(dim=2)
        if self.is_real is None:
            return total / values.shape[2]
        return total / self.is_real.sum(dim=1, keepdim=True).clamp(min=1).to(total)

    def pooling(self, wanted: str, width: int | None) -> str:
        """Settle ``"auto"``: by the ``width`` of given directions, or else by the kind of layer."""
        if wanted == "auto":
            wanted = "mean" if self.is_sequence else "flatten"
        if width is None:
            return wanted
        if width == self.channels:
            return "mean" if wanted == "flatten" else wanted
        flat = (self.padded(width) if self.of_text else self).values[0].numel()
        if width == flat:
            return "flatten"
        narrow = "" if flat == self.channels else f", or {self.channels:,} for its channels"
        raise ConceptLensError(
            f"The directions are {width:,} wide, but the layer {self.layer!r} has shape "
            f"{tuple(self.values.shape[1:])}, which needs a width of {flat:,}{narrow}. Give "
            "directions from this layer of this model, for inputs of this size."
        )

    def ends_that_hold(self) -> torch.Tensor:
        """For each of ``ENDS``, whether a gradient is zero elsewhere, as with a class token."""
        if not self.is_sequence:
            return torch.zeros(len(ENDS), dtype=torch.bool)
        reached = self.values.any(dim=self.channel_axis)
        return torch.stack([~(reached & ~self.read_by(end)).any() for end in ENDS])


def only_end(ends: torch.Tensor) -> str | None:
    """The end that holds all the gradient, if ``ends_that_hold`` leaves just one."""
    return ENDS[int(ends.nonzero())] if ends.sum() == 1 else None


def copy_on_cpu(values: torch.Tensor) -> torch.Tensor:
    """In at least float32, and safe from the model's later in-place operations."""
    return widened(values).to("cpu", copy=True)


def widened(values: torch.Tensor) -> torch.Tensor:
    """In at least float32, and without a gradient. It may share their memory."""
    return values.detach().to(torch.promote_types(values.dtype, torch.float32))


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


def _real_in_mask(name: str, flags: torch.Tensor) -> torch.Tensor:
    if name == "attention_mask":
        return flags
    if name in _PADDING_FLAGS:
        return ~flags
    # Other masks follow either convention. One end is real in every row, whichever side is padded.
    real_end = 0 if (flags[:, 0] == flags[0, 0]).all() else -1
    return flags == flags[0, real_end]


def _upstream(root: torch.nn.Module, layer: Layer) -> list[torch.nn.Module]:
    """The layer's own modules and those defined before it, nearest first."""
    modules = list(root.modules())
    last = max(modules.index(module) for module in layer.module.modules())
    return modules[last::-1]
