import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import conceptlens as cl

IDENTITY = nn.Sequential(nn.Identity())


@pytest.mark.parametrize("continuous", [False, True])
def test_the_confounder_loses_its_coefficient(continuous):
    random = np.random.default_rng(0)
    y = random.normal(size=4000) if continuous else random.choice([-1, 1], 4000)
    x = np.column_stack([y, random.normal(size=4000)])
    c = x.sum(axis=1)
    assert np.linalg.lstsq(x, c)[0] == pytest.approx([1, 1])
    c[::5] = np.nan
    assert np.linalg.lstsq(x, cl.debias_concepts(c, y))[0] == pytest.approx([1, 0], abs=0.06)
    for sign in (1, -1):
        cavs = cl.debiased_cavs(IDENTITY, x, {"c": sign * c}, y, layer="0")
        assert cavs.names == ("c",)
        assert cavs.directions[0] == pytest.approx([sign, 0], abs=0.02)


def test_missing_values_and_the_form_of_the_answer():
    table = pd.DataFrame({"wing": [1, 1, None, 0, 0, 1, None, None] * 20}, index=range(5, 165))
    labels = list("aaabbbcc") * 20
    expected = pytest.approx(np.array([1, 1, 1, *[1 / 3] * 3, np.nan, np.nan] * 20), nan_ok=True)
    frame = cl.debias_concepts(table, labels)
    assert frame.index.equals(table.index) and frame["wing"].to_numpy() == expected
    tensor = cl.debias_concepts(torch.tensor(table.to_numpy()).float(), labels)
    assert tensor.dtype == torch.float32 and tensor[:, 0].numpy() == expected
    x = np.eye(3)[pd.factorize(np.array(labels))[0]]
    cavs = cl.debiased_cavs(IDENTITY, x, table, labels, layer="0")
    assert cavs.directions[0] == pytest.approx([0.5**0.5, -(0.5**0.5), 0], abs=1e-6)


def confounded(seed):
    """Two concepts that settle the class, with annotations that the lighting sways."""
    random = np.random.default_rng(seed)
    y, lighting = random.integers(4, size=600), random.normal(size=(600, 1))
    truth = np.c_[y % 2, y // 2]
    x = torch.tensor(np.c_[truth + 0.2 * random.normal(size=truth.shape), lighting]).float()
    return x, 2 * truth - 1 + 1.5 * lighting > 0, y, truth


@pytest.mark.parametrize("regime", ["independent", "sequential", "joint", "after the fact"])
def test_a_debiased_bottleneck_finds_the_true_concepts(regime):
    (x, annotations, y, _), (test, _, labels, truth) = confounded(0), confounded(1)

    def fitted(targets):
        if regime == "after the fact":
            cavs = cl.debiased_cavs(IDENTITY, x, annotations, y, layer="0")
            return cl.posthoc_bottleneck(IDENTITY, x, y, concepts=cavs, concept_labels=targets)
        model = cl.ConceptBottleneck(
            nn.Identity(), features=3, concepts=["a", "b"], classes=4, regime=regime
        )
        return cl.fit_bottleneck(model, x, targets, y, epochs=20)

    def agreement(model):
        chances = torch.stack(list(model.predict_concepts(test).values()), dim=1)
        return np.mean((chances > 0.5).numpy() == truth)

    model = fitted(cl.debias_concepts(annotations, y))
    assert agreement(model) > 0.95
    assert cl.intervention_curve(model, test, truth, labels).uncertain[-1] == 1
    if regime == "independent":
        assert agreement(fitted(annotations)) < 0.8


def test_a_shuffled_loader_is_refused():
    x, annotations, y, _ = confounded(0)
    with pytest.raises(cl.ConceptLensError, match="shuffles"):
        cl.debiased_cavs(IDENTITY, DataLoader(x, 8, shuffle=True), annotations, y, layer="0")


def test_a_concept_that_the_label_does_not_predict():
    c, y = {"odd": np.arange(40) % 2}, np.arange(40) // 20
    with pytest.raises(cl.ConceptLensError, match="does not clearly predict 'odd'"):
        cl.debiased_cavs(IDENTITY, np.eye(40), c, y, layer="0")


@pytest.mark.parametrize(
    ("concepts", "labels", "message"),
    [
        ({"fin": [0, 0, 0, None]}, [0, 0, 1, 1], "'fin' never occurs"),
        ({"fin": [1, 1, 1, 1]}, [0, 0, 1, 1], "'fin' is always 1"),
        ([0, 0, 1, 1], [0, 0, 1], "labels have shape"),
        ([0, 0, 1, 1], [0, 0, 1, None], "input 3 is missing"),
        ([0, 0, 1, 1], [0, 0, 0, 0], "same label"),
        ([0, 0, 1, 1], [0, 1, 2, 3], "4 classes among 4"),
        (np.ones((4, 2, 2)), [0, 0, 1, 1], "concept labels have shape"),
        (list("abab"), [0, 0, 1, 1], "unknown name 'a'"),
    ],
)
def test_bad_input(concepts, labels, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.debias_concepts(concepts, labels)


def test_cavs_remember_their_pooling():
    y = np.arange(60) % 3
    x = np.random.default_rng(0).normal(size=(60, 4, 2)) + y[:, None, None]
    assert cl.debiased_cavs(IDENTITY, x, y * 1.0, y, layer="0", pooling="last").pooling == "last"
