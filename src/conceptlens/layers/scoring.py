"""The scores that a pass over a set differentiates, and what the model predicts on the way."""

from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.network.devices import batch_values
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, ScoreFunction
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer


class BatchScores:
    """Scores each batch on the device. Outputs are fetched together, since a fetch stalls it.

    Args:
        count: the number of examples in the set.
        scorer: if it is known beforehand. Otherwise the first batch settles it.

    Attributes:
        predictions: ``(n,)``, each example's first choice of class, after ``finish``.
        chosen: boolean ``(n,)``, the examples that get the target, after ``finish``.
    """

    def __init__(
        self,
        network: Network,
        count: int,
        score: Score,
        target: Target | None,
        scorer: Scorer | None,
    ) -> None:
        self.score = score
        self.predictions = np.zeros(count, dtype=int)
        self.chosen = np.zeros(count, dtype=bool)
        self._network = network
        self._target = target
        self._scorer = scorer
        self._waiting: list[tuple[np.ndarray, torch.Tensor]] = []

    def of_batch(self, rows: np.ndarray, output: Output) -> torch.Tensor:
        """The differentiable scores ``(m,)`` of the examples ``rows``."""
        if self._scorer is None:
            self._scorer = choose_scorer(
                self._network, output, len(rows), target=self._target, score=self.score
            )
        task = self._scorer.task
        matrix = task.matrix(output, len(rows))
        if len(self._waiting) * matrix.numel() > batch_values(matrix.device):
            self._fetch(self._scorer)
        self._waiting.append((rows, matrix.detach().clone()))
        return task.scores(task.widened(matrix), self._scorer.name, self._scorer.target or 0)

    def finish(self) -> Scorer:
        """Fetch the last outputs, and return the scorer that was used."""
        assert self._scorer is not None
        self._fetch(self._scorer)
        return self._scorer

    def _fetch(self, scorer: Scorer) -> None:
        rows = np.concatenate([some for some, _ in self._waiting])
        matrix = torch.cat([part for _, part in self._waiting])
        scorer.of_matrix(matrix)  # It refuses NaN.
        self.predictions[rows] = matrix.argmax(dim=1).cpu()
        self.chosen[rows] = scorer.chooses(matrix)
        self._waiting.clear()


def with_gradient_check(function: ScoreFunction) -> ScoreFunction:
    """A user's score, which says so plainly if it leaves PyTorch."""

    def score(output: Output) -> Any:
        try:
            return function(output)
        except RuntimeError as error:
            if "requires grad" not in str(error):
                raise
            raise ConceptLensError(
                "The score function turns the output into a NumPy array, which has no gradient. "
                "Write it with PyTorch operations alone, without numpy() or detach()."
            ) from error

    return score
