"""The result of ``propose_directions``."""

import math
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Real

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import ScoreResult
from conceptlens.directions.concepts import Concepts

EXPLORED = 12  # How many of the strongest candidates the report offers.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Proposals(ScoreResult):
    """Candidate directions, strongest first, and which of them passed the screening.

    Attributes:
        candidates: all k that were tested. ``concepts`` holds those that passed.
        sensitivities: ``(k, held out)``, the derivative of each held-out input's score.
        null: the root mean square sensitivity along each random direction.
        held_out: the positions of the inputs that tested the candidates; the others formed them.
        inputs: how many inputs there were.
        shown: the positions of the inputs that have ``previews``.
        projections: ``(shown, k)``, how far those lie from the mean along each candidate.
    """

    candidates: Concepts
    sensitivities: np.ndarray
    null: np.ndarray
    p_values: np.ndarray
    q_values: np.ndarray
    false_discovery_rate: float
    held_out: np.ndarray
    inputs: int
    shown: np.ndarray
    projections: np.ndarray
    previews: tuple[bytes | str, ...]

    @property
    def significant(self) -> np.ndarray:
        """Which candidates passed the screening."""
        return self.q_values <= self.false_discovery_rate

    @property
    def concepts(self) -> Concepts:
        """The candidates that passed the screening."""
        if not self.significant.any():
            raise ConceptLensError(
                "No direction passed the screening. Try a wider layer or more varied inputs, "
                "or take the unscreened .candidates."
            )
        return self.candidates[list(compress(self.candidates.names, self.significant))]

    @property
    def strengths(self) -> np.ndarray:
        """Each candidate's root mean square sensitivity, as a multiple of random directions'."""
        typical = np.mean(self.null**2) or math.inf
        return np.asarray(np.sqrt(np.mean(self.sensitivities**2, axis=1) / typical))

    def between(self, first: str, second: str, angle: float, *, name: str = "concept") -> Concepts:
        """The candidate ``first``, turned by ``angle`` degrees towards the candidate ``second``."""
        start, end = (self.candidates[each].directions[0] for each in (first, second))
        if not isinstance(angle, Real) or not math.isfinite(angle):
            raise ConceptLensError(f"The angle is {angle!r}. Give a number of degrees.")
        if first == second and angle:
            raise ConceptLensError(f"{first!r} cannot turn towards itself. Name another candidate.")
        across = end - (end @ start) * start
        across /= np.linalg.norm(across) or 1
        turned = math.cos(math.radians(angle)) * start + math.sin(math.radians(angle)) * across
        return replace(self.candidates, directions=turned, names=[name])

    def to_frame(self) -> pd.DataFrame:
        """``proposal``, ``strength``, the mean ``sensitivity``, ``p_value``, ``q_value``."""
        return pd.DataFrame(
            {
                "proposal": self.candidates.names,
                "strength": self.strengths,
                "sensitivity": self.sensitivities.mean(axis=1),
                "p_value": self.p_values,
                "q_value": self.q_values,
            }
        )

    def summary(self) -> str:
        passed = int(self.significant.sum())
        return (
            f"{passed or 'None'} of {len(self.candidates)} proposed directions "
            f"{'move' if passed > 1 else 'moves'} {self.subject} more than random directions do. "
            f"They were screened on {len(self.held_out):,} inputs that did not form them, at a "
            f"false discovery rate of {100 * self.false_discovery_rate:g}%."
        )
