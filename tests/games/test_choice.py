"""Concepts that say nothing false: models whose true terms are known by construction."""

import numpy as np
import pytest

import conceptlens as cl
from benchmarks.planted import additive, planted, shown
from conceptlens.games.terms import expanded
from tests.literal import all_coalitions, as_terms, planted_values


def explain(model, n, **options):
    return cl.explain(model, np.ones(n), baseline=0, **options)


@pytest.mark.parametrize(("n", "limit"), [(6, 2), (10, 1), (12, 8), (40, 30), (100, 8)])
def test_a_sum_gets_its_strongest_players_and_the_others(n, limit):
    weights = np.random.default_rng(n).normal(2, 1, n)
    e = explain(lambda z: z @ weights, n, max_concepts=limit)
    *named, others = e.concepts
    assert [c.indices[0] for c in named] == np.argsort(-np.abs(weights))[: limit - 1].tolist()
    assert others.kind == "others"
    truth = {("and", (k,)): weight for k, weight in enumerate(weights)}
    assert as_terms(expanded(e.concepts)) == pytest.approx(truth)
    assert f"set max_concepts to {n}." in e.notes[0]


@pytest.mark.parametrize("seed", range(6))
def test_noise_and_a_slight_bend_are_no_interactions(seed):
    assert all(len(group) == 1 for _, group in shown(additive(seed), seed=seed))


def test_two_like_players_are_not_an_or_beside_an_and():
    e = explain(lambda z: 100 * z[:, 0] + z[:, 1:6].sum(axis=1), 30)
    assert sorted(c.indices for c in e.concepts) == [(k,) for k in range(6)]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(3, id="30 terms would fit the noise of 32 masks"),
        pytest.param(27, id="two pairs among 178 noisy players"),
        pytest.param(33, id="a term that would only meet the noisy ends"),
        pytest.param(39, id="single players fill the list"),
        pytest.param(42, id="a wide OR under noise"),
    ],
)
def test_planted_terms_come_back_and_no_others(seed):
    model = planted(seed)
    assert shown(model, seed=seed) == set(model.terms)


def test_an_unread_player_is_in_no_concept():
    e = explain(lambda z: z[:, :4].sum(axis=1) % 2, 30, seed=5)
    assert e.fidelity == pytest.approx(1)
    assert max(max(c.indices) for c in e.concepts) == 3


@pytest.mark.parametrize("kind", ["and", "or"])
def test_a_wide_term_is_located_beside_an_end(kind):
    terms = {(kind, tuple(range(20))): 5.0, ("and", (25,)): 1.0}
    e = explain(lambda z: planted_values(z > 0, terms), 30, budget=600)
    assert as_terms(e.concepts) == pytest.approx(terms)


def test_a_wide_term_survives_smoothing_and_errors_cover_the_shapley_values():
    weights = np.random.default_rng(0).normal(size=(8, 3))

    def smooth(z):
        return np.tanh((z[:, -8:] - 0.5) @ weights).sum(axis=1)

    e = explain(lambda z: 5 * z[:, :20].prod(axis=1) + smooth(z), 30, budget=1000)
    assert as_terms(e.concepts)["and", tuple(range(20))] == pytest.approx(5, abs=0.3)
    truth = [*[0.25] * 20, 0, 0, *cl.harsanyi(smooth(all_coalitions(8))).shapley()]
    assert (np.abs(e.shapley() - truth) < 4 * e.sampling.shapley_errors).all()
