"""Calling a served model or a function of chats, whose every reply may be paid for."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt
from conceptlens.core.text import listed
from conceptlens.network.outputs import Output
from conceptlens.readers.replies import Reply, Step, as_reply, whole_words
from conceptlens.readers.served import Served

_INSTRUCTION = "Classify the user's text. Reply with exactly one of these, and nothing else: {}."


class ReplyStore(Protocol):
    """The part of a ``GameStore`` that keeps replies."""

    def batches(self, key: str) -> list[bytes]: ...
    def add(self, key: str, content: bytes) -> int: ...


class Asker:
    """Asks for no reply twice.

    Attributes:
        store: where a served model's replies are also kept, for a later run.
    """

    def __init__(self, model: Callable[[Any], Any], class_names: Sequence[str] | None) -> None:
        self.store: ReplyStore | None = None
        self.class_names = class_names
        self._model = model
        self._known: dict[str, Any] = model.known if isinstance(model, Served) else {}
        self._takes_one: bool | None = None
        self._instruction: str | None = None

    def __call__(self, batch: Any) -> Output:
        """A list of replies, or whatever else a function makes of its chats."""
        if isinstance(batch, tuple):
            batch = ["\n".join(sides) for sides in zip(*batch, strict=True)]
        if self.class_names and isinstance(batch[0], str):
            batch = self._instructed(batch)
        return self._replies(batch)

    def _replies(self, chats: list[Any]) -> Output:
        keys = [self._key(chat) for chat in chats]
        if not self._known and not isinstance(self._model, Served):
            output = self._of_function(chats)
            if not isinstance(output, list) or len(output) != len(chats):
                return output  # Arrays are scored, and checked, as any function's are.
            self._known = dict(zip(keys, output, strict=True))
        new = {key: chat for key, chat in zip(keys, chats, strict=True) if not self._has(key)}
        asked = list(new)
        for place, reply in self._asked(list(new.values())):
            self._keep(asked[place], reply)
        return [self._known[key] for key in keys]

    def _asked(self, chats: list[Any]) -> Iterator[tuple[int, Any]]:
        if isinstance(self._model, Served):
            return self._model.replies(chats)
        return enumerate(self._of_function(chats) if chats else ())

    def _of_function(self, chats: list[Any]) -> Output:
        """Only trying tells whether it takes a list of chats, or the messages of one."""
        if self._takes_one is None:
            return self._first_call(chats)
        return [self._model(chat) for chat in chats] if self._takes_one else self._model(chats)

    def _first_call(self, chats: list[Any]) -> Output:
        try:
            output = self._model(chats)
        except Exception as error:
            if isinstance(error, OSError):  # It got as far as a service.
                raise
            try:
                output = [self._model(chat) for chat in chats]
            except Exception as other:
                # The call with the wrong form is the one that trips over a type.
                raise (other if isinstance(error, TypeError | AttributeError) else error) from None
            self._takes_one = True
            return output
        self._takes_one = isinstance(output, str | float | int)
        return self._of_function(chats) if self._takes_one else output

    def _instructed(self, texts: list[str]) -> list[Any]:
        """A model that was tuned to classify needs no instruction, and any other does."""
        names = self.class_names or ()
        if self._instruction is None:
            said = as_reply(self._replies(texts[:1])[0]).text.strip(" .\n")
            self._instruction = ""
            if not any(whole_words(name).fullmatch(said) for name in names):
                self._instruction = _INSTRUCTION.format(", ".join(names))
        if not self._instruction:
            return texts
        note_assumption(
            f"The model was given this system message: “{self._instruction}” For your own prompt, "
            "give a function from texts to replies."
        )
        system = {"role": "system", "content": self._instruction}
        return [[system, {"role": "user", "content": text}] for text in texts]

    def _key(self, chat: Any) -> str:
        model = self._model
        whose = [model.address, model.name] if isinstance(model, Served) else []
        request = json.dumps([*whose, chat], sort_keys=True, default=repr)
        return hashlib.sha256(request.encode()).hexdigest()

    def _has(self, key: str) -> bool:
        if key not in self._known and self.store is not None:
            for content in self.store.batches(key):
                text, steps = json.loads(content)
                self._known[key] = Reply(text, tuple(Step(*each) for each in steps))
                note_assumption(
                    "Replies were taken from the cache, so the server's model of this name was "
                    "assumed to be unchanged."
                )
        return key in self._known

    def _keep(self, key: str, reply: Any) -> None:
        self._known[key] = reply
        if self.store is not None and reply.text.strip():  # An empty one may be a passing fault.
            self.store.add(key, json.dumps([reply.text, reply.steps]).encode())


def class_probabilities(replies: Sequence[Reply | str], names: Sequence[str]) -> np.ndarray:
    """``(m, classes)``: each name's share of the chance that a reply gives any of them."""
    chances = np.array([_class_chances(as_reply(each), names) for each in replies])
    is_unnamed = ~chances.any(axis=1)
    if is_unnamed.any():
        note_doubt(
            f"Some replies name none of {listed(names)}, so every class counts as equally likely "
            "for them."
        )
        chances[is_unnamed] = 1
    return np.asarray(chances / chances.sum(axis=1, keepdims=True))


def _class_chances(reply: Reply, names: Sequence[str]) -> list[float]:
    """Only the name that comes first counts as given, and "not spam" does not give "spam"."""
    if not all(name.strip() for name in names):
        raise ConceptLensError("A class has an empty name, which no reply can give. Name it.")
    found = {name: whole_words(name).search(reply.text) for name in names}
    places = {name: (each.start(), -each.end()) for name, each in found.items() if each}
    first = min(places, key=places.__getitem__, default=None)
    return [0.0 if name in places and name != first else reply.chance_of(name) for name in names]
