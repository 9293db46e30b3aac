"""A concept is significant for what it holds itself, and never for rounding."""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn

import conceptlens as cl

WIDTH = 64


def rows(cause):
    """Column 0 holds the cause. Each row also holds one of four decoys."""
    values = 0.02 * np.random.default_rng(0).random((len(cause), WIDTH))
    values[:, 0] += cause
    values[np.arange(len(cause)), 1 + np.arange(len(cause)) % 4] += 1
    return values.astype(np.float32)


class Head(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        return self.read(x)


def discover(read, inputs, count=4):
    model = nn.Sequential(OrderedDict(layer=nn.Identity(), head=Head(read)))
    return cl.discover(model, inputs, layer="layer", count=count)


def test_decoys_borrow_no_significance_from_a_cause_that_every_input_has():
    found = discover(lambda x: x[:, :1], rows(np.ones(60)))
    assert found.effects.min() > 4 and found.p_values.min() > 0.05
    assert any("all the inputs share" in note for note in found.notes)


def test_inputs_that_lack_the_cause_reveal_it():
    found = discover(lambda x: x[:, :1], rows(np.arange(60) % 3 > 0), count=5)
    causes = found.concepts.directions[:, 0]
    assert causes[0] > 0.9 and causes.min() < 0.1
    assert np.array_equal(found.q_values <= 0.05, causes > 0.1)


def test_gradients_of_rounding_make_nothing_significant():
    """A softmax sums to 1, so the true gradient is zero."""
    found = discover(
        lambda x: torch.softmax(3 * x, dim=1).sum(dim=1, keepdim=True), rows(np.arange(60) % 3)
    )
    assert found.p_values.min() > 0.99 and any("rounding" in note for note in found.notes)
