"""What counts as a right prediction, the held-out examples, and equation 1 on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from conceptlens.core.arrays import is_continuous, one_each, to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator
from conceptlens.directions.standard_errors import CHANCE_ERRORS
from conceptlens.inputs.sets.labels import is_matrix
from conceptlens.network.network import Network
from conceptlens.network.tasks import Task, classifier_task
from conceptlens.network.tasks.sigmoids import Sigmoids
from conceptlens.network.tasks.softmax import Softmax
from conceptlens.readers.bundle import ModelBundle

_TINY = 1e-12  # It keeps the logarithm of a probability of 0 finite.
# With fewer, some of the three parts of the set would hold only one or two examples.
_LEAST_EXAMPLES = 16
# Judgements: beyond these shares, too little is left to measure on, or to train on.
_LEAST_HELD_OUT = 0.1
_MOST_HELD_OUT = 0.7
_CHOOSING_SHARE = 0.2  # The usual share for a validation set.
_FOLDS = 30  # A standard error from this many parts is itself accurate to about 13%.
_NO_GAIN = 1e-9  # Two accuracies that differ by less are equal but for rounding.


@dataclass(frozen=True)
class Answers:
    """The answers to recover: ``targets`` holds ``(n, 1)`` classes, or ``(n, labels)`` of 0 and 1.

    Its methods take the ``matrix`` of the task, with any axes before it.
    """

    task: Task
    targets: torch.Tensor

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.names or tuple(map(str, range(self.task.count)))

    def hits(self, outputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Which predictions for the examples ``rows`` are right."""
        return predictions(self.task, outputs) == self.targets[rows]

    def losses(self, outputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """The mean cross-entropy, from ``(..., rows, classes)``."""
        task = self.task
        targets = self.targets[rows].to(outputs.device).expand(*outputs.shape[:-1], -1)
        if not task.independent:
            logs = (outputs + _TINY).log() if task.gives_probabilities else outputs.log_softmax(-1)
            logs = logs.gather(-1, targets)
        elif task.gives_probabilities:
            logs = (torch.where(targets == 1, outputs, 1 - outputs) + _TINY).log()
        else:
            logs = functional.logsigmoid(outputs * (2 * targets - 1))
        return -logs.mean(dim=(-2, -1))


def predictions(task: Task, outputs: torch.Tensor) -> torch.Tensor:
    """In the form of the targets."""
    return task.predicts(outputs).long() if task.independent else outputs.argmax(-1, keepdim=True)


def as_labels(labels: ArrayLike, count: int) -> np.ndarray:
    """Labels as an array ``(count, columns)``."""
    if is_matrix(labels):
        array = np.column_stack([one_each("labels", each, count) for each in to_numpy(labels).T])
    else:
        array = one_each("labels", labels, count)
    if is_continuous(array):
        raise ConceptLensError("Some labels are not whole numbers. Give each input a class.")
    return (array.astype(np.int64) if array.dtype.kind in "biuf" else array).reshape(count, -1)


def model_answers(
    network: Network, outputs: torch.Tensor, labels: np.ndarray | None, multi_label: bool | None
) -> Answers:
    """For a model with these ``outputs``; without labels, the answers are its predictions."""
    if multi_label is None and labels is not None:
        is_declared = network.outputs is not None and labels.shape[1] > 1
        multi_label = None if is_declared else _has_many(labels)
    task = classifier_task(network, outputs, multi_label=multi_label)
    if multi_label is None or task.width == 1:
        task.note_if_inferred()
    if labels is None:
        return Answers(task, predictions(task, task.matrix(outputs, len(outputs))))
    if labels.shape[1] > 1 or task.independent:
        return Answers(task, _from_matrix(labels, task))
    distinct, places = _distinct(labels)
    return Answers(task, torch.tensor(list(map(task.index, distinct)))[places])


def data_answers(labels: np.ndarray, multi_label: bool | None) -> Answers:
    """For a data set alone, whose decoders give logits."""
    has_columns = labels.shape[1] > 1
    if has_columns:
        classes = list(range(labels.shape[1]))
        independent = _has_many(labels) if multi_label is None else multi_label
    else:
        classes, places = _distinct(labels)
        independent = False
    bundle = ModelBundle(model=None, name="the data", class_names=tuple(map(str, classes)))
    kind = Sigmoids if independent else Softmax
    task = kind(bundle=bundle, width=len(classes), precision=0)
    return Answers(task, _from_matrix(labels, task) if has_columns else places)


def _has_many(labels: np.ndarray) -> bool:
    return labels.shape[1] > 1 and bool(((labels == 1).sum(axis=1) != 1).any())


def _distinct(labels: np.ndarray) -> tuple[list[Any], torch.Tensor]:
    plain = labels.astype(str) if labels.dtype == object else labels
    distinct, places = np.unique(plain, return_inverse=True)
    return distinct.tolist(), torch.from_numpy(places).reshape(-1, 1)


def _from_matrix(labels: np.ndarray, task: Task) -> torch.Tensor:
    if labels.shape[1] != task.width or not np.isin(labels, (0, 1)).all():
        raise ConceptLensError(
            f"The labels have shape {labels.shape}, for {task.width} outputs. "
            "Give one class for each input, or a 0 or 1 for each input and output."
        )
    matrix = torch.from_numpy(labels.astype(np.int64))
    return matrix if task.independent else matrix.argmax(dim=1, keepdim=True)


class Scoring:
    """η = (accuracy through the concepts − chance) / (the model's accuracy − chance).

    Chance is the accuracy of always giving the commonest answer, so η is 0 without any concept.

    Args:
        outputs: the model's, for every example. Without them, the model's accuracy counts as 1.

    Attributes:
        fitting, choosing, held_out: the examples that train decoders, that choose when to stop,
            and that measure η. Each has the classes in the proportions of the whole.
    """

    def __init__(
        self, answers: Answers, outputs: torch.Tensor | None, *, held_out: float, seed: int
    ) -> None:
        self.answers = answers
        everyone = torch.arange(len(answers.targets))
        rest, self.held_out = _divide(answers, everyone, held_out, seed)
        self.fitting, self.choosing = _divide(answers, rest, _CHOOSING_SHARE, seed)
        guessed = (answers.targets == answers.targets.mode(dim=0).values).double()
        right = torch.ones_like(guessed)
        if outputs is not None:
            right = answers.hits(answers.task.matrix(outputs, len(outputs)), everyone).double()
        _check_above_chance(right, guessed, self.held_out)
        self._guessed = guessed[self.held_out].numpy()
        self._right = right[self.held_out].numpy()
        self.chance = float(self._guessed.mean())
        self.model_accuracy = float(self._right.mean())
        self._gap = self.model_accuracy - self.chance

    def by_class(self, hits: np.ndarray) -> np.ndarray:
        """Each class's part of η, ``(decoders, classes)``, from ``(decoders, held out, labels)``.

        Chance is shared among classes by their size, so the parts add up to η.
        """
        if hits.shape[2] > 1:
            gains = (hits.mean(axis=1) - self._guessed.mean(axis=0)) / hits.shape[2]
        else:
            targets = self.answers.targets[self.held_out].numpy()
            members = targets == np.arange(len(self.answers.classes))
            gains = (hits[..., 0] - self.chance) @ members / len(members)
        return np.asarray(gains / self._gap)

    def scores(self, hits: np.ndarray) -> np.ndarray:
        """η for each decoder."""
        return np.asarray((hits.mean(axis=(1, 2)) - self.chance) / self._gap)

    def by_fold(self, hits: np.ndarray) -> np.ndarray:
        """``(decoders, folds)``: to first order, η on each of some parts of the held-out set."""
        scores = self.scores(hits)
        folds = min(_FOLDS, hits.shape[1])

        def excess(right: np.ndarray) -> np.ndarray:
            means = [right[:, fold::folds].mean(axis=(1, 2)) for fold in range(folds)]
            return np.asarray(np.stack(means, axis=1) - right.mean(axis=(1, 2))[:, None])

        moves = excess(hits) - scores[:, None] * excess(self._right[None])
        return np.asarray(scores[:, None] + moves / self._gap)

    def recovery(self, hits: np.ndarray) -> dict[str, Any]:
        """A result's fields for one decoder. The standard error is by the delta method."""
        score = float(self.scores(hits[None])[0])
        # The guess's accuracy is fixed by the classes' proportions, so it adds no noise.
        residuals = (hits - score * self._right).mean(axis=1)
        return {
            "score": score,
            "standard_error": float(residuals.std(ddof=1) / np.sqrt(len(residuals)) / self._gap),
            "accuracy": float(hits.mean()),
            "model_accuracy": self.model_accuracy,
            "chance": self.chance,
            "inputs": len(self.answers.targets),
            "held_out": len(self.held_out),
        }


def check_division(examples: int, held_out: float) -> None:
    """Refuse a set that cannot be divided, before the model runs."""
    if not isinstance(held_out, float) or not _LEAST_HELD_OUT <= held_out <= _MOST_HELD_OUT:
        raise ConceptLensError(
            f"held_out is {held_out!r}. Give a share from {_LEAST_HELD_OUT} to {_MOST_HELD_OUT}."
        )
    if examples < _LEAST_EXAMPLES:
        raise ConceptLensError(
            f"There are {examples} inputs, too few to fit a decoder on some and evaluate it on "
            f"others. Give at least {_LEAST_EXAMPLES}, and hundreds if you can."
        )


def _divide(
    answers: Answers, rows: torch.Tensor, share: float, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Take evenly spaced examples from a shuffled list that is sorted by answer."""
    shuffled = generator(seed, "held out", len(rows)).permutation(rows.numpy())
    ordered = torch.from_numpy(shuffled[np.lexsort(answers.targets[shuffled].numpy().T)])
    count = max(2, round(share * len(rows)))
    taken = torch.zeros(len(rows), dtype=torch.bool)
    taken[((torch.arange(count) + 0.5) * len(rows) / count).long()] = True
    return ordered[~taken], ordered[taken]


def _check_above_chance(right: torch.Tensor, guessed: torch.Tensor, held_out: torch.Tensor) -> None:
    if guessed.all():
        raise ConceptLensError(
            "Every input has the same label, or without labels the same prediction, so nothing "
            "can do better than chance. Give inputs of at least two classes."
        )
    gains = (right - guessed).mean(dim=1)
    noise = right.mean(dim=1).std() / len(gains) ** 0.5
    if gains.mean() <= CHANCE_ERRORS * noise or gains[held_out].mean() <= _NO_GAIN:
        raise ConceptLensError(
            f"The model is no better than chance, as far as these inputs show: its accuracy is "
            f"{right.mean():.1%}, and always giving the commonest answer achieves "
            f"{guessed.mean():.1%}. Check that the labels follow the model's classes, give more "
            "inputs of the rarer classes, or give labels=None to explain its own predictions."
        )
