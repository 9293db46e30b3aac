"""Concept whitening in a trained MNIST network: white, aligned, and as accurate as batch norm."""

from collections import OrderedDict
from dataclasses import replace

import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import conceptlens as cl
from experiments.datasets import mnist, per_class
from experiments.frame import Claim, Setup
from experiments.training import accuracy, fit, outputs, seeded

# The concepts cut across the classes, and each is given by its digits.
_CONCEPTS = {"loop": (0, 6, 8, 9), "straight": (1, 4, 7), "open curve": (2, 3, 5)}
_CONCEPT_WEIGHTS = {"with a concept loss": 0.3, "as published": 0.0}


def run(setup: Setup) -> list[Claim]:
    x, y = _digits(setup, "train", setup.choose(smoke=20, laptop=800, paper=None))
    test, truth = _digits(setup, "test", setup.choose(smoke=20, laptop=None, paper=None))
    epochs = setup.choose(smoke=1, laptop=4, paper=10)
    training = {"rate": 3e-3, "seed": setup.seed, "batch_size": 64, "adam": True, "anneal": True}
    plain = fit(_network(setup.seed), x, y, epochs=epochs, **training)
    examples = {name: x[_has(y, name)][:256] for name in _CONCEPTS}
    variants = {}
    for name, weight in _CONCEPT_WEIGHTS.items():
        variants[name] = white = cl.add_whitening(plain, layers="norm", concepts=examples)
        options = {"epochs": epochs, "learning_rate": 3e-3, "concept_weight": weight}
        losses = cl.fit_whitening(white, x, y, concepts=examples, **options, seed=setup.seed)
    fit(plain, x, y, epochs=len(losses), **training)  # All have now trained for equally long.
    return [
        replace(claim, claim=f"{name}: {claim.claim}")
        for name, white in variants.items()
        for claim in _claims(white, plain, x, test, truth)
    ]


def _claims(
    white: nn.Module, plain: nn.Module, x: torch.Tensor, test: torch.Tensor, truth: torch.Tensor
) -> list[Claim]:
    errors = {"training": _covariance_error(white, x), "held out": _covariance_error(white, test)}
    scores = cl.whitening_scores(white, test)
    channels = outputs(plain[:2], test).mean(dim=(2, 3))
    areas = {name: roc_auc_score(_has(truth, name), scores[name]) for name in _CONCEPTS}
    best = {
        name: max(roc_auc_score(_has(truth, name), column) for column in channels.T)
        for name in _CONCEPTS
    }
    right = {"batch norm": accuracy(plain, test, truth), "whitening": accuracy(white, test, truth)}
    return [
        Claim(
            "identity-covariance",
            errors,
            errors["training"] < 0.01 and errors["held out"] < 0.15,
            "no entry is off by 0.01 on the training images, or by 0.15 on held-out ones",
        ),
        Claim(
            "aligned-axes",
            {"own axis": areas, "best batch-norm channel": best},
            min(areas.values()) > 0.9,
            "each axis detects its concept in held-out images with an AUC above 0.9",
        ),
        Claim(
            "accuracy",
            right,
            right["whitening"] > right["batch norm"] - 0.02,
            "within two points of batch norm trained for as long",
        ),
    ]


def _digits(setup: Setup, split: str, count: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = mnist(setup.data, split)
    rows = per_class(labels, count, seed=setup.seed)
    return images[rows] / 255, labels[rows]


def _has(digits: torch.Tensor, concept: str) -> torch.Tensor:
    return torch.isin(digits, torch.tensor(_CONCEPTS[concept]))


def _network(seed: int) -> nn.Sequential:
    with seeded(seed):
        body = nn.Sequential(
            *(nn.Conv2d(1, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            nn.Conv2d(16, 32, 5),
        )
        head = nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(32 * 9, 10))
    return nn.Sequential(OrderedDict(body=body, norm=nn.BatchNorm2d(32), head=head))


def _covariance_error(model: nn.Module, images: torch.Tensor) -> float:
    """The largest entry of the axes' covariance minus the identity."""
    scale = model.norm.weight.detach()[:, None]
    axes = outputs(model[:2], images).transpose(0, 1).flatten(1) / scale
    return float((axes.cov() - torch.eye(len(axes))).abs().max())
