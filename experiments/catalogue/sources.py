"""Whether a chat's explanation finds the one source, the OR and the AND that were planted.

A fact is stated once, stated twice, or split over two of the sources. Deleting sources shows
whether the model behaves accordingly. The comparison is ContextCite's method: a lasso on 64 masks.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import Lasso
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import conceptlens as cl
from experiments.discovered import pretrained
from experiments.frame import Claim, Setup

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PEOPLE = "Anna Boris Clara David Elena Frank Grace Henry Irene Jack Karen Leo".split()  # noqa: SIM905
TOWNS = "Paris Boston Madrid Berlin Dublin Tokyo Vienna Denver Rome Sydney Oslo".split()  # noqa: SIM905
FIRMS = "Apex Nova Orbit Delta Vertex Atlas Echo Pixel".split()  # noqa: SIM905
KINDS = ("once", "twice", "split")
LASSO_MASKS, BUDGETS, LONGEST_REPLY, TRIES = 64, (192, 160, 128, 96, 64), 16, 8
# Shares of the answer's probability that are left when sources are deleted.
NEEDED, LOST = 0.5, 0.25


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
    # A lasso needs more masks than it sees, so the first few questions of a kind have more sources.
    sizes = setup.choose(smoke={4: 1}, laptop={8: 3, 6: 13}, paper={8: 100})
    found: dict[str, list[dict[str, bool]]] = defaultdict(list)
    errors, timing = [], None
    for kind, (sources, count) in product(KINDS, sizes.items()):
        for question, reply in islice(answered(model, kind, sources, rng, TRIES * count), count):
            e = explained(model, question, reply)
            table = e.interactions.values
            by_chance = looked_up(expit(table), seed=setup.seed)
            row = {
                "log-odds": gives(e, kind, question),
                "probability": gives(by_chance, kind, question),
            }
            found[kind].append(row | {"confirmed": behaves(expit(table), kind, question.planted)})
            if len(table) > max(BUDGETS):
                timing = timing or equal_time(model, question, reply, rng)
                errors.append(held_out_errors(table, timing["budget"], rng))
    claims = [
        recovery(kind, score, found[kind])
        for score in ("log-odds", "probability")
        for kind in KINDS
    ]
    name = "at equal time, half the lasso's error on held-out masks"
    if timing is None:
        return [*claims, Claim(name, "too few sources to hold masks out", None)]
    ours, lasso = np.array(errors).T
    measured = {
        "ours": np.median(ours),
        "lasso": np.median(lasso),
        "ratio": np.median(ours / lasso),
    }
    criterion = "the median ratio of the root-mean-square errors is at most 0.5"
    return [*claims, Claim(name, measured | timing, measured["ratio"] <= 0.5, criterion)]


def recovery(kind: str, score: str, rows: list[dict[str, bool]]) -> Claim:
    confirmed = [row[score] for row in rows if row["confirmed"]]
    measured = {
        "questions": len(rows),
        "found": sum(row[score] for row in rows),
        "confirmed": len(confirmed),
        "found among those": sum(confirmed),
    }
    planted = {"once": "the single source", "twice": "the OR", "split": "the AND"}[kind]
    holds = np.mean(confirmed) >= 0.8 if confirmed else None
    return Claim(
        f"the brief of the {score} gives {planted}", measured, holds, "80% of those confirmed"
    )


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


def looked_up(table: np.ndarray, **options) -> cl.Explanation:
    """The explanation of a game whose every value is already known."""
    bits = 1 << np.arange(len(table).bit_length() - 1)
    model = cl.ModelBundle(model=lambda z: table[(z > 0) @ bits], name="table", outputs="values")
    return cl.explain(model, np.ones(len(bits)), baseline=0, progress=False, **options)


def behaves(chances: np.ndarray, kind: str, planted: tuple[int, ...]) -> bool:
    def left(*deleted: int) -> float:
        return chances[len(chances) - 1 - sum(1 << k for k in deleted)] / chances[-1]

    if kind == "twice":
        return all(left(k) >= NEEDED for k in planted) and left(*planted) < LOST
    return all(left(k) < NEEDED for k in planted)


def gives(e: cl.Explanation, kind: str, question: Question) -> bool:
    """The single source must lead the brief, and the OR or the AND be in it, raising the score.

    As in the headline, an OR of every source does not count as leading.
    """
    concepts = [each for each in e.brief().concepts if len(each.indices) < len(e.players)]
    concepts = concepts[: 1 if kind == "once" else None]
    wanted = ("or" if kind == "twice" else "and", question.planted)
    return any((each.kind, each.indices) == wanted and each.effect > 0 for each in concepts)


def equal_time(
    model: cl.ModelBundle, question: Question, reply: str, rng: np.random.Generator
) -> dict[str, float]:
    """The largest budget that takes no longer than scoring the lasso's masks in padded batches."""
    answer = torch.tensor(model.tokenizer(reply, add_special_tokens=False)["input_ids"])
    masks, started = rng.random((LASSO_MASKS, len(question.sources))) < 0.5, time.perf_counter()
    rows = sorted(
        (torch.cat([tokens_of(model, question.messages(m)), answer]) for m in masks), key=len
    )
    with torch.no_grad():
        for start in range(0, len(rows), 16):
            batch = model.tokenizer.pad(
                {"input_ids": rows[start : start + 16]}, padding_side="left", return_tensors="pt"
            )
            logits = model.model(
                **batch.to(model.model.device), logits_to_keep=len(answer) + 1
            ).logits
            logits.log_softmax(dim=2).cpu()
    allowed = time.perf_counter() - started
    for budget in BUDGETS:
        started = time.perf_counter()
        explained(model, question, reply, budget=budget, method="sampled")
        if (share := (time.perf_counter() - started) / allowed) <= 1:
            break
    return {"budget": budget, "share of the lasso's time": share}


def held_out_errors(
    table: np.ndarray, budget: int, rng: np.random.Generator
) -> tuple[float, float]:
    """Ours and the lasso's, on the masks that neither saw."""
    ours = looked_up(table, budget=budget, method="sampled", seed=int(rng.integers(2**31)))
    bits = 1 << np.arange(len(ours.players))
    masks, drawn = (
        (np.arange(len(table))[:, None] & bits) > 0,
        rng.integers(len(table), size=LASSO_MASKS),
    )
    lasso = make_pipeline(StandardScaler(), Lasso(alpha=0.01)).fit(masks[drawn], table[drawn])
    unseen = np.setdiff1d(np.arange(len(table)), [*drawn, *ours.sampling.coalitions @ bits])
    misses = (each.predict(masks[unseen]) - table[unseen] for each in (ours, lasso))
    first, second = (float(np.sqrt(np.mean(each**2))) for each in misses)
    return first, second
