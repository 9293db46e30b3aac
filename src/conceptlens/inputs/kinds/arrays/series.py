"""A series: ``(steps,)``, ``(channels, steps)`` or ``(steps, channels)``."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_count, check_names
from conceptlens.games.game import player_names
from conceptlens.inputs.kinds.arrays.base import PREVIEWED_VALUES, ArrayMasker, Shape
from conceptlens.inputs.kinds.thumbnails import sketch
from conceptlens.inputs.masking.players import (
    DEFAULT_COUNT,
    Partition,
    Players,
    Regions,
    bands,
    wrong_shape,
)
from conceptlens.inputs.views import SeriesView
from conceptlens.network.network import Network
from conceptlens.readers.inspection import first_with_weights


@dataclass(frozen=True)
class Windows(Players):
    """Consecutive stretches of time in a series, each across all channels.

    Args:
        count: the number of windows, which are of nearly equal length.
        time_axis: the axis of time. By default, the one that the model's first layer reads as
            time, or else the longer one.

    Examples:
        >>> series = np.zeros((2, 40))
        >>> series[0, 25] = 1  # a spike
        >>> e = cl.explain(lambda x: x.max(axis=(1, 2)), series, players=cl.Windows(4), baseline=0)
        >>> [concept.name for concept in e.concepts]
        ['steps 20–29']
    """

    count: int = DEFAULT_COUNT
    _: KW_ONLY
    time_axis: int | None = None

    def _divide(self, x: np.ndarray, axis: int | None, *, seed: int) -> Partition:
        steps = x.shape[1] if axis == 0 else x.shape[0]
        owners = bands(steps, min(check_count("count", self.count), steps))
        windows = [np.flatnonzero(owners == window) for window in range(owners[-1] + 1)]
        names = [f"steps {w[0]}–{w[-1]}" if len(w) > 1 else f"step {w[0]}" for w in windows]
        return Partition.across(axis, names, owners)


@dataclass(frozen=True)
class Channels(Players):
    """Each channel of a series, over all time.

    Args:
        names: one name per channel.
        time_axis: the axis of time. By default, the one that the model's first layer reads as
            time, or else the longer one.

    Examples:
        >>> def power(series):
        ...     return (series[:, 0] * series[:, 1]).mean(axis=1)
        >>> channels = cl.Channels(["voltage", "current", "heat"])
        >>> e = cl.explain(power, np.ones((3, 40)), players=channels, baseline="zero")
        >>> [concept.name for concept in e.concepts]
        ['voltage AND current']
    """

    names: Sequence[str] | None = None
    _: KW_ONLY
    time_axis: int | None = None

    def __post_init__(self) -> None:
        check_names("names", self.names)

    def _divide(self, x: np.ndarray, axis: int | None, *, seed: int) -> Partition:
        if axis is None:
            raise wrong_shape(self, x.shape, "a series with a time axis and a channel axis")
        count = x.shape[axis]
        names = [f"channel {k}" for k in range(count)] if self.names is None else self.names
        if len(names) != count:
            raise ConceptLensError(
                f"The series has {count} channels, but {len(names)} names were given. Give one "
                "name per channel."
            )
        return Partition(player_names(names), np.expand_dims(np.arange(count), 1 - axis), axis)


class SeriesMasker(ArrayMasker):
    """By default twelve windows of time."""

    noun = "series"
    divisions = (Windows, Channels)
    alternatives = ("mean", "blur", "zero")
    has_extent = True
    can_blur = True

    @classmethod
    def suggested_by(cls, shape: Shape, network: Network, players: object) -> bool:
        return len(shape) == 2

    @classmethod
    def preview(cls, x: torch.Tensor, network: Network) -> bytes | str:
        if x.is_floating_point() and max(x.shape) > PREVIEWED_VALUES:
            return sketch(network.bundle, x)
        return super().preview(x, network)

    def view(self) -> SeriesView:
        return SeriesView(*self._planes())

    def _channel_axis(self, shape: Shape, players: object, is_picture: bool) -> int | None:
        time = getattr(players, "time_axis", None)
        axes = len(shape)
        if axes not in (1, 2) or time not in (None, *range(-axes, axes)):
            needed = "a series with one or two axes and a time_axis among them"
            raise wrong_shape(players, shape, needed)
        if time is None and not isinstance(players, Regions):
            time = time_axis(shape, self._bundle.model)
        if isinstance(players, Regions) and shape[0] == shape[-1]:
            time = 1
        if axes == 1:
            return None
        if time is None:
            time = int(np.argmax(shape))
        return 1 - time % 2

    def _default_players(self, shape: Shape, axis: int | None) -> Players:
        if time_axis(shape, self._bundle.model) is None:
            self._note_guess(shape)
        return Windows()


def time_axis(shape: Shape, model: object) -> int | None:
    """The axis of time, if the model opens with a layer that reads a series of this shape."""
    first = first_with_weights(model)
    if isinstance(first, torch.nn.RNNBase):
        channels = first.input_size
        usual = 0
    # A kernel of one step also reads the points of a cloud, which have no order.
    elif isinstance(first, torch.nn.Conv1d) and first.kernel_size[0] > 1:
        channels = first.in_channels
        usual = 1
    else:
        return None
    if len(shape) != 2 or channels not in shape:
        return None
    return usual if shape[1 - usual] == channels else 1 - usual
