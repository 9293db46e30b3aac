"""Labelled texts, as lists of strings."""

from functools import cached_property

import numpy as np

from conceptlens.auditing.labelled import Labelled
from conceptlens.network.tokens import accepted, cut_to_fit

# A text has room for a phrase if this many tokens are free: about the longest phrase's worth,
_ROOM_IN_TOKENS = 64
# or, for a model of short texts, this share of its limit.
_ROOM_AS_A_SHARE = 1 / 4


class LabelledTexts(Labelled):
    """A model with a tokenizer takes only so many tokens, and an edit may add some."""

    @cached_property
    def texts(self) -> tuple[str, ...]:
        return tuple(self.take(np.arange(len(self.classes))))

    @cached_property
    def _has_room(self) -> np.ndarray:
        bundle = self.network.bundle
        if bundle.tokenizer is None:
            return np.ones(len(self.classes), dtype=bool)
        tokenized = bundle.tokenizer(list(self.texts), verbose=False)["input_ids"]
        tokens = np.array([len(each) for each in tokenized])
        # The limit matters only if a text comes near it, and twice the longest is never near.
        limit = accepted(bundle, 2 * int(tokens.max()))
        return np.asarray(tokens <= limit - min(int(_ROOM_AS_A_SHARE * limit), _ROOM_IN_TOKENS))

    def _accepted(self, edited: list[str]) -> list[str]:
        bundle = self.network.bundle
        return edited if bundle.tokenizer is None else cut_to_fit(bundle, edited)
