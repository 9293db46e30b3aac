"""The values that stand in for a masked part of an array."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError

ARRAY_BASELINES = ("mean", "average", "mode", "blur", "zero")


@dataclass(frozen=True)
class Tau:
    """A baseline that moves each value a limited way to the reference mean (Liu et al., §3.2).

    b = x − clip(x − μ, −τσ, τσ), where μ and σ are the mean and the population standard deviation
    of ``reference=``.

    Args:
        tau: the furthest that a masked value moves, in standard deviations.

    Examples:
        >>> reference = np.array([[-1.0, -1.0], [1.0, 1.0]])  # mean 0, standard deviation 1
        >>> x = np.array([5.0, 0.5])
        >>> e = cl.explain(lambda rows: rows.sum(1), x, reference=reference, baseline=cl.Tau(2))
        >>> e.view.baselines  # 5 moves by 2, and 0.5 stops at the mean
        ('3', '0')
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
