"""The answer to "does my model use this concept?"."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.errors import position
from conceptlens.core.result import ScoreResult
from conceptlens.core.significance import DEFAULT_LEVEL
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.tcav.headline import Headline

# A judgement: chance is 0.5, and a concept that half the random examples contain can reach 0.75.
POOR_ACCURACY = 0.7
# In r directions a random CAV's cosine with any other is about 1/√r, so no effect can exceed about
# √r standard deviations. With fewer than this, that leaves the test little room.
FEW_DIRECTIONS = 8
# Sensitivities that differ by less than this share of the largest are equal but for rounding.
_CONSTANT = 1e-4

# Why all the TCAV scores at a layer are 0 or 1. A headline prefers the layer with the lower code.
UNSATURATED = 0
ALIKE = 1
LINEAR = 2

_SHOWN = [
    "concept",
    "layer",
    "effect",
    "effect_low",
    "effect_high",
    "q_value",
    "conditional_effect",
    "conditional_q",
    "presence",
    "accuracy",
    "score",
]

TESTS = {
    "permutation": "a permutation test against CAVs refitted to shuffled labels",
    "random_splits": "a weaker test, against random directions or CAVs of the random examples",
    "one_sample_t": "the TCAV paper's t-test against a TCAV score of 0.5, which is miscalibrated",
    "two_sample_t": "the TCAV code's t-test against random CAVs, which is miscalibrated",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TCAVResult(ScoreResult):
    """How a model's score responds to each concept at each layer.

    Shapes use C concepts, L layers and n inputs, each in the caller's order. A sensitivity is the
    derivative of the score along a concept's unit direction. A preview is a JPEG thumbnail
    (``bytes``) or a line of text (``str``).

    Attributes:
        names: the concepts' names.
        layers: the layers' names.
        sensitivities: ``(C, L, n)``.
        null: ``(C, L, shuffles)``, the mean sensitivity of each random CAV.
        p_values: ``(C, L)``, two-sided.
        q_values: ``(C, L)``, corrected over all concepts and layers (Benjamini–Hochberg).
        accuracies: ``(C, L)``, each CAV's balanced accuracy on held-out examples. NaN for
            directions that were given rather than fitted.
        cavs: the directions, by layer.
        test: what gave the p-values: as in ``tcav``, or ``"random_splits"`` for given directions.
        method: how the CAVs were fitted.
        relative: whether each concept was set against the other concepts.
        sizes: the number of examples of each concept; empty for given directions.
        random_size: the number of random examples.
        concept_previews: the first few examples of each concept, by its name.
        input_previews: by position, the inputs that ``extremes`` returns for any concept and layer.
        margins: ``(C, L)``, half of the 95% interval on the mean sensitivity.
        conditional_effects: ``(C, L)``, how much a concept's examples add to the score with the
            other concepts held fixed, in standard errors. NaN for a single or relative concept, for
            pairs, and for given directions.
        conditional_p_values: ``(C, L)``, two-sided.
        presence: ``(C, L)``, how far the inputs lie from the examples without a concept (0) towards
            those with it (1). NaN for given directions.
        present: ``(C,)``, whether the inputs show the concept.
        ranks: ``(L,)``, the number of directions in which the examples vary.
        paired: the names of the concepts that were given as pairs.
        level: the largest q-value that is significant.
    """

    names: tuple[str, ...]
    layers: tuple[str, ...]
    sensitivities: np.ndarray
    null: np.ndarray
    p_values: np.ndarray
    q_values: np.ndarray
    accuracies: np.ndarray
    cavs: dict[str, Concepts]
    test: str = "permutation"
    method: str = "ridge"
    relative: bool = False
    sizes: tuple[int, ...] = ()
    random_size: int = 0
    concept_previews: dict[str, tuple[bytes | str, ...]] = field(default_factory=dict)
    input_previews: dict[int, bytes | str] = field(default_factory=dict)
    margins: np.ndarray | None = None
    conditional_effects: np.ndarray | None = None
    conditional_p_values: np.ndarray | None = None
    presence: np.ndarray | None = None
    present: np.ndarray | None = None
    ranks: np.ndarray | None = None
    paired: tuple[str, ...] = ()
    level: float = DEFAULT_LEVEL

    @property
    def scores(self) -> np.ndarray:
        """``(C, L)``: the TCAV score, which is the share of inputs with a positive sensitivity."""
        return np.asarray((self.sensitivities > 0).mean(axis=-1))

    @property
    def score_intervals(self) -> np.ndarray:
        """``(C, L, 2)``: Wilson's 95% interval on each TCAV score, over inputs, given the CAV."""
        from scipy.stats import binomtest

        count = self.sensitivities.shape[-1]
        positive = (self.sensitivities > 0).sum(axis=-1)
        ends = {k: binomtest(k, count).proportion_ci(method="wilson") for k in np.unique(positive)}
        return np.array([[ends[k] for k in row] for row in positive])

    @property
    def effects(self) -> np.ndarray:
        """``(C, L)``: the mean sensitivity, in standard deviations of its null distribution."""
        return np.asarray(self.sensitivities.mean(axis=-1) / self.null.std(axis=-1))

    @property
    def effect_intervals(self) -> np.ndarray:
        """``(C, L, 2)``: a 95% interval on each effect, over the choice of examples and inputs."""
        half = self._or_nan(self.margins) / self.null.std(axis=-1)
        return np.stack([self.effects - half, self.effects + half], axis=-1)

    @property
    def conditional_q_values(self) -> np.ndarray:
        """``(C, L)``: ``conditional_p_values``, corrected over all concepts and layers."""
        from scipy.stats import false_discovery_control

        values = self._or_nan(self.conditional_p_values).copy()
        known = ~np.isnan(values)
        if known.any():
            values[known] = false_discovery_control(values[known])
        return values

    @property
    def null_effects(self) -> np.ndarray:
        """``(C, L, shuffles)``: the null distribution on the scale of ``effects``."""
        return np.asarray(self.null / self.null.std(axis=-1, keepdims=True))

    @property
    def significant(self) -> np.ndarray:
        """``(C, L)``: whether the q-value is at most ``level``."""
        return self.q_values <= self.level

    def extremes(self, concept: str, layer: str, *, count: int = 4) -> tuple[list[int], list[int]]:
        """The positions of the inputs with the highest sensitivities, and with the lowest."""
        row = position("concept", concept, self.names)
        column = position("layer", layer, self.layers)
        order = np.argsort(-self.sensitivities[row, column], kind="stable").tolist()
        count = min(count, (len(order) + 1) // 2)
        return order[:count], order[count:][::-1][:count]

    def to_frame(self) -> pd.DataFrame:
        """One row for each concept and layer.

        The columns are ``concept``, ``layer``, ``score``, ``effect``, ``p_value``, ``q_value``,
        ``accuracy``, the intervals ``score_low``, ``score_high``, ``effect_low`` and
        ``effect_high``, ``conditional_effect``, ``conditional_p``, ``conditional_q`` and
        ``presence``.
        """
        return pd.DataFrame(
            {
                "concept": [name for name in self.names for _ in self.layers],
                "layer": list(self.layers) * len(self.names),
                "score": self.scores.ravel(),
                "effect": self.effects.ravel(),
                "p_value": self.p_values.ravel(),
                "q_value": self.q_values.ravel(),
                "accuracy": self.accuracies.ravel(),
                "score_low": self.score_intervals[..., 0].ravel(),
                "score_high": self.score_intervals[..., 1].ravel(),
                "effect_low": self.effect_intervals[..., 0].ravel(),
                "effect_high": self.effect_intervals[..., 1].ravel(),
                "conditional_effect": self._or_nan(self.conditional_effects).ravel(),
                "conditional_p": self._or_nan(self.conditional_p_values).ravel(),
                "conditional_q": self.conditional_q_values.ravel(),
                "presence": self._or_nan(self.presence).ravel(),
            }
        )

    def summary(self) -> str:
        return Headline(
            names=self.names,
            layers=self.layers,
            subject=self.subject,
            effects=self.effects,
            intervals=self.effect_intervals,
            q_values=self.q_values,
            significant=self.significant,
            doubts=self._doubts,
            holds_alone=self._holds_alone,
            saturation=self._saturation,
            present=self.present,
            has_examples=bool(self.sizes),
            has_too_few_shuffles=self._has_too_few_shuffles,
        ).text()

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame()[_SHOWN].dropna(axis=1, how="all")

    def _or_nan(self, values: np.ndarray | None) -> np.ndarray:
        """A result that was stored before a figure existed has None for it."""
        return np.full(self.p_values.shape, np.nan) if values is None else values

    @property
    def _has_too_few_shuffles(self) -> bool:
        """Whether the least possible p-value, on its own, would not survive the correction."""
        least = self.p_values.size / (self.null.shape[-1] + 1)
        return self.test in ("permutation", "random_splits") and least > self.level

    @property
    def _holds_alone(self) -> np.ndarray:
        """``(C, L)``: false where holding the other concepts fixed leaves nothing significant."""
        return ~(self.conditional_q_values > self.level)

    @property
    def _doubts(self) -> np.ndarray:
        """``(C, L)``: why an effect should not be trusted, or an empty string."""
        reasons = {
            "its direction is inaccurate": self.accuracies < POOR_ACCURACY,
            "most inputs have no gradient": (self.sensitivities == 0).mean(axis=-1) > 0.5,
            "the layer varies in few directions": self._or_nan(self.ranks) < FEW_DIRECTIONS,
        }
        return np.select(list(reasons.values()), list(reasons), "")

    @property
    def _saturation(self) -> np.ndarray:
        """``(L,)``: where all TCAV scores are 0 or 1, ``LINEAR`` or ``ALIKE``."""
        slopes = self.sensitivities
        sizes = np.abs(slopes).max(axis=(0, 2))
        is_constant = np.ptp(slopes, axis=2).max(axis=0) <= _CONSTANT * sizes
        saturates = np.isin(self.scores, (0, 1)).all(axis=0) & (sizes > 0) & (slopes.shape[2] > 1)
        return np.where(saturates, np.where(is_constant, LINEAR, ALIKE), UNSATURATED)
