"""A small network that learns a planted shortcut, on the digits that ship with scikit-learn."""

from collections import OrderedDict

import torch
from sklearn.datasets import load_digits
from torch import nn

from conceptlens.core.seeding import generator, seeded_torch
from conceptlens.network.training import train

SIDE = 24  # Three times the digits' own, which leaves room for a mark beside them.
_MARK_SIDE = 4
_WHITE = 16  # The largest value in scikit-learn's digits.
# Enough for so small a network to learn the digits, and little enough for a quick demo.
_EPOCHS = 20
_LEARNING_RATE = 3e-3
_BATCH_SIZE = 64


def digits(*, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """All 1,797 digits in random order: images ``(m, 1, 24, 24)`` in [0, 1], and labels."""
    data = load_digits()
    order = generator(seed, "digits").permutation(len(data.target))
    images = torch.tensor(data.images[order, None] / _WHITE, dtype=torch.float32)
    enlarged = nn.functional.interpolate(images, SIDE, mode="bilinear")
    return enlarged, torch.tensor(data.target[order])


def with_mark(images: torch.Tensor) -> torch.Tensor:
    """Copies with a bright square in the top left corner."""
    marked = images.clone()
    marked[..., :_MARK_SIDE, :_MARK_SIDE] = 1
    return marked


def train_classifier(
    images: torch.Tensor, labels: torch.Tensor, *, seed: int, progress: bool
) -> nn.Module:
    """A classifier of the ten digits, with the layers ``edges``, ``shapes``, ``hidden``."""
    with seeded_torch(seed, "digit classifier", wait=True):
        model = nn.Sequential(
            OrderedDict(
                edges=nn.Sequential(nn.Conv2d(1, 8, 5, stride=2, padding=2), nn.ReLU()),
                shapes=nn.Sequential(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.ReLU()),
                hidden=nn.Sequential(nn.Flatten(), nn.Linear(16 * (SIDE // 4) ** 2, 64), nn.ReLU()),
                head=nn.Linear(64, 10),
            )
        )
    train(
        lambda rows: nn.functional.cross_entropy(model(images[rows]), labels[rows]),
        torch.optim.Adam(model.parameters(), lr=_LEARNING_RATE),
        examples=len(images),
        epochs=_EPOCHS,
        batch_size=_BATCH_SIZE,
        seed=seed,
        progress=progress,
    )
    return model.eval()
