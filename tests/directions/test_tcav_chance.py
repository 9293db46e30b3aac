"""What counts as chance: for given directions, and for gradients that are only rounding."""

from functools import cache, partial

import pytest
import torch
from torch import nn

import conceptlens as cl

tcav = partial(cl.tcav, target=1, shuffles=499, progress=False)


@cache
def trained(width):
    """Class 1 is a positive sum of the first three features."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, width), nn.ReLU(), nn.Linear(width, 2))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for x in torch.randn(60, 128, 24):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), (x[:, :3].sum(dim=1) > 0).long()).backward()
        optimiser.step()
    return model.eval()


@pytest.mark.parametrize("width", [48, 600])
def test_noise_directions_pass_by_chance_and_used_ones_beyond_it(width):
    model = trained(width)
    torch.manual_seed(1)
    inputs, random, raised = torch.randn(300, 24).split([40, 200, 60])
    run = partial(tcav, model, inputs, random=random)
    directions = torch.cat([model[2].weight[1:].detach(), torch.randn(400, width)])
    p_values = run(concepts=cl.Concepts(directions, layer="1")).p_values[:, 0]
    assert p_values[0] < 0.01 and 0.02 <= (p_values[1:] <= 0.05).mean() <= 0.08
    cavs = run(concepts={"raised": raised + (torch.arange(24) < 3)}, layers="1").cavs
    assert run(concepts=cavs).significant.all()


def test_differences_of_random_examples_pass_by_chance_against_their_own_kind():
    model = trained(48)
    torch.manual_seed(1)
    first, second = model[:2](torch.randn(2, 400, 20, 24)).detach().mean(dim=2)
    options = {"concepts": cl.Concepts(first - second, layer="1"), "method": "mean_difference"}
    result = tcav(model, torch.randn(40, 24), random=torch.randn(400, 24), **options)
    assert 0.02 <= (result.p_values <= 0.05).mean() <= 0.08


@pytest.mark.parametrize(
    ("dtype", "weight"), [(torch.float, 1), (torch.float, 70), (torch.bfloat16, 1)]
)
def test_a_gradient_of_rounding_counts_as_zero(dtype, weight):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.Linear(16, 7), nn.LogSoftmax(dim=1))
    model[1].weight.data[:] = weight  # All classes rise alike.
    inputs, random, raised = torch.randn(3, 60, 12)
    sets = {"concepts": {"a": raised + 2}, "random": random}
    result = tcav(model.to(dtype), inputs, **sets, layers="0")
    assert (result.p_values[0, 0], result.effects[0, 0]) == (1, 0)
    assert any("at 0 is nothing but rounding" in note for note in result.notes)


def test_a_tiny_true_gradient_is_not_rounding(case):
    result = case.run(target=None, score=lambda output: 1e-12 * output[:, 0])
    assert result.effects == pytest.approx(case.run().effects, rel=1e-4)
