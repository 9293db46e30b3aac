from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import conceptlens as cl
from conceptlens.discovery.proposals import random_strengths

propose = partial(cl.propose_directions, layer="0", progress=False)
WIDTH = 128


def linear(weights):
    model = nn.Sequential(nn.Identity(), nn.Linear(len(weights), 1))
    model[1].weight.data = torch.tensor(weights, dtype=torch.float32)[None]
    return model


def factors(count=200, seed=0):
    """Inputs that vary along the first six channels, each by its own amount and in a tail."""
    random = np.random.default_rng(seed)
    inputs = 0.05 * random.normal(size=(count, WIDTH))
    inputs[:, :6] += np.eye(6)[random.integers(6, size=count)] * np.arange(3, 9)
    return torch.tensor(inputs, dtype=torch.float32)


@pytest.fixture(scope="module")
def found():
    return propose(linear(np.eye(WIDTH)[2]), factors(), candidates=12)


def test_the_factor_that_the_model_reads_leads_and_the_others_fail(found):
    assert found.concepts.directions[0].argmax() == 2
    along = np.abs(found.candidates.directions[:, 2])
    assert found.significant[along > 0.4].all() and not found.significant[along < 0.12].any()
    assert (along < 0.12).any()


def test_p_values_follow_the_beta_law_of_a_squared_cosine(found):
    exact = stats.beta(0.5, (WIDTH - 1) / 2).sf(found.candidates.directions[:, 2] ** 2)
    np.testing.assert_allclose(found.p_values, exact, atol=0.02)
    np.testing.assert_allclose(found.q_values, stats.false_discovery_control(found.p_values))


@pytest.mark.parametrize("count", [3, 40])
def test_the_null_is_that_of_literal_random_directions(count):
    random = np.random.default_rng(0)
    gradients = random.normal(size=(count, 12)) * np.arange(12) ** 2
    directions = stats.uniform_direction(12).rvs(5000, random_state=random)
    literal = np.sqrt(((gradients @ directions.T) ** 2).mean(axis=0))
    assert stats.ks_2samp(random_strengths(gradients, 0), literal).pvalue > 0.001


def test_heads_that_know_nothing_of_the_inputs_rarely_give_a_discovery():
    heads, inputs = np.random.default_rng(0).normal(size=(60, WIDTH)), factors(48)
    results = [propose(linear(head), inputs, candidates=8) for head in heads]
    alarms = sum(result.significant.any() for result in results)
    assert alarms <= stats.binom(len(heads), 0.05).ppf(0.995)
    assert 0.4 < np.concatenate([result.p_values for result in results]).mean() < 0.6


def test_held_out_inputs_test_the_candidates_and_never_form_them():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, 1))
    inputs = factors(60)
    first = propose(model, inputs)
    inputs[first.held_out] += torch.randn(30, WIDTH)
    second = propose(model, inputs)
    same = second.candidates[list(first.candidates.names)]
    np.testing.assert_array_equal(same.directions, first.candidates.directions)
    tested = inputs[second.held_out].requires_grad_()
    (slopes,) = torch.autograd.grad(model(tested).sum(), tested)
    expected = second.candidates.directions @ slopes.numpy().T
    np.testing.assert_allclose(second.sensitivities, expected, atol=1e-6)


def test_copies_of_an_input_stay_on_one_side():
    held_out = propose(linear(np.ones(WIDTH)), factors(20).repeat(2, 1)).held_out
    np.testing.assert_array_equal(held_out[:10] + 20, held_out[10:])


def test_turning_keeps_to_the_plane_and_reaches_both_ends(found):
    first, second = found.candidates.names[:2]
    ends = found.candidates.directions[:2]
    span = np.degrees(np.arccos(ends[0] @ ends[1]))
    for angle in (0, 20, span):
        turned = found.between(first, second, angle, name="mine")
        expected = np.cos(np.radians([angle, span - angle]))
        np.testing.assert_allclose(ends @ turned.directions[0], expected, atol=1e-9)
    assert (turned.names, turned.layer) == (("mine",), "0")
    for bad, message in [((first, "axis 99", 5), "no concept"), ((first, first, 5), "itself")]:
        with pytest.raises(cl.ConceptLensError, match=message):
            found.between(*bad)
    with pytest.raises(cl.ConceptLensError, match="degrees"):
        found.between(first, second, float("nan"))


def test_a_saved_result_gives_the_same_page(found, tmp_path):
    cl.save(found, tmp_path / "found.result")
    assert cl.report(cl.load(tmp_path / "found.result")).html == cl.report(found).html
    assert len(cl.plot(found).axes[0].patches) == len(found.candidates)


def test_a_large_set_keeps_each_candidates_top_examples():
    inputs = factors(1500)
    result = propose(linear(np.ones(WIDTH)), inputs, candidates=12)
    tops = np.argsort(-(inputs.numpy() @ result.candidates.directions.T), axis=0)[:8]
    assert len(result.previews) < 300 and np.isin(tops, result.shown).all()


def test_with_no_discovery_the_candidates_remain():
    result = propose(linear(np.eye(WIDTH)[100]), factors(), candidates=4)
    assert result.summary().startswith("None of") and len(result.candidates) > 1
    with pytest.raises(cl.ConceptLensError, match="candidates"):
        _ = result.concepts


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (factors(10), {}, "at least 16"),
        (torch.ones(30, WIDTH), {}, "do not differ"),
        (factors(), {"level": 5}, "between 0 and 1"),
        (factors(), {"candidates": 1}, "at least 2"),
        (factors(), {"layer": ["0", "1"]}, "one layer"),
    ],
)
def test_bad_input(inputs, options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        propose(linear(np.ones(WIDTH)), inputs, **options)
