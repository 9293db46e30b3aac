"""Images or texts with their classes, checked before any long work, and runs of the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.seeding import generator
from conceptlens.core.text import listed
from conceptlens.inputs.classes import match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import preview
from conceptlens.network.batches import Batch, in_order
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output
from conceptlens.network.tasks.classes import real_names
from conceptlens.network.tokens import accepted, cut_to_fit
from conceptlens.readers.bundle import Model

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

    @cached_property
    def predicted(self) -> np.ndarray:
        return np.asarray(self.logits.argmax(axis=1))

    def log_odds(self, target: int) -> np.ndarray:
        own, (total, without_largest) = self.logits[:, target], self._log_sums
        # Any class but the largest has at most half of the sum, so taking it off loses no digits.
        without_own = total + np.log1p(-np.minimum(np.exp(own - total), 0.5))
        return np.asarray(own - np.where(self.predicted == target, without_largest, without_own))

    @cached_property
    def _log_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's log-sum-exp, and that without its largest. All classes share them."""
        others = self.logits.copy()
        others[np.arange(len(others)), self.predicted] = -np.inf
        without_largest = np.asarray(torch.from_numpy(others).logsumexp(dim=1))
        return np.logaddexp(self.logits.max(axis=1), without_largest), without_largest


class Labelled:
    """The inputs of ``audit``, ``repair`` or ``check``.

    Args:
        must_beat_chance: whether to refuse a model at chance, though its labels and preprocessing
            may be right. Weights that are fitted to labels need it.

    Attributes:
        labels: what results call each input's class.
        origins: each input's file, by a relative name, or else its position among those given.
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
        must_beat_chance: bool = False,
    ) -> None:
        self.seed, self.progress = check_count("seed", seed, least=0), progress
        network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
        examples = Examples.with_labels(network, inputs, labels, seed=seed)
        if examples.kind not in ("image", "text"):
            raise ConceptLensError(
                "This works on images, as files or of shape (channels, h, w), and on single "
                "texts. For a table use explain_many, and for other inputs use discover."
            )
        matched = match_classes(examples, progress=progress, must_beat_chance=must_beat_chance)
        self.examples, self.network = matched.examples, matched.examples.network
        self.task, self.classes, self.labels = matched.task, matched.indices, matched.labels
        self.is_text, self.origins = examples.kind == "text", examples.origins
        self.task.note_if_inferred()
        self._targets = dict(zip(self.classes.tolist(), matched.targets, strict=True))
        self._check_counts()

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
            if self.network.bundle.tokenizer is not None and self.is_text:
                inputs = cut_to_fit(self.network.bundle, inputs)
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

    def _check_counts(self) -> None:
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
