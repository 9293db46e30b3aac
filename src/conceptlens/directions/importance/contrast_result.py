"""The answer to "which of two models leans more on this concept?"."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from conceptlens.core.result import Result
from conceptlens.core.version import versions

if TYPE_CHECKING:
    import pandas as pd

    from conceptlens.directions.tcav.result import TCAVResult

INSIGNIFICANT = {
    "zero": "A TCAV score that is not significant counts as 0.",
    "half": "A TCAV score that is not significant counts as 0.5, the score of chance.",
    "keep": "Every TCAV score counts as it is, significant or not.",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelContrast(Result):
    """Each concept's importance in the first of two models, less that in the second.

    Shapes use C concepts, L layers and n inputs.

    Attributes:
        models: what the two models are called.
        layers: for maps, just ``input``. Layers of different names read ``first / second``.
        importances: ``(2, C, L, n)``. For TCAV, 1 where the sensitivity is positive and otherwise
            0, after the rule for insignificant scores. For maps, the mean inside the mask.
        insignificant: that rule, ``"zero"``, ``"half"`` or ``"keep"``; None for maps.
        tests: the two models' TCAV results; empty for maps.
    """

    models: tuple[str, ...]
    names: tuple[str, ...]
    layers: tuple[str, ...]
    importances: np.ndarray
    insignificant: str | None = None
    tests: tuple[TCAVResult, ...] = ()
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def scores(self) -> np.ndarray:
        """``(2, C, L)``: the importance in each model."""
        return np.asarray(self.importances.mean(axis=-1))

    @property
    def contrasts(self) -> np.ndarray:
        """``(C, L)``: the model contrast score."""
        return np.asarray(self.scores[0] - self.scores[1])

    @property
    def standard_errors(self) -> np.ndarray:
        """``(C, L)``: its standard error over inputs, which are paired; CAVs are held fixed."""
        gaps = self.importances[0] - self.importances[1]
        return np.asarray(gaps.std(axis=-1, ddof=1) / np.sqrt(gaps.shape[-1]))

    def to_frame(self) -> pd.DataFrame:
        """One row for each concept and layer.

        The columns are ``concept``, ``layer``, ``first``, ``second``, ``contrast``,
        ``standard_error`` and, for TCAV, each model's q-value as ``first_q`` and ``second_q``.
        """
        import pandas as pd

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
        return pd.DataFrame(columns)

    def summary(self) -> str:
        row, column = divmod(int(np.abs(self.contrasts).argmax()), len(self.layers))
        contrast, error = self.contrasts[row, column], self.standard_errors[row, column]
        rule = f" {INSIGNIFICANT[self.insignificant]}" if self.insignificant else ""
        if contrast == 0:
            return f"Every concept scores the same in {' and '.join(self.models)}.{rule}"
        more, less = self.models if contrast > 0 else self.models[::-1]
        where = f" at {self.layers[column]}" if self.tests else ""
        return (
            f"“{self.names[row]}” scores {abs(contrast):.2g} higher in {more} than in {less}"
            f"{where} (standard error {error:.2g}).{rule}"
        )
