"""A study's labelled inputs, made into maskers one at a time."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting
from conceptlens.core.seeding import generator
from conceptlens.inputs.classes import chooses_one_class, classes_in_training, match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import masker_of
from conceptlens.inputs.kinds.arrays.image import Patches, channel_axis
from conceptlens.inputs.kinds.base import InnerPlayers, Masker, Masking
from conceptlens.inputs.masking import references
from conceptlens.inputs.masking.baselines import Tau, is_average, needs_rows
from conceptlens.inputs.masking.players import DEFAULT_COUNT
from conceptlens.interactions.study.protocol import Sample
from conceptlens.network.batches import leaves
from conceptlens.network.network import Network
from conceptlens.readers.frames import as_table
from conceptlens.readers.inspection import takes_ids

# Every mask is run in every game. At this many a game is a million passes, and 8 MB in the cache.
MOST_STUDIED_PLAYERS = 20
_GRID_SIDE = 8  # As in Liu et al.


class Samples:
    """Nothing but the inputs themselves is kept for each sample after the first."""

    def __init__(
        self,
        network: Network,
        inputs: Any,
        labels: Any,
        *,
        per_class: int | None,
        players: Any,
        baseline: Any,
        reference: Any,
        seed: int,
        is_scored_by_class: bool,
        is_trained: bool,
        progress: bool,
    ) -> None:
        examples = Examples.with_labels(network, inputs, labels, seed=seed)
        self.labels = examples.labels
        if is_scored_by_class and chooses_one_class(examples):
            if is_trained:
                classes = match_classes(examples, progress=progress)
            else:
                classes = classes_in_training(examples)
            examples = classes.examples
            network = examples.network
            self.labels = classes.targets
        if per_class is not None:
            # Only here, since all the inputs show a misfit of labels better than a few do.
            rows = examples.some_of_each_class(per_class)
            examples = examples.subset(rows)
            self.labels = [self.labels[row] for row in rows]
        reference = as_table(reference)
        if examples.columns is not None and network.module is not None:
            # As tensors, which can be attacked.
            players = examples.columns if players is None else players
            if isinstance(reference, pd.DataFrame):
                reference = network.prepare(reference[examples.columns])
            examples = Examples(network, network.prepare(examples.as_inputs()), name=examples.name)
        self._network = network
        self._inputs = examples
        self.scores_a_class = True
        # Arrays and tables stay as they are, since a plain function expects its own kind.
        is_numbers = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
        self._as_given = is_numbers or examples.columns is not None
        first = self._input(0)
        if is_average(baseline):
            raise ConceptLensError(
                'A study needs one fixed baseline, but "average" uses every row of the reference. '
                'Use Tau, "mean" or "mode".'
            )
        if isinstance(players, InnerPlayers):
            baseline = players._settled_baseline(network, baseline, reference)
        reference = references.loaded(reference, first, network, whole=needs_rows(baseline))
        if not takes_ids(network.module) and not needs_rows(baseline):
            # As for a τ baseline, since the noise needs the deviation too.
            reference = references.condensed(reference, first, network.bundle, Tau())
        if players is None and examples.kind in ("image", "image, channels last"):
            players = _shared_cells(network, first, seed)
        self._masking = Masking(players=players, baseline=baseline, reference=reference, seed=seed)
        # Its masker remembers the first model, and so notices inner players changing their meaning.
        self._first = self._sample(0)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        with collecting({}):  # The notes of the first sample stand for all.
            sample = self._first if index == 0 else self._sample(index)
        return sample if self.scores_a_class else replace(sample, target=None)

    def _sample(self, index: int) -> Sample:
        try:
            masker = masker_of(self._input(index), self._network, self._masking)
        except ConceptLensError as error:
            raise ConceptLensError(f"Sample {index}: {error}") from error
        n = len(masker.players)
        if n > MOST_STUDIED_PLAYERS:
            raise ConceptLensError(
                f"Sample {index} has {n} players, which give 2^{n} masks to evaluate, but a "
                f"study takes at most {MOST_STUDIED_PLAYERS}. Group them with players=."
            )
        label = self.labels[index]
        return Sample(masker, label, label, _digest(masker, label))

    def _input(self, index: int) -> Any:
        return self._inputs.given(index) if self._as_given else self._inputs[index]


def _shared_cells(network: Network, first: Any, seed: int) -> Patches | None:
    """For images, the paper's twelve cells from the centre of an 8 × 8 grid, the same for all."""
    axis, _ = channel_axis(first.shape, network.module)
    if min(size for k, size in enumerate(first.shape) if k != axis) < _GRID_SIDE:
        return None
    central = np.arange(_GRID_SIDE**2).reshape(_GRID_SIDE, _GRID_SIDE)[1:-1, 1:-1].ravel()
    cells = generator(seed, "cells").permutation(central)[:DEFAULT_COUNT]
    return Patches(_GRID_SIDE, sorted(cells.tolist()))


def _digest(masker: Masker, label: Any) -> str:
    """Names a sample for every checkpoint and version of the library, since it seeds the noise.

    Each player alone shows the input, the partition and the baseline, whatever their kind.
    """
    n = len(masker.players)
    digest = hashlib.sha256(repr(label).encode() + masker.hidden_state)
    digest.update(np.asarray(masker.deviation, dtype=np.float64).tobytes())
    for leaf in leaves(masker(np.vstack([np.zeros(n), np.eye(n), np.ones(n)]) > 0)):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            array = to_numpy(leaf)
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        else:
            digest.update(ascii(leaf.to_csv() if isinstance(leaf, pd.DataFrame) else leaf).encode())
    return digest.hexdigest()
