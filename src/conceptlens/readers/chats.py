"""Chat messages, in the form that transformers and the OpenAI API share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jinja2 import TemplateError

from conceptlens.core.errors import ConceptLensError

_ANY_REPLY = "Yes"


@dataclass(frozen=True)
class Chat:
    """Messages, and the tools that the model may call."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Any] | None = None

    @classmethod
    def of(cls, x: object) -> Self | None:
        """From a list of messages, or a request that has one. None for anything else."""
        request: Mapping[str, Any] = x if isinstance(x, Mapping) else {"messages": x}
        messages = request.get("messages")
        if not isinstance(messages, list) or not messages:
            return None
        if not all(isinstance(each, Mapping) and "role" in each for each in messages):
            return None
        return cls(messages, request.get("tools") or None)

    @property
    def texts(self) -> list[tuple[str, str]]:
        """Each piece of text, after the role of its message."""
        found = []
        for message in self.messages:
            content = message.get("content")
            if not isinstance(content, str | list | None):
                raise ConceptLensError(
                    f"A message's content is a {type(content).__name__}. Give a string, or a list "
                    'of parts such as {"type": "text", "text": "…"}.'
                )
            parts = [{"text": content}] if isinstance(content, str) else content or []
            found += [(str(message["role"]), part["text"]) for part in parts if _is_text(part)]
        return found

    @property
    def has_only_text(self) -> bool:
        contents = [each.get("content") for each in self.messages]
        return all(_is_text(part) for each in contents if isinstance(each, list) for part in each)

    @property
    def is_unfinished(self) -> bool:
        """Whether it ends with the start of a reply, which a language model continues."""
        last = self.messages[-1]
        has_begun = bool(last.get("content")) and not last.get("tool_calls")
        return last["role"] == "assistant" and has_begun

    def with_texts(self, texts: Sequence[str]) -> Self:
        """With these in place of its own ``texts``."""
        waiting = iter(texts)

        def changed(message: Mapping[str, Any]) -> dict[str, Any]:
            content = message.get("content")
            if content is None:
                return dict(message)
            if isinstance(content, str):
                return {**message, "content": next(waiting)}
            parts = [{**p, "text": next(waiting)} if _is_text(p) else p for p in content]
            return {**message, "content": parts}

        return replace(self, messages=[changed(each) for each in self.messages])

    def as_given(self) -> Any:
        """What a function gets: the messages, or a request if there are tools."""
        if self.tools is None:
            return list(self.messages)
        return {"messages": list(self.messages), "tools": self.tools}

    def written(self, tokenizer: Any, *, for_reply: bool, continues: bool = False) -> str:
        """As the model's template writes it.

        Args:
            for_reply: whether the model answers it, as one that rates a whole chat does not.
            continues: whether that answer goes on with the last message.
        """
        if continues and not self.texts[-1][1].strip():  # All that it had begun with is masked.
            return replace(self, messages=self.messages[:-1]).written(tokenizer, for_reply=True)
        try:
            text = tokenizer.apply_chat_template(
                list(self.messages),
                tools=self.tools,
                tokenize=False,
                add_generation_prompt=for_reply and not continues,
                continue_final_message=continues,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ConceptLensError(
                f"The model's chat template refuses these messages: {str(error).rstrip('. ')}. "
                "Write them as the model's card does."
            ) from error
        return str(text)

    def space_before_reply(self, tokenizer: Any) -> str:
        """What the template puts between its prompt and a reply, as Mistral's puts a space."""
        reply = {"role": "assistant", "content": _ANY_REPLY}
        try:
            whole = replace(self, messages=[*self.messages, reply]).written(
                tokenizer, for_reply=False
            )
        except ConceptLensError:
            return ""
        rest = whole.removeprefix(self.written(tokenizer, for_reply=True))
        between = rest.partition(_ANY_REPLY)[0]
        return between if between.isspace() else ""


def are_chats(batch: object) -> bool:
    """Whether a batch is a list of chats, each ``as_given``."""
    return isinstance(batch, list) and bool(batch) and Chat.of(batch[0]) is not None


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
