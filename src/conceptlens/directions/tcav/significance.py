"""Whether a concept's sensitivity is more than a meaningless CAV would have."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import stats

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import Advance
from conceptlens.core.seeding import generator
from conceptlens.directions.tcav.probes import ITERATIVE, fit
from conceptlens.directions.tcav.span import Pool, Span

_LABELS_IN_A_CHUNK = 2**19
_MANY_EXAMPLES = 5_000
_MOST_RANDOM_SETS = 50


def default_shuffles(method: str, negatives: int) -> int:
    """With 9,999 shuffles a lone finding among 500 tests can still reach q = 0.05.

    The number never depends on the other concepts in a call, or their presence would move p.
    """
    if method in ITERATIVE:
        return 999
    return 9_999 if negatives <= _MANY_EXAMPLES else 1_999


class Shuffles:
    """Shuffled labellings. The last are kept, as layers and equally large concepts share them."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self._seed = count, seed
        self._labels = b""
        self._packed: list[np.ndarray] = []

    def of(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Boolean chunks ``(s, N)``."""
        if labels.tobytes() == self._labels:
            for chunk in self._packed:
                yield np.unpackbits(chunk, axis=1, count=len(labels)).view(bool)
            return
        random, packed = generator(self._seed, "shuffles"), []
        step = max(16, _LABELS_IN_A_CHUNK // len(labels))
        for start in range(0, self.count, step):
            chunk = random.permuted(np.tile(labels, (min(step, self.count - start), 1)), axis=1)
            packed.append(np.packbits(chunk, axis=1))
            yield chunk
        self._labels, self._packed = labels.tobytes(), packed


def shuffled_means(
    span: Span,
    labellings: Iterable[np.ndarray],
    mean_gradient: np.ndarray,
    *,
    method: str,
    advance: Advance,
) -> np.ndarray:
    """The mean sensitivity along the unit CAV of each labelling."""
    gradient = span.project(mean_gradient[None])[0]
    means = []
    for chunk in labellings:
        weights = fit(span, chunk, method)
        lengths = np.linalg.norm(weights, axis=1)
        means.append(weights @ gradient / np.where(lengths > 0, lengths, 1))
        advance(len(chunk))
    return np.concatenate(means)


def permutation_p_value(observed: float, null: np.ndarray) -> float:
    """Two-sided, and counting the observed labelling as one shuffle, so that it is never 0."""
    # A shuffle that repeats the true labels must count, whichever way it was rounded.
    as_large = np.abs(null) >= abs(observed) * (1 - 1e-7)
    return (1 + int(as_large.sum())) / (1 + len(null))


def outside_concept(concept: Sequence[bytes], pool: Sequence[bytes]) -> np.ndarray:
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
    if matches > expected + 3 * np.sqrt(expected * (1 - chance)):
        for digest, copies in Counter(concept).items():
            keep[places[digest][:copies]] = False
    return np.flatnonzero(keep)


def random_sets(kept: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Disjoint sets of the pool for the t-tests, each as large as the concept."""
    count = min(len(kept) // size, _MOST_RANDOM_SETS)
    if count < 3:
        raise ConceptLensError(
            f"A t-test needs three random sets as large as the concept, which is {3 * size:,} "
            f"examples, and there are {len(kept):,}. Give more, or use the permutation test."
        )
    return generator(seed, "random sets").permutation(kept)[: count * size].reshape(count, size)


def t_test_p_value(
    positives: np.ndarray,
    pool: Pool,
    sets: np.ndarray,
    gradients: np.ndarray,
    *,
    method: str,
    test: str,
) -> float:
    """The tests of Kim et al. (2018) and their code, on one TCAV score for each random set."""

    def score(rows: np.ndarray, negatives: np.ndarray) -> float:
        span = Span(rows, Pool(pool.rows[negatives]), np.arange(len(negatives)))
        labels = np.arange(len(span.coordinates)) < len(rows)
        return float((span.project(gradients) @ fit(span, labels[None], method)[0] > 0).mean())

    scores = [score(positives, negatives) for negatives in sets]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Saturated scores have no variance.
        if test == "one_sample_t":
            p_value = stats.ttest_1samp(scores, 0.5).pvalue
        else:
            chance = [score(pool.rows[sets[k - 1]], sets[k]) for k in range(len(sets))]
            p_value = stats.ttest_ind(scores, chance).pvalue
    return float(np.nan_to_num(p_value, nan=1.0))  # 0/0: the scores do not differ at all.
