"""Classifiers of photos and of sentences that were trained with a shortcut, and without it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from timm.layers import freeze_batch_norm_2d
from torch import nn

import conceptlens as cl
from experiments import datasets
from experiments.artefacts import Draw
from experiments.discovered import pretrained
from experiments.frame import Setup
from experiments.training import fit, outputs, seeded

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LONGEST_SENTENCE = 20


class Classifier(nn.Module):
    def __init__(self, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(x))

    def fit_head(self, features: torch.Tensor, labels: np.ndarray) -> None:
        """By logistic regression on the body's outputs."""
        head = LogisticRegression(max_iter=1000).fit(features, labels)
        signs = np.array([[-0.5], [0.5]]) if labels.max() == 1 else np.eye(labels.max() + 1)
        self.head.weight.data = torch.from_numpy(signs @ head.coef_).to(self.head.weight)
        self.head.bias.data = torch.from_numpy(signs @ head.intercept_).to(self.head.bias)


class Normalise(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - x.new_tensor(_MEAN)[:, None, None]) / x.new_tensor(_DEVIATION)[:, None, None]


class MeanOfTokens(nn.Module):
    """Token 0 is padding."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids[:, : (ids > 0).sum(dim=1).max()]
        states = self.encoder(input_ids=ids, attention_mask=(real := ids > 0).long())[0]
        return (states * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)


class TextClassifier(nn.Module):
    """A ``Classifier`` behind the arguments that a tokenizer gives."""

    def __init__(self, inner: Classifier) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None) -> torch.Tensor:
        return self.inner(input_ids)


@dataclass(frozen=True)
class Task:
    """A backbone with data. Inputs are arrays of images ``(m, 3, h, w)`` or of sentences.

    Attributes:
        epochs: of fine-tuning throughout; with 0, only a head is fitted.
    """

    body: nn.Module
    train: np.ndarray
    train_labels: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray
    epochs: int
    rate: float
    seed: int
    tokenizer: Any = None

    def tensor(self, inputs: np.ndarray) -> torch.Tensor:
        if self.tokenizer is None:
            return torch.from_numpy(inputs)
        return self.tokenizer(inputs.tolist(), padding=True, return_tensors="pt")["input_ids"]

    def given(self, inputs: np.ndarray) -> Any:
        """Inputs as conceptlens takes them."""
        return torch.from_numpy(inputs) if self.tokenizer is None else inputs.tolist()

    def bundle(self, model: Classifier) -> cl.ModelBundle:
        module = model if self.tokenizer is None else TextClassifier(model).eval()
        return cl.ModelBundle(
            model=module, name="classifier", tokenizer=self.tokenizer, outputs="logits"
        )

    def features(self, model: Classifier, inputs: np.ndarray) -> torch.Tensor:
        return torch.cat([outputs(model.body, x) for x in self.tensor(inputs).split(32)])

    def trained(self, inputs: np.ndarray) -> Classifier:
        x, y, body = self.tensor(inputs), self.train_labels, copy.deepcopy(self.body).eval()
        with seeded(self.seed):
            model = Classifier(body, outputs(body, x[:2]).shape[1], y.max() + 1).eval()
        if self.epochs:
            nn.init.zeros_(model.head.weight)
            options = {"rate": self.rate, "batch_size": 24, "adam": True, "anneal": True}
            return fit(model, x, torch.from_numpy(y), epochs=self.epochs, seed=self.seed, **options)
        model.fit_head(self.features(model, inputs), y)
        return model


def photo_task(setup: Setup, seed: int, *, fine_tuned: bool) -> Task:
    """Three random classes of Tiny ImageNet, on frozen ResNet-18 or on MobileNetV3-Small."""
    name, side = (
        ("mobilenetv3_small_100.lamb_in1k", 128) if fine_tuned else ("resnet18.a1_in1k", 96)
    )
    backbone = pretrained(f"timm:{name}").model
    backbone.reset_classifier(0)
    freeze_batch_norm_2d(backbone)  # A few hundred photos cannot estimate its statistics.
    parts = [datasets.tiny_imagenet(setup.data, split, classes=10) for split in ("train", "val")]
    images, labels = (torch.cat(each) for each in zip(*parts, strict=True))
    rng = np.random.default_rng(seed)
    rows = np.array([rng.permutation(np.flatnonzero(labels == c)) for c in rng.permutation(10)[:3]])
    counts = setup.choose(smoke=(16, 12), laptop=(120, 100), paper=(150, 100))
    splits = []
    for some in (rows[:, : counts[0]], rows[:, -counts[1] :]):
        larger = nn.functional.interpolate(images[some.ravel()] / 255, side, mode="bicubic")
        splits += [larger.clamp(0, 1).numpy(), np.repeat(np.arange(3), some.shape[1])]
    body = nn.Sequential(Normalise(), backbone).to(setup.device)
    return Task(body, *splits, epochs=4 * fine_tuned, rate=7e-5, seed=seed)


def sentence_task(setup: Setup, seed: int, *, fine_tuned: bool) -> Task:
    """Short sentences of SST-2, on MiniLM."""
    loaded = pretrained("hf:sentence-transformers/all-MiniLM-L6-v2").model
    splits, counts = [], setup.choose(smoke=(16, 12), laptop=(200, 150), paper=(1000, 200))
    for split, count in zip(("train", "dev"), counts, strict=True):
        table = datasets.sst2(setup.data, split)
        table = table[table["sentence"].str.split().str.len().between(6, _LONGEST_SENTENCE)]
        table = table.groupby("label").sample(count, random_state=seed)
        splits += [table["sentence"].str.strip().to_numpy(object), np.array(table["label"])]
    body = MeanOfTokens(loaded[0].auto_model).to(setup.device)
    return Task(body, *splits, 2 * fine_tuned, 1e-4, seed, loaded.tokenizer)


def in_photos(draw: Draw, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    def planted(photos: np.ndarray) -> np.ndarray:
        pixels = np.rint(255 * photos.transpose(0, 2, 3, 1)).astype(np.uint8)
        drawn = np.array([draw(Image.fromarray(each), rng) for each in pixels])
        return np.ascontiguousarray(drawn.transpose(0, 3, 1, 2), np.float32) / 255

    return planted


def in_sentences(token: str, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    def one(words: list[str]) -> str:
        words.insert(rng.integers(len(words) + 1), token)
        return " ".join(words)

    return lambda sentences: np.array([one(each.split()) for each in sentences], dtype=object)
