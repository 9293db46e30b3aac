import numpy as np
import pytest

from conceptlens.games.exact.fit import fit_table
from conceptlens.games.terms import concept_sum, expanded
from tests.literal import all_coalitions, as_terms, planted_values


def fit(values, limit=30):
    return fit_table(values, [str(k) for k in range(len(values).bit_length() - 1)], limit=limit)


def network_values(n, seed=0):
    rng = np.random.default_rng(seed)
    return np.tanh(all_coalitions(n) @ rng.normal(size=(n, 20)) / 2) @ rng.normal(size=20) + 3


@pytest.mark.parametrize("n", [10, 14])
@pytest.mark.parametrize("seed", range(5))
def test_planted_terms_come_back_and_nothing_else(n, seed):
    rng = np.random.default_rng(seed)
    terms = {}
    for kind, order in [("and", 1), ("and", 3), ("and", 4), ("and", 5), ("or", 2), ("or", 4)]:
        group = tuple(sorted(rng.choice(n, order, replace=False).tolist()))
        terms[kind, group] = rng.uniform(0.3, 3) * rng.choice([-1, 1])
    found = fit(planted_values(all_coalitions(n), terms, 2.0))
    assert as_terms(found) == pytest.approx(terms)


def test_three_dividends_are_one_or_concept():
    assert as_terms(fit(np.array([0.0, 1, 1, 1]))) == pytest.approx({("or", (0, 1)): 1})


def test_effects_that_cancel_on_the_full_input_are_found():
    terms = {("and", (0, 1)): 2.0, ("and", (2,)): -2.0}
    assert as_terms(fit(planted_values(all_coalitions(5), terms))) == pytest.approx(terms)


def test_it_stops_when_only_noise_is_left():
    terms = {("and", (0, 1)): 2.0, ("or", (2, 3, 4)): -1.0, ("and", (5,)): 0.5}
    values = planted_values(all_coalitions(10), terms)
    values += np.random.default_rng(0).normal(0, 0.01, len(values))
    assert as_terms(fit(values)) == pytest.approx(terms, abs=0.04)


@pytest.mark.parametrize("limit", [1, 2, 8, 30])
def test_weights_are_the_least_squares_ones_that_meet_both_ends(limit):
    values, coalitions = network_values(9), all_coalitions(9)
    concepts = fit(values, limit)
    assert len(concepts) <= limit
    concepts = expanded(concepts)
    ends = concept_sum(values[0], concepts, coalitions[[0, -1]])
    assert ends == pytest.approx(values[[0, -1]], abs=1e-10)
    design = np.array([c.is_active(coalitions) for c in concepts], dtype=float).T
    weight = np.append(np.ones(len(values) - 1), 1e6)
    expected = np.linalg.lstsq(design * weight[:, None], (values - values[0]) * weight)[0]
    assert [c.effect for c in concepts] == pytest.approx(expected, abs=1e-6)


def test_a_player_that_changes_nothing_is_in_no_concept():
    values = network_values(6)
    assert all(6 not in concept.indices for concept in fit(np.tile(values, 2), limit=8))


def test_a_constant_game_has_no_concepts():
    assert fit(np.full(16, 2.5)) == ()
