"""Images, point clouds and series as SVG paths, one group for each player."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import ndimage
from skimage import measure

from conceptlens.inputs.views import CloudView, ImageTextView, ImageView, SeriesView
from conceptlens.reporting.pictures import picture_uri

_WIDTH = 600  # Of a drawing, in its own units, which are about pixels.
_MOST_POINTS = 3000  # Of a cloud. More would only cover each other.
# Characters of a tag that sits on a drawing, chosen by eye.
_SHORT_NAME = 5  # Such names are always their own tags.
_LONGEST_NUMBER = 3  # Longer numbers in the names give way to a count.
_LONGEST_NAME = 12  # So do longer names that hold no number.
_DEEP_SHARE = 0.95  # Pixels nearly as deep as the deepest count too, to centre a tag on a ridge.
_OUTLINE_TOLERANCE = 0.45  # Under half a pixel, so that a simplified outline looks the same.


@dataclass(frozen=True)
class Shape:
    """One player's paths: its ``area``, the ``marks`` of its data, and those of its baseline."""

    player: int
    centre: tuple[float, float]
    area: str = ""
    marks: str = ""
    masked: str = ""


@dataclass(frozen=True)
class Scene:
    """A drawing of the input. ``rest`` is what belongs to no player."""

    kind: str
    width: int
    height: int
    shapes: list[Shape]
    rest: Shape | None
    picture: str = ""
    masked_picture: str = ""


def scene_of(view: object) -> Scene | None:
    """The drawing of a view, or None for one that is shown as text."""
    view = view.image if isinstance(view, ImageTextView) else view
    if isinstance(view, ImageView):
        return _image(view)
    if isinstance(view, CloudView):
        return _cloud(view)
    if isinstance(view, SeriesView):
        return _series(view)
    return None


def tags_of(players: Sequence[str]) -> list[str]:
    """Labels short enough to sit on a drawing: the names, their first numbers, or a count."""
    if max(map(len, players)) <= _SHORT_NAME:
        return list(players)
    counted = [str(k) for k in range(len(players))]
    matches = [re.search(r"\d+", name) for name in players]
    numbers = [match[0] for match in matches if match]
    if len(set(numbers)) == len(players):
        return numbers if max(map(len, numbers)) <= _LONGEST_NUMBER else counted
    return list(players) if max(map(len, players)) <= _LONGEST_NAME else counted


