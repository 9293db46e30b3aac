"""Theorems 1 to 4 and appendices G.4 and G.5 of Liu et al., against brute force or Monte Carlo."""

from collections.abc import Callable
from itertools import combinations
from math import comb

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import nn

import conceptlens as cl
from experiments.figures import panels
from experiments.frame import Claim, Setup
from experiments.training import seeded

Score = Callable[[torch.Tensor], torch.Tensor]

EXACT = 1e-9
STANDARD_ERRORS = 5
_EXACTLY = f"the largest error is below {EXACT:g}"
_NEARLY = "the relative error is at most 0.01"
_SAMPLED = f"every estimate is within {STANDARD_ERRORS} standard errors of the formula"


def run(setup: Setup) -> list[Claim]:
    figure, (left, middle, right) = panels(1, 3)
    draws = setup.choose(smoke=20_000, laptop=1_000_000, paper=4_000_000)
    with seeded(setup.seed):
        network, x = _network(7, nn.Tanh), torch.randn(7).double()
        claims = [
            _theorem_1(network, x),
            *_theorem_2(left, setup.choose(smoke=6, laptop=8, paper=9)),
            *_theorem_3(middle, draws),
            *_theorem_4(network, x),
            *_multi_order(network, x),
            _optimal_weights(right, draws),
        ]
    setup.keep(figure, "theorems")
    return claims


def _theorem_1(network: Score, x: torch.Tensor) -> Claim:
    dividends, masks = _dividends(network, x).dividends, range(1 << len(x))
    error = max(
        abs(sum(dividends[s] for s in masks if s & t == s) - _value(network, x, t)) for t in masks
    )
    return Claim("Theorem 1", error, error < EXACT, f"over all masks, {_EXACTLY}")


def _theorem_2(axes: Axes, degree: int) -> list[Claim]:
    x, weights = torch.tensor([0.5, -0.5, 0.5]).double(), torch.randn(3, 4).double()
    scores: dict[str, Score] = {
        "quartic": lambda batch: ((batch @ weights + 1) ** 4).sum(dim=1),
        "tanh network": _network(3, nn.Tanh),
        "ReLU network": _network(3, nn.ReLU),
    }
    errors = {name: _truncation_errors(score, x, degree) for name, score in scores.items()}
    for name, curve in errors.items():
        axes.semilogy(range(1, degree + 1), np.maximum(curve, 1e-16), "o-", label=name)
    axes.set(title="Theorem 2", xlabel="Highest degree", ylabel="Relative error of dividends")
    axes.legend(frameon=False, loc="center right", fontsize=9)
    quartic, tanh, relu = errors.values()
    return [
        Claim(
            "Theorem 2, on a polynomial", quartic, quartic[3] < EXACT, f"at degree 4, {_EXACTLY}"
        ),
        Claim(
            "Theorem 2, on a tanh network",
            tanh,
            tanh[-1] < tanh[0] / 100,
            "the error falls 100-fold",
        ),
        Claim(
            "Theorem 2, on a ReLU network", relu, min(relu) <= 0.01, f"at some degree, {_NEARLY}"
        ),
    ]


def _truncation_errors(score: Score, x: torch.Tensor, degree: int) -> list[float]:
    exact = _dividends(score, x).dividends
    terms = cl.theory.taylor_expansion(score, x, baseline=0, max_degree=degree, tau=0.5)
    errors = []
    for highest in range(1, degree + 1):
        kept = terms[terms["degree"].map(sum) <= highest]
        summed = np.bincount(kept["coalition"], kept["effect"], minlength=len(exact))
        errors.append(np.abs(summed - exact).max() / np.abs(exact[1:]).max())
    return errors


def _theorem_3(axes: Axes, draws: int) -> list[Claim]:
    noise, tau, orders = 0.3, 2.0, range(1, 13)
    noisy = (tau * torch.randn(12).sign() + noise * torch.randn(draws, 12).double()).numpy()
    degrees = {
        "lowest-degree": [[1] * order for order in orders],
        "any-degree": [[1 + player % 3 for player in range(order)] for order in orders[:6]],
    }
    claims = []
    for name, group in degrees.items():
        terms = [cl.theory.taylor_term(noisy[:, : len(d)], d, baseline=0, tau=tau) for d in group]
        moments = [cl.theory.term_moments(d, noise=noise, tau=tau) for d in group]
        worst = max(
            max(_distance(term, mean), _distance((term - mean) ** 2, variance))
            for term, (mean, variance) in zip(terms, moments, strict=True)
        )
        measured = {"standard_errors": worst}
        claims.append(Claim(f"Theorem 3, {name}", measured, worst < STANDARD_ERRORS, _SAMPLED))
        (line,) = axes.semilogy(orders[: len(group)], [v for _, v in moments], label=name)
        axes.plot(orders[: len(group)], [term.var() for term in terms], "o", color=line.get_color())
    axes.set(title="Theorem 3", xlabel="Order", ylabel="Variance of J (dots: sampled)")
    axes.set_xticks(orders[1::2])
    axes.legend(frameon=False)
    sampled = cl.theory.taylor_term(noisy, [1] * 12, baseline=0, tau=tau).var()
    error = abs((1 + (noise / tau) ** 4) ** 12 - 1 - sampled) / sampled
    return [*claims, Claim("Proposition 1 as printed", error, error <= 0.01, _NEARLY)]


