"""Whether the sentences that an answer rests on are those that people marked as its support.

FLAN-T5 answers questions of bAbI's second task (Weston et al., 2015) and of HotpotQA (Yang et al.,
2018). Only those that it answers rightly count. The baselines are leave-one-out, and a lasso on
random masks as in ContextCite (Cohen-Wang et al., 2024). Each names the sentences that at least
double the answer's probability, or its odds. conceptlens gets as many passes as the lasso.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
import torch
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler

import conceptlens as cl
from experiments.datasets import locate
from experiments.discovered import pretrained
from experiments.frame import Claim, Setup

PASSES = 64
SENTENCES = range(7, 11)  # Too many for all masks within those passes, and few enough for a laptop.


@dataclass(frozen=True)
class Question:
    sentences: list[str]
    text: str
    answer: str
    support: set[int]

    def prompt(self, mask: np.ndarray | None = None) -> str:
        kept = self.sentences if mask is None else compress(self.sentences, mask)
        return f"{' '.join(kept)}\nQuestion: {self.text}\nAnswer:"


def run(setup: Setup) -> list[Claim]:
    size = setup.choose(smoke="small", laptop="base", paper="base")
    model = pretrained(f"hf:google/flan-t5-{size}", device=setup.device)
    counts = setup.choose(smoke=(1, 0), laptop=(24, 16), paper=(200, 100))
    rng = np.random.default_rng(setup.seed)
    claims = []
    sets = {"bAbI": babi(setup), "HotpotQA": hotpot(setup, rng)}
    for (name, questions), count in zip(sets.items(), counts, strict=True):
        rows = [scores(model, *each, rng) for each in islice(answered(model, questions), count)]
        for how in ("sets", "the top, given their number") if rows else ():
            f1 = {method: np.array([row[how][method] for row in rows]) for method in rows[0][how]}
            measured = {method: each.mean() for method, each in f1.items()}
            rival = max(("leave-one-out", "lasso"), key=measured.get)
            lead = f1["conceptlens"] - f1[rival]
            measured |= {
                "questions": len(rows),
                "standard error of the lead": lead.std() / len(rows) ** 0.5,
            }
            criterion = "mean F1 is no lower than either baseline's"
            claims.append(Claim(f"{name}: {how}", measured, lead.mean() >= 0, criterion))
    return claims


def babi(setup: Setup) -> Iterator[Question]:
    """A story that repeats a sentence is left out, since a source must be told by its text."""
    story: dict[str, str] = {}
    for line in locate(setup.data, "multihop/babi_qa2_test.txt").read_text().splitlines():
        number, text = line.split(" ", 1)
        story = {} if number == "1" else story
        if "\t" not in text:
            story[number] = text
        elif len(story) in SENTENCES and len(set(story.values())) == len(story):
            question, answer, support = text.split("\t")
            places = {list(story).index(each) for each in support.split()}
            yield Question(list(story.values()), question.strip(), answer, places)


def hotpot(setup: Setup, rng: np.random.Generator) -> Iterator[Question]:
    """The supporting sentences, with others of their two paragraphs and then of the distractors."""
    for item in json.loads(locate(setup.data, "multihop/hotpotqa_100.json").read_bytes()):
        marked = {tuple(each) for each in item["supporting_facts"]}
        titles = {title for title, _ in marked}
        sentences = [
            ((title, k) not in marked, title not in titles, text.strip())
            for title, paragraph in item["context"]
            for k, text in enumerate(paragraph)
            if len(text.split()) > 3
        ]
        ranks = np.lexsort(
            (rng.random(len(sentences)), [s[1] for s in sentences], [s[0] for s in sentences])
        )
        chosen = [sentences[k] for k in np.sort(ranks[: min(SENTENCES) + 1])]
        support = {k for k, (is_other, _, _) in enumerate(chosen) if not is_other}
        yield Question([text for *_, text in chosen], item["question"], item["answer"], support)


def answered(
    model: cl.ModelBundle, questions: Iterator[Question]
) -> Iterator[tuple[Question, str]]:
    def words(text: str) -> list[str]:
        return [
            each for each in re.findall(r"\w+", text.casefold()) if each not in ("a", "an", "the")
        ]

    for question in questions:
        tokens = model.tokenizer(question.prompt(), return_tensors="pt").to(model.model.device)
        said = model.model.generate(**tokens, max_new_tokens=12, do_sample=False)
        reply = model.tokenizer.decode(said[0], skip_special_tokens=True)
        if words(reply) == words(question.answer):
            yield question, reply


@torch.no_grad()
def log_probabilities(
    model: cl.ModelBundle, question: Question, reply: str, masks: np.ndarray
) -> np.ndarray:
    """By the model's own call, for the baselines."""
    labels = model.tokenizer(text_target=reply, add_special_tokens=False, return_tensors="pt")[
        "input_ids"
    ]
    found = {}
    for mask in np.unique(masks, axis=0):
        tokens = model.tokenizer(question.prompt(mask), return_tensors="pt")
        output = model.model(**tokens.to(model.model.device), labels=labels.to(model.model.device))
        found[mask.tobytes()] = -output.loss.item() * labels.shape[1]
    return np.array([found[mask.tobytes()] for mask in masks])


def scores(model: cl.ModelBundle, question: Question, reply: str, rng: np.random.Generator) -> dict:
    n = len(question.sentences)
    full, *without = log_probabilities(model, question, reply, ~np.eye(n + 1, n, -1, dtype=bool))
    masks = rng.random((PASSES, n)) < 0.5
    logs = log_probabilities(model, question, reply, masks).clip(max=-1e-7)
    scaler = StandardScaler().fit(masks)
    lasso = Lasso(alpha=0.01).fit(scaler.transform(masks), logs - np.log(-np.expm1(logs)))
    players = cl.Spans(question.sentences)
    e = cl.explain(
        model, question.prompt(), players=players, target=reply, budget=PASSES, progress=False
    )
    effects = {
        "conceptlens": e.shapley(),
        "leave-one-out": full - np.array(without),
        "lasso": lasso.coef_ / scaler.scale_,
    }
    named = {
        method: set(np.flatnonzero(each > np.log(2)).tolist()) for method, each in effects.items()
    }
    # The sentences that the headline names.
    named["conceptlens"] = set().union(
        *e.sufficient()[:3], *(each for each in e.necessary() if len(each) == 1)
    )
    top = {
        method: set(np.argsort(-each)[: len(question.support)].tolist())
        for method, each in effects.items()
    }

    def f1(found: set[int]) -> float:
        return 2 * len(found & question.support) / (len(found) + len(question.support))

    return {
        how: {method: f1(each) for method, each in found.items()}
        for how, found in (("sets", named), ("the top, given their number", top))
    }
