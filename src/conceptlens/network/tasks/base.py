"""What a model's outputs mean, and the one number an example that is explained."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import note_assumption
from conceptlens.network.batches import Batch
from conceptlens.network.devices import in_double
from conceptlens.network.outputs import Output, ScoreFunction, output_matrix
from conceptlens.network.tasks.classes import Target, class_index
from conceptlens.network.tokens import NO_PROMPT, Prompt
from conceptlens.readers.bundle import ModelBundle

Score = str | ScoreFunction

SCORES = ("log_odds", "logit", "probability", "log_probability", "output", "margin")
# Stands for infinite log-odds where those are allowed. Its sigmoid is exactly 1.
CERTAIN = 1e4
_LEADING = 3  # The likeliest classes that a result keeps: the answer and its nearest rivals.
_PROBABILITY_SLACK = 1e-6  # Rounding in float32 can take a probability this far outside [0, 1].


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
        is_inferred: whether the meaning was inferred from the numbers, as the model does not say.
        read: finds them, ``(rows, width)``, in what the model returns.
        has_classes: whether the model chooses among them, as it does not among quantities.
        has_probabilities: whether each column of a ``matrix`` is a class with a probability.
        independent: whether each class is a yes or no of its own.
        lengthens: whether a batch cannot be scored until it is ``completed``.
    """

    bundle: ModelBundle
    width: int
    precision: float
    labels: tuple[object, ...] = ()
    gives_probabilities: bool = False
    is_inferred: bool = False
    read: Callable[[Output, int], torch.Tensor] = output_matrix
    has_classes: ClassVar[bool] = True
    has_probabilities: ClassVar[bool] = True
    independent: ClassVar[bool] = False
    lengthens: ClassVar[bool] = False

    @abstractmethod
    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        """The score ``name`` of one class, ``(m,)``, from a ``matrix``."""

    def all_scores(self, values: torch.Tensor, name: str) -> torch.Tensor:
        """The score ``name`` of every class, ``(m, count)``."""
        return torch.stack([self.scores(values, name, k) for k in range(self.count)], dim=1)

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

    def note_if_inferred(self) -> None:
        """Say how the outputs were read. Call it wherever a result depends on that."""
        if not self.is_inferred:
            return
        reading, others = self._reading()
        note_assumption(
            f"The model does not say what its outputs are, so they were read as {reading}. "
            f"If that is wrong, set ModelBundle(outputs=) or --outputs to {others}."
        )

    def _reading(self) -> tuple[str, str]:
        """What the outputs are taken for, and what else the user could declare them to be."""
        if self.width == 1 and self.gives_probabilities:
            return "class 1's probability", "logits or values"
        if self.width == 1:
            return "class 1's logit", "probabilities or values"
        if self.independent and self.gives_probabilities:
            return "probabilities, as they lie in [0, 1]", "multi_label_logits or values"
        if self.independent:
            return "the logits of independent labels", "values"
        if self.gives_probabilities:
            return "probabilities that sum to 1", "logits or values"
        others = "multi_label_logits, multi_label_probabilities or values"
        return "the logits of one softmax", others

    def scorer(
        self,
        output: Output,
        rows: int,
        *,
        target: Target | None,
        score: str,
        prompt: Prompt = NO_PROMPT,
    ) -> "Scorer":
        """With no ``target``, the class is the one that most of the ``rows`` rank first."""
        name = self.score_name(score)
        if name not in ("logit", "output"):
            self.note_if_inferred()
        if self.gives_probabilities and name == "logit" and not self.independent:
            note_assumption(
                "The model gives no logits, so the logarithm of its probability is used instead."
            )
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
        against: a class whose score is subtracted from the target's.
        every_class: whether the scores are ``(m, count)``, with a column for each class.
    """

    task: Task
    name: str
    target: int | None = None
    allows_certainty: bool = False
    against: int | None = None
    every_class: bool = False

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
                "The model's output contains NaN. Check its weights, and that it can take the "
                "input and the baseline: a masked input may divide by zero."
            )
        if self.task.gives_probabilities and (values - 0.5).abs().max() > 0.5 + _PROBABILITY_SLACK:
            raise ConceptLensError(
                "The model's outputs were read as probabilities, but some lie outside [0, 1]. Set "
                "ModelBundle(outputs=) or --outputs to logits or values."
            )
        scores = self._scores(values)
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

    def contrasted(self, against: Target, first: torch.Tensor, *, is_chosen: bool) -> "Scorer":
        """Against another class. A target that the user has not chosen is the best of the rest.

        ``first`` is the input's row of the task's ``matrix``.
        """
        if self.target is None or self.task.count < 2 or self.task.lengthens:
            raise ConceptLensError(
                "against= compares two classes, or two single tokens, and this score has none to "
                "compare. Leave it out."
            )
        other = self.task.index(against)
        target = self.target
        if other == target and is_chosen:
            raise ConceptLensError(
                f"The target and against= are both {self.label(other)!r}. Give two classes."
            )
        if other == target:
            best, second = first.topk(2).indices.tolist()
            target = second if first.argmax() == other else best
            note_assumption(
                f"The model predicts “{self.label(other)}”, so its next choice is the target."
            )
        return replace(self, target=target, against=other, allows_certainty=False)

    def label(self, index: int) -> str:
        """What a reader calls a class."""
        noun = "class" if self.task.has_classes else "output"
        return self.task.name_of(index) or f"{noun} {index}"

    def leading(self, first: torch.Tensor) -> tuple[tuple[str, float], ...]:
        """Names and probabilities of a row's likeliest classes, then of the ones explained."""
        if not self.task.has_probabilities:
            return ()
        best = first.topk(min(_LEADING, len(first))).indices.tolist()
        row = self.task.widened(first[None])
        shown = [*best, self.target, self.against]
        return tuple(
            (self.label(k), float(self.task.scores(row, "probability", k)))
            for k in dict.fromkeys(shown)
            if k is not None
        )

    def leading_of_each(self, values: torch.Tensor) -> list[tuple[tuple[str, float], ...]]:
        """``leading`` for all the rows of a ``matrix`` that has few classes."""
        if not self.task.has_probabilities:
            return [()] * len(values)
        best = values.topk(min(_LEADING, values.shape[1])).indices.tolist()
        chances = self.task.all_scores(self.task.widened(values), "probability").tolist()
        labels = [self.label(k) for k in range(values.shape[1])]
        explained = [k for k in (self.target, self.against) if k is not None]
        return [
            tuple((labels[k], own[k]) for k in dict.fromkeys(shown + explained))
            for shown, own in zip(best, chances, strict=True)
        ]

    def _scores(self, values: torch.Tensor) -> torch.Tensor:
        if self.every_class:
            return self.task.all_scores(values, self.name).cpu().double()
        if self.against is None:
            return self.task.scores(values, self.name, self.target or 0).cpu().double()
        # The log-odds of one class against another is the difference of their logits.
        name = "logit" if self.name == "log_odds" else self.name
        own, other = (
            self.task.scores(values, name, k or 0).cpu().double()
            for k in (self.target, self.against)
        )
        return own - other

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
