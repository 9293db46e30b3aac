"""Human concepts as the players of a game."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.directions.checks import check_concepts, concept_layer
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs import sources
from conceptlens.inputs.decoding import as_array, as_tensor
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import masker_of
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.arrays.image import Patches
from conceptlens.inputs.kinds.base import InnerPlayers, Masker, Masking
from conceptlens.inputs.views import TableView
from conceptlens.interplay.baselines import BaselineScores, baseline_scores
from conceptlens.layers.activations import LayerActivations
from conceptlens.network.batches import Batch, is_array, join, leaves, map_leaves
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
        self._layer: LayerActivations | None = None
        scores = self._scores_in(self._layer_of(network))
        self._view = TableView(_shown(scores), _shown(baseline.like(scores)))
        digest = hashlib.sha256(f"{concepts.layer!r} {baseline.values.shape}".encode())
        digest.update(concepts.directions.tobytes() + baseline.values.tobytes())
        self.hidden_state = digest.digest()
        self._input: ArrayMasker | None = None
        if torch.is_tensor(self._x) and self._x.is_floating_point() and 0 < self._x.ndim <= 3:
            players = Patches(1) if self._x.ndim == 3 else None
            masking = Masking(players=players, baseline="zero", reference=units)
            self._input = cast(ArrayMasker, masker_of(self._x, network, masking))
            self.takes_noise, self.deviation = True, self._input.deviation

    def __call__(self, coalitions: np.ndarray) -> Batch:
        return join([self._x] * len(coalitions))[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layer": None}  # A copy, here or on a worker, reads it afresh.

    def output(self, network: Network, coalitions: np.ndarray, completed: Any) -> Any:
        layer = self._layer_of(network)
        scores, count = self._scores, len(self.players)
        assert scores is not None
        steps = (self._baseline.like(scores) - scores).reshape(1, -1, count)
        # The change is exactly 0 for the full coalition.
        gone = (steps * torch.from_numpy(~coalitions)[:, None]).to(layer.values)
        values = layer.values + self._concepts.decode(gone)
        return layer.output(values, np.zeros(len(values), dtype=int), lambda output, _: output)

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

    def _scores_in(self, layer: LayerActivations) -> torch.Tensor:
        """``(1, *positions, k)``."""
        scores: torch.Tensor = self._concepts.encode(layer.values.double(), channel_axis=-1)
        return scores.reshape(1, *layer.positions, -1)

    def _layer_of(self, network: Network) -> LayerActivations:
        if self._layer is None or self._layer.network is not network:
            one, concepts = one_example(network, self._x), self._concepts
            traces = len(concepts) >= _LEAST_FOR_A_HEAD
            layer = LayerActivations(
                concept_layer(one, concepts),
                one,
                width=concepts.width,
                traces=traces,
                progress=False,
            )
            scores = self._scores_in(layer)
            if self._scores is None:
                self._scores = scores
            elif (scores - self._scores).norm() > _SAME_SCORES * self._scores.norm():
                raise ConceptLensError(
                    f"The checkpoints differ up to the layer {self._concepts.layer!r}, so one set "
                    "of directions cannot mean the same concepts in them all. "
                    "Study each alone, with its own concepts."
                )
            self._layer = layer
        return self._layer


def one_example(network: Network, x: Any) -> Examples:
    """The set that holds one sample ``x``, in any of the forms that ``explain`` takes."""
    if isinstance(x := sources.one_example(network, x), list):
        x = as_array(x, network.bundle, "input")
    if isinstance(x, pd.Series):
        x = x.to_frame().T.infer_objects()
    if hasattr(x, "keys") and "input_ids" in x:
        source = {key: torch.atleast_2d(torch.as_tensor(row)) for key, row in x.items()}
    elif (is_array(x) or isinstance(x, tuple | dict)) and not isinstance(leaves(x)[0], str):
        source = map_leaves(lambda leaf: as_tensor(leaf)[None], x)
    else:
        source = x if isinstance(x, pd.DataFrame) else [x]  # type: ignore[assignment]
    examples = Examples(network, source, name="the input")
    if len(examples) != 1:
        raise ConceptLensError(f"The input holds {len(examples):,} samples. Give one.")
    return examples


def _shown(scores: torch.Tensor) -> tuple[str, ...]:
    means = scores.reshape(-1, scores.shape[-1]).mean(dim=0).tolist()
    return tuple(f"{'mean ' * (scores.ndim > 2)}{mean:.3g}" for mean in means)
