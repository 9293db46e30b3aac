"""The model itself on every masked input, in batches that need no padding."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from conceptlens.core.batching import in_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.interactions.game.evaluators.base import Disagreement, Evaluator, Outputs
from conceptlens.network.network import ModelFailure
from conceptlens.network.oracle import give_up_batches
from conceptlens.network.outputs import Output


class Plain(Evaluator):
    """The last resort. If batches change the scores, it runs again with one input in each."""

    def applies(self, coalitions: np.ndarray, path: str) -> bool:
        return True

    def outputs(self, coalitions: np.ndarray) -> Outputs:
        lengths = self.masker.lengths(coalitions)
        for length in np.unique(lengths)[::-1]:
            places = np.flatnonzero(lengths == length)
            size = self.network.batch_size(self.masker(coalitions[places[:1]]))
            run = partial(self._batch, self._runner(coalitions[places]), coalitions, places)
            yield from in_batches(len(places), size, run)

    def give_way(self, cause: Exception) -> None:
        if isinstance(cause, Disagreement) and (Plain, "doubled") in self.network.plans:
            raise ConceptLensError(
                "The model fails on a batch of one input, and in larger batches its score depends "
                "on the rest of its batch. If it has a batch norm, keep that in evaluation mode."
            )
        takes_batches = (Plain, "batched") in self.network.plans
        is_batching = isinstance(cause, Disagreement) or (
            isinstance(cause, ModelFailure) and not takes_batches
        )
        if not is_batching or self.network.given_batch_size == 1:
            raise cause
        give_up_batches(self.network, failed=isinstance(cause, ModelFailure))

    def _runner(self, coalitions: np.ndarray) -> Callable[[slice], Output]:
        completed = self.scorer.task.completed if self.scorer else lambda batch: batch
        return self.masker.outputs(self.network, coalitions, completed)

    def _batch(
        self,
        run: Callable[[slice], Output],
        coalitions: np.ndarray,
        places: np.ndarray,
        rows: slice,
    ) -> tuple[np.ndarray, Output]:
        places = places[rows]
        try:
            output = run(rows)
        except ModelFailure as failure:
            if len(places) > 1 or self.network.given_batch_size == 1:
                raise
            # A model that calls squeeze() loses its batch axis on one input, but not on two.
            self.network.plans[Plain, "doubled"] = True
            with suppress(ModelFailure):
                twice = places.repeat(2)
                return self._batch(self._runner(coalitions[twice]), coalitions, twice, slice(None))
            raise failure
        if len(places) > 1:
            self.network.plans[Plain, "batched"] = True
        return places, output
