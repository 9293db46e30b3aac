import math

import numpy as np
import pytest
import torch

import conceptlens as cl

X, B = torch.tensor([1.5, -0.5, 0.7]).double(), torch.tensor([0.5, 0.3, 0.2]).double()


def polynomial(x):
    return 1 + x[:, 0] ** 3 - 2 * x[:, 0] * x[:, 1] ** 2 + x.prod(dim=1) * x[:, 2]


def dividends(score, x, baseline=B):
    return cl.harsanyi(lambda m: score(torch.where(torch.tensor(m), x, baseline)), players=len(x))


def summed(frame):
    return np.bincount(frame["coalition"], frame["effect"], minlength=8)


def test_the_expansion_of_a_polynomial_adds_up_to_its_dividends():
    with torch.no_grad():
        frame = cl.theory.taylor_expansion(polynomial, X, baseline=B, max_degree=6, tau=0.7)
    assert frame["degree"].nunique() == len(frame) == math.comb(9, 3)
    np.testing.assert_allclose(summed(frame), dividends(polynomial, X).dividends, atol=1e-12)


def test_u_and_j_of_an_exponential_have_their_closed_forms():
    rates, tau = np.array([0.5, 2.0, -1.0]), 2.0
    frame = cl.theory.taylor_expansion(
        lambda x: (x @ torch.tensor(rates)).exp(), X.tolist(), baseline=0, max_degree=4, tau=tau
    )
    for row in frame.itertuples():
        u = j = 1.0
        for rate, value, power in zip(rates, X.numpy(), row.degree, strict=True):
            u *= (tau * rate * np.sign(value)) ** power / math.factorial(power)
            j *= (np.sign(value) * value / tau) ** power
        assert pytest.approx((u, j)) == (row.U, row.J)
        assert row.order == np.count_nonzero(row.degree)


def test_a_float32_module_is_expanded_and_left_alone():
    model = torch.nn.Linear(3, 1)
    frame = cl.theory.taylor_expansion(model, X.float(), baseline=B, max_degree=3)
    expected = (model.weight.detach()[0] * (X - B)).numpy()
    np.testing.assert_allclose(summed(frame)[[1, 2, 4]], expected, rtol=1e-6)
    assert not summed(frame)[[3, 5, 6, 7]].any() and model.weight.grad is None


def test_the_expansion_misses_a_kink():
    def kinked(x):
        return (x.sum(dim=1) - 1.5).relu()

    frame = cl.theory.taylor_expansion(kinked, torch.ones(2), baseline=0, max_degree=4)
    assert not frame["effect"].any()
    assert dividends(kinked, torch.ones(2), torch.zeros(2))[0, 1] == 0.5


@pytest.mark.parametrize("degree", [[1], [0, 2], [3, 1, 2], [7, 4]])
def test_moments_equal_gaussian_quadrature(degree):
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    grid = np.stack(np.meshgrid(*[nodes] * len(degree)), axis=-1)
    weight = np.prod(np.meshgrid(*[weights / weights.sum()] * len(degree)), axis=0)
    term = np.prod((1 + 0.6 * grid / 2) ** degree, axis=-1)
    mean = (weight * term).sum()
    expected = (mean, (weight * (term - mean) ** 2).sum())
    assert cl.theory.term_moments(degree, noise=0.6, tau=2) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("noise", [0, 1e-10, 0.02, 1])
def test_the_lowest_degree_is_equation_5_even_under_tiny_noise(noise):
    expected = (1, math.expm1(12 * math.log1p(noise**2)))
    assert cl.theory.term_moments([1] * 12, noise=noise) == pytest.approx(
        expected, rel=1e-12, abs=0
    )


def smooth(x):
    return (x @ torch.tensor([1.0, -2.0, 0.5]).double()).tanh()


