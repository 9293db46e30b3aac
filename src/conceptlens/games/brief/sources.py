"""The scores that an explanation keeps, as a table or as a sample, ready to be refitted."""

from collections.abc import Iterator, Sequence

import numpy as np

from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.brief.shortener import Fit, Shortener
from conceptlens.games.choice.evidence import Evidence
from conceptlens.games.choice.selection import Selection
from conceptlens.games.choice.stability import REFITS, left_out_rows
from conceptlens.games.exact.fit import tabulate_concepts
from conceptlens.games.exact.table import Table
from conceptlens.games.sampled.estimate import Sampling
from conceptlens.games.sampled.masks import Masks
from conceptlens.games.terms import InteractiveConcept, concept_sum, r_squared
from conceptlens.games.transform import subset_sums

# The standard deviation of the noise on a player's presence. A convention, which the manual states.
_NOISE_ON_PLAYERS = 0.05


class TableShortener(Shortener):
    """From all 2ⁿ values."""

    def __init__(self, whole: Fit, interactions: Interactions) -> None:
        super().__init__(whole, interactions.players)
        self._dividends = interactions.dividends
        self._values = interactions.values

    def fidelity(self, concepts: Sequence[InteractiveConcept]) -> float:
        fitted = self._values[0] + tabulate_concepts(concepts, len(self._names))
        return r_squared(self._values, fitted)

    def additive_fidelity(self) -> float:
        """Over all masks the players are independent, and each slope is a Banzhaf value."""
        halves = (self._values.reshape(-1, 2, 1 << k) for k in range(len(self._names)))
        slopes = np.array([np.diff(each.mean(axis=(0, 2)))[0] for each in halves])
        return float(slopes @ slopes / 4 / self._values.var())

    def _evidence(self) -> Evidence:
        return Table(self._values - self._values[0], noise=0)

    def _disturbed(self, rng: np.random.Generator) -> Iterator[Evidence]:
        """Noise εₖ on each player multiplies I(S) by ∏(1 + εₖ) (Liu et al., Theorem 3).

        Each draw is used with both signs, so that so few favour no player.
        """
        draws = rng.normal(0, _NOISE_ON_PLAYERS, (REFITS // 2, len(self._names)))
        for noises in (*draws, *-draws):
            scale = np.ones(1)
            for noise in noises:
                scale = np.concatenate([scale, scale * (1 + noise)])
            values = subset_sums(self._dividends * scale)
            yield Table(values - values[0], noise=0)

    def _noise(self, selection: Selection) -> None:
        return None


class SampleShortener(Shortener):
    """From sampled masks. ``active`` are the columns of the sample that belong to ``names``."""

    def __init__(
        self, whole: Fit, names: Sequence[str], sampling: Sampling, active: np.ndarray
    ) -> None:
        super().__init__(whole, names)
        self._masks = sampling.coalitions[:, active]
        self._values = sampling.values
        # The first two masks are the full and the empty one, which every fit meets.
        self._fitted = np.flatnonzero(~sampling.held_out)[2:]
        self._tested = _uniform_tests(sampling, self._masks)

    def fidelity(self, concepts: Sequence[InteractiveConcept]) -> float:
        fitted = concept_sum(self._values[1], concepts, self._masks[self._tested])
        return r_squared(self._values[self._tested], fitted)

    def additive_fidelity(self) -> float:
        design = np.column_stack([np.ones(len(self._masks)), self._masks])
        slopes = np.linalg.lstsq(design[self._fitted], self._values[self._fitted])[0]
        return r_squared(self._values[self._tested], design[self._tested] @ slopes)

    def _evidence(self) -> Evidence:
        return self._masks_at(self._fitted)

    def _disturbed(self, rng: np.random.Generator) -> Iterator[Evidence]:
        for rows in left_out_rows(len(self._fitted), rng):
            yield self._masks_at(np.delete(self._fitted, rows))

    def _noise(self, selection: Selection) -> float:
        return selection.error / len(self._fitted)

    def _masks_at(self, rows: np.ndarray) -> Masks:
        full, empty = self._values[:2]
        return Masks(self._masks[rows], self._values[rows] - empty, full - empty)


def _uniform_tests(sampling: Sampling, masks: np.ndarray) -> np.ndarray:
    """The rows of the held-out masks that were drawn uniformly, if their scores set a scale."""
    held_out = np.flatnonzero(sampling.held_out)
    if sampling.uniform_tests:
        uniform = held_out[: sampling.uniform_tests]
    else:
        # A stored result may lack the count. Uniform masks keep half the players, give or take
        # two standard deviations.
        players = masks.shape[1]
        excess = np.abs(masks[held_out].sum(axis=1) - players / 2)
        uniform = held_out[excess <= max(np.sqrt(players), excess.min())]
    if np.ptp(sampling.values[uniform]) == 0:
        return np.append([0, 1], held_out)
    return uniform
