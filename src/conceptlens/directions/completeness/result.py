"""The results of ``completeness`` and ``concept_shap``."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.directions.standard_errors import CHANCE_ERRORS, clear_of_zero


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recovery(Result):
    """What both results record.

    Attributes:
        score: the completeness of all the concepts. Sampling noise can take it outside [0, 1].
        standard_error: over the held-out examples.
        against: ``"labels"``, the model's own ``"predictions"``, or the ``"data"`` with no model.
        accuracy: the held-out accuracy from the concept activations alone.
        model_accuracy: the held-out accuracy of the model itself; 1 if there is no model.
        chance: the held-out accuracy of always giving the commonest answer.
        inputs: the number of inputs.
        held_out: how many of them were held out to measure the accuracies.
    """

    names: tuple[str, ...]
    score: float
    standard_error: float
    against: str
    accuracy: float
    model_accuracy: float
    chance: float
    inputs: int
    held_out: int
    model: str | None
    layer: str | None
    training_steps: int
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def _recovered(self) -> str:
        subject = {
            "labels": "the model's accuracy above chance",
            "predictions": "the model's predictions, beyond chance",
            "data": "the labels, beyond chance",
        }[self.against]
        who = (
            "The concept recovers"
            if len(self.names) == 1
            else f"The {len(self.names)} concepts recover"
        )
        return f"{who} {round(100 * self.score)}% of {subject}."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Completeness(Recovery):
    """How much of a prediction some concepts recover.

    Attributes:
        random_scores: the completeness of each random set, which has one direction per concept.
    """

    random_scores: np.ndarray

    @property
    def _is_matched(self) -> bool:
        """Whether some set of random directions does as well, within the error."""
        return bool((self.random_scores >= self.score - CHANCE_ERRORS * self.standard_error).any())

    def to_frame(self) -> pd.DataFrame:
        """The concepts, then each random set: ``directions``, ``completeness``, ``accuracy``."""
        scores = np.append(self.score, self.random_scores)
        return pd.DataFrame(
            {
                "directions": ["concepts", *(f"random {k}" for k in range(1, len(scores)))],
                "completeness": scores,
                "accuracy": self.chance + scores * (self.model_accuracy - self.chance),
            }
        )

    def summary(self) -> str:
        text = f"{self._recovered()} The standard error is {100 * self.standard_error:.1f} points."
        if len(self.random_scores):
            percent = round(100 * self.random_scores.mean())
            text += f" The same number of random directions recover {percent}%."
        if self._is_matched:
            return f"These concepts are not significantly more complete than random ones. {text}"
        return text


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConceptSHAP(Recovery):
    """Each concept's share of the completeness.

    Attributes:
        values: ``(k,)``, in the concepts' order. They add up to ``score``.
        standard_errors: ``(k,)``, from the held-out set and any sampling of coalitions.
        class_values: ``(classes, k)``. Its rows add up to ``values``.
        classes: the names of the classes among the held-out examples.
        method: ``"exact"`` or ``"sampled"``.
        coalitions: how many decoders were fitted.
    """

    values: np.ndarray
    standard_errors: np.ndarray
    class_values: np.ndarray
    classes: tuple[str, ...]
    method: str
    coalitions: int

    def to_frame(self, *, by_class: bool = False) -> pd.DataFrame:
        """``concept``, ``value``, and ``standard_error`` or, if ``by_class``, ``class``."""
        if not by_class:
            return pd.DataFrame(
                {
                    "concept": self.names,
                    "value": self.values,
                    "standard_error": self.standard_errors,
                }
            )
        pairs = pd.MultiIndex.from_product([self.classes, self.names], names=["class", "concept"])
        return pairs.to_frame(index=False).assign(value=self.class_values.reshape(-1))

    def summary(self) -> str:
        clear = clear_of_zero(self.values, self.standard_errors, self.held_out) & (self.values > 0)
        if not clear.any():
            return f"No concept has a significant share of completeness. {self._recovered()}"
        first = int(np.where(clear, self.values, 0).argmax())
        share = f"“{self.names[first]}” adds the most to completeness, {self.values[first]:.2f}"
        share += "." if self.values[first] == self.values.max() else ", of the significant ones."
        return f"{share} {self._recovered()}"
