"""The answer to "do the concept activations reveal more than the concepts?"."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.version import versions

# The keys of ``Leakage.correct``. Stored results have them, so they cannot be reworded.
TRUE = "true concepts"
HARD = "with hard scores"
SOFT = "with soft scores"
_Z = 1.96  # Standard errors in half of a 95% interval.
_SETTLED = 0.99  # An accuracy that leaves no room for a gain.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Leakage(Result):
    """How well the true concepts predict the label, alone and with the concept activations.

    Soft activations are the model's own values. Hard ones are those rounded to yes or no.

    Attributes:
        correct: for each set of features, whether each example was right when it was held out.
        threshold: above which a hard activation is 1; None if no hard activations were made.
    """

    correct: dict[str, np.ndarray]
    names: tuple[str, ...]
    threshold: float | None
    folds: int
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def score(self) -> float:
        """The held-out accuracy that the soft concept activations add to the true concepts."""
        return self._gain(SOFT)[0]

    @property
    def interval(self) -> tuple[float, float]:
        """An approximate 95% interval for ``score``, from the examples' paired differences."""
        return self._gain(SOFT)[1:]

    @property
    def hard_score(self) -> float | None:
        """As ``score``, for the concept activations rounded to yes or no."""
        return self._gain(HARD)[0] if HARD in self.correct else None

    def to_frame(self) -> pd.DataFrame:
        """The columns ``features``, ``accuracy``, ``leakage``, and its ``low`` and ``high``."""
        rows = [(name, right.mean(), *self._gain(name)) for name, right in self.correct.items()]
        return pd.DataFrame(rows, columns=["features", "accuracy", "leakage", "low", "high"])

    def summary(self) -> str:
        low, high = self.interval
        subject = "soft concept activations"
        verdict = f"The {subject} leak." if low > 0 else f"No leakage was found in the {subject}."
        if low <= 0 and self.correct[TRUE].mean() > _SETTLED:
            verdict = "Leakage cannot be measured: the true concepts already determine the label."
        hard = "" if self.hard_score is None else f" Hard activations give {self._accuracy(HARD)}."
        return (
            f"{verdict} Held-out accuracy is {self._accuracy(TRUE)} from the true concepts and "
            f"{self._accuracy(SOFT)} with the activations added ({100 * self.score:+.1f} points, "
            f"95% interval {100 * low:+.1f} to {100 * high:+.1f}).{hard}"
        )

    def _accuracy(self, features: str) -> str:
        return f"{self.correct[features].mean():.1%}"

    def _gain(self, features: str) -> tuple[float, float, float]:
        gains = self.correct[features].astype(float) - self.correct[TRUE]
        mean = float(gains.mean())
        margin = _Z * float(gains.std(ddof=1) / np.sqrt(len(gains)))
        return mean, mean - margin, mean + margin
