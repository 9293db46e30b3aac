"""How a text is divided into players.

ICU finds the boundaries of words and emoji, by Unicode's rules (UAX #29) and its dictionaries of
Chinese, Japanese, Thai, Lao, Khmer and Burmese. What is added here is which of its segments make
one player.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import sentencex
from icu4py.breakers import CharacterBreaker, WordBreaker

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.text import is_spaced_letter, is_unspaced

Span = tuple[int, int]

_LOCALE = "en"  # The dictionaries are chosen by script, whatever the locale.
# Unicode keeps these inside a word, which would hide both words of "good.But" and the name in
# "Iraq's". The point in a number stays.
_INNER_PUNCTUATION = re.compile(r"[:;_'’‘]|\.(?!\d)|(?<!\d)\.")
_HYPHENS_AND_APOSTROPHES = frozenset("-_'’")
# Over the letters of ``_role``: a word with its inner hyphens and apostrophes, a run of
# punctuation, or any other segment.
_PLAYER = re.compile(r"w(?:-?w)*|[-p]+|o")
# Tokenized corpora write "it 's".
_CLITIC = re.compile(r"(?<!\S)['’](?=(?:s|re|ve|ll|d|m|em)\b)", re.IGNORECASE)
# Punctuation that ends a word although the player goes on, but not that inside a number.
_JOINT = re.compile(r"['’.,;:!?)\"-](?!\d)")
# sentencex never ends a sentence between two quotation marks or brackets. So it is not shown those
# of emoticons, nor single marks, which may be apostrophes, nor double ones that quote nothing.
_QUOTATION_OR_FALSE_MARK = re.compile(
    r"""(?P<quotation>(?<![\w"])"(?=\S)[^"\n]*(?<=\S)")|"|(?<!\w)['‘’]|['‘’](?!\w)"""
    r"|[:;=]['-]?[()\[\]]+(?!\w)|(?<!\S)[()]+-?[:;](?!\S)"
)
_PHRASE_ENDS = frozenset(".,;:!?…。、，；：！？؟،।")


@dataclass(frozen=True)
class Words:
    """Each word, each emoji, and each run of punctuation.

    In a script without spaces, such as Chinese or Thai, a dictionary finds the words.

    Examples:
        >>> def model(texts):
        ...     return [float("not" in text and "bad" in text) for text in texts]
        >>> e = cl.explain(model, "It's not bad!", players=cl.Words())
        >>> e.players, [concept.name for concept in e.concepts]
        (("It's", 'not', 'bad', '!'), ['not AND bad'])
    """

    def _spans(self, text: str) -> list[Span]:
        """Each player's ``(start, end)`` in ``text``."""
        bounds = _word_boundaries(text)
        roles = "".join(_role(text, start) for start in bounds[:-1])
        return [(bounds[each.start()], bounds[each.end()]) for each in _PLAYER.finditer(roles)]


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
        most = check_count("phrases", self.phrases)
        spans: list[Span] = []
        length = 0  # Of the phrase that is still open, in words.
        for start, end in words:
            closes = text[start] in _PHRASE_ENDS
            if spans and (closes or 0 < length < most):
                spans[-1] = (spans[-1][0], end)
                length += 1
            else:
                spans.append((start, end))
                length = 1
            if closes:
                length = 0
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
        plain = _QUOTATION_OR_FALSE_MARK.sub(
            lambda mark: mark["quotation"] or " " * len(mark[0]), text
        )
        starts = []
        end = 0
        for sentence in filter(None, map(str.strip, sentencex.segment(self.language, plain))):
            start = plain.index(sentence, end)
            before = text[end:start]  # A mark that touches the sentence opens it.
            opening = re.search(r"(?<=\s)\S*\Z", before)
            starts.append(start - len(opening[0]) if opening else start)
            end = start + len(sentence)
        bounds = [len(text) - len(text.lstrip()), *starts[1:], len(text)]
        spans = [(start, start + len(text[start:end].rstrip())) for start, end in pairwise(bounds)]
        return [(start, end) for start, end in spans if start < end]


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


def find_words(text: str, words: Collection[str]) -> list[Span]:
    """Where any of ``words`` stands whole in ``text``. The earlier and longer comes first."""
    present = sorted((word for word in words if word in text), key=len, reverse=True)
    if not present:
        return []
    bounds = _word_boundaries(text)
    ends = set(bounds)
    found: list[Span] = []
    for start in bounds:
        if found and start < found[-1][1]:
            continue
        for word in present:
            if text.startswith(word, start) and start + len(word) in ends:
                found.append((start, start + len(word)))
                break
    return found


def _word_boundaries(text: str) -> list[int]:
    """Every place at which a word, a space or a sign starts, and the text's end."""
    # "!" never lies inside a word. "?" replaces a lone surrogate, which ICU cannot take.
    plain = _INNER_PUNCTUATION.sub("!", text).encode(errors="replace").decode()
    return _boundaries(WordBreaker(plain, _LOCALE), 0)


def _boundaries(segments: Iterable[str], start: int) -> list[int]:
    """ICU's own offsets count UTF-16 units, and not Python's characters."""
    return list(accumulate(map(len, segments), initial=start))


def _role(text: str, start: int) -> str:
    """Of the segment at ``start``: a space, w for a word, - or p for punctuation, o for others."""
    first = text[start]
    if first.isspace():
        return " "
    if is_spaced_letter(first) or _CLITIC.match(text, start):
        return "w"
    if first in _HYPHENS_AND_APOSTROPHES:
        return "-"
    return "p" if unicodedata.category(first).startswith("P") else "o"


def _with_phrases(text: str, words: list[Span], phrases: Sequence[str]) -> list[Span]:
    # Without spaces, the user's word may end inside the dictionary's.
    cuts = {
        place
        for start, end in words
        if is_unspaced(text[start])
        for place in _boundaries(CharacterBreaker(text[start:end], _LOCALE), start)[1:-1]
    }
    starts = sorted(cuts.union(start for start, _ in words))
    ends = cuts.union(end for _, end in words)
    position = 0
    found: list[Span] = []
    for phrase in map(str.strip, phrases):
        places = [k for k in starts if k >= position and text.startswith(phrase, k)]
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
    used = sorted(cuts.intersection(place for span in found for place in span))
    pieces = [
        piece
        for start, end in words
        for piece in pairwise([start, *(place for place in used if start < place < end), end])
    ]
    return merge_spans(pieces, found)
