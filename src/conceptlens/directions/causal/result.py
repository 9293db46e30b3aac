"""The answer to "would the output change if only this concept did?"."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.errors import position
from conceptlens.core.notes import Note
from conceptlens.core.result import Result, describe_score
from conceptlens.core.version import versions
from conceptlens.directions.standard_errors import clear_of_zero

METHODS = {
    "intervention": "Your intervention",
    "dec": "VAE, from the prior (Dec)",
    "encdec": "VAE, from the inputs (EncDec)",
    "observed": "Observed difference (not causal)",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CausalEffect(Result):
    """How the score changes when a concept is set, next to the observed (not causal) difference.

    Shapes use M methods, V values and K targets. The effect of a value is the mean score with the
    concept set to it, minus the mean over the other values. A binary concept has one row, for the
    second value against the first.

    Attributes:
        methods: some of ``"intervention"``, ``"dec"``, ``"encdec"``, ``"observed"``, in that order.
        values: all the concept's values, as text.
        targets: the classes, or ``(None,)`` for a single score.
        effects: ``(M, V, K)``.
        standard_errors: ``(M, V, K)``, over inputs. They leave out the VAE's own error.
        explained: the share of the inputs' variance that the VAE's reconstructions keep.
        agreement: how often the VAE's reconstruction keeps the model's predicted class.
        leakage: the share of the uncertainty about the concept, given the label, that the VAE's
            latent code removes. Near 0 is good: the VAE can then set the concept freely.
        previews: by method and value, the first few inputs with the concept set to that value.
    """

    concept: str
    methods: tuple[str, ...]
    values: tuple[str, ...]
    targets: tuple[int | None, ...]
    target_names: tuple[str | None, ...]
    effects: np.ndarray
    standard_errors: np.ndarray
    inputs: int
    model: str
    score: str
    seed: int
    comparator: str | None = None
    epochs: int | None = None
    explained: float | None = None
    agreement: float | None = None
    leakage: float | None = None
    previews: dict[str, dict[str, tuple[bytes | str, ...]]] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def rows(self) -> tuple[str, ...]:
        """The V values that have an effect."""
        return self.values[1:] if len(self.values) == 2 else self.values

    @property
    def _leading(self) -> int:
        """The place among ``methods`` of the most reliable. No check tests the draws of Dec."""
        return 1 if self.methods[:2] == ("dec", "encdec") else 0

    @property
    def _focus(self) -> int:
        """The place among ``targets`` of the class that is shown: the most affected one."""
        if len(self.targets) == 2:
            return 1
        return int(np.abs(self.effects[self._leading]).max(axis=0).argmax())

    @property
    def _is_doubtful(self) -> bool:
        """Whether the leading estimate is a VAE's, and the notes find fault with that VAE."""
        return self.methods[0] != "intervention" and any("VAE" in note for note in self.notes)

    @property
    def subject(self) -> str:
        """The score that is shown, such as ``the probability of “zebra”``."""
        return describe_score(self.score, self.targets[self._focus], self.target_names[self._focus])

    def effect(self, method: str) -> np.ndarray:
        """``(V, K)``: one method's effects."""
        return np.asarray(self.effects[position("method", method, self.methods)])

    def size(self, method: str) -> float:
        """One method's mean absolute effect, over all values and targets."""
        return float(np.abs(self.effect(method)).mean())

    def to_frame(self) -> pd.DataFrame:
        """The columns ``value``, ``target``, ``method``, ``effect`` and ``standard_error``."""
        targets = [
            name or (self.score if target is None else str(target))
            for target, name in zip(self.targets, self.target_names, strict=True)
        ]
        index = pd.MultiIndex.from_product(
            [self.rows, targets, self.methods], names=["value", "target", "method"]
        )
        return index.to_frame(index=False).assign(
            effect=self.effects.transpose(1, 2, 0).ravel(),
            standard_error=self.standard_errors.transpose(1, 2, 0).ravel(),
        )

    def _shown_frame(self) -> pd.DataFrame:
        frame = self.to_frame()
        target_places = frame.index // len(self.methods) % len(self.targets)
        return frame[target_places == self._focus]

    def summary(self) -> str:
        leading = self.effects[self._leading]
        errors = self.standard_errors[self._leading]
        clear = clear_of_zero(leading, errors, self.inputs)[:, self._focus]
        # The largest effect among the significant ones, or else the largest of all.
        row = int(np.lexsort((-np.abs(leading[:, self._focus]), ~clear))[0])
        effects = self.effects[:, row, self._focus]
        size = f"{effects[self._leading]:+z.3g} (standard error {errors[row, self._focus]:.2g})"
        others = f"“{self.values[0]}”" if len(self.values) == 2 else "another value"
        setting = f"Setting {self.concept} to “{self.rows[row]}” rather than {others}"
        source = "" if self.methods[0] == "intervention" else ", as a VAE estimates it"
        finding = f"{setting} changes {self.subject} by {size}{source}."
        if not clear[row]:
            finding = (
                f"Setting {self.concept} has no significant effect on {self.subject}. {finding}"
            )
        if self._is_doubtful:
            finding = f"The VAE's estimates are doubtful here. {finding}"
        if self.methods[-1] != "observed":
            return finding
        return f"{finding} The observed difference, which is not causal, is {effects[-1]:+z.3g}."
