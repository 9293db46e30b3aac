"""Chance for a direction that comes without examples: directions drawn evenly from the sphere.

Training turns the gradient towards the axes along which the examples vary most, and a ridge CAV of
shuffled labels turns away from them. So in a narrow trained layer such CAVs move the score less
than plain noise does. In a wide layer they move it more, since noise misses the examples' span.
Neither null serves for the other, so a direction meets the one that it resembles.
"""

import numpy as np

from conceptlens.core.seeding import generator

# A judgement: how often plain noise may be mistaken for a CAV, and so meet the other null.
_MISTAKEN = 0.01
_DRAWS = 999  # About ten of them then lie beyond that quantile.
_NEGLECTED = 0.1  # Axes with less than this much of an even share count as equally unused.


def noise_sensitivities(length: float, width: int, count: int, seed: int) -> np.ndarray:
    """``(count,)``: the products of a gradient of this length with random unit directions."""
    random = generator(seed, "noise directions")
    along = random.standard_normal(count)
    return np.asarray(length * along / np.sqrt(along**2 + _squares(random, width - 1, count)))


def resemble_cavs(directions: np.ndarray, cavs: np.ndarray, width: int, seed: int) -> np.ndarray:
    """Whether each direction favours the axes that the CAVs favour, more than 99% of noise does.

    Both are coordinates along r of the layer's axes: ``(k, r)`` of unit vectors, and ``(s, r)``.
    """
    shares = (cavs**2).mean(axis=0)
    favour = np.log1p(shares / (_NEGLECTED * shares.sum() / width))
    random = generator(seed, "noise axes")
    noise = random.standard_normal((_DRAWS, len(shares))) ** 2
    lengths = noise.sum(axis=1) + _squares(random, width - len(shares), _DRAWS)
    threshold = np.quantile(noise @ favour / lengths, 1 - _MISTAKEN)
    return np.asarray(directions**2 @ favour > threshold)


def _squares(random: np.random.Generator, axes: int, count: int) -> np.ndarray:
    """The squared lengths of standard normal vectors, which may have no axes at all."""
    return random.gamma(axes / 2, 2, count)
