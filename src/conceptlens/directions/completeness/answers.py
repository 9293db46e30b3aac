"""What counts as a right prediction, and the loss that leads to one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note
from conceptlens.network.network import Network
from conceptlens.network.tasks import Task, classifier_task
from conceptlens.network.tasks.sigmoids import Sigmoids
from conceptlens.network.tasks.softmax import Softmax
from conceptlens.readers.bundle import ModelBundle

_TINY = 1e-12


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
        targets, task = (
            self.targets[rows].to(outputs.device).expand(*outputs.shape[:-1], -1),
            self.task,
        )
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


def as_labels(labels: Any, count: int) -> np.ndarray:
    """Labels as an array ``(count, columns)``."""
    array = to_numpy(labels)
    if array.ndim not in (1, 2) or len(array) != count:
        raise ConceptLensError(
            f"There are {count:,} inputs, and the labels have shape {array.shape}. "
            "Give one label for each input, or None to explain the model's own predictions."
        )
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise ConceptLensError(
            "Some labels are missing or are not whole numbers. Completeness is a share of "
            "accuracy, so give each input a class."
        )
    return (array.astype(np.int64) if array.dtype.kind in "biuf" else array).reshape(count, -1)


def model_answers(
    network: Network, outputs: torch.Tensor, labels: np.ndarray | None, multi_label: bool | None
) -> Answers:
    """For a model with these ``outputs``; without labels, the answers are its predictions."""
    if multi_label is None and labels is not None:
        is_declared = network.outputs is not None and labels.shape[1] > 1
        multi_label = None if is_declared else _has_many(labels)
    task = classifier_task(network, outputs, multi_label=multi_label)
    if task.assumption and (multi_label is None or task.width == 1):
        note(task.assumption)
    if labels is None:
        return Answers(task, predictions(task, task.matrix(outputs, len(outputs))))
    if labels.shape[1] > 1 or task.independent:
        return Answers(task, _from_matrix(labels, task))
    distinct, places = _distinct(labels)
    return Answers(task, torch.tensor(list(map(task.index, distinct)))[places])


def data_answers(labels: np.ndarray, multi_label: bool | None) -> Answers:
    """For a data set alone, whose decoders give logits."""
    is_matrix = labels.shape[1] > 1
    classes, places = (range(labels.shape[1]), None) if is_matrix else _distinct(labels)
    independent = is_matrix and (_has_many(labels) if multi_label is None else multi_label)
    bundle = ModelBundle(model=None, name="the data", class_names=tuple(map(str, classes)))
    task = (Sigmoids if independent else Softmax)(bundle=bundle, width=len(classes), precision=0)
    return Answers(task, _from_matrix(labels, task) if places is None else places)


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
