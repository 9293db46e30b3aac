"""Chat messages, or a text, in which only some stretches are players and all else stays."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import unique_names
from conceptlens.inputs.kinds.base import Kind, Masking, affordable_budget
from conceptlens.inputs.masking.words import Division, Sentences, Span, Words
from conceptlens.inputs.views import TextView
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.network.tokens import Prompt, tokenize
from conceptlens.readers.chats import Chat

_BETWEEN_MESSAGES = "\n\n"


@dataclass(frozen=True)
class Spans:
    """Chosen stretches of a text or of chat messages, such as retrieved documents.

    Only these are players, and the rest of the text always stays. A masked span is deleted, before
    any chat template is applied.

    Args:
        spans: each stretch as it is written, in the order that the players should have. Each must
            occur exactly once.

    Examples:
        >>> sources = ["Ada lives in Paris.", "Bob lives in Rome."]
        >>> prompt = " ".join([*sources, "Where does Ada live?"])
        >>> def model(texts):
        ...     return [float("Paris" in text) for text in texts]
        >>> e = cl.explain(model, prompt, players=cl.Spans(sources))
        >>> [concept.name for concept in e.concepts]
        ['Ada lives in Paris.']
    """

    spans: Sequence[str]

    def _spans(self, parts: Sequence[str]) -> list[Span]:
        """Each one's ``(start, end)`` in the joined ``parts``, none of which it may leave."""
        starts = _starts(parts)
        found: list[Span] = []
        for span in [self.spans] if isinstance(self.spans, str) else self.spans:
            count = sum(part.count(span) for part in parts)
            if count != 1 or not span:
                raise ConceptLensError(
                    f"The span {span[:60]!r} occurs {count} times in the input. It must occur "
                    "exactly once. Copy it as it is written, and add words until it is unique."
                )
            start = next(
                k + part.find(span) for k, part in zip(starts, parts, strict=False) if span in part
            )
            if any(start < end and begin < start + len(span) for begin, end in found):
                raise ConceptLensError(f"The span {span[:60]!r} overlaps another. Shorten one.")
            found.append((start, start + len(span)))
        if not found:
            raise ConceptLensError("There are no spans. Give at least one.")
        return found


