"""Masking a text: by its tokens when there is a tokenizer, otherwise as a string."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import unique_names
from conceptlens.inputs.baselines import ARRAY_BASELINES
from conceptlens.inputs.players import KEPT
from conceptlens.inputs.views import TextView
from conceptlens.inputs.words import Phrases, Span, Words, merge_spans
from conceptlens.interactions.masking.base import Masker, presence
from conceptlens.network.network import Network
from conceptlens.network.tokens import tokenize


class StringMasker(Masker):
    """Removes or replaces words in the string itself, for a model that takes strings."""

    def __init__(self, text: str, *, players: Any, baseline: Any) -> None:
        self._view = TextView(text, tuple(_spans(text, players)))
        self.players = _names(self._view)
        self.inert = np.zeros(len(self.players), dtype=bool)
        if baseline == "mask":
            raise ConceptLensError(
                "This model has no tokenizer, so its mask token is unknown. Give tokenizer=, or "
                'the word to put in, as in baseline="[MASK]".'
            )
        _check_text_baseline(baseline, str)
        self._filler = "" if baseline in (None, "remove") else baseline
        self.baseline = f"the word {self._filler!r}" if self._filler else "removal"

    def __call__(self, coalitions: np.ndarray) -> list[str]:
        return [self._masked(coalition) for coalition in coalitions]

    def view(self) -> TextView:
        return self._view

    def _masked(self, coalition: np.ndarray) -> str:
        text, masked, position, gap = self._view.text, "", 0, ""
        for (start, end), present in zip(self._view.spans, coalition, strict=True):
            # A removed word leaves one gap behind, not two, and none at the start.
            gap = text[position:start] if position == 0 or (masked and not gap) else gap
            word = text[start:end] if present else self._filler
            if word:
                masked, gap = masked + gap + word, ""
            position = end
        return masked + text[position:]


class TokenMasker(Masker):
    """Replaces or removes the tokens of absent players. Special tokens stay."""

    def __init__(
        self,
        encoded: Mapping[str, torch.Tensor],
        owners: np.ndarray,
        players: tuple[str, ...],
        *,
        tokenizer: Any,
        baseline: Any,
        view: TextView | None = None,
    ) -> None:
        self._encoded, self._owners, self._tokenizer = encoded, owners, tokenizer
        self.players, self._view = players, view
        self.text = (
            view.text
            if view
            else tokenizer and tokenizer.decode(encoded["input_ids"], skip_special_tokens=True)
        )
        self._filler, self.baseline = _filler_token(tokenizer, baseline)
        changed = encoded["input_ids"].numpy() != self._filler
        self.inert = ~np.isin(np.arange(len(players)), owners[changed])

    def __call__(self, coalitions: np.ndarray) -> dict[str, torch.Tensor]:
        present = torch.from_numpy(presence(coalitions)[:, self._owners])
        batch = {key: row.repeat(len(present), 1) for key, row in self._encoded.items()}
        if self._filler is None:
            return self._without_absent(batch, present)
        batch["input_ids"] = torch.where(present, batch["input_ids"], self._filler)
        return batch

    def lengths(self, coalitions: np.ndarray) -> np.ndarray:
        sizes = np.bincount(self._owners[self._owners >= 0], minlength=len(self.players))
        return coalitions @ sizes * (self._filler is None)

    def view(self) -> TextView | None:
        return self._view

    def _without_absent(
        self, batch: dict[str, torch.Tensor], present: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        present = present & batch.get("attention_mask", present).bool()
        lengths = present.sum(dim=1)
        order = (~present).argsort(dim=1, stable=True)[:, : max(int(lengths.max()), 1)]
        batch = {key: rows.gather(1, order) for key, rows in batch.items()}
        attended = present.gather(1, order)
        tokens = torch.where(attended, batch["input_ids"], self._tokenizer.pad_token_id or 0)
        if (lengths == 0).any():
            tokens[lengths == 0, 0] = _opening_token(self._tokenizer)
            attended[:, 0] = True
        return {**batch, "input_ids": tokens, "attention_mask": attended.long()}


def text_masker(text: str, network: Network, *, players: Any, baseline: Any) -> Masker:
    """Words or phrases as players, found in the tokens through the tokenizer's offsets."""
    tokenizer = network.bundle.tokenizer
    if tokenizer is None:
        return StringMasker(text, players=players, baseline=baseline)
    if not getattr(tokenizer, "is_fast", False):
        raise ConceptLensError(
            "The tokenizer does not give offsets, which tie tokens to words. "
            "Give a fast Hugging Face tokenizer, or a function that takes a list of strings."
        )
    encoded = {key: rows[0] for key, rows in tokenize(network.bundle, [text]).items()}
    located = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True)
    added = np.array(located["special_tokens_mask"], dtype=bool)
    offsets = [_trimmed(text, span) for span in located["offset_mapping"]]
    spans = merge_spans(_spans(text, players), offsets)
    # A token of spaces alone goes with the word after it.
    ends = [end for _, end in spans]
    owners = np.searchsorted(ends, [start for start, _ in offsets], side="right")
    used, ranks = np.unique(owners.clip(max=len(spans) - 1)[~added], return_inverse=True)
    if not len(used):
        raise ConceptLensError(f"The tokenizer finds no token in {text!r}. Give some words.")
    owners[added], owners[~added] = KEPT, ranks
    view = TextView(text, tuple(spans[index] for index in used))
    return TokenMasker(
        encoded, owners, _names(view), tokenizer=tokenizer, baseline=baseline, view=view
    )


