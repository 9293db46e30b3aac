"""Take words out of texts."""

from collections import Counter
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


@dataclass(frozen=True, eq=False)
class DeletePhrases(Edit):
    """Deletes a phrase's words from the texts that have more than half of them.

    Other texts stay whole, so that “sent from my phone” does not cost every text its “my”.

    Attributes:
        phrases: the casefolded words of each.
    """

    phrases: frozenset[frozenset[str]]

    names = (EDITED,)

    def __call__(self, inputs: Sequence[str]) -> tuple[list[str]]:
        return ([self._without(text) for text in inputs],)

    def _without(self, text: str) -> str:
        present = {word for word, _ in words_of(text)}
        held = [each for each in self.phrases if len(each & present) > len(each) / 2]
        if not held:
            return text
        delete = Delete(tuple(frozenset().union(*held)), filler="the")
        return str(delete.version(EDITED, [text])[0])


def deletion_between(without: Sequence[str], with_it: Sequence[str]) -> DeletePhrases | None:
    """Deletes what each text of ``with_it`` adds to its twin, if the twins differ only by that."""
    phrases = set()
    for pair in zip(without, with_it, strict=True):
        before, after = (Counter(word for word, _ in words_of(text)) for text in pair)
        if before - after:
            return None
        if after - before:
            phrases.add(frozenset(after - before))
    return DeletePhrases(frozenset(phrases)) if phrases else None


def words_of(text: str) -> list[tuple[str, Span]]:
    """Each word, casefolded, with its place."""
    return [(text[start:end].casefold(), (start, end)) for start, end in Words()._spans(text)]
