import numpy as np
import pytest
import torch
from scipy.special import expit

import conceptlens as cl


@pytest.mark.parametrize("shift", [2, 40])
def test_a_soft_score_reveals_what_its_concept_does_not(shift, tmp_path):
    x = np.linspace(-1, 1, 400)
    result = cl.leakage(expit(x - shift), {"<far>": x > shift}, x > 0)
    assert result.to_frame()["accuracy"].tolist() == pytest.approx([0.5, 0.5, 1], abs=0.01)
    assert result.interval[0] > 0.4 and result.hard_score == 0
    assert "never occurs" in result.notes[0]
    cl.save(result, tmp_path / "leakage.npz")
    loaded = cl.load(tmp_path / "leakage.npz")
    assert loaded.to_frame().equals(result.to_frame())
    cl.report(loaded).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "The soft concept activations leak" in page and "&lt;far&gt;" in page
    assert [bar.get_width() for bar in cl.plot(loaded).axes[0].patches] == [0, 100 * result.score]


def test_noisy_scores_of_useful_concepts_do_not_leak():
    random = np.random.default_rng(0)
    truth = random.integers(2, size=(1000, 2)).astype(float)
    labels = (truth[:, 0] != truth[:, 1]) ^ (random.random(1000) < 0.2)
    scores = 4 * truth - 2 + random.normal(size=truth.shape)
    truth[:7, 0] = np.nan
    result = cl.leakage(scores, truth, labels)
    assert abs(result.score) < 0.02 and result.summary().startswith("No leakage")
    assert result.to_frame()["accuracy"][0] == pytest.approx(0.8, abs=0.04)
    assert result.threshold == 0 and "7" in result.notes[0]


def test_a_sum_of_the_true_concepts_is_no_leak():
    truth = np.random.default_rng(0).integers(2, size=(300, 10))
    scores = {"group": truth + 0.3 * truth.mean(axis=1, keepdims=True), "spare": truth[:, 0]}
    result = cl.leakage(scores, truth, truth.sum(axis=1) > 5)
    assert abs(result.score) < 0.02 and "cannot be measured" in result.summary()


def test_bad_input():
    x = np.linspace(0, 1, 60)
    for message, call in {
        "activations have shape": lambda: cl.leakage(x[1:], x, x > 0.5),
        "labels have shape": lambda: cl.leakage(x, x, np.eye(60)),
        "continuous": lambda: cl.leakage(x, x, x),
        "contain NaN": lambda: cl.leakage(x * np.nan, x, x > 0.5),
        "Only 9": lambda: cl.leakage(x[:9], x[:9], x[:9] > 0.1),
        "at least two": lambda: cl.dependence_penalty(torch.ones(9, 1)),
        "too much memory": lambda: cl.dependence_penalty(torch.ones(20_000, 2)),
    }.items():
        with pytest.raises(cl.ConceptLensError, match=message):
            call()


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def test_penalty_sees_dependence_without_correlation():
    z, other = normal(2, 300)
    z = torch.cat([z, -z])
    pair = torch.stack([z, z**2], dim=1)
    assert pair.T.corrcoef()[0, 1].abs() < 1e-9
    assert cl.dependence_penalty(pair) > 0.2
    assert cl.dependence_penalty(torch.stack([z[:300], other], dim=1)) < 0.03


def test_penalty_is_the_trace_formula():
    scores = normal(20, 3)
    centre = np.eye(20) - 1 / 20
    columns = (scores / scores.std(dim=0, correction=0)).T.numpy()
    kernels = [np.exp(-(np.subtract.outer(c, c) ** 2) / 2) for c in columns]
    hsic = np.array([[np.trace(a @ centre @ b @ centre) for a in kernels] for b in kernels])
    pairs = [hsic[i, j] / np.sqrt(hsic[i, i] * hsic[j, j]) for i, j in [(0, 1), (0, 2), (1, 2)]]
    assert cl.dependence_penalty(1e-3 * scores + 4).item() == pytest.approx(np.mean(pairs))
    assert torch.autograd.gradcheck(cl.dependence_penalty, scores.requires_grad_())


def test_penalty_of_a_constant_score():
    scores = torch.stack([normal(30).float(), torch.full((30,), 0.1)], dim=1).requires_grad_()
    penalty = cl.dependence_penalty(scores)
    penalty.backward()
    assert penalty == 0 and scores.grad.isfinite().all()


@pytest.mark.parametrize("correlation", [0.5, 0.9])
def test_mutual_information_of_gaussians_is_near_its_closed_form(correlation):
    x, noise = torch.randn(2, 2000, generator=torch.Generator().manual_seed(0))
    found, floor = (
        float(cl.dependence_penalty(torch.stack([x, 100 * y], dim=1), measure="mutual_information"))
        for y in (correlation * x + (1 - correlation**2) ** 0.5 * noise, noise)
    )
    # The density estimates have a variance of 1 + m^(−1/3), and are read at the true samples.
    variance = 1 + 2000 ** (-1 / 3)
    squared = (correlation / variance) ** 2
    expected = -np.log(1 - squared) / 2 + squared * (1 - 1 / variance) / (1 - squared)
    assert found - floor == pytest.approx(expected, abs=0.04)


def test_mutual_information_sees_what_correlation_misses_and_has_a_gradient():
    x = torch.linspace(-2, 2, 200)
    scores = torch.stack([x, x**2], dim=1).requires_grad_()
    penalty = cl.dependence_penalty(scores, measure="mutual_information")
    penalty.backward()
    after = cl.dependence_penalty(scores - scores.grad, measure="mutual_information")
    assert penalty > 0.3 and after < penalty