class SpansMasker(Kind):
    """Each masked input is written out and tokenized anew, as the model's user would do."""

    baseline = "removal"
    alternatives = ()

    def __init__(self, x: Any, network: Network, masking: Masking) -> None:
        self._bundle = network.bundle
        self._chat = Chat.of(x)
        self._for_reply = network.outputs == "next_token"
        self._continues = self._for_reply and self._chat is not None and self._chat.is_unfinished
        self.gives_tokens = network.takes_text
        self.is_paid = self._chat is not None and not self.gives_tokens
        players = Words() if masking.players is None else masking.players
        if not isinstance(players, Spans | Division) or masking.baseline not in (None, "remove"):
            raise ConceptLensError(
                "With chat messages, Spans or a tokenizer that gives no offsets, a masked player "
                "is always deleted. Leave baseline out, and set players= to Spans, Sentences, "
                "Phrases or Words."
            )
        if self._chat is not None:
            _check_chat(self._chat, network)
        self._parts = _contents(x)
        text = _BETWEEN_MESSAGES.join(self._parts)
        starts = _starts(self._parts)
        if isinstance(players, Spans):
            spans = players._spans(self._parts)
            unit = "source"
        else:
            unit = "sentence" if isinstance(players, Sentences) else ""
            spans = [
                (first + start, first + end)
                for first, part in zip(starts, self._parts, strict=True)
                for start, end in players._spans(part)
            ]
        if not spans:
            raise ConceptLensError("The input has no text. Give at least one word.")
        roles = [role for role, _ in self._chat.texts] if self._chat else []
        self._view = TextView(
            text, tuple(spans), unit=unit, roles=tuple(zip(starts, roles, strict=False))
        )
        self.players = unique_names(text[start:end] for start, end in spans)
        self.inert = np.zeros(len(spans), dtype=bool)
        self.prompt = Prompt(text, sources=spans if unit else ())
        self._encoded: dict[bytes, dict[str, torch.Tensor]] = {}
        if self.gives_tokens:
            self.prompt = self._prompt()
            assert self.prompt.tokens is not None
            tokens = self.prompt.tokens["input_ids"].shape[1]
            self.budget = affordable_budget(network, tokens, len(spans))

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        if not isinstance(x, str):
            return Chat.of(x) is not None
        lacks_offsets = getattr(network.bundle.tokenizer, "is_fast", None) is False
        return lacks_offsets or isinstance(masking.players, Spans)

    @classmethod
    def preview(cls, x: Any, network: Network) -> str:
        return " | ".join(_contents(x))

    def __call__(self, coalitions: np.ndarray) -> Batch:
        if not self.gives_tokens:
            return list(map(self._written, coalitions))
        rows = list(map(self._tokens, coalitions))
        pad = torch.nn.utils.rnn.pad_sequence
        return {key: pad([row[key] for row in rows], batch_first=True) for key in rows[0]}

    def lengths(self, coalitions: np.ndarray) -> np.ndarray:
        if not self.gives_tokens:
            return super().lengths(coalitions)
        return np.array([len(self._tokens(each)["input_ids"]) for each in coalitions])

    def view(self) -> TextView:
        return self._view

    def _prompt(self) -> Prompt:
        everyone = np.ones(len(self.players), dtype=bool)
        joint = None
        if self._chat is not None and self._for_reply and not self._continues:
            joint = self._chat.space_before_reply(self._bundle.tokenizer)
        is_chat = self._chat is not None
        return Prompt(self._written(everyone), self(everyone[None]), is_chat=is_chat, joint=joint)

    def _tokens(self, coalition: np.ndarray) -> dict[str, torch.Tensor]:
        key = coalition.tobytes()
        if key not in self._encoded:
            # A template writes the special tokens itself.
            batch = tokenize(self._bundle, [self._written(coalition)], special=not self._chat)
            if not batch["input_ids"].numel():
                raise ConceptLensError(
                    "With every span deleted no text is left. Leave part of the text outside the "
                    "spans."
                )
            self._encoded[key] = {name: rows[0] for name, rows in batch.items()}
        return self._encoded[key]

    def _written(self, coalition: np.ndarray) -> Any:
        """A text, unless the model is a function of chats."""
        absent = sorted(np.array(self._view.spans)[~coalition].tolist(), reverse=True)
        parts = []
        first = 0
        for part in self._parts:
            last = first + len(part)
            for start, end in absent:
                if first <= start < last:
                    part = part[: start - first] + part[end - first :]
            parts.append(part)
            first = last + len(_BETWEEN_MESSAGES)
        if self._chat is None:
            return parts[0]
        chat = self._chat.with_texts(parts)
        if not self.gives_tokens:
            return chat.as_given()
        return chat.written(
            self._bundle.tokenizer, for_reply=self._for_reply, continues=self._continues
        )


def _check_chat(chat: Chat, network: Network) -> None:
    is_function = network.module is None and network.estimator is None and not network.takes_text
    if is_function:
        return
    if not getattr(network.bundle.tokenizer, "chat_template", None):
        raise ConceptLensError(
            "The model has no chat template. Give a tokenizer that has one, or the prompt as "
            "one text."
        )
    if not chat.has_only_text:
        raise ConceptLensError(
            "A message has a part that is not text, which a tokenizer would leave out. Remove it, "
            "or give a function of messages."
        )


def _starts(parts: Sequence[str]) -> list[int]:
    """Where each part starts in the joined text."""
    return [0, *accumulate(len(part + _BETWEEN_MESSAGES) for part in parts[:-1])]


def _contents(x: Any) -> list[str]:
    chat = Chat.of(x)
    return [x] if chat is None else [text for _, text in chat.texts]