@pytest.mark.parametrize("kept", range(8))
def test_masking_triggers_exactly_the_subsets(kept):
    masked = torch.where(kept >> torch.arange(3) & 1 == 1, X, B)
    states = cl.theory.triggering_states(dividends(smooth, X), dividends(smooth, masked))
    np.testing.assert_allclose(states, [s & kept == s for s in range(8)], atol=1e-12)


def test_the_linear_form_gives_the_score_of_a_changed_input():
    clean, changed = dividends(smooth, X), X + torch.tensor([0.1, 0.2, -0.3])
    states = cl.theory.triggering_states(clean, dividends(smooth, changed))
    assert cl.theory.linear_form(clean, states) == pytest.approx(smooth(changed[None]).item())


def test_a_zero_dividend_has_no_state_and_a_weak_one_is_not_salient():
    clean = cl.harsanyi([0.1, 10.1, 0.3, 10.3])
    states = cl.theory.triggering_states(clean, cl.harsanyi([0.1, 5.1, 0.7, 9.0]))
    np.testing.assert_allclose(states, [1, 0.5, 3, np.nan])
    assert cl.theory.linear_form(clean, states) == pytest.approx(5.7)
    assert cl.theory.linear_form(clean, states, threshold=0.05) == pytest.approx(5.1)


def test_optimal_weights_solve_the_normal_equations():
    mean, variance = np.array([1.0, -2.0, 0.0, 0.5]), np.array([0.1, 3.0, 1.0, 0.02])
    expected = np.linalg.solve(np.outer(mean, mean) + np.diag(variance), -3 * mean)
    np.testing.assert_allclose(cl.theory.optimal_weights(mean, variance, target=-3), expected)


def expand(score=polynomial, x=X, **options):
    return cl.theory.taylor_expansion(score, x, **{"baseline": 0, "max_degree": 2, **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: expand(lambda x: x), "one number"),
        (lambda: expand(lambda x: x.detach().sum()), "no gradient"),
        (lambda: expand(lambda x: x.sqrt().sum()), "smooth"),
        (lambda: expand(x=X[None]), "Give a vector"),
        (lambda: expand(baseline=[0, 0]), "1 value or 3"),
        (lambda: expand(baseline=cl.Tau()), "Give numbers"),
        (lambda: expand(max_degree=200), "Lower max_degree"),
        (lambda: expand(tau=0), "positive"),
        (lambda: cl.theory.taylor_term(X, [1, 1], baseline=0), "power for each"),
        (lambda: cl.theory.term_moments(3, noise=0.1), "power for each"),
        (lambda: cl.theory.term_moments([1.5], noise=0.1), "whole number"),
        (lambda: cl.theory.term_moments([1], noise=-1), "at least 0"),
        (lambda: cl.theory.triggering_states(cl.harsanyi([0, 1]), None), "Exact dividends"),
        (lambda: cl.theory.triggering_states(cl.harsanyi([0, 1]), dividends(smooth, X)), "same"),
        (lambda: cl.theory.linear_form(cl.harsanyi([0, 1]), [1]), "each of the 2"),
        (lambda: cl.theory.optimal_weights([1, 1], [1, 0]), "positive variance"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        call()


def test_sampled_dividends_of_sixty_players_have_their_closed_form():
    """v(T) = Π_{i ∈ T} (1 + wᵢ) has I(S) = Π_{i ∈ S} wᵢ."""
    weights = {f"p{k}": w for k, w in enumerate(np.linspace(-1, 2, 60))}
    factors = np.array([*weights.values()])
    frame = cl.theory.sampled_dividends(
        lambda masks: (1 + masks * factors).prod(axis=1), players=[*weights], max_order=5, count=200
    )
    assert frame["order"].value_counts().tolist() == [200] * 5
    expected = [np.prod([weights[name] for name in names]) for names in frame["players"]]
    np.testing.assert_allclose(frame["dividend"], expected, atol=1e-12)
    singles = frame.query("order == 1")["dividend"]
    assert abs(singles.mean() - factors.mean()) < 3 * factors.std() / 200**0.5
