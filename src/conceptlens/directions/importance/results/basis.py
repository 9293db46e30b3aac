"""The result of ``basis_decomposition``."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from conceptlens.core.result import ScoreResult
from conceptlens.core.text import listed
from conceptlens.directions.standard_errors import MOST_NAMED

# A judgement: a concept that adds under a hundredth of all contributions is not called present.
_NEGLIGIBLE_PART = 0.01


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
        return listed(named, limit=MOST_NAMED) if named else ""
