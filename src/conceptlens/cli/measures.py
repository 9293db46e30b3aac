"""The measures that ``conceptlens tcav --measure`` adds to a test."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import conceptlens as cl
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt, pass_on
from conceptlens.inputs.classes import Classes
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.sets.sources import read_source
from conceptlens.interplay.measured import MEASURES, Measure, MeasuredConcepts, measures_on
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.network.tasks import choose_scorer
from conceptlens.readers.tables import align_columns


@dataclass(frozen=True)
class Measurer:
    """Measures a test's CAVs. ``others`` are the sets that the concepts were set against."""

    network: Network
    test: cl.TCAVResult
    inputs: Any
    others: Sequence[Any]
    labelled: Classes | None

    def measure(self, names: Sequence[str]) -> tuple[MeasuredConcepts, list[str]]:
        """The result, and why any measure failed at every layer. One failure loses no other."""
        found: dict[str, dict[str, Any]] = {name: {} for name in names}
        failures = []
        pass_on(self.test.notes)
        for name, by_layer in found.items():
            for layer, concepts in self.test.cavs.items():
                try:
                    by_layer[layer] = self._one(MEASURES[name], concepts)
                except ConceptLensError as error:
                    failure = f"There is no {name} at {layer}. {error}"
                    note_doubt(failure)
            if not by_layer:
                failures.append(failure)
            for layer, result in by_layer.items():
                pass_on(result.notes, prefix=f"{name} at {layer}: ")
        self._note_sets(found)
        about = ("model", "target", "target_name", "score", "seed")
        return MeasuredConcepts(
            tcav=self.test,
            measures=found,
            **{field: getattr(self.test, field) for field in about},
        ), failures

    def _one(self, measure: Measure, concepts: cl.Concepts) -> Any:
        function, test = getattr(cl, measure.function), self.test
        takes = inspect.signature(function).parameters
        options = {name: getattr(test, name) for name in ("target", "score") if name in takes}
        if "reference" in takes:
            options["reference"] = self._joined(self.others)
        return function(
            self.network.bundle,
            *self._arguments(measure),
            concepts=concepts,
            seed=test.seed,
            batch_size=self.network.given_batch_size,
            **options,
            **measure.options,
        )

    def _arguments(self, measure: Measure) -> tuple[Any, ...]:
        if measure.on == "labelled" and self.labelled is not None:
            return self.labelled.examples.as_inputs(), self.labelled.indices
        if measure.on == "labelled":
            return (self._joined([self.inputs, *self.others]),)
        return (self._examples[self._typical] if measure.on == "median" else self.inputs,)

    def _joined(self, sources: Sequence[Any]) -> Any:
        """One table, or one list of images' paths or of sentences."""
        columns = self._examples.columns
        sets = [
            read_source(self.network, each, columns) if isinstance(each, Path) else each
            for each in sources
        ]
        if columns is not None:
            return pd.concat([align_columns(each, columns) for each in sets], ignore_index=True)
        if self._examples.kind in ("text", "pair"):
            texts = [Examples(self.network, each, name="the examples") for each in sets]
            return [each[row] for each in texts for row in range(len(each))]
        return [path for each in sets for path in each]

    @cached_property
    def _examples(self) -> Examples:
        return Examples(self.network, self.inputs, name="the inputs")

    @cached_property
    def _typical(self) -> int:
        """The input with the median score."""
        scores, test = torch.zeros(len(self._examples)), self.test

        def work(rows: np.ndarray, batch: Batch) -> None:
            output, count = self.network(batch), len(rows)
            scorer = choose_scorer(
                self.network, output, count, target=test.target, score=test.score
            )
            scores[rows] = scorer(output, count).float()

        with self.network.running():
            self._examples.each_batch(work, progress=True)
        return int(scores.argsort(stable=True)[len(scores) // 2])

    def _note_sets(self, found: dict[str, dict[str, Any]]) -> None:
        if self.labelled is None and any(map(found.get, names := measures_on("labelled"))):
            others = "concepts' examples" if self.test.relative else "random examples"
            note_assumption(
                f"With no --labelled set, {' and '.join(names)} measure agreement with the model's "
                f"own predictions, on the inputs and the {others}."
            )
        if any(map(found.get, measures_on("median"))):
            note_assumption(
                f"Interactions are those of {self._examples.describe(self._typical)}, "
                "which has the median score."
            )
