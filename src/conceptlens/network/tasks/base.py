"""What a model's outputs mean, and the one number an example that is explained."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import note
from conceptlens.network.batches import Batch
from conceptlens.network.devices import in_double
from conceptlens.network.outputs import Output, ScoreFunction, output_matrix
from conceptlens.network.tasks.classes import Target, class_index
from conceptlens.readers.bundle import ModelBundle

Score = str | ScoreFunction

SCORES = ("log_odds", "logit", "probability", "log_probability", "output", "margin")
# Stands for infinite log-odds where those are allowed. Its sigmoid is exactly 1.
CERTAIN = 1e4


def check_score(score: Score) -> None:
    """Refuse an unknown score before any work is done."""
    if not callable(score):
        check_choice("score", score, SCORES)


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """The meaning of a model's outputs.

    Attributes:
        width: how many outputs there are.
        precision: their machine epsilon.
        labels: an estimator's own ``classes_``.
        gives_probabilities: whether they come after the softmax or the sigmoids.
        assumption: what a reader must be told if the meaning was inferred from the numbers.
        read: finds them, ``(rows, width)``, in what the model returns.
        has_classes: whether the model chooses among them, as it does not among quantities.
        independent: whether each class is a yes or no of its own.
        lengthens: whether a batch cannot be scored until it is ``completed``.
    """

    bundle: ModelBundle
    width: int
    precision: float
    labels: tuple[object, ...] = ()
    gives_probabilities: bool = False
    assumption: str = ""
    read: Callable[[Output, int], torch.Tensor] = output_matrix
    has_classes: ClassVar[bool] = True
    independent: ClassVar[bool] = False
    lengthens: ClassVar[bool] = False

    @abstractmethod
    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        """The score ``name`` of one class, ``(m,)``, from a ``matrix``."""

    @property
    def count(self) -> int:
        """The number of classes, labels or quantities."""
        return self.width

    @property
    def names(self) -> tuple[str, ...] | None:
        """The classes' names, if there is one for each."""
        names = self.bundle.class_names
        return names if names is not None and len(names) == self.count else None

    def matrix(self, output: Output, rows: int) -> torch.Tensor:
        """One column a class, ``(rows, count)``."""
        return self.read(output, rows)

    def predicts(self, values: torch.Tensor) -> torch.Tensor:
        """Boolean ``(..., count)``: the classes that the model gives each row of a ``matrix``."""
        return torch.arange(self.count, device=values.device) == values.argmax(-1, keepdim=True)

    def index(self, target: Target) -> int:
        """The column of a class that a user names."""
        labels = self.labels if len(self.labels) == self.count else ()
        return class_index(target, self.count, self.bundle.class_names, labels)

    def score_name(self, asked: str) -> str:
        """The score that stands for the one asked for."""
        if asked == "margin":
            raise ConceptLensError('This model gives no margins. Use score="log_odds".')
        return asked

    def scorer(
        self, output: Output, rows: int, *, target: Target | None, score: str, prompt: str = ""
    ) -> "Scorer":
        """With no ``target``, the class is the one that most of the ``rows`` rank first."""
        name = self.score_name(score)
        if self.assumption and name not in ("logit", "output"):
            note(self.assumption)
        if self.gives_probabilities and name == "logit" and not self.independent:
            note("The model gives no logits, so the logarithm of its probability stands in.")
        if target is None:
            votes = self.matrix(output, rows).argmax(dim=1).bincount()
            return Scorer(self, name, int(votes.argmax()) if self.count > 1 or self.names else None)
        return Scorer(self, name, self.index(target))

    def name_of(self, target: int) -> str | None:
        """What results call a class."""
        return None if self.names is None else self.names[target]

    def widened(self, values: torch.Tensor) -> torch.Tensor:
        """A ``matrix`` in the type in which ``scores`` takes it."""
        return in_double(values)

    def completed(self, batch: Batch) -> Batch:
        """A batch with whatever else the model needs in order to be scored."""
        return batch


@dataclass(frozen=True)
class Scorer:
    """A differentiable function from the model's output to float64 scores ``(m,)`` on the CPU.

    Attributes:
        name: one of ``SCORES``, or ``"custom"``. ``"output"`` is an output as it is.
        target: the index of the class, where there are classes.
        allows_certainty: whether infinite log-odds become ±``CERTAIN`` rather than an error.
    """

    task: Task
    name: str
    target: int | None = None
    allows_certainty: bool = False

    @property
    def target_name(self) -> str | None:
        return None if self.target is None else self.task.name_of(self.target)

    def __call__(self, output: Output, rows: int) -> torch.Tensor:
        return self.of_matrix(self.task.matrix(output, rows))

    def of_matrix(self, values: torch.Tensor) -> torch.Tensor:
        """The scores of the rows of the task's ``matrix``."""
        values = self.task.widened(values)
        if values.max().isnan():
            raise ConceptLensError(
                "The model's output holds NaN. Check its weights, and that it can take the input "
                "and the baseline: a masked input may divide by zero."
            )
        if self.task.gives_probabilities and (values - 0.5).abs().max() > 0.5 + 1e-6:
            raise ConceptLensError(
                "The model's outputs were read as probabilities, but some lie outside [0, 1]. "
                "Give ModelBundle(outputs=) or --outputs: logits or values."
            )
        scores = self.task.scores(values, self.name, self.target or 0).cpu().double()
        if scores.isfinite().all():
            return scores
        if not self.task.gives_probabilities:
            raise ConceptLensError("The model's output is infinite. Check its weights and input.")
        if not self.allows_certainty:
            raise ConceptLensError(
                f"The model gave a probability of exactly 0 or 1, so the {self.name} is infinite. "
                'Use score="probability", or a model with logits.'
            )
        return scores.clamp(-CERTAIN, CERTAIN)

    def elected(self, firsts: np.ndarray) -> "Scorer":
        """For the class that is commonest among some inputs' first choices."""
        is_lone = self.task.width == 1 and self.task.bundle.outputs is None
        if self.target is None or is_lone:
            return self
        return replace(self, target=int(np.bincount(firsts).argmax()))

    def chooses(self, values: torch.Tensor) -> np.ndarray:
        """Boolean ``(m,)``: the rows of the task's ``matrix`` that the model gives the target."""
        if self.target is None or not self.task.has_classes:
            return np.zeros(len(values), dtype=bool)
        return self.task.predicts(values)[:, self.target].cpu().numpy()

    def about(self) -> dict[str, Any]:
        """The fields by which a ``ScoreResult`` says what it is about."""
        return {
            "model": self.task.bundle.name,
            "target": self.target,
            "target_name": self.target_name,
            "score": self.name,
        }
