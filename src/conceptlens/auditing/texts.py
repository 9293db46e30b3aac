"""The concepts of each class of texts: words and fixed phrases that go with it."""

from collections.abc import Iterator

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from conceptlens.auditing.candidates import Candidate, strongest
from conceptlens.auditing.edits import Insert
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.trial import Hosts
from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.words import Span, Words

_TRIED, _HOSTS, _DELETIONS, _FEWEST, _LONGEST_PHRASE = 10, 48, 32, 3, 200
_TOGETHER = 0.8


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
        self.seen = data.run()

    def candidates(self, target: int) -> list[Candidate]:
        is_own = self._data.classes == target
        inside, outside = (
            np.asarray(self._holds[side].mean(axis=0))[0] for side in (is_own, ~is_own)
        )
        share = (inside + outside) / 2
        excess = (inside - outside) / np.sqrt(share * (1 - share) + 1e-9)
        # Of the commoner words, those that are spread most evenly over the classes.
        common = [k for k in np.argsort(-share, kind="stable") if self._words[k].isalpha()][:30]
        neutral = [self._words[k] for k in sorted(common, key=lambda k: abs(excess[k]))] or ["the"]
        hosts = Hosts.of(self._data, self.seen, target, _HOSTS)
        ranked = [
            k
            for k in np.argsort(-excess, kind="stable")
            if excess[k] > 0 and inside[k] * is_own.sum() >= _FEWEST
        ]
        groups = self._phrases(ranked[: 10 * _TRIED])
        return strongest(
            [
                self._tried(*group, neutral, hosts)
                for group, _ in zip(groups, range(_TRIED), strict=False)
            ]
        )

    def _phrases(self, ranked: list[int]) -> Iterator[tuple[set[str], np.ndarray]]:
        """Words that nearly always come together are one concept. With each, who holds it."""
        holds = self._holds[:, ranked].toarray().astype(bool).T
        left = np.ones(len(ranked), dtype=bool)
        for k, own in enumerate(holds):
            if left[k]:
                together = left & (
                    (holds & own).sum(axis=1) >= _TOGETHER * (holds | own).sum(axis=1)
                )
                left &= ~together
                yield (
                    {self._words[ranked[j]] for j in np.flatnonzero(together)},
                    holds[together].mean(axis=0),
                )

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
        stretches = [
            text[some[0][0] : some[-1][1]] for text, some in zip(texts, spans, strict=True)
        ]
        phrase = max(stretches, key=lambda each: (stretches.count(each), -len(each)))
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


def _without(text: str, spans: list[Span]) -> str:
    for start, end in reversed(spans):
        text = text[:start].rstrip(" ") + text[end:]
    return text.strip()
