"""Fidelity of the default explanation on real models: ``python -m benchmarks.fidelity``."""

from collections.abc import Iterator

import numpy as np
import torch
from sklearn.neural_network import MLPClassifier

import conceptlens as cl
from conceptlens.games.brief.shortener import ENOUGH
from experiments.datasets import DEFAULT_FOLDER, census, locate, sst2

SENTIMENT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
COLUMNS = (
    "Brief: concepts",
    "Brief: fidelity",
    "Without the others",
    "Five concepts",
    "All concepts",
    "The first eight of all",
    "The 30 largest dividends",
)


def rows() -> Iterator[cl.Explanation]:
    inputs, labels = map(torch.Tensor.numpy, census(DEFAULT_FOLDER))
    model = MLPClassifier((100,) * 4, early_stopping=True, random_state=0)
    model.fit(inputs[20:], labels[20:])
    return (cl.explain(model, row, reference=inputs, baseline="mean") for row in inputs[:20])


def sentences() -> Iterator[cl.Explanation]:
    model, texts = cl.load_model(SENTIMENT), sst2(DEFAULT_FOLDER, "dev").sentence
    short = texts[texts.str.split().str.len() <= 10]
    return (cl.explain(model, text) for text in short[:20])


def photos() -> Iterator[cl.Explanation]:
    model = cl.load_model("timm:resnet18.a1_in1k")
    for name, count in (("zebra", 4), ("waffle_iron", 3), ("honeycomb", 3)):
        for file in sorted(locate(DEFAULT_FOLDER, f"imagenet/{name}").iterdir())[:count]:
            yield cl.explain(model, file)


def measures(e: cl.Explanation) -> list[float]:
    """One value for each of ``COLUMNS``."""
    brief, head = e.brief(), e._shortener.fidelity(e._shortener.whole.concepts[:8])
    five, plain = (_best(e, count) for count in (5, len(brief.concepts)))
    largest = e.interactions.matching(counts=[30]).r2[0]
    return [len(brief.concepts), brief.fidelity, plain, five, e.fidelity, head, largest]


def _best(e: cl.Explanation, count: int) -> float:
    """The fidelity of at most ``count`` concepts, each of them named."""
    return max(e._shortener.fit(limit).fidelity for limit in range(1, count + 1))


if __name__ == "__main__":
    print("| Inputs |", " | ".join(COLUMNS), f"| Briefs that reach {ENOUGH} |")
    for explanations in (rows, sentences, photos):
        found = np.array([measures(e) for e in explanations()])
        count, *fits = np.median(found, axis=0)
        cells = [f"{len(found)} {explanations.__name__}", f"{count:g}", *map("{:.3f}".format, fits)]
        print("|", " | ".join(cells), f"| {np.sum(found[:, 1] >= ENOUGH)} |", flush=True)
