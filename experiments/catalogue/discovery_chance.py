"""How often discovery calls a concept significant that a trained network cannot be using.

Eight patterns come and go in the inputs. Some decide the class, and reach one half of a layer. The
rest are decoys, or mere noise, and reach the other half. Both halves are trained, but the score
reads only the first, so nothing in the second has a path to it.
"""

from collections import defaultdict
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LinearRegression
from torch import nn

import conceptlens as cl
from experiments.frame import Claim, Setup
from experiments.training import fit, seeded

PATTERNS, HALF, WIDTH, SIDE = 8, 16, 256, 4
LEVEL = 0.05
# Shares of a concept's variance: from which it follows something, and below which it hardly does.
LEAST_FIT, TRACE = 0.25, 0.1
# The positions of an input, and how many of the patterns each put it in the class.
CASES = {"rows, one cause": (1, 1), "rows, three causes": (1, 3), "maps": (SIDE, 3)}


class TwoHalves(nn.Module):
    """Its outputs are two logits, and then, in training alone, one for each pattern."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Sequential(nn.Conv2d(2 * HALF, WIDTH, 1, groups=2), nn.ReLU())
        self.head, self.patterns = nn.Linear(WIDTH // 2, 2), nn.Linear(WIDTH, PATTERNS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pooled = self.layer(x).mean(dim=(2, 3)) * x.shape[-1]
        logits = self.head(pooled[:, : WIDTH // 2])
        return torch.cat([logits, self.patterns(pooled)], dim=1) if self.training else logits


def run(setup: Setup) -> list[Claim]:
    seeds = setup.seeds(setup.choose(smoke=1, laptop=15, paper=100))
    cases = dict(list(CASES.items())[: setup.choose(smoke=1, laptop=3, paper=3)])
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for case, has_decoys, seed in product(cases, (True, False), seeds):
        for kind, p_values in trial(*cases[case], has_decoys=has_decoys, seed=seed).items():
            found[kind][case] += p_values

    def claim(name: str, kind: str, low: float, high: float) -> Claim:
        passed = {case: np.less_equal(p, LEVEL) for case, p in found[kind].items() if p}
        rates = {case: {"passed": each.sum(), "of": len(each)} for case, each in passed.items()}
        holds = all(low <= each.mean() <= high for each in passed.values()) if passed else None
        return Claim(name, rates, holds, f"{low:.0%} to {high:.0%} reach p ≤ {LEVEL} in each case")

    return [
        claim("concepts of unread inputs alone rarely pass", "unread", 0, 0.08),
        claim("concepts of mostly unread inputs rarely pass", "mostly unread", 0, 0.08),
        claim("random directions pass at the level", "random", 0.02, 0.08),
        claim("concepts of the patterns that decide pass", "used", 0.8, 1),
    ]


def trial(side: int, causes: int, *, has_decoys: bool, seed: int) -> dict[str, list[float]]:
    """The p-values of one network's concepts, by what makes them fire, and of random directions."""
    with seeded(seed):
        model, looks = TwoHalves(), torch.randn(PATTERNS, 2 * HALF)
        looks[:causes, HALF:], looks[causes:, :HALF] = 0, 0
        looks[causes:] *= has_decoys
        places = torch.rand(1000, side**2, PATTERNS).argsort(dim=1) == 0
        held = (places & (torch.rand(1000, 1, PATTERNS) < 0.4)).float()
        cells = held @ looks + 0.2 * torch.randn(1000, side**2, 2 * HALF)
        if not has_decoys:
            cells[..., HALF:] *= 5
        random = cl.Concepts(torch.randn(20, WIDTH), layer="layer")
    inputs, present = cells.mT.unflatten(2, (side, side)), held.amax(dim=1)
    labels = present[:, :causes].amax(dim=1, keepdim=True)
    targets = torch.cat([1 - labels, labels, present], dim=1)
    loss = nn.functional.binary_cross_entropy_with_logits
    fit(model, inputs, targets, epochs=4, rate=0.01, seed=seed, batch_size=64, adam=True, loss=loss)

    rows = labels[:, 0] == 1
    options = {"target": 1, "seed": seed, "progress": False}
    found = cl.discover(model, inputs[rows][:60], layer="layer", **options)
    with torch.no_grad():
        scores = found.concepts.encode(model.layer(inputs[rows])).flatten(0, -2)
    used, unread = (
        _fits(each[rows].flatten(0, 1), scores) for each in (held[..., :causes], cells[..., HALF:])
    )
    p_values, mostly_unread = found.p_values, (unread > used) & (unread >= LEAST_FIT)
    return {
        "used": p_values[(used > unread) & (used >= LEAST_FIT)].tolist(),
        "unread": p_values[mostly_unread & (used < TRACE)].tolist(),
        "mostly unread": p_values[mostly_unread].tolist(),
        "random": cl.discover(
            model, inputs[rows][:8], concepts=random, **options
        ).p_values.tolist(),
    }


def _fits(causes: torch.Tensor, scores: torch.Tensor) -> np.ndarray:
    """The share of each concept's variance that these causes explain."""
    misses = scores.numpy() - LinearRegression().fit(causes, scores).predict(causes)
    return 1 - misses.var(axis=0) / scores.numpy().var(axis=0).clip(min=1e-12)
