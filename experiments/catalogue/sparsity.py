"""Figure 1b of Liu et al. on tables, text, digits and clouds, with raw and refitted matching."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

import conceptlens as cl
from experiments import datasets
from experiments.architectures import PADDING, PointNet, TextCNN, TextLSTM, mlp, resnet20
from experiments.datasets import Labelled
from experiments.figures import panels
from experiments.frame import Claim, Setup
from experiments.shapes import SHAPES, shapes
from experiments.training import accuracy, fit, seeded
from experiments.trends import SALIENT, sparse

MATCHED = 0.9
CONCEPTS = 30
UNKNOWN = 1
_LONGEST = 32
_TRAINING: dict[str, Any] = {"rate": 2e-3, "adam": True, "anneal": True, "batch_size": 64}
_FITS = {"salient": "salient set", "largest": "30 largest", "refitted": "30 refitted"}


@dataclass(frozen=True)
class Task:
    """A network to train, and the held-out inputs to explain with ``options``.

    Attributes:
        players: each explained input's own, where they differ.
    """

    name: str
    build: Callable[[], nn.Module]
    train: Labelled
    test: Labelled
    epochs: int
    explained: list[tuple[torch.Tensor, torch.Tensor]]
    options: dict[str, Any]
    players: list[cl.Regions] | None = None


def run(setup: Setup) -> list[Claim]:
    tasks = [_census(setup), *_texts(setup), _mnist(setup), _clouds(setup)]
    claims, curves, medians = [], {}, {}
    for task in tasks:
        with seeded(setup.seed):
            model = task.build().to(setup.device)
        fit(model, *task.train, epochs=task.epochs, seed=setup.seed, **_TRAINING)
        found = []
        for k, (x, y) in enumerate(task.explained):
            options = task.options | ({"players": task.players[k]} if task.players else {})
            found.append(cl.explain(model, x, target=int(y), max_concepts=CONCEPTS, **options))
        strengths = np.array([each.interactions.sparsity_curve() for each in found])
        curves[task.name] = (strengths / strengths[:, :1]).mean(axis=0)
        medians[task.name] = pd.DataFrame(map(_matching, found)).median()
        context = {"accuracy": accuracy(model, *task.test), "inputs": len(found)}
        claims += _claims(task.name, curves[task.name], medians[task.name], context)
    _draw(curves, pd.DataFrame(medians), setup)
    return claims


def _matching(explanation: cl.Explanation) -> dict[str, float]:
    exact = explanation.interactions
    counts = [len(exact.salient(threshold=SALIENT)), CONCEPTS]
    return dict(
        zip(_FITS, [*exact.matching(counts=counts)["r2"], explanation.fidelity], strict=True)
    )


def _claims(name: str, curve: np.ndarray, r2: pd.Series, context: dict[str, Any]) -> list[Claim]:
    criterion = f"has a median R² of at least {MATCHED} over all masks"
    return [
        sparse(f"{name}: sparse", curve, **context),
        Claim(
            f"{name}: raw matching",
            r2[["salient", "largest"]].to_dict(),
            r2["salient"] >= MATCHED,
            f"the sum of the salient dividends {criterion}",
        ),
        Claim(
            f"{name}: refitted matching",
            r2["refitted"],
            r2["refitted"] >= MATCHED,
            f"the sum of at most {CONCEPTS} refitted concepts {criterion}",
        ),
    ]


def _census(setup: Setup) -> Task:
    x, y = datasets.census(setup.data)
    held, used = 3000, setup.choose(smoke=3200, laptop=None, paper=None)
    train, test = (x[held:used], y[held:used]), (x[:held], y[:held])
    explained = _some(test, setup.choose(smoke=1, laptop=10, paper=50), setup)
    epochs = setup.choose(smoke=1, laptop=20, paper=200)
    options = {"baseline": cl.Tau(1.0), "reference": x}
    return Task("census MLP", partial(mlp, x.shape[1]), train, test, epochs, explained, options)


def _texts(setup: Setup) -> list[Task]:
    """Both text networks. An input is a sentence's first words, and rare words' token masks."""
    train, test = (datasets.sst2(setup.data, split) for split in ("train", "dev"))
    train = train[: setup.choose(smoke=64, laptop=20_000, paper=None)]
    counts = Counter(word for sentence in train["sentence"] for word in _words(sentence))
    common = [word for word, count in counts.most_common(8000) if count > 1]
    vocabulary = {word: index for index, word in enumerate(common, UNKNOWN + 1)}
    train, test = (_encoded(table, vocabulary) for table in (train, test))
    length = setup.choose(smoke=3, laptop=12, paper=12)
    # An unknown word would be a player that does nothing, and make the game look sparser.
    chosen = (test[0][:, :length] > UNKNOWN).all(dim=1)
    candidates = test[0][chosen, :length], test[1][chosen]
    explained = _some(candidates, setup.choose(smoke=1, laptop=10, paper=50), setup)
    epochs = setup.choose(smoke=1, laptop=3, paper=20)
    shared = train, test, epochs, explained, {"baseline": UNKNOWN}
    return [
        Task(f"sst2 {kind}", partial(network, len(common) + 2), *shared)
        for kind, network in (("LSTM", TextLSTM), ("CNN", TextCNN))
    ]


def _words(sentence: str) -> list[str]:
    return re.findall(r"[\w']+|[^\w\s]", sentence.lower())[:_LONGEST]


def _encoded(table: pd.DataFrame, vocabulary: dict[str, int]) -> Labelled:
    rows = [[vocabulary.get(word, UNKNOWN) for word in _words(text)] for text in table["sentence"]]
    padded = [row + [PADDING] * (_LONGEST - len(row)) for row in rows]
    return torch.tensor(padded), torch.tensor(table["label"].to_numpy())


def _mnist(setup: Setup) -> Task:
    def split(name: str, most: int | None) -> Labelled:
        images, labels = datasets.mnist(setup.data, name)
        return images[:most] / 255, labels[:most]

    test = split("test", setup.choose(smoke=64, laptop=2000, paper=None))
    train = split("train", setup.choose(smoke=64, laptop=6000, paper=None))
    build = partial(resnet20, channels=1, stride=setup.choose(smoke=2, laptop=2, paper=1))
    explained = _some(test, setup.choose(smoke=1, laptop=1, paper=10), setup)
    players = cl.Patches(setup.choose(smoke=(2, 2), laptop=(3, 4), paper=(3, 4)))
    options = {"players": players, "baseline": cl.Tau(2.0), "reference": train[0]}
    epochs = setup.choose(smoke=1, laptop=2, paper=20)
    return Task("mnist ResNet-20", build, train, test, epochs, explained, options)


def _clouds(setup: Setup) -> Task:
    """ShapeNet's motorbikes, by their labelled parts. Generated shapes are the other classes."""
    points = setup.choose(smoke=16, laptop=256, paper=1024)
    bikes, parts, names = datasets.motorbikes(setup.data, points=points, seed=setup.seed)
    held, count = len(bikes) // 4, setup.choose(smoke=4, laptop=75, paper=75)
    splits = []
    for k, some in enumerate((bikes[held:][:count], bikes[:held])):
        x, y = shapes(len(some), points=points, seed=setup.seed + k)
        splits.append((torch.cat([x, some]), torch.cat([y, torch.full((len(some),), len(SHAPES))])))
    # Games of one size can be averaged, so these are the bikes with the commonest number of parts.
    sizes = torch.tensor([len(each.unique()) for each in parts[:held]])
    rows = (sizes == sizes.mode().values).nonzero()[: setup.choose(smoke=1, laptop=10, paper=25), 0]
    explained = [(bikes[row], torch.tensor(len(SHAPES))) for row in rows]
    players = [
        cl.Regions({names[k]: (parts[row] == k).numpy() for k in parts[row].unique()})
        for row in rows
    ]
    features = setup.choose(smoke=16, laptop=128, paper=1024)
    build = partial(PointNet, len(SHAPES) + 1, features=features)
    epochs = setup.choose(smoke=1, laptop=10, paper=50)
    return Task("motorbike PointNet", build, *splits, epochs, explained, {}, players)


