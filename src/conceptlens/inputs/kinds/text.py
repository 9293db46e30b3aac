"""A text or a pair of texts: as tokens when there is a tokenizer, and otherwise as strings.

A pair is shown, and divided into players, as one text with a line break between its sides.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt
from conceptlens.core.text import unique_names
from conceptlens.inputs.decoding import is_pair
from conceptlens.inputs.kinds.base import (
    Kind,
    Masking,
    affordable_budget,
    check_player_count,
    presence,
)
from conceptlens.inputs.masking.baselines import ARRAY_BASELINES
from conceptlens.inputs.masking.players import KEPT
from conceptlens.inputs.masking.words import Division, Phrases, Sentences, Span, Words, merge_spans
from conceptlens.inputs.views import TextView
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.network.tokens import Prompt, is_opened, special_tokens, tokenize
from conceptlens.readers.heads import PLACED_HEADS, has_decoder

_PLACED = [task for _, task, _ in PLACED_HEADS]
_TWO_BLANKS = (
    "Two fully masked texts are alike, so their cosine similarity is high. An OR concept of all "
    "the words only cancels that high starting value, and it lowers every word's Shapley value "
    "equally."
)


class StringMasker(Kind):
    """Removes or replaces words in the string itself, for a model that takes strings."""

    alternatives = ("remove", "_")

    def __init__(self, x: str | tuple[str, str], network: Network, masking: Masking) -> None:
        self._sides = _sides(x)
        baseline = masking.baseline
        self._view = _view(x, _spans(x, masking.players), masking.players)
        self.first_tower = self._view._first_side if network.towers else None
        self.players = _names(self._view)
        self.inert = np.zeros(len(self.players), dtype=bool)
        self.prompt = Prompt(self._view.text, sources=self._view.spans if self._view.unit else ())
        if self.first_tower is not None and network.towers and network.towers.score == "cosine":
            note_doubt(_TWO_BLANKS)
        if baseline == "mask" and network.towers:
            baseline = getattr(network.towers.tokenizer, "mask_token", None) or baseline
        if baseline == "mask":
            raise ConceptLensError(
                "This model has no tokenizer, so its mask token is unknown. Give tokenizer=, or "
                'the word to put in, as in baseline="[MASK]".'
            )
        _check_text_baseline(baseline, str)
        self._filler = "" if baseline in (None, "remove") else baseline
        self.baseline = f"the word {self._filler!r}" if self._filler else "removal"

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        return isinstance(x, str) or is_pair(x)

    @classmethod
    def preview(cls, x: Any, network: Network) -> str:
        return " | ".join(_sides(x))

    def __call__(self, coalitions: np.ndarray) -> Batch:
        first = len(self._sides[0])
        whole = len(self._view.text)
        texts = [self._masked(coalition, 0, first) for coalition in coalitions]
        if len(self._sides) == 1:
            return texts
        return texts, [self._masked(coalition, first + 1, whole) for coalition in coalitions]

    def view(self) -> TextView:
        return self._view

    def _masked(self, coalition: np.ndarray, begin: int, stop: int) -> str:
        text = self._view.text
        masked = ""
        position = begin
        gap = ""
        for (start, end), present in zip(self._view.spans, coalition, strict=True):
            if not begin <= start < stop:
                continue
            # A removed word leaves one gap behind, not two, and none at the start.
            if position == begin or (masked and not gap):
                gap = text[position:start]
            word = text[start:end] if present else self._filler
            if word:
                masked = masked + gap + word
                gap = ""
            position = end
        return masked + text[position:stop]


class TokenMasker(Kind):
    """A tokenizer's dictionary, whose players are its tokens apart from padding and special ones.

    The tokens of absent players are replaced or removed.
    """

    _view: TextView | None = None
    _device = torch.device("cpu")
    gives_tokens = True

    def __init__(self, x: Mapping[str, Any], network: Network, masking: Masking) -> None:
        tokenizer = network.bundle.tokenizer
        encoded = {key: torch.as_tensor(row).cpu().squeeze() for key, row in x.items()}
        self._device = torch.as_tensor(x["input_ids"]).device
        if masking.players is not None or any(row.ndim != 1 for row in encoded.values()):
            raise ConceptLensError(
                "A tokenizer's dictionary must contain one text, and takes no players=, as each "
                "token is a player. For words or phrases, give the text itself and tokenizer=."
            )
        ((_, unpadded),) = network.unpadded({key: row[None] for key, row in encoded.items()})
        encoded = {key: rows[0] for key, rows in unpadded.items()}
        tokens = encoded["input_ids"]
        attended = encoded.get("attention_mask", torch.ones_like(tokens)).numpy().astype(bool)
        playing = attended & ~np.isin(tokens.numpy(), special_tokens(tokenizer))
        names = [f"token {position}" for position in np.flatnonzero(playing)]
        if tokenizer is not None:
            names = tokenizer.convert_ids_to_tokens(tokens[playing].tolist())
            self.prompt = Prompt(self.preview(encoded, network))
        self.players = unique_names(names)
        self._set_tokens(encoded, np.where(playing, playing.cumsum() - 1, KEPT), tokenizer, masking)

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        return isinstance(x, Mapping) and "input_ids" in x

    @classmethod
    def preview(cls, x: Any, network: Network) -> str:
        tokenizer = network.bundle.tokenizer
        if tokenizer is None:
            return ", ".join(map(str, x["input_ids"].tolist()))
        return str(tokenizer.decode(x["input_ids"], skip_special_tokens=True))

    def __call__(self, coalitions: np.ndarray) -> dict[str, torch.Tensor]:
        batch: dict[str, torch.Tensor] = self._on(self._device, coalitions)(slice(None))
        return batch

    def staged(self, network: Network, coalitions: np.ndarray) -> Callable[[slice], Batch]:
        return self._on(self._device if network.module is None else network.device, coalitions)

    def lengths(self, coalitions: np.ndarray) -> np.ndarray:
        if self._filler is not None:
            return super().lengths(coalitions)
        sizes = np.bincount(self._owners[self._owners >= 0], minlength=len(self.players))
        return coalitions @ sizes

    def view(self) -> TextView | None:
        return self._view

    def _set_tokens(
        self, encoded: dict[str, torch.Tensor], owners: np.ndarray, tokenizer: Any, masking: Masking
    ) -> None:
        self._encoded = encoded
        self._owners = owners
        self._tokenizer = tokenizer
        self._filler, self.baseline = _filler_token(tokenizer, masking.baseline)
        self.alternatives = ("mask", "remove", getattr(tokenizer, "unk_token", None) or "_")
        changed = encoded["input_ids"].numpy() != self._filler
        self.inert = ~np.isin(np.arange(len(self.players)), owners[changed])

    def _on(self, device: torch.device, coalitions: np.ndarray) -> Callable[[slice], Batch]:
        """The lengths are counted here, so that no batch waits to be told them by the device."""
        present = presence(coalitions)[:, self._owners]
        if self._filler is None and "attention_mask" in self._encoded:
            present &= self._encoded["attention_mask"].numpy() != 0
        lengths = present.sum(axis=1)
        flags = torch.from_numpy(present).to(device)
        encoded = {key: row.to(device) for key, row in self._encoded.items()}

        def batch(rows: slice) -> Batch:
            whole = {key: row.repeat(len(lengths[rows]), 1) for key, row in encoded.items()}
            if self._filler is None:
                return self._without_absent(whole, flags[rows], lengths[rows])
            return whole | {"input_ids": whole["input_ids"].where(flags[rows], self._filler)}

        return batch

    def _without_absent(
        self, batch: dict[str, torch.Tensor], present: torch.Tensor, lengths: np.ndarray
    ) -> dict[str, torch.Tensor]:
        order = (~present).byte().argsort(dim=1, stable=True)[:, : max(lengths.max(), 1)]
        batch = {key: rows.gather(1, order) for key, rows in batch.items()}
        attended = present.gather(1, order)
        tokens = batch["input_ids"].where(attended, self._tokenizer.pad_token_id or 0)
        if not lengths.all():
            tokens[:, 0] = tokens[:, 0].where(attended[:, 0], _opening_token(self._tokenizer))
            attended[:, 0] = True
        return {**batch, "input_ids": tokens, "attention_mask": attended.long()}


class TextMasker(TokenMasker):
    """Words or phrases as players, found in the tokens through the tokenizer's offsets."""

    def __init__(self, x: str | tuple[str, str], network: Network, masking: Masking) -> None:
        tokenizer: Any = network.bundle.tokenizer
        if not getattr(tokenizer, "is_fast", False):
            raise ConceptLensError(
                "The tokenizer does not give offsets, which tie tokens to words. "
                "Give a fast Hugging Face tokenizer, or a function that takes a list of strings."
            )
        sides = _sides(x)
        text = "\n".join(_sides(x))
        _check_words(x, masking.players)
        batch = tokenize(network.bundle, [x] if isinstance(x, str) else ([x[0]], [x[1]]))
        encoded = {key: rows[0] for key, rows in batch.items()}
        adds = not is_opened(tokenizer, sides[0])
        located = tokenizer(*sides, return_offsets_mapping=True, add_special_tokens=adds)
        owned_by = located.sequence_ids()
        shifts = [len(sides[0]) + 1 if side == 1 else 0 for side in owned_by]
        offsets = [
            _trimmed(text, (start + shift, end + shift))
            for (start, end), shift in zip(located["offset_mapping"], shifts, strict=True)
        ]
        is_written = np.array([side is not None for side in owned_by], dtype=bool)
        is_special = is_written & np.isin(encoded["input_ids"].numpy(), special_tokens(tokenizer))
        added = ~is_written | is_special
        words = _spans(x, masking.players, [offsets[k] for k in np.flatnonzero(is_special)])
        if not words or added.all():
            raise ConceptLensError(f"The tokenizer finds no token in {x!r}. Give some words.")
        spans = merge_spans(words, offsets)
        # A token of spaces alone goes with the word after it.
        ends = [end for _, end in spans]
        owners = np.searchsorted(ends, [start for start, _ in offsets], side="right")
        used, ranks = np.unique(owners.clip(max=len(spans) - 1)[~added], return_inverse=True)
        owners[added] = KEPT
        owners[~added] = ranks
        self._view = _view(x, [spans[index] for index in used], masking.players)
        self.players = _names(self._view)
        is_placed = network.outputs in _PLACED and not callable(masking.score)
        by_sentences = isinstance(masking.players, Sentences)
        if by_sentences and masking.baseline is None and not is_placed:
            masking = replace(masking, baseline="remove")
        self._set_tokens(encoded, owners, tokenizer, masking)
        self.prompt = Prompt(text, batch, () if self._filler is None else offsets, owned_by)
        if is_placed:
            self.alternatives = tuple(each for each in self.alternatives if each != "remove")
        if by_sentences or has_decoder(network.module) or is_placed:
            self.budget = affordable_budget(network, len(owners), len(self.players))
        if adds and tokenizer.sep_token_id in encoded["input_ids"].numpy()[is_special]:
            note_doubt(
                f"The text contains {tokenizer.sep_token}, but was read as one text. For a pair "
                "with the right segment ids, give (first, second), or --text and --text-pair."
            )

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        return network.takes_text and StringMasker.takes(x, network, masking)

    @classmethod
    def preview(cls, x: Any, network: Network) -> str:
        return StringMasker.preview(x, network)


