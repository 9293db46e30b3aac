"""Chats and long texts on the command line. It loads the library, as ``inputs.py`` does."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import conceptlens as cl
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Assumption, annotated
from conceptlens.inputs.views import TextView
from conceptlens.network.network import Network
from conceptlens.readers.text import normalised, read_text

_LONG_WORDS, _LONG_SENTENCES = 40, 3
_CLOSER_WORDS, _CLOSER_BUDGET = 20, 384


def read_chat(path: Path, sources: list[Path]) -> tuple[list[dict[str, str]], cl.Spans | None]:
    """The messages in a JSON file, and each source's text, which must stand in one of them."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConceptLensError(
            f"{path} is not JSON: {error}. Save the messages as a JSON list."
        ) from error
    messages: Any = content.get("messages") if isinstance(content, dict) else content
    is_list = isinstance(messages, list) and messages
    if not is_list or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise ConceptLensError(
            f'{path} has no messages. Write [{{"role": "user", "content": "…"}}].'
        )
    # Line ends and accents are written as in the sources, however either file was saved.
    messages = [
        {k: normalised(v) if isinstance(v, str) else v for k, v in m.items()} for m in messages
    ]
    contents = "\0".join(str(each.get("content")) for each in messages)
    texts = [read_text(file).strip() for file in sources]
    for file, text in zip(sources, texts, strict=True):
        if not text or text not in contents:
            raise ConceptLensError(
                f"The text of {file} is not in the messages of {path}. A source marks a part "
                "of the chat, so it must appear there exactly as in its file."
            )
    return messages, cl.Spans(texts) if texts else None


def is_long(model: cl.ModelBundle, x: object) -> bool:
    """Whether a text is better explained by its sentences."""
    if not isinstance(x, str) or len(x.split()) <= _LONG_WORDS:
        return False
    is_placed = Network(model).outputs in ("token_labels", "masked_token")
    return not is_placed and len(cl.Sentences()._spans(x)) >= _LONG_SENTENCES


def explain_long(model: cl.ModelBundle, text: str, **options: Any) -> cl.Explanation:
    """By sentences, and then by the words of the strongest ones, without the rest of the text."""
    whole = cl.explain(model, text, **options)
    assert isinstance(whole.view, TextView)
    sentences = [text[start:end] for start, end in whole.view.spans]
    order = np.argsort(-np.abs(whole.shapley()), kind="stable")
    words = np.cumsum([len(sentences[k].split()) for k in order])
    chosen = sorted(order[: max((words <= _CLOSER_WORDS).sum(), 1)].tolist())
    target = options["target"]
    if target is None:
        target = whole.target if whole.leading or not whole.target_name else whole.target_name
    closer: dict[str, Any] = options | {
        "players": None,
        "target": target,
        "method": "auto",
        "budget": options["budget"] or _CLOSER_BUDGET,
    }
    look = cl.explain(model, " ".join(sentences[k] for k in chosen), **closer)
    numbers = ", ".join(str(k + 1) for k in chosen)
    said = (
        f"These are the words of the strongest sentences ({numbers}), without the rest of the text."
    )
    return replace(whole, closer_look=annotated(look, [Assumption(said)]))
