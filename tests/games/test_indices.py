import numpy as np
import pytest

import conceptlens as cl
from conceptlens.games.fitted import Fitted
from conceptlens.games.terms import concept_sum
from conceptlens.games.transform import coalitions_of

KINDS = ["SII", "STII", "FSII"]


def sampled(terms, n, cls=cl.Explanation, interactions=None):
    names = tuple(map(str, range(n)))
    concepts = tuple(cl.InteractiveConcept._of(*term, names) for term in terms)
    return cls(
        fit=Fitted(concepts=concepts, fidelity=0.9, active_interactions=interactions),
        players=names,
        intercept=0.5,
        prediction=0.5 + sum(term[2] for term in terms),
        evaluations=100,
        method="sampled",
        model="planted",
        target=None,
        target_name=None,
        score="output",
        baseline="zeros",
        seed=0,
    )


@pytest.mark.parametrize("order", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_concepts_agree_with_their_dividends(kind, order):
    rng = np.random.default_rng(order)
    terms = [
        (rng.choice(8, size, replace=False), joiner, rng.normal())
        for size in range(1, 9)
        for joiner in ("and", "or")
    ]
    fitted = sampled(terms, 8)
    exact = cl.harsanyi(concept_sum(0.5, fitted.concepts, coalitions_of(np.arange(256), 8)))
    estimate, truth = fitted.index(kind, order=order), exact.index(kind, order=order)
    assert estimate.estimated and not truth.estimated
    for group, _, value in truth.to_frame().itertuples(index=False):
        assert estimate[group] == pytest.approx(value, abs=1e-10)
    np.testing.assert_allclose(fitted.banzhaf(), exact.banzhaf(), atol=1e-12)
    pytest.importorskip("shapiq")
    for options in ({"index": kind, "order": order}, {"index": "BV"}):
        assert fitted.to_shapiq(**options)[()] == pytest.approx(exact.to_shapiq(**options)[()])


@pytest.mark.parametrize("joiner", ["and", "or"])
def test_a_concept_of_hundreds_of_players(joiner):
    fitted = sampled([(range(400), joiner, 3.0)], 500)
    for kind in ("STII", "FSII"):
        index = fitted.index(kind)
        assert index.values.sum() == pytest.approx(3.0)
        assert index[0, 499] == 0
    assert fitted.index("SII")[0, 1] == pytest.approx((3 if joiner == "and" else -3) / 399)
    assert fitted.banzhaf()[0] == 3 / 2**399
    with pytest.raises(cl.ConceptLensError, match="lower order"):
        fitted.index("SII", order=3)


def test_small_concepts_allow_high_orders_among_many_players():
    assert sampled([((1, 7, 499), "and", 2.0)], 500).index("FSII", order=6)[499, 1, 7] == 2


def test_an_exact_explanation_uses_its_dividends():
    explanation = sampled([], 2, interactions=cl.harsanyi([0, -1, -2, 1]))
    assert explanation.index("SII")[0, 1] == 4
    assert not explanation.index("SII").estimated


def test_exports_follow_better_shapley_values():
    pytest.importorskip("shap"), pytest.importorskip("shapiq")

    class Corrected(cl.Explanation):
        def shapley(self):
            return np.array([1.0, 2.0])

    explanation = sampled([], 2, Corrected)
    assert explanation.index("FSII", order=1)[1] == explanation.index("SII")[1] == 2
    assert explanation.to_shap().values.tolist() == [1, 2]
    exported = explanation.to_shapiq(index="SV")
    assert (exported[(1,)], exported.estimated, exported.estimation_budget) == (2, True, 100)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda i: i.index("SII")[0, 1, 2], "Order 3 was not computed"),
        (lambda i: i.index("SII")[()], "intercept"),
        (lambda i: i.index("SII")[0, 0], "repeated"),
        (lambda i: i.index("SII")["x"], "no player"),
        (lambda i: i.index("fsii"), "Did you mean 'FSII'"),
        (lambda i: i.index("SII", order=0), "at least 1"),
        (lambda i: i.index("SII", order=4), "up to 3"),
    ],
)
def test_bad_questions_are_refused(ask, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        ask(cl.harsanyi(np.arange(8)))


def test_an_index_is_saved_and_shown(tmp_path):
    index = cl.harsanyi([0, -1, -2, 1], players=["<b>not", "$bad$"]).index("STII")
    assert index["$bad$", "<b>not"] == 4
    cl.save(index, tmp_path / "index.result")
    loaded = cl.load(tmp_path / "index.result")
    assert loaded.to_frame().equals(index.to_frame())
    assert "&lt;b&gt;not" in cl.report(loaded).html
    assert [bar.get_width() for bar in cl.plot(loaded).axes[0].patches] == [4, -2, -1]


def test_no_concepts_give_zeros():
    index = sampled([], 3).index("FSII")
    assert index[0, 1] == 0
    assert "is zero" in cl.report(index).html
