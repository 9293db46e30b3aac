"""The words, word pairs and markup of a text, as edits of texts match them."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from conceptlens.inputs.masking.words import Span, Words

Text = str | tuple[str, str]

# A tag, an entity or a placeholder in brackets. The length keeps "a < b and c > d" out.
MARKUP = re.compile(r"</?[A-Za-z][^<>]{0,40}>|&#?\w+;|\[/?[A-Za-z_]+\]")


def words_of(text: str) -> list[tuple[str, Span]]:
    """Each word, run of punctuation and piece of markup, casefolded, with its place."""
    spans: list[Span] = []
    start = 0
    for markup in MARKUP.finditer(text):
        spans += [*_spans_between(text, start, markup.start()), markup.span()]
        start = markup.end()
    spans += _spans_between(text, start, len(text))
    return [(text[start:end].casefold(), (start, end)) for start, end in spans]


def terms_of(text: str) -> list[tuple[str, Span]]:
    """The words, and then each two neighbours, with a tab between them."""
    words = words_of(text)
    pairs = [(f"{a}\t{b}", (start, end)) for (a, (start, _)), (b, (_, end)) in pairwise(words)]
    return words + pairs


def without(text: str, spans: Sequence[Span]) -> str:
    """The text less these places, which may overlap. Two words never run together."""
    for start, end in reversed(joined(spans)):
        before, after = text[:start], text[end:]
        if not after[:1].isalnum():
            before = before.rstrip(" ")
        text = before + after
    return text.strip() if spans else text


def joined(spans: Sequence[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def neutral_spans(text: str, neutral: Collection[str], count: int) -> list[Span]:
    """The first ``count`` places of any of the ``neutral`` words, which a control edits."""
    return [span for word, span in words_of(text) if word in neutral][:count]


def on_sides(
    texts: Sequence[Text], sides: Collection[int], edit: Callable[[str], str]
) -> list[Text]:
    """Edit each text, or these ``sides`` of each pair."""

    def edited(text: Text) -> Text:
        if isinstance(text, str):
            return edit(text)
        first, second = text
        return edit(first) if 0 in sides else first, edit(second) if 1 in sides else second

    return [edited(text) for text in texts]


def sides_of(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def _spans_between(text: str, start: int, end: int) -> list[Span]:
    return [(start + left, start + right) for left, right in Words()._spans(text[start:end])]
