"""Why one class and not another, and what else the model considered."""

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from tests.literal import all_coalitions

X = torch.tensor([1.0, -2.0, 0.5, 3.0])
NAMES = ("ox", "lion", "cat", "dog")


@pytest.fixture
def model():
    with seeded_torch(0):
        return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).eval()


def named(model, outputs="logits"):
    return cl.ModelBundle(model=model, name="m", class_names=NAMES, outputs=outputs)


def logits_of(model):
    return model(X * torch.as_tensor(all_coalitions(4))).detach().double()


@pytest.mark.parametrize("outputs", ["logits", "probabilities"])
def test_the_score_is_the_log_ratio_of_the_two_probabilities(model, outputs):
    whole = model if outputs == "logits" else nn.Sequential(model, nn.Softmax(1))
    e = cl.explain(named(whole, outputs), X, baseline=0, target="ox", against="cat")
    chances = logits_of(model).softmax(1)
    np.testing.assert_allclose(
        e.interactions.values, (chances[:, 0] / chances[:, 2]).log(), atol=1e-5
    )
    assert e.subject == "the log-odds of “ox” against “cat”"
    assert dict(e.leading) == pytest.approx(
        {name: chances[-1, NAMES.index(name)].item() for name, _ in e.leading}, abs=1e-6
    )
    assert [name for name, _ in e.leading[:3]] == [NAMES[k] for k in chances[-1].topk(3).indices]


def test_another_score_is_subtracted(model):
    e = cl.explain(named(model), X, baseline=0, target=1, against=3, score="probability")
    chances = logits_of(model).softmax(1)
    np.testing.assert_allclose(e.interactions.values, chances[:, 1] - chances[:, 3], atol=1e-6)
    assert e.subject == "the probability of “lion” minus that of “dog”"


def test_against_the_predicted_class_the_next_one_is_the_target(model):
    first, second = logits_of(model)[-1].topk(2).indices.tolist()
    e = cl.explain(named(model), X, baseline=0, against=first)
    assert e.target == second
    assert e.prediction < 0
    assert "next choice" in e.notes[0]


def test_many_and_compared_baselines_keep_the_contrast(model):
    asked = {"target": "ox", "against": "dog"}
    one = cl.explain(named(model), X, baseline=0, **asked)
    many = cl.explain_many(named(model), X[None].repeat(2, 1), baseline=0, **asked)
    compared = cl.compare_baselines(named(model), X, baselines={"a": 0, "b": 0.0}, **asked)
    np.testing.assert_allclose(many[1].shapley(), one.shapley(), atol=1e-5)
    np.testing.assert_allclose(compared.effects[:, 1], compared.effects[:, 0], atol=1e-5)
    assert compared.explanation.prediction == pytest.approx(one.prediction)


def test_what_cannot_be_compared_is_refused(model):
    with pytest.raises(cl.ConceptLensError, match="both 'ox'"):
        cl.explain(named(model), X, baseline=0, target="ox", against=0)
    with pytest.raises(cl.ConceptLensError, match="no class 'wolf'"):
        cl.explain(named(model), X, baseline=0, against="wolf")
    with pytest.raises(cl.ConceptLensError, match="none to compare"):
        cl.explain(lambda z: z.sum(1) + 5, np.ones(3), baseline=0, against=0)
    forest = RandomForestClassifier(2, bootstrap=False, random_state=0).fit(np.eye(3), [0, 1, 2])
    with pytest.raises(cl.ConceptLensError, match='score="probability"'):
        cl.explain(forest, np.eye(3)[0], baseline=0, against=1)
