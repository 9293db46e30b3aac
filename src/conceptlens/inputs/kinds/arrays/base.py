"""A vector or any other array, and what images, clouds and series have in common with it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch

from conceptlens.core.arrays import check_finite
from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import note_assumption
from conceptlens.inputs.decoding import as_array, is_picture
from conceptlens.inputs.kinds.base import Kind, Masking, presence
from conceptlens.inputs.masking.baselines import (
    ARRAY_BASELINES,
    Tau,
    is_average,
    needs_rows,
    not_a_row,
)
from conceptlens.inputs.masking.players import (
    KEPT,
    MASKED,
    Partition,
    Players,
    Regions,
    column_partition,
    describe_players,
    short_text,
)
from conceptlens.inputs.masking.references import note_rare_means, stack_reference
from conceptlens.inputs.views import TableView, View
from conceptlens.network.batches import Batch, is_array
from conceptlens.network.network import Network
from conceptlens.readers.inspection import takes_ids

Shape = tuple[int, ...]

PREVIEWED_VALUES = 12  # As many numbers as fit on a line.
# The blur's deviation over the longer side. A judgement: it erases detail within a default player.
_BLUR_SHARE = 1 / 16


class ArrayMasker(Kind):
    """Replaces the elements of absent players with those of a baseline array.

    Attributes:
        kept, masked: the input and the baseline, of one shape.
        noun: what messages call this kind.
        divisions: the classes of players that say that an array is of this kind.
        has_extent: whether the elements are pixels, points or steps, which have a mean.
        can_blur: whether they also have neighbours.
    """

    noun = "table"
    divisions: ClassVar[tuple[type[Players], ...]] = ()
    has_extent = False
    can_blur = False

    def __init__(self, x: Any, network: Network, masking: Masking) -> None:
        self._bundle = network.bundle
        reference = masking.reference
        values = as_array(x, network.bundle, "input")
        self._gives_tensors = torch.is_tensor(x) or is_picture(x)
        self._device = x.device if torch.is_tensor(x) else torch.device("cpu")
        check_finite("the input", values)
        if values.size == 0 or values.ndim == 0:
            raise ConceptLensError(
                f"The input has shape {values.shape}, so there is nothing to mask. Give one sample "
                "with at least one axis and one value."
            )
        self.partition = self._partition(values, masking, is_picture(x))
        self.players = self.partition.names
        self.kept = values
        if reference is not None:
            whole = needs_rows(masking.baseline)
            reference = self._samples(stack_reference(reference, network, values.ndim, whole=whole))
        replacement, self.baseline = self._baseline(masking.baseline, reference)
        if self.baseline == "reference mean" and values.ndim == 1 and not self.has_extent:
            names = [self.players[owner] for owner in self.partition.owners]
            means = dict(enumerate(zip(names, replacement, strict=True)))
            note_rare_means(means, reference, masking.rare_means)
        if values.dtype.kind != "f" and (replacement != replacement.astype(values.dtype)).any():
            values = values.astype(np.float32 if self._gives_tensors else np.float64)
        self.masked = np.broadcast_to(replacement, values.shape).astype(values.dtype)
        self._set_input(values)
        self.takes_noise = values.dtype.kind == "f"
        if reference is not None and self.takes_noise:
            self.deviation = reference.std(axis=0)

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        players = _as_regions(masking.players)
        if cls.divisions and isinstance(players, Players) and not isinstance(players, Regions):
            return isinstance(players, cls.divisions)
        shape = tuple((x if is_array(x) else as_array(x, network.bundle, "input")).shape)
        return cls.suggested_by(shape, network, players)

    @classmethod
    def suggested_by(cls, shape: Shape, network: Network, players: object) -> bool:
        """Whether an array is taken for this kind when its ``players`` do not say."""
        return True

    @classmethod
    def preview(cls, x: torch.Tensor, network: Network) -> bytes | str:
        shown = ", ".join(map(short_text, x.flatten()[:PREVIEWED_VALUES].tolist()))
        return f"{shown}, …" if x.numel() > PREVIEWED_VALUES else shown

    def __call__(self, coalitions: np.ndarray) -> np.ndarray | torch.Tensor:
        present = presence(coalitions).take(self.partition.owners, axis=1)
        batch = np.where(present, self.kept, self.masked)
        return torch.from_numpy(batch).to(self._device) if self._gives_tensors else batch

    def staged(self, network: Network, coalitions: np.ndarray) -> Callable[[slice], Batch]:
        device = self._device if network.module is None else network.device
        if device.type == "cpu":  # There NumPy is the faster.
            return super().staged(network, coalitions)
        flags = torch.from_numpy(presence(coalitions)).to(device)
        owners = torch.from_numpy(self.partition.owners).to(device)
        both = torch.from_numpy(np.stack([self.kept, self.masked]))
        kept, masked = network.prepare(both).to(device)
        return lambda rows: torch.where(flags[rows][:, owners], kept, masked)

    def unmasked(self) -> Self:
        owners = self.partition.owners
        if MASKED not in owners:
            return self
        whole = copy.copy(self)
        whole.partition = replace(self.partition, owners=np.where(owners == MASKED, KEPT, owners))
        return whole

    def moved_to(self, values: np.ndarray) -> Self:
        moved = copy.copy(self)
        moved._set_input(values.astype(self.kept.dtype))
        return moved

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        return self.moved_to(self.kept + size * self.deviation * rng.normal(size=self.kept.shape))

    def has_players_of(self, other: object) -> bool:
        return (
            isinstance(other, ArrayMasker)
            and self.players == other.players
            and np.array_equal(self.partition.owners, other.partition.owners)
        )

    def view(self) -> View | None:
        values, baselines = (describe_players(a, self.partition) for a in (self.kept, self.masked))
        return TableView(values, baselines)

    def _channel_axis(self, shape: Shape, players: object, is_picture: bool) -> int | None:
        """The axis that every player spans. A shape that ``players`` cannot divide is refused."""
        return None

    def _default_players(self, shape: Shape, axis: int | None) -> Players | None:
        return None

    def _partition(self, x: np.ndarray, masking: Masking, is_picture: bool) -> Partition:
        players = masking.players
        if x.ndim == 1 and (players is None or isinstance(players, Mapping | Sequence)):
            columns = getattr(masking.reference, "columns", ())
            names = columns if len(columns) == len(x) else [f"x{k}" for k in range(len(x))]
            return column_partition(list(names), players)
        players = _as_regions(players)
        axis = self._channel_axis(x.shape, players, is_picture)
        if players is None:
            players = self._default_players(x.shape, axis)
        if not isinstance(players, Players):
            raise ConceptLensError(
                f"players={players!r} cannot divide an input of shape {x.shape}. Give one sample "
                "with no batch axis, and Patches, Superpixels, Clusters, Windows, Channels or "
                "Regions."
            )
        self.found_anew = players._found_anew
        return players._divide(x, axis, seed=masking.seed)

    def _note_guess(self, shape: Shape) -> None:
        note_assumption(
            f"An input of shape {shape} was read as: {self.noun}. If that is wrong, set players= "
            "to Patches (an image), Clusters (a point cloud), or Windows or Channels (a series)."
        )

    def _planes(self) -> list[np.ndarray]:
        """The input, the baseline and the owners for a view, each with its channels first."""
        axis = self.partition.channel_axis
        owners = np.broadcast_to(self.partition.owners, self.kept.shape).astype(np.int16)
        arrays = self.kept.astype(np.float32), self.masked.astype(np.float32), owners
        return [each[None] if axis is None else np.moveaxis(each, axis, 0) for each in arrays]

    def _set_input(self, values: np.ndarray) -> None:
        self.kept = values
        owners = np.broadcast_to(self.partition.owners, values.shape)
        self.inert = ~np.isin(np.arange(len(self.players)), owners[values != self.masked])

    def _samples(self, reference: np.ndarray) -> np.ndarray:
        """Float64 ``(m, ...)``, over whose first axis the statistics are taken."""
        if reference.shape[1:] != self.kept.shape or not len(reference):
            raise ConceptLensError(
                f"The reference has shape {reference.shape}, and the input {self.kept.shape}. Give "
                "a set of examples of the input's shape, stacked along the first axis."
            )
        check_finite("the reference", reference)
        return reference.astype(np.float64, copy=False)

    def _baseline(self, baseline: Any, samples: np.ndarray | None) -> tuple[np.ndarray, str]:
        """Values that broadcast to the input's shape, and their description."""
        x = self.kept
        extent = tuple(axis for axis in range(x.ndim) if axis != self.partition.channel_axis)
        baseline = self._default_baseline(samples) if baseline is None else baseline
        if not isinstance(baseline, str | Tau):
            return self._given(as_array(baseline, self._bundle, "baseline"), extent), "given values"
        if isinstance(baseline, str):
            check_choice("baseline", baseline, ARRAY_BASELINES)
        if is_average(baseline):
            raise not_a_row(f"several arguments or an input of shape {x.shape}")
        if baseline == "zero":
            return np.zeros_like(x), "zero"
        if baseline == "blur":
            return self._blurred(extent), "blur"
        if samples is None and baseline == "mean" and self.has_extent:
            return x.mean(axis=extent, keepdims=True), "the input's own mean"
        if samples is None:
            raise ConceptLensError(
                f"{'Tau' if isinstance(baseline, Tau) else f'The {baseline}'} baseline needs "
                "reference data. Give reference= (--reference) a set of typical inputs, or give "
                "the baseline's values."
            )
        if isinstance(baseline, Tau):
            moments = samples.mean(axis=0), samples.std(axis=0)
            return baseline._apply(x, *moments), f"τ = {baseline.tau:g}"
        if baseline == "mode":
            from scipy.stats import mode

            return mode(samples, axis=0).mode, "reference mode"
        return samples.mean(axis=0), "reference mean"

    def _default_baseline(self, samples: np.ndarray | None) -> str:
        if samples is not None:
            holds_ids = takes_ids(self._bundle.model) and self.kept.dtype.kind != "f"
            return "mode" if holds_ids else "mean"
        if self.has_extent:
            return "mean"
        note_assumption(
            "With no reference data, masked entries were set to zero. Unless the inputs "
            "are centred, give reference= or baseline=."
        )
        return "zero"

    def _blurred(self, extent: Shape) -> np.ndarray:
        from scipy.ndimage import gaussian_filter

        if not self.can_blur:
            raise ConceptLensError(
                f'A {self.noun} cannot be blurred. Use "mean", "mode" or given values.'
            )
        sigma = _BLUR_SHARE * max(self.kept.shape[axis] for axis in extent)
        return np.asarray(gaussian_filter(self.kept.astype(np.float64), sigma, axes=extent))

    def _given(self, baseline: np.ndarray, extent: Shape) -> np.ndarray:
        axis = self.partition.channel_axis
        shape = self.kept.shape
        if axis is not None and baseline.shape == (shape[axis],):
            baseline = np.expand_dims(baseline, extent)
        check_finite("the baseline", baseline)
        try:
            return np.broadcast_to(baseline, shape)
        except ValueError as error:
            raise ConceptLensError(
                f"The baseline has shape {baseline.shape}, and the input {shape}. "
                "Give one value, one for each channel, or an array of the input's shape."
            ) from error


def _as_regions(players: Any) -> Any:
    return Regions(players) if isinstance(players, Mapping) or is_array(players) else players
