"""Each concept's effect with the others held fixed, and how far concepts overlap.

Let dₖ be the mean activation of set k less that of the random examples, and yₖ = ḡ·dₖ the score
that this adds under the inputs' mean gradient. With P the regularised inverse covariance of the
random examples, Pdⱼ detects concept j, and Hₖⱼ = dₖᵀPdⱼ says how much of it set k has. What the
other concepts O leave of yₖ is yₖ − HₖO·H_OO⁻¹·y_O. H leaves out each example's product with
itself, so it is unbiased. Standard errors come from each example's influence on both H and y.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from conceptlens.core.seeding import generator
from conceptlens.directions.tcav.span import column_chunks, mean_row, products

_SKETCH = 512
_PENALTY = 0.2
_MATTERS = 2.0
_MOST_HELD = 30
_CLEAR = 3.0
_OVERLAP = 0.4
_DISTINCT = 0.9


class Sets:
    """What is kept of each set at one layer: a few whitened columns, and the linearised score.

    The random examples come first. ``add`` each concept, and then the inputs.
    """

    def __init__(self, random: Tensor, gradients: Tensor, seed: int) -> None:
        self._gradient = mean_row(gradients)[None]
        signs = generator(seed, "sketch").choice([-1.0, 1.0], (1, random.shape[1]))
        self._signs = torch.as_tensor(signs, device=random.device)
        rows = self._sketch(random)
        self._origin = rows.mean(dim=0)
        rows -= self._origin
        spectrum, axes = torch.linalg.eigh(rows.T @ rows)
        # Without the penalty, the axes that barely vary would count as much as the concepts.
        penalty = spectrum.sum() * max(_PENALTY / len(spectrum), 1 / len(rows))
        softened = spectrum.clamp(min=0) + penalty.where(penalty > 0, 1)
        self._whitening = axes / softened.sqrt()
        self.noise = float((spectrum / softened).norm()) * 2**0.5 / len(rows)
        self.points = [rows @ self._whitening]
        self.scores = [products(random, self._gradient)[:, 0]]

    def add(self, rows: Tensor) -> None:
        self.points.append((self._sketch(rows) - self._origin) @ self._whitening)
        self.scores.append(products(rows, self._gradient)[:, 0])

    def _sketch(self, rows: Tensor) -> Tensor:
        """Columns summed with random signs, which nearly keeps the products between rows."""
        width, start = min(_SKETCH, rows.shape[1]), 0
        total = self._signs.new_zeros(len(rows), width)
        for signs, chunk in column_chunks(self._signs, rows):
            chunk *= signs
            while chunk.shape[1]:
                part, chunk = chunk[:, : width - start], chunk[:, width - start :]
                total[:, start : start + part.shape[1]] += part
                start = (start + part.shape[1]) % width
        return total


def identities(digests: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """A number for each example of each set, shared where one example is in several.

    If the first set often repeats itself, equal examples are separate draws of discrete data.
    """
    is_shared = len(set(digests[0])) >= _DISTINCT * len(digests[0])
    numbers: dict[tuple[int, int], int] = {}
    copies: Counter[int] = Counter()
    found = []
    for own in digests:
        if is_shared:
            copies.clear()
        keys = []
        for digest in own:
            copies[digest] += 1
            keys.append(numbers.setdefault((digest, copies[digest]), len(numbers)))
        found.append(np.array(keys))
    return found


class Comparison:
    """Of the k sets after the random examples, the last being the inputs.

    Args:
        examples: the ``identities`` of every set but the inputs.
    """

    def __init__(self, sets: Sets, examples: Sequence[np.ndarray]) -> None:
        known = max(own.max() for own in examples) + 1
        self._examples = [*examples, known + np.arange(len(sets.points[-1]))]
        self._sizes = sizes = np.array([len(each) for each in sets.points])
        self._count = known + sizes[-1]
        means = torch.stack([each.mean(dim=0) for each in sets.points[1:]])
        self._readings = [(each @ means.T).numpy(force=True) for each in sets.points]
        self._scores = sets.scores
        self._gains = np.array([each.mean() for each in sets.scores[1:]]) - sets.scores[0].mean()
        self._noise = sets.noise * (1 / sizes[1:] + 1 / sizes[0])
        weights, lengths = np.zeros((self._count, len(means))), np.zeros(self._count)
        for k, (own, points) in enumerate(zip(self._examples, sets.points, strict=True)):
            squares = points.square().sum(dim=1).numpy(force=True)
            # The random examples shaped P, which shrinks them by their leverage.
            lengths[own] = squares if k else squares / (1 - squares)
            weights[own] += self._share(np.eye(len(means)), k)
        self._holdings = (means @ means.T).numpy(force=True) - weights.T * lengths @ weights

    def conditional(self) -> tuple[np.ndarray, np.ndarray]:
        """Each concept's effect in standard errors, and its two-sided p-value.

        Detectors that respond to each other's concepts take away too much. So the others may
        explain an effect away, but never enlarge or reverse it. Nor may one take away more than its
        own examples add, since no other set should contain more of it than they do.
        """
        units = np.eye(len(self._gains))
        alone = np.array([self._standardised(unit, 0 * unit) for unit in units[:-1]])
        order = np.argsort(-np.abs(alone), kind="stable")[:_MOST_HELD]
        effects = np.zeros_like(alone)
        for k, own in enumerate(alone):
            mixture, worth = units[k].copy(), np.zeros(len(units))
            if held := [j for j in order if j != k and abs(alone[j]) > _MATTERS]:
                values, axes = np.linalg.eigh(self._holdings[np.ix_(held, held)])
                inverse = axes / values.clip(min=axes.T**2 @ self._noise[held] + 1e-12) @ axes.T
                mixture[held] = -inverse @ self._holdings[held, k]
                worth[held] = inverse @ self._gains[held]
            utmost = units[k] - units[held].T @ np.sign(own * alone[held])
            left = self._standardised(mixture, worth), self._standardised(utmost, 0 * worth)
            effects[k] = np.sign(own) * np.clip(max(np.sign(own) * np.array(left)), 0, abs(own))
        freedom = np.minimum(self._sizes[1:-1], self._sizes[0]) - 1
        return effects, 2 * stats.t.sf(np.abs(effects), freedom)

    def overlaps(self) -> np.ndarray:
        """``(k, k)``: the cosine of two differences under P where it is clearly large, or 0."""
        own, units = np.diag(self._holdings), np.eye(len(self._gains))
        lengths = np.sqrt(np.where(own > _CLEAR * self._noise, own, np.inf))
        cosines = np.triu(self._holdings / lengths / lengths[:, None], 1).clip(-1, 1)
        cosines[np.abs(cosines) < _OVERLAP] = 0
        for j, k in np.argwhere(cosines):
            if abs(self._holdings[j, k]) < _CLEAR * self._error(units[j], units[k], scored=False):
                cosines[j, k] = 0
        return np.asarray(cosines)

    def _standardised(self, mixture: np.ndarray, worth: np.ndarray) -> float:
        gain = float(mixture @ self._gains)
        # Sets that do not vary at all leave no error to divide by.
        return gain and gain / max(self._error(mixture, worth), 1e-6 * np.abs(self._gains).max())

    def _error(self, mixture: np.ndarray, worth: np.ndarray, *, scored: bool = True) -> float:
        """The standard error of mixture·(y − H·worth), or without y."""
        influence = np.zeros(self._count)
        for k in [0, *np.flatnonzero((mixture != 0) | (worth != 0)) + 1]:
            readings, size = self._readings[k], self._sizes[k]
            own = self._share(mixture, k) * (scored * self._scores[k] - readings @ worth)
            own -= self._share(worth, k) * (readings @ mixture)
            influence[self._examples[k]] += (own - own.mean()) * np.sqrt(size / max(size - 1, 1))
        return float(np.linalg.norm(influence))

    def _share(self, mixture: np.ndarray, k: int) -> np.ndarray:
        """The weight of one example of set k in a mixture of the differences."""
        return np.asarray((mixture[k - 1] if k else -mixture.sum(axis=0)) / self._sizes[k])