def encoding_masker(
    x: Mapping[str, Any], network: Network, *, players: Any, baseline: Any
) -> Masker:
    """Each token of a tokenizer's dictionary as a player, apart from padding and special tokens."""
    tokenizer = network.bundle.tokenizer
    encoded = {key: torch.as_tensor(row).cpu().squeeze() for key, row in x.items()}
    tokens = encoded["input_ids"]
    if players is not None or any(row.ndim != 1 for row in encoded.values()):
        raise ConceptLensError(
            "A tokenizer's dictionary must hold one text, and its players are its tokens. "
            "For words or phrases, give the text itself and tokenizer=."
        )
    special = set(getattr(tokenizer, "all_special_ids", ())) - {
        getattr(tokenizer, "unk_token_id", None)
    }
    attended = encoded.get("attention_mask", torch.ones_like(tokens)).numpy().astype(bool)
    playing = attended & ~np.isin(tokens.numpy(), list(special))
    names = (
        [f"token {position}" for position in np.flatnonzero(playing)]
        if tokenizer is None
        else tokenizer.convert_ids_to_tokens(tokens[playing].tolist())
    )
    owners = np.where(playing, playing.cumsum() - 1, KEPT)
    return TokenMasker(encoded, owners, unique_names(names), tokenizer=tokenizer, baseline=baseline)


def _spans(text: str, players: Any) -> list[Span]:
    if isinstance(players, Sequence) and not isinstance(players, str):
        players = Phrases(players)
    if not isinstance(players, Words | Phrases | None):
        raise ConceptLensError(f"players={players!r} cannot divide a text. Give Words or Phrases.")
    spans = (players or Words())._spans(text)
    if not spans:
        raise ConceptLensError("The text is empty. Give at least one word.")
    return spans


def _names(view: TextView) -> tuple[str, ...]:
    return unique_names(view.text[start:end] for start, end in view.spans)


def _trimmed(text: str, span: Span) -> Span:
    start, end = span
    return end - len(text[start:end].lstrip()), end


def _check_text_baseline(baseline: Any, allowed: Any) -> None:
    if baseline is not None and (not isinstance(baseline, allowed) or baseline in ARRAY_BASELINES):
        raise ConceptLensError(
            f'baseline={baseline!r} does not apply to text. Give "mask", "remove", or the word '
            "to put in."
        )


def _filler_token(tokenizer: Any, baseline: Any) -> tuple[int | None, str]:
    """The id that replaces a masked token, or None to remove it, and its description."""
    if isinstance(baseline, torch.Tensor) and baseline.numel() == 1:
        baseline = int(baseline)
    _check_text_baseline(baseline, str | Integral)
    if isinstance(baseline, Integral):
        return int(baseline), f"token {baseline}"
    if tokenizer is None:
        raise ConceptLensError(
            "Masking tokens needs the mask token. Give tokenizer=, or baseline= a token's id."
        )
    if baseline == "remove" or (baseline is None and tokenizer.mask_token_id is None):
        return None, "removal"
    if baseline in (None, "mask"):
        if tokenizer.mask_token_id is None:
            raise ConceptLensError('The tokenizer has no mask token. Use baseline="remove".')
        return tokenizer.mask_token_id, f"the mask token {tokenizer.mask_token}"
    tokens = tokenizer(baseline, add_special_tokens=False)["input_ids"]
    if len(tokens) != 1 or (
        tokens[0] == tokenizer.unk_token_id and baseline != tokenizer.unk_token
    ):
        raise ConceptLensError(
            f'The baseline {baseline!r} is not one known token. Give "mask", "remove" or a token.'
        )
    return tokens[0], f"the token {baseline!r}"


def _opening_token(tokenizer: Any) -> int:
    """A model cannot read no tokens at all; an empty text is its start-of-text token."""
    for name in ("bos_token_id", "eos_token_id", "unk_token_id", "pad_token_id"):
        if (token := getattr(tokenizer, name, None)) is not None:
            return int(token)
    raise ConceptLensError(
        "With every word removed no token is left, and the tokenizer has no special one. "
        "Give baseline= a token to put in."
    )
