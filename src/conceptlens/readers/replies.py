"""A model's reply as text, and the probability that it gives an answer."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from conceptlens.core.text import is_spaced_letter

_END_OF_THOUGHTS = "</think>"
_VERDICT = re.compile(r"\b(?:yes|no|true|false)\b", re.IGNORECASE)


class Step(NamedTuple):
    """One token of a reply, with the log-probabilities of it and of its likeliest rivals."""

    token: str
    log_probabilities: Mapping[str, float]


@dataclass(frozen=True)
class Reply:
    """``steps`` is empty if the model gives no log-probabilities."""

    text: str
    steps: tuple[Step, ...] = ()

    def without_thoughts(self) -> "Reply":
        """A model that reasons first may weigh answers that it does not give."""
        if _END_OF_THOUGHTS not in self.text:
            return Reply("") if self.text.lstrip().startswith("<think>") else self
        tokens = [step.token for step in self.steps]
        end = len("".join(tokens)) - len("".join(tokens).rpartition(_END_OF_THOUGHTS)[2])
        starts = accumulate(map(len, tokens), initial=0)
        steps = (step for step, start in zip(self.steps, starts, strict=False) if start >= end)
        return Reply(self.text.rpartition(_END_OF_THOUGHTS)[2].strip(), tuple(steps))

    def chance_of(self, answer: str) -> float:
        """That of the answer's tokens where the reply has them, or nearly has; otherwise 0.

        It nearly has them if one rival token would have completed the answer. With no
        log-probabilities the chance is 1 or 0.
        """
        if not self.steps:
            return float(_find(answer, self.text) is not None)
        tokens = [step.token for step in self.steps]
        starts = list(accumulate(map(len, tokens), initial=0))
        own = [step.log_probabilities[step.token] for step in self.steps]

        def log_chance(start: int, end: int) -> float:
            spans = zip(own, starts, starts[1:], strict=False)
            return sum(value for value, first, last in spans if first < end and last > start)

        text = "".join(tokens)
        found = _find(answer, text)
        if found:
            return math.exp(log_chance(*found.span()))
        if _find(answer, self.text):  # Tokens that split a character do not spell it.
            return 1.0
        chances = [0.0]
        for step, start in zip(self.steps, starts, strict=False):
            chance = 0.0
            for rival, value in step.log_probabilities.items():
                found = _find(answer, text[:start] + rival) if rival != step.token else None
                if found and found.end() > start:
                    chance += math.exp(log_chance(found.start(), start) + value)
            chances.append(min(chance, 1.0))
        return max(chances)


def opening_verdict(reply: str) -> str | None:
    """The yes, no, true or false with which a reply starts."""
    found = _VERDICT.match(reply.lstrip(" *\"'\n"))
    return found[0] if found else None


def _find(answer: str, text: str) -> re.Match[str] | None:
    """Of yes, no, true and false, only the first counts: "Yes, no doubt" does not say no."""
    if not _VERDICT.fullmatch(answer):
        return whole_words(answer).search(text)
    first = _VERDICT.search(text)
    return first if first and first[0].casefold() == answer.casefold() else None


def whole_words(phrase: str) -> re.Pattern[str]:
    """Finds a phrase with any spacing, but not inside a word or a number.

    Case counts only for a single letter, so that the choice "A" is not the article.
    """
    phrase = phrase.strip()
    before = r"(?<![^\W_])" if is_spaced_letter(phrase[0]) else ""
    after = r"(?![^\W_])" if is_spaced_letter(phrase[-1]) else ""
    before += r"(?<!\d[.,])(?<!(?<![^\W_])[-−])" if phrase[0].isdigit() else ""
    after += r"(?![.,]\d)" if phrase[-1].isdigit() else ""
    words = r"\s+".join(map(re.escape, phrase.split()))
    return re.compile(before + words + after, re.IGNORECASE if len(phrase) > 1 else re.NOFLAG)


def are_replies(output: object) -> bool:
    """Whether a model's output is a list of replies, as texts or not."""
    return isinstance(output, list) and bool(output) and isinstance(output[0], Reply | str | None)


def as_reply(output: Reply | str | None) -> Reply:
    return output if isinstance(output, Reply) else Reply(output or "").without_thoughts()
