"""The values that stand in for a masked part of an array."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError

ARRAY_BASELINES = ("mean", "average", "mode", "blur", "zero")


@dataclass(frozen=True)
class Tau:
    """Move each value at most ``tau`` deviations towards the reference mean (Liu et al., §3.2).

    b = x − clip(x − μ, −τσ, τσ), with the mean μ and population deviation σ of ``reference=``.
    """

    tau: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.tau, Real) or not self.tau > 0:
            raise ConceptLensError(f"tau is {self.tau!r}. Give a positive number, such as 1 or 2.")

    def _apply(self, x: Any, mean: Any, deviation: Any) -> Any:
        """The baseline of ``x``."""
        return np.clip(mean, x - self.tau * deviation, x + self.tau * deviation)


def is_average(baseline: object) -> bool:
    """Whether a mask's score is its mean over the reference's rows."""
    return isinstance(baseline, str) and baseline == "average"


def needs_rows(baseline: object) -> bool:
    """Whether a baseline needs the reference whole, and not just its mean and deviation."""
    return isinstance(baseline, str) and baseline in ("mode", "average")


def not_a_row(what: str) -> ConceptLensError:
    """The refusal of ``"average"`` for anything but one row."""
    return ConceptLensError(
        f'baseline="average" is for a row of a table or a vector, and not for {what}. '
        "Leave baseline out, or choose another."
    )
