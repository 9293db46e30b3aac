"""Many decoders from concept activations to a layer's values, as one module with batched weights.

Shapes: g decoders, n examples, p positions; at each, f concept activations (``scores``), d values.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from conceptlens.core.seeding import seeded_torch

HIDDEN = 64  # A judgement: small, since hundreds of decoders train, each from a linear start.
_RIDGE = 1e-6  # It keeps the Gram matrix invertible, in which absent scores are rows of zeros.
_VALUES_IN_A_PIECE = 2**22  # 16 MB in float32, so that no step copies all the activations.
# Adam moves all d values at once, so wider layers take smaller steps in each.
_WIDTH_AT_FULL_STEP = 16


@dataclass(frozen=True)
class Moments:
    """What least squares needs of standardised scores and activations, on the fitting examples.

    Attributes:
        gram: ``(f, f)``, and cross: ``(f, d)``, covariances over examples and positions.
        score_means: ``(p, f)``, and means: ``(p, d)``, at each position.
        spread: ``(d,)``, the size of a step in each value.
    """

    gram: torch.Tensor
    cross: torch.Tensor
    score_means: torch.Tensor
    means: torch.Tensor
    spread: torch.Tensor

    @classmethod
    def of(
        cls, scores: torch.Tensor, parts: torch.Tensor, is_real: torch.Tensor, rows: torch.Tensor
    ) -> Self:
        """From centred scores ``(n, p, f)``, activations ``(n, p, d)`` and ``(n, p, 1)`` flags."""
        counts = is_real[rows].sum(dim=0)
        pieces = rows.split(max(1, _VALUES_IN_A_PIECE // parts[0].numel()))
        sums = torch.stack([(parts[each] * is_real[each]).sum(dim=0) for each in pieces]).sum(dim=0)
        total = counts.sum()
        centre = sums.sum(dim=0) / total
        cross = torch.zeros(scores.shape[2], parts.shape[2])
        squares = torch.zeros(parts.shape[2])
        for each in pieces:
            centred = ((parts[each] - centre) * is_real[each]).flatten(0, 1).float()
            cross += scores[each].flatten(0, 1).T @ centred
            squares += centred.square().sum(dim=0)
        flat = scores[rows].flatten(0, 1).double()
        variance = squares / total
        return cls(
            gram=flat.T @ flat / total,
            cross=cross.double() / total,
            score_means=scores[rows].sum(dim=0) / counts.clamp(min=1),
            means=(sums / counts.clamp(min=1)).float(),
            spread=variance.sqrt() * min(1, _WIDTH_AT_FULL_STEP / len(variance)) ** 0.5,
        )

    @classmethod
    def none(cls, scores: int, outputs: int) -> Self:
        """For decoders that give logits themselves, with no activations to start from."""
        return cls(
            gram=torch.eye(scores).double(),
            cross=torch.zeros(scores, outputs).double(),
            score_means=torch.zeros(1, scores),
            means=torch.zeros(1, outputs),
            spread=torch.ones(outputs),
        )


class Decoders(nn.Module):
    """A least-squares reconstruction plus a ReLU network, which all positions share.

    The reconstruction puts the head among activations like those that it knows. The network starts
    at zero, and learns what the reconstruction misses. Each decoder sees only the scores that its
    row of ``present`` ``(g, f)`` marks, and all start from the same random weights, so that none
    depends on which others train beside it.
    """

    def __init__(self, present: torch.Tensor, moments: Moments, *, seed: int) -> None:
        super().__init__()
        count, scores = present.shape
        width = len(moments.spread)
        self._present = present[:, :, None].float()
        self._spread = moments.spread
        gram = moments.gram * self._present * self._present.mT + _RIDGE * torch.eye(scores)
        self._linear = torch.linalg.solve(gram, moments.cross * self._present).float()
        self._offset = (moments.means - moments.score_means @ self._linear)[:, None]
        with seeded_torch(seed, "decoder", wait=True):
            first = torch.randn(scores, HIDDEN)
            bias = torch.randn(1, HIDDEN) / 2  # The kinks then lie among the standardised scores.
        self.first = nn.Parameter(
            first / self._present.sum(dim=1, keepdim=True).clamp(min=1).sqrt()
        )
        self.first_bias = nn.Parameter(bias.repeat(count, 1, 1))
        self.second = nn.Parameter(torch.zeros(count, HIDDEN, width))
        self.second_bias = nn.Parameter(torch.zeros(count, 1, width))

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        """From ``(n, p, f)`` to ``(g, n, p, d)``, differentiably in the scores too."""
        flat = scores.flatten(0, 1).expand(len(self.first), -1, -1)
        hidden = torch.baddbmm(self.first_bias, flat, self.first * self._present).relu_()
        step = self._spread / HIDDEN**0.5
        linear = torch.baddbmm(self.second_bias * self._spread, flat, self._linear)
        decoded = torch.baddbmm(linear, hidden, self.second * step)
        return decoded.unflatten(1, scores.shape[:2]) + self._offset
