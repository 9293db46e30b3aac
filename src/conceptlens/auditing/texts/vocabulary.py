"""Which texts hold each term, and which terms go with a class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from conceptlens.core.errors import ConceptLensError
from conceptlens.edits.terms import Text, sides_of, terms_of

# A term in fewer texts is no pattern.
FEWEST = 3
# Two terms are one phrase if this share of the texts with either has both. It is under 1 since a
# phrase's words also occur alone.
_TOGETHER = 0.8
# Two neighbours count only if they go with a class better than each does, by this much in z.
_PAIR_ADDS = 1.0
# A control's words come from this many of the commonest, which are mostly function words.
_COMMON = 30
_NEUTRAL = _COMMON // 3
# Among few words even those may go with a class, and a control that edits them would hide a real
# effect. Their correlation must be under this, which is conventionally a weak one.
_MOST_CORRELATION = 0.2


@dataclass(frozen=True, eq=False)
class Phrase:
    """Terms that nearly always come together on one ``side``, and the rows that have most."""

    terms: tuple[str, ...]
    side: int
    rows: np.ndarray


class Vocabulary:
    """The terms that recur. Those of a pair's two texts are counted apart."""

    def __init__(self, texts: Sequence[Text]) -> None:
        self.count = len(texts)
        counted = [_counted(side) for side in zip(*map(sides_of, texts), strict=True)]
        self._holds = sparse.hstack([holds for holds, _ in counted], format="csc")
        self._keys = [(side, term) for side, (_, terms) in enumerate(counted) for term in terms]
        self._columns = {key: column for column, key in enumerate(self._keys)}
        self._totals = np.diff(self._holds.indptr)
        pairs = [(k, side, term) for k, (side, term) in enumerate(self._keys) if "\t" in term]
        self._pairs = np.array([k for k, _, _ in pairs], dtype=int)
        parts = [self._columns.get((side, w), 0) for _, side, t in pairs for w in _parts(t)]
        self._parts = np.array(parts, dtype=int).reshape(-1, 2)
        by_total = np.argsort(-self._totals, kind="stable").tolist()
        self._commonest = [k for k in by_total if self._keys[k][1].isalpha()][:_COMMON]

    def as_phrases(self, word: str) -> list[Phrase]:
        """The word on each side on which it recurs."""
        columns = {side: self._columns.get((side, word)) for side in (0, 1)}
        return [
            Phrase((word,), side, self._holds[:, [column]].indices)
            for side, column in columns.items()
            if column is not None
        ]

    def association(self, values: np.ndarray) -> np.ndarray:
        """For each term, the z by which ``values`` are higher in the texts that have it."""
        variances = values.var() * self._totals * (1 - self._totals / self.count)
        return np.asarray(self._holds.T @ (values - values.mean()) / np.sqrt(variances + 1e-9))

    def neutral_words(self, values: np.ndarray) -> list[str]:
        """Of the commonest words, those that say least of ``values``."""
        association = np.abs(self.association(values))
        limit = _MOST_CORRELATION * np.sqrt(self.count)
        unrelated = (k for k in self._commonest if association[k] < limit)
        ranked = sorted(unrelated, key=lambda k: association[k])
        return list(dict.fromkeys(self._keys[k][1] for k in ranked))[:_NEUTRAL]

    def phrases(self, signals: Sequence[np.ndarray], count: int) -> Iterator[Phrase]:
        """From the ``count`` terms that go best with high values, of each signal in turn."""
        turns = zip_longest(*(self._ranked(each)[:count].tolist() for each in signals))
        columns = [k for k in dict.fromkeys(chain(*turns)) if k is not None][:count]
        holds = self._holds[:, columns]
        totals = self._totals[columns]
        sides = np.array([self._keys[k][0] for k in columns])
        left = np.ones(len(columns), dtype=bool)
        for k, both in enumerate((holds.T @ holds).toarray()):
            if left[k]:
                is_together = both >= _TOGETHER * (totals + totals[k] - both)
                members = np.flatnonzero(left & is_together & (sides == sides[k]))
                left[members] = False
                rows, held = np.unique(holds[:, members].indices, return_counts=True)
                terms = tuple(self._keys[columns[member]][1] for member in members)
                yield Phrase(terms, int(sides[k]), rows[held > len(terms) / 2])

    def _ranked(self, values: np.ndarray) -> np.ndarray:
        association = self.association(values)
        is_useful = association > 1e-6
        better_part = association[self._parts].max(axis=1, initial=0)
        is_useful[self._pairs] &= association[self._pairs] > better_part + _PAIR_ADDS
        useful = np.flatnonzero(is_useful)
        return useful[np.argsort(-association[useful], kind="stable")]


def _counted(texts: Sequence[str]) -> tuple[sparse.csc_matrix, list[str]]:
    counter = CountVectorizer(analyzer=lambda text: [t for t, _ in terms_of(text)], binary=True)
    try:
        holds = counter.fit_transform(texts).tocsc()
    except ValueError as error:
        raise ConceptLensError("The texts contain no words. Check the inputs.") from error
    recurs = np.diff(holds.indptr) >= FEWEST
    return holds[:, recurs], counter.get_feature_names_out()[recurs].tolist()


def _parts(pair: str) -> tuple[str, str]:
    first, _, second = pair.partition("\t")
    return first, second
