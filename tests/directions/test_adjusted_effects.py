"""``causal_effect`` from pairs, and from the labels of several concepts."""

import numpy as np
import pandas as pd
import pytest

import conceptlens as cl

QUIET = {"progress": False}
SIDES = ["bad", "good"]


def model(texts):
    def score(text):
        food, staff = (text.count(f"good {k}") - text.count(f"bad {k}") for k in ("food", "staff"))
        return 1.5 * food + 0.5 * staff + int(text.split()[0]) / 100 * (1 + (food > 0))

    return [score(text) for text in texts]


def reviews(seed, count=200):
    """The staff is mostly as good as the food, and the noise is larger where the food is good."""
    rng = np.random.default_rng(seed)
    food = rng.choice([*SIDES, "unsaid"], count)
    staff = np.where(rng.random(count) < 0.6, food, rng.choice([*SIDES, "unsaid"], count))
    noise = rng.integers(-100, 101, count)
    texts = [f"{k} {a} food, {b} staff" for k, a, b in zip(noise, food, staff, strict=True)]
    return texts, pd.DataFrame({"food": food, "staff": staff})


def test_the_estimates_are_least_squares_and_the_errors_hc3():
    texts, labels = reviews(0)
    labels.loc[:9, "staff"] = None
    found = cl.causal_effect(model, texts, concept_labels=labels, values=SIDES, **QUIET)
    table = pd.get_dummies(labels.fillna("gap")).drop(columns=["food_bad", "staff_bad"])
    x, y = table.assign(one=1).to_numpy(float), np.array(model(texts))
    bread = np.linalg.inv(x.T @ x)
    slopes = bread @ x.T @ y
    weights = ((y - x @ slopes) / (1 - np.diag(x @ bread @ x.T))) ** 2
    errors = np.sqrt(np.diag(bread @ x.T @ np.diag(weights) @ x @ bread))
    wanted = [table.columns.get_loc(name) for name in ("food_good", "staff_good")]
    frame = found.to_frame().query("method == 'adjusted'")
    assert frame["concept"].tolist() == ["food", "staff"]
    assert frame["effect"].to_numpy() == pytest.approx(slopes[wanted])
    assert frame["standard_error"].to_numpy() == pytest.approx(errors[wanted])
    means = pd.Series(y).groupby(labels["staff"]).mean()
    assert found.effect("observed")[1, 0] == pytest.approx(means["good"] - means["bad"])
    assert found.summary().startswith("Setting food to “good” rather than “bad” changes")
    assert "Adjusted for the other concepts" in cl.report(found).html


def test_the_intervals_hold_the_planted_effects_and_the_observed_ones_do_not():
    covered = []
    for seed in range(200):
        texts, labels = reviews(seed)
        frame = cl.causal_effect(
            model, texts, concept_labels=dict(labels), values=SIDES, **QUIET
        ).to_frame()
        truth = frame["concept"].map({"food": 3, "staff": 1})
        covered.append((frame["low"] < truth) & (truth < frame["high"]))
    food, _, staff, staff_as_observed = np.mean(covered, axis=0)
    assert min(food, staff) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 200) and staff_as_observed < 0.05


def test_with_no_values_each_is_set_against_the_mean_of_the_others():
    rows = np.array([[a, b] for a in range(3) for b in range(2)] * 2, dtype=float)
    labels = {"size": rows[:, 0], "red": rows[:, 1] > 0}
    found = cl.causal_effect(lambda x: x[:, 0] ** 2 + 2 * x[:, 1], rows, concept_labels=labels)
    assert found.effect("adjusted").ravel() == pytest.approx([-2.5, -1, 3.5, 2])


def test_rounding_does_not_tie_the_concepts_of_a_large_set():
    rows = (np.random.default_rng(0).random((5000, 2)) < 0.5).astype(float)
    labels = {"a": rows[:, 0], "b": rows[:, 1]}
    found = cl.causal_effect(lambda x: x[:, 0] + 2 * x[:, 1], rows, concept_labels=labels)
    assert found.effect("adjusted").ravel() == pytest.approx([1, 2])
    constant = cl.causal_effect(lambda x: 0 * x[:, 0] + 0.7, rows, concept_labels=labels)
    assert constant.summary().startswith("No concept has a significant effect")


def test_pairs_give_the_mean_change_within_them():
    without = [f"{k} bad food" for k in range(0, 50, 10)]
    with_it = [text.replace("bad", "good") for text in without]
    changes = np.subtract(model(with_it), model(without))
    found = cl.causal_effect(model, pairs=(without, with_it), name="praise", **QUIET)
    assert found.effects.item() == pytest.approx(changes.mean())
    assert found.standard_errors.item() == pytest.approx(changes.std(ddof=1) / np.sqrt(5))
    assert found.summary().startswith("Setting praise to “present” rather than “absent”")
    both = {"food": (without, with_it), "staff": (["0 x"] * 3, ["0 good staff"] * 3)}
    found = cl.causal_effect(model, pairs=both, **QUIET)
    assert found.effects.ravel() == pytest.approx([changes.mean(), 0.5])
    assert "Next: staff, +0.5" in found.summary() and "staff: absent" in cl.report(found).html


def test_refusals():
    texts, labels = reviews(0)
    for options, message in [
        ({"concept_labels": labels.assign(twin=labels["food"])}, "“food”, “twin” follow from"),
        ({"concept_labels": labels, "values": ["bad", "fine"]}, "value 'fine' of “food”"),
        ({"concept_labels": labels[:50]}, "one for each of the 200"),
        ({"concept_labels": labels.assign(price=range(200))}, "200 distinct values"),
        ({"concept_labels": labels, "labels": labels["food"]}, "Leave out labels="),
        ({"pairs": (texts, texts)}, "not both"),
    ]:
        with pytest.raises(cl.ConceptLensError, match=message):
            cl.causal_effect(model, texts, **options)
    with pytest.raises(cl.ConceptLensError, match="equally many"):
        cl.causal_effect(model, pairs=(texts, texts[:5]))
