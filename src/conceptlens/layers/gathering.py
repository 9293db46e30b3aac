"""Gathering a set's batches into one tensor a layer: on the device, in memory or on disk."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import LayerTensor
from conceptlens.network.devices import memory_of

# Both are judgements. TCAV holds three sets at once (gradients, random examples and one concept's),
# and the model needs room beside them.
_SHARE_OF_DEVICE = 0.25
_BYTES_IN_MEMORY = 2**30


class PooledRows:
    """Pooled rows have one width, so each batch goes straight to its place in a matrix.

    Args:
        kind: what an error calls the values: ``"activations"`` or ``"gradients"``.
        device: where the matrices stay, if they are small enough for it.
    """

    def __init__(self, examples: Examples, kind: str, device: torch.device) -> None:
        self._examples = examples
        self._kind = kind
        self._device = device
        self._matrices: dict[str, torch.Tensor] = {}

    def add(self, rows: np.ndarray, found: Mapping[str, LayerTensor]) -> None:
        """Keep the values ``(m, width)`` of the examples ``rows`` at each layer."""
        if not self._matrices:
            self._matrices = self._empty_matrices(found)
        # Unlike an array of rows, a slice need not be sent to the device.
        places = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        for name, tensor in found.items():
            matrix = self._matrices[name]
            matrix[places] = tensor.values.to(matrix.device)

    def joined(self) -> dict[str, LayerTensor]:
        """The whole set. It is checked for NaN only here, since each check stalls a device."""
        for name, matrix in self._matrices.items():
            refuse_nan(matrix, self._kind, name, self._examples, np.arange(len(matrix)))
        return {name: LayerTensor(name, matrix) for name, matrix in self._matrices.items()}

    def _empty_matrices(self, found: Mapping[str, LayerTensor]) -> dict[str, torch.Tensor]:
        count = len(self._examples)
        size = count * sum(tensor.values[0].nbytes for tensor in found.values())
        is_accelerator = self._device.type != "cpu"
        fits_device = is_accelerator and size <= _SHARE_OF_DEVICE * memory_of(self._device)
        matrices = {}
        for name, tensor in found.items():
            shape = (count, tensor.values.shape[1])
            if fits_device:
                matrices[name] = tensor.values.to(self._device).new_empty(shape)
            elif size <= _BYTES_IN_MEMORY:
                matrices[name] = torch.empty(shape, dtype=tensor.values.dtype, device="cpu")
            else:
                matrices[name] = _on_disk(tensor.values.cpu(), shape)
        return matrices


class UnpooledBatches:
    """Sequences differ in length, so whole batches wait on the CPU until the longest is known."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._batches: dict[str, list[tuple[np.ndarray, LayerTensor]]] = defaultdict(list)

    def add(self, rows: np.ndarray, found: Mapping[str, LayerTensor]) -> None:
        """Keep the values of the examples ``rows`` at each layer."""
        for name, tensor in found.items():
            self._batches[name].append((rows, tensor))

    def joined(self) -> dict[str, LayerTensor]:
        """The whole set, in which short sequences end in zeros."""
        return {name: self._join(batches) for name, batches in self._batches.items()}

    def _join(self, batches: list[tuple[np.ndarray, LayerTensor]]) -> LayerTensor:
        count = len(self._examples)
        largest = max((part for _, part in batches), key=lambda part: part.values[0].numel())
        values = largest.values.new_empty(count, *largest.values.shape[1:])
        lengths = torch.zeros(count, dtype=torch.long)
        is_real = torch.ones(count, largest.length, dtype=torch.bool)
        while batches:  # Each is freed once it is copied.
            rows, part = batches.pop()
            lengths[rows] = part.length
            part = part.padded(values[0].numel())
            if part.values.shape[1:] != values.shape[1:]:
                raise ConceptLensError(
                    f"The layer {part.layer!r} has shape {tuple(part.values.shape[1:])} for "
                    f"{self._examples.describe(rows[0])}, and {tuple(values.shape[1:])} for other "
                    "examples. Give examples of one size."
                )
            values[rows] = part.values
            if part.is_real is not None:
                is_real[rows] = part.is_real.cpu()
        return replace(
            largest,
            values=values,
            is_real=None if is_real.all() else is_real,
            lengths=lengths if largest.length else None,
        )


def refuse_nan(
    values: torch.Tensor, kind: str, layer: str, examples: Examples, rows: np.ndarray
) -> None:
    """Name the first of the examples ``rows`` whose ``values`` are not all finite."""
    sums = values.reshape(len(values), -1).sum(dim=1)
    for place in (~sums.isfinite()).nonzero():
        if not values[place].isfinite().all():  # A sum may also overflow.
            raise ConceptLensError(
                f"The {kind} at the layer {layer!r} contain NaN or infinity for "
                f"{examples.describe(int(rows[int(place)]))}. Check the model's weights, and that "
                "it can take this example."
            )


def _on_disk(like: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """A matrix in a file with no name, which vanishes with the matrix or the process."""
    size = shape[0] * shape[1] * like.itemsize
    if shutil.disk_usage(tempfile.gettempdir()).free < size:
        raise ConceptLensError(
            f"The activations take {size / 1e9:.1f} GB, which is more than is free in "
            f'{tempfile.gettempdir()}. Use pooling="mean" or fewer examples, or set TMPDIR.'
        )
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, like.numpy().dtype, "w+", shape=shape))
