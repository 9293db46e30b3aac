"""``openai:NAME``: a model behind an OpenAI-compatible server, through the official SDK."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.readers.chats import Chat
from conceptlens.readers.replies import Reply, Step

CALLS_AT_ONCE = 8  # A judgement: within the rate limits of most paid plans.
_RETRIES = 5  # The SDK waits longer each time, about 15 seconds in all, or as the server asks.
_SECONDS_FOR_A_REPLY = 120
_LONGEST_REPLY = 256  # In tokens: room for an answer that comes after a few sentences.
_RIVALS = 5  # The most that every server with log-probabilities allows.
_LONGEST_QUOTED_ERROR = 300
_NO_TEXT = "…"  # For a message that is all masked, since many servers refuse an empty one.
_NO_KEY = "no-key"  # The SDK needs one, although a server of one's own may not.
# What is asked of a server until it refuses, by the word that its refusal would have.
_WISHES: dict[str, dict[str, Any]] = {
    "logprobs": {"logprobs": True, "top_logprobs": _RIVALS},
    "temperature": {"temperature": 0},
    "max_tokens": {"max_tokens": _LONGEST_REPLY},
}
_REMEDIES = {
    401: "Check OPENAI_API_KEY.",
    403: "Check that the key in OPENAI_API_KEY may use this model.",
    404: "Check the model's name, and that OPENAI_BASE_URL ends as the API's does, in /v1.",
    429: "Wait for the rate limit, or give a lower batch_size= (--batch-size).",
}


class ServerFailure(ConceptLensError):
    """A server gave no reply, even after the SDK's retries."""


class Served:
    """A function from chats to their replies. It reads the server and the key as the SDK does.

    Attributes:
        known: the replies so far by a digest of their request, for all who ask this model.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.known: dict[str, Reply] = {}
        self._sdk: Any = import_extra("openai", extra="openai", purpose="A served model")
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not key and not os.environ.get("OPENAI_BASE_URL"):
            raise ConceptLensError(
                "Set OPENAI_API_KEY to the key, or OPENAI_BASE_URL to the address of your own "
                "server, such as http://localhost:8000/v1."
            )
        self._client = self._sdk.OpenAI(
            api_key=key or _NO_KEY, max_retries=_RETRIES, timeout=_SECONDS_FOR_A_REPLY
        )
        self._wishes = dict(_WISHES)
        self._is_settled = False

    def __reduce__(self) -> tuple[Any, ...]:
        """The key never travels. A worker reads its own."""
        return Served, (self.name,)

    @property
    def address(self) -> str:
        """Of the server, without any password in it."""
        url = self._client.base_url
        return f"{url.host}{f':{url.port}' if url.port else ''}{url.path}"

    def __call__(self, chats: Sequence[Any]) -> list[Reply]:
        found = dict(self.replies(chats))
        return [found[k] for k in range(len(chats))]

    def replies(self, chats: Sequence[Any]) -> Iterator[tuple[int, Reply]]:
        """Each with its position, as they come. All that were paid for come before any error."""
        waiting = list(enumerate(chats))
        if waiting and not self._is_settled:  # One call alone finds out what the server allows.
            yield 0, self._reply(waiting.pop(0)[1])
        failure = None
        pool = ThreadPoolExecutor(CALLS_AT_ONCE)
        try:
            calls = {pool.submit(self._reply, chat): place for place, chat in waiting}
            for call in as_completed(calls):
                if call.cancelled():
                    continue
                if call.exception() is None:
                    yield calls[call], call.result()
                    continue
                failure = failure or call.exception()
                for each in calls:
                    each.cancel()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _reply(self, given: Any) -> Reply:
        chat = Chat.of(given) or Chat([{"role": "user", "content": given}])
        chat = chat.with_texts([text if text.strip() else _NO_TEXT for _, text in chat.texts])
        choice = self._choice(chat)
        reply = _read(choice)
        if not reply.text.strip():
            # A model that reasons first may have used up its tokens. Any other is asked once more.
            if getattr(choice, "finish_reason", None) == "length":
                self._wishes.pop("max_tokens", None)
            reply = _read(self._choice(chat))
        self._is_settled = True
        return reply

    def _choice(self, chat: Chat) -> Any:
        request = {"model": self.name, "messages": chat.messages}
        if chat.tools:
            request["tools"] = chat.tools
        for wish in list(self._wishes.values()):
            request |= wish
        try:
            completion = self._client.chat.completions.create(**request)
        except (self._sdk.OpenAIError, ValueError) as error:
            if self._gives_up_a_wish(error):
                return self._choice(chat)
            # Not chained, since the server's own words may hold the key.
            raise ServerFailure(self._explained(error)) from None
        if not hasattr(completion, "choices"):
            raise ServerFailure(f"{self.address} gave no chat completion. {_REMEDIES[404]}")
        return completion.choices[0] if completion.choices else None

    def _gives_up_a_wish(self, error: Exception) -> bool:
        """The one that the refusal names, or else the one that servers most often lack."""
        if self._is_settled or getattr(error, "status_code", None) not in (400, 403, 422):
            return False
        named = next((word for word in self._wishes if word in str(error)), "logprobs")
        return self._wishes.pop(named, None) is not None

    def _explained(self, error: Exception) -> str:
        said = str(error).replace(self._client.api_key, "[the key]")[:_LONGEST_QUOTED_ERROR]
        usual = "Check that the server runs, and that OPENAI_BASE_URL names it."
        if hasattr(error, "status_code"):
            usual = "Check the messages, and the server's own log."
        remedy = _REMEDIES.get(getattr(error, "status_code", 0), usual)
        return f"{self.name} at {self.address} gave no reply: {said.rstrip('. ')}. {remedy}"


def _read(choice: Any) -> Reply:
    """A call of a tool is a reply too, written as its name and its arguments."""
    message = getattr(choice, "message", None)
    if message is None:
        return Reply("")
    calls = [each.function for each in message.tool_calls or ()]
    if calls:
        written = [f"{each.name} {each.arguments}" for each in calls]
        return Reply(" ".join([message.content or "", *written]).strip())
    steps = []
    for step in getattr(choice.logprobs, "content", None) or ():
        rivals = {each.token: each.logprob for each in step.top_logprobs or ()}
        steps.append(Step(step.token, rivals | {step.token: step.logprob}))
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
    return Reply(content, tuple(steps)).without_thoughts()
