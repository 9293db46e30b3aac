"""From texts to tokens, in batches that need no padding."""

import itertools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.network.batches import Batch, is_pairs, map_leaves
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import unwrapped

# A model may keep its first few positions for padding, as RoBERTa does two. Finding that out walks
# all its modules, so it is done only for a text that comes this near the limit.
_NEAR_THE_LIMIT = 8
_QUOTED_CHARACTERS = 40  # Enough to recognise a text by.


@dataclass(frozen=True, eq=False)
class Prompt:
    """The one text that is explained, in which a task may have to find its target.

    Attributes:
        tokens: a batch of one row.
        offsets: each token's ``(start, end)`` in ``text``, if masking moves no token.
        sides: each token's text in a pair, 0 or 1; None for a token that the tokenizer added.
        is_chat: whether the model answers it with a whole reply.
        joint: what stands between it and a continuation; None for what a writer would put.
        sources: each player's ``(start, end)`` in ``text``, if they are sources or sentences.
    """

    text: str = ""
    tokens: Mapping[str, torch.Tensor] | None = None
    offsets: Sequence[tuple[int, int]] = ()
    sides: Sequence[int | None] = ()
    is_chat: bool = False
    joint: str | None = None
    sources: Sequence[tuple[int, int]] = ()


NO_PROMPT = Prompt()


def tokenize(bundle: ModelBundle, texts: Batch, *, special: bool = True) -> dict[str, torch.Tensor]:
    """Texts, or two lists that hold pairs, padded on the right. It never truncates."""
    tokenizer: Any = bundle.tokenizer
    sides = texts if is_pairs(texts) else (texts,)
    options = {"return_attention_mask": True, "verbose": False}
    encoded = tokenizer(*map(list, sides), add_special_tokens=special, **options)
    for row in [k for k, text in enumerate(sides[0]) if special and is_opened(tokenizer, text)]:
        alone = tokenizer(*(side[row] for side in sides), add_special_tokens=False, **options)
        for key, values in alone.items():
            encoded[key][row] = values
    longest = int(np.argmax(list(map(len, encoded["input_ids"]))))
    check_length(bundle, len(encoded["input_ids"][longest]), sides[0][longest])
    return {
        key: torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row, dtype=torch.long) for row in rows],
            batch_first=True,
            padding_value=(tokenizer.pad_token_id or 0) if key == "input_ids" else 0,
        )
        for key, rows in encoded.items()
    }


def accepted(bundle: ModelBundle, tokens: int) -> int:
    """How many tokens the model accepts; exactly, if that is near ``tokens`` or fewer."""
    model = getattr(bundle.model, "module", bundle.model)
    places = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    limits = [getattr(bundle.tokenizer, "model_max_length", None), places]
    if places and tokens > places - _NEAR_THE_LIMIT:
        # RoBERTa and its kin number their places from the one after the padding's.
        limits += [
            table.num_embeddings - table.padding_idx - 1
            for name, table in model.named_modules()
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None)
        ]
    return int(min((each for each in limits if each and each > 0), default=tokens))


def check_length(bundle: ModelBundle, tokens: int, text: str) -> None:
    """Refuse a text that is longer than the model accepts."""
    limit = accepted(bundle, tokens)
    if tokens > limit:
        raise ConceptLensError(
            f"The text that starts {text[:_QUOTED_CHARACTERS]!r} has {tokens:,} tokens, and the "
            f"model accepts {limit:,}. Shorten it: nothing is truncated for you."
        )


