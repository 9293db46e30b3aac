"""Captioned images: as the captions get noisier, importance moves from caption to image.

After Kim et al. (2018), on three classes of CIFAR-10. With a probability called the noise, a
training caption is replaced by a random word. Accuracy without captions shows what a network uses.
"""

from functools import cache

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

import conceptlens as cl
from experiments.datasets import cifar10
from experiments.figures import panels
from experiments.frame import Claim, Setup
from experiments.small_cnn import gradients, trained_cnn
from experiments.training import accuracy, seeded

SIDE, STRIP = 24, 12
IN_STEP = 0.8
_CLASSES = {0: "JET", 1: "CAR", 5: "DOG"}
_WORDS = (*_CLASSES.values(), "FIG", "HAT", "OWL")

Labelled = tuple[torch.Tensor, torch.Tensor]


def run(setup: Setup) -> list[Claim]:
    levels = (0.0, 0.1, 0.3, 0.6, 1.0)
    training = _images(setup, "train", setup.choose(smoke=100, laptop=None, paper=None))
    images, labels = _images(setup, "test", setup.choose(smoke=60, laptop=None, paper=None))
    epochs, rows, maps = setup.choose(smoke=1, laptop=6, paper=30), {}, []
    for noise in setup.choose(smoke=levels[::4], laptop=levels, paper=levels):
        with seeded(setup.seed):
            replaced = torch.rand(len(training[1])) < noise
            words = torch.where(replaced, _random_words(len(replaced)), training[1])
            captioned = _captioned(training[0], words)
            model = trained_cnn(captioned, training[1], epochs=epochs, seed=setup.seed)
            saliency = gradients(model, _captioned(images, labels), labels).abs().sum(dim=1)
            rows[noise] = {
                "accuracy_without_captions": accuracy(model, _captioned(images, None), labels),
                **_importance(model, (images, labels), setup),
                "saliency_share": float(
                    (saliency[:, :SIDE].sum((1, 2)) / saliency.sum((1, 2))).nanmean()
                ),
            }
        maps.append(saliency[0] / saliency[0].max())
    table = pd.DataFrame(rows).T
    _draw(table, _captioned(images[:1], labels[:1])[0], maps, setup)
    return _claims(table)


def _importance(model: nn.Module, test: Labelled, setup: Setup) -> dict[str, float]:
    """Means over classes. Each concept has a pool that differs from it in nothing else."""
    (shown, examples, pool), (shown_labels, example_labels, _) = (
        part.tensor_split(3) for part in test
    )
    scores, sensitivities = np.zeros((2, len(_CLASSES), 2))
    for label in range(len(_CLASSES)):
        own = examples[example_labels == label]
        word = torch.full((len(examples) // 3,), label)
        sets = {
            "image": (_captioned(own, None), _captioned(pool, None)),
            "caption": (
                _captioned(_shuffled(examples[: len(word)]), word),
                _captioned(_shuffled(pool), _random_words(len(pool))),
            ),
        }
        for k, (name, (positives, negatives)) in enumerate(sets.items()):
            result = cl.tcav(
                model,
                _captioned(shown, shown_labels)[shown_labels == label],
                concepts={name: positives},
                random=negatives,
                layers=["late"],
                target=label,
                score="log_odds",
                shuffles=setup.choose(smoke=99, laptop=999, paper=9_999),
                seed=setup.seed,
            )
            scores[label, k] = (result.scores * result.significant).item()
            sensitivities[label, k] = max(result.sensitivities.mean(), 0)
    image, caption = sensitivities.mean(axis=0)
    return {
        "image_score": scores[:, 0].mean(),
        "caption_score": scores[:, 1].mean(),
        "image_share": image / (image + caption),
    }


def _claims(table: pd.DataFrame) -> list[Claim]:
    share, truth = table["image_share"], table["accuracy_without_captions"]
    gap = table["image_score"] - table["caption_score"]
    ranks = share.corr(table.index.to_series(), method="spearman")
    correlations = table.corrwith(truth)[["image_share", "saliency_share"]].to_dict()
    return [
        Claim(
            "networks-differ",
            truth.to_dict(),
            truth.iloc[-1] > truth.iloc[0] + 0.2,
            "accuracy without captions is 20 points higher at noise 1 than at noise 0",
        ),
        Claim(
            "importance-moves",
            {"image_share": share.to_dict(), "rank_correlation": ranks},
            share.iloc[0] < 0.5 < share.iloc[-1] and ranks >= IN_STEP,
            "the image's share of the mean sensitivity is under half at noise 0 and over half "
            f"at noise 1, and its rank correlation with noise is at least {IN_STEP}",
        ),
        Claim(
            "in-step-with-accuracy",
            {"correlation": correlations, "saliency_share": table["saliency_share"].to_dict()},
            correlations["image_share"] >= IN_STEP,
            f"that share's correlation with accuracy without captions is at least {IN_STEP}",
        ),
        Claim(
            "tcav-scores-move",
            table[["image_score", "caption_score"]].to_dict(),
            gap.iloc[0] < 0 < gap.iloc[-1],
            "the caption has the higher TCAV score at noise 0 and the image at noise 1, "
            "counting an insignificant score as 0",
        ),
    ]


def _images(setup: Setup, split: str, most: int | None) -> Labelled:
    images, labels = cifar10(setup.data, split)
    kept = torch.tensor(list(_CLASSES))
    rows = torch.isin(labels, kept).nonzero()[:most, 0]
    small = nn.functional.interpolate(images[rows] / 255, SIDE, mode="bilinear", antialias=True)
    return small, torch.searchsorted(kept, labels[rows])


def _captioned(images: torch.Tensor, words: torch.Tensor | None) -> torch.Tensor:
    """Images above a black strip, which holds a word or nothing."""
    strips = torch.zeros(len(images), STRIP, SIDE) if words is None else _strips()[words]
    return torch.cat([images, strips[:, None].expand(-1, 3, -1, -1)], dim=2)


@cache
def _strips() -> torch.Tensor:
    strips = [Image.new("L", (SIDE, STRIP)) for _ in _WORDS]
    for strip, word in zip(strips, _WORDS, strict=True):
        ImageDraw.Draw(strip).text((3, 0), word, 255, ImageFont.load_default_imagefont())
    return torch.tensor(np.stack(strips)) / 255


def _random_words(count: int) -> torch.Tensor:
    return torch.randint(len(_WORDS), (count,))


def _shuffled(images: torch.Tensor) -> torch.Tensor:
    order = torch.rand(len(images), 1, SIDE * SIDE).argsort().expand(-1, 3, -1)
    return images.flatten(2).gather(2, order).view_as(images)


def _draw(table: pd.DataFrame, image: torch.Tensor, maps: list[torch.Tensor], setup: Setup) -> None:
    figure, (left, right) = panels(1, 2, height=3.6)
    for column, title in (
        ("accuracy_without_captions", "accuracy without captions"),
        ("image_share", "image's share of concept sensitivity"),
        ("saliency_share", "image's share of gradient saliency"),
    ):
        left.plot(table[column], "o-", label=title)
    left.set(xlabel="Caption noise", ylim=(0, 1.02))
    left.legend(frameon=False)
    right.imshow(
        torch.cat([image, *(each.expand(3, -1, -1) for each in maps)], 2)
        .clamp(0, 1)
        .permute(1, 2, 0)
    )
    right.set_xticks(SIDE * (np.arange(len(maps) + 1) + 0.5), ["input", *map(str, table.index)])
    right.set(title="Gradient saliency", xlabel="Caption noise", yticks=[])
    setup.keep(figure, "captions")
