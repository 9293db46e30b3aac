"""The results of the importance measures. They open without PyTorch."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Note
from conceptlens.core.result import Result, ScoreResult
from conceptlens.core.text import listed
from conceptlens.core.version import versions
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.standard_errors import clear_of_zero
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
_NEGLIGIBLE_PART = 0.01
_ROUNDING = 1e-6  # Of a float32 gradient, relative to its length.
INSIGNIFICANT = {
    "zero": "A TCAV score that is not significant counts as 0.",
    "half": "A TCAV score that is not significant counts as 0.5, the level of chance.",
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
        biases: ``(n,)``, the logit minus w·a. It is the class's bias, unless the head is not linear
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
        """One row per concept: ``concept``, ``layer``, ``weight``, ``share``, ``contribution``.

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
            parts = self.contributions.mean(axis=0)
            whole = np.abs(parts).sum() + abs(self.residual_contributions.mean())
            adds = parts > _NEGLIGIBLE_PART * whole
            present = self._listed([k for k in self.chosen if adds[k]])
            absent = self._listed([k for k in self.chosen if not adds[k]])
            finding = f"The concepts make up {self.explained:.1%} of {vector} at {self.layer}"
            finding += f": {present}." if present else "."
            if absent:
                finding += (
                    f" These are part of it, but add almost nothing for these inputs: {absent}."
                )
        if self.linear:
            return finding
        return f"The model is not linear after {self.layer}, so this is an approximation. {finding}"

    def _listed(self, rows: list[int]) -> str:
        named = [f"“{self.names[row]}” {self.shares[row]:.1%}" for row in rows]
        return listed(named, limit=_NAMED_IN_SUMMARY) if named else ""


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
        amounts: ``(k,)``, the mean of (a − b)·c. It is negative where the inputs have less of a
            concept than the baseline has. None for the baseline ``"shift"``.
    """

    names: tuple[str, ...]
    layer: str
    local: np.ndarray
    scores: np.ndarray
    baseline: str
    baseline_scores: np.ndarray | None = None
    shifts: np.ndarray | None = None
    steps: int | None = None
    amounts: np.ndarray | None = None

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
        """One row per concept: ``concept``, ``layer``, ``ics`` and any ``standard_error``."""
        frame = pd.DataFrame({"concept": self.names, "layer": self.layer, "ics": self.values})
        errors = self.standard_errors
        return frame if errors is None else frame.assign(standard_error=errors)

    def summary(self) -> str:
        sizes, errors, count = np.abs(self.values), self.standard_errors, len(self.local)
        clear = sizes > _ROUNDING * np.abs(self.scores).mean()
        if errors is not None:
            clear &= clear_of_zero(self.values, errors, count)
        present = clear if self.amounts is None else clear & (self.amounts > 0)

        def moves(row: int) -> str:
            value = self.values[row]
            return f"adds {value:.3g} to" if value > 0 else f"takes {-value:.3g} from"

        where = f"{self.subject} at {self.layer}"
        if present.any():
            row = int((sizes * present).argmax())
            # A shift is the user's own, so it says nothing of what the inputs contain.
            step = "A step along " if self.baseline == "shift" else ""
            over = f", on average over {count:,} inputs" if count > 1 else ""
            finding = f"{step}“{self.names[row]}” {moves(row)} {where}{over}."
        elif clear.any():
            finding = f"No concept that is present has a significant part in {where}."
        else:
            finding = f"No concept has a significant part in {where}."
        if clear.any() and not present[row := int((sizes * clear).argmax())]:
            finding += (
                f" There is less of “{self.names[row]}” than in the baseline, and that lack "
                f"{moves(row)} the score."
            )
        return f"{finding} The baseline is {BASELINES[self.baseline]}."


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
        """One row per measure.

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
        strengths = held * self._significant() * (self.br if self.has_br else means)
        row = int(np.abs(strengths).argmax())
        if not held.any():
            finding = f"No measure is encoded well at {layer}: R² is at most {self.r2.max():.2f}."
        elif strengths[row] == 0:
            finding = f"No measure that is encoded at {layer} moves {self.subject} significantly."
        else:
            br = f"Br = {strengths[row]:+.3g}, " if self.has_br else ""
            finding = (
                f"More “{self.concepts.names[row]}” {'raises' if means[row] > 0 else 'lowers'} "
                f"{self.subject} at {layer} ({br}held-out R² = {self.r2[row]:.2f})."
            )
        return finding if self.has_br else f"{finding} {self._why_no_br()}"

    def _significant(self) -> np.ndarray:
        """Br has no scale, so it can be large for a sensitivity that is only the fit's error.

        That error turns a direction towards the gradient by about √((1 − R²) / (R² n)), and by no
        more than a random direction lies towards it.
        """
        (means, spreads), fit = self._moments(), self.r2.clip(WEAK_FIT, 1)
        turn = np.minimum((1 - fit) / (fit * self.examples), 1 / self.concepts.width)
        variances = turn * self.gradient_length**2 + spreads**2 / len(self.sensitivities)
        return clear_of_zero(means, np.sqrt(variances), self.examples)

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation, as 0 where they are only rounding error."""
        both = np.array([self.sensitivities.mean(axis=0), self.sensitivities.std(axis=0)])
        means, spreads = np.where(np.abs(both) > _ROUNDING * self.gradient_length, both, 0.0)
        return means, spreads

    def _why_no_br(self) -> str:
        if len(self.sensitivities) == 1:
            return "Br is undefined for one input, as it needs a standard deviation. Give several."
        return (
            "Br is undefined: every input has the same sensitivity, as when the model is linear "
            f"after {self.concepts.layer}. Compare the mean sensitivities, or choose an earlier "
            'layer or score="probability".'
        )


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
        first, second = (
            f"{test.effects[at]:+z.1f} in {model}"
            + ("" if test.significant[at] else " (not significant)")
            for model, test in zip(self.models, self.tests, strict=True)
        )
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
        keys = [gaps, (sizes * self._differ()).round(6), self._nameable()]
        return [int(k) for k in np.lexsort(-np.reshape(keys, (3, -1)))]
