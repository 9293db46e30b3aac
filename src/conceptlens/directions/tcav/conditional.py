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

# A sketch keeps products to about 1/√columns of the rows' lengths, which is 4% here.
_SKETCH_COLUMNS = 512

# The numbers below are judgements, and none was derived.
# What is added to each variance before whitening, as a share of their mean.
_PENALTY = 0.2
# In standard errors. Holding fixed a concept with less effect than this would add only noise.
_LEAST_HELD_EFFECT = 2.0
# Each concept that is held fixed adds its error, so only the strongest are.
_MOST_HELD = 30
# In standard errors. It is stricter than a test at 5%, since every pair of sets is tried.
_CLEAR_OF_NOISE = 3.0
# Sets with a smaller cosine share under a sixth of their variance, which is not slopes a note.
_LEAST_OVERLAP = 0.4
# The share of distinct random examples, under which the data is taken to be discrete.
_LEAST_DISTINCT = 0.9
# Sets that do not vary at all leave no error to divide by. These floors keep the ratios finite.
_LEAST_RELATIVE_ERROR = 1e-6
_LEAST_EIGENVALUE = 1e-12


class SetSketches:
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
        width = min(_SKETCH_COLUMNS, rows.shape[1])
        start = 0
        total = self._signs.new_zeros(len(rows), width)
        for signs, chunk in column_chunks(self._signs, rows):
            chunk *= signs
            while chunk.shape[1]:
                part = chunk[:, : width - start]
                chunk = chunk[:, width - start :]
                total[:, start : start + part.shape[1]] += part
                start = (start + part.shape[1]) % width
        return total


def identities(digests: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """A number for each example of each set, shared where one example is in several.

    If the first set often repeats itself, equal examples are separate draws of discrete data.
    """
    is_shared = len(set(digests[0])) >= _LEAST_DISTINCT * len(digests[0])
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

    A ``contrast`` weighs the sets' gains y, and ``slopes`` are H_OO⁻¹·y_O, each over all k sets.
    """

    def __init__(self, sets: SetSketches, examples: Sequence[np.ndarray]) -> None:
        known = max(own.max() for own in examples) + 1
        self._examples = [*examples, known + np.arange(len(sets.points[-1]))]
        sizes = np.array([len(each) for each in sets.points])
        self._sizes = sizes
        self._count = known + sizes[-1]
        means = torch.stack([each.mean(dim=0) for each in sets.points[1:]])
        self._projections = [(each @ means.T).numpy(force=True) for each in sets.points]
        self._scores = sets.scores
        self._gains = np.array([each.mean() for each in sets.scores[1:]]) - sets.scores[0].mean()
        self._noise = sets.noise * (1 / sizes[1:] + 1 / sizes[0])
        weights = np.zeros((self._count, len(means)))
        lengths = np.zeros(self._count)
        for k, (own, points) in enumerate(zip(self._examples, sets.points, strict=True)):
            squares = points.square().sum(dim=1).numpy(force=True)
            # The random examples shaped P, which shrinks them by their leverage.
            lengths[own] = squares if k else squares / (1 - squares)
            weights[own] += self._share(np.eye(len(means)), k)
        self._products = (means @ means.T).numpy(force=True) - weights.T * lengths @ weights

    def conditional(self) -> tuple[np.ndarray, np.ndarray]:
        """Each concept's effect in standard errors, and its two-sided p-value.

        Detectors that respond to each other's concepts take away too much. So the others may
        explain an effect away, but never enlarge or reverse it. Nor may one take away more than its
        own examples add, since no other set should contain more of it than they do.
        """
        units = np.eye(len(self._gains))
        no_slopes = np.zeros(len(units))
        alone = np.array([self._standardised(unit, no_slopes) for unit in units[:-1]])
        strongest = np.argsort(-np.abs(alone), kind="stable")[:_MOST_HELD]
        effects = np.zeros_like(alone)
        for k, own in enumerate(alone):
            held = [j for j in strongest if j != k and abs(alone[j]) > _LEAST_HELD_EFFECT]
            adjusted = self._standardised(*self._adjustment(k, held))
            # The most that the others can take away is all that their own examples add.
            without_all = units[k] - units[held].T @ np.sign(own * alone[held])
            bound = self._standardised(without_all, no_slopes)
            sign = np.sign(own)
            effects[k] = sign * np.clip(max(sign * adjusted, sign * bound), 0, abs(own))
        freedom = np.minimum(self._sizes[1:-1], self._sizes[0]) - 1
        return effects, 2 * stats.t.sf(np.abs(effects), freedom)

    def overlaps(self) -> np.ndarray:
        """``(k, k)``: the cosine of two differences under P where it is clearly large, or 0."""
        own = np.diag(self._products)
        units = np.eye(len(self._gains))
        lengths = np.sqrt(np.where(own > _CLEAR_OF_NOISE * self._noise, own, np.inf))
        cosines = np.triu(self._products / lengths / lengths[:, None], 1).clip(-1, 1)
        cosines[np.abs(cosines) < _LEAST_OVERLAP] = 0
        for j, k in np.argwhere(cosines):
            error = self._error(units[j], units[k], scored=False)
            if abs(self._products[j, k]) < _CLEAR_OF_NOISE * error:
                cosines[j, k] = 0
        return np.asarray(cosines)

    def _adjustment(self, k: int, held: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The contrast that leaves what the concepts ``held`` do not explain, and their slopes."""
        contrast = np.zeros(len(self._gains))
        contrast[k] = 1
        slopes = np.zeros(len(self._gains))
        if held:
            values, axes = np.linalg.eigh(self._products[np.ix_(held, held)])
            # An unbiased H may have eigenvalues at or under 0, so its noise bounds them.
            least = axes.T**2 @ self._noise[held] + _LEAST_EIGENVALUE
            inverse = (axes / values.clip(min=least)) @ axes.T
            contrast[held] = -inverse @ self._products[held, k]
            slopes[held] = inverse @ self._gains[held]
        return contrast, slopes

    def _standardised(self, contrast: np.ndarray, slopes: np.ndarray) -> float:
        gain = float(contrast @ self._gains)
        if gain == 0:
            return 0.0
        least = _LEAST_RELATIVE_ERROR * float(np.abs(self._gains).max())
        return gain / max(self._error(contrast, slopes), least)

    def _error(self, contrast: np.ndarray, slopes: np.ndarray, *, scored: bool = True) -> float:
        """The standard error of contrast·(y − H·slopes), or without y."""
        influence = np.zeros(self._count)
        for k in [0, *np.flatnonzero((contrast != 0) | (slopes != 0)) + 1]:
            projections = self._projections[k]
            size = self._sizes[k]
            scores = self._scores[k] if scored else 0.0
            own = self._share(contrast, k) * (scores - projections @ slopes)
            own -= self._share(slopes, k) * (projections @ contrast)
            influence[self._examples[k]] += (own - own.mean()) * np.sqrt(size / max(size - 1, 1))
        return float(np.linalg.norm(influence))

    def _share(self, contrast: np.ndarray, k: int) -> np.ndarray:
        """The weight of one example of set k in a contrast of the differences."""
        return np.asarray((contrast[k - 1] if k else -contrast.sum(axis=0)) / self._sizes[k])
