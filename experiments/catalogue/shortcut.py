"""A mark planted in one class of CIFAR-10 comes out as the top discovered concept.

Every training image of an aeroplane gets a small magenta square at a random place. A second
network learns from the same images without it. Discovery is told nothing of the mark.
"""

import torch
from torch import nn

import conceptlens as cl
from experiments.datasets import cifar10, per_class
from experiments.discovered import keep, merits, other_methods
from experiments.frame import Claim, Setup
from experiments.small_cnn import trained_cnn
from experiments.training import accuracy, seeded

TARGET, MARK, SIDE, STRIDE = 0, 4, 32, 4
REACH = 5  # From the centre of a position of the layer ``late`` to just past the edge of its view.


def run(setup: Setup) -> list[Claim]:
    images, labels = cifar10(setup.data, "train")
    rows = per_class(labels, setup.choose(smoke=20, laptop=1200, paper=None), seed=setup.seed)
    clean, labels = images[rows] / 255, labels[rows]
    test, test_labels = cifar10(setup.data, "test")
    with seeded(setup.seed):
        marked = torch.where((labels == TARGET)[:, None, None, None], _marked(clean)[0], clean)
        planes, centres = _marked(test[test_labels == TARGET] / 255)
    epochs = setup.choose(smoke=1, laptop=5, paper=30)
    cheat, honest = (
        trained_cnn(each - 0.5, labels, epochs=epochs, seed=setup.seed) for each in (marked, clean)
    )
    planes, given = planes - 0.5, setup.choose(smoke=10, laptop=50, paper=50)
    results = {
        method: cl.discover(cheat, planes[:given], target=TARGET, method=method, seed=setup.seed)
        for method in ("auto", *other_methods(setup))
    }
    unseen, table = planes[given:], {}
    for found in results.values():
        distances = (_peaks(cheat, unseen, found) - centres[given:]).abs().amax(dim=1)
        table[found.method] = {
            "on_mark": float((distances < REACH).float().mean()),
            **merits(found),
        }
    default = results["auto"]
    keep(setup, default, table)
    erased = _erased(unseen, _peaks(cheat, unseen, default))
    truth = torch.full((len(unseen),), TARGET)
    recall = {
        name: {"before": accuracy(model, unseen, truth), "after": accuracy(model, erased, truth)}
        for name, model in (("with_mark", cheat), ("without_mark", honest))
    }
    losses = {name: each["before"] - each["after"] for name, each in recall.items()}
    return [
        Claim(
            "the top concept is the mark",
            table,
            table[default.method]["on_mark"] >= 0.9,
            "the default method's top concept peaks on the mark in at least 90% of unseen images",
        ),
        Claim(
            "deleting it hurts only the network that saw it",
            recall,
            losses["with_mark"] >= 0.3 and losses["without_mark"] <= 0.1,
            "painting over the peak costs that network at least 30 points on the class, and the "
            "other at most 10",
        ),
    ]


def _marked(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The images with the mark, and its centres ``(m, 2)``."""
    centres = torch.randint(SIDE - MARK + 1, (len(images), 2)) + (MARK - 1) / 2
    magenta = torch.tensor([1.0, 0, 1])[:, None, None]
    return torch.where(_squares(centres, MARK / 2), magenta, images), centres


def _squares(centres: torch.Tensor, reach: float) -> torch.Tensor:
    near = (torch.arange(SIDE) - centres[:, :, None]).abs() <= reach
    return near[:, :1, :, None] & near[:, 1:, None, :]


@torch.no_grad()
def _peaks(model: nn.Module, images: torch.Tensor, found: cl.Discovery) -> torch.Tensor:
    """The pixel ``(m, 2)`` at which the top concept fires most."""
    assert found.layer == "late"
    heat = found.concepts[found.names[0]].encode(model.late(model.early(images)))[..., 0]
    return STRIDE * torch.stack(torch.unravel_index(heat.flatten(1).argmax(1), heat.shape[1:]), 1)


def _erased(images: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return torch.where(_squares(centres, REACH), images.mean(dim=(2, 3), keepdim=True), images)
