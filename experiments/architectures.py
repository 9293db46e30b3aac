"""The networks of Liu et al., who name them without their sizes; these are the usual small ones.

The image networks take images of 32 pixels a side or more, and all return logits.
"""

from itertools import pairwise

import torch
from torch import nn

PADDING = 0


def mlp(inputs: int, outputs: int = 2, *, width: int = 100) -> nn.Module:
    """Five linear layers with ReLUs between them (Liu et al., appendix H)."""
    layers: list[nn.Module] = [nn.Flatten()]
    for before in (inputs, width, width, width):
        layers += [nn.Linear(before, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def alexnet(classes: int = 10) -> nn.Module:
    """Five convolutions and three linear layers (Krizhevsky et al., 2012), with a finer stem."""
    layers: list[nn.Module] = []
    for index, (before, after) in enumerate(pairwise((3, 64, 192, 384, 256, 256))):
        layers += [nn.Conv2d(before, after, 3, 2 if index == 0 else 1, 1), nn.ReLU(inplace=True)]
        layers += [nn.MaxPool2d(2)] if index in (0, 1, 4) else []
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), *_classifier(1024, 4096, classes))


def vgg11(classes: int = 10) -> nn.Module:
    """Configuration A of Simonyan and Zisserman (2014), with batch norm and a narrower head."""
    layers: list[nn.Module] = []
    for index, widths in enumerate(pairwise((3, 64, 128, 256, 256, 512, 512, 512, 512))):
        layers += [_normed(*widths, 3), nn.ReLU(inplace=True)]
        layers += [nn.MaxPool2d(2)] if index in (0, 1, 3, 5, 7) else []
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_classifier(512, 512, classes))


class Residual(nn.Module):
    """The basic block of He et al. (2016)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _normed(inputs, outputs, 3, stride), nn.ReLU(inplace=True), _normed(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _normed(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet18(classes: int = 10) -> nn.Module:
    """Four stages of two blocks, with a 3 × 3 stem for small images."""
    return _resnet(_normed(3, 64, 3), (64, 64, 128, 128, 256, 256, 512, 512), classes)


def resnet20(classes: int = 10, *, channels: int = 3, stride: int = 1) -> nn.Module:
    """Three stages of three blocks. A ``stride`` of 2 in the stem quarters the cost."""
    return _resnet(_normed(channels, 16, 3, stride), (16, 16, 16, 32, 32, 32, 64, 64, 64), classes)


class TextLSTM(nn.Module):
    """A two-layer LSTM, read at the last word of token ids ``(m, length)`` padded at the end."""

    def __init__(self, words: int, classes: int = 2, *, width: int = 64) -> None:
        super().__init__()
        self.embedding = _embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states[torch.arange(len(tokens)), (tokens != PADDING).sum(dim=1) - 1])


class TextCNN(nn.Module):
    """Filters over 3, 4 and 5 words, pooled over token ids ``(m, length)`` (Kim, 2014)."""

    def __init__(self, words: int, classes: int = 2, *, width: int = 64) -> None:
        super().__init__()
        self.embedding = _embedding(words, width)
        self.filters = nn.ModuleList(nn.Conv1d(width, width, k, padding=k // 2) for k in (3, 4, 5))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(3 * width, classes))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded, real = self.embedding(tokens).mT, (tokens != PADDING)[:, None]
        maps = [each(embedded)[..., : tokens.shape[1]].relu() * real for each in self.filters]
        return self.head(torch.cat(maps, dim=1).amax(dim=2))


class PointNet(nn.Module):
    """The classifier of Qi et al. (2017) on clouds ``(m, points, 3)``, with both alignments."""

    def __init__(self, classes: int, *, features: int = 1024) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _Alignment(3, features),
            *_pointwise(3, 64, 64),
            _Alignment(64, features),
            *_pooled((64, 64, 128, features)),
            nn.Dropout(0.3),
            nn.Linear(features // 4, classes),
        )

    def forward(self, clouds: torch.Tensor) -> torch.Tensor:
        return self.layers(clouds.mT)


class _Alignment(nn.Module):
    """Multiplies each point by a matrix predicted from the whole cloud, at first the identity."""

    def __init__(self, size: int, features: int) -> None:
        super().__init__()
        last = nn.Linear(features // 4, size * size)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.change = nn.Sequential(
            *_pooled((size, 64, 128, features)), last, nn.Unflatten(1, (size, size))
        )

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return points + self.change(points) @ points


def _pointwise(*widths: int) -> list[nn.Module]:
    return [
        nn.Sequential(nn.Conv1d(before, after, 1, bias=False), nn.BatchNorm1d(after), nn.ReLU())
        for before, after in pairwise(widths)
    ]


def _pooled(widths: tuple[int, ...]) -> list[nn.Module]:
    head = _pointwise(widths[-1], widths[-1] // 2, widths[-1] // 4)
    return [*_pointwise(*widths), nn.AdaptiveMaxPool1d(1), *head, nn.Flatten()]


def _embedding(words: int, width: int) -> nn.Module:
    embedding = nn.Embedding(words, width, padding_idx=PADDING)
    embedding.weight.data *= 0.1  # Vectors of unit variance would drown what a short run learns.
    return embedding


def _resnet(stem: nn.Module, widths: tuple[int, ...], classes: int) -> nn.Module:
    blocks = [Residual(a, b, stride=b // a) for a, b in pairwise((widths[0], *widths))]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)]
    return nn.Sequential(stem, nn.ReLU(inplace=True), *blocks, *head)


def _classifier(inputs: int, width: int, classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for before in (inputs, width):
        layers += [nn.Dropout(), nn.Linear(before, width), nn.ReLU(inplace=True)]
    return [*layers, nn.Linear(width, classes)]


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
