"""Networks trained on A AND B, A OR B and A XOR B are told apart by their concepts' interactions.

An image may hold stripes (A), a red square (B) and a blue ring that no rule uses. The CAVs are
learned from examples in each network's last map. For an image with all three, the dividends of
the probability are ideally (A, B, AB) = (0, 0, 1), (1, 1, −1) and (1, 1, −2).
"""

import numpy as np
import torch
from torch import nn

import conceptlens as cl
from experiments.figures import panels
from experiments.frame import Claim, Setup
from experiments.training import accuracy, fit, seeded

NAMES = ("striped", "red", "ring")
RULES = {"AND": torch.logical_and, "OR": torch.logical_or, "XOR": torch.logical_xor}
IDEAL = {"AND": (0, 0, 1), "OR": (1, 1, -1), "XOR": (1, 1, -2)}
METHODS = ("mean_difference", "ridge")
LAYER, CELL = "3", 10


def run(setup: Setup) -> list[Claim]:
    size, epochs = setup.choose(smoke=(128, 1), laptop=(2000, 12), paper=(8000, 20))
    repeats, tested = setup.choose(smoke=(1, 2), laptop=(1, 20), paper=(10, 100))
    with seeded(setup.seed):
        present = torch.rand(size + 200, 3) < 0.5
        pictures, _ = _pictures(present)
        plain, _ = _pictures(torch.zeros(200, 3))
        full, places = _pictures(torch.ones(tested, 3))
        alone = {name: _pictures(torch.eye(3)[[k] * 50])[0] for k, name in enumerate(NAMES)}
    accuracies, labelled = [], []
    dividends: dict[str, dict[str, list]] = {m: {rule: [] for rule in RULES} for m in METHODS}
    for rule, combine in RULES.items():
        labels = combine(present[:, 0], present[:, 1]).long()
        for seed in range(setup.seed, setup.seed + repeats):
            model = _trained(pictures[:size], labels[:size], epochs, seed)
            accuracies.append(accuracy(model, pictures[size:], labels[size:]))
            cavs = {method: _cavs(model, full, alone, plain, method) for method in METHODS}
            for method in METHODS:
                dividends[method][rule] += _dividends(model, full, cavs[method], plain)
            labelled.append(_labelled(model, full[:5], places, cavs[METHODS[0]], plain))
    _draw(setup, dividends[METHODS[0]])
    ring = np.abs(np.concatenate(list(dividends[METHODS[0]].values()))[:, 3]).mean()
    found, stray = np.mean(labelled, axis=0)
    return [
        Claim("networks-learn", accuracies, min(accuracies) >= 0.95, "every accuracy is ≥ 95%"),
        *(_told_apart(method, dividends[method]) for method in METHODS),
        Claim("unused-concept", ring, ring < 0.05, "the ring's mean |Shapley value| is below 0.05"),
        Claim(
            "regions-labelled",
            {"objects_named": found, "empty_cells_labelled": stray},
            found >= 0.9 and stray <= 0.1,
            "at least 90% of the cells with A or B get that label first, and at most 10% of the "
            "empty cells get any",
        ),
    ]


def _told_apart(method: str, dividends: dict[str, list]) -> Claim:
    ideal, shares, means = np.array(list(IDEAL.values())), {}, {}
    for k, (rule, rows) in enumerate(dividends.items()):
        found = np.array(rows)[:, :3]
        nearest = np.linalg.norm(found[:, None] - ideal, axis=2).argmin(axis=1)
        shares[rule], means[rule] = (nearest == k).mean(), found.mean(axis=0)
    return Claim(
        f"told-apart-{method.replace('_', '-')}",
        {"nearest_own_rule": shares, "mean_dividends": means},
        min(shares.values()) >= 0.9,
        "for each rule, at least 90% of the explanations lie nearest to its ideal dividends",
    )


def _pictures(present: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images of 2 × 2 cells, and the cell that is set aside for each object."""
    objects, places = torch.zeros(3, 3, 6, 6), torch.rand(len(present), 4).argsort(dim=1)[:, :3]
    objects[0, :, ::2], objects[1, 0], objects[2, 2] = 1, 1, 1
    objects[2, :, 1:-1, 1:-1] = 0
    pictures = 0.1 * torch.randn(len(present), 3, 2 * CELL, 2 * CELL)
    for row, kind in present.nonzero().tolist():
        top, left = (
            CELL * np.array(divmod(int(places[row, kind]), 2)) + torch.randint(1, 4, (2,)).numpy()
        )
        pictures[row, :, top : top + 6, left : left + 6] += objects[kind] * (
            0.8 + 0.4 * torch.rand(1)
        )
    return pictures, places


def _trained(pictures: torch.Tensor, labels: torch.Tensor, epochs: int, seed: int) -> nn.Module:
    with seeded(seed):
        model = nn.Sequential(
            *(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 24, 2, 2), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(24)),
            *(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 2)),
        )
    return fit(
        model,
        pictures,
        labels,
        epochs=epochs,
        rate=3e-3,
        seed=seed,
        batch_size=64,
        adam=True,
        anneal=True,
    )


def _cavs(
    model: nn.Module, inputs: torch.Tensor, examples: dict, plain: torch.Tensor, method: str
) -> cl.Concepts:
    options = {"layers": LAYER, "pooling": "mean", "method": method, "shuffles": 99}
    return cl.tcav(model, inputs, concepts=examples, random=plain, progress=False, **options).cavs[
        LAYER
    ]


def _dividends(
    model: nn.Module, pictures: torch.Tensor, cavs: cl.Concepts, plain: torch.Tensor
) -> list[list[float]]:
    """For each image: the dividends of A, B and AB, and the ring's Shapley value."""
    options = {"target": 1, "score": "probability", "progress": False}
    many = cl.explain_many(
        model, pictures, players=cl.ConceptPlayers(cavs), reference=plain, **options
    )
    return [[*each.interactions.dividends[1:4], each.shapley()[2]] for each in many.explanations]


def _labelled(
    model: nn.Module,
    pictures: torch.Tensor,
    places: torch.Tensor,
    cavs: cl.Concepts,
    plain: torch.Tensor,
) -> np.ndarray:
    """The share of cells with A or B that get that label first, and of empty cells that get any."""
    rows = []
    for x, cells in zip(pictures, places.tolist(), strict=False):
        explanation = cl.explain(model, x, players=cl.Patches(2), baseline="zero", progress=False)
        found = cl.label_interactions(
            model, x, explanation, concepts=cavs, reference=plain, progress=False
        )
        labels, (empty,) = list(found.by_player.values()), {0, 1, 2, 3} - set(cells)
        rows.append(
            [np.mean([labels[cells[k]][:1] == (NAMES[k],) for k in (0, 1)]), bool(labels[empty])]
        )
    return np.mean(rows, axis=0)


def _draw(setup: Setup, dividends: dict[str, list]) -> None:
    figure, axes = panels(1, 3)
    for panel, (rule, rows) in zip(axes, dividends.items(), strict=True):
        panel.bar(["striped", "red", "both"], IDEAL[rule], color="#dddddd", label="ideal")
        spread = np.linspace(-0.25, 0.25, len(rows))[:, None] + np.arange(3)
        panel.plot(spread.ravel(), np.array(rows)[:, :3].ravel(), ".", label="one image")
        panel.set(title=f"striped {rule} red", ylim=(-2.2, 1.2))
    axes[0].set_ylabel("Dividend of the probability")
    axes[0].legend(frameon=False)
    setup.keep(figure, "interplay")
