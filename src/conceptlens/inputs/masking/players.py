"""How an array or a row is divided into players. Each kind of array adds ways of its own."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from conceptlens.core.errors import ConceptLensError, check_names, suggest
from conceptlens.games.game import player_names
from conceptlens.readers.headers import fold

# Owners of the elements that belong to no player.
MASKED = -1
KEPT = -2
DEFAULT_COUNT = 12  # Its 4,096 masks are the default budget, so the dividends are exact.
_SHOWN_VALUES = 6  # Of a player's, so that they fit in a table's cell.
_SHOWN_DIGITS = 4
_LARGEST_WRITTEN_OUT = 1e15  # Float64 holds 15 decimal digits.


@dataclass(frozen=True, eq=False)
class Partition:
    """Which player owns each element of a sample.

    Attributes:
        owners: a player's position, ``MASKED`` or ``KEPT``; it broadcasts to the sample's shape.
        channel_axis: the axis of an image's channels, a cloud's coordinates or a series' channels.
    """

    names: tuple[str, ...]
    owners: np.ndarray
    channel_axis: int | None = None

    @classmethod
    def across(cls, axis: int | None, names: Sequence[str], owners: np.ndarray) -> "Partition":
        """From ``owners`` that lack the channel axis, so that a player has all channels."""
        owners = owners if axis is None else np.expand_dims(owners, axis)
        return cls(player_names(names), owners, axis)


class Players(ABC):
    """A way to divide a sample into players."""

    # Whether the players follow the sample's values, and so differ from one sample to the next.
    _found_anew: ClassVar[bool] = False

    @abstractmethod
    def _divide(self, x: np.ndarray, axis: int | None, *, seed: int) -> Partition:
        """Divide the sample ``x``, whose channels lie along ``axis``."""


@dataclass(frozen=True, eq=False)
class Regions(Players):
    """Your own masks, or part labels, on an image, a point cloud, a series or any array.

    Args:
        masks: one integer label per pixel, point or step; or boolean masks, in a list or in a
            dictionary by name. Whatever no mask covers, or has a negative label, is one more
            player, called ``rest``.
        names: one name per mask, or per label starting at 0.

    Examples:
        >>> sky = np.zeros((8, 8), dtype=bool)
        >>> sky[:2] = True
        >>> def model(images):  # reads only the top row
        ...     return images[:, :, 0].mean(axis=(1, 2))
        >>> e = cl.explain(model, np.ones((3, 8, 8)), players=cl.Regions({"sky": sky}), baseline=0)
        >>> e.players, [concept.name for concept in e.concepts]
        (('sky', 'rest'), ['sky'])
    """

    masks: ArrayLike | Mapping[str, ArrayLike]
    _: KW_ONLY
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_names("names", self.names)

    def _divide(self, x: np.ndarray, axis: int | None, *, seed: int) -> Partition:
        labels, names = self._labelled()
        if (labels < 0).any():
            labels = np.where(labels < 0, len(names), labels)
            names = [*names, "rest"]
        if labels.shape == x.shape:
            return Partition(player_names(names), labels, axis)
        axes = self._missing_axes(x.shape)
        return Partition.across(axis if axis in axes else axes[0], names, labels)

    def _missing_axes(self, shape: tuple[int, ...]) -> list[int]:
        """The axes of a sample that the masks may have left out, as that of the channels."""
        own = self._labelled()[0].shape
        axes = [k for k in range(len(shape)) if shape[:k] + shape[k + 1 :] == own]
        if own != shape and not axes:
            raise ConceptLensError(
                f"The masks have shape {own}, and the model's input {shape}. Give "
                "masks of the input's size, after any resizing, without its channel axis."
            )
        return axes

    def _labelled(self) -> tuple[np.ndarray, list[str]]:
        if isinstance(self.masks, Mapping):
            named = [np.asarray(each, bool) for each in self.masks.values()]
            return Regions(named, names=[*self.masks])._labelled()
        if isinstance(self.masks, list | tuple) and len({*map(np.shape, self.masks)}) > 1:
            raise ConceptLensError("The masks differ in shape. Give them all the input's size.")
        masks = np.asarray(self.masks)
        names = self.names
        if masks.dtype == bool:
            names = [f"region {k}" for k in range(len(masks))] if names is None else list(names)
            if len(names) != len(masks) or not all(mask.any() for mask in masks):
                raise ConceptLensError(
                    "A mask is empty, or the names and the masks differ in number. Give one name "
                    "per mask, and no empty mask."
                )
            if (masks.sum(axis=0) > 1).any():
                raise ConceptLensError("The masks overlap. Give each element to one mask at most.")
            return np.where(masks.any(axis=0), masks.argmax(axis=0), -1), names
        if masks.dtype.kind not in "iu":
            raise ConceptLensError(f"The masks are {masks.dtype}. Give booleans or integer labels.")
        found = np.unique(masks[masks >= 0])
        if names is not None and len(found) and found[-1] >= len(names):
            raise ConceptLensError(
                f"Label {found[-1]} has no name. Give one name per label, starting at 0."
            )
        used = [f"region {label}" if names is None else names[label] for label in found]
        return np.where(masks < 0, -1, np.searchsorted(found, masks)), used


def bands(length: int, count: int) -> np.ndarray:
    """``(length,)``: the number of each place's band, among ``count`` of nearly equal width."""
    return np.arange(length) * count // length


