import numpy as np
import torch
from PIL import Image
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.discovery.evaluation.ablation import without_cancelling


def test_pictures_of_mixed_sizes_are_resized_with_a_note(tmp_path):
    rng = np.random.default_rng(0)
    for side in range(20, 31):
        pixels = rng.integers(256, size=(side, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{side}.png")
    with seeded_torch(0):
        pooling = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
        model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), *pooling, nn.Linear(8, 2))
    bundle = cl.ModelBundle(model=model, name="net", normalisation=(0, 1))
    assert "24 × 25" in " ".join(cl.discover(bundle, tmp_path, count=2).notes)


def test_only_directions_that_cancel_are_left_out():
    vectors = torch.tensor([[0.0, 1.0]] * 5)
    opposed = np.array([[1, 0.05], [-1, 0.05]]) / np.hypot(1, 0.05)
    assert len(without_cancelling(vectors, opposed, "signed")) == 1
    assert without_cancelling(vectors, np.eye(2), "signed").tolist() == [0, 1]
