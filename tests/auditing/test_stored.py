"""The edits of audits that an earlier release stored still test a model."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import conceptlens as cl

STORED = Path(__file__).parents[1] / "storage" / "added"
CLASSES = torch.arange(24) % 2


def test_stored_words():
    found = cl.load(STORED / "text_audit.conceptlens")
    texts = ["an even one", "an odd one"] * 12

    def model(texts):
        return [[0.0, 8.0 * ("odd" in text) - 4] for text in texts]

    result = cl.check(model, texts, CLASSES, audit=found, forbid=["even", "odd"], progress=False)
    assert result.reliance.tolist() == pytest.approx([0, 1])


def test_stored_cuttings_and_colours():
    found = cl.load(STORED / "audit.conceptlens")
    assert {type(each.edit).__name__ for each in found.findings} == {"Paste", "Restyle"}
    x = torch.rand(24, 3, 1, 1, generator=torch.Generator().manual_seed(0)).repeat(1, 1, 8, 8) / 2
    x[CLASSES == 1, 0] += 0.5
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2))
    maps = nn.Conv2d(3, 6, 1, bias=False)
    maps.weight.data = torch.eye(6, 3)[..., None, None]
    head[2].weight.data = 20 * torch.outer(torch.tensor([0.0, 1]), torch.eye(6)[0])
    head[2].bias.data = torch.tensor([10.0, 0])
    model = nn.Sequential(OrderedDict([(found.layer, maps), ("head", head)]))

    concepts = [each.concept for each in found.findings]
    result = cl.check(model, x, CLASSES, audit=found, forbid=concepts, progress=False)
    # Class 1 wins where the mean red is above a half.
    restyle = found.findings[0]
    edited, _ = restyle.edit(x[restyle.target != CLASSES].numpy())
    assert result.flips[0] == ((edited[:, 0].mean(axis=(1, 2)) > 0.5) == restyle.target).mean()
    assert result.reliance[0] > 0.5
    assert all(result.reliance[2:] > 0)  # The cuttings of class 1 are red.
