"""The answer to "how much of the score does each concept carry?"."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from conceptlens.core.result import ScoreResult

if TYPE_CHECKING:
    import pandas as pd

BASELINES = {
    "projection": "the activation with the concept projected out",
    "reference": "the activation with the concept at its mean over the reference examples",
    "shift": "the activation moved back along the concept",
    "inputs": "the mean activation of the baseline inputs",
    "activations": "the given activation",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IntegratedSensitivity(ScoreResult):
    """The integrated conceptual sensitivity (ICS) of n inputs to k concepts, in units of the score.

    Attributes:
        names: the concepts' names.
        local: ``(n, k)``, each input's own ICS.
        scores: ``(n,)``, each input's score.
        baseline: ``"projection"``, ``"reference"``, ``"shift"``, ``"inputs"`` or ``"activations"``.
        baseline_scores: ``(n,)`` at a given baseline. None where each concept has its own.
        shifts: λ, ``(k,)``, for the baseline ``"shift"``.
        steps: the number of quadrature points. None where the integral is exact.
    """

    names: tuple[str, ...]
    layer: str
    local: np.ndarray
    scores: np.ndarray
    baseline: str
    baseline_scores: np.ndarray | None = None
    shifts: np.ndarray | None = None
    steps: int | None = None

    @property
    def values(self) -> np.ndarray:
        """``(k,)``: the global ICS, which is the mean over the inputs."""
        return np.asarray(self.local.mean(axis=0))

    @property
    def standard_errors(self) -> np.ndarray | None:
        """``(k,)``, over inputs, for the given directions. None for one input."""
        count = len(self.local)
        return self.local.std(axis=0, ddof=1) / np.sqrt(count) if count > 1 else None

    def to_frame(self) -> pd.DataFrame:
        """One row a concept: ``concept``, ``layer``, ``ics``, and its ``standard_error`` if any."""
        import pandas as pd

        frame = pd.DataFrame({"concept": self.names, "layer": self.layer, "ics": self.values})
        errors = self.standard_errors
        return frame if errors is None else frame.assign(standard_error=errors)

    def summary(self) -> str:
        row, count = int(np.abs(self.values).argmax()), len(self.local)
        against = f"The baseline is {BASELINES[self.baseline]}."
        if (value := self.values[row]) == 0:
            return f"No concept moves {self.subject} at {self.layer}. {against}"
        verb = f"adds {value:.3g} to" if value > 0 else f"takes {-value:.3g} from"
        over = f", on average over {count:,} inputs" if count > 1 else ""
        return f"“{self.names[row]}” {verb} {self.subject} at {self.layer}{over}. {against}"
