import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC

from conceptlens.directions.tcav import probes, significance
from conceptlens.directions.tcav.span import Pool, Span


def problem(width, shift=0.4, offset=0.0):
    random = np.random.default_rng(0)
    rows = random.normal(size=(80, width)) * random.uniform(0.3, 2, width) + offset
    rows[:20] += shift
    span = Span(rows[:20], Pool(rows[20:]), np.arange(60))
    return rows, np.arange(80) < 20, span, rows.var(axis=0).sum()


def reference(method, rows, labels, penalty):
    if method == "mean_difference":
        return rows[labels].mean(axis=0) - rows[~labels].mean(axis=0)
    balanced = {"C": 1 / penalty, "class_weight": "balanced", "tol": 1e-8}
    estimator = {
        "ridge": Ridge(alpha=penalty),
        "logistic": LogisticRegression(max_iter=1000, **balanced),
        "hinge": SVC(kernel="linear", **balanced),
    }[method]
    return estimator.fit(rows, labels.astype(int)).coef_.ravel()


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("width", [10, 300], ids=["primal", "kernel"])
@pytest.mark.parametrize("method", probes.METHODS)
def test_cavs_and_their_shuffles_equal_scikit_learns(method, width):
    rows, labels, span, penalty = problem(width)
    labellings = np.array([labels, np.random.default_rng(1).permutation(labels)])
    gradient = np.random.default_rng(2).normal(size=(1, width))
    tolerance = 1e-2 if method in probes.ITERATIVE else 1e-9
    for each, weights in zip(labellings, probes.fit(span, labellings, method), strict=True):
        expected = unit(reference(method, rows, each, penalty))
        assert np.linalg.norm(unit(span.direction(weights)) - expected) < tolerance
        slope = span.project(torch.tensor(gradient)).numpy() @ unit(weights.numpy())
        assert slope == pytest.approx(gradient @ unit(span.direction(weights)))


@pytest.mark.parametrize("width", [10, 300])
def test_leave_one_out_equals_refitting(width):
    rows, labels, span, penalty = problem(width, shift=0.25)
    others = ~np.eye(80, dtype=bool)
    held = np.array(
        [
            Ridge(alpha=penalty).fit(rows[rest], labels[rest] * 1.0).predict(rows[~rest])[0]
            for rest in others
        ]
    )
    middles = [(held[rest & labels].mean() + held[rest & ~labels].mean()) / 2 for rest in others]
    correct = (held > middles) == labels
    expected = (correct[labels].mean() + correct[~labels].mean()) / 2
    assert 0.5 < expected < 1
    assert probes.held_out_accuracy(span, labels, "ridge", None) == pytest.approx(expected)


@pytest.mark.parametrize("width", [10, 300])
@pytest.mark.parametrize("method", probes.METHODS)
def test_far_apart_sets_have_accuracy_one(method, width):
    _, labels, span, _ = problem(width, shift=10)
    assert probes.held_out_accuracy(span, labels, method, np.random.default_rng(0)) == 1


@pytest.mark.parametrize(("method", "limit"), [("ridge", [1, -1]), ("mean_difference", [1, 0])])
def test_ridge_tends_to_the_filter_and_the_means_to_the_pattern(method, limit):
    labels = np.arange(40_000) < 20_000
    rows = np.outer(labels, [1, 0]) + np.random.default_rng(0).normal(size=(40_000, 1))
    span = Span(rows[labels], Pool(rows[~labels]), np.arange(20_000))
    found = span.direction(probes.fit(span, labels[None], method)[0])
    np.testing.assert_allclose(unit(found), unit(np.array(limit)), atol=0.03)


def test_a_large_offset_costs_no_precision():
    _, labels, near, _ = problem(300)
    _, _, far, _ = problem(300, offset=1e6)
    first, second = (s.direction(probes.fit(s, labels[None], "ridge")[0]) for s in (near, far))
    np.testing.assert_allclose(first, second, atol=1e-9)


def test_the_p_value_is_two_sided_and_never_zero():
    null = np.array([-3.0, -1, 0.5, 2])
    assert significance.permutation_p_value(2, null) == 3 / 5
    assert significance.permutation_p_value(-9, null) == 1 / 5


def test_only_matches_beyond_chance_leave_the_pool():
    distinct = [bytes([k]) for k in range(10)]
    assert significance.outside_concept(distinct[:3], distinct).tolist() == list(range(3, 10))
    assert len(significance.outside_concept([b"a"] * 5, [b"a", b"b"] * 20)) == 40
