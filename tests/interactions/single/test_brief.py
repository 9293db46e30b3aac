"""The brief explanation is true by itself."""

from itertools import combinations

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from tests.literal import all_coalitions


def explained(function, players, **options):
    return cl.explain(function, np.ones(players), baseline=0, progress=False, **options)


def names(explanation):
    return [each.name for each in explanation.concepts]


def tangled(players, seed=0):
    """A network whose thirty concepts cancel each other."""
    rng = np.random.default_rng(seed)
    inner, outer = rng.normal(size=(players, 6)), rng.normal(size=6)
    return lambda x: np.tanh((x - 0.4) @ inner) @ outer


def planted(x):
    strong = 8 * x[:, 0] * x[:, 1] - 6 * np.maximum(x[:, 2], x[:, 3])
    return strong + 0.5 * x[:, 4] * x[:, 5] + 0.3 * x[:, 6]


@pytest.mark.parametrize("seed", range(3))
def test_its_fidelity_is_that_of_its_own_concepts_and_one_fewer_would_miss(seed):
    model, masks = tangled(8, seed), all_coalitions(8)
    e = explained(model, 8)
    short = e.brief()
    assert len(short.concepts) <= 8 < len(e.concepts)
    assert short.fidelity == pytest.approx(r2_score(model(masks), short.predict(masks)))
    np.testing.assert_allclose(short.predict(masks[[0, -1]]), model(masks[[0, -1]]))
    assert short.fidelity >= 0.9 > e.brief(max_concepts=len(short.concepts) - 1).fidelity
    assert f"{short.fidelity:.3f}" in e.summary()
    assert all(name in str(e) for name in names(short))
    np.testing.assert_allclose(short.shapley(), e.shapley())


@pytest.mark.parametrize("players", [7, 40])
def test_it_keeps_the_strong_planted_terms_and_calls_them_firm(players):
    short = explained(planted, players).brief()
    assert [(c.indices, c.kind) for c in short.concepts] == [((0, 1), "and"), ((2, 3), "or")]
    assert [c.effect for c in short.concepts] == pytest.approx([8, -6], abs=0.6)
    assert [c.stability for c in short.concepts] == [1, 1]
    assert 0.98 < short.fidelity < 1


def test_a_sampled_fidelity_holds_on_new_masks():
    model = tangled(24)
    short = explained(model, 24, budget=3000).brief()
    masks = np.random.default_rng(1).random((20_000, 24)) < 0.5
    assert short.fidelity == pytest.approx(r2_score(model(masks), short.predict(masks)), abs=0.1)


def test_a_loaded_result_gives_the_same_without_the_model(tmp_path):
    e = explained(tangled(7), 7)
    cl.save(e, tmp_path / "e.conceptlens")
    assert cl.load(tmp_path / "e.conceptlens").brief().concepts == e.brief().concepts


@pytest.mark.parametrize("players", [12, 40])
def test_a_plain_sum_keeps_its_own_weights(players):
    weights = np.random.default_rng(players).uniform(1, 2, players)
    short = explained(lambda x: x @ weights, players).brief()
    *named, others = short.concepts
    assert [c.effect for c in named] == pytest.approx(np.sort(weights)[::-1][:7])
    assert others.name == "the others"
    assert others.shares == pytest.approx(weights[list(others.indices)])
    assert short.fidelity == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_a_nearly_additive_model_is_not_squeezed_into_groups_that_it_lacks(seed):
    weights = np.random.default_rng(seed).uniform(1, 2, 10)
    e = explained(lambda x: x @ weights + 3 * x[:, 0] * x[:, 1], 10)
    for step in e._ladder()[1:]:
        groups = {c.indices for c in step.concepts if len(c.indices) > 1 and c.kind != "others"}
        assert groups <= {(0, 1)}


def test_it_says_first_when_nothing_short_fits():
    pairs = list(combinations(range(7), 2))
    signs = np.random.default_rng(0).choice([-1, 1], len(pairs))
    e = explained(lambda x: (2 * x - 1)[:, pairs].prod(axis=2) @ signs, 7)
    assert e.brief().fidelity < 0.9 < e.fidelity
    assert e.summary().startswith("No short explanation fits.")


def test_a_toss_up_between_equal_terms_is_not_firm():
    e = explained(lambda x: x[:, ::2].clip(max=x[:, 1::2]).sum(axis=1), 12)
    short = e.brief(max_concepts=1)
    assert short.concepts[0].stability < 0.5


def test_a_baseline_that_gives_the_same_answer_is_named():
    def sure_of(bias):
        def model(x):
            return np.column_stack([0 * x[:, 0], bias + 3 * x[:, 0] + 2 * x[:, 1] * x[:, 2]])

        bundle = cl.ModelBundle(model=model, name="m", outputs="logits")
        return explained(bundle, 3).summary()

    assert "try another baseline" in sure_of(30)
    assert "try another baseline" not in sure_of(0)


def test_effects_within_half_precision_rounding_are_marked():
    with seeded_torch(0):
        net = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
    net[2].bias.data += 30
    tables = [
        str(cl.explain(net.to(dtype), torch.ones(6), baseline=0))
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert ["rounding" in each for each in tables] == [False, True]


def test_a_bad_length_is_refused():
    with pytest.raises(cl.ConceptLensError, match="max_concepts"):
        explained(planted, 7).brief(max_concepts=0)
