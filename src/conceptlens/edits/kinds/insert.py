"""Put words into texts."""

from collections.abc import Sequence
from dataclasses import dataclass

from conceptlens.edits.base import Edit
from conceptlens.edits.kinds.delete import DeletePhrases, words_of


@dataclass(frozen=True, eq=False)
class Insert(Edit):
    """Words put into a text. The control puts in words that go with no class.

    Attributes:
        place: where, from 0 for the start to 1 for the end.
    """

    words: str
    control: str
    place: float

    def __call__(self, inputs: Sequence[str]) -> tuple[list[str], list[str]]:
        """The texts with the concept, and with the control."""
        edited = [self._inserted(self.words, text) for text in inputs]
        control = [self._inserted(self.control, text) for text in inputs]
        return edited, control

    def inverse(self) -> DeletePhrases:
        phrase = frozenset(word for word, _ in words_of(self.words))
        return DeletePhrases(frozenset([phrase]))

    def _inserted(self, words: str, text: str) -> str:
        parts = text.split(" ")
        parts.insert(round(self.place * len(parts)), words)
        return " ".join(parts)
