import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from torch import nn

import conceptlens as cl
from conceptlens.directions.importance.basis import sparse_non_negative

AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]


def linear(weight):
    torch.manual_seed(0)
    head = nn.Linear(len(weight), 2)
    head.weight.data[1] = torch.tensor(weight)
    return head


def decompose(model, inputs, directions, layer="0", **options):
    concepts = cl.Concepts(directions, layer=layer)
    return cl.basis_decomposition(model, inputs, concepts=concepts, target=1, **options)


def total(result):
    return result.contributions.sum(axis=1) + result.residual_contributions + result.biases


def test_a_negative_part_stays_in_the_residual():
    model = nn.Sequential(nn.Identity(), linear([3, 2, -1] @ AXES[:3]))
    inputs = torch.randn(5, 6)
    result = decompose(model, inputs, AXES[:3], batch_size=2)
    assert result.weights == pytest.approx([3, 2, 0], abs=1e-6)
    assert result.residual == pytest.approx(-AXES[2], abs=1e-6)
    assert result.explained == pytest.approx(13 / 14)
    assert result.contributions == pytest.approx(inputs.numpy() @ AXES[:3].T * [3, 2, 0], abs=1e-5)
    assert result.biases == pytest.approx([model[1].bias[1].item()] * 5, abs=1e-5)
    assert total(result) == pytest.approx(model(inputs)[:, 1].tolist(), abs=1e-5)
    assert result.linear and not result.heat_maps and not result.notes
    one = decompose(model, inputs[0], AXES[:3], max_concepts=1)
    assert one.weights == pytest.approx([3, 0, 0], abs=1e-6)


def test_a_planted_sum_is_found_among_many_oblique_directions():
    random = np.random.default_rng(0)
    directions = cl.Concepts(random.normal(size=(80, 50)) + 0.3, layer="x").directions
    planted = np.zeros(80)
    planted[[4, 30, 71]] = 3, 2, 1
    assert sparse_non_negative(directions, planted @ directions, 7) == pytest.approx(planted)
    for size, seed in itertools.product((5, 12), range(5)):
        vector = np.random.default_rng(seed).normal(size=50)
        best = nnls(directions[:size].T, vector)[0]
        assert sparse_non_negative(directions[:size], vector, size) == pytest.approx(best)


def test_heat_maps_split_the_class_activation_map():
    head = linear([3, 2, -1] @ AXES[:3])
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    inputs = torch.rand(2, 3, 4, 5)
    result = decompose(model, inputs, AXES[:3])
    maps = model[0](inputs)[1].detach().numpy()
    activation_map = np.einsum("c,chw->hw", head.weight[1].detach(), maps) / 20
    assert result.heat_maps[1].sum(axis=0) == pytest.approx(activation_map, abs=1e-6)
    first = 3 * np.einsum("c,chw->hw", AXES[0], maps) / 20
    assert result.heat_maps[1][0] == pytest.approx(first, abs=1e-6)


def test_directions_as_wide_as_the_layer_have_heat_maps_too():
    direction = np.zeros((2, 2, 3))
    direction[1, 0, 2] = 1
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten(), linear(2 * direction.ravel()))
    inputs = torch.rand(1, 3, 2, 3)
    result = decompose(model, inputs, direction[None])
    expected = 2 * direction[1] * model[0](inputs)[0, 1].detach().numpy()
    assert result.heat_maps[0][0] == pytest.approx(expected, abs=1e-6)


def test_a_head_that_reads_one_token_credits_only_that_token():
    class First(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Linear(4, 6), linear(2 * AXES[0])

        def forward(self, x):
            return self.head(self.tokens(x)[:, 0])

    model, inputs = First(), torch.randn(3, 5, 4)
    result = decompose(model, inputs, AXES[:2], layer="tokens")
    expected = (model(inputs)[:, 1] - model.head.bias[1]).tolist()
    assert result.contributions[:, 0] == pytest.approx(expected, abs=1e-5)
    assert not result.heat_maps[0][:, 1:].any()


def test_a_head_that_is_linear_only_near_the_inputs_is_refused():
    model = nn.Sequential(nn.Identity(), nn.ReLU(), linear(AXES[0]))
    inputs = torch.rand(4, 6) + 1
    with pytest.raises(cl.ConceptLensError, match=r"not linear after the layer '0'.*approximate"):
        decompose(model, inputs, AXES[:2])
    result = decompose(model, inputs, AXES[:2], approximate=True)
    assert result.summary().startswith("The model is not linear")
    assert result.weights == pytest.approx([1, 0], abs=1e-6)


def test_bad_concepts_are_named():
    model, inputs = nn.Sequential(nn.Identity(), linear(AXES[0])), torch.randn(3, 6)
    for directions, layer, message in (
        (AXES[[0, 0]], "0", "duplicates"),
        (AXES[:2], "layer4", "another model"),
        (np.eye(5), "0", "5 wide"),
    ):
        with pytest.raises(cl.ConceptLensError, match=message):
            decompose(model, inputs, directions, layer)
    collinear = decompose(model, inputs, [AXES[0], AXES[1], AXES[0] + AXES[1]])
    assert "collinear" in collinear.notes[0]
    opposed = decompose(model, inputs, -AXES[:1])
    assert opposed.explained == 0 and opposed.summary().startswith("No concept points along")
