"""The results of the importance measures. They open without PyTorch."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import Result, ScoreResult
from conceptlens.core.text import listed
from conceptlens.core.version import versions
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.tcav.result import TCAVResult

_NAMED_IN_SUMMARY = 3
BASELINES = {
    "projection": "the activation with the concept projected out",
    "reference": "the activation with the concept at its mean over the reference examples",
    "shift": "the activation moved back along the concept",
    "inputs": "the mean activation of the baseline inputs",
    "activations": "the given activation",
}
WEAK_FIT = 0.3
_ROUNDING = 1e-6  # Of a float32 gradient, relative to its length.
INSIGNIFICANT = {
    "zero": "A TCAV score that is not significant counts as 0.",
    "half": "A TCAV score that is not significant counts as 0.5, the score of chance.",
    "keep": "Every TCAV score counts as it is, significant or not.",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BasisDecomposition(ScoreResult):
    """A class's weight vector w as Σ αⱼcⱼ plus a residual, and n inputs' logits in the same parts.

    For each input, ``contributions.sum(axis=1) + residual_contributions + biases`` is ``logits``.

    Attributes:
        names: those of the k concepts, in the caller's order.
        weights: α, ``(k,)``, non-negative, and zero for the concepts that were not chosen.
        residual: w − Σ αⱼcⱼ, as wide as the directions.
        shares: ``(k,)``, αⱼ cⱼ·w / ‖w‖². They add up to ``explained``. The share of a concept
            that only cancels part of another is negative.
        contributions: ``(n, k)``, αⱼ cⱼ·a.
        residual_contributions: ``(n,)``, the rest of w·a.
        biases: ``(n,)``, the logit less w·a. It is the class's bias, unless the head is not linear
            or the model has a path around the layer.
        heat_maps: by position, for the first few inputs, ``(k + 1, *positions)``: the contributions
            and then the residual's, split over the layer's positions. Empty if it has none.
        previews: by position, a JPEG thumbnail or a line of text for the first few inputs.
        tokens: by position, the tokens of those inputs that are text.
        linear: whether the model is linear after the layer. If not, w is the mean gradient.
    """

    names: tuple[str, ...]
    layer: str
    weights: np.ndarray
    residual: np.ndarray
    shares: np.ndarray
    contributions: np.ndarray
    residual_contributions: np.ndarray
    biases: np.ndarray
    logits: np.ndarray
    linear: bool
    max_concepts: int
    heat_maps: dict[int, np.ndarray] = field(default_factory=dict)
    previews: dict[int, bytes | str] = field(default_factory=dict)
    tokens: dict[int, tuple[str, ...]] = field(default_factory=dict)

    @property
    def explained(self) -> float:
        """1 − ‖residual‖² / ‖w‖²."""
        return float(self.shares.sum())

    @property
    def chosen(self) -> list[int]:
        """The positions of the concepts that have a weight, largest share first."""
        order = np.argsort(-self.shares, kind="stable")
        return [int(row) for row in order if self.weights[row] > 0]

    def to_frame(self) -> pd.DataFrame:
        """One row a concept: ``concept``, ``layer``, ``weight``, ``share``, ``contribution``.

        The contribution is the mean over the inputs.
        """
        return pd.DataFrame(
            {
                "concept": self.names,
                "layer": self.layer,
                "weight": self.weights,
                "share": self.shares,
                "contribution": self.contributions.mean(axis=0),
            }
        )

    def summary(self) -> str:
        vector = f"the {'weight vector' if self.linear else 'mean gradient'} of {self.subject}"
        finding = f"No concept points along {vector} at {self.layer}."
        if self.chosen:
            named = [f"“{self.names[row]}” {self.shares[row]:.1%}" for row in self.chosen]
            finding = (
                f"The concepts make up {self.explained:.1%} of {vector} at {self.layer}: "
                f"{listed(named, limit=_NAMED_IN_SUMMARY)}."
            )
        if self.linear:
            return finding
        return f"The model is not linear after {self.layer}, so this is an approximation. {finding}"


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
    """

    names: tuple[str, ...]
    layer: str
    local: np.ndarray
    scores: np.ndarray
    baseline: str
    baseline_scores: np.ndarray | None = None
    shifts: np.ndarray | None = None
    steps: int | None = None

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
        """One row a concept: ``concept``, ``layer``, ``ics``, and its ``standard_error`` if any."""
        frame = pd.DataFrame({"concept": self.names, "layer": self.layer, "ics": self.values})
        errors = self.standard_errors
        return frame if errors is None else frame.assign(standard_error=errors)

    def summary(self) -> str:
        row, count = int(np.abs(self.values).argmax()), len(self.local)
        against = f"The baseline is {BASELINES[self.baseline]}."
        if (value := self.values[row]) == 0:
            return f"No concept moves {self.subject} at {self.layer}. {against}"
        verb = f"adds {value:.3g} to" if value > 0 else f"takes {-value:.3g} from"
        over = f", on average over {count:,} inputs" if count > 1 else ""
        return f"“{self.names[row]}” {verb} {self.subject} at {self.layer}{over}. {against}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionConcepts(ScoreResult):
    """The directions of k continuous measures, and how n inputs' scores respond to them.

    Attributes:
        concepts: the unit direction in which each measure grows.
        r2: ``(k,)``, over held-out examples. It is negative where the mean would predict better.
        sensitivities: ``(n, k)``, the derivative of each input's score along each direction.
        gradient_length: the root mean square length of the inputs' gradients.
        examples: the number of measured examples.
    """

    concepts: Concepts
    r2: np.ndarray
    sensitivities: np.ndarray
    gradient_length: float
    examples: int

    @property
    def has_br(self) -> bool:
        """Whether the sensitivities vary, as Br needs."""
        means, spreads = self._moments()
        return not ((spreads == 0) & (means != 0)).any()

    @property
    def br(self) -> np.ndarray:
        """``(k,)``: max(R², 0) · mean / standard deviation of the sensitivities, not rescaled."""
        if not self.has_br:
            raise ConceptLensError(self._why_no_br())
        means, spreads = self._moments()
        return np.asarray(self.r2.clip(min=0) * means / np.where(spreads > 0, spreads, 1))

    def to_frame(self) -> pd.DataFrame:
        """One row a measure.

        The columns are ``concept``, ``layer``, ``r2``, the mean ``sensitivity``, its standard
        deviation ``sensitivity_std``, and ``br`` where that is defined.
        """
        means, spreads = self._moments()
        frame = pd.DataFrame(
            {
                "concept": self.concepts.names,
                "layer": self.concepts.layer,
                "r2": self.r2,
                "sensitivity": means,
                "sensitivity_std": spreads,
            }
        )
        return frame.assign(br=self.br) if self.has_br else frame

    def summary(self) -> str:
        layer, means = self.concepts.layer, self._moments()[0]
        held = self.r2 >= WEAK_FIT
        strengths = held * (self.br if self.has_br else means)
        row = int(np.abs(strengths).argmax())
        if not held.any():
            finding = f"The layer {layer} holds no measure well: R² is at most {self.r2.max():.2f}."
        elif strengths[row] == 0:
            finding = f"No measure that the layer {layer} holds moves {self.subject}."
        else:
            br = f"Br = {strengths[row]:+.3g}, " if self.has_br else ""
            finding = (
                f"More “{self.concepts.names[row]}” {'raises' if means[row] > 0 else 'lowers'} "
                f"{self.subject} at {layer} ({br}held-out R² = {self.r2[row]:.2f})."
            )
        return finding if self.has_br else f"{finding} {self._why_no_br()}"

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation, as 0 where they are only rounding error."""
        both = np.array([self.sensitivities.mean(axis=0), self.sensitivities.std(axis=0)])
        means, spreads = np.where(np.abs(both) > _ROUNDING * self.gradient_length, both, 0.0)
        return means, spreads

    def _why_no_br(self) -> str:
        if len(self.sensitivities) == 1:
            return "Br is undefined for one input, whose sensitivity has no spread. Give several."
        return (
            "Br is undefined: every input has the same sensitivity, as when the model is linear "
            f"after {self.concepts.layer}. Compare the mean sensitivities, or choose an earlier "
            'layer or score="probability".'
        )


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