def cut_to_fit(bundle: ModelBundle, texts: Sequence[Any]) -> list[Any]:
    """Each text, or the longest start of it that the model accepts.

    The two texts of a pair are cut to the same most characters, so the longer loses first.
    """
    tokenizer: Any = bundle.tokenizer
    counts = token_counts(bundle, texts)
    limit = accepted(bundle, max(counts))

    def start_of(text: Any) -> Any:
        sides = (text,) if isinstance(text, str) else text

        def tokens(end: int) -> int:
            return len(tokenizer(*(side[:end] for side in sides), verbose=False)["input_ids"])

        end = bisect_right(range(max(map(len, sides))), limit, key=tokens) - 1
        return text[:end] if isinstance(text, str) else tuple(side[:end] for side in sides)

    return [start_of(text) if n > limit else text for text, n in zip(texts, counts, strict=True)]


def token_counts(bundle: ModelBundle, texts: Sequence[Any]) -> list[int]:
    """The length of each text or pair of texts, with the tokens that are added to it."""
    tokenizer: Any = bundle.tokenizer
    sides = [texts] if isinstance(texts[0], str) else zip(*texts, strict=True)
    return [len(ids) for ids in tokenizer(*map(list, sides), verbose=False)["input_ids"]]


def is_opened(tokenizer: object, text: str) -> bool:
    """Whether a text starts with the opening token, as one from a chat template does."""
    openings = (getattr(tokenizer, name, None) for name in ("bos_token", "cls_token"))
    return text.lstrip().startswith(tuple(filter(None, openings)))


def special_tokens(tokenizer: object) -> list[int]:
    """The ids that stand for no word."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    found = {*getattr(tokenizer, "all_special_ids", ()), *(k for k in added if added[k].special)}
    return sorted(found - {getattr(tokenizer, "unk_token_id", None)})


def decoder_opening(bundle: ModelBundle) -> list[int]:
    """What a decoder reads before a reply: its start token, and those that open every target."""
    model = unwrapped(bundle.model, adapters=True)
    tokenizer = bundle.tokenizer
    starts = (
        getattr(each, "decoder_start_token_id", None)
        for each in (model.generation_config, model.config)
    )
    start = next((each for each in starts if each is not None), None)
    if start is None:
        raise ConceptLensError(
            "The model does not say which token starts its decoder. "
            "Set decoder_start_token_id in its config."
        )
    forced = getattr(model.generation_config, "forced_bos_token_id", None)
    if forced is not None:
        return [start, forced]
    # A multilingual decoder is told its language by its start token, or else by the next one.
    usual = [getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad")]
    if getattr(tokenizer, "tgt_lang", "") is None and start in usual:
        raise ConceptLensError(
            "The model translates into many languages, and its tokenizer names none. Give a "
            'tokenizer that does, as AutoTokenizer.from_pretrained(name, tgt_lang="fra_Latn").'
        )
    target = [] if tokenizer is None else tokenizer(text_target="a")["input_ids"]
    return [start, *itertools.takewhile(special_tokens(tokenizer).__contains__, target)]


def with_decoder_tokens(bundle: ModelBundle, batch: Batch, said: Sequence[int] = ()) -> Batch:
    """An encoder-decoder's batch, with the decoder's opening and what has been ``said``."""
    prompts = batch["input_ids"]
    tokens = prompts.new_tensor([*decoder_opening(bundle), *said])
    return {**batch, "decoder_input_ids": tokens.repeat(len(prompts), 1)}


def by_length(encoded: Mapping[str, torch.Tensor]) -> list[tuple[np.ndarray, Batch]]:
    """The rows that have the same padding, with their batch less that padding."""
    attended = encoded["attention_mask"].cpu().numpy() != 0
    width = attended.shape[1]
    ends = np.column_stack([attended.argmax(axis=1), width - attended[:, ::-1].argmax(axis=1)])

    def part(start: int, stop: int) -> tuple[np.ndarray, Batch]:
        rows = np.flatnonzero((ends == (start, stop)).all(axis=1))
        return rows, map_leaves(
            lambda leaf: leaf[rows, start:stop] if leaf.shape[1:2] == (width,) else leaf[rows],
            encoded,
        )

    return [part(*each) for each in np.unique(ends, axis=0).tolist()]
