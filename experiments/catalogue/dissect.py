"""DISSECT on a classifier of "a red box or a cyan floor": one true factor for each trajectory.

After the 3D Shapes experiment of Ghandeharioun et al. (2022), on flat scenes of 16 × 16 pixels.
The factors of a generated image are read by fitting the renderer to it, without the classifier.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import conceptlens as cl
from experiments.frame import Claim, Setup
from experiments.small_cnn import trained_cnn
from experiments.training import accuracy, seeded

FACTORS = ("box colour", "floor colour", "wall brightness", "box position")
SIDE, HORIZON, BOX = 16, 11, 6
THRESHOLD = 0.7
STEPS = {"autoencoder": 1_500, "gan": 3_000}
LEAST_MOVE, MOST_STRAY, MOST_UNEXPLAINED = 0.25, 0.2, 0.2
LEAST_SUBSTITUTABILITY, MOST_ERROR, LEAST_DISTINCTNESS = 0.8, 0.1, 0.95

# The colours at 0 and at 1 of the first three factors.
_ENDS = torch.tensor(
    [
        [[0.15, 0.25, 0.85], [0.9, 0.15, 0.15]],
        [[0.7, 0.45, 0.15], [0.1, 0.8, 0.85]],
        [[0.45, 0.45, 0.45], [0.9, 0.9, 0.9]],
    ]
)


def run(setup: Setup) -> list[Claim]:
    count = setup.choose(smoke=300, laptop=4_000, paper=40_000)
    with seeded(setup.seed):
        factors = torch.rand(2 * count, len(FACTORS))
        images = render(factors) + 0.01 * torch.randn(2 * count, 3, SIDE, SIDE)
    labels = (factors[:, :2] > THRESHOLD).any(dim=1).long()
    model = trained_cnn(images[:count], labels[:count], epochs=8, seed=setup.seed)
    claims, correct = [], accuracy(model, images[count:], labels[count:])
    for method in ("autoencoder", "gan"):
        steps = setup.choose(smoke=5, laptop=STEPS[method], paper=30_000)
        options = {"method": method, "training_steps": steps, "seed": setup.seed}
        result = cl.dissect(model.to(setup.device), images[count:], **options)
        if setup.preset != "smoke":
            setup.keep(cl.plot(result), method)
            cl.report(result).save(setup.path(f"{method}.html"))
        claims += [replace(c, claim=f"{method}: {c.claim}") for c in _claims(result, correct)]
    return claims


def render(factors: Tensor) -> Tensor:
    """Images ``(m, 3, 16, 16)`` of a box before a wall and a floor, from factors in [0, 1]."""
    box, floor, wall = (
        _ENDS[:, 0].lerp(_ENDS[:, 1], factors[:, :3, None])[..., None, None].unbind(1)
    )
    pixels = torch.arange(SIDE)
    left = 1 + (SIDE - BOX - 2) * factors[:, 3, None, None, None]
    across = torch.minimum(pixels + 1 - left, left + BOX - pixels).clamp(0, 1)
    down = ((pixels >= HORIZON - BOX) & (pixels < HORIZON))[:, None]
    ground = torch.where(pixels[:, None] >= HORIZON, floor, wall)
    return ground + across * down * (box - ground)


def read_factors(images: Tensor) -> Tensor:
    """The factors ``(m, 4)`` whose rendering is nearest: by least squares at each position."""
    fits, errors = [], []
    for position in torch.linspace(-0.1, 1.1, 121):
        corners = torch.cat([torch.eye(4, 3).roll(1, 0), position.expand(4, 1)], 1)
        origin, *others = render(corners).flatten(1)
        basis, rest = torch.stack(others) - origin, images.flatten(1) - origin
        colours = rest @ basis.pinverse()
        fits.append(torch.cat([colours, position.expand(len(images), 1)], 1))
        errors.append((rest - colours @ basis).square().sum(1))
    return torch.stack(fits)[torch.stack(errors).argmin(0), torch.arange(len(images))]


def _claims(result: cl.Dissection, correct: float) -> list[Claim]:
    ends = torch.from_numpy(result.trajectories[:, :, [0, -1]])
    factors = read_factors(ends.flatten(0, 2))
    moves = factors.view(*ends.shape[:3], -1).diff(dim=2).abs().mean((0, 2)).numpy()
    edits, explained = ends.diff(dim=2), render(factors).view_as(ends).diff(dim=2)
    within = (0, 2, 3, 4, 5)
    unexplained = ((edits - explained).square().sum(within) / edits.square().sum(within)).numpy()
    moved, (*_, second, first) = moves.argmax(1), np.sort(moves).T
    return [
        Claim(
            "one-factor-each",
            [dict(zip(FACTORS, row, strict=True)) for row in moves],
            bool((first >= LEAST_MOVE).all() and (second <= MOST_STRAY * first).all()),
            f"each trajectory moves a factor by at least {LEAST_MOVE} of its range on average, "
            f"and no other by more than {MOST_STRAY:.0%} of that",
        ),
        Claim(
            "different-factors",
            {"moved": [FACTORS[k] for k in moved], "distinctness": result.distinctness},
            sorted(moved) == [0, 1] and result.distinctness.min() >= LEAST_DISTINCTNESS,
            "one moves the box's colour and one the floor's, and a fresh classifier names each in "
            f"at least {LEAST_DISTINCTNESS:.0%} of edits",
        ),
        Claim(
            "follows-the-request",
            {
                "own error": result.uncorrected_error,
                "after any correction": result.error,
                "instability": result.instability,
                "accuracy": correct,
            },
            result.uncorrected_error.max() <= MOST_ERROR,
            f"the generator alone has a mean absolute error of at most {MOST_ERROR}",
        ),
        Claim(
            "substitutable",
            {"substitutability": result.substitutability, "error out": result.reverse_error},
            result.substitutability >= LEAST_SUBSTITUTABILITY,
            f"a classifier of generated images gets {LEAST_SUBSTITUTABILITY} on real ones",
        ),
        Claim(
            "no-hidden-marks",
            {
                "unexplained": unexplained,
                "realism": result.realism,
                "detectability": result.detectability,
            },
            unexplained.max() <= MOST_UNEXPLAINED,
            f"the true factors leave at most {MOST_UNEXPLAINED:.0%} of the edits' squared size",
        ),
    ]
