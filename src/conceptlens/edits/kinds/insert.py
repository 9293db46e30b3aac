"""Put words into texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from conceptlens.edits.base import Edit
from conceptlens.edits.kinds.delete import Delete
from conceptlens.edits.terms import Text, on_sides, words_of


@dataclass(frozen=True, eq=False)
class Insert(Edit):
    """Words put into a text. The control puts in words that go with no class.

    Attributes:
        place: where, from 0 for the start to 1 for the end.
        sides: which texts of a pair are edited.
    """

    words: str
    control: str
    place: float
    sides: tuple[int, ...] = (0,)

    def __call__(self, inputs: Sequence[Text]) -> tuple[list[Text], list[Text]]:
        """The texts with the concept, and with the control."""
        edited = on_sides(inputs, self.sides, partial(self._inserted, self.words))
        control = on_sides(inputs, self.sides, partial(self._inserted, self.control))
        return edited, control

    def inverse(self) -> Delete:
        phrase = tuple(dict.fromkeys(word for word, _ in words_of(self.words)))
        return Delete((phrase,), sides=self.sides)

    def _inserted(self, words: str, text: str) -> str:
        parts = text.split(" ")
        parts.insert(round(self.place * len(parts)), words)
        return " ".join(parts)
