"""Masking a tensor or an array: a vector, an image, a cloud or a series."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from conceptlens.core.arrays import check_finite
from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.baselines import (
    Tau,
    array_baseline,
    default_baseline,
    reference_deviation,
)
from conceptlens.inputs.players import (
    Clusters,
    Partition,
    Patches,
    Players,
    Regions,
    Superpixels,
    Windows,
    guess_modality,
)
from conceptlens.inputs.views import CloudView, ImageView, SeriesView, TableView, View
from conceptlens.interactions.conversion import as_array, is_mode, stack_reference
from conceptlens.interactions.masking.base import Masker, presence
from conceptlens.interactions.masking.tables import column_partition, describe_players
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.images import input_to_pixels
from conceptlens.readers.inspection import first_with_weights, takes_ids

_SMALLEST_SIDE_FOR_SUPERPIXELS = 48
_COSTLY_WEIGHTS = 50_000_000
_REGIONS_FOR_A_COSTLY_MODEL = 10


class ArrayMasker(Masker):
    """Replaces the elements of absent players with those of a baseline array."""

    def __init__(
        self, x: Any, bundle: ModelBundle, *, players: Any, baseline: Any, reference: Any, seed: int
    ) -> None:
        self._bundle = bundle
        values = as_array(x, bundle, "input")
        self._gives_tensors = isinstance(x, torch.Tensor | Image.Image | os.PathLike)
        check_finite("the input", values)
        if players is None and values.ndim == 3 and _is_costly(bundle.model):
            players = Superpixels(_REGIONS_FOR_A_COSTLY_MODEL)
        if players is None and values.ndim == 2 and (width := _recurrent_width(bundle.model)):
            players = Windows(time_axis=int(values.shape[0] == width != values.shape[1]))
        self.partition = _partition(values, players, reference, seed)
        self.players = self.partition.names
        samples = None
        if reference is not None:
            samples = stack_reference(reference, bundle, values.ndim, whole=is_mode(baseline))
        if players is None and values.ndim == 2:
            self.notes += (
                f"An input of shape {values.shape} was read as: {self.partition.modality}. "
                "If that is wrong, choose players= Patches, Clusters, Windows or Channels.",
            )
        if baseline is None:
            holds_ids = takes_ids(bundle.model) and values.dtype.kind != "f" and samples is not None
            baseline = "mode" if holds_ids else default_baseline(values, self.partition, samples)
            if baseline == "zero":
                self.notes += (
                    "With no reference data, masked entries were set to zero. Unless the inputs "
                    "are centred, give reference= or baseline=.",
                )
        if not isinstance(baseline, str | Tau):
            baseline = as_array(baseline, bundle, "baseline")
        replacement, self.baseline = array_baseline(values, self.partition, baseline, samples)
        if values.dtype.kind != "f" and (replacement != replacement.astype(values.dtype)).any():
            values = values.astype(np.float32 if self._gives_tensors else np.float64)
        self.masked = replacement.astype(values.dtype)
        self._set_input(values)
        self.takes_noise = values.dtype.kind == "f"
        if samples is not None and self.takes_noise:
            self.deviation = reference_deviation(values, self.partition, samples)

    def __call__(self, coalitions: np.ndarray) -> Any:
        present = presence(coalitions).take(self.partition.owners, axis=1)
        batch = np.where(present, self.kept, self.masked)
        return torch.from_numpy(batch) if self._gives_tensors else batch

    def moved_to(self, values: np.ndarray) -> Self:
        """The same players and baseline for a changed input."""
        moved = copy.copy(self)
        moved._set_input(values.astype(self.kept.dtype))
        return moved

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        return self.moved_to(self.kept + size * self.deviation * rng.normal(size=self.kept.shape))

    def has_players_of(self, other: Masker) -> bool:
        if not isinstance(other, ArrayMasker) or self.players != other.players:
            return False
        # Parts of two clouds hold different points; only numbered clusters mean nothing.
        if self.partition.modality == "cloud":
            return self.players[0] != "cluster 0"
        return np.array_equal(self.partition.owners, other.partition.owners)

    def _set_input(self, values: np.ndarray) -> None:
        self.kept = values
        owners = np.broadcast_to(self.partition.owners, values.shape)
        self.inert = ~np.isin(np.arange(len(self.players)), owners[values != self.masked])

    def view(self) -> View | None:
        axis = self.partition.channel_axis
        owners: np.ndarray = np.broadcast_to(self.partition.owners, self.kept.shape)
        if self.partition.modality == "table":
            return TableView(
                *(describe_players(a, self.partition) for a in (self.kept, self.masked))
            )
        owners = owners.astype(np.int16)
        kept, masked, owners = (
            np.expand_dims(array, 0) if axis is None else np.moveaxis(array, axis, 0)
            for array in (self.kept.astype(np.float32), self.masked.astype(np.float32), owners)
        )
        if self.partition.modality == "series":
            return SeriesView(kept, masked, owners)
        if self.partition.modality == "cloud":
            return CloudView(np.pad(kept, ((0, 2), (0, 0)))[:3].T, owners[0])
        # Side by side, so that any stretching for display treats both alike.
        both = torch.from_numpy(np.concatenate([kept, masked], axis=2))
        pixels, baseline = np.split(input_to_pixels(self._bundle, both), 2, axis=1)
        return ImageView(pixels, baseline, owners[0].copy())


def _partition(x: np.ndarray, players: Any, reference: Any, seed: int) -> Partition:
    if x.size == 0 or x.ndim == 0:
        raise ConceptLensError(f"The input has shape {x.shape}. Give one sample with entries.")
    if isinstance(players, Players):
        return players._divide(x, seed=seed)
    if x.ndim == 1 and (players is None or isinstance(players, Mapping | Sequence)):
        columns = getattr(reference, "columns", ())
        names = columns if len(columns) == len(x) else [f"x{k}" for k in range(len(x))]
        return column_partition(list(names), players)
    if isinstance(players, Mapping | np.ndarray | torch.Tensor):
        return Regions(players)._divide(x, seed=seed)
    if players is not None or x.ndim > 3:
        raise ConceptLensError(
            f"players={players!r} cannot divide an input of shape {x.shape}. Give one sample with "
            "no batch axis, and Patches, Superpixels, Clusters, Windows, Channels or Regions."
        )
    return _default_players(x)._divide(x, seed=seed)


def _is_costly(model: Any) -> bool:
    """A large transformer runs every mask in full, so two players fewer save most of the wait."""
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    kernels = sum(weight.ndim == 4 for weight in weights)
    return kernels == 1 and sum(weight.numel() for weight in weights) > _COSTLY_WEIGHTS


def _recurrent_width(model: Any) -> int | None:
    """The channels of a model that opens with a recurrent layer, and so reads a series."""
    first = first_with_weights(model)
    return first.input_size if isinstance(first, torch.nn.RNNBase) else None


def _default_players(x: np.ndarray) -> Players:
    modality, axis = guess_modality(x)
    if modality != "image":
        return Clusters() if modality == "cloud" else Windows()
    height, width = (size for k, size in enumerate(x.shape) if k != axis)
    if min(height, width) >= _SMALLEST_SIDE_FOR_SUPERPIXELS:
        return Superpixels()
    return Patches((min(3, height), min(4, width)))
