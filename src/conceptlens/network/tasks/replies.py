"""A model that only replies in text: does its reply still give the answer?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from icu4py.breakers import WordBreaker

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt
from conceptlens.core.text import is_unspaced, listed
from conceptlens.network.outputs import Output
from conceptlens.network.tasks.base import Scorer
from conceptlens.network.tasks.classes import Target
from conceptlens.network.tasks.sigmoids import Sigmoids
from conceptlens.network.tokens import NO_PROMPT, Prompt
from conceptlens.readers.replies import as_reply, opening_verdict, whole_words

_WORD = re.compile(r"(?:(?<!\w)[-−](?=\d))?\w+(?:[.,]\d+)*")
_SHORT_REPLY = 3  # In words. Such a reply is the answer as it stands.
# The more phrases a reply must repeat, the likelier that another wording alone loses one.
_MOST_PHRASES = 3


class _Word(NamedTuple):
    text: str
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class Replies(Sigmoids):
    """One probability: that the reply has all the ``phrases`` of the answer."""

    phrases: tuple[str, ...] = ()
    has_probabilities = False

    def matrix(self, output: Output, rows: int) -> torch.Tensor:
        if not self.phrases:
            raise ConceptLensError(
                "The model replies in text, and this method needs classes. Give their names as "
                "class_names= (--class-names)."
            )
        replies = [as_reply(each) for each in output]
        if not all(each.text.strip() for each in replies):
            note_doubt("Some replies were empty. They count as not giving the answer.")
        chances = [[each.chance_of(phrase) for phrase in self.phrases] for each in replies]
        return torch.tensor(chances, dtype=torch.float64).prod(dim=1, keepdim=True)

    def name_of(self, target: int) -> str | None:
        return " … ".join(self.phrases)

    def scorer(
        self,
        output: Output,
        rows: int,
        *,
        target: Target | None,
        score: str,
        prompt: Prompt = NO_PROMPT,
    ) -> Scorer:
        reply = as_reply(output[0])
        if not reply.text.strip():
            raise ConceptLensError(
                "The model's reply to the whole input is empty, so there is no answer to explain. "
                "Check that it answers these messages."
            )
        if target is not None and not str(target).strip():
            raise ConceptLensError("The target is empty. Give the answer's words, or no target.")
        phrases = _answer_in(reply.text, prompt) if target is None else (str(target).strip(),)
        said = " ".join(reply.text.split())
        choice = " To choose the answer, give target= (--target)." if target is None else ""
        quoted = listed([f"“{each}”" for each in phrases])
        if reply.steps:
            how = f"The score is from the log-probabilities of {quoted} in each reply."
        else:
            how = f"It gives no log-probabilities, so the score is whether a reply has {quoted}."
            score = "probability" if score == "log_odds" else score
        note_assumption(f"The model replies: “{said}” {how}{choice}")
        return Scorer(replace(self, phrases=phrases), self.score_name(score), 0)


def _answer_in(reply: str, prompt: Prompt) -> tuple[str, ...]:
    """The phrases that a reply would keep if it gave the same answer in other words.

    They are what it adds to the question, and best of all what it takes from the sources.
    """
    # Every call that runs a model imports this file, and few need scikit-learn.
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    verdict = opening_verdict(reply)
    words = _words(reply)
    if verdict or not words:
        return (verdict or reply.strip(),)
    if len(words) <= _SHORT_REPLY:
        return (reply[words[0].start : words[-1].end],)
    question = prompt.text
    for start, end in prompt.sources:
        if not question[start:end].endswith(("?", "？")):
            question = question[:start] + " " * (end - start) + question[end:]
    telling = [each for each in words if each.text.casefold() not in ENGLISH_STOP_WORDS]
    added = [each for each in telling if not whole_words(each.text).search(question)]
    taken = [each for each in added if whole_words(each.text).search(prompt.text)]
    chosen = taken or added or telling or words
    # Names and numbers survive another wording better than other words do.
    named = [each for each in chosen if not each.text.islower() and (taken or each is not words[0])]
    return _phrases(reply, named or chosen)[:_MOST_PHRASES]


def _words(reply: str) -> list[_Word]:
    """In a script without spaces, ICU's dictionary finds them."""
    words = []
    for found in _WORD.finditer(reply):
        parts = WordBreaker(found[0], "en") if any(map(is_unspaced, found[0])) else [found[0]]
        bounds = accumulate(map(len, parts), initial=found.start())
        words += [_Word(reply[start:end], start, end) for start, end in pairwise(bounds)]
    return words


def _phrases(reply: str, words: Sequence[_Word]) -> tuple[str, ...]:
    """Words that stand next to each other make one."""
    spans: list[tuple[int, int]] = []
    for word in words:
        if spans and reply[spans[-1][1] : word.start] in ("", " ", "-"):
            spans[-1] = (spans[-1][0], word.end)
        else:
            spans.append((word.start, word.end))
    return tuple(dict.fromkeys(reply[start:end] for start, end in spans))
