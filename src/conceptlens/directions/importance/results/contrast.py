"""The result of ``model_contrast`` and ``attribution_contrast``."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.directions.standard_errors import clear_of_zero
from conceptlens.directions.tcav.result import TCAVResult

_TIED_DECIMALS = 6  # Contrasts that agree this far differ by rounding, so their effects decide.
INSIGNIFICANT = {
    "zero": "A TCAV score that is not significant counts as 0.",
    "half": "A TCAV score that is not significant counts as 0.5, the level of chance.",
    "keep": "Every TCAV score counts as it is, significant or not.",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelContrast(Result):
    """Each concept's importance in the first of two models, minus that in the second.

    Shapes use C concepts, L layers and n inputs.

    Attributes:
        models: what the two models are called.
        layers: for maps, just ``input``. Layers of different names read ``first / second``.
        importances: ``(2, C, L, n)``. For TCAV, 1 where the sensitivity is positive and otherwise
            0, after the rule ``insignificant``. For maps, the mean attribution inside the mask.
        insignificant: what an insignificant TCAV score counts as: ``"zero"``, ``"half"`` or
            ``"keep"``. None for maps.
        tests: the two models' TCAV results; empty for maps.
    """

    models: tuple[str, ...]
    names: tuple[str, ...]
    layers: tuple[str, ...]
    importances: np.ndarray
    insignificant: str | None = None
    tests: tuple[TCAVResult, ...] = ()
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def scores(self) -> np.ndarray:
        """``(2, C, L)``: the importance in each model."""
        return np.asarray(self.importances.mean(axis=-1))

    @property
    def contrasts(self) -> np.ndarray:
        """``(C, L)``: the first model's importance minus the second's (Yang and Kim's MCS)."""
        return np.asarray(self.scores[0] - self.scores[1])

    @property
    def standard_errors(self) -> np.ndarray:
        """``(C, L)``: each contrast's standard error over the inputs, with the CAVs held fixed."""
        gaps = self.importances[0] - self.importances[1]
        return np.asarray(gaps.std(axis=-1, ddof=1) / np.sqrt(gaps.shape[-1]))

    def to_frame(self) -> pd.DataFrame:
        """One row for each concept and layer.

        The columns are ``concept``, ``layer``, ``first``, ``second``, ``contrast``,
        ``standard_error`` and, for TCAV, each model's q-value as ``first_q`` and ``second_q`` and
        its effect as ``first_effect`` and ``second_effect``.
        """
        columns = {
            "concept": [name for name in self.names for _ in self.layers],
            "layer": list(self.layers) * len(self.names),
            "first": self.scores[0].ravel(),
            "second": self.scores[1].ravel(),
            "contrast": self.contrasts.ravel(),
            "standard_error": self.standard_errors.ravel(),
        }
        for name, test in zip(("first_q", "second_q"), self.tests, strict=False):
            columns[name] = test.q_values.ravel()
        for name, test in zip(("first_effect", "second_effect"), self.tests, strict=False):
            columns[name] = test.effects.ravel()
        return pd.DataFrame(columns)

    def summary(self) -> str:
        at = divmod(self._ranked()[0], len(self.layers))
        name = f"“{self.names[at[0]]}”"
        where = f" at {self.layers[at[1]]}" if self.tests else ""
        rule = f" {INSIGNIFICANT[self.insignificant]}" if self.insignificant else ""
        if not self._nameable()[at]:
            if any(test.significant.any() for test in self.tests):
                return "The significant results are all in doubt, so the models cannot be ranked."
            return (
                f"No concept is significant in {' or '.join(self.models)}. That does not show "
                "that they ignore the concepts."
            )
        measure = "TCAV score" if self.tests else "mean attribution"
        if self._differ()[at]:
            more, less = self.models if self.contrasts[at] > 0 else self.models[::-1]
            finding = (
                f"The {measure} of {name} is {abs(self.contrasts[at]):.2g} higher in {more} than "
                f"in {less}{where} (standard error {self.standard_errors[at]:.2g})."
            )
            return f"{finding} Its effect is {self._effects(at)}.{rule}" if self.tests else finding
        both = " and ".join(self.models)
        tie = f"Every concept has the same {measure} in {both}"
        if self.contrasts.any():
            tie = f"No concept's {measure} differs reliably between {both}"
        if not self.tests:
            return f"{tie}."
        return (
            f"{name} has an effect of {self._effects(at)},{where}. {tie}: a TCAV score only counts "
            f"signs, so compare the effects.{rule}"
        )

    def _effects(self, at: tuple[int, int]) -> str:
        parts = []
        for model, test in zip(self.models, self.tests, strict=True):
            caveat = "" if test.significant[at] else " (not significant)"
            parts.append(f"{test.effects[at]:+z.1f} in {model}{caveat}")
        first, second = parts
        return f"{first} and {second}, in standard deviations from chance"

    def _nameable(self) -> np.ndarray:
        """``(C, L)``: what a headline may name, since one model's test found it beyond doubt."""
        if not self.tests:
            return np.ones(self.contrasts.shape, dtype=bool)
        trusted = [test.significant & (test._doubts == "") for test in self.tests]
        return np.any(trusted, axis=0)

    def _differ(self) -> np.ndarray:
        """``(C, L)``: whether the contrast is clear of its standard error."""
        return clear_of_zero(self.contrasts, self.standard_errors, self.importances.shape[-1])

    def _ranked(self) -> list[int]:
        """Flat places in ``(C, L)``: the nameable first, by their contrasts and then effects."""
        sizes = np.abs(self.contrasts)
        gaps = np.abs(self.tests[0].effects - self.tests[1].effects) if self.tests else sizes
        reliable = np.where(self._differ(), sizes, 0).round(_TIED_DECIMALS)
        order = np.lexsort((-gaps.ravel(), -reliable.ravel(), ~self._nameable().ravel()))
        return [int(k) for k in order]
