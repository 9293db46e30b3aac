"""Generated point clouds in classes, which stand in for ShapeNet's other categories."""

import math

import torch

SHAPES = ("sphere", "box", "cylinder", "cone", "torus")


def shapes(per_class: int, *, points: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Clouds ``(m, points, 3)`` in the unit ball, stretched and turned at random, and labels."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(per_class * len(SHAPES)) % len(SHAPES)
    clouds = torch.stack([_surface(SHAPES[label], points, random) for label in labels])
    clouds *= 0.7 + 0.6 * torch.rand(len(clouds), 1, 3, generator=random)
    turn = torch.exp(2j * math.pi * torch.rand(len(clouds), 1, generator=random))
    clouds[..., :2] = torch.view_as_real(torch.complex(clouds[..., 0], clouds[..., 1]) * turn)
    clouds += 0.02 * torch.randn(clouds.shape, generator=random)
    clouds -= clouds.mean(dim=1, keepdim=True)
    return clouds / clouds.norm(dim=2).amax(dim=1)[:, None, None], labels


def _surface(shape: str, points: int, random: torch.Generator) -> torch.Tensor:
    if shape == "box":
        inside = 2 * torch.rand(points, 3, generator=random) - 1
        return inside / inside.abs().amax(dim=1, keepdim=True)
    around, along = 2 * torch.rand(2, points, generator=random) - 1
    radius, height = {
        "sphere": ((1 - along**2).sqrt(), along),
        "cylinder": (torch.ones(points), along),
        "cone": ((1 - along) / 2, along),
        "torus": (1 + 0.3 * (math.pi * along).cos(), 0.3 * (math.pi * along).sin()),
    }[shape]
    angle = math.pi * around
    return torch.stack([radius * angle.cos(), radius * angle.sin(), height], dim=1)