def _some(data: Labelled, per_class: int, setup: Setup) -> list[tuple[torch.Tensor, torch.Tensor]]:
    rows = datasets.per_class(data[1], per_class, seed=setup.seed)
    rows = rows[: setup.choose(smoke=1, laptop=None, paper=None)]
    return list(zip(data[0][rows], data[1][rows], strict=True))


def _draw(curves: dict[str, np.ndarray], medians: pd.DataFrame, setup: Setup) -> None:
    figure, (left, right) = panels(1, 2, height=4)
    for name, curve in curves.items():
        left.plot(np.arange(1, len(curve) + 1), curve, label=name)
    left.axhline(SALIENT, color="grey", linestyle=":", label="salient above this")
    left.set(title="Dividends, strongest first", xlabel="Rank", ylabel="Mean |I| / largest |I|")
    left.legend(frameon=False)
    for place, (fit_name, label) in enumerate(_FITS.items()):
        r2 = medians.loc[fit_name]
        bars = right.barh(np.arange(len(r2)) + 0.28 * (place - 1), r2.clip(0), 0.28, label=label)
        right.bar_label(bars, [f"{value:,.2f}" for value in r2], padding=2, fontsize=7)
    right.set_yticks(range(len(curves)), curves)
    right.set(xlabel="Median R² over all masks (no bar below 0)", xlim=(0, 1.1))
    right.invert_yaxis()
    right.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), fontsize=9)
    setup.keep(figure, "sparsity")
