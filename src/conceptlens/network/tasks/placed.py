"""Heads that give outputs for every token, of which one text's own places are read.

Each turns its target into a ``Choice``: a softmax over what the model could have said there.
"""

import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import is_unspaced
from conceptlens.network.outputs import Output
from conceptlens.network.tasks.base import Scorer, Task
from conceptlens.network.tasks.classes import Target, class_index
from conceptlens.network.tasks.softmax import Softmax
from conceptlens.network.tokens import NO_PROMPT, Prompt

Logits = Callable[[Output], torch.Tensor]

_LONGEST_ANSWER = 30  # In tokens: the usual max_answer_length for SQuAD.
_OUTSIDE = "O"  # The label of a token that is in no entity.
_NEEDS_FIXED_TOKENS = (
    "This model gives outputs for every token, so it is explained on one text at a time, with "
    "every token kept in its place. Use explain with Words, Phrases or Sentences and a mask token, "
    "or give score= a function from the model's output to one number per example."
)


def first_place(output: Output, rows: int) -> torch.Tensor:
    """Some of the logits, which show their precision."""
    return output["logits"][:, 0] if "logits" in output else output["start_logits"][:, :1]


@dataclass(frozen=True, kw_only=True)
class Choice(Softmax):
    """A softmax over ``choices``, among which ``find`` gives the one that a user names."""

    choices: tuple[str, ...]
    find: Callable[[Target], int]

    @property
    def names(self) -> tuple[str, ...]:
        return self.choices

    def index(self, target: Target) -> int:
        return self.find(target)


@dataclass(frozen=True, kw_only=True)
class _PerToken(Task):
    @abstractmethod
    def _choice(self, output: Output, target: Target | None, prompt: Prompt) -> tuple[Choice, int]:
        """The choice that is explained, and the target among its columns."""

    def matrix(self, output: Output, rows: int) -> torch.Tensor:
        raise ConceptLensError(_NEEDS_FIXED_TOKENS)

    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        raise ConceptLensError(_NEEDS_FIXED_TOKENS)

    def scorer(
        self,
        output: Output,
        rows: int,
        *,
        target: Target | None,
        score: str,
        prompt: Prompt = NO_PROMPT,
    ) -> Scorer:
        if not prompt.offsets:
            raise ConceptLensError(_NEEDS_FIXED_TOKENS)
        choice, index = self._choice(output, target, prompt)
        return Scorer(choice, choice.score_name(score), index)

    def _choice_between(
        self, prompt: Prompt, logits: Logits, names: list[str], find: Callable[[Target], int]
    ) -> Choice:
        return Choice(
            bundle=self.bundle,
            width=len(names),
            precision=self.precision,
            read=partial(_in_place, logits, len(prompt.offsets)),
            choices=tuple(names),
            find=find,
        )


@dataclass(frozen=True, kw_only=True)
class AnswerSpan(_PerToken):
    """Extractive question answering: P(span) = P(start) · P(end), over the context's tokens.

    The columns are the spans, likeliest first. The last holds all other pairs of start and end,
    among them the first token, by which a model says that there is no answer.
    """

    def _choice(self, output: Output, target: Target | None, prompt: Prompt) -> tuple[Choice, int]:
        context = [k for k, side in enumerate(prompt.sides) if side == 1]
        if not context:
            raise ConceptLensError(
                "This model finds an answer in a context. Give (question, context), or --text "
                "and --text-pair."
            )
        no_answer = [prompt.sides.index(None)] if None in prompt.sides else []
        places = no_answer + context
        starts, ends = np.meshgrid(places, places, indexing="ij")
        is_span = (starts <= ends) & (ends < starts + _LONGEST_ANSWER)
        is_span &= np.isin(starts, context) & np.isin(ends, context)
        spans = np.flatnonzero(is_span)
        others = np.flatnonzero(~is_span)
        order = _span_logits(places, spans, others, output)[0, :-1].argsort(descending=True)
        spans = spans[order.cpu().numpy()]
        names = [
            prompt.text[prompt.offsets[start][0] : prompt.offsets[end][1]]
            for start, end in zip(starts.flat[spans], ends.flat[spans], strict=True)
        ]
        logits = partial(_span_logits, places, spans, others)
        find = partial(_find_span, names)
        choice = self._choice_between(prompt, logits, [*names, "no answer"], find)
        if target is not None:
            return choice, find(target)
        abstains = bool(no_answer) and bool(
            sum(output[name][0, no_answer[0]] for name in ("start_logits", "end_logits"))
            > logits(output)[0, 0]
        )
        if abstains:
            note_assumption(
                "The model says that the context holds no answer, so that is explained. Its "
                f"likeliest span is “{names[0]}”, which you can give as the target."
            )
        return choice, len(names) if abstains else 0


