"""A point cloud: ``(points, 3)`` or ``(3, points)``."""

from dataclasses import dataclass

import numpy as np

from conceptlens.core.arrays import check_finite
from conceptlens.core.errors import check_count
from conceptlens.core.seeding import random_state
from conceptlens.inputs.kinds.arrays.base import ArrayMasker, Shape
from conceptlens.inputs.kinds.arrays.series import SeriesMasker, time_axis
from conceptlens.inputs.masking.players import (
    DEFAULT_COUNT,
    Partition,
    Players,
    Regions,
    wrong_shape,
)
from conceptlens.inputs.views import CloudView
from conceptlens.network.network import Network

_FEWEST_POINTS = 16  # A judgement: fewer rows of three numbers are likelier to be a series.
_STARTS = 3  # Of k-means. The clusters need only be compact, not the best.


@dataclass(frozen=True)
class Clusters(Players):
    """Groups of nearby points in a point cloud, found by k-means.

    Args:
        count: the number of groups.

    Examples:
        >>> cloud = np.array([[0.0, 0, 0], [0, 1, 0], [9, 0, 0], [9, 1, 0]])  # two distant pairs
        >>> def width(clouds):
        ...     return np.ptp(clouds[:, :, 0], axis=1)
        >>> e = cl.explain(width, cloud, players=cl.Clusters(2))
        >>> e.shapley().round(2).tolist()  # a masked pair moves to the centre, half of the width
        [4.5, 4.5]
    """

    count: int = DEFAULT_COUNT
    _found_anew = True

    def _divide(self, x: np.ndarray, axis: int | None, *, seed: int) -> Partition:
        from sklearn.cluster import KMeans

        points = x.T if axis == 0 else x
        count = min(check_count("count", self.count), len(np.unique(points, axis=0)))
        state = random_state(seed, "clusters")
        labels = KMeans(count, n_init=_STARTS, random_state=state).fit_predict(points[:, :3])
        found, labels = np.unique(labels, return_inverse=True)
        return Partition.across(axis, [f"cluster {k}" for k in range(len(found))], labels)


class CloudMasker(ArrayMasker):
    """By default twelve clusters, whose points move to the centroid."""

    noun = "cloud"
    divisions = (Clusters,)
    has_extent = True
    preview = SeriesMasker.preview

    @classmethod
    def suggested_by(cls, shape: Shape, network: Network, players: object) -> bool:
        if len(shape) != 2 or (players is None and time_axis(shape, network.module) is not None):
            return False
        missing = players._missing_axes(shape) if isinstance(players, Regions) else []
        return (shape[1] == 3 and shape[0] >= _FEWEST_POINTS) or 3 in (shape[k] for k in missing)

    def has_players_of(self, other: object) -> bool:
        """Parts of two clouds hold different points; only numbered clusters mean nothing."""
        return (
            isinstance(other, CloudMasker) and self.players == other.players and not self.found_anew
        )

    def view(self) -> CloudView:
        kept, _, owners = self._planes()
        return CloudView(np.pad(kept, ((0, 2), (0, 0)))[:3].T, owners[0])

    def _channel_axis(self, shape: Shape, players: object, is_picture: bool) -> int:
        if len(shape) != 2:
            raise wrong_shape(players, shape, "a cloud of shape (points, coordinates)")
        return 1 if shape[0] >= shape[1] else 0

    def _default_players(self, shape: Shape, axis: int | None) -> Players:
        self._note_guess(shape)
        return Clusters()

    def _samples(self, reference: np.ndarray) -> np.ndarray:
        """Points have no order, so each coordinate's statistics are taken over all of them."""
        axis = self.partition.channel_axis
        if (
            axis is None
            or reference.ndim != 3
            or reference.shape[axis + 1] != self.kept.shape[axis]
        ):
            return super()._samples(reference)
        check_finite("the reference", reference)
        points = np.moveaxis(reference, axis + 1, -1).reshape(-1, self.kept.shape[axis])
        return np.expand_dims(points.astype(np.float64), 2 - axis)
