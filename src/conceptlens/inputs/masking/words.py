"""How a text is divided into players."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import sentencex

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.text import character_class

Span = tuple[int, int]

# Over each ``character_class``: a word with its inner apostrophes and hyphens, a clitic such
# as 's, a run of punctuation, or any other character with its marks and joined characters.
_WORD = re.compile(r"[wd][wdmj]*(?:(?:['-]|(?<=d)\.(?=d))[wd][wdmj]*)*|['.p-]+m*|[^ ](?:m|j[^ ]?)*")
_CLITIC = re.compile(r"(?<!\S)['’](?=(?:s|re|ve|ll|d|m|em)\b)", re.IGNORECASE)
# Punctuation that ends a word although the player goes on, but not that inside a number.
_JOINT = re.compile(r"['’.,;:!?)\"-](?!\d)")
_PHRASE_ENDS = frozenset(".,;:!?…。、，；：！？؟،।")


@dataclass(frozen=True)
class Words:
    """Each word, and each run of punctuation. In a script without spaces, each token.

    Examples:
        >>> def model(texts):
        ...     return [float("not" in text and "bad" in text) for text in texts]
        >>> e = cl.explain(model, "It's not bad!", players=cl.Words())
        >>> e.players, [concept.name for concept in e.concepts]
        (("It's", 'not', 'bad', '!'), ['not AND bad'])
    """

    def _spans(self, text: str) -> list[Span]:
        """Each player's ``(start, end)`` in ``text``."""
        classes = [character_class(character) for character in text]
        for clitic in _CLITIC.finditer(text):
            classes[clitic.start()] = "w"
        return [match.span() for match in _WORD.finditer("".join(classes))]


@dataclass(frozen=True)
class Phrases:
    """Runs of words that are masked together.

    Args:
        phrases: a list of phrases in the text's order, which leaves every other word a player of
            its own. Or a number: the most words in a phrase, which also ends at punctuation.

    Examples:
        >>> def model(texts):
        ...     return [float("New York" in text) for text in texts]
        >>> cl.explain(model, "I love New York", players=cl.Phrases(["New York"])).players
        ('I', 'love', 'New York')
        >>> cl.explain(model, "I love New York", players=cl.Phrases(2)).players
        ('I love', 'New York')
    """

    phrases: Sequence[str] | int = 4

    def _spans(self, text: str) -> list[Span]:
        """Each player's ``(start, end)`` in ``text``."""
        words = Words()._spans(text)
        if isinstance(self.phrases, Sequence):
            named = [self.phrases] if isinstance(self.phrases, str) else self.phrases
            return _with_phrases(text, words, named)
        most, length = check_count("phrases", self.phrases), 0
        spans: list[Span] = []
        for start, end in words:
            closes = text[start] in _PHRASE_ENDS
            if spans and (closes or 0 < length < most):
                spans[-1], length = (spans[-1][0], end), length + 1
            else:
                spans, length = [*spans, (start, end)], 1
            length = 0 if closes else length
        return spans


@dataclass(frozen=True)
class Sentences:
    """Each sentence, found by sentencex. A masked one is deleted, unless a baseline is given.

    Args:
        language: the text's ISO language code. It decides which abbreviations do not end a
            sentence.

    Examples:
        >>> def model(texts):
        ...     return [float("late" in text) for text in texts]
        >>> e = cl.explain(model, "Dr. Lee was late. The food was good.", players=cl.Sentences())
        >>> e.players, [concept.name for concept in e.concepts]
        (('Dr. Lee was late.', 'The food was good.'), ['Dr. Lee was late.'])
    """

    language: str = "en"

    def _spans(self, text: str) -> list[Span]:
        """Each player's ``(start, end)`` in ``text``."""
        spans, end = [], 0
        for sentence in filter(None, map(str.strip, sentencex.segment(self.language, text))):
            start = text.index(sentence, end)
            spans.append((start, end := start + len(sentence)))
        return spans


Division = Words | Phrases | Sentences


def merge_spans(spans: Sequence[Span], joints: Sequence[Span]) -> list[Span]:
    """Join the consecutive ``spans`` that one of ``joints`` overlaps."""
    joined = {place for start, end in joints for place in range(start + 1, end)}
    merged: list[Span] = []
    for start, end in spans:
        if merged and start in joined and merged[-1][1] in joined:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return merged


def _with_phrases(text: str, words: list[Span], phrases: Sequence[str]) -> list[Span]:
    ends, position = {end for _, end in words}, 0
    found: list[Span] = []
    for phrase in map(str.strip, phrases):
        places = [k for k, _ in words if k >= position and text.startswith(phrase, k)]
        whole = [k for k in places if k + len(phrase) in ends]
        # Failing that, "New York" is also in "New York's" and "New York-based".
        joined = (k for k in places if _JOINT.match(text, k + len(phrase)))
        start = whole[0] if whole else next(joined, None)
        if start is None or not phrase:
            raise ConceptLensError(
                f"The phrase {phrase!r} is not in the "
                f"text{' after the previous phrase' if found else ''}. Give whole words as they "
                "are written, in the text's order."
            )
        position = start + len(phrase)
        found.append((start, position))
    return merge_spans(words, found)
