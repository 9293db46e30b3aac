"""MNIST parity leaks through the soft concepts "is 4" and "is 5", where neither digit occurs."""

import torch
from torch import nn

import conceptlens as cl
from experiments.datasets import mnist, per_class
from experiments.frame import Claim, Setup
from experiments.training import fit, outputs, seeded

_DIGITS = torch.tensor([4, 5])
_MEASURES = ("hsic", "mutual_information")


def run(setup: Setup) -> list[Claim]:
    x, concepts, _ = _digits(setup, "train", setup.choose(smoke=20, laptop=800, paper=None))
    test, truth, parity = _digits(setup, "test", setup.choose(smoke=10, laptop=500, paper=890))
    seen, others = ~concepts.any(dim=1), ~truth.any(dim=1)
    models = {"neither digit seen": _train(setup, x[seen], concepts[seen])}
    if setup.preset != "smoke":
        models["both seen"] = _train(setup, x, concepts)
    plain = list(models)
    for measure in _MEASURES[: setup.choose(smoke=1, laptop=None, paper=None)]:
        models[measure] = _train(setup, x, concepts, measure)
    scores = {name: outputs(model, test) for name, model in models.items()}
    leaks = {
        name: cl.leakage(each[others], truth[others], parity[others], seed=setup.seed)
        for name, each in scores.items()
    }
    setup.keep(cl.plot(leaks[plain[0]]), "leakage")
    soft = {name: leaks[name].score for name in plain}
    hard = {name: leaks[name].hard_score for name in plain}
    claims = [
        Claim("soft-concepts-leak", soft, min(soft.values()) > 0.05, "they add over five points"),
        Claim("hard-concepts-do-not", hard, max(hard.values()) < 0.02, "they add under two points"),
    ]
    for measure in (name for name in models if name not in plain):
        pair = {"without": scores[plain[-1]], "with": scores[measure]}
        left = {k: float(cl.dependence_penalty(s[:2000], measure=measure)) for k, s in pair.items()}
        right = {name: float(((s > 0) == truth).float().mean()) for name, s in pair.items()}
        claims += [
            Claim(
                f"{measure}: the penalty lowers dependence",
                {"dependence": left, "concept accuracy": right},
                left["with"] < left["without"] / 2,
                "it is at least halved on held-out digits",
            ),
            Claim(
                f"{measure}: the penalty stops leakage",
                {"without": leaks[plain[-1]].score, "with": leaks[measure].score},
                leaks[measure].score < 0.02,
                "the penalised soft concepts add under two points",
            ),
        ]
    return claims


def _digits(setup: Setup, split: str, count: int | None) -> tuple[torch.Tensor, ...]:
    """Flat images, their concepts, and their parity."""
    images, labels = mnist(setup.data, split)
    rows = per_class(labels, count, seed=setup.seed)
    return images[rows].flatten(1) / 255, labels[rows, None] == _DIGITS, labels[rows] % 2


def _train(setup: Setup, x: torch.Tensor, concepts: torch.Tensor, measure: str = "") -> nn.Module:
    """A predictor of the concepts' logits. It never sees parity."""

    def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        error = nn.functional.binary_cross_entropy_with_logits(logits, targets.float())
        return error + cl.dependence_penalty(logits, measure=measure) if measure else error

    with seeded(setup.seed):
        model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 2))
    epochs = setup.choose(smoke=1, laptop=8, paper=20)
    return fit(model, x, concepts, epochs=epochs, rate=2e-3, seed=setup.seed, adam=True, loss=loss)