def _theorem_4(network: Score, x: torch.Tensor) -> list[Claim]:
    clean, masks = _dividends(network, x), np.arange(1 << len(x))

    def states(changed: torch.Tensor) -> np.ndarray:
        return cl.theory.triggering_states(clean, _dividends(network, changed))

    binary = np.max([np.abs(states(_masked(x, t)) - (masks & t == masks)) for t in masks])
    linear = max(
        abs(cl.theory.linear_form(clean, states(changed)) - network(changed[None]).item())
        for changed in x + 0.3 * torch.randn(20, len(x))
    )
    return [
        Claim("Theorem 4", binary, binary < EXACT, f"over all masks and concepts, {_EXACTLY}"),
        Claim("Equation 9", linear, linear < EXACT, f"over 20 noisy inputs, {_EXACTLY}"),
    ]


def _multi_order(network: Score, x: torch.Tensor) -> list[Claim]:
    """I^(m)(0, 1) for every m: by its definition, by the library, and by the printed weights."""
    interactions, others = _dividends(network, x), len(x) - 2
    values = [_value(network, x, mask) for mask in range(1 << len(x))]
    contexts = [
        [sum(4 << player for player in chosen) for chosen in combinations(range(others), size)]
        for size in range(others + 1)
    ]
    defined, computed, printed = np.zeros((3, others + 1))
    for m, masks in enumerate(contexts):
        defined[m] = np.mean(
            [values[s | 3] - values[s | 1] - values[s | 2] + values[s] for s in masks]
        )
        computed[m] = interactions.multi_order(0, 1, m)
        printed[m] = sum(
            comb(others, m - size) / comb(others, m) * interactions.dividends[s | 3]
            for size in range(m + 1)
            for s in contexts[size]
        )
    error = np.abs(computed - defined).max()
    misprint = np.abs(printed - defined).max() / np.abs(defined).max()
    return [
        Claim(
            "Appendix G.4, corrected",
            error,
            error < EXACT,
            f"with the weights C(n−2−l, m−l), {_EXACTLY}",
        ),
        Claim("Appendix G.4 as printed", misprint, misprint <= 0.01, _NEARLY),
    ]


def _optimal_weights(axes: Axes, draws: int) -> Claim:
    mean, variance = 1 + torch.rand(8).double().numpy() / 2, np.geomspace(0.1, 3, 8)
    features = mean + np.sqrt(variance) * torch.randn(draws, 8).double().numpy()
    fitted = np.linalg.lstsq(features, np.full(draws, 2.0))[0]
    optimal = cl.theory.optimal_weights(mean, variance, target=2.0)
    # The sandwich estimate: each draw's influence on the least-squares solution.
    scores = features * (features @ fitted - 2.0)[:, None]
    errors = np.linalg.solve(features.T @ features / draws, scores.T).std(axis=1) / draws**0.5
    worst = np.max(np.abs(fitted - optimal) / errors)
    axes.loglog(variance, optimal / mean, label="formula")
    axes.loglog(variance, fitted / mean, "o", label="least squares")
    axes.set(title="Appendix G.5", xlabel="Variance of the concept", ylabel="Weight / mean")
    axes.minorticks_off()
    axes.legend(frameon=False)
    return Claim("Appendix G.5", {"standard_errors": worst}, worst < STANDARD_ERRORS, _SAMPLED)


def _distance(samples: np.ndarray, expected: float) -> float:
    """How many standard errors the samples' mean is from ``expected``."""
    return abs(samples.mean() - expected) / samples.std() * len(samples) ** 0.5


def _network(inputs: int, activation: type[nn.Module]) -> nn.Module:
    layers = nn.Linear(inputs, 32), activation(), nn.Linear(32, 1), nn.Flatten(0)
    return nn.Sequential(*layers).double().requires_grad_(False)


def _masked(x: torch.Tensor, mask: int) -> torch.Tensor:
    return x * (int(mask) >> torch.arange(len(x)) & 1)


def _value(score: Score, x: torch.Tensor, mask: int) -> float:
    return score(_masked(x, mask)[None]).item()


def _dividends(score: Score, x: torch.Tensor) -> cl.Interactions:
    return cl.harsanyi(lambda present: score(x * torch.tensor(present)), players=len(x))
