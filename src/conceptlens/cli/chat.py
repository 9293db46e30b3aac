"""``--chat`` and ``--source``. It loads the library, as ``inputs.py`` does."""

import json
from pathlib import Path
from typing import Any

import conceptlens as cl
from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.chats import Chat
from conceptlens.readers.text import normalised, read_text


def read_chat(path: Path, sources: list[Path]) -> tuple[Any, cl.Spans | None]:
    """The messages in a JSON file, and each source's text, which must stand in one of them."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConceptLensError(
            f"{path} is not JSON: {error}. Save the messages as a JSON list."
        ) from error
    chat = Chat.of(content)
    if chat is None:
        raise ConceptLensError(
            f'{path} has no messages. Write [{{"role": "user", "content": "…"}}].'
        )
    # Line ends and accents are written as in the sources, however either file was saved.
    chat = chat.with_texts([normalised(text) for _, text in chat.texts])
    contents = "\0".join(text for _, text in chat.texts)
    texts = [read_text(file).strip() for file in sources]
    for file, text in zip(sources, texts, strict=True):
        if not text or text not in contents:
            raise ConceptLensError(
                f"The text of {file} is not in the messages of {path}. A source marks a part "
                "of the chat, so it must appear there exactly as in its file."
            )
    return chat.as_given(), cl.Spans(texts) if texts else None
