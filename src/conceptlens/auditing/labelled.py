"""Images or texts with their classes, checked before any long work, and runs of the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp

from conceptlens.auditing.reading import check_files, with_labels
from conceptlens.core.arrays import class_labels
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import note
from conceptlens.core.seeding import generator
from conceptlens.core.text import listed
from conceptlens.discovery.searched import at_one_size
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import preview
from conceptlens.network.batches import Batch, in_order
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.network.tasks import classifier_task
from conceptlens.network.tokens import accepted
from conceptlens.readers.bundle import Model
from conceptlens.readers.models import as_bundle

# Runs a batch, and gives the model's output with one row of features an example.
Capture = Callable[[Batch], tuple[Output, torch.Tensor]]

FEWEST_IN_A_CLASS = 10
_AT_A_TIME, _ROOM, _LEAST_PROBABILITY = 32, 64, 1e-12


@dataclass(frozen=True)
class Seen:
    """``logits`` is ``(m, classes)``, and ``rows`` ``(m, d)`` holds what was captured."""

    logits: np.ndarray
    rows: np.ndarray

    def __getitem__(self, places: np.ndarray) -> "Seen":
        return Seen(self.logits[places], self.rows[places])

    @property
    def predicted(self) -> np.ndarray:
        return np.asarray(self.logits.argmax(axis=1))

    def log_odds(self, target: int) -> np.ndarray:
        others = np.delete(self.logits, target, axis=1)
        return np.asarray(self.logits[:, target] - logsumexp(others, axis=1))


class Labelled:
    """The inputs of ``audit``, ``repair`` or ``check``.

    Attributes:
        labels: each input's, as the user wrote it.
        origins: each input's file, or else its position among those given.
        classes: ``(n,)``, the output that each label stands for.
    """

    def __init__(
        self,
        model: Model,
        inputs: Any,
        labels: Any,
        *,
        tokenizer: Any,
        seed: int,
        batch_size: int | None,
        progress: bool,
    ) -> None:
        self.seed, self.progress = check_count("seed", seed, least=0), progress
        bundle = as_bundle(model, tokenizer=tokenizer)
        read = with_labels(inputs, labels)
        check_files(read.inputs, progress)
        bundle, resized = at_one_size(bundle, read.inputs)
        for text in resized:
            note(text)
        self.network = Network(bundle, batch_size=batch_size)
        self.examples = Examples(
            self.network, read.inputs, name="the inputs", seed=seed, labelled=True
        )
        self.labels = class_labels(read.labels, len(self.examples))
        first = self.examples[0]
        self.is_text = isinstance(first, str)
        self.origins = read.origins or [
            (None if self.is_text else self.examples.label(k)) or k for k in range(len(self.labels))
        ]
        if not (self.is_text or (torch.is_tensor(first) and first.ndim == 3 and len(first) <= 4)):
            raise ConceptLensError(
                "This works on images, as files or of shape (channels, h, w), and on single "
                "texts. For a table use explain_many, and for other inputs use discover."
            )
        with self.network.running():
            output = output_matrix(self.network(self.examples.first()), 1)
        self.task = classifier_task(self.network, output)
        if self.task.independent:
            raise ConceptLensError(
                "This needs classes that exclude each other, and the model is multi-label. "
                "Use discover on the inputs of one label."
            )
        if self.task.assumption:
            note(self.task.assumption)
        self.classes = self._classes()

    def label_of(self, target: int) -> Any:
        """The user's label for a class that has inputs."""
        return self.labels[int(np.argmax(self.classes == target))]

    def take(self, rows: np.ndarray) -> Any:
        """A list of texts, or an array of images."""
        some = [self.examples[row] for row in rows.tolist()]
        if not self.is_text and len(shapes := {tuple(each.shape) for each in some}) > 1:
            raise ConceptLensError(
                f"The images have the shapes {listed([*map(str, sorted(shapes))], limit=3)}. "
                "Resize them to one size, or give their files."
            )
        return some if self.is_text else torch.stack(some).float().cpu().numpy()

    def measured(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A function of images on all the inputs, a few at a time."""
        parts = np.array_split(np.arange(len(self.classes)), 1 + len(self.classes) // _AT_A_TIME)
        return np.concatenate([measure(self.take(rows)) for rows in parts])

    def previews(self, inputs: Any) -> tuple[bytes | str, ...]:
        """Thumbnails or lines of text, of what ``take`` gives."""
        return tuple(preview(self.network, x if self.is_text else torch.tensor(x)) for x in inputs)

    def drawn(self, among: np.ndarray, count: int, purpose: str) -> np.ndarray:
        """Up to ``count`` of the inputs that are true in ``among``, by class."""
        rows = generator(self.seed, purpose).permutation(np.flatnonzero(among))[:count]
        return rows[np.argsort(self.classes[rows], kind="stable")]

    def hosts(self, among: np.ndarray, count: int, purpose: str) -> np.ndarray:
        """As ``drawn``, for inputs to add a concept to. Texts must have room for it."""
        roomy = among & self._has_room
        return self.drawn(roomy if roomy.sum() > 1 else among, count, purpose)

    @cached_property
    def levels(self) -> tuple[float, float]:
        """The mean and the standard deviation of the images' values."""
        some = self.take(self.drawn(self.classes >= 0, _AT_A_TIME, "levels"))
        return float(some.mean()), float(some.std())

    @cached_property
    def _has_room(self) -> Any:
        if not self.is_text or (tokenizer := self.network.bundle.tokenizer) is None:
            return True
        texts = self.take(np.arange(len(self.classes)))
        tokens = np.array([*map(len, tokenizer(texts, verbose=False)["input_ids"])])
        limit = accepted(self.network.bundle, 2 * int(tokens.max()))
        return tokens <= limit - min(limit // 4, _ROOM)

    def run(self, inputs: Any = None, capture: Capture | None = None) -> Seen:
        """The model on some texts or images; by default on all the inputs."""
        examples, parts, features = self.examples if inputs is None else inputs, [], []
        if not isinstance(examples, Examples):
            examples = Examples(self.network, inputs, name="the edited inputs")

        def work(rows: np.ndarray, batch: Batch) -> None:
            output, seen = (
                capture(batch) if capture else (self.network(batch), torch.empty(len(rows), 0))
            )
            parts.append((rows, self.task.matrix(output, len(rows)).cpu().double().clone()))
            features.append((rows, seen.cpu().float().clone()))

        with self.network.running():
            examples.each_batch(work, progress=self.progress and inputs is None)
        if not (logits := in_order(parts)).isfinite().all():
            raise ConceptLensError("The model's output has NaN or infinity. Check its weights.")
        logits = (
            logits.clamp(min=_LEAST_PROBABILITY).log() if self.task.gives_probabilities else logits
        )
        return Seen(logits.numpy(), in_order(features).numpy())

    def _classes(self) -> np.ndarray:
        indices = {}
        for label in dict.fromkeys(self.labels):
            try:
                indices[label] = self.task.index(label)
            except ConceptLensError as error:
                raise ConceptLensError(
                    f"The label or folder {label!r} is not one of the model's classes. {error} "
                    "Or name the model's outputs, in order, with class_names= (--class-names)."
                ) from error
        classes = np.array([indices[label] for label in self.labels])
        if len(set(indices.values())) < 2:
            raise ConceptLensError(
                "The inputs are all of one class. Give at least two, to compare."
            )
        for label, index in indices.items():
            if (count := int((classes == index).sum())) < FEWEST_IN_A_CLASS:
                raise ConceptLensError(
                    f"The class {label!r} has only {count} inputs. Give at least "
                    f"{FEWEST_IN_A_CLASS}, or leave it out; 50 or more work well."
                )
        return classes
