"""Pictures or texts with their classes, checked before any long work, and runs of the model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp

from conceptlens.core.arrays import one_each
from conceptlens.core.errors import ConceptLensError, check_count, suggest
from conceptlens.core.notes import note
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.core.text import decoded
from conceptlens.discovery.searched import at_one_size
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import preview
from conceptlens.inputs.labels import texts_in
from conceptlens.inputs.sources import read_source
from conceptlens.network.batches import Batch, in_order
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.network.tasks import classifier_task
from conceptlens.readers.bundle import Model, ModelBundle
from conceptlens.readers.frames import as_table
from conceptlens.readers.images import images_by_class, list_images, read_image
from conceptlens.readers.models import as_bundle
from conceptlens.readers.tables import read_table

# Runs a batch, and gives the model's output with one row of features an example.
Capture = Callable[[Batch], tuple[Output, torch.Tensor]]

FEWEST_IN_A_CLASS = 10
_AT_A_TIME, _LEAST_PROBABILITY = 32, 1e-12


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
        inputs, labels = _with_labels(bundle, inputs, labels)
        _check_files(inputs, progress)
        bundle, resized = at_one_size(bundle, inputs)
        for text in resized:
            note(text)
        self.network = Network(bundle, batch_size=batch_size)
        self.examples = Examples(self.network, inputs, name="the inputs", seed=seed, labelled=True)
        self.labels: list[Any] = one_each("labels", labels, len(self.examples)).tolist()
        first = self.examples[0]
        self.is_text = isinstance(first, str)
        if not (self.is_text or (torch.is_tensor(first) and first.ndim == 3 and len(first) <= 4)):
            raise ConceptLensError(
                "This works on pictures, as files or of shape (channels, h, w), and on single "
                "texts. For a table use explain_many, and for anything else discover."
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
        """A list of texts, or an array of pictures."""
        some = [self.examples[row] for row in rows.tolist()]
        return some if self.is_text else torch.stack(some).float().cpu().numpy()

    def measured(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A function of pictures on all the inputs, a few at a time."""
        parts = np.array_split(np.arange(len(self.classes)), 1 + len(self.classes) // _AT_A_TIME)
        return np.concatenate([measure(self.take(rows)) for rows in parts])

    def previews(self, inputs: Any) -> tuple[bytes | str, ...]:
        """Thumbnails or lines of text, of what ``take`` gives."""
        return tuple(preview(self.network, x if self.is_text else torch.tensor(x)) for x in inputs)

    def drawn(self, among: np.ndarray, count: int, purpose: str) -> np.ndarray:
        """Up to ``count`` of the inputs that are true in ``among``, by class."""
        rows = generator(self.seed, purpose).permutation(np.flatnonzero(among))[:count]
        return rows[np.argsort(self.classes[rows], kind="stable")]

    def run(self, inputs: Any = None, capture: Capture | None = None) -> Seen:
        """The model on some texts or pictures; by default on all the inputs."""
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
            raise ConceptLensError("The model's output holds NaN or infinity. Check its weights.")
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


def _with_labels(bundle: ModelBundle, inputs: Any, labels: Any) -> tuple[Any, Any]:
    """Reads the labels from a folder's subfolders, or from a table's column."""
    if isinstance(inputs, str | os.PathLike):
        if (path := Path(inputs).expanduser()).is_dir() and labels is None:
            is_text = bundle.tokenizer is not None and not Network(bundle).towers
            return _texts_by_class(Network(bundle), path) if is_text else images_by_class(path)
        inputs = list_images(path) if path.is_dir() or not path.suffix else read_table(path)
    if isinstance(table := as_table(inputs), pd.DataFrame):
        table = table.reset_index(drop=True)
        if labels is None or isinstance(labels, str):
            name = labels or "label"
            if not (found := [c for c in table if str(c).casefold() == name.casefold()]):
                raise ConceptLensError(
                    f"The table has no column {name!r}. Name that of the labels with labels= "
                    f"(--label-column). {suggest(name, table.columns)}"
                )
            labels, table = table[found[0]], table.drop(columns=found[0])
        texts = texts_in(table)
        return texts.tolist(), one_each("labels", labels, len(table))[texts.index]
    if labels is None:
        raise ConceptLensError(
            "Give each input's label, or a folder with one folder for each class."
        )
    return inputs, labels


def _texts_by_class(network: Network, path: Path) -> tuple[list[Any], list[str]]:
    folders = sorted(each for each in path.glob("[!.]*") if each.is_dir())
    pairs = [(text, decoded(each.name)) for each in folders for text in read_source(network, each)]
    return [text for text, _ in pairs], [name for _, name in pairs]


def _check_files(inputs: Any, progress: bool) -> None:
    files = (
        [each for each in inputs if isinstance(each, os.PathLike)]
        if isinstance(inputs, list)
        else []
    )
    faults = []
    with track("Checking the files", len(files), enabled=progress) as advance:
        for file in files:
            try:
                read_image(file)
            except ConceptLensError as error:
                faults.append(str(error))
            advance(1)
    if faults:
        raise ConceptLensError(
            f"{len(faults):,} of {len(files):,} files are unreadable. {' '.join(faults[:3])}"
        )
