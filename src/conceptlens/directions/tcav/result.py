"""The answer to "does my model use this concept?"."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.errors import position
from conceptlens.core.result import ScoreResult
from conceptlens.core.text import listed
from conceptlens.directions.concepts import Concepts

ALPHA = 0.05
_NAMED_IN_SUMMARY = 3

TESTS = {
    "permutation": "a permutation test against CAVs refitted to shuffled labels",
    "random_splits": "a weaker test, against random directions or CAVs of the random examples",
    "one_sample_t": "the TCAV paper's t-test against a score of 0.5, which is miscalibrated",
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
        null: ``(C, L, shuffles)``, the mean sensitivity of each meaningless CAV.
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

    @property
    def scores(self) -> np.ndarray:
        """``(C, L)``: the TCAV score, which is the share of inputs with a positive sensitivity."""
        return np.asarray((self.sensitivities > 0).mean(axis=-1))

    @property
    def score_intervals(self) -> np.ndarray:
        """``(C, L, 2)``: Wilson's 95% interval on each score, over inputs, for the fitted CAV."""
        from scipy.stats import binomtest

        count, positive = self.sensitivities.shape[-1], (self.sensitivities > 0).sum(axis=-1)
        ends = {k: binomtest(k, count).proportion_ci(method="wilson") for k in np.unique(positive)}
        return np.array([[ends[k] for k in row] for row in positive])

    @property
    def effects(self) -> np.ndarray:
        """``(C, L)``: the mean sensitivity, in standard deviations of its null distribution."""
        return np.asarray(self.sensitivities.mean(axis=-1) / self.null.std(axis=-1))

    @property
    def null_effects(self) -> np.ndarray:
        """``(C, L, shuffles)``: the null distribution on the scale of ``effects``."""
        return np.asarray(self.null / self.null.std(axis=-1, keepdims=True))

    @property
    def significant(self) -> np.ndarray:
        """``(C, L)``: whether the q-value is at most 0.05."""
        return self.q_values <= ALPHA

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
        ``accuracy``, and the score's interval as ``score_low`` and ``score_high``.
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
            }
        )

    def summary(self) -> str:
        effects = np.where(self.significant, self.effects, 0)
        strengths = np.abs(effects).max(axis=1)
        found = [row for row in np.argsort(-strengths, kind="stable") if strengths[row] > 0]
        if not found:
            which = f"“{self.names[0]}” has no" if len(self.names) == 1 else "No concept has a"
            return f"{which} significant effect on {self.subject}."
        row, *others = found
        column = int(np.abs(effects[row]).argmax())
        verb = "raises" if effects[row, column] > 0 else "lowers"
        finding = (
            f"“{self.names[row]}” {verb} {self.subject}: its effect at {self.layers[column]} is "
            f"{abs(effects[row, column]):.1f} standard deviations from chance "
            f"(q = {self.q_values[row, column]:.2g})."
        )
        if not others:
            return finding + (" No other concept is significant." * (len(self.names) > 1))
        peaks = np.abs(effects).argmax(axis=1)
        named = [
            f"“{self.names[k]}” ({effects[k, peaks[k]]:+.1f} at {self.layers[peaks[k]]})"
            for k in others
        ]
        return f"{finding} Weaker but also significant: {listed(named, limit=_NAMED_IN_SUMMARY)}."
