"""What a bottleneck predicted, and what corrections are worth."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import softmax

from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.trainable.bottleneck.vocabulary import Kind, Vocabulary


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InterventionCurve(Result):
    """Accuracy after correcting 0, 1, ..., k concepts of each example. A group counts as one.

    Attributes:
        random: ``(repeats, k + 1)``; each example has its own random order in each repeat.
        uncertain: ``(k + 1,)``, with each example's least certain concepts corrected first.
    """

    random: np.ndarray
    uncertain: np.ndarray
    inputs: int
    regime: str
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def to_frame(self) -> pd.DataFrame:
        """``corrected``, and the accuracy in ``random`` (the mean) and ``uncertain`` order."""
        counts, random = np.arange(len(self.uncertain)), self.random.mean(axis=0)
        return pd.DataFrame({"corrected": counts, "random": random, "uncertain": self.uncertain})

    def summary(self) -> str:
        count = len(self.uncertain) - 1
        finding = (
            f"Correcting every concept takes accuracy from {self.uncertain[0]:.1%} "
            f"to {self.uncertain[-1]:.1%}."
        )
        if count == 1:
            return finding
        some = max(count // 4, 1)
        return (
            f"{finding} With {some} of {count} corrected, it is {self.uncertain[some]:.1%} for the "
            f"most uncertain and {self.random[:, some].mean():.1%} for a random choice."
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BottleneckPrediction(Result):
    """One prediction of a bottleneck, explained by its concepts.

    Shapes use u units: one per concept, except that a group has one per option.

    Attributes:
        values: ``(u,)``, probabilities, and continuous concepts in their own units.
        readings: ``(u,)``, what the head was given.
        absent: ``(u,)``, what the head is given for a concept that is corrected to absent.
        present: ``(u,)``, the same for a concept that is corrected to present.
        centre: ``(u,)``. The head is given a continuous value as (value − centre) / scale.
        scale: ``(u,)``, the divisor in that formula.
        weight: the head's weights ``(classes, u)``; None unless the head is linear.
        bias: the head's biases ``(classes,)``; None unless the head is linear.
    """

    concepts: dict[str, Kind]
    classes: tuple[str, ...]
    logits: np.ndarray
    values: np.ndarray
    readings: np.ndarray
    absent: np.ndarray
    present: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    weight: np.ndarray | None
    bias: np.ndarray | None
    preview: bytes | str
    regime: str
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def probabilities(self) -> np.ndarray:
        """The probability of each class."""
        return np.asarray(softmax(self.logits))

    def to_frame(self) -> pd.DataFrame:
        """One row per concept: ``concept``, ``predicted``, ``probability`` and ``effect``.

        The effect is what the concept adds to the gap between the logits of the predicted class and
        the runner-up, compared with a neutral value. It is NaN unless the head is linear.
        """
        vocabulary = Vocabulary(self.concepts)
        rows = []
        first, second = np.argsort(-self.logits, kind="stable")[:2]
        lead = np.nan if self.weight is None else self.weight[first] - self.weight[second]
        effects = lead * (self.readings - self._neutral())
        for name, options, units in zip(
            vocabulary.names, vocabulary.options, vocabulary.units, strict=True
        ):
            values = self.values[units]
            chances = np.r_[1 - values, values] if len(values) == 1 else values
            predicted = options[chances.argmax()] if options else f"{values[0]:.4g}"
            rows.append(
                (name, predicted, chances.max() if options else np.nan, effects[units].sum())
            )
        return pd.DataFrame(rows, columns=["concept", "predicted", "probability", "effect"])

    def summary(self) -> str:
        first, second = np.argsort(-self.logits, kind="stable")[:2]
        finding = f"The model predicts “{self.classes[first]}” ({self.probabilities[first]:.0%})."
        frame = self.to_frame()
        if not (frame["effect"] > 0).any():
            return finding
        top = frame.loc[frame["effect"].idxmax()]
        return (
            f"{finding} Its strongest reason against “{self.classes[second]}” is "
            f"“{top['concept']}: {top['predicted']}”."
        )

    def _neutral(self) -> np.ndarray:
        """The mean reading over a concept's options; for a continuous one, its centre."""
        vocabulary = Vocabulary(self.concepts)
        options = np.array([max(len(vocabulary.options[k]), 1) for k in vocabulary.owner])
        mean = self.absent + (self.present - self.absent) / options
        return np.where(vocabulary.continuous, 0, mean)
