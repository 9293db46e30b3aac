"""Exchange words for their counterparts, as “she” for “he”."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from conceptlens.edits.base import Edit
from conceptlens.edits.terms import Text, neutral_spans, on_sides, sides_of, words_of

_BOTH_SIDES = (0, 1)  # An exchange on one side alone would make a pair contradict itself.
# English has one word for "him" and "his" of a woman, and one for "her" and "hers" of a man. The
# form that stands alone comes before punctuation, or before one of these words.
_STANDS_ALONE = {("her", "his"): "him", ("his", "her"): "hers"}
_NO_NOUN_FOLLOWS = re.compile(
    r"\s*(?:$|[.,;:!?)]|(?:a|an|the|to|and|as|at|by|for|from|in|into|on|that|up|with)\b)"
)


@dataclass(frozen=True, eq=False)
class Exchange(Edit):
    """Keeps each word's capitals. The control exchanges as many words that go with no class.

    Attributes:
        counterparts: dictionaries from casefolded words to what replaces them. Each text always
            gets the same one.
        neutral: the words that the control exchanges among themselves.
    """

    counterparts: tuple[dict[str, str], ...]
    neutral: tuple[str, ...]

    def __call__(self, inputs: Sequence[Text]) -> tuple[list[Text], list[Text]]:
        edited = [self._exchanged(text) for text in inputs]
        return edited, on_sides(inputs, _BOTH_SIDES, self._with_neutral_exchanged)

    def _exchanged(self, text: Text) -> Text:
        checksum = zlib.crc32("".join(sides_of(text)).encode(errors="replace"))
        table = self.counterparts[checksum % len(self.counterparts)]
        return on_sides([text], _BOTH_SIDES, lambda side: _replaced(side, table))[0]

    def _with_neutral_exchanged(self, text: str) -> str:
        count = sum(word in self.counterparts[0] for word, _ in words_of(text))
        for start, end in reversed(neutral_spans(text, self.neutral, count)):
            other = self.neutral[self.neutral.index(text[start:end].casefold()) - 1]
            text = text[:start] + _written_like(text[start:end], other) + text[end:]
        return text


def _replaced(text: str, table: dict[str, str]) -> str:
    for word, (start, end) in reversed(words_of(text)):
        if word in table:
            other = table[word]
            if _NO_NOUN_FOLLOWS.match(text, end):
                other = _STANDS_ALONE.get((word, other), other)
            text = text[:start] + _written_like(text[start:end], other) + text[end:]
    return text


def _written_like(original: str, word: str) -> str:
    if original.isupper() and len(original) > 1:
        return word.upper()
    return word.capitalize() if original[0].isupper() else word
