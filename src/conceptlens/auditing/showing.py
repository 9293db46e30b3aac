"""The previews and names by which a person judges a concept."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conceptlens.auditing.candidates import Show
from conceptlens.auditing.findings import Finding, Previews
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.naming import Namer, words_for
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import listed
from conceptlens.edits.base import CONTROL, EDITED, Edit

_LEADING_EXAMPLES = 8
_MINOR_EXAMPLES = 4
_EDITS_SHOWN = 4  # The inputs on which an edit is shown, and from which a concept is named.
_NAMED = 6  # Concepts for which a name is sought. Each costs eight passes of the namer.


def illustrated(data: Labelled, found: Finding, show: Show, is_leading: bool) -> Finding:
    """With examples, and for a leading concept also with its edit and that edit's control."""
    own = found.holders[data.classes[found.holders] == found.target]
    # From the strongest down to the cut-off, so that a reader sees whether that is too low.
    rows = _evenly(own if len(own) else found.holders, _LEADING_EXAMPLES)
    if not is_leading:
        rows = rows[:_MINOR_EXAMPLES]
    found = replace(found, examples=show(rows.astype(int)) if len(rows) else ())
    if not is_leading:
        return found
    assert found.rows is not None
    edited, controls = edit_previews(data, found.edit, found.rows)
    return replace(found, edited=edited, controls=controls)


def edit_previews(data: Labelled, edit: Edit, rows: np.ndarray) -> tuple[Previews, Previews]:
    """A few of a trial's inputs as it had them: edited, and with the control."""
    plain = data.take(rows)
    versions = dict(zip(edit.names, data.edit_for(edit, rows)(plain), strict=True))
    shown = _evenly(np.arange(len(rows)), _EDITS_SHOWN).tolist()

    def some_of(inputs: Any) -> list[Any]:
        return [getattr(inputs, "iloc", inputs)[k] for k in shown]

    def previews(name: str) -> Previews:
        if name not in versions:
            return ()
        return data.previews(some_of(versions[name]), some_of(plain))

    return previews(EDITED), previews(CONTROL)


def named(
    data: Labelled, ranked: Sequence[Finding], namer: Namer, words: Sequence[str] | None
) -> dict[str, Finding]:
    """The first concepts, with their names. A frame is its own name."""
    finished = {}
    for found in [each for each in ranked if each.kind != "frame"][:_NAMED]:
        rows = data.drawn_to_edit(_EDITS_SHOWN, "shown", data.classes != found.target)
        close_up = data.edit_for(found.addition, rows).close_up(data.take(rows))
        names = namer.names(data.network.bundle, close_up, words or words_for(found.kind))
        finished[found.concept] = replace(found, names=names)
    unnamed = [each.concept for each in finished.values() if not each.names]
    if unnamed:
        note_assumption(
            f"No name in the vocabulary fits {listed(unnamed)}. Judge by the examples, or give "
            "names of your own as vocabulary= (--vocabulary)."
        )
    return finished


def _evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), count)).astype(int)]