def wrong_shape(players: object, shape: tuple[int, ...], needed: str) -> ConceptLensError:
    return ConceptLensError(
        f"{type(players).__name__} cannot divide an input of shape {shape}. "
        f"Give {needed}, with no batch axis."
    )


def column_partition(columns: list[Any], players: Any) -> Partition:
    """Players from columns: one each, renamed by a list, or grouped by ``{name: columns}``.

    A column in no group is a player of its own.
    """
    if players is None or (isinstance(players, Sequence) and not isinstance(players, str)):
        if players is not None and len(players) != len(columns):
            raise ConceptLensError(
                f"There are {len(players)} names for {len(columns)} columns. Give one for each, "
                "or groups as {name: [columns]}."
            )
        names = player_names(columns if players is None else players)
        return Partition(names, np.arange(len(columns)))
    if not isinstance(players, Mapping):
        raise ConceptLensError(
            f"players={players!r} cannot divide a row. Leave it out for one player per column, or "
            "give groups as {name: [columns]}."
        )
    owners = np.full(len(columns), -1)
    groups = list(players)
    places = {name: k for k, name in enumerate(columns)}
    for group, members in enumerate(players.values()):
        positions = [_position(member, places) for member in np.atleast_1d(members).tolist()]
        if not positions or (owners[positions] >= 0).any():
            raise ConceptLensError(
                f"The group {groups[group]!r} is empty or shares a column with another. "
                "Put each column in one group at most."
            )
        owners[positions] = group
    alone = np.flatnonzero(owners < 0)
    owners[alone] = len(groups) + np.arange(len(alone))
    return Partition(player_names([*groups, *(columns[k] for k in alone)]), owners)


def describe_players(values: np.ndarray, partition: Partition) -> tuple[str, ...]:
    """Each player's values as short text."""
    owners = np.broadcast_to(partition.owners, values.shape)
    groups = (values[owners == player] for player in range(len(partition.names)))
    return tuple(
        ", ".join(map(short_text, group[:_SHOWN_VALUES]))
        + (", …" if len(group) > _SHOWN_VALUES else "")
        for group in groups
    )


def short_text(value: Any) -> str:
    """One value, as a report shows it."""
    if pd.isna(value):
        return "missing"
    if isinstance(value, float | np.floating):
        is_long = 10**_SHOWN_DIGITS <= abs(float(value)) < _LARGEST_WRITTEN_OUT
        return f"{value:.0f}" if is_long else f"{value:.{_SHOWN_DIGITS}g}"
    return str(value)


def _position(column: Any, columns: dict[Any, int]) -> int:
    if isinstance(column, Hashable) and column in columns:
        return columns[column]
    if isinstance(column, Integral) and 0 <= int(column) < len(columns):
        return int(column)
    alike = [k for k, name in enumerate(columns) if fold(name) == fold(column)]
    if len(alike) == 1:
        return alike[0]
    raise ConceptLensError(f"There is no column {column!r}. {suggest(column, columns)}")
