"""Explaining what a language model says next by the words of its prompt."""

import inspect
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.views import View
from conceptlens.inputs.words import needs_space
from conceptlens.interactions.masking.base import Masker
from conceptlens.network.network import Network
from conceptlens.network.tasks.classes import Target
from conceptlens.network.tasks.scores import Scorer


class PromptMasker(Masker):
    """Masks the prompt alone, and appends all but the last token of the ``continuation``."""

    def __init__(
        self, prompt: Masker, network: Network, *, text: str | None, target: Target | None
    ) -> None:
        self._prompt, self._network = prompt, network
        self.players, self.baseline, self.inert = prompt.players, prompt.baseline, prompt.inert
        self._takes = inspect.signature(network.bundle.model.forward).parameters
        whole = prompt(np.ones((1, len(self.players)), dtype=bool))
        self.continuation = _continuation(network, whole, text, target)
        network.check_length(whole["input_ids"].shape[1] + len(self.continuation) - 1, text or "")

    def __call__(self, coalitions: np.ndarray) -> dict[str, Any]:
        prompt = self._prompt(coalitions)
        given = torch.tensor(self.continuation[:-1], dtype=torch.long).repeat(len(coalitions), 1)
        tokens = torch.cat([prompt["input_ids"], given], dim=1)
        attended = torch.cat([prompt["attention_mask"], torch.ones_like(given)], dim=1)
        # Padding moves to the left, so that every row ends in the positions that are scored.
        order = attended.argsort(dim=1, stable=True)
        attended = attended.gather(1, order)
        optional = {
            "position_ids": (attended.cumsum(dim=1) - 1).clamp(min=0),
            "logits_to_keep": len(self.continuation),
            "use_cache": False,
        }
        taken = {name: value for name, value in optional.items() if name in self._takes}
        return {"input_ids": tokens.gather(1, order), "attention_mask": attended, **taken}

    def view(self) -> View | None:
        return self._prompt.view()

    def scorer(self, score: str) -> Scorer:
        """The score of the whole continuation."""
        if score in ("logit", "output") and len(self.continuation) > 1:
            raise ConceptLensError(
                f"A continuation of {len(self.continuation)} tokens has no one logit. "
                'Use "log_odds" or "log_probability".'
            )
        return Scorer(
            score,
            target=self.continuation[0],
            target_name=self._network.bundle.tokenizer.decode(self.continuation),
            precision=torch.finfo(self._network.dtype or torch.float32).eps,
            function=_ContinuationScore(self.continuation, score),
        )


@dataclass(frozen=True)
class _ContinuationScore:
    tokens: list[int]
    score: str

    def __call__(self, output: Any) -> torch.Tensor:
        logits = _logits(output)[:, -len(self.tokens) :].float()
        steps = torch.arange(len(self.tokens))
        said = logits[:, steps, self.tokens].cpu().double()
        if self.score in ("logit", "output"):
            return said[:, 0]
        logits[:, steps, self.tokens] = -torch.inf
        odds = said - logits.logsumexp(dim=2).cpu().double()
        right, wrong = torch.nn.functional.logsigmoid(odds), torch.nn.functional.logsigmoid(-odds)
        if self.score == "log_odds":
            # Any other text first differs at some step. Summing those never rounds 1 − p to 0.
            return right.sum(dim=1) - (right.cumsum(dim=1) - right + wrong).logsumexp(dim=1)
        return right.sum(dim=1).exp() if self.score == "probability" else right.sum(dim=1)


def _logits(output: Any) -> torch.Tensor:
    logits: torch.Tensor = output[0] if isinstance(output, tuple) else output.logits
    return logits


def _continuation(
    network: Network, prompt: dict[str, Any], text: str | None, target: Target | None
) -> list[int]:
    tokenizer = network.bundle.tokenizer
    if tokenizer is None:
        raise ConceptLensError("The language model's tokenizer was not found. Give tokenizer=.")
    if target is None:
        last = int(prompt["attention_mask"][0].nonzero()[-1])
        with network.running():
            return [int(_logits(network(prompt))[0, last].argmax())]
    if isinstance(target, Integral):
        if not 0 <= int(target) < len(tokenizer):
            raise ConceptLensError(f"There is no token {target}. Give the continuation as text.")
        return [int(target)]
    if not str(target).strip(" "):
        raise ConceptLensError("The continuation is empty. Give some text, or no target.")
    text = text or tokenizer.decode(prompt["input_ids"][0], skip_special_tokens=True)
    said = f" {target}" if needs_space(text, str(target)) else str(target)
    before, together, alone = tokenizer([text, text + said, said], add_special_tokens=False)[
        "input_ids"
    ]
    follows = together[: len(before)] == before and len(together) > len(before)
    return list(together[len(before) :] if follows else alone)
