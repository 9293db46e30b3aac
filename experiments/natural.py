"""Classifiers that were trained on public sets as they are, with whatever shortcuts those have."""

import copy
import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn
from torchvision import transforms

import conceptlens as cl
from conceptlens.readers.bundle import IMAGENET
from conceptlens.readers.images import read_image
from experiments.datasets import locate
from experiments.discovered import pretrained
from experiments.frame import Setup
from experiments.planted import Classifier, MeanOfTokens, TextClassifier
from experiments.training import fit, outputs, seeded

_LONGEST_TEXT = 256  # In tokens, as MiniLM was trained.
_TFIDF_C = 10.0


@dataclass(frozen=True)
class Labelled:
    """Texts, pairs of texts or image files, with the names of their classes."""

    inputs: list[Any]
    labels: list[str]
    groups: list[str] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.labels)))

    @property
    def classes(self) -> np.ndarray:
        return np.searchsorted(self.names, self.labels)

    def some(self, most: int, seed: int) -> "Labelled":
        """Up to ``most`` of each class."""
        shuffled = pd.Series(self.labels).sample(frac=1, random_state=seed)
        rows = sorted(shuffled.groupby(shuffled).head(most).index)
        return self._rows(rows)

    def less(self, other: "Labelled") -> "Labelled":
        taken = set(other.inputs)
        return self._rows([k for k, each in enumerate(self.inputs) if each not in taken])

    def __add__(self, other: "Labelled") -> "Labelled":
        groups = self.groups and self.groups + other.groups
        return Labelled(self.inputs + other.inputs, self.labels + other.labels, groups)

    def _rows(self, rows: list[int]) -> "Labelled":
        columns = self.inputs, self.labels, self.groups
        return Labelled(*(each and [each[row] for row in rows] for each in columns))


def bios(folder: Path, split: str) -> Labelled:
    table = pd.read_csv(locate(folder, f"bios/{split}.csv"))
    return Labelled(*(table[name].tolist() for name in ("text", "label", "gender")))


def imdb(folder: Path) -> Labelled:
    table = pd.read_csv(locate(folder, "imdb-cad/orig_train.tsv"), sep="\t")
    return Labelled(table["Text"].tolist(), table["Sentiment"].tolist())


def snli(folder: Path) -> Labelled:
    path = locate(folder, "snli-cad/original_train.tsv")
    table = pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE).dropna()
    pairs = list(zip(table["sentence1"], table["sentence2"], strict=True))
    return Labelled(pairs, table["gold_label"].tolist())


def photos(folder: Path, name: str, classes: tuple[str, ...] | None = None) -> Labelled:
    files = sorted(locate(folder, name).glob("*/*.jpg"))
    files = [file for file in files if classes is None or file.parent.name in classes]
    return Labelled(files, [file.parent.name for file in files])


class PairTfidf:
    """Logistic regression on the words of each side."""

    def __init__(self, data: Labelled) -> None:
        sides = list(zip(*data.inputs, strict=True))
        self.vectorizers = [TfidfVectorizer().fit(side) for side in sides]
        self.head = LogisticRegression(C=_TFIDF_C, max_iter=1000)
        self.head.fit(self.features(*sides), data.classes)

    def features(self, first, second) -> sparse.csr_matrix:
        parts = zip(self.vectorizers, (first, second), strict=True)
        return sparse.hstack([each.transform(side) for each, side in parts], format="csr")

    def __call__(self, first, second) -> np.ndarray:
        return self.head.predict_proba(self.features(first, second))


def tfidf(data: Labelled) -> cl.ModelBundle:
    if isinstance(data.inputs[0], tuple):
        return cl.ModelBundle(
            model=PairTfidf(data), name="TF-IDF", class_names=data.names, outputs="probabilities"
        )
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=_TFIDF_C, max_iter=1000))
    return cl.ModelBundle(model=model.fit(data.inputs, data.labels), name="TF-IDF")


def transformer(setup: Setup, data: Labelled, *, epochs: int) -> cl.ModelBundle:
    """MiniLM, fine-tuned throughout, or with 0 ``epochs`` under a logistic head."""
    loaded = pretrained("hf:sentence-transformers/all-MiniLM-L6-v2").model
    tokenizer = copy.deepcopy(loaded.tokenizer)
    tokenizer.model_max_length = _LONGEST_TEXT
    sides = [data.inputs] if isinstance(data.inputs[0], str) else zip(*data.inputs, strict=True)
    ids = tokenizer(*map(list, sides), padding=True, truncation=True, return_tensors="pt").input_ids
    by_length = (ids > 0).sum(dim=1).argsort()  # So that batches need little padding.
    body = MeanOfTokens(loaded[0].auto_model)
    model = _trained(setup, body, ids[by_length], data.classes[by_length], epochs, rate=1e-4)
    return cl.ModelBundle(
        model=TextClassifier(model).eval(),
        name="fine-tuned MiniLM" if epochs else "frozen MiniLM",
        class_names=data.names,
        tokenizer=tokenizer,
        outputs="logits",
    )


def network(setup: Setup, data: Labelled, *, fine_tuned: bool) -> cl.ModelBundle:
    """Frozen ResNet-18 under a logistic head, or MobileNetV3-Small, fine-tuned throughout."""
    from timm.layers import freeze_batch_norm_2d

    name = "mobilenetv3_small_100.lamb_in1k" if fine_tuned else "resnet18.a1_in1k"
    side = 160 if fine_tuned else 224
    body = pretrained(f"timm:{name}").model
    body.reset_classifier(0)
    freeze_batch_norm_2d(body)  # A few hundred photos cannot estimate its statistics.
    preprocess = transforms.Compose(
        [transforms.Resize((side, side)), transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
    )
    images = torch.stack([preprocess(read_image(file)) for file in data.inputs])
    return cl.ModelBundle(
        model=_trained(setup, body, images, data.classes, 4 * fine_tuned, rate=7e-5),
        name="fine-tuned MobileNetV3" if fine_tuned else "frozen ResNet-18",
        class_names=data.names,
        preprocess=preprocess,
        normalisation=IMAGENET,
        outputs="logits",
    )


def _trained(
    setup: Setup, body: nn.Module, x: torch.Tensor, y: np.ndarray, epochs: int, *, rate: float
) -> Classifier:
    body = body.to(setup.device).eval()
    with seeded(setup.seed):
        model = Classifier(body, outputs(body, x[:2]).shape[1], y.max() + 1).to(setup.device)
    if not epochs:
        model.fit_head(torch.cat([outputs(body, part) for part in x.split(32)]), y)
        return model.eval()
    nn.init.zeros_(model.head.weight)
    options = {"rate": rate, "batch_size": 24, "adam": True, "anneal": True}
    return fit(model, x, torch.from_numpy(y), epochs=epochs, seed=setup.seed, **options)
