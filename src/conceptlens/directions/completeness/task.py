"""What counts as a right prediction, and the loss that leads to one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.network.tasks.classes import class_index
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import ends_in_sigmoid

_TINY = 1e-12


@dataclass(frozen=True)
class Task:
    """The answers to recover.

    Attributes:
        targets: ``(n, 1)`` class numbers, or ``(n, labels)`` of 0 and 1.
        classes: the names of the classes, or of the labels.
        independent: whether each output is a yes or no of its own.
        gives_probabilities: whether the outputs are probabilities rather than logits.
    """

    targets: torch.Tensor
    classes: tuple[str, ...]
    independent: bool = False
    gives_probabilities: bool = False

    def predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        """From ``(..., outputs)`` to the form of the targets."""
        if self.independent:
            return (outputs > (0.5 if self.gives_probabilities else 0)).long()
        return outputs.argmax(dim=-1, keepdim=True)

    def hits(self, outputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Which predictions for the examples ``rows`` are right."""
        return self.predictions(outputs) == self.targets[rows]

    def losses(self, outputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """The mean cross-entropy of each decoder, from ``(decoders, rows, outputs)``."""
        targets = self.targets[rows].expand(len(outputs), -1, -1)
        if not self.independent:
            logs = (outputs + _TINY).log() if self.gives_probabilities else outputs.log_softmax(-1)
            logs = logs.gather(-1, targets)
        elif self.gives_probabilities:
            logs = (torch.where(targets == 1, outputs, 1 - outputs) + _TINY).log()
        else:
            logs = functional.logsigmoid(outputs * (2 * targets - 1))
        return -logs.mean(dim=(1, 2))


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


def model_task(
    bundle: ModelBundle, outputs: torch.Tensor, labels: np.ndarray | None, multi_label: bool | None
) -> Task:
    """The task of a model with these ``outputs``; without labels, to repeat its predictions."""
    width = outputs.shape[1]
    in_range = bool(((outputs >= 0) & (outputs <= 1)).all())
    sums_to_one = in_range and bool(((outputs.sum(dim=1) - 1).abs() < 1e-2).all())
    if multi_label is None:
        has_sigmoids = in_range and not sums_to_one and ends_in_sigmoid(bundle.model)
        multi_label = has_sigmoids if labels is None else _has_many(labels)
    independent = width == 1 or multi_label
    count = max(width, 2)
    known = bundle.class_names or ()
    names = known if len(known) == count else tuple(map(str, range(count)))
    probabilities = in_range if independent else sums_to_one
    if labels is None:
        targets = Task(outputs, names, independent, probabilities).predictions(outputs)
    elif labels.shape[1] > 1 or (independent and width > 1):
        targets = _from_matrix(labels, width, independent)
    else:
        distinct, places = _distinct(labels)
        targets = torch.tensor([class_index(each, count, known) for each in distinct])[places]
    return Task(targets, names, independent, probabilities)


def data_task(labels: np.ndarray, multi_label: bool | None) -> Task:
    """The task of a data set alone."""
    if (width := labels.shape[1]) > 1:
        independent = _has_many(labels) if multi_label is None else multi_label
        names = tuple(map(str, range(width)))
        return Task(_from_matrix(labels, width, independent), names, independent)
    distinct, places = _distinct(labels)
    return Task(places, tuple(map(str, distinct)))


def _has_many(labels: np.ndarray) -> bool:
    return labels.shape[1] > 1 and bool(((labels == 1).sum(axis=1) != 1).any())


def _distinct(labels: np.ndarray) -> tuple[list[Any], torch.Tensor]:
    plain = labels.astype(str) if labels.dtype == object else labels
    distinct, places = np.unique(plain, return_inverse=True)
    return distinct.tolist(), torch.from_numpy(places).reshape(-1, 1)


def _from_matrix(labels: np.ndarray, width: int, independent: bool) -> torch.Tensor:
    if labels.shape[1] != width or not np.isin(labels, (0, 1)).all():
        raise ConceptLensError(
            f"The labels have shape {labels.shape}, for {width} outputs. "
            "Give one class for each input, or a 0 or 1 for each input and output."
        )
    matrix = torch.from_numpy(labels.astype(np.int64))
    return matrix if independent else matrix.argmax(dim=1, keepdim=True)