def _sides(x: str | tuple[str, str]) -> tuple[str, ...]:
    return (x,) if isinstance(x, str) else x


def _check_words(x: str | tuple[str, str], players: Any) -> None:
    if not all(side.strip() for side in _sides(x)):
        raise ConceptLensError("The text is empty. Give at least one word.")
    if players is None or isinstance(players, Words):  # Before the slow work on a whole book.
        check_player_count(sum(len(side.split()) for side in _sides(x)))


def _spans(x: str | tuple[str, str], players: Any, blanks: Sequence[Span] = ()) -> list[Span]:
    """The players of a text, which has no words in ``blanks``."""
    if isinstance(players, Sequence) and not isinstance(players, str):
        players = Phrases(players)
    if not isinstance(players, Division | None):
        raise ConceptLensError(
            f"players={players!r} cannot divide a text. Give Words, Phrases, Sentences or Spans."
        )
    _check_words(x, players)
    text = "\n".join(_sides(x))
    border = len(_sides(x)[0])
    for start, end in blanks:
        text = text[:start] + " " * (end - start) + text[end:]
    spans = []
    for start, end in (players or Words())._spans(text):
        if start < border < end:
            first_end = len(text[:border].rstrip())
            spans += [_trimmed(text, (start, first_end)), _trimmed(text, (border, end))]
        else:
            spans.append((start, end))
    return spans


def _view(x: str | tuple[str, str], spans: list[Span], players: Any) -> TextView:
    return TextView(
        "\n".join(_sides(x)),
        tuple(spans),
        unit="sentence" if isinstance(players, Sentences) else "",
        border=None if isinstance(x, str) else len(x[0]) + 1,
    )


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
            "Masking tokens needs the mask token. Give tokenizer=, or set baseline= to a token's "
            "id."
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
        token = getattr(tokenizer, name, None)
        if token is not None:
            return int(token)
    raise ConceptLensError(
        "With every word removed no token is left, and the tokenizer has no special token to stand "
        "for an empty text. Set baseline= to a token that replaces the words."
    )
