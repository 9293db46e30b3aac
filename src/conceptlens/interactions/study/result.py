"""The result of a study, and of comparing several."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import comb

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import Note, note_doubt, with_notes
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.games.transform import indices_of

FINAL = "final"
HISTOGRAM_BINS = 20  # Each is 5% of the largest dividend, the least share that is salient.
METRICS = (
    "mean",
    "variance",
    "stability",
    "consistency",
    "instability",
    "similarity",
    "adversarial",
)
# The metrics whose trend a summary gives, and what it calls them.
_TRENDS = {
    "stability": "stability",
    "consistency": "consistency",
    "adversarial": "sensitivity to attack",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Study(Result):
    """Metrics of a model's interactive concepts by order. In every array, axis 0 is the checkpoint.

    Attributes:
        checkpoints: the checkpoints' names; the last is ``"final"``.
        players: the players' names; empty if the samples have different players.
        by_order: ``(checkpoints, orders)`` for each metric; for ``"NAME spread"``, ``"NAME low"``,
            ``"NAME high"`` and ``"NAME left_out"``; and for the dividends' rounding ``"floor"``.
        by_concept: ``(checkpoints, 2ⁿ)`` for each metric, by bitmask.
        by_sample: ``(checkpoints, samples, orders)`` for ``"strength"``, the mean |I| without
            noise, and for ``"mean"``, ``"variance"``, ``"similarity"`` and ``"floor"``.
        histogram: the share of dividends in each of 20 equal bins, from 0 to the largest |I|.
        curve: |I| divided by the largest, in descending order, averaged over the samples.
        omitted: for each metric that was left out, the reason.
        noise: the standard deviation σ of the noise.
        tau: the baseline's τ, or None if the baseline is not a ``Tau``.
    """

    checkpoints: tuple[str, ...]
    players: tuple[str, ...]
    by_order: dict[str, np.ndarray]
    by_concept: dict[str, np.ndarray]
    by_sample: dict[str, np.ndarray]
    histogram: np.ndarray
    curve: np.ndarray
    omitted: dict[str, str]
    samples: int
    noise: float
    draws: int
    tau: float | None
    attack: str | None
    model: str
    score: str
    baseline: str
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def to_frame(self) -> pd.DataFrame:
        """One row per checkpoint and order, and one column per metric; NaN if it is omitted."""
        return self._frame({name: name for name in METRICS})

    def intervals(self) -> pd.DataFrame:
        """One row per metric, checkpoint and order.

        ``spread`` is the standard deviation over concepts, and ``low`` to ``high`` the 95%
        bootstrap interval over samples. ``left_out`` counts the concepts (for similarity, the
        samples) left out of ``value`` because they would divide by zero.
        """
        parts = ("spread", "low", "high", "left_out")
        frames = {
            name: self._frame({"value": name, **{part: f"{name} {part}" for part in parts}})
            for name in METRICS
            if name in self.by_order
        }
        return _joined(frames, "metric").astype({"left_out": int})

    def concept_frame(self, checkpoint: str = FINAL) -> pd.DataFrame:
        """One row per concept: ``players``, ``order`` and its own value of each metric."""
        check_choice("checkpoint", checkpoint, self.checkpoints)
        if not self.players:
            raise ConceptLensError(
                "The samples have different players, so they share no concept. Use to_frame()."
            )
        groups = [
            tuple(self.players[k] for k in indices_of(mask))
            for mask in range(1, 2 ** len(self.players))
        ]
        row = self.checkpoints.index(checkpoint)
        metrics = {
            name: self.by_concept[name][row, 1:] for name in METRICS if name in self.by_concept
        }
        return pd.DataFrame({"players": groups, "order": list(map(len, groups)), **metrics})

    def summary(self) -> str:
        trends = [self._trend(metric, title) for metric, title in _TRENDS.items()]
        found = "; ".join(filter(None, trends)) or self._trend("mean", "strength")
        return f"Over {self.samples:,} samples, {found or 'only one order has a value'}."

    def _trend(self, metric: str, title: str) -> str:
        """The final model's values at the lowest and highest order, or nothing without two."""
        if metric not in self.by_order:
            return ""
        values = self.by_order[metric][-1]
        defined = np.flatnonzero(np.isfinite(values))
        if len(defined) < 2:
            return ""
        start, end = (f"{values[k]:.2g} at order {k + 1}" for k in defined[[0, -1]])
        return f"{title} goes from {start} to {end}"

    def _shown_frame(self) -> pd.DataFrame:
        return _final_rows(self.to_frame())

    def _frame(self, columns: Mapping[str, str]) -> pd.DataFrame:
        count, orders = self.by_order["floor"].shape
        missing = np.full(count * orders, np.nan)
        return pd.DataFrame(
            {
                "checkpoint": np.repeat(self.checkpoints, orders),
                "order": np.tile(np.arange(1, orders + 1), count),
                **{name: self.by_order.get(key, missing).ravel() for name, key in columns.items()},
            }
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StudyComparison(Result):
    """The studies of several models, by name."""

    studies: dict[str, Study]
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def to_frame(self) -> pd.DataFrame:
        """The studies' tables joined into one, with a first column ``model``."""
        return _joined({name: study.to_frame() for name, study in self.studies.items()}, "model")

    def summary(self) -> str:
        shares = ", ".join(
            f"{_simple_share(study):.0%} in “{name}”" for name, study in self.studies.items()
        )
        each = " ".join(f"“{name}”: {study.summary()}" for name, study in self.studies.items())
        return f"Of the total strength, concepts of one or two players make up {shares}. {each}"

    def _shown_frame(self) -> pd.DataFrame:
        return _final_rows(self.to_frame()).sort_values("order", kind="stable")


@with_notes
def compare_studies(studies: Mapping[str, Study]) -> StudyComparison:
    """Set the studies of two or more models side by side.

    Examples:
        >>> models = {"sum": lambda x: x.sum(axis=1), "product": lambda x: x.prod(axis=1)}
        >>> inputs, labels = np.ones((2, 2)), [1, 1]
        >>> options = {"baseline": "zero", "noise": 0, "attack": None}
        >>> studies = {name: cl.study(f, inputs, labels, **options) for name, f in models.items()}
        >>> pairs = cl.compare_studies(studies).to_frame().query("order == 2")
        >>> pairs.set_index("model")["mean"].round(3).to_dict()  # A sum has no interaction.
        {'sum': 0.0, 'product': 1.0}
    """
    if (
        not isinstance(studies, Mapping)
        or len(studies) < 2
        or not all(isinstance(each, Study) for each in studies.values())
    ):
        raise ConceptLensError('Give two or more studies by name, as in {"small": a, "large": b}.')
    settings = ("samples", "players", "noise", "draws", "attack", "score", "baseline")
    differing = [name for name in settings if len({getattr(s, name) for s in studies.values()}) > 1]
    if differing:
        note_doubt(
            f"The studies differ in {', '.join(differing)}, so a difference in their results may "
            "not come from the models."
        )
    named = {str(name): study for name, study in studies.items()}
    return StudyComparison(studies=named)


def _simple_share(study: Study) -> float:
    strengths = np.nan_to_num(study.by_sample["strength"][-1])
    sizes = np.isfinite(study.by_sample["strength"][-1]).sum(axis=1, keepdims=True)
    totals = (strengths * comb(sizes, np.arange(1, strengths.shape[1] + 1))).sum(axis=0)
    return float(totals[:2].sum() / (totals.sum() or 1))


def _joined(frames: dict[str, pd.DataFrame], column: str) -> pd.DataFrame:
    return pd.concat(frames, names=[column]).reset_index(level=0).reset_index(drop=True)


def _final_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """The final model's metrics, without its similarity to itself."""
    final = frame[frame.checkpoint == FINAL].drop(columns=["checkpoint", "similarity"])
    return final.dropna(axis="columns", how="all")
