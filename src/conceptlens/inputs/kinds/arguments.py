"""Masking the input of a model that takes several tensors."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.inputs.kinds.arrays import ARRAY_KINDS
from conceptlens.inputs.kinds.base import Kind, Masking
from conceptlens.inputs.views import TableView, View
from conceptlens.network.batches import Batch, is_array, leaves
from conceptlens.network.network import Network


class ArgumentsMasker(Kind):
    """Masks some arguments in a tuple or a dictionary, and passes the others to every call.

    ``players``, ``baseline`` and ``reference`` may follow the structure of ``x``; an argument whose
    baseline is None or left out is held fixed. Given plainly, they concern the first argument.
    With none of them, every floating-point argument is masked.
    """

    def __init__(self, x: Any, network: Network, masking: Masking) -> None:
        self._is_tuple = isinstance(x, tuple)
        self._arguments = dict(enumerate(x)) if self._is_tuple else dict(x)
        options = {name: getattr(masking, name) for name in ("baseline", "reference", "players")}
        self._maskers = {}
        for key in self._masked_keys([*options.values()]):
            parts = {name: self._part(option, key) for name, option in options.items()}
            asked = self._arguments[key], network, replace(masking, **parts)
            self._maskers[key] = next(kind for kind in ARRAY_KINDS if kind.takes(*asked))(*asked)
        if not self._maskers:
            raise ConceptLensError(
                "No argument of the input can be masked. Give baseline= for at least one."
            )
        maskers = self._maskers.values()
        self.players = tuple(
            f"{self._label(key)}: {name}" if len(maskers) > 1 else name
            for key, masker in self._maskers.items()
            for name in masker.players
        )
        self.baseline = "; ".join(dict.fromkeys(masker.baseline for masker in maskers))
        self.inert = np.concatenate([masker.inert for masker in maskers])
        if len(maskers) == 1:
            (self.alternatives,) = (masker.alternatives for masker in maskers)
        fixed = [self._label(key) for key in self._arguments if key not in self._maskers]
        if fixed:
            note_assumption(f"These arguments were never masked: {', '.join(fixed)}.")

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        return isinstance(x, Mapping) or (isinstance(x, tuple) and not all(map(np.isscalar, x)))

    @classmethod
    def preview(cls, x: Any, network: Network) -> bytes | str:
        """Of the first argument."""
        first = leaves(x)[0]
        if not torch.is_tensor(first):
            return str(first)
        kind = next(kind for kind in ARRAY_KINDS if kind.takes(first, network, Masking()))
        return kind.preview(first, network)

    def __call__(self, coalitions: np.ndarray) -> Batch:
        parts = {key: masker(own) for key, masker, own in self._shares(coalitions)}
        return self._joined(self._arguments, parts, len(coalitions))

    def staged(self, network: Network, coalitions: np.ndarray) -> Callable[[slice], Batch]:
        parts = {key: masker.staged(network, own) for key, masker, own in self._shares(coalitions)}
        placed = {
            key: network.prepare(value) if is_array(value) and key not in parts else value
            for key, value in self._arguments.items()
        }
        return lambda rows: self._joined(
            placed, {key: part(rows) for key, part in parts.items()}, len(coalitions[rows])
        )

    def unmasked(self) -> Self:
        maskers = {key: masker.unmasked() for key, masker in self._maskers.items()}
        if maskers == self._maskers:
            return self
        whole = copy.copy(self)
        whole._maskers = maskers
        return whole

    def _shares(self, coalitions: np.ndarray) -> Iterator[tuple[Any, Kind, np.ndarray]]:
        """Each masked argument's key and masker, with the columns of its players."""
        ends = np.cumsum([len(masker.players) for masker in self._maskers.values()])[:-1]
        return zip(self._maskers, self._maskers.values(), np.hsplit(coalitions, ends), strict=True)

    def _joined(self, arguments: dict[Any, Any], parts: dict[Any, Batch], rows: int) -> Batch:
        batch = {k: parts[k] if k in parts else _repeated(v, rows) for k, v in arguments.items()}
        return tuple(batch.values()) if self._is_tuple else batch

    def view(self) -> View | None:
        views = [masker.view() for masker in self._maskers.values()]
        tables = [view for view in views if isinstance(view, TableView)]
        if len(tables) < len(views):
            return views[0] if len(views) == 1 else None
        return TableView(
            sum((t.values for t in tables), ()), sum((t.baselines for t in tables), ())
        )

    def _label(self, key: Any) -> str:
        return f"input {key}" if self._is_tuple else str(key)

    def _by_argument(self, option: Any) -> dict[Any, Any] | None:
        if self._is_tuple and isinstance(option, tuple) and len(option) == len(self._arguments):
            return dict(enumerate(option))
        if isinstance(option, Mapping) and option.keys() <= self._arguments.keys():
            return dict(option)
        return None

    def _part(self, option: Any, key: Any) -> Any:
        parts = self._by_argument(option)
        return option if parts is None else parts.get(key)

    def _masked_keys(self, options: list[Any]) -> list[Any]:
        for option in options:
            parts = self._by_argument(option)
            if parts is not None:
                return [key for key in self._arguments if parts.get(key) is not None]
        if any(option is not None for option in options):
            return list(self._arguments)[:1]
        return [key for key, value in self._arguments.items() if _is_floating(value)]


def _is_floating(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and value.is_floating_point()
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind == "f"


def _repeated(value: Any, rows: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value[None].repeat_interleave(rows, dim=0)
    return np.repeat(value[None], rows, axis=0) if isinstance(value, np.ndarray) else value
