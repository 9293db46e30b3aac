"""The answer to "in what different ways can an input enter this class?"."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from conceptlens.core.result import ScoreResult
from conceptlens.core.text import listed

# The largest mean gap between requested and reached probability that counts as following.
# It is a judgement: less than one of the four steps of a trajectory.
FOLLOWS = 0.15
SAME = 0.5  # An overlap above this is nearer to one edit than to two.
REALISTIC = 0.5  # Below this, most edited inputs are unlike any real one.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dissection(ScoreResult):
    """Counterfactual trajectories into one class, and their measures on held-out inputs.

    Shapes use n held-out inputs from outside the class, K concepts and S steps. Step 0 is the
    input itself, and no measure counts it.

    Attributes:
        rows: ``(n,)``, the positions of those inputs among all that were given.
        requested: ``(n, S)``, the probabilities asked for.
        reached: ``(n, K, S)``, the probabilities that the model gave.
        trajectories: ``(k, K, S, ...)``, as the model takes them, for the first k of ``rows``.
        pictures: ``(m, K, S, h, w, 3)``, the first few as uint8 images; None for vectors.
        features: the names of a vector's entries.
        changes: ``(K, ...)``, the mean edit at the last step, in standard deviations.
        influence: ``(K,)``, the correlation between the requested and the reached probability.
        uncorrected_error: ``(K,)``, the ``error`` of the generator alone, before each step's
            length is corrected against the model.
        distinctness: ``(K,)``, how often a fresh classifier names the concept from its edit.
        overlap: ``(K,)``, the mean |cosine| of edit × gradient with the most similar concept's.
        realism: ``(K,)``, the share of generated inputs that are as near to a training input as
            95% of real held-out ones are.
        detectability: the accuracy of a fresh classifier of real against generated inputs.
        reverse_error: ``(K,)``, the generator's own error when it leads inputs out of the class.
        instability: ``(K,)``, how far slight noise on an input moves the probability reached.
        substitutability: the balanced accuracy, on real inputs, of a classifier that was trained
            on generated ones.
    """

    names: tuple[str, ...]
    rows: np.ndarray
    requested: np.ndarray
    reached: np.ndarray
    trajectories: np.ndarray
    pictures: np.ndarray | None
    features: tuple[str, ...]
    changes: np.ndarray
    influence: np.ndarray
    uncorrected_error: np.ndarray
    distinctness: np.ndarray
    overlap: np.ndarray
    realism: np.ndarray
    detectability: float
    inputs: int
    training_steps: int
    method: str = "autoencoder"
    reverse_error: np.ndarray | None = None
    instability: np.ndarray | None = None
    substitutability: float | None = None

    @property
    def error(self) -> np.ndarray:
        """``(K,)``: the mean absolute gap between requested and reached probability."""
        return np.asarray(np.abs(self.reached - self.requested[:, None])[..., 1:].mean((0, 2)))

    def to_frame(self) -> pd.DataFrame:
        """One row per concept, with its measures."""
        measures = ("influence", "error", "distinctness", "overlap", "realism")
        return pd.DataFrame({"concept": self.names} | {key: getattr(self, key) for key in measures})

    def summary(self) -> str:
        following = int((self.error <= FOLLOWS).sum())
        count = len(self.names)
        noun = "trajectory" if count == 1 else "trajectories"
        verb = "moves" if following == 1 else "move"
        finding = (
            f"{following} of {count} {noun} {verb} {self.subject} as requested. "
            f"On {len(self.rows):,} held-out inputs, it misses the requested probability by "
            f"{self.error.mean():.2f} on average."
        )
        if self.method == "autoencoder":
            alone = f"{self.uncorrected_error.mean():.2f}"
            finding += f" That is after a correction: the generator alone misses it by {alone}."
        names = np.array(self.names)
        unreal, alike = names[self.realism < REALISTIC], names[self.overlap > SAME]
        if len(unreal):
            finding += f" Most edits of {listed(unreal.tolist())} are unlike any real input."
        if len(alike):
            return f"{finding} To the model, {listed(alike.tolist())} are much the same edit."
        if count == 1:
            return finding
        return (
            f"{finding} A fresh classifier tells the concepts apart in "
            f"{self.distinctness.mean():.0%} of edits, where chance is {1 / count:.0%}."
        )