def centre_of(region: np.ndarray) -> tuple[float, float]:
    """The ``(x, y)`` deepest inside a boolean region, whose centroid may lie outside it."""
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    deepest = np.argwhere(depth >= _DEEP_SHARE * depth.max())
    middle = deepest.mean(axis=0)
    if not region[tuple(middle.round().astype(int))]:
        middle = deepest[len(deepest) // 2]
    return float(middle[1]) + 0.5, float(middle[0]) + 0.5


def outlines_of(region: np.ndarray) -> list[np.ndarray]:
    """The closed borders ``(p, 2)`` of a boolean region, as ``(x, y)`` from the top left."""
    borders = measure.find_contours(np.pad(region, 1), 0.5)
    polygons = [measure.approximate_polygon(border, _OUTLINE_TOLERANCE) for border in borders]
    return [polygon[:, ::-1] - 0.5 for polygon in polygons]


def resampled(regions: np.ndarray) -> np.ndarray:
    """``regions`` at the drawing's size, so that outlines cost the same for any image."""
    zoom = _WIDTH / max(regions.shape)
    sizes = [max(round(size * zoom), 1) for size in regions.shape]
    picks = [
        (np.arange(new) + 0.5) * old / new for new, old in zip(sizes, regions.shape, strict=True)
    ]
    return regions[np.ix_(*(pick.astype(int) for pick in picks))]


def _image(view: ImageView) -> Scene:
    regions = np.maximum(resampled(view.regions), -1)
    shapes = []
    for player, box in enumerate(ndimage.find_objects(regions.astype(int) + 2), start=-1):
        if box is not None:
            region = regions[box] == player
            corner = (box[1].start, box[0].start)
            area = "".join(f"{_path(border + corner)}Z" for border in outlines_of(region))
            x, y = centre_of(region)
            shapes.append(Shape(player, (x + corner[0], y + corner[1]), area=area))
    height, width = regions.shape
    pictures = picture_uri(view.pixels), picture_uri(view.baseline)
    return Scene("image", width, height, *_apart(shapes), *pictures)


def _cloud(view: CloudView) -> Scene:
    height = 440
    margin = 24
    # Seen from above and from one side, so that no axis points at the reader.
    turn = math.radians(35)
    tilt = math.radians(25)
    right = [math.cos(turn), 0, -math.sin(turn)]
    down = [math.sin(turn) * math.sin(tilt), -math.cos(tilt), math.cos(turn) * math.sin(tilt)]
    flat = view.points @ np.array([right, down]).T
    room = np.array([_WIDTH, height]) - 2 * margin
    zoom = 1 / ((np.ptp(flat, axis=0) / room).max() or 1)
    flat = (flat - (flat.min(axis=0) + flat.max(axis=0)) / 2) * zoom + (_WIDTH / 2, height / 2)
    regions = np.maximum(view.regions, -1)
    stride = math.ceil(len(flat) / _MOST_POINTS)
    shapes = []
    for player in np.unique(regions).tolist():
        points = flat[regions == player][::stride]
        x, y = np.median(points, axis=0).tolist()
        dots = "".join(f"M{left:.0f} {top:.0f}h0" for left, top in points)
        shapes.append(Shape(player, (x, y), marks=dots))
    return Scene("cloud", _WIDTH, height, *_apart(shapes))


def _series(view: SeriesView) -> Scene:
    channels, steps = view.values.shape
    height = min(max(110 * channels, 240), 600)
    row = height / channels
    step = _WIDTH / steps
    regions = np.maximum(view.regions, -1)
    x = (np.arange(steps) + 0.5) * step
    pieces: dict[int, list[Shape]] = {}
    for channel, owners in enumerate(regions):
        both = np.array([view.values[channel], view.baseline[channel]], dtype=float)
        both = np.nan_to_num((np.nanmax(both) - both) / (np.nanmax(both) - np.nanmin(both) or 1))
        heights = (channel + 0.2 + 0.72 * both) * row
        edges = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), steps]
        for start, stop in pairwise(edges):
            left = start * step
            right = stop * step
            top = channel * row
            lines = [_line(x, y, start, stop, left, right) for y in heights]
            area = f"M{left:.1f} {top:.1f}H{right:.1f}v{row:.1f}H{left:.1f}Z"
            piece = Shape(int(owners[start]), ((left + right) / 2, top + 18), area, *lines)
            pieces.setdefault(piece.player, []).append(piece)
    return Scene("series", _WIDTH, height, *_apart([_joined(each) for each in pieces.values()]))


def _line(x: np.ndarray, y: np.ndarray, start: int, stop: int, left: float, right: float) -> str:
    """The steps from ``start`` to ``stop``; of those that share a column, only the extremes."""
    columns = np.array_split(np.arange(start, stop), min(stop - start, math.ceil(right - left)))
    kept = np.unique([[at[y[at].argmin()], at[y[at].argmax()]] for at in columns])
    across = np.array([left, *x[kept], right])
    return _path(np.column_stack([across, np.interp(across, x, y)]))


def _joined(pieces: list[Shape]) -> Shape:
    paths = zip(*((piece.area, piece.marks, piece.masked) for piece in pieces), strict=True)
    return Shape(pieces[0].player, pieces[0].centre, *map("".join, paths))


def _apart(shapes: list[Shape]) -> tuple[list[Shape], Shape | None]:
    rest = next((shape for shape in shapes if shape.player < 0), None)
    return [shape for shape in shapes if shape.player >= 0], rest


def _path(points: np.ndarray) -> str:
    return "M" + " ".join(f"{x:.1f} {y:.1f}" for x, y in points)
