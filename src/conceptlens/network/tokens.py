"""From texts to tokens, in batches that need no padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.network.batches import Batch, is_pairs, map_leaves
from conceptlens.readers.bundle import ModelBundle


def tokenize(bundle: ModelBundle, texts: Batch, *, special: bool = True) -> dict[str, torch.Tensor]:
    """Texts, or two lists that hold pairs, padded on the right. It never truncates."""
    tokenizer: Any = bundle.tokenizer
    sides = texts if is_pairs(texts) else (texts,)
    encoded = tokenizer(
        *map(list, sides), add_special_tokens=special, return_attention_mask=True, verbose=False
    )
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


def check_length(bundle: ModelBundle, tokens: int, text: str) -> None:
    """Refuse a text that is longer than the model accepts."""
    model = getattr(bundle.model, "module", bundle.model)
    places = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    limits = [getattr(bundle.tokenizer, "model_max_length", None), places]
    if places and tokens > places - 8:
        # RoBERTa and its kin number their places from the one after the padding's.
        limits += [
            table.num_embeddings - table.padding_idx - 1
            for name, table in model.named_modules()
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None)
        ]
    if tokens > (limit := min((each for each in limits if each and each > 0), default=tokens)):
        raise ConceptLensError(
            f"The text that starts {text[:40]!r} has {tokens:,} tokens, and the model accepts "
            f"{limit:,}. Shorten it: nothing is truncated for you."
        )


def special_tokens(tokenizer: object) -> list[int]:
    """The ids that stand for no word."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    return [token for token in getattr(tokenizer, "all_special_ids", ()) if token != unknown]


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
