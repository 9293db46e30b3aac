"""Labelled texts or pairs of texts, as lists."""

from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

import numpy as np

from conceptlens.auditing.findings import Previews
from conceptlens.auditing.labelled import Labelled
from conceptlens.edits.base import EDITED, Edit
from conceptlens.edits.terms import Text, sides_of
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch
from conceptlens.network.tokens import accepted, cut_to_fit, token_counts

# A text has room for a phrase if this many tokens are free: about the longest phrase's worth,
_ROOM_IN_TOKENS = 64
# or, for a model of short texts, this share of its limit.
_ROOM_AS_A_SHARE = 1 / 4
# In characters: a preview is about one line of a report, and starts this long before its edit.
_EXCERPT = 140
_LEAD_IN = 50


class LabelledTexts(Labelled):
    """A model with a tokenizer takes only so many tokens, and an edit may add some."""

    @cached_property
    def texts(self) -> tuple[Text, ...]:
        return tuple(self.take(np.arange(len(self.classes))))

    def may_hold(self, edit: Edit, target: int) -> np.ndarray:
        twins = zip(self.texts, edit.version(EDITED, self.texts), strict=True)
        return np.array([text != edited for text, edited in twins])

    def previews(self, inputs: list[Text], plain: list[Text]) -> Previews:
        """Each text around the first place at which it differs from its twin."""
        return tuple(
            " | ".join(map(_excerpt, sides_of(text), sides_of(twin)))
            for text, twin in zip(inputs, plain, strict=True)
        )

    def properties(self) -> dict[str, np.ndarray]:
        return {"length in characters": np.array([len("".join(sides_of(x))) for x in self.texts])}

    def copies(self, sets: Sequence[Examples]) -> np.ndarray:
        """Texts that differ only in case or spacing are duplicates."""
        texts = (sides_of(each[row]) for each in sets for row in range(len(each)))
        plain = ["\t".join(" ".join(side.casefold().split()) for side in sides) for sides in texts]
        numbers = {text: number for number, text in enumerate(plain)}
        return np.array([numbers[text] for text in plain])

    @cached_property
    def _has_room(self) -> np.ndarray:
        bundle = self.network.bundle
        if bundle.tokenizer is None:
            return np.ones(len(self.classes), dtype=bool)
        tokens = np.array(token_counts(bundle, self.texts))
        # The limit matters only if a text comes near it, and twice the longest is never near.
        limit = accepted(bundle, 2 * int(tokens.max()))
        return np.asarray(tokens <= limit - min(int(_ROOM_AS_A_SHARE * limit), _ROOM_IN_TOKENS))

    def _accepted(self, edited: list[Text]) -> Batch:
        bundle = self.network.bundle
        if bundle.tokenizer is not None:
            edited = cut_to_fit(bundle, edited)
        if isinstance(edited[0], str):
            return edited
        return tuple(list(side) for side in zip(*edited, strict=True))


def _excerpt(text: str, twin: str) -> str:
    differences = (k for k, (a, b) in enumerate(zip_longest(text, twin)) if a != b)
    place = next(differences, 0)
    start = max(min(place - _LEAD_IN, len(text) - _EXCERPT), 0)
    end = start + _EXCERPT
    line = " ".join(text[start:end].split())
    return f"{'…' if start else ''}{line}{'…' if end < len(text) else ''}"
