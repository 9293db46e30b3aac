"""Named directions in one layer."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError, check_choice, position
from conceptlens.core.result import Result
from conceptlens.layers import POOLINGS

# A row this near to length 1 is not scaled again, so that saved rows keep their exact bits.
_ALREADY_UNIT = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class Concepts(Result):
    """Named unit directions in one layer. They need not be orthogonal.

    Attributes:
        directions: float64 ``(k, width)``, each row scaled to length 1. The width is that of the
            flattened layer, or its number of channels, in which case a direction applies at every
            position.
        names: one for each direction; by default ``concept 0``, ``concept 1`` and so on.
        layer: the name of the layer.
        pooling: how the positions of the examples were pooled, which later calls repeat.
        coding: how ``discover`` computes their concept activations, if their method fixes that:
            by ``"non_negative"`` or ``"signed"`` least squares, or from the ``"nearest"`` alone.
        fingerprint: identifies the weights up to the layer, if the concepts were found in a model.
            Other weights are then refused. None means that they apply to any weights.
        probe: the ``method`` with which ``tcav`` fitted them, if it did. A later test compares them
            with random CAVs that are fitted in the same way.
        reference_mean: ``(width,)``, the mean activation of the examples without the concepts, if
            ``tcav`` saw such. Removing a concept sets it to its level there, unless told otherwise.

    Examples:
        >>> concepts = cl.Concepts([[2, 0, 0], [0, 5, 0]], names=["red", "round"], layer="hidden")
        >>> concepts["round"].directions.tolist()
        [[0.0, 1.0, 0.0]]
        >>> concepts.encode([[3.0, 4.0, 9.0]]).round(6).tolist()  # The 9 belongs to neither.
        [[3.0, 4.0]]
    """

    directions: np.ndarray
    _: KW_ONLY
    layer: str
    names: Sequence[str] = ()
    pooling: str = "auto"
    coding: str | None = None
    fingerprint: np.ndarray | None = None
    probe: str | None = None
    reference_mean: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_choice("pooling", self.pooling, POOLINGS)
        if self.coding is not None:
            check_choice("coding", self.coding, ("non_negative", "signed", "nearest"))
        directions = _unit_rows(self.directions)
        given = [self.names] if isinstance(self.names, str) else self.names
        names = tuple(map(str, given)) or tuple(f"concept {k}" for k in range(len(directions)))
        if len(names) != len(directions) or len(set(names)) != len(names):
            raise ConceptLensError(
                f"There are {len(directions)} directions and {len(set(names))} distinct names. "
                "Give one row and one distinct name per concept."
            )
        if not isinstance(self.layer, str):
            raise ConceptLensError(
                "Give the layer of Concepts by its name, so that it can be saved."
            )
        object.__setattr__(self, "directions", directions)
        object.__setattr__(self, "names", names)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, names: str | Sequence[str]) -> Self:
        """The concepts with these names, in this order."""
        wanted = list(names) if isinstance(names, list | tuple) else [names]
        rows = [position("concept", name, self.names) for name in wanted]
        return replace(self, directions=self.directions[rows], names=[self.names[k] for k in rows])

    @property
    def width(self) -> int:
        """The number of entries in a direction."""
        return int(self.directions.shape[1])

    def encode(self, activations: ArrayLike, *, channel_axis: int | None = None) -> Any:
        """The concept activations in a batch ``(m, ...)`` of the layer's values.

        They are the least-squares coefficients of the directions. The result is ``(m, k)`` for
        directions as wide as the flattened layer, and ``(m, *positions, k)`` for directions over
        channels. By default, channels are on the last of three axes, or else on axis 1.
        """
        values: Any = activations if hasattr(activations, "movedim") else np.asarray(activations)
        axis = self._channels(tuple(values.shape), channel_axis)
        values = values.reshape(len(values), -1) if axis is None else _move(values, axis, -1)
        return _times(values, np.linalg.pinv(self.directions))

    def decode(
        self,
        concept_activations: ArrayLike,
        *,
        shape: Sequence[int] | None = None,
        channel_axis: int | None = None,
    ) -> Any:
        """The sum of the directions, weighted by ``concept_activations`` ``(..., k)``.

        Returns ``(..., width)``, or the activations' own ``shape`` if that is given. Decoding an
        encoding projects the activations onto the span of the directions.
        """
        values: Any = concept_activations
        if not hasattr(values, "movedim"):
            values = np.asarray(values)
        if tuple(values.shape[-1:]) != (len(self),):
            raise ConceptLensError(
                f"The concept activations have shape {tuple(values.shape)}. "
                f"Give one for each of the {len(self)} concepts, along the last axis."
            )
        values = _times(values, self.directions)
        if shape is None:
            return values
        axis = self._channels(tuple(shape), channel_axis)
        return values.reshape(tuple(shape)) if axis is None else _move(values, -1, axis)

    def to_frame(self) -> pd.DataFrame:
        """One row per concept: ``concept``, ``layer``, ``width``."""
        return pd.DataFrame({"concept": self.names, "layer": self.layer, "width": self.width})

    def summary(self) -> str:
        count = "1 direction" if len(self) == 1 else f"{len(self)} directions"
        return f"{count} at {self.layer}."

    def _channels(self, shape: tuple[int, ...], axis: int | None) -> int | None:
        """The axis that the directions span, or None if they span all but the first."""
        if len(shape) > 1 and axis is None and math.prod(shape[1:]) == self.width:
            return None
        usual = (-1, 1) if len(shape) == 3 else (1, -1)
        for candidate in usual if axis is None else (axis,):
            if len(shape) > 1 and shape[candidate] == self.width:
                return candidate
        raise ConceptLensError(
            f"The directions are {self.width:,} wide, which fits neither the flattened size nor "
            f"the channels of activations of shape {shape}. "
            f"Give a batch from the layer {self.layer!r}."
        )


def _unit_rows(directions: ArrayLike) -> np.ndarray:
    rows = np.atleast_2d(finite_numbers("the directions", directions))
    rows = rows.reshape(len(rows), rows[:1].size)
    if not rows.size:
        raise ConceptLensError("There are no directions. Give one row for each concept.")
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    is_zero = lengths == 0
    if is_zero.any():
        raise ConceptLensError(
            f"Direction {int(is_zero.argmax())} is zero, so it points nowhere. Remove it."
        )
    rows /= np.where(np.abs(lengths - 1) < _ALREADY_UNIT, 1, lengths)
    rows.flags.writeable = False
    return rows


def _move(values: Any, source: int, destination: int) -> Any:
    if isinstance(values, np.ndarray):
        return np.moveaxis(values, source, destination)
    return values.movedim(source, destination)


def _times(values: Any, matrix: np.ndarray) -> Any:
    if isinstance(values, np.ndarray):
        return values @ matrix
    values = values if values.is_floating_point() else values.double()
    return values @ values.new_tensor(matrix)
