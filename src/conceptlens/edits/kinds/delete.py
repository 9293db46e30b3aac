"""Take words out of texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from conceptlens.edits.base import Edit
from conceptlens.edits.terms import (
    Text,
    joined,
    neutral_spans,
    on_sides,
    terms_of,
    without,
    words_of,
)
from conceptlens.inputs.masking.words import Span

_FILLER = "the"  # Stands for a text of which nothing is left, which some models refuse.


@dataclass(frozen=True, eq=False)
class Delete(Edit):
    """Deletes a phrase from the texts that have more than half of its terms, in any case.

    Other texts stay whole, so that “sent from my phone” does not cost every text its “my”. The
    control deletes as many words that go with no class.

    Attributes:
        phrases: each one's terms, as ``terms_of`` gives them.
        neutral: the words that the control may delete.
        sides: which texts of a pair are edited.
    """

    phrases: tuple[tuple[str, ...], ...]
    neutral: tuple[str, ...] = ()
    sides: tuple[int, ...] = (0,)

    def __call__(self, inputs: Sequence[Text]) -> tuple[list[Text], list[Text]]:
        edited = on_sides(inputs, self.sides, self._without_phrases)
        control = on_sides(inputs, self.sides, self._without_neutral)
        return edited, control

    def spans(self, text: str) -> list[Span]:
        """Where the text has the phrases."""
        terms = terms_of(text)
        present = {term for term, _ in terms}
        held = [each for each in self.phrases if len(present.intersection(each)) > len(each) / 2]
        wanted = set().union(*held)
        return joined([span for term, span in terms if term in wanted])

    def _without_phrases(self, text: str) -> str:
        return _shortened(text, self.spans(text))

    def _without_neutral(self, text: str) -> str:
        return _shortened(text, neutral_spans(text, self.neutral, len(self.spans(text))))


def deletion_between(without: Sequence[str], with_it: Sequence[str]) -> Delete | None:
    """Deletes what each text of ``with_it`` adds to its twin, if the twins differ only by that."""
    phrases = set()
    for pair in zip(without, with_it, strict=True):
        before, after = (Counter(word for word, _ in words_of(text)) for text in pair)
        if before - after:
            return None
        if after - before:
            phrases.add(tuple(sorted(after - before)))
    return Delete(tuple(sorted(phrases))) if phrases else None


def _shortened(text: str, spans: list[Span]) -> str:
    return (without(text, spans) or _FILLER) if spans else text
