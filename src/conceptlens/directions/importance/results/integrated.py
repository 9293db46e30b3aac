"""The result of ``integrated_sensitivity``."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from conceptlens.core.result import ScoreResult
from conceptlens.directions.standard_errors import FLOAT32_ROUNDING, clear_of_zero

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
        amounts: ``(k,)``, the mean of (a − b)·c. It is negative where the inputs have less of a
            concept than the baseline has. None for the baseline ``"shift"``.
    """

    names: tuple[str, ...]
    layer: str
    local: np.ndarray
    scores: np.ndarray
    baseline: str
    baseline_scores: np.ndarray | None = None
    shifts: np.ndarray | None = None
    steps: int | None = None
    amounts: np.ndarray | None = None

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
        """One row per concept: ``concept``, ``layer``, ``ics`` and any ``standard_error``."""
        frame = pd.DataFrame({"concept": self.names, "layer": self.layer, "ics": self.values})
        errors = self.standard_errors
        return frame if errors is None else frame.assign(standard_error=errors)

    def summary(self) -> str:
        sizes = np.abs(self.values)
        errors = self.standard_errors
        count = len(self.local)
        clear = sizes > FLOAT32_ROUNDING * np.abs(self.scores).mean()
        if errors is not None:
            clear &= clear_of_zero(self.values, errors, count)
        present = clear if self.amounts is None else clear & (self.amounts > 0)

        def moves(row: int) -> str:
            value = self.values[row]
            return f"adds {value:.3g} to" if value > 0 else f"takes {-value:.3g} from"

        where = f"{self.subject} at {self.layer}"
        if present.any():
            row = int(np.where(present, sizes, 0).argmax())
            # A shift is the user's own, so it says nothing of what the inputs contain.
            step = "A step along " if self.baseline == "shift" else ""
            over = f", on average over {count:,} inputs" if count > 1 else ""
            finding = f"{step}“{self.names[row]}” {moves(row)} {where}{over}."
        elif clear.any():
            finding = f"No concept that is present has a significant part in {where}."
        else:
            finding = f"No concept has a significant part in {where}."
        row = int(np.where(clear, sizes, 0).argmax())
        if clear.any() and not present[row]:
            finding += (
                f" There is less of “{self.names[row]}” than in the baseline, and that lack "
                f"{moves(row)} the score."
            )
        return f"{finding} The baseline is {BASELINES[self.baseline]}."
