"""Put one word in place of another."""

from collections.abc import Sequence
from functools import partial

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import listed, unique_names
from conceptlens.edits.base import Edit
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.masking.words import find_words
from conceptlens.network.batches import Batch, leaves, map_leaves


class WordSwap(Edit):
    """Sets a concept by replacing whole words. A capital that the text had stays.

    Attributes:
        values: the words that stand for each value of the concept, by its name.
    """

    def __init__(self, swap: Sequence[str | Sequence[str]]) -> None:
        groups = [[each] if isinstance(each, str) else list(each) for each in swap]
        groups = [[word.strip() for word in group] for group in groups]
        if isinstance(swap, str) or len(groups) < 2 or not all(all(group) for group in groups):
            raise ConceptLensError('swap needs at least two words, as in ["France", "Iraq"].')
        if len({len(group) for group in groups}) > 1:
            raise ConceptLensError(
                "Each list in swap needs the same number of words, as in "
                '[["he", "his"], ["she", "her"]].'
            )
        self.values = {"/".join(group): group for group in groups}
        self._places: dict[str, set[int]] = {}
        for group in groups:
            for place, word in enumerate(group):
                self._places.setdefault(word, set()).add(place)
        # A word in lower case also matches at the start of a sentence; "US" never matches "us".
        self._spelt = {_capitalised(word): word for word in self._places}
        self._spelt |= {word: word for word in self._places}
        # Only grammar could tell whether "her" becomes "his" or "him".
        self._ambiguous = {
            word
            for word, places in self._places.items()
            if any(len({group[place] for place in places}) > 1 for group in groups)
        }

    @property
    def names(self) -> Sequence[str]:
        return unique_names(self.values)

    def __call__(self, inputs: Batch) -> list[Batch]:
        return [map_leaves(partial(self._with, words), inputs) for words in self.values.values()]

    def holders(self, examples: Examples) -> list[int]:
        """The examples that contain one of the words. The others would only dilute the effect."""
        texts = [leaves(examples[k]) for k in range(len(examples))]
        if not all(isinstance(side, str) for side in texts[0]):
            raise ConceptLensError(
                "swap replaces words, and the inputs are not texts. Give intervene=."
            )
        rows = [k for k, sides in enumerate(texts) if any(map(self._found_in, sides))]
        if len(rows) < len(texts):
            note_assumption(
                f"{len(texts) - len(rows):,} inputs contain none of the words and were left out."
            )
        clear = [k for k in rows if not any(map(self._is_ambiguous, texts[k]))]
        if len(clear) < len(rows):
            words = listed([f"“{word}”" for word in sorted(self._ambiguous)])
            note_assumption(
                f"{len(rows) - len(clear):,} inputs were left out because swap gives several "
                f"counterparts for {words}. To use them, edit them with intervene=."
            )
        if len(clear) < 2:
            raise ConceptLensError(
                f"Only {len(clear)} of the inputs contain one of the words to swap, and no "
                "ambiguous one. Give at least 2 that do, such as a sentence with "
                f"“{next(iter(self._places))}”."
            )
        return clear

    def _with(self, words: list[str], texts: list[str]) -> list[str]:
        return [self._replaced(text, words) for text in texts]

    def _replaced(self, text: str, words: list[str]) -> str:
        for start, end in reversed(find_words(text, self._spelt)):
            given = self._spelt[text[start:end]]
            word = words[min(self._places[given])]
            if given != text[start:end]:
                word = _capitalised(word)
            text = text[:start] + word + text[end:]
        return text

    def _found_in(self, text: str) -> list[str]:
        """The words of ``swap`` that the text holds."""
        return [self._spelt[text[start:end]] for start, end in find_words(text, self._spelt)]

    def _is_ambiguous(self, text: str) -> bool:
        return not self._ambiguous.isdisjoint(self._found_in(text))


def _capitalised(word: str) -> str:
    return word[0].upper() + word[1:]
