"""How a way of finding directions plugs into ``discover``.

A method is a function ``find(layer, rows, *, count, seed) -> Dictionary`` with an entry in
``METHODS``. It may look only at the inputs ``rows``, since the others test what it finds. It is
called again with other seeds and fewer rows to measure stability. ``discover`` does the rest.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from conceptlens.discovery.searched import SearchedLayer


@dataclass(frozen=True)
class Dictionary:
    """What a method found.

    Attributes:
        directions: ``(k, channels)``, of any length but 0. There may be fewer than were asked for.
        coding: how a position's activation a becomes the concept activations u in a ≈ Σ uₖcₖ:
            ``"non_negative"`` or ``"signed"`` least squares, or only the ``"nearest"`` direction.
        closest: ``closest(k)`` gives previews of concept k's examples. By default they are the
            patches or phrases on which it is most active.
        members: ``members(k)`` gives concept k's own patches or phrases, as inputs of the model.
    """

    directions: np.ndarray
    coding: str = "non_negative"
    closest: Callable[[int], tuple[bytes | str, ...]] | None = None
    members: Callable[[int], list[Any]] | None = None


@dataclass(frozen=True)
class Method:
    """A function, named by its path in this package so that it is imported only when used.

    Attributes:
        count: how many concepts it looks for by default.
        refits: how many more times it runs to measure stability.
    """

    function: str
    count: int = 10  # As many as a person looks through.
    refits: int = 2  # Each costs as much as the fit itself.

    def __call__(self, *arguments: Any, **options: Any) -> Dictionary:
        module, _, name = self.function.rpartition(".")
        find = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        found: Dictionary = find(*arguments, **options)
        return found


METHODS = {
    "nmf": Method("factors.nmf"),
    "signed_nmf": Method("factors.signed_nmf"),
    "pca": Method("factors.pca"),
    "kmeans": Method("factors.kmeans"),
    "ace": Method("ace.ace", count=25),  # The paper's.
    "completeness": Method("complete.completeness_aware"),
}


def default_method(layer: SearchedLayer) -> str:
    """NMF, signed if the layer has negative values."""
    return "nmf" if layer.values.min() >= 0 else "signed_nmf"
