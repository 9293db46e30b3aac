import pytest
import torch
from torch import nn

import conceptlens as cl

ROWS = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
INPUTS = ROWS[:9] + 1


@pytest.fixture(scope="module")
def model():
    """The logit of class 1 is 4 times feature 0."""
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 2, bias=False))
    model[1].weight.data = torch.zeros(2, 8)
    model[1].weight.data[1, 0] = 4
    return model


def first_feature_tested(model, **options):
    axis = cl.Concepts(torch.eye(8)[:1], names=["first"], layer="0")
    return cl.tcav(model, INPUTS, concepts=axis, random=ROWS, shuffles=99, **options)


@pytest.mark.parametrize(
    "labelled",
    [None, (ROWS, ROWS[:, 0] > 0), torch.utils.data.TensorDataset(ROWS, (ROWS[:, 0] > 0).long())],
    ids=["predictions", "pair", "dataset"],
)
def test_tensors_get_the_closed_forms(model, labelled):
    result = first_feature_tested(model, target=1)
    names = ["ics", "basis", "completeness"]
    measured = cl.measure_concepts(
        model, iter(INPUTS), result, measures=names, random=ROWS, labelled=labelled
    )
    row = measured.to_frame().iloc[0]
    assert row["ics"] == pytest.approx(
        4 * (INPUTS[:, 0].mean() - ROWS[:, 0].mean()).item(), rel=1e-4
    )
    assert row["basis_share"] == pytest.approx(1)
    assert row["completeness"] > 0.9
    assert measured.failures == ()


def test_a_score_function_is_asked_for_again(model):
    def score(output):
        return -output[:, 1]

    result = first_feature_tested(model, score=score)
    with pytest.raises(cl.ConceptLensError, match="Give it as score="):
        cl.measure_concepts(model, INPUTS, result, measures=["ics"])
    measured = cl.measure_concepts(model, INPUTS, result, measures=["ics"], score=score)
    assert measured.to_frame()["ics"].item() == pytest.approx(
        -4 * INPUTS[:, 0].mean().item(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": "ics"}, "single string"),
        ({"measures": ["shapley"]}, "Did you mean 'shap'"),
        ({"measures": ["ics"], "labelled": (ROWS, ROWS[:, 0] > 0)}, "only by completeness"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.measure_concepts(model, INPUTS, first_feature_tested(model), **options)