@dataclass(frozen=True, kw_only=True)
class TokenLabels(_PerToken):
    """Token classification: the label of an entity's first token.

    A target is an entity as it is written, a label such as ``B-PER`` or ``PER``, or both, as in
    ``Paris=LOC``. By default it is the entity of which the model is surest.
    """

    def _choice(self, output: Output, target: Target | None, prompt: Prompt) -> tuple[Choice, int]:
        labels = self.names or tuple(map(str, range(self.width)))
        chances = output["logits"][0].float().softmax(dim=1).cpu().numpy()
        words = _first_tokens(prompt)
        entity, wanted = _entity_and_labels(target, labels, prompt.text)
        if entity:
            places = _places_of(entity, prompt)
            # With a label, the occurrence that the model is likeliest to give it.
            place = max(places, key=lambda k: chances[k, wanted].sum())
            if len(places) > 1:
                number = places.index(place) + 1
                note_assumption(
                    f"“{entity}” occurs {len(places)} times, and number {number} is explained."
                )
        else:
            wanted = wanted or [k for k, label in enumerate(labels) if label != _OUTSIDE]
            entities = _entities([labels[chances[k].argmax()] for k in words])
            found = [k for k in entities if chances[words[k]].argmax() in wanted]
            best = max(found or range(len(words)), key=lambda k: chances[words[k], wanted].max())
            place = words[best]
            following = entities.get(best, best + 1)
            stop = prompt.offsets[words[following]][0] if following < len(words) else None
            entity = prompt.text[prompt.offsets[place][0] : stop].strip()
        token = prompt.text[slice(*prompt.offsets[place])]
        if token != entity:
            note_assumption(f"The label of “{entity}” is read at its first token, “{token}”.")
        index = max(wanted or range(len(labels)), key=chances[place].__getitem__)
        if target is None and labels[chances[place].argmax()] == _OUTSIDE:
            note_assumption(
                "The model finds no entity, so the word that is most likely to be one is explained."
            )
        names = [f"{entity}: {label}" for label in labels]
        find = partial(class_index, count=len(labels), names=labels)
        return self._choice_between(prompt, partial(_logits_at, place), names, find), index


@dataclass(frozen=True, kw_only=True)
class MaskedToken(_PerToken):
    """A masked language model: the token that fills the one mask in the text."""

    def _choice(self, output: Output, target: Target | None, prompt: Prompt) -> tuple[Choice, int]:
        assert prompt.tokens is not None and self.bundle.tokenizer is not None
        tokenizer = self.bundle.tokenizer
        places = np.flatnonzero(prompt.tokens["input_ids"][0].numpy() == tokenizer.mask_token_id)
        if len(places) != 1:
            raise ConceptLensError(
                f"This model fills in one blank, but the text has {len(places)} blanks. Write "
                f"{tokenizer.mask_token} in it once."
            )
        before = prompt.text.partition(tokenizer.mask_token)[0]
        space = " " if before.endswith(" ") else ""
        names = self.names or [f"token {k}" for k in range(self.width)]
        find = partial(self._token, space)
        choice = self._choice_between(
            prompt, partial(_logits_at, int(places[0])), list(names), find
        )
        return choice, int(choice.read(output, 1)[0].argmax()) if target is None else find(target)

    def _token(self, space: str, target: Target) -> int:
        if isinstance(target, Integral):
            return class_index(target, self.width, None)
        assert self.bundle.tokenizer is not None
        tokenizer = self.bundle.tokenizer
        tokens = tokenizer(space + str(target).strip(), add_special_tokens=False)["input_ids"]
        if len(tokens) != 1 or tokens[0] == tokenizer.unk_token_id:
            raise ConceptLensError(
                f"{target!r} is not one token that the model knows, and a blank takes exactly one. "
                "Give a shorter or commoner word."
            )
        return int(tokens[0])


