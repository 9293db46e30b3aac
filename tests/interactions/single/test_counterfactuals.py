import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

import conceptlens as cl

rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "age": rng.integers(20, 70, 90),
        "income": rng.normal(50, 20, 90),
        "job": rng.choice(["cook", "pilot", "nurse"], 90),
        "debt": rng.random(90),
    }
)
ROW = pd.Series({"age": 30, "income": 20.0, "job": "cook", "debt": 0.9})


def grants(rows):
    return (rows["age"] > 60) | ((rows["income"] > 55) & (rows["job"] == "pilot"))


LENDER = cl.ModelBundle(
    model=lambda rows: np.c_[0.5 + 0 * rows["age"], grants(rows)],
    name="lender",
    class_names=("no", "yes"),
    outputs="logits",
)


def test_the_fewest_columns_take_the_nearest_values_of_a_real_row(tmp_path):
    free = cl.counterfactuals(LENDER, ROW, reference=PEOPLE)
    assert free.changes == ({"age": PEOPLE["age"][PEOPLE["age"] > 60].min()},)
    held = cl.counterfactuals(LENDER, ROW, reference=PEOPLE, fixed="age")
    least = PEOPLE.query("job == 'pilot' and income > 55")["income"].min()
    assert held.changes == ({"income": least, "job": "pilot"},)
    again = cl.load(cl.save(held, tmp_path / "ways"))
    assert again.summary().startswith("Changing 2 columns turns “no” into “yes”")
    assert "pilot" in cl.report(again).html


def test_it_says_when_nothing_would_do():
    found = cl.counterfactuals(LENDER, ROW, reference=PEOPLE, fixed=["age", "job"])
    assert not found.changes and found.summary().startswith("No change was found")
    assert "No change" in cl.report(found).html
    with pytest.raises(cl.ConceptLensError, match="Did you mean 'age'"):
        cl.counterfactuals(LENDER, ROW, reference=PEOPLE, fixed="agee")


def test_it_agrees_with_brute_force_under_the_models_own_threshold():
    x = rng.normal(size=(60, 6))
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.9).fit(x, x.sum(axis=1) > 0)
    row = -0.5 * np.ones(6)
    masks = sorted(itertools.product([False, True], repeat=6), key=sum)
    fewest = next(sum(mask) for mask in masks if model.predict(np.where(mask, x, row)).any())
    found = cl.counterfactuals(model, row, reference=x)
    assert {len(each) for each in found.changes} == {fewest} and min(found.probabilities) >= 0.9


def test_many_columns_are_given_back_one_by_one():
    x = rng.random((100, 60))
    x[7, :5] = 2

    def model(z):
        return np.c_[np.full(len(z), 0.5), (z[:, :5] > 1).all(axis=1)]

    found = cl.counterfactuals(model, x[0], reference=x)
    assert [*found.changes[0]] == [f"x{k}" for k in range(5)] and found.searched == 2
