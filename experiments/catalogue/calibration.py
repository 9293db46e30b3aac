"""TCAV's error rates on trained networks: noise directions, companion concepts and intervals.

Inputs are noise with two patterns, each present half of the time. The class is the first pattern.
In training the second is independent of it, so the network has no use for it. In the examples that
are tested, each pattern comes with the other 80% of the time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import nn

import conceptlens as cl
from experiments.frame import Claim, Setup
from experiments.training import accuracy, fit, seeded

ALPHA, TOGETHER, NOISE_DIRECTIONS = 0.05, 0.8, 400
_SHAPE, _STRENGTH = (3, 6, 6), 4.0
_EXAMPLES, _RANDOM, _INPUTS = 100, 400, 40


def _mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for width in widths:
        layers += [nn.LazyLinear(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.LazyLinear(2))


def _cnn() -> nn.Module:
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(2))


def _transformer() -> nn.Module:
    block = nn.TransformerEncoderLayer(24, 2, 48, dropout=0, batch_first=True)
    return nn.Sequential(nn.Flatten(2), nn.Linear(36, 24), block, nn.Flatten(), nn.LazyLinear(2))


# Each with the layer that is tested.
_NETWORKS: dict[str, tuple[Callable[[], nn.Module], str]] = {
    "mlp": (partial(_mlp, 64), "2"),
    "deep mlp": (partial(_mlp, 128, 64, 32), "4"),
    "cnn": (_cnn, "1"),
    "transformer": (_transformer, "3"),
}


@dataclass(frozen=True)
class _World:
    patterns: torch.Tensor

    def show(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        amounts = torch.stack([first, second], dim=1).float()
        return torch.randn(len(first), *_SHAPE) + (amounts @ self.patterns).view(-1, *_SHAPE)

    def draw(self, count: int, *, holding: int | None = None) -> torch.Tensor:
        """Examples in which the patterns go together: any, or those that hold one of them."""
        own = torch.rand(count) < (0.5 if holding is None else 1)
        other = own == (torch.rand(count) < TOGETHER)
        return self.show(other, own) if holding == 1 else self.show(own, other)


def run(setup: Setup) -> list[Claim]:
    seeds, rows = setup.choose(smoke=1, laptop=5, paper=20), []
    for name in setup.choose(smoke=["mlp"], laptop=_NETWORKS, paper=_NETWORKS):
        for seed in setup.seeds(seeds):
            with seeded(seed):
                rows.append({"network": name, **_measure(name, seed, setup)})
    table = pd.DataFrame(rows).groupby("network", sort=False).mean()
    print(table.round(3).T.to_string())

    def claim(name: str, low: float, high: float) -> Claim:
        rates = table[name]
        criterion = f"{low:.0%} to {high:.0%} for every architecture"
        return Claim(name, rates.to_dict(), bool(rates.between(low, high).all()), criterion)

    return [
        claim("noise directions pass", 0.02, 0.08),
        claim("the used direction passes", 0.8, 1),
        claim("the unused concept passes", 0, 0.08),
        claim("the used concept passes", 0.8, 1),
        claim("the unused concept passes, held fixed", 0, 0.08),
        claim("the used concept passes, held fixed", 0.8, 1),
        claim("meaningless pairs pass", 0, 0.08),
        claim("used pairs pass", 0.8, 1),
        claim("intervals cover", 0.9, 1),
    ]


def _measure(name: str, seed: int, setup: Setup) -> dict[str, float]:
    build, layer = _NETWORKS[name]
    axes = torch.linalg.qr(torch.randn(int(np.prod(_SHAPE)), 2))[0].T
    world, model = _World(_STRENGTH * axes), build()
    labels, other = torch.rand(2, setup.choose(smoke=500, laptop=8000, paper=8000)) < 0.5
    x = world.show(labels, other)
    model(x[:1])  # This sizes the lazy layers.
    fit(model.to(setup.device), x, labels.long(), epochs=3, rate=0.003, seed=seed, adam=True)

    def test(**concepts: object) -> cl.TCAVResult:
        sets = {"random": world.draw(_RANDOM), **concepts}
        options = {"layers": layer, "target": 1, "shuffles": 499, "progress": False}
        return cl.tcav(model, world.draw(_INPUTS, holding=0), **sets, **options)

    results, paired = [], []
    for _ in range(setup.choose(smoke=2, laptop=20, paper=50)):
        sets = {
            "used": world.draw(_EXAMPLES, holding=0),
            "unused": world.draw(_EXAMPLES, holding=1),
        }
        results.append(test(concepts=sets))
        plain = world.draw(_EXAMPLES)
        twins = plain + torch.randn(2, *plain.shape) / 4
        edited = plain + world.patterns[0].view(_SHAPE)
        paired.append(test(pairs={"used": (plain, edited), "noise": tuple(twins)}))
    width = results[0].cavs[layer].width
    noise = test(concepts=cl.Concepts(torch.randn(NOISE_DIRECTIONS, width), layer=layer))
    true = test(concepts=cl.Concepts(paired[0].cavs[layer].directions[0], layer=layer))
    alone, held, in_pairs = (
        np.mean([getattr(each, field)[:, 0] <= ALPHA for each in found], axis=0)
        for found, field in (
            (results, "p_values"),
            (results, "conditional_p_values"),
            (paired, "p_values"),
        )
    )
    # An interval is to cover the mean effect of the other repeats, each with examples of its own.
    effects = np.array([each.effects for each in results])
    truth = (effects.sum(axis=0) - effects) / (len(effects) - 1)
    low, high = np.moveaxis([each.effect_intervals for each in results], -1, 0)
    fresh = torch.rand(2, 1000) < 0.5
    return {
        "accuracy": accuracy(model, world.show(*fresh), fresh[0].long()),
        "noise directions pass": float((noise.p_values <= ALPHA).mean()),
        "the used direction passes": float(true.p_values[0, 0] <= ALPHA),
        "the unused concept passes": alone[1],
        "the used concept passes": alone[0],
        "the unused concept passes, held fixed": held[1],
        "the used concept passes, held fixed": held[0],
        "meaningless pairs pass": in_pairs[1],
        "used pairs pass": in_pairs[0],
        "intervals cover": float(((low <= truth) & (truth <= high)).mean()),
    }