def _in_place(logits: Logits, length: int, output: Output, rows: int) -> torch.Tensor:
    if output["logits" if "logits" in output else "start_logits"].shape[1] != length:
        raise ConceptLensError(_NEEDS_FIXED_TOKENS)
    return logits(output)


def _logits_at(place: int, output: Output) -> torch.Tensor:
    return output["logits"][:, place]


def _span_logits(
    places: list[int], spans: np.ndarray, others: np.ndarray, output: Output
) -> torch.Tensor:
    start, end = (output[name][:, places].float() for name in ("start_logits", "end_logits"))
    pairs = (start[:, :, None] + end[:, None, :]).flatten(1)
    return torch.cat([pairs[:, spans], pairs[:, others].logsumexp(dim=1, keepdim=True)], dim=1)


def _find_span(names: list[str], target: Target) -> int:
    for spelt in (str, str.casefold):
        wanted = spelt(str(target).strip())
        known = [*map(spelt, names), "no answer"]
        if wanted in known:
            return known.index(wanted)
    raise ConceptLensError(
        f"The answer {target!r} is not in the context, or is longer than {_LONGEST_ANSWER} tokens. "
        "Give whole words as they are written there."
    )


def _entities(labels: list[str]) -> dict[int, int]:
    """From the first word of each entity to the word after it, for IOB1, IOB2, IOBES or BILOU."""
    entities: dict[int, int] = {}
    first = 0
    open_kind = None
    for word, label in enumerate(labels):
        position, kind = label.split("-", 1) if label[1:2] == "-" else ("I", label)
        if label != _OUTSIDE:
            if position in "BSU" or kind != open_kind:
                first = word
            entities[first] = word + 1
        open_kind = None if label == _OUTSIDE or position in "ELSU" else kind
    return entities


def _token_starts(prompt: Prompt) -> dict[int, int]:
    """By a place in the text, the first token that starts there. A letter may take several."""
    starts: dict[int, int] = {}
    for k, (start, end) in enumerate(prompt.offsets):
        if prompt.sides[k] is not None and start < end:
            starts.setdefault(start, k)
    return starts


def _first_tokens(prompt: Prompt) -> list[int]:
    """The places of the tokens that start a word, which are those that training labels."""

    def starts_a_word(start: int) -> bool:
        letters = prompt.text[start - 1 : start + 1]
        return not (start and letters.isalnum()) or any(map(is_unspaced, letters))

    found = [k for start, k in _token_starts(prompt).items() if starts_a_word(start)]
    return found or [k for k, side in enumerate(prompt.sides) if side is not None]


def _entity_and_labels(
    target: Target | None, labels: tuple[str, ...], text: str
) -> tuple[str, list[int]]:
    def named(name: str) -> list[int]:
        return [k for k, label in enumerate(labels) if name in (label, label.partition("-")[2])]

    if target is None:
        return "", []
    if isinstance(target, Integral):
        return "", [class_index(target, len(labels), labels)]
    entity, sign, label = str(target).rpartition("=")
    if sign and str(target) not in text:
        return entity.strip(), named(label) or [class_index(label, len(labels), labels)]
    found = named(str(target))
    if found:
        return "", found
    return str(target).strip(), []


def _places_of(entity: str, prompt: Prompt) -> list[int]:
    starts = _token_starts(prompt)
    written = re.finditer(rf"(?<![A-Za-z0-9]){re.escape(entity)}(?![A-Za-z0-9])", prompt.text)
    places = [starts[each.start()] for each in written if each.start() in starts]
    if not places:
        raise ConceptLensError(
            f"The target {entity!r} is neither a label nor words of the text. "
            "Give an entity as it is written, a label, or both, as in Paris=LOC."
        )
    return places
