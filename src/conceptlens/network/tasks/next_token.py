"""What a causal language model, or the decoder of an encoder-decoder, says next."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import is_spaced_letter
from conceptlens.network.batches import Batch
from conceptlens.network.devices import batch_values, in_double
from conceptlens.network.outputs import Output, main_tensor
from conceptlens.network.tasks.base import Scorer, Task
from conceptlens.network.tasks.classes import Target
from conceptlens.network.tokens import (
    NO_PROMPT,
    Prompt,
    check_length,
    decoder_opening,
    with_decoder_tokens,
)
from conceptlens.readers.downloads import quiet_transformers
from conceptlens.readers.heads import has_decoder
from conceptlens.readers.inspection import unwrapped

# In tokens. By judgement, a few sentences: each token of a reply lengthens every masked prompt.
_LONGEST_REPLY = 64


def last_logits(output: Output, rows: int) -> torch.Tensor:
    """The logits of the next token. Prompts are never padded, so they all end at the last place."""
    return main_tensor(output)[:, -1]


@dataclass(frozen=True, kw_only=True)
class NextToken(Task):
    """The classes are the tokens.

    Attributes:
        tokens: those of a target that has several.
        prompt: the text that a target follows, if there is one alone.
    """

    tokens: tuple[int, ...] = ()
    prompt: Prompt = NO_PROMPT

    def widened(self, values: torch.Tensor) -> torch.Tensor:
        return values  # A whole vocabulary is widened only after it has been summed.

    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        if name in ("logit", "output"):
            return values[:, target]
        return _score_of_steps(_log_odds(values[:, None], [target]), name)

    def index(self, target: Target) -> int:
        first, *others = self._tokens(target, self.prompt)
        if others:
            raise ConceptLensError(
                f"{target!r} is {1 + len(others)} tokens long, and only one can be compared with "
                "another. Give one token."
            )
        return first

    def name_of(self, target: int) -> str | None:
        return None if self.bundle.tokenizer is None else self.bundle.tokenizer.decode([target])

    def scorer(
        self,
        output: Output,
        rows: int,
        *,
        target: Target | None,
        score: str,
        prompt: Prompt = NO_PROMPT,
    ) -> Scorer:
        replies = prompt.tokens is not None and (prompt.is_chat or has_decoder(self.bundle.model))
        after_prompt = replace(self, prompt=prompt)
        if target is None and not replies:
            return Task.scorer(after_prompt, output, rows, target=None, score=score)
        tokens = self._reply(prompt) if target is None else self._tokens(target, prompt)
        if len(tokens) == 1:
            return Task.scorer(after_prompt, output, rows, target=tokens[0], score=score)
        if score in ("logit", "output"):
            raise ConceptLensError(
                f'A continuation of {len(tokens)} tokens has no single logit. Use score="log_odds" '
                'or "log_probability".'
            )
        task = Continuation(**vars(replace(self, width=len(tokens), tokens=tuple(tokens))))
        return Scorer(task, self.score_name(score), tokens[0])

    def completed(self, batch: Batch) -> Batch:
        return self._asking_for(1, batch)

    def _reply(self, prompt: Prompt) -> list[int]:
        """The model's own greedy reply, without the token that ends it."""
        assert prompt.tokens is not None
        model = unwrapped(self.bundle.model)
        ids = prompt.tokens["input_ids"]
        is_encoder_decoder = has_decoder(model)
        opening = ids.new_tensor([decoder_opening(self.bundle)]) if is_encoder_decoder else ids
        config = model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        room = positions - opening.shape[1] if positions else _LONGEST_REPLY
        ends = [
            model.generation_config.eos_token_id,
            getattr(self.bundle.tokenizer, "eos_token_id", None),
        ]
        ends = [int(k) for each in ends if each is not None for k in np.ravel(each)]
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if is_encoder_decoder:
            given["decoder_input_ids"] = opening
        given = {name: tokens.to(model.device) for name, tokens in given.items()}
        with quiet_transformers() as transformers:
            greedy = transformers.GenerationConfig(
                max_new_tokens=max(min(_LONGEST_REPLY, room), 1),
                eos_token_id=ends or None,
                pad_token_id=model.generation_config.pad_token_id,
                decoder_start_token_id=int(opening[0, 0]) if is_encoder_decoder else None,
            )
            # Given as an argument, it would be filled up with the model's saved settings.
            with patch.object(unwrapped(model, adapters=True), "generation_config", greedy):
                said = model.generate(**given, generation_config=greedy)
        said = said[0, opening.shape[1] :].tolist()
        if said[-1] not in ends:
            note_assumption(
                f"The reply was cut at {len(said)} tokens. To explain more, give it as the target."
            )
        return list(said[:-1] if said[-1] in ends and len(said) > 1 else said)

    def _asking_for(self, steps: int, batch: Batch) -> Batch:
        """Logits at every place, and a cache, would take more memory than all else."""
        takes = inspect.signature(unwrapped(self.bundle.model, adapters=True).forward).parameters
        options = {"logits_to_keep": steps, "use_cache": False}
        if not isinstance(batch, dict):
            return batch
        return batch | {name: value for name, value in options.items() if name in takes}

    def _tokens(self, target: Target, prompt: Prompt) -> list[int]:
        if isinstance(target, Integral):
            if not 0 <= int(target) < self.width:
                raise ConceptLensError(
                    f"There is no token {target}. Give the continuation as text."
                )
            return [int(target)]
        tokenizer = self.bundle.tokenizer
        if tokenizer is None:
            raise ConceptLensError("The language model's tokenizer was not found. Give tokenizer=.")
        if not str(target).strip(" "):
            raise ConceptLensError("The continuation is empty. Give some text, or no target.")
        if has_decoder(self.bundle.model):
            return list(tokenizer(text_target=str(target), add_special_tokens=False)["input_ids"])
        text = prompt.text or "a"  # Among many prompts, a target is what would follow a word.
        said = str(target)
        if prompt.joint is not None:
            said = prompt.joint + said.removeprefix(prompt.joint)
        elif _needs_space(text, said):
            said = f" {said}"
        texts = [text, text + said, said]
        before, together, alone = tokenizer(texts, add_special_tokens=False)["input_ids"]
        follows = together[: len(before)] == before and len(together) > len(before)
        return list(together[len(before) :] if follows else alone)


