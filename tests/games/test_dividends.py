from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import conceptlens as cl
from conceptlens.games.transform import mobius, subset_sums, superset_sums
from tests.literal import all_coalitions, dividend, index, subsets


@st.composite
def games(draw, least=2):
    n = draw(st.integers(least, 6))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    return n, rng.normal(size=2**n) * draw(st.sampled_from([0.01, 1, 100])), rng


def close(expected):
    return pytest.approx(expected, abs=1e-9)


@given(games(least=1))
def test_dividends_follow_equation_1(game):
    n, values, _ = game
    found = cl.harsanyi(values)
    for group in subsets(range(n)):
        assert found[group] == close(dividend(values, group))


@given(games())
def test_efficiency(game):
    _, values, _ = game
    assert cl.harsanyi(values).dividends.sum() == close(values[-1])


@given(games())
def test_linearity(game):
    n, values, rng = game
    other = rng.normal(size=2**n)
    separately = cl.harsanyi(values).dividends + cl.harsanyi(other).dividends
    assert cl.harsanyi(values + other).dividends == close(separately)


@given(games())
def test_dummy(game):
    n, values, rng = game
    found = cl.harsanyi(np.concatenate([values, values + rng.normal()]))
    for group in subsets(range(n))[1:]:
        assert found[(*group, n)] == close(0)


@given(games())
def test_symmetry(game):
    n, values, _ = game
    values[2::4] = values[1::4]
    found = cl.harsanyi(values)
    for group in subsets(range(2, n)):
        assert found[(0, *group)] == close(found[(1, *group)])


@given(games())
def test_anonymity(game):
    n, values, rng = game
    renamed, permuted = rng.permutation(n), np.empty_like(values)
    for group in subsets(range(n)):
        permuted[index(renamed[list(group)])] = values[index(group)]
    before, after = cl.harsanyi(values), cl.harsanyi(permuted)
    for group in subsets(range(n)):
        assert after[renamed[list(group)]] == close(before[group])


@given(games())
def test_recursion(game):
    n, values, _ = game
    found, first_always_present = cl.harsanyi(values), values[np.arange(2**n) | 1]
    for group in subsets(range(1, n)):
        assert found[(0, *group)] == close(dividend(first_always_present, group) - found[group])


@given(games())
def test_interaction_distribution(game):
    n, values, rng = game
    needed = rng.integers(2**n)
    found = cl.harsanyi(values[0] * (np.arange(2**n) & needed == needed))
    assert found.dividends == close(values[0] * (np.arange(2**n) == needed))


@given(games())
def test_theorem_1(game):
    n, values, _ = game
    found = cl.harsanyi(values)
    for group in subsets(range(n)):
        assert sum(found[part] for part in subsets(group)) == close(values[index(group)])


@given(games())
def test_multi_order_equals_its_definition(game):
    n, v, _ = game
    for m in range(n - 1):
        contexts = [index(group) for group in combinations(range(2, n), m)]
        expected = np.mean([v[s | 3] - v[s | 1] - v[s | 2] + v[s] for s in contexts])
        assert cl.harsanyi(v).multi_order(0, 1, m) == close(expected)


def test_dividends_and_shapley_values_equal_shapiq():
    shapiq = pytest.importorskip("shapiq")
    n, values = 7, np.random.default_rng(0).normal(size=128)

    def game(coalitions):
        return values[coalitions @ (1 << np.arange(n))]

    peer, found = shapiq.ExactComputer(game=game, n_players=n), cl.harsanyi(game, players=n)
    moebius, shapley = peer("Moebius", order=n), peer("SV", order=1)
    for group in subsets(range(n))[1:]:
        assert found[group] == close(moebius[group])
    assert found.shapley() == close([shapley[(k,)] for k in range(n)])


def test_transforms_beyond_one_cache_block_and_in_stacks():
    n, rng = 17, np.random.default_rng(0)
    table, masks = rng.normal(size=(2, 2**n)), np.arange(2**n)
    below, above = subset_sums(table), superset_sums(table)
    for mask in rng.integers(2**n, size=5):
        assert below[:, mask] == close(table[:, masks & ~mask == 0].sum(axis=1))
        assert above[:, mask] == close(table[:, masks & mask == mask].sum(axis=1))
    np.testing.assert_allclose(mobius(below), table, atol=1e-8)


def test_salient_set_curve_matching_and_orders():
    def game(c):
        return 7 + 4.0 * c[:, 0] - 2.0 * (c[:, 1] & c[:, 2]) + 0.1 * c.all(axis=1)

    found = cl.harsanyi(game, players=["a", "b", "c"])
    assert [(c.players, c.effect) for c in found.salient()] == [(("a",), 4), (("b", "c"), -2)]
    assert found.sparsity_curve() == close([4, 2, 0.1, 0, 0, 0, 0])
    assert found.matching(counts=[2, 3]).max_error.tolist() == close([0.1, 0])
    assert found.matching().r2[0] == close(1 - 0.01 / 8 / game(all_coalitions(3)).var())
    assert found.by_order().strength.tolist() == close([4 / 3, 2 / 3, 0.1])
    assert found["c", "b"] == found[1, "c"] == -2
    assert "2 of the 7" in repr(found)


def test_the_floor_is_of_the_size_of_real_rounding_error():
    values = np.random.default_rng(0).normal(3, 1, size=2**10)
    single = cl.harsanyi(values.astype(np.float32))
    error = cl.harsanyi(values.astype(np.float32) - values).by_order().strength
    ratio = (single.by_order().floor / error)[:-1]
    assert ratio.between(1, 10).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cl.harsanyi(np.ones(6)), r"2\*\*n"),
        (lambda: cl.harsanyi([0, np.nan]), "NaN"),
        (lambda: cl.harsanyi(np.ones(4), players=3), "2 players, not 3"),
        (lambda: cl.harsanyi(np.ones(4), players=["a", "a"]), "own name"),
        (lambda: cl.harsanyi(lambda c: c.sum(1)), "players="),
        (lambda: cl.harsanyi(lambda c: c, players=3), "one value for each"),
        (lambda: cl.harsanyi(pytest.fail, players=40), "1,099,511,627,776.*sample"),
        (lambda: cl.harsanyi(np.ones(4), players=["not", "bad"])["bed"], "'bad'"),
        (lambda: cl.harsanyi(np.ones(4))[2], "no player 2"),
        (lambda: cl.harsanyi(np.ones(4)).multi_order(0, 1, 1), "up to 0"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        call()
