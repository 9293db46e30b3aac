"""Inputs with their classes, matched to a model and checked before any long work."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch

from conceptlens.auditing.findings import Previews
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike
from conceptlens.core.seeding import generator
from conceptlens.edits.base import Edit
from conceptlens.inputs.checks.pictures import at_one_size
from conceptlens.inputs.classes import Classes
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import Capture, Outputs, Runner
from conceptlens.network.batches import Batch
from conceptlens.network.outputs import Output
from conceptlens.network.tasks import Scorer, Task
from conceptlens.network.tasks.classes import real_names
from conceptlens.network.tasks.softmax import Softmax
from conceptlens.readers.bundle import ModelBundle, Normalisation

# A folder of mask files, or a mask or its file for each input.
Masks = PathLike | Sequence[Any] | np.ndarray | torch.Tensor

# A repair holds out a quarter of each class, and a standard error needs two inputs.
FEWEST_IN_A_CLASS = 10
# Keeps the log-odds finite where a model gives a probability of exactly 0, as a forest does.
_LEAST_PROBABILITY = 1e-12


class Labelled(ABC):
    """The inputs of ``audit``, ``repair`` or ``check``. Each kind of input has a subclass.

    Attributes:
        labels: what results call each input's class.
        classes: ``(n,)``, the output that each label stands for.
        scorer: gives the log-odds of every class, so the ``values`` of outputs are logits.
    """

    def __init__(self, matched: Classes, *, progress: bool) -> None:
        self.examples = matched.examples
        self.network = matched.examples.network
        self.seed = matched.examples.seed
        self.progress = progress
        self.task = matched.task
        self.classes = matched.indices
        self.labels = matched.labels
        self.scorer = Scorer(_with_logits(self.task), "log_odds", every_class=True)
        self._targets = dict(zip(self.classes.tolist(), matched.targets, strict=True))
        self.task.note_if_inferred()

    def with_examples(self, examples: Examples) -> Self:
        """Another labelled set of this kind, whose labels mean what they mean in this one."""
        if examples.kind != self.examples.kind:
            raise ConceptLensError(
                f"There are {self.examples.kind}s in {self.examples.name}, but not in "
                f"{examples.name}. Give inputs of the same kind."
            )
        given = zip(self.examples.labels, self.labels, self.classes.tolist(), strict=True)
        known = {str(name): (label, k) for own, label, k in given for name in (label, own)}
        unknown = sorted({str(each) for each in examples.labels} - known.keys())
        if unknown:
            raise ConceptLensError(
                f"The label {unknown[0]!r} of {examples.name} is not in {self.examples.name}. "
                "Label both sets alike."
            )
        labels, classes = zip(*(known[str(each)] for each in examples.labels), strict=True)
        examples = at_one_size(examples, progress=self.progress)
        return type(self)(
            Classes(examples, self.task, np.array(classes), [*labels]), progress=self.progress
        )

    def take(self, rows: np.ndarray) -> Any:
        """Some of the inputs, as an edit takes them."""
        return [self.examples[row] for row in rows.tolist()]

    def edit_for(self, edit: Edit, rows: np.ndarray) -> Edit:
        """The edit, with whatever it must know of these inputs."""
        return edit

    def use_masks(self, masks: Masks) -> None:
        """Take the subjects of images from the user."""
        raise ConceptLensError(
            "Masks mark the subjects of images. For other inputs, leave them out."
        )

    def share_subjects_of(self, other: "Labelled") -> None:  # noqa: B027
        """Take the subjects of images from the same inputs, as another model has them."""

    def like_the_model(self, other: ModelBundle) -> ModelBundle:
        """Another version of the model, with what was said of this one where it says nothing."""
        own = self.network.bundle
        if other.preprocess is None and other.normalisation is None:
            other = replace(other, preprocess=own.preprocess, normalisation=own.normalisation)
        return other

    def may_hold(self, edit: Edit, target: int) -> np.ndarray:
        """Boolean ``(n,)``: the inputs from which ``edit`` could take a concept of ``target``."""
        return np.asarray(self.classes == target)

    @property
    def texts(self) -> tuple[Any, ...]:
        """The inputs themselves, if they are texts or pairs of texts."""
        return ()

    @property
    def levels(self) -> tuple[float, float] | None:
        """The mean and the standard deviation of the inputs' values, if they have units."""
        return None

    def has_known_units(self, stated: Normalisation | None) -> bool:
        """Whether the inputs are known to be as the model expects, given what its user stated."""
        return True

    def runner(self, capture: Capture | None = None, bundle: ModelBundle | None = None) -> Runner:
        """Runs the model, or the one in ``bundle``, on these inputs or on edited ones."""
        examples = self.examples if bundle is None else self.examples.for_bundle(bundle)
        return Runner(
            examples, self.scorer, progress=self.progress, capture=capture, prepare=self._accepted
        )

    def outputs_of(self, logits: np.ndarray, features: np.ndarray) -> Outputs:
        """For logits that were computed without running the model."""
        return Outputs.of(self.scorer, torch.from_numpy(logits), features)

    def as_target(self, output: int) -> Any:
        """A class that has inputs, as ``target=`` takes it for this model."""
        return self._targets[output]

    def target_of(self, label: Any, audited: int) -> int:
        """This model's output for a class of an audit, in whose model it was output ``audited``."""
        if label in self.labels:
            return int(self.classes[self.labels.index(label)])
        is_unnamed = real_names(self.task.names) is None or not isinstance(label, str)
        return audited if is_unnamed else self.task.index(label)

    def label_of(self, target: int) -> Any:
        """The user's label for a class that has inputs."""
        return self.labels[int(np.argmax(self.classes == target))]

    @abstractmethod
    def previews(self, inputs: Any, plain: Any) -> Previews:
        """Thumbnails or lines of text, of edited inputs. Both are as ``take`` gives them."""

    @abstractmethod
    def properties(self) -> dict[str, np.ndarray]:
        """What should say nothing of an input's class, as ``(n,)`` numbers or names."""

    @abstractmethod
    def copies(self, sets: Sequence[Examples]) -> np.ndarray:
        """For each input of these sets of this kind, a number that only duplicates share."""

    def drawn(self, count: int, purpose: str, among: np.ndarray | None = None) -> np.ndarray:
        """Up to ``count`` random rows, of those that are true in ``among``, ordered by class."""
        allowed = np.arange(len(self.classes)) if among is None else np.flatnonzero(among)
        rows = generator(self.seed, purpose).permutation(allowed)[:count]
        return rows[np.argsort(self.classes[rows], kind="stable")]

    def drawn_to_edit(self, count: int, purpose: str, among: np.ndarray) -> np.ndarray:
        """As ``drawn``, preferring inputs that have room for a concept to be added."""
        roomy = among & self._has_room
        return self.drawn(count, purpose, roomy if roomy.sum() > 1 else among)

    @cached_property
    def _has_room(self) -> np.ndarray:
        return np.ones(len(self.classes), dtype=bool)

    def _accepted(self, edited: Batch) -> Batch:
        """Edited inputs, brought within what the model accepts."""
        return edited

    def check_counts(self) -> None:
        """Refuse a set that is too small to compare its classes."""
        targets, counts = np.unique(self.classes, return_counts=True)
        if len(targets) < 2:
            raise ConceptLensError(
                "The inputs are all of one class. Give at least two, to compare."
            )
        if counts.min() < FEWEST_IN_A_CLASS:
            raise ConceptLensError(
                f"The class {self.label_of(targets[counts.argmin()])!r} has only {counts.min()} "
                f"inputs. Give at least {FEWEST_IN_A_CLASS}, or leave it out; 50 or more work well."
            )


def _with_logits(task: Task) -> Softmax:
    """A classifier's task as one softmax over finite logits. Margins stand for logits."""
    read = partial(_logits, task)
    return Softmax(bundle=task.bundle, width=task.count, precision=task.precision, read=read)


def _logits(task: Task, output: Output, rows: int) -> torch.Tensor:
    values = task.matrix(output, rows).cpu().double()
    if not values.isfinite().all():
        raise ConceptLensError(
            "The model's output has NaN or infinity. Check its weights, and that it takes any "
            "missing values in the inputs."
        )
    return values.clamp(min=_LEAST_PROBABILITY).log() if task.gives_probabilities else values
