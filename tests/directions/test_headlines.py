"""A headline names only what passed its test and is at work in the inputs."""

from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

import conceptlens as cl

WIDTH = 64
STORED = Path(__file__).parents[1] / "storage" / "format1"


def reader(*weights):
    head = nn.Linear(WIDTH, 1, bias=False)
    head.weight.data.zero_()[0, : len(weights)] = torch.tensor(weights)
    return nn.Sequential(OrderedDict(layer=nn.Identity(), head=head))


def rows(*means, count=40):
    """Columns that vary a little around their means. The others hold small noise."""
    values = np.random.default_rng(0).uniform(0.9, 1.1, size=(count, WIDTH))
    return torch.tensor(values * [*means, *[0.01] * (WIDTH - len(means))]).float()


def axes(*names):
    return cl.Concepts(np.eye(WIDTH)[: len(names)], names=names, layer="layer")


def stored(name, **changes):
    return replace(cl.load(STORED / f"{name}.conceptlens"), **changes)


def test_discovery_leads_with_a_significant_concept_and_not_the_largest_drop():
    found = cl.discover(reader(0.1, 1.0), rows(100, 2), concepts=axes("bulky", "read"))
    assert found.names[0] == "bulky" and found.q_values[0] > 0.05
    lead, rest = found.summary().split(". ", 1)
    assert "“read”" in lead and "bulky" not in lead and "relies most" not in lead
    assert "“bulky”, which is not significant" in rest


def test_discovery_names_no_concept_that_the_inputs_lack():
    found = cl.discover(reader(1.0, 0, 0.1), rows(1e-4, 1, 50), concepts=axes("absent", "unread"))
    assert found.q_values[found.names.index("absent")] < 0.01
    assert "“absent”" not in found.summary() and "none is both" in found.summary()


def test_discovery_without_a_significant_concept_does_not_call_them_unused():
    found = cl.discover(reader(*[1.0] * WIDTH), rows(1, 1), concepts=axes("a", "b"))
    assert found.drops.min() > 0.9
    assert "none is significant" in found.summary() and "does not show" in found.summary()


def test_discovery_at_a_bypassed_layer_says_so_first():
    class Bypassed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return (self.layer(x) + x)[:, :1]

    found = cl.discover(Bypassed(), rows(1), concepts=axes("a", "b"))
    assert found.summary().startswith("Only a part of the model runs through layer.")


def test_a_basis_concept_that_the_inputs_lack_comes_last():
    parts = cl.basis_decomposition(reader(3.0, 1.0), rows(0, 1), concepts=axes("absent", "held"))
    lead, rest = parts.summary().split(". ", 1)
    assert parts.shares[0] > parts.shares[1] and "“held”" in lead and "“absent”" in rest


def test_the_lack_of_a_concept_is_not_told_as_its_work():
    result = cl.integrated_sensitivity(
        reader(-5.0, 1.0), rows(0, 2), concepts=axes("absent", "held"), reference=rows(1, 1)
    )
    assert result.values[0] > result.values[1] > 0
    assert result.summary().startswith("“held” adds") and "less of “absent”" in result.summary()


def test_a_mean_within_its_error_does_not_lead():
    inputs = rows(0, 0.2)
    inputs[:, 0] = torch.tensor([10.0, -9] * 20)
    result = cl.integrated_sensitivity(reader(1.0, 1.0), inputs, concepts=axes("noisy", "steady"))
    assert result.values[0] > result.values[1] and result.summary().startswith("“steady”")


def test_a_measure_that_the_model_does_not_read_is_not_named():
    points = torch.randn(300, WIDTH + 1, generator=torch.Generator().manual_seed(0))
    options = {"layer": "layer", "inputs": points[:20, :WIDTH]}
    read, unread = (
        cl.regression_concepts(
            reader(1.0), points[:, :WIDTH], measures={"m": column + 0.3 * points[:, -1]}, **options
        )
        for column in points.T[:2]
    )
    assert unread.sensitivities.all() and "“m”" not in unread.summary()
    assert "“m”" in read.summary()


def test_tied_scores_give_way_to_the_effects():
    pool = torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(0))
    options = {"concepts": axes("a"), "second_concepts": axes("a"), "random": pool}
    result = cl.model_contrast(reader(1.0), reader(1.0, 1.0), rows(1), shuffles=499, **options)
    first, second = (test.effects.item() for test in result.tests)
    assert not result.contrasts.any() and first > second
    assert result.to_frame()[["first_effect", "second_effect"]].values.tolist() == [[first, second]]
    for text in (result.summary(), cl.report(result).html):
        assert f"{first:+.1f}" in text and f"{second:+.1f}" in text

    blind = reader(0, 0, 1.0)
    neither = cl.model_contrast(blind, blind, rows(1), shuffles=499, **options).summary()
    assert "“a”" not in neither and "does not show" in neither


def test_shares_and_causal_effects_within_their_errors_are_not_findings():
    shap = stored("concept_shap", names=("a", "b", "c"))
    values, errors = np.full(3, 0.1), np.full(3, 0.001)
    values[0], errors[0] = 0.5, 0.4
    lead = replace(shap, values=values, standard_errors=errors).summary()
    assert lead.startswith("“b”")
    assert replace(shap, standard_errors=values + 9).summary().startswith("No concept has")

    matched = stored("completeness", score=0.9, standard_error=0.01, random_scores=np.array([0.89]))
    assert "not significantly" in matched.summary()
    assert "not significantly" not in replace(matched, random_scores=np.array([0.5])).summary()

    causal = stored("causal", notes=())
    for error, is_significant in ((0.01, True), (2, False)):
        ones = np.ones_like(causal.effects)
        text = replace(causal, effects=ones, standard_errors=error * ones).summary()
        assert ("no significant effect" not in text) == is_significant
