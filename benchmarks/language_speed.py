"""All masks of a language model's prompt, beside a loop that batches prompts of equal length."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch

import conceptlens as cl
from benchmarks import loops, models

SOURCES = [
    "The ferry to Mull leaves from Oban, and the crossing takes about fifty minutes.\n",
    "Skye has been joined to the mainland by a road bridge since the nineteen nineties.\n",
    "Boats for Arran sail from Ardrossan several times a day, weather permitting.\n",
    "Iona is a small island that can be reached only on foot, by a short second ferry.\n",
    "The railway from Glasgow ends beside the harbour in Oban, close to the terminal.\n",
    "Islay is known for its whisky, and most visitors arrive by sea from Kennacraig.\n",
    "In winter the timetables are shorter, and crossings are often cancelled by storms.\n",
    "Cars must be booked in advance in summer, but foot passengers can simply turn up.\n",
]
QUESTION = "From which town does the ferry to Mull leave?"
TARGET = 100


@dataclass(frozen=True)
class Case:
    """``players`` words are removed; with ``chat``, the sources of a question are."""

    model: str
    players: int
    chat: bool = False
    device: str = "cpu"


def ours(case: Case) -> Callable[[], np.ndarray]:
    bundle, explain = models.load(case.model, case.device), cl.explain
    x = _messages(SOURCES) if case.chat else models.text(case.model, case.players)
    options = {"players": cl.Spans(SOURCES) if case.chat else None, "baseline": "remove"}

    def work() -> np.ndarray:
        return explain(bundle, x, **options, target=TARGET, progress=False).interactions.values

    if case.device != "cpu":
        work()
    with torch.inference_mode():  # The weights are read from their file, as the loop's have been.
        bundle.model(torch.zeros(1, 1, dtype=torch.long, device=case.device))
    return work


def plain_loop(case: Case) -> Callable[[], np.ndarray]:
    bundle = models.load(case.model, case.device)
    prompts, by_length = _prompts(case, bundle), defaultdict(list)
    for mask, prompt in enumerate(prompts):
        by_length[len(prompt)].append(mask)
    groups = [
        torch.tensor([prompts[mask] for mask in masks], device=case.device)
        for masks in by_length.values()
    ]

    @torch.inference_mode()
    def score(tokens: torch.Tensor) -> torch.Tensor:
        logits = bundle.model(tokens, logits_to_keep=1, use_cache=False).logits
        return loops.log_odds(logits[:, -1], TARGET)

    size = loops.best_size(score, max(groups, key=len))
    order = np.argsort(np.concatenate(list(by_length.values())))
    return lambda: (
        torch.cat([loops.in_batches(score, g, size) for g in groups]).cpu().numpy()[order]
    )


def _messages(sources: list[str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Sources:\n{''.join(sources)}\n{QUESTION}"}]


def _prompts(case: Case, bundle: cl.ModelBundle) -> list[list[int]]:
    """Each mask's tokens. Every word of these texts is one token."""
    tokenizer = bundle.tokenizer
    masks = np.arange(2**case.players)[:, None] >> np.arange(case.players) & 1
    if case.chat:
        chats = [_messages(list(compress(SOURCES, mask))) for mask in masks]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
        return encoded["input_ids"]
    tokens = tokenizer(models.text(case.model, case.players))["input_ids"]
    opening, words = tokens[: -case.players], tokens[-case.players :]
    return [[*opening, *compress(words, mask)] or [tokenizer.bos_token_id] for mask in masks]
