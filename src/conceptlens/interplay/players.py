"""Human concepts as the players of a game."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.directions.checks import check_concepts, concept_taps
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs import items
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.players import Patches
from conceptlens.inputs.views import TableView
from conceptlens.interactions.conversion import as_array
from conceptlens.interactions.masking.arrays import ArrayMasker
from conceptlens.interactions.masking.base import InnerPlayers, Masker
from conceptlens.interplay.baselines import BaselineScores, baseline_scores
from conceptlens.layers.activations import read_unpooled
from conceptlens.layers.axes import choose_pooling
from conceptlens.layers.head import Head
from conceptlens.network.batches import Batch, map_leaves
from conceptlens.network.network import Network

# With fewer concepts, recording the steps after the layer costs more passes than it saves.
_LEAST_FOR_A_HEAD = 6
_SAME_SCORES = 1e-3


@dataclass(frozen=True, eq=False)
class ConceptPlayers(InnerPlayers):
    """Human concepts as ``players=`` of ``study``, ``explain_many`` or ``compare_baselines``.

    ``baseline`` and ``reference`` then mean what they do in ``concept_interactions``.
    """

    concepts: Concepts

    def __post_init__(self) -> None:
        check_concepts(self.concepts)

    def _settled_baseline(
        self, network: Network, baseline: Any, reference: Any, *, progress: bool = False
    ) -> BaselineScores:
        if isinstance(baseline, BaselineScores):
            return baseline
        return baseline_scores(network, self.concepts, baseline, reference, progress=progress)

    def _masker(self, network: Network, x: Any, *, baseline: Any, reference: Any) -> Masker:
        settled = self._settled_baseline(network, baseline, reference)
        # Only a study adds noise, and it settles the baseline beforehand.
        units = reference if settled is baseline else None
        return ConceptMasker(network, x, self.concepts, settled, units)


class ConceptMasker(Masker):
    """Leaves the input whole, and moves absent concepts to their baseline scores in the layer."""

    def __init__(
        self, network: Network, x: Any, concepts: Concepts, baseline: BaselineScores, units: Any
    ) -> None:
        self._concepts, self._baseline = concepts, baseline
        self.players, self.inert = tuple(concepts.names), np.zeros(len(concepts), dtype=bool)
        self.baseline, self.notes = (
            f"{baseline.description} in the layer {concepts.layer!r}",
            baseline.notes,
        )
        self._x = one_example(network, x)[0]
        self._scores: torch.Tensor | None = None
        self._layer: _Layer | None = None
        layer = self._layer_of(network)
        self._view = TableView(*(_shown(each) for each in (layer.scores, layer.absent)))
        digest = hashlib.sha256(f"{concepts.layer!r} {baseline.values.shape}".encode())
        digest.update(concepts.directions.tobytes() + baseline.values.tobytes())
        self.hidden_state = digest.digest()
        self._input: ArrayMasker | None = None
        if torch.is_tensor(self._x) and self._x.is_floating_point() and 0 < self._x.ndim <= 3:
            players = Patches(1) if self._x.ndim == 3 else None
            self._input = ArrayMasker(
                self._x, network.bundle, players=players, baseline="zero", reference=units, seed=0
            )
            self.takes_noise, self.deviation = True, self._input.deviation

    def __call__(self, coalitions: np.ndarray) -> Batch:
        return items.join([self._x] * len(coalitions))[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layer": None}  # A copy, here or on a worker, reads it afresh.

    def output(self, network: Network, coalitions: np.ndarray, completed: Any) -> Any:
        layer = self._layer_of(network)
        change = layer.change(coalitions)
        if len(self.players) >= _LEAST_FOR_A_HEAD:
            layer.head = layer.head or Head(layer.found)
            return layer.head(layer.found.activation.values + change)
        return layer.found.taps.run(
            self(coalitions), len(coalitions), lambda _, old: old.values + change.to(old.values)
        )

    def view(self) -> TableView:
        return self._view

    def of_input(self) -> Masker:
        return self._input or self

    def moved_to(self, values: np.ndarray) -> Self:
        assert self._input is not None
        moved = copy.copy(self)
        moved._input, moved._scores = self._input.moved_to(values), None
        moved._x = torch.from_numpy(moved._input.kept)
        return moved

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        assert self._input is not None
        return self.moved_to(self._input.with_noise(size, rng).kept)

    def _layer_of(self, network: Network) -> "_Layer":
        if self._layer is None or self._layer.found.taps.network is not network:
            layer = _Layer(network, self._x, self._concepts, self._baseline)
            if self._scores is None:
                self._scores = layer.scores
            elif (layer.scores - self._scores).norm() > _SAME_SCORES * self._scores.norm():
                raise ConceptLensError(
                    f"The checkpoints differ up to the layer {self._concepts.layer!r}, so one set "
                    "of directions cannot mean the same concepts in them all. "
                    "Study each alone, with its own concepts."
                )
            self._layer = layer
        return self._layer


class _Layer:
    """One input at the concepts' layer: its scores ``(1, *positions, k)`` and their baseline."""

    def __init__(
        self, network: Network, x: Any, concepts: Concepts, baseline: BaselineScores
    ) -> None:
        examples = one_example(network, x)
        self.found = read_unpooled(
            concept_taps(network, concepts, examples), examples, progress=False
        )
        self.head: Head | None = None
        activation = self.found.activation
        by_position = choose_pooling(activation, concepts.layer, "auto", concepts.width) == "mean"
        self._axis = activation.channel_axis if by_position and activation.values.ndim > 2 else None
        self._concepts = concepts
        self.scores = concepts.encode(activation.values.double(), channel_axis=self._axis)
        self.absent = baseline.like(self.scores)

    def change(self, coalitions: np.ndarray) -> torch.Tensor:
        """What to add to the activation for each coalition. It is exactly 0 for the full one."""
        values = self.found.activation.values
        gone = torch.from_numpy(~coalitions).reshape(
            len(coalitions), *[1] * (self.scores.ndim - 2), -1
        )
        steps = ((self.absent - self.scores) * gone).to(values.dtype)
        shape = (len(coalitions), *values.shape[1:])
        change: torch.Tensor = self._concepts.decode(steps, shape=shape, channel_axis=self._axis)
        return change


def one_example(network: Network, x: Any) -> Examples:
    """The set that holds one sample ``x``, in any of the forms that ``explain`` takes."""
    if isinstance(x, list):
        x = as_array(x, network.bundle, "input")
    if isinstance(x, pd.Series):
        x = x.to_frame().T.infer_objects()
    if hasattr(x, "keys") and "input_ids" in x:
        source = {key: torch.atleast_2d(torch.as_tensor(row)) for key, row in x.items()}
    elif items.is_array(x) or isinstance(x, tuple | dict):
        source = map_leaves(lambda leaf: items.as_tensor(leaf)[None], x)
    else:
        source = x if isinstance(x, pd.DataFrame) else [x]  # type: ignore[assignment]
    examples = Examples(network, source, name="the input")
    if len(examples) != 1:
        raise ConceptLensError(f"The input holds {len(examples):,} samples. Give one.")
    return examples


def _shown(scores: torch.Tensor) -> tuple[str, ...]:
    means = scores.reshape(-1, scores.shape[-1]).mean(dim=0).tolist()
    return tuple(f"{'mean ' * (scores.ndim > 2)}{mean:.3g}" for mean in means)
