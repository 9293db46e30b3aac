"""Whether a chat's explanation says truly which sources suffice, and which are needed.

A fact is stated once, stated twice, or split over two of the sources. The truth is what the model
itself does when sources are deleted, which is not always what was planted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
import torch

import conceptlens as cl
from experiments.discovered import pretrained
from experiments.frame import Claim, Setup

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PEOPLE = "Anna Boris Clara David Elena Frank Grace Henry Irene Jack Karen Leo".split()  # noqa: SIM905
TOWNS = "Paris Boston Madrid Berlin Dublin Tokyo Vienna Denver Rome Sydney Oslo".split()  # noqa: SIM905
FIRMS = "Apex Nova Orbit Delta Vertex Atlas Echo Pixel".split()  # noqa: SIM905
KINDS = ("once", "twice", "split")
LONGEST_REPLY, TRIES = 16, 8
SAMPLED_BUDGET = 64


@dataclass(frozen=True)
class Question:
    """``planted`` are the positions of the sources that hold the fact."""

    sources: list[str]
    text: str
    town: str
    planted: tuple[int, ...]

    def messages(self, mask: np.ndarray | None = None) -> list[dict[str, str]]:
        kept = [each if mask is None or mask[k] else "" for k, each in enumerate(self.sources)]
        return [{"role": "user", "content": "\n".join([*kept, self.text])}]


def run(setup: Setup) -> list[Claim]:
    model, rng = pretrained(MODEL, device=setup.device), np.random.default_rng(setup.seed)
    sources, count = setup.choose(smoke=(4, 1), laptop=(7, 8), paper=(8, 100))
    claims = []
    for kind in KINDS:
        rows = []
        for question, reply in islice(answered(model, kind, sources, rng, TRIES * count), count):
            rows.append(judged(model, kind, question, reply))
        totals = {key: sum(row[key] for row in rows) for key in rows[0]} if rows else {}
        true = totals.get("true", 0)
        holds = bool(rows) and totals["false"] + totals["false when sampled"] == 0
        holds &= min(totals.get("found", 0), totals.get("found when sampled", 0)) >= 0.8 * true
        criterion = "no false set, and 80% of the planted structures that the model has are found"
        claims.append(
            Claim(f"a fact stated {kind}", {"questions": len(rows)} | totals, holds, criterion)
        )
    return claims


def judged(model: cl.ModelBundle, kind: str, question: Question, reply: str) -> dict[str, int]:
    """Each set that is reported, and the planted one, is tested by the model's own call."""
    n = len(question.sources)
    answer = torch.tensor(model.tokenizer(reply, add_special_tokens=False)["input_ids"])

    @cache
    @torch.no_grad()
    def chance(kept: frozenset[int]) -> float:
        prompt = tokens_of(model, question.messages(np.isin(np.arange(n), list(kept))))
        tokens = torch.cat([prompt, answer])[None].to(model.model.device)
        steps = model.model(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1).cpu()
        return steps[range(len(answer)), answer].sum().exp().item()

    everything = frozenset(range(n))

    def holds(kept) -> bool:
        return chance(frozenset(kept)) >= chance(everything) / 2

    def suffices(some: tuple[int, ...]) -> bool:
        return holds(some) and not any(holds(set(some) - {k}) for k in some)

    def is_needed(some: tuple[int, ...]) -> bool:
        rest = everything - set(some)
        return not holds(rest) and all(holds(rest | {k}) for k in some)

    planted = [(k,) for k in question.planted] if kind == "twice" else [question.planted]
    is_true = all(map(suffices, planted))
    row = {"true": is_true}
    budget = {"budget": SAMPLED_BUDGET} if 1 << n > SAMPLED_BUDGET else {}
    for how, options in (("", {}), (" when sampled", budget)):
        e = explained(model, question, reply, **options)
        is_reported = set(planted) <= set(e.sufficient())
        false = sum(not suffices(each) for each in e.sufficient()[:3])
        false += sum(not is_needed(each) for each in e.necessary()[:3])
        row |= {f"found{how}": is_reported and is_true, f"false{how}": false}
    return row


def generated(kind: str, count: int, rng: np.random.Generator) -> Question:
    people, towns, firms = (rng.permutation(each).tolist() for each in (PEOPLE, TOWNS, FIRMS))
    if kind == "split":
        chains = zip(people, firms, towns, strict=False)
        facts = [f for a, b, c in chains for f in (f"{a} works at {b}.", f"{b} is in {c}.")]
        text = f"In which city does {people[0]} work?"
    else:
        facts = [f"{a} lives in {b}." for a, b in zip(people, towns, strict=False)]
        facts[1:1] = [f"Note that {facts[0]}"] * (kind == "twice")
        facts[0] = f"Today {facts[0]}" if kind == "twice" else facts[0]
        text = f"Where does {people[0]} live?"
    order = rng.permutation(count)
    planted = np.flatnonzero(order < (1 if kind == "once" else 2))
    return Question([facts[k] for k in order], text, towns[0], tuple(planted.tolist()))


def answered(
    model: cl.ModelBundle, kind: str, sources: int, rng: np.random.Generator, tries: int
) -> Iterator[tuple[Question, str]]:
    """The questions whose greedy reply names the right town first, with the reply up to there."""
    for _ in range(tries):
        question = generated(kind, sources, rng)
        prompt = tokens_of(model, question.messages())[None].to(model.model.device)
        said = model.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=LONGEST_REPLY,
            do_sample=False,
        )
        before, town, _ = model.tokenizer.decode(said[0, prompt.shape[1] :]).partition(
            question.town
        )
        if town and not any(each in before for each in TOWNS):
            yield question, before + town


def tokens_of(model: cl.ModelBundle, messages: list[dict[str, str]]) -> torch.Tensor:
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return torch.tensor(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def explained(model: cl.ModelBundle, question: Question, reply: str, **options) -> cl.Explanation:
    players = cl.Spans(question.sources)
    return cl.explain(
        model, question.messages(), players=players, target=reply, progress=False, **options
    )
