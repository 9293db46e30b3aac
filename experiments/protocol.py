"""The protocol of Liu et al., appendix H: train, keep checkpoints, and study them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import conceptlens as cl
from experiments.architectures import alexnet, mlp, resnet18, resnet20, vgg11
from experiments.datasets import Labelled, per_class
from experiments.frame import Claim, Setup
from experiments.training import accuracy, fit, seeded
from experiments.trends import claims_about, steeper

_NETWORKS = {"alexnet": alexnet, "vgg11": vgg11, "resnet18": resnet18, "resnet20": resnet20}
CENTRAL_CELLS = [8 * row + column for row in range(1, 7) for column in range(1, 7)]


@dataclass(frozen=True, kw_only=True)
class Scale:
    """How much of the protocol to run. The defaults are the paper's, for images.

    Attributes:
        trained, studied: the samples of each class that are trained on (None for all) and studied.
        classes: how many classes, drawn at random, are studied.
        cells, stride: for images, the players, and the stride of ResNet-20's first convolution.
    """

    epochs: int = 200
    checkpoints: Sequence[int] = (5, 20, 50, 100)
    trained: int | None = None
    studied: int = 10
    classes: int = 10
    draws: int = 5
    cells: int = 12
    stride: int = 1


SMOKE = Scale(
    epochs=2, checkpoints=(1,), trained=8, studied=2, classes=2, draws=2, cells=3, stride=4
)


def study_table(name: str, data: Labelled, setup: Setup) -> list[Claim]:
    """Figures 2 to 7 for the five-layer MLP. A tenth of the rows is held out for the accuracy."""
    scale = setup.choose(smoke=SMOKE, laptop=Scale(studied=50), paper=Scale(studied=50))
    x, y = data
    rows = per_class(y, None, seed=setup.seed)
    held, kept = rows.tensor_split([len(rows) // 10])
    return _train_and_study(
        name,
        partial(mlp, x.shape[1]),
        (x[kept], y[kept]),
        (x[held], y[held]),
        scale,
        setup,
        training={"rate": 0.01},
        options={"baseline": cl.Tau(1.0)},
    )


def study_images(
    name: str, train: Labelled, test: Labelled, laptop: Scale, setup: Setup
) -> list[Claim]:
    """Figures 2 to 6 for ResNet-20 or, in the ``paper`` preset, for all four networks."""
    scale = setup.choose(smoke=SMOKE, laptop=laptop, paper=Scale())
    pixels = train[0][per_class(train[1], 200, seed=setup.seed)] / 255
    deviation, mean = torch.std_mean(pixels, dim=(0, 2, 3), keepdim=True)
    rows = per_class(train[1], scale.trained, seed=setup.seed)
    splits = [
        ((images / 255).sub_(mean).div_(deviation), labels)
        for images, labels in ((train[0][rows], train[1][rows]), test)
    ]
    cells = np.random.default_rng(setup.seed).choice(CENTRAL_CELLS, scale.cells, replace=False)
    small = {"resnet20": partial(resnet20, stride=scale.stride)}
    claims = []
    for network, build in setup.choose(smoke=small, laptop=small, paper=_NETWORKS).items():
        found = _train_and_study(
            f"{name}-{network}",
            partial(build, int(train[1].max()) + 1),
            *splits,
            scale,
            setup,
            training={
                "rate": 0.01 if network == "alexnet" else 0.05,  # AlexNet has no batch norm.
                "batch_size": 64,
                "decay": 5e-4,
                "anneal": True,
                "alter": _augmented,
            },
            options={"baseline": cl.Tau(2.0), "players": cl.Patches(8, sorted(cells.tolist()))},
            normalisation=tuple(tuple(each.flatten().tolist()) for each in (mean, deviation)),
        )
        prefix = f"{network}: " if setup.preset == "paper" else ""
        claims += [replace(claim, claim=prefix + claim.claim) for claim in found]
    return claims


def _train_and_study(
    name: str,
    build: Callable[[], nn.Module],
    train: Labelled,
    test: Labelled,
    scale: Scale,
    setup: Setup,
    *,
    training: dict[str, Any],
    options: dict[str, Any],
    normalisation: Any = None,
) -> list[Claim]:
    x, y = (part[per_class(train[1], scale.trained, seed=setup.seed)] for part in train)
    with seeded(setup.seed):
        model, checkpoints = build().to(setup.device), {}
        classes = torch.randperm(int(y.max()) + 1)[: scale.classes]

    def keep(epoch: int) -> None:
        if epoch in scale.checkpoints:
            checkpoints[str(epoch)] = copy.deepcopy(model)

    fit(model, x, y, epochs=scale.epochs, seed=setup.seed, after_epoch=keep, **training)
    accuracies = {k: accuracy(each, *test) for k, each in (checkpoints | {"final": model}).items()}
    rows = per_class(y, scale.studied, seed=setup.seed)
    rows = rows[torch.isin(y[rows], classes)]
    study = cl.study(
        cl.ModelBundle(model=model, name=name, normalisation=normalisation),
        x[rows],
        y[rows],
        reference=x if x.ndim == 2 else x[:2000],
        checkpoints=checkpoints,
        draws=scale.draws,
        cache=setup.path("games") if setup.preset == "paper" else None,
        seed=setup.seed,
        **options,
    )
    cl.save(study, setup.path(f"{name}.conceptlens"))
    if setup.preset != "smoke" or x.ndim == 2:  # Drawing is most of a smoke run; tables test it.
        setup.keep(cl.plot(study), name)
        cl.report(study).save(setup.path(f"{name}.html"))
    frame = study.to_frame()
    return [*claims_about(frame, study.curve[-1]), steeper(frame, accuracies)]


def _augmented(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Half are mirrored, and all are shifted by up to three pixels."""
    images = images.roll(torch.randint(-3, 4, (2,)).tolist(), dims=(2, 3))
    mirrored = (torch.rand(len(images), 1, 1, 1) < 0.5).to(images.device)
    return images.flip(3).where(mirrored, images).contiguous(memory_format=torch.channels_last)
