"""The parts of an explanation's page that only chats, pairs and captioned images have."""

from typing import Any

import numpy as np

from conceptlens.inputs.views import ImageTextView, TextView, View
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.reporting import passages
from conceptlens.reporting.figures import strongest
from conceptlens.reporting.style import heat_classes

# Of the table between two sides, chosen by eye to fit a card.
_ROWS = 12
_COLUMNS = 14
_SETS = 3  # Of each kind.


def text_of(view: View | None) -> TextView | None:
    """The text in a view."""
    text = view.text if isinstance(view, ImageTextView) else view
    return text if isinstance(text, TextView) else None


def passage_of(result: Explanation) -> list[tuple[str, list[passages.Piece]]] | None:
    """Each message or side of the text, with its heading. Its players are the game's last."""
    text = text_of(result.view)
    if text is None:
        return None
    sides = () if text.border is None else ((0, "first text"), (text.border, "second text"))
    return passages.blocks_of(text, text.roles or sides, len(result.players) - len(text.spans))


def between_sides(result: Explanation) -> dict[str, Any] | None:
    """The Shapley interaction index between the players of one side and those of the other."""
    text = text_of(result.view)
    if text is None or not result.concepts:
        return None
    is_caption = isinstance(result.view, ImageTextView)
    first = len(result.players) - len(text.spans) if is_caption else text._first_side
    if not first or first == len(result.players):
        return None
    matrix = result._pair_matrix()[:first, first:]
    rows = sorted(strongest(np.abs(matrix).max(axis=1), _ROWS))
    columns = sorted(strongest(np.abs(matrix).max(axis=0), _COLUMNS))
    return {
        "values": matrix.tolist(),
        "heat": heat_classes(matrix.ravel(), matrix.shape),
        "peak": float(np.abs(matrix).max()),
        "first": first,
        "rows": rows,
        "columns": columns,
        "is_cut": (len(rows), len(columns)) != matrix.shape,
        "best": matrix.argmax(axis=0).tolist(),
    }


def sets_of(result: Explanation) -> dict[str, tuple[list[list[str]], int]] | None:
    """The smallest sufficient and necessary sets by their players' names, with their numbers."""
    if not result._has_sets:
        return None
    found = {"sufficient": result.sufficient(), "necessary": result.necessary()}
    return {
        kind: ([[result.players[k] for k in each] for each in sets[:_SETS]], len(sets))
        for kind, sets in found.items()
    }


def answer_of(result: Explanation) -> dict[str, Any] | None:
    """What answer.js adds up for the words that the reader picks."""
    answer = result.answer
    if answer is None:
        return None
    return {
        "players": result.players,
        "logProbabilities": answer.log_probabilities.tolist(),
        "effects": answer.effects.round(4).tolist(),
        "pairs": None if answer.pairs is None else answer.pairs.astype(float).round(4).tolist(),
    }
