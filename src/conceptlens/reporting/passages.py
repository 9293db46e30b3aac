"""A text cut at its players' borders, or lit where a concept fires."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from conceptlens.inputs.views import TextView

Piece = tuple[str, int | None]

_CONTEXT = 40  # Characters on each side of a player, so that an excerpt takes a line or two.
_WORD_LEVELS = 4  # The style sheet has this many shades.
_MOST_WORDS = 40  # Of a lit passage, so that several fit on a card.


def blocks_of(
    view: TextView, headings: Sequence[tuple[int, str]], first_player: int
) -> list[tuple[str, list[Piece]]]:
    """The pieces between one heading's place and the next, numbered from ``first_player``."""
    starts, titles = zip(*(headings or [(0, "")]), strict=True)
    blocks = []
    for start, stop, title in zip(starts, [*starts[1:], len(view.text)], titles, strict=True):
        own = [k for k, span in enumerate(view.spans) if start <= span[0] < stop]
        pieces = _cut(
            replace(view, text=view.text[:stop].rstrip() if title else view.text), own, start
        )
        blocks.append((title, [(text, k if k is None else k + first_player) for text, k in pieces]))
    return blocks


def excerpt_of(view: TextView, players: Collection[int]) -> list[Piece]:
    """The text around ``players``, with long stretches between them left out."""
    pieces = _cut(view, players)
    context = _CONTEXT if len(players) <= 2 else _CONTEXT // 3
    return [
        (text, player)
        if player is not None
        else (_shortened(text, context, head=place > 0, tail=place < len(pieces) - 1), None)
        for place, (text, player) in enumerate(pieces)
    ]


def lit_words(words: tuple[str, ...], heat: np.ndarray) -> list[tuple[str, int]]:
    """Each word with a level from 0 to 4; of a long text, only those around the peak."""
    levels = np.rint(_WORD_LEVELS * np.nan_to_num(heat).clip(0, 1)).astype(int).tolist()
    start = max(min(int(np.argmax(heat)) - _MOST_WORDS // 2, len(words) - _MOST_WORDS), 0)
    shown = list(zip(words, levels, strict=True))[start : start + _MOST_WORDS]
    if start > 0:
        shown.insert(0, ("…", 0))
    if start + _MOST_WORDS < len(words):
        shown.append(("…", 0))
    return shown


def _cut(view: TextView, players: Collection[int], done: int = 0) -> list[Piece]:
    pieces: list[Piece] = []
    for player in sorted(players, key=view.spans.__getitem__):
        start, end = (max(edge, done) for edge in view.spans[player])
        pieces += [(view.text[done:start], None), (view.text[start:end], player)]
        done = end
    return [*pieces, (view.text[done:], None)]


def _shortened(text: str, context: int, *, head: bool, tail: bool) -> str:
    if len(text) <= context * (head + tail):
        return text
    start = text[:context].rsplit(" ", 1)[0] if head else ""
    end = text[-context:].split(" ", 1)[-1] if tail else ""
    return f"{start} … {end}"
