"""ACE's own ranking and curves, on a model that reads nothing but a red square."""

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl


@pytest.fixture(scope="module")
def scene():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 40, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 2)
        )
        plain = nn.functional.interpolate(torch.rand(52, 3, 2, 2) / 2, 14)
    model[0].weight.data[0, :, 0, 0], model[0].bias.data[0] = torch.tensor([8.0, -8, -8]), -4
    model[4].weight.data.zero_()[1, 0], model[4].bias.data = 20, torch.tensor([2.0, 0])
    marked = plain[:12].clone()
    marked[:, :, 2:8, 2:8] = torch.tensor([1.0, 0, 0])[:, None, None]
    plain[-2:] = marked[:2].flip(3)  # Random images hold a little of everything.
    return model, marked, plain[12:]


def test_deleting_the_top_concept_from_the_pictures_paints_over_the_square(scene):
    model, marked, _ = scene
    found = cl.discover(model, marked, target=1, count=3, mask_inputs=True, progress=False)
    curves, whole = found.input_curves, 20 * 4 * 36 / 196 - 2
    np.testing.assert_allclose(curves.delete_score["top"], [whole, -2, -2, -2], atol=1e-4)
    np.testing.assert_allclose(curves.keep_score["reversed"], [-2, -2, -2, whole], atol=1e-4)
    assert curves.keep["top"].tolist() == [0, 1, 1, 1]
    assert "Deleting some in the input" in cl.report(found).html and cl.plot(found).axes


def test_tcav_ranks_the_red_clusters_first(scene):
    model, marked, plain = scene
    options = {"method": "ace", "count": 5, "rank": "tcav", "progress": False}
    found = cl.discover(model, marked, target=1, random=plain, **options)
    is_red = found.concepts.directions[:, 0] > 0
    assert is_red[0] and not is_red[-1] and (np.diff(is_red.astype(int)) <= 0).all()
    assert (found.tcav_scores[is_red] == 1).all() and (found.q_values[is_red] < 0.05).all()
    with pytest.raises(cl.ConceptLensError, match="random="):
        cl.discover(model, marked, target=1, **options)