@dataclass(frozen=True, kw_only=True)
class Continuation(NextToken):
    """Several ``tokens`` in a row. All but the last are appended to each prompt."""

    lengthens = True
    has_classes = False
    has_probabilities = False

    def matrix(self, output: Output, rows: int) -> torch.Tensor:
        """``(rows, tokens)``: the log-odds of each token, given those before it."""
        return _log_odds(main_tensor(output)[:, -len(self.tokens) :], list(self.tokens))

    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        return _score_of_steps(values, name)

    def name_of(self, target: int) -> str | None:
        assert self.bundle.tokenizer is not None
        return str(self.bundle.tokenizer.decode(self.tokens))

    def completed(self, batch: Batch) -> Batch:
        if has_decoder(self.bundle.model):
            longer = with_decoder_tokens(self.bundle, batch, self.tokens[:-1])
            return self._asking_for(len(self.tokens), longer)
        prompts = batch["input_ids"]
        tokens = torch.cat(
            [prompts, _row_of(self.tokens, prompts.device)[:-1].repeat(len(prompts), 1)], 1
        )
        check_length(self.bundle, tokens.shape[1], f"…{self.name_of(0)}")
        longer = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return self._asking_for(len(self.tokens), longer)


def _needs_space(before: str, after: str) -> bool:
    """Whether a writer would put a space between two texts that hold none at the joint."""
    ends_a_word = is_spaced_letter(before[-1]) or before[-1] in ".,;:!?)=+"
    return ends_a_word and is_spaced_letter(after[0])


def _row_of(tokens: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(tokens).to(device, non_blocking=True)


def _log_odds(logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    """Of one token at each step, from ``(m, steps, vocabulary)``."""
    said = _row_of(tokens, logits.device)
    wide = torch.promote_types(logits.dtype, torch.float32)

    def of_rows(rows: torch.Tensor) -> torch.Tensor:
        rows = rows.to(wide)
        places = said.expand(len(rows), -1)[..., None]
        others = rows.scatter(2, places, -torch.inf).logsumexp(dim=2)
        return in_double(rows.gather(2, places)[..., 0]) - in_double(others)

    # A few rows at a time, since each step copies their whole vocabulary.
    size = max(batch_values(logits.device) // logits[0].numel(), 1)
    return torch.cat([of_rows(rows) for rows in logits.split(size)])


def _score_of_steps(odds: torch.Tensor, name: str) -> torch.Tensor:
    right = logsigmoid(odds)
    wrong = logsigmoid(-odds)
    if name == "log_odds":
        # Any other text first differs at some step. Summing those never rounds 1 − p to 0.
        return right.sum(dim=1) - (right.cumsum(dim=1) - right + wrong).logsumexp(dim=1)
    return right.sum(dim=1).exp() if name == "probability" else right.sum(dim=1)
