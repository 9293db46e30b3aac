"""The result of ``regression_concepts``."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import ScoreResult
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.standard_errors import FLOAT32_ROUNDING, clear_of_zero

# A judgement: under this held-out R², most of a direction is the fit's error.
WEAK_FIT = 0.3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionConcepts(ScoreResult):
    """The directions of k continuous measures, and how n inputs' scores respond to them.

    Attributes:
        concepts: the unit direction in which each measure grows.
        r2: ``(k,)``, over held-out examples. It is negative where the mean would predict better.
        sensitivities: ``(n, k)``, the derivative of each input's score along each direction.
        gradient_length: the root mean square length of the inputs' gradients.
        examples: the number of measured examples.
    """

    concepts: Concepts
    r2: np.ndarray
    sensitivities: np.ndarray
    gradient_length: float
    examples: int

    @property
    def has_br(self) -> bool:
        """Whether the sensitivities vary, as Br needs."""
        means, spreads = self._moments()
        return not ((spreads == 0) & (means != 0)).any()

    @property
    def br(self) -> np.ndarray:
        """``(k,)``: max(R², 0) · mean / standard deviation of the sensitivities, not rescaled."""
        if not self.has_br:
            raise ConceptLensError(self._why_no_br())
        means, spreads = self._moments()
        return np.asarray(self.r2.clip(min=0) * means / np.where(spreads > 0, spreads, 1))

    def to_frame(self) -> pd.DataFrame:
        """One row per measure.

        The columns are ``concept``, ``layer``, ``r2``, the mean ``sensitivity``, its standard
        deviation ``sensitivity_std``, and ``br`` where that is defined.
        """
        means, spreads = self._moments()
        frame = pd.DataFrame(
            {
                "concept": self.concepts.names,
                "layer": self.concepts.layer,
                "r2": self.r2,
                "sensitivity": means,
                "sensitivity_std": spreads,
            }
        )
        return frame.assign(br=self.br) if self.has_br else frame

    def summary(self) -> str:
        layer = self.concepts.layer
        means, _ = self._moments()
        is_encoded = self.r2 >= WEAK_FIT
        values = self.br if self.has_br else means
        strengths = np.where(is_encoded & self._significant(), values, 0)
        row = int(np.abs(strengths).argmax())
        if not is_encoded.any():
            finding = f"No measure is encoded well at {layer}: R² is at most {self.r2.max():.2f}."
        elif strengths[row] == 0:
            finding = f"No measure that is encoded at {layer} moves {self.subject} significantly."
        else:
            br = f"Br = {strengths[row]:+.3g}, " if self.has_br else ""
            finding = (
                f"More “{self.concepts.names[row]}” {'raises' if means[row] > 0 else 'lowers'} "
                f"{self.subject} at {layer} ({br}held-out R² = {self.r2[row]:.2f})."
            )
        return finding if self.has_br else f"{finding} {self._why_no_br()}"

    def _significant(self) -> np.ndarray:
        """Br has no scale, so it can be large for a sensitivity that is only the fit's error.

        That error turns a direction towards the gradient by about √((1 − R²) / (R² n)), and by no
        more than a random direction lies towards it.
        """
        means, spreads = self._moments()
        fit = self.r2.clip(WEAK_FIT, 1)
        turn = np.minimum((1 - fit) / (fit * self.examples), 1 / self.concepts.width)
        variances = turn * self.gradient_length**2 + spreads**2 / len(self.sensitivities)
        return clear_of_zero(means, np.sqrt(variances), self.examples)

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation, as 0 where they are only rounding error."""
        both = np.array([self.sensitivities.mean(axis=0), self.sensitivities.std(axis=0)])
        means, spreads = np.where(np.abs(both) > FLOAT32_ROUNDING * self.gradient_length, both, 0.0)
        return means, spreads

    def _why_no_br(self) -> str:
        if len(self.sensitivities) == 1:
            return "Br is undefined for one input, as it needs a standard deviation. Give several."
        return (
            "Br is undefined: every input has the same sensitivity, as when the model is linear "
            f"after {self.concepts.layer}. Compare the mean sensitivities, or choose an earlier "
            'layer or score="probability".'
        )
