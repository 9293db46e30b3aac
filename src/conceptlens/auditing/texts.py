"""The concepts of each class of texts: words and fixed phrases that go with it."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from conceptlens.auditing.candidates import Candidate, strongest
from conceptlens.auditing.edits import Insert
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.trial import Hosts
from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.masking.words import Span, Words

_TRIED = 10  # Concepts of a class that the model is run on.
_HOSTS = 48  # Texts of other classes that each is added to.
_DELETIONS = 32  # Texts of the class that each is deleted from.
_FEWEST = 3  # A word in fewer of a class's texts is no pattern.
_LONGEST_PHRASE = 200  # In characters.
_TOGETHER = 0.8  # Two words are one concept if this share of the texts with either has both.
_COMMON = 30  # The commonest words, among which a control's are chosen.


class TextSearch:
    """Counts which texts hold each word, and weighs a word by deleting it.

    Attributes:
        seen: the model on all the inputs.
    """

    def __init__(self, data: Labelled) -> None:
        self._data, self._texts = data, data.take(np.arange(len(data.classes)))
        counter = CountVectorizer(analyzer=lambda text: [w for w, _ in _words(text)], binary=True)
        try:
            self._holds = counter.fit_transform(self._texts).tocsc()
        except ValueError as error:
            raise ConceptLensError("The texts contain no words. Check the inputs.") from error
        self._words = counter.get_feature_names_out()
        self._by_text = self._holds.tocsr()
        self._totals = np.diff(self._holds.indptr)
        is_alphabetic = np.array([word.isalpha() for word in self._words])
        by_total = np.argsort(-self._totals, kind="stable")
        self._commonest = by_total[is_alphabetic[by_total]][:_COMMON]
        self.seen = data.run()

    def candidates(self, target: int) -> list[Candidate]:
        is_own = self._data.classes == target
        own = self._by_text[np.flatnonzero(is_own)]
        # Only these words can matter, so a class costs the same however many others there are.
        known = np.union1d(own.indices, self._commonest)
        counts = np.bincount(np.searchsorted(known, own.indices), minlength=len(known))
        inside, outside = counts / is_own.sum(), (self._totals[known] - counts) / (~is_own).sum()
        share = (inside + outside) / 2
        excess = (inside - outside) / np.sqrt(share * (1 - share) + 1e-9)
        words = self._words[known]
        # Of the commoner words, those that are spread most evenly over the classes.
        common = [k for k in np.argsort(-share, kind="stable") if words[k].isalpha()][:_COMMON]
        neutral = [words[k] for k in sorted(common, key=lambda k: abs(excess[k]))] or ["the"]
        hosts = Hosts.of(self._data, self.seen, target, _HOSTS)
        order = np.argsort(-excess, kind="stable")
        ranked = known[order[(excess[order] > 0) & (counts[order] >= _FEWEST)]]
        groups = islice(self._phrases(ranked[: 10 * _TRIED]), _TRIED)
        return strongest([self._tried(*group, neutral, hosts) for group in groups])

    def _phrases(self, ranked: np.ndarray) -> Iterator[tuple[set[str], np.ndarray]]:
        """Words that nearly always come together are one concept. With each, who holds it."""
        holds, totals = self._holds[:, ranked], self._totals[ranked]
        left = np.ones(len(ranked), dtype=bool)
        for k, both in enumerate((holds.T @ holds).toarray()):
            if left[k]:
                together = left & (both >= _TOGETHER * (totals + totals[k] - both))
                left &= ~together
                held = np.bincount(holds[:, together].indices, minlength=holds.shape[0])
                yield set(self._words[ranked[together]]), held / together.sum()

    def _tried(
        self, words: set[str], strengths: np.ndarray, neutral: list[str], hosts: Hosts
    ) -> Candidate:
        data, is_own = self._data, self._data.classes == hosts.target
        holders = is_own & (strengths > 0.5)
        rows = data.drawn(
            holders if holders.any() else is_own & (strengths > 0), _DELETIONS, "deletions"
        )
        texts = data.take(rows)
        spans = [[span for word, span in _words(text) if word in words] for text in texts]
        shorter = [
            _without(text, some) or neutral[0] for text, some in zip(texts, spans, strict=True)
        ]
        drops = self.seen[rows].log_odds(hosts.target) - data.run(shorter).log_odds(hosts.target)
        phrase = _shared_phrase(texts, spans)
        phrase = phrase if len(phrase) <= _LONGEST_PHRASE else " ".join(sorted(words))
        places = [
            s[0][0] / max(len(t) - (s[-1][1] - s[0][0]), 1)
            for t, s in zip(texts, spans, strict=True)
        ]
        control = " ".join([each for each in neutral if each not in words][: len(phrase.split())])
        edit = Insert(phrase, control, float(np.median(places)))
        importance = float(drops.mean() / hosts.gap * holders.sum() / is_own.sum())
        return Candidate("words", importance, edit, hosts.tried(edit), strengths, 0.51, (phrase,))


def _words(text: str) -> list[tuple[str, Span]]:
    return [(text[start:end].casefold(), (start, end)) for start, end in Words()._spans(text)]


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


def _without(text: str, spans: list[Span]) -> str:
    for start, end in reversed(spans):
        text = text[:start].rstrip(" ") + text[end:]
    return text.strip()
