"""The answer to "would the output change if only this concept did?"."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.errors import position
from conceptlens.core.notes import Note
from conceptlens.core.result import Result, describe_score
from conceptlens.core.version import versions
from conceptlens.directions.standard_errors import MOST_NAMED, UPPER_QUANTILE, clear_of_zero

METHODS = {
    "intervention": "Your intervention",
    "dec": "VAE, from the prior (Dec)",
    "encdec": "VAE, from the inputs (EncDec)",
    "adjusted": "Adjusted for the other concepts",
    "observed": "Observed difference (not causal)",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CausalEffect(Result):
    """How the score changes when a concept is set, next to the observed (not causal) difference.

    Shapes use M methods, V values and K targets. The effect of a value is the mean score with the
    concept set to it, minus the mean over the other values. A binary concept has one row, for the
    second value against the first.

    Attributes:
        methods: some of ``"intervention"``, ``"dec"``, ``"encdec"``, ``"adjusted"`` and
            ``"observed"``, in that order.
        values: all the concept's values, as text.
        several: for several concepts, in place of ``values``: each row's concept, its value, and
            the value that it is set against, which is empty for the mean of the others.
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
    several: tuple[tuple[str, str, str], ...] = ()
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
        return tuple(value for _, value, _ in self._comparisons)

    @property
    def _comparisons(self) -> tuple[tuple[str, str, str], ...]:
        if len(self.values) == 2:
            return ((self.concept, self.values[1], self.values[0]),)
        return self.several or tuple((self.concept, value, "") for value in self.values)

    def _setting(self, row: int) -> str:
        concept, value, other = self._comparisons[row]
        others = f"“{other}”" if other else "another value"
        return f"Setting {concept} to “{value}” rather than {others}"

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
        """The columns ``value``, ``target``, ``method``, ``effect`` and ``standard_error``.

        ``low`` and ``high`` bound a 95% interval. Several concepts add ``concept``.
        """
        targets = [
            name or (self.score if target is None else str(target))
            for target, name in zip(self.targets, self.target_names, strict=True)
        ]
        index = pd.MultiIndex.from_product(
            [self.rows, targets, self.methods], names=["value", "target", "method"]
        )
        frame = index.to_frame(index=False).assign(
            effect=self.effects.transpose(1, 2, 0).ravel(),
            standard_error=self.standard_errors.transpose(1, 2, 0).ravel(),
        )
        if self.several:
            concepts = [concept for concept, _, _ in self.several]
            frame.insert(0, "concept", np.repeat(concepts, len(frame) // len(concepts)))
        margins = self._errors_in_a_margin * frame["standard_error"]
        return frame.assign(low=frame["effect"] - margins, high=frame["effect"] + margins)

    @property
    def _errors_in_a_margin(self) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(self.inputs - 1, UPPER_QUANTILE))

    def _shown_frame(self) -> pd.DataFrame:
        frame = self.to_frame()
        target_places = frame.index // len(self.methods) % len(self.targets)
        return frame[target_places == self._focus]

    def summary(self) -> str:
        leading = self.effects[self._leading]
        errors = self.standard_errors[self._leading]
        clear = clear_of_zero(leading, errors, self.inputs)[:, self._focus]
        if self.several:
            return self._summary_of_several(clear)
        # The largest effect among the significant ones, or else the largest of all.
        row = int(np.lexsort((-np.abs(leading[:, self._focus]), ~clear))[0])
        effects = self.effects[:, row, self._focus]
        size = f"{effects[self._leading]:+z.3g} (standard error {errors[row, self._focus]:.2g})"
        setting = self._setting(row)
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

    def _summary_of_several(self, is_clear: np.ndarray) -> str:
        effects = self.effects[0, :, self._focus]
        margins = self._errors_in_a_margin * self.standard_errors[0, :, self._focus]
        # A concept with many values is named once, by its largest significant effect.
        best: dict[str, int] = {}
        for row in np.lexsort((-np.abs(effects), ~is_clear)).tolist():
            best.setdefault(self.several[row][0], row)
        first, *others = best.values()

        def size(row: int) -> str:
            low, high = effects[row] - margins[row], effects[row] + margins[row]
            what = "95% interval " if row == first else ""
            return f"{effects[row]:+z.3g} ({what}{low:z.3g} to {high:z.3g})"

        is_adjusted = self.methods[0] == "adjusted"
        how = ", adjusted for the other concepts" if is_adjusted else ""
        sentences = [f"{self._setting(first)} changes {self.subject} by {size(first)}{how}."]
        if not is_clear[first]:
            sentences.insert(0, f"No concept has a significant effect on {self.subject}.")
        named = [f"{self.several[k][0]}, {size(k)}" for k in others[:MOST_NAMED] if is_clear[k]]
        if named:
            sentences.append(f"Next: {'; '.join(named)}.")
        if is_adjusted:
            sentences.append("This is causal only if nothing unlabelled goes with the concepts.")
        return " ".join(sentences)
