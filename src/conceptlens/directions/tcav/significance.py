"""Whether a concept's sensitivity is more than a random CAV would have."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator
from conceptlens.core.significance import DEFAULT_LEVEL
from conceptlens.directions.tcav import probes

# Counts that end in 9 give round p-values, as the true labelling counts as one more.
_SHUFFLES = 9_999
# A shuffle's cost grows with the examples, so beyond this many there are fewer.
_MANY_EXAMPLES = 5_000
_SHUFFLES_OF_MANY = 1_999
# The logistic and hinge probes iterate for each shuffle.
_ITERATIVE_SHUFFLES = 999
# With fewer, the least p-value is over 0.05.
FEWEST_SHUFFLES = 19
# 4 MB of float64 in a chunk, but enough shuffles to make a matrix product worth its while.
_LABELS_IN_A_CHUNK = 2**19
_FEWEST_IN_A_CHUNK = 16
# A shuffle that repeats the true labels must count, whichever way it was rounded in float32.
_TIE = 1e-7
# The usual three standard deviations, of the number of matches that chance would give.
_BEYOND_CHANCE = 3
# A t-test on two TCAV scores would have one degree of freedom.
_FEWEST_RANDOM_SETS = 3
_MOST_RANDOM_SETS = 50  # A bound on time: each set is factorised afresh.


def default_shuffles(method: str, negatives: int, tests: int) -> int:
    """At least so many that a lone finding among the ``tests`` can reach q = 0.05.

    Until that binds, the number does not depend on the other concepts, which then cannot move p.
    """
    if method in probes.ITERATIVE:
        usual = _ITERATIVE_SHUFFLES
    elif negatives > _MANY_EXAMPLES:
        usual = _SHUFFLES_OF_MANY
    else:
        usual = _SHUFFLES
    return max(usual, round(tests / DEFAULT_LEVEL))


class Shuffles:
    """Shuffled labellings. The last are kept, as layers and equally large concepts share them."""

    def __init__(self, count: int, seed: int) -> None:
        self.count = count
        self._seed = seed
        self._labels = b""
        self._packed: list[np.ndarray] = []

    def of(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Boolean chunks ``(s, N)``."""
        if labels.tobytes() == self._labels:
            for chunk in self._packed:
                yield np.unpackbits(chunk, axis=1, count=len(labels)).view(bool)
            return
        random = generator(self._seed, "shuffles")
        packed = []
        step = max(_FEWEST_IN_A_CHUNK, _LABELS_IN_A_CHUNK // len(labels))
        for start in range(0, self.count, step):
            chunk = random.permuted(np.tile(labels, (min(step, self.count - start), 1)), axis=1)
            packed.append(np.packbits(chunk, axis=1))
            yield chunk
        self._labels = labels.tobytes()
        self._packed = packed


def permutation_p_value(observed: float, null: np.ndarray) -> float:
    """Two-sided, and counting the observed labelling as one shuffle, so that it is never 0."""
    as_large = np.abs(null) >= abs(observed) * (1 - _TIE)
    return (1 + int(as_large.sum())) / (1 + len(null))


def outside_concept(concept: Sequence[int], pool: Sequence[int]) -> np.ndarray:
    """The positions in the pool that are left once the concept's own examples are taken out.

    An example under both labels would make the true labelling unlike its shuffles. But discrete
    data repeats itself by chance, and dropping such matches would invent a difference. So they
    go only when there are more than the pool's own repeats explain.
    """
    places = defaultdict(list)
    for index, digest in enumerate(pool):
        places[digest].append(index)
    chance = sum(len(each) for each in places.values() if len(each) > 1) / len(pool)
    matches = sum(digest in places for digest in concept)
    expected = len(concept) * chance
    keep = np.ones(len(pool), dtype=bool)
    if matches > expected + _BEYOND_CHANCE * np.sqrt(expected * (1 - chance)):
        for digest, copies in Counter(concept).items():
            keep[places[digest][:copies]] = False
    return np.flatnonzero(keep)


def random_sets(kept: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Disjoint sets of the pool for the t-tests, each as large as the concept."""
    count = min(len(kept) // size, _MOST_RANDOM_SETS)
    if count < _FEWEST_RANDOM_SETS:
        needed = _FEWEST_RANDOM_SETS * size
        raise ConceptLensError(
            f"A t-test needs three random sets as large as the concept, which is {needed:,} "
            f"examples, and there are {len(kept):,}. Give more, or use the permutation test."
        )
    return generator(seed, "random sets").permutation(kept)[: count * size].reshape(count, size)
