"""What an answer rests on, in sentences. Each says only what some masked input showed."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from conceptlens.core.text import listed
from conceptlens.games.sets import Sets
from conceptlens.inputs.views import TextView

# Below this probability for one word, a model is said to guess. It is a judgement.
_GUESS = 0.05
_NAMED_SETS = 3
_NAMED_PLAYERS = 6
_NAMED_WORDS = 6


class _Answer(Protocol):
    @property
    def words(self) -> tuple[str, ...]: ...
    @property
    def log_probabilities(self) -> np.ndarray: ...
    @property
    def with_none(self) -> np.ndarray | None: ...


@dataclass(frozen=True)
class Grounds:
    """The sets of an explanation by sources or by sentences.

    Attributes:
        chance: the answer's probability, or None if the score is not one.
        length: the answer's words, if it is a text that the model writes.
    """

    view: TextView
    sufficient: Sets
    necessary: Sets
    chance: float | None
    length: int
    answer: _Answer | None

    def sentences(self) -> list[str]:
        """A guess is given no sets, since it is unlikely even with all the sources."""
        guess = self._guess()
        return [each for each in (guess or self._sets(), self._unsupported_words()) if each]

    def _guess(self) -> str | None:
        what, chance, length = "the answer", self.chance, self.length
        if self.answer is not None:
            weakest = int(self.answer.log_probabilities.argmin())
            what = f"“{self.answer.words[weakest].strip()}”"
            chance, length = math.exp(self.answer.log_probabilities[weakest]), 1
        if chance is None or chance >= _GUESS**length:
            return None
        if chance <= 0:
            return f"The model does not give this answer, even with every {self.view.unit}."
        return (
            f"The model is only guessing, so no {self.view.unit} accounts for the answer. With all "
            f"of them it gives {what} a probability of {chance:.1g}."
        )

    def _sets(self) -> str:
        unit = self.view.unit
        subject = "The score" if self.chance is None else "The answer"
        if not self.sufficient:
            return f"No small set of {unit}s was confirmed to suffice. Give a larger budget."
        if self.sufficient == [()]:
            return f"{subject} needs no {unit}."
        needed = {each[0] for each in self.necessary if len(each) == 1}
        rests = [tuple(k for k in each if k not in needed) for each in self.sufficient]
        if needed and all(needed <= set(each) for each in self.sufficient):
            sentence = f"{subject} needs {self._named(sorted(needed))}"
            if rests == [()]:
                return f"{sentence}{' together' if len(needed) > 1 else ''}, and no other {unit}."
            return (
                f"{sentence}, and with {'them' if len(needed) > 1 else 'it'} {self._either(rests)}."
            )
        either = self._either(self.sufficient)
        lost = f" With only {self._any(sorted(needed))} deleted, it is lost." if needed else ""
        return f"{either[0].upper()}{either[1:]}.{lost}"

    def _either(self, sets: Sets) -> str:
        """As in ``either source 2 or source 5 suffices``."""
        first, *others = sets[:_NAMED_SETS]
        more = len(sets) - _NAMED_SETS
        rest = f", among {len(sets):,} such sets" if more > 0 else ""
        if others and all(len(each) == 1 for each in (first, *others)):
            *names, last = (self._named(each) for each in (first, *others))
            opening = "any of" if len(names) > 1 else "either"
            return f"{opening} {', '.join(names)} or {last} suffices{rest}"
        said = f"{self._named(first)} {'suffices' if len(first) == 1 else 'suffice together'}"
        for each in others:
            said += f", and so {'does' if len(each) == 1 else 'do'} {self._named(each)}"
        return said + rest

    def _named(self, players: Sequence[int]) -> str:
        *numbers, last = (str(k + 1) for k in players)
        if len(players) > _NAMED_PLAYERS:
            return f"{len(players)} of the {self.view.unit}s"
        return (
            f"{self.view.unit}s {', '.join(numbers)} and {last}"
            if numbers
            else f"{self.view.unit} {last}"
        )

    def _any(self, players: Sequence[int]) -> str:
        return " or ".join(self._named([k]) for k in players[:_NAMED_SETS])

    def _unsupported_words(self) -> str | None:
        """Not those of the question, nor those that simply follow from the words before them."""
        answer = self.answer
        if answer is None or answer.with_none is None or self.sufficient == [()]:
            return None
        asked = self.view.text
        for start, end in self.view.spans:
            asked = asked[:start] + " " * (end - start) + asked[end:]
        known = set(re.findall(r"\w+", asked.casefold()))
        half = math.log(0.5)
        is_free = (answer.with_none >= answer.log_probabilities + half) & (
            answer.log_probabilities < half
        )
        words = (word.strip() for word, flag in zip(answer.words, is_free, strict=True) if flag)
        names = [f"“{word}”" for word in words if set(re.findall(r"\w+", word.casefold())) - known]
        if not names:
            return None
        return (
            f"These words rest on no {self.view.unit}, being at least half as likely with none: "
            f"{listed([*dict.fromkeys(names)], limit=_NAMED_WORDS)}."
        )
