"""The causal effect of colour on bars and digits: a VAE's estimates against the true effect.

After Goyal et al. (2019). Colour can be set exactly, which gives the truth. A bias is the chance
that an image has its class's colour rather than a random one.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

import conceptlens as cl
from experiments.datasets import mnist
from experiments.figures import panels
from experiments.frame import Claim, Setup
from experiments.small_cnn import trained_cnn
from experiments.training import accuracy, seeded

SIDE = 14
ABOUT_ZERO = 0.1
_COLOURS = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0.4, 1], [1, 1, 0], [1, 0, 1]])
_METHODS = ("intervention", "dec", "encdec")
_TITLES = ("truth", "Dec", "EncDec", "observed")


@dataclass(frozen=True)
class _Case:
    data: str
    trained_bias: float
    audited_bias: float


_CASES = {
    "bars-60": _Case("bars", 0.2, 0.2),
    "bars-99": _Case("bars", 0.98, 0.98),
    "bars-shortcut": _Case("bars", 1.0, 0.8),
    "bars-ignored": _Case("bars", 0.0, 0.8),
    "mnist-biased": _Case("mnist", 0.95, 0.95),
    "mnist-shortcut": _Case("mnist", 0.995, 0.8),
    "mnist-ignored": _Case("mnist", 0.0, 0.8),
}


def run(setup: Setup) -> list[Claim]:
    names = setup.choose(smoke=["bars-ignored"], laptop=list(_CASES), paper=list(_CASES))
    results, claims = {}, []
    for name in names:
        with seeded(setup.seed):
            results[name], correct = _audit(_CASES[name], setup)
        claims += _claims(name, results[name], correct)
    _draw(results, setup)
    cl.report(*results.values()).save(setup.path("causal-effect.html"))
    return claims


def _audit(case: _Case, setup: Setup) -> tuple[cl.CausalEffect, float]:
    is_bars = case.data == "bars"
    count = setup.choose(smoke=200, laptop=4_000 if is_bars else 10_000, paper=30_000)
    shapes, labels = _bars(2 * count) if is_bars else _digits(setup, 2 * count)
    paint = partial(_coloured, colours=2 if is_bars else len(_COLOURS))
    training, _ = paint(shapes[:count], labels[:count], case.trained_bias)
    images, colours = paint(shapes[count:], labels[count:], case.audited_bias)
    epochs = setup.choose(smoke=1, laptop=3, paper=10)
    model = trained_cnn(training, labels[:count], epochs=epochs, seed=setup.seed)
    result = cl.causal_effect(
        model,
        images,
        concept_labels=colours,
        labels=labels[count:],
        intervene=lambda batch, colour: (
            batch.amax(1, keepdim=True) * _COLOURS[colour, :, None, None]
        ),
        methods=_METHODS,
        comparator="original",
        name="the colour",
        epochs=setup.choose(smoke=2, laptop=48 if is_bars else 15, paper=60),
        seed=setup.seed,
    )
    return result, accuracy(model, images, labels[count:])


def _claims(name: str, result: cl.CausalEffect, correct: float) -> list[Claim]:
    sizes = {method: result.size(method) for method in result.methods}
    errors = {
        method: float(np.abs(result.effect(method) - result.effect("intervention")).mean())
        for method in result.methods[1:]
    }
    checks = {"accuracy": correct, "agreement": result.agreement, "leakage": result.leakage}
    claims = [
        Claim(
            f"{name}-nearer",
            {"size": sizes, "error": errors, **checks},
            max(errors["dec"], errors["encdec"]) < errors["observed"],
            "Dec and EncDec both have a smaller mean absolute error than the observed difference",
        )
    ]
    if name.endswith("ignored"):
        holds = max(sizes[method] for method in _METHODS) < ABOUT_ZERO * sizes["observed"]
        criterion = f"the truth, Dec and EncDec are under {ABOUT_ZERO:.0%} of the observed size"
        claims.append(Claim(f"{name}-zero", sizes, holds, criterion))
    return claims


def _bars(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A bar three pixels wide, anywhere: class 0 lies and class 1 stands."""
    labels, centres = torch.randint(2, (count,)), torch.randint(1, SIDE - 1, (count, 1))
    lying = ((torch.arange(SIDE) - centres).abs() <= 1)[:, None, :, None].expand(-1, 1, -1, SIDE)
    return torch.where(labels[:, None, None, None] == 0, lying, lying.mT).float(), labels


def _digits(setup: Setup, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = mnist(setup.data, "train")
    return nn.functional.adaptive_avg_pool2d(images[:count] / 255, SIDE), labels[:count]


def _coloured(
    shapes: torch.Tensor, labels: torch.Tensor, bias: float, *, colours: int
) -> tuple[torch.Tensor, torch.Tensor]:
    chosen = torch.where(
        torch.rand(len(labels)) < bias, labels % colours, torch.randint(colours, labels.shape)
    )
    return shapes * _COLOURS[chosen, :, None, None], chosen


def _draw(results: dict[str, cl.CausalEffect], setup: Setup) -> None:
    figure, (axes,) = panels(1, 1)
    for k, title in enumerate(_TITLES):
        sizes = [result.size(result.methods[k]) for result in results.values()]
        bars = axes.bar(np.arange(len(results)) + 0.22 * (k - 1.5), sizes, 0.22, label=title)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(results)), list(results))
    axes.set(ylabel="Mean absolute effect of colour")
    axes.legend(frameon=False)
    setup.keep(figure, "causal-effect")
