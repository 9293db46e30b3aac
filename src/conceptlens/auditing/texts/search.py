"""The concepts of each class of texts: words and fixed phrases that go with it."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from conceptlens.auditing.candidates import Candidate, Search
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import OtherClasses
from conceptlens.core.errors import ConceptLensError
from conceptlens.edits.base import EDITED
from conceptlens.edits.kinds.delete import Delete, words_of
from conceptlens.edits.kinds.insert import Insert
from conceptlens.edits.trial import paired_trial
from conceptlens.inputs.masking.words import Span
from conceptlens.layers.naming import LayerSpec

# These three set the cost: a class takes at most 10 × (2 × 48 + 32) passes.
_TRIED = 10  # Concepts of a class that the model is run on: twice as many as are kept.
_ADDITIONS = 48  # Texts of other classes that each is added to.
_DELETIONS = 32  # Texts of the class that each is deleted from.
# The words that are grouped into those concepts. A signature alone may take ten.
_GROUPED = 100
# A word in fewer of a class's texts is no pattern.
_FEWEST = 3
# In characters, as long as a text's preview. Of a longer phrase, only the words are kept.
_LONGEST_PHRASE = 200
# Two words are one concept if this share of the texts with either has both. It is under 1 since a
# phrase's words also occur alone.
_TOGETHER = 0.8
# A control's words come from this many of the commonest, which are mostly function words.
_COMMON = 30
# A text holds a concept if it has more than half of its words.
_CUT_OFF = 0.51


class TextSearch(Search):
    """Counts which texts hold each word, and weighs a word by deleting it."""

    def __init__(self, data: Labelled, layer: LayerSpec | None) -> None:
        super().__init__(data, layer)
        counter = CountVectorizer(
            analyzer=lambda text: [word for word, _ in words_of(text)], binary=True
        )
        try:
            self._holds = counter.fit_transform(data.texts).tocsc()
        except ValueError as error:
            raise ConceptLensError("The texts contain no words. Check the inputs.") from error
        self._words = counter.get_feature_names_out()
        self._by_text = self._holds.tocsr()
        self._totals = np.diff(self._holds.indptr)
        is_alphabetic = np.array([word.isalpha() for word in self._words])
        by_total = np.argsort(-self._totals, kind="stable")
        self._commonest = by_total[is_alphabetic[by_total]][:_COMMON]
        self._runner = data.runner()
        self.outputs = self._runner(data.examples)

    def candidates(self, target: int) -> list[Candidate]:
        is_own = self._data.classes == target
        own = self._by_text[np.flatnonzero(is_own)]
        # Only these words can matter, so a class costs the same however many others there are.
        known = np.union1d(own.indices, self._commonest)
        counts = np.bincount(np.searchsorted(known, own.indices), minlength=len(known))
        inside = counts / is_own.sum()
        outside = (self._totals[known] - counts) / (~is_own).sum()
        share = (inside + outside) / 2
        # The difference of two proportions in units of their spread, as in a z-test.
        excess = (inside - outside) / np.sqrt(share * (1 - share) + 1e-9)
        words = self._words[known]
        # Of the commoner words, those that are spread most evenly over the classes.
        common = [k for k in np.argsort(-share, kind="stable") if words[k].isalpha()][:_COMMON]
        neutral = [words[k] for k in sorted(common, key=lambda k: abs(excess[k]))] or ["the"]
        others = OtherClasses.drawn(self._data, self._runner, self.outputs, target, _ADDITIONS)
        order = np.argsort(-excess, kind="stable")
        ranked = known[order[(excess[order] > 0) & (counts[order] >= _FEWEST)]]
        groups = islice(self._phrases(ranked[:_GROUPED]), _TRIED)
        return [self._tried(group, strengths, neutral, others) for group, strengths in groups]

    def _phrases(self, ranked: np.ndarray) -> Iterator[tuple[set[str], np.ndarray]]:
        """Words that nearly always come together are one concept. With each, who holds it."""
        holds = self._holds[:, ranked]
        totals = self._totals[ranked]
        left = np.ones(len(ranked), dtype=bool)
        for k, both in enumerate((holds.T @ holds).toarray()):
            if left[k]:
                together = left & (both >= _TOGETHER * (totals + totals[k] - both))
                left &= ~together
                held = np.bincount(holds[:, together].indices, minlength=holds.shape[0])
                yield set(self._words[ranked[together]]), held / together.sum()

    def _tried(
        self, words: set[str], strengths: np.ndarray, neutral: list[str], others: OtherClasses
    ) -> Candidate:
        data = self._data
        is_own = data.classes == others.target
        holders = is_own & (strengths > 0.5)
        having_some = is_own & (strengths > 0)
        rows = data.drawn(_DELETIONS, "deletions", holders if holders.any() else having_some)
        texts = data.take(rows)
        delete = Delete(tuple(sorted(words)), filler=neutral[0])
        deleted = paired_trial(self._runner, delete, texts, plain=self.outputs[rows])
        drop = -deleted.effect(EDITED, others.target).mean
        importance = float(drop / others.gap * holders.sum() / is_own.sum())
        insert = _insertion(delete, texts, neutral)
        reliance = others.reliance_on(insert)
        names = (insert.words,)
        return Candidate("words", importance, insert, reliance, strengths, _CUT_OFF, names)


def _insertion(delete: Delete, texts: list[str], neutral: list[str]) -> Insert:
    """Puts the words that ``delete`` takes from ``texts`` into others, at their usual place."""
    spans = [delete.spans(text) for text in texts]
    phrase = _shared_phrase(texts, spans)
    if len(phrase) > _LONGEST_PHRASE:
        phrase = " ".join(delete.words)
    places = []
    for text, some in zip(texts, spans, strict=True):
        start, end = some[0][0], some[-1][1]
        places.append(start / max(len(text) - (end - start), 1))
    unrelated = [word for word in neutral if word not in delete.words]
    control = " ".join(unrelated[: len(phrase.split())])
    return Insert(phrase, control, float(np.median(places)))


def _shared_phrase(texts: list[str], spans: list[list[Span]]) -> str:
    """The words at ``spans`` as they are written, with what lies between only if most share it.

    The phrase is stored and shown, so it must not quote what belongs to one text alone.
    """
    pairs = list(zip(texts, spans, strict=True))
    stretches = Counter(text[some[0][0] : some[-1][1]] for text, some in pairs)
    stretch, count = stretches.most_common(1)[0]
    if count >= max(_FEWEST, len(texts) / 2):
        return stretch
    return Counter(_runs(text, some) for text, some in pairs).most_common(1)[0][0]


def _runs(text: str, spans: list[Span]) -> str:
    """Each different run of neighbouring ``spans``, with a space between runs."""
    runs = [spans[0]]
    for start, end in spans[1:]:
        if text[runs[-1][1] : start].strip():
            runs.append((start, end))
        else:
            runs[-1] = runs[-1][0], end
    return " ".join(dict.fromkeys(text[start:end] for start, end in runs))
