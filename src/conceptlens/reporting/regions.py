"""The key to a list that names regions: the numbered input, and where its first groups lie."""

from collections.abc import Sequence
from dataclasses import dataclass

from conceptlens.reporting.scenes import Scene, scene_of, tags_of

REGION_ASSETS = ("inputs.css", "regions.css")
_PICTURED = 6  # Groups with a drawing of their own, each of which adds to the page.


@dataclass(frozen=True)
class RegionKey:
    """What ``regions.html`` draws.

    Attributes:
        legend: each tag with its name, where the name does not hold the tag.
        groups: each one's players, kind, positions and value.
    """

    scene: Scene
    tags: list[str]
    legend: list[tuple[str, str]]
    groups: list[tuple[Sequence[str], str, list[int], float]]


def region_key(
    view: object, players: Sequence[str], rows: Sequence[tuple[Sequence[str], str, float]] = ()
) -> RegionKey | None:
    """``rows`` holds each listed group's players, kind and value. Words and columns need no key."""
    scene = scene_of(view)
    if scene is None:
        return None
    tags = tags_of(players)
    places = {name: k for k, name in enumerate(players)}
    legend = [
        (tag, name)
        for tag, name in zip(tags, players, strict=True)
        if tag not in (name, *name.replace("–", " ").split())
    ]
    groups = [
        (names, kind, [places[name] for name in names], value)
        for names, kind, value in rows[:_PICTURED]
    ]
    return RegionKey(scene, tags, legend, groups)
