"""Take words out of texts."""

from collections.abc import Sequence
from dataclasses import dataclass

from conceptlens.edits.base import EDITED, Edit
from conceptlens.inputs.masking.words import Span, Words


@dataclass(frozen=True, eq=False)
class Delete(Edit):
    """Deletes whole words, in any case. It has no control.

    Attributes:
        words: casefolded.
        filler: stands for a text of which nothing is left.
    """

    words: tuple[str, ...]
    filler: str

    names = (EDITED,)

    def __call__(self, inputs: Sequence[str]) -> tuple[list[str]]:
        return ([self._without(text) or self.filler for text in inputs],)

    def spans(self, text: str) -> list[Span]:
        """Where the text has the words."""
        return [span for word, span in words_of(text) if word in self.words]

    def _without(self, text: str) -> str:
        for start, end in reversed(self.spans(text)):
            text = text[:start].rstrip(" ") + text[end:]
        return text.strip()


def words_of(text: str) -> list[tuple[str, Span]]:
    """Each word, casefolded, with its place."""
    return [(text[start:end].casefold(), (start, end)) for start, end in Words()._spans(text)]
