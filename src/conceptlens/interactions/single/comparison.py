"""One explanation's concepts under several baselines."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.wording import GOOD_FIDELITY

KEEPS = "keeps sign and size"
CHANGES = "changes size"
ARTEFACT = "artefact of the baseline"
RULE = (
    "A concept is an artefact if another baseline reverses its effect or shrinks it to under a "
    "fifth. It keeps sign and size if every effect is within a factor of 2 of the first. Otherwise "
    "it changes size."
)
# The rule's two numbers are conventions, which is why every summary states them.
_VANISHING_SHARE = 0.2
_SAME_SIZE_FACTOR = 2.0
# An effect of exactly half or double must not fall to either side by rounding.
_ROUNDING_ALLOWANCE = 1e-9


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BaselineComparison(Result):
    """The concepts found under the first baseline, refitted under each.

    Attributes:
        explanation: the explanation under the first baseline.
        baselines: the name of each baseline.
        effects: ``(concepts, baselines)``, by least squares on the same masks. The first column is
            refitted too, so it differs a little from an explanation whose fidelity is below 1.
        fidelities: R² of each refit; for sampled masks, on those held out.
        evaluations: how many masked inputs were evaluated in all.
    """

    explanation: Explanation
    baselines: tuple[str, ...]
    effects: np.ndarray
    fidelities: np.ndarray
    evaluations: int
    notes: tuple[Note, ...] = ()

    @property
    def versions(self) -> dict[str, str]:
        """The versions of the libraries that produced the result."""
        return self.explanation.versions

    @property
    def verdicts(self) -> tuple[str, ...]:
        """For each concept: keeps sign and size, changes size, or artefact of the baseline."""
        return tuple(map(_verdict, self.effects))

    def to_frame(self) -> pd.DataFrame:
        """One row per concept: ``concept``, its effect under each baseline, and ``verdict``."""
        frame = pd.DataFrame(self.effects, columns=list(self.baselines))
        frame.insert(0, "concept", [each.name for each in self.explanation.concepts])
        return frame.assign(verdict=list(self.verdicts))

    def summary(self) -> str:
        verdicts = self.verdicts
        first = self.explanation
        if not verdicts:
            return f"There is no concept to compare. {first.summary()}"
        finding = (
            f"Under {len(self.baselines)} baselines, sign and size hold for "
            f"{verdicts.count(KEEPS)} of {len(verdicts)} concepts."
        )
        if ARTEFACT in verdicts:
            count = verdicts.count(ARTEFACT)
            name = first.concepts[verdicts.index(ARTEFACT)].name
            which = f"“{name}” is an artefact"
            if count > 1:
                which = f"“{name}” and {count - 1} more are artefacts"
            finding += f" {which} of the first baseline, {self.baselines[0]}."
        if not first.fidelity >= GOOD_FIDELITY:
            finding = (
                f"The first explanation is poor. Its fidelity is {first.fidelity:.3f} (R²), so "
                f"these verdicts are unreliable. {finding}"
            )
        return f"{finding} {RULE}"


def _verdict(effects: np.ndarray) -> str:
    size = abs(effects[0])
    along = effects[1:] * np.sign(effects[0])
    if size == 0 or along.min() < _VANISHING_SHARE * size:
        return ARTEFACT
    factor = _SAME_SIZE_FACTOR * (1 + _ROUNDING_ALLOWANCE)
    return KEEPS if size / factor <= along.min() and along.max() <= size * factor else CHANGES
