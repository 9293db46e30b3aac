"""How a phrase is written in the texts that hold it, and where it stands in them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from conceptlens.auditing.texts.vocabulary import FEWEST
from conceptlens.edits.kinds.delete import Delete
from conceptlens.inputs.masking.words import Span

# In characters, about two lines of a report. Of a longer phrase, only the words are kept.
_LONGEST_PHRASE = 200


def as_written(terms: Sequence[str], texts: Sequence[str]) -> tuple[str, float]:
    """The phrase's usual spelling, and its usual place from 0 for the start to 1 for the end.

    It includes what lies between its terms only if most texts share that. The phrase is stored and
    shown, so it must not quote what belongs to one text alone.
    """
    delete = Delete((tuple(terms),))
    found = [(text, delete.spans(text)) for text in texts]
    if len(terms) == 1:  # A word that is repeated is still one word.
        found = [(text, spans[:1]) for text, spans in found]
    stretches = Counter(text[spans[0][0] : spans[-1][1]] for text, spans in found)
    phrase, count = stretches.most_common(1)[0]
    if count < max(FEWEST, len(texts) / 2):
        phrase = Counter(_runs(text, spans) for text, spans in found).most_common(1)[0][0]
    if len(phrase) > _LONGEST_PHRASE:
        phrase = " ".join(term for term in terms if "\t" not in term)
    places = [
        spans[0][0] / max(len(text) - (spans[-1][1] - spans[0][0]), 1) for text, spans in found
    ]
    return phrase, float(np.median(places))


def _runs(text: str, spans: list[Span]) -> str:
    """Each different run of neighbouring ``spans``, with a space between runs."""
    runs = [spans[0]]
    for start, end in spans[1:]:
        if text[runs[-1][1] : start].strip():
            runs.append((start, end))
        else:
            runs[-1] = runs[-1][0], end
    return " ".join(dict.fromkeys(text[start:end] for start, end in runs))
