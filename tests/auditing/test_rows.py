import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import conceptlens as cl
from conceptlens.auditing.rows.levels import Levels
from conceptlens.auditing.rows.slices import weak_slices


def loans(count=1200, seed=0):
    rng = np.random.default_rng(seed)
    is_woman = rng.random(count) < 0.4
    table = pd.DataFrame(
        {
            "income": rng.normal(size=count),
            "hours": rng.normal(size=count) - 1.5 * is_woman,
            "noise": rng.normal(size=count),
            "city": pd.Categorical(rng.choice(["Ayr", "Oban", "York"], count)),
        }
    )
    odds = 1.5 * table["income"] + table["hours"] + 0.6
    return table, np.where(odds > rng.logistic(size=count), "paid", "lost"), is_woman


def boosted(table, labels):
    return HistGradientBoostingClassifier(max_iter=30, categorical_features="from_dtype").fit(
        table, labels
    )


TABLE, LABELS, IS_WOMAN = loans()
IS_LOST = LABELS == "lost"
RANDOM = np.random.default_rng(1).random(len(TABLE))
LEAKS = {
    "by its values": np.where(IS_LOST, 1 + RANDOM, 1.05 * RANDOM),
    "by what is missing": np.where(IS_LOST & (RANDOM < 0.4), 100 * RANDOM, np.nan),
}


@pytest.mark.parametrize("how", LEAKS)
def test_a_leak_leads_and_fails_the_check_until_it_is_dropped(how, tmp_path):
    leaky = TABLE.assign(letters=LEAKS[how])
    model = boosted(leaky, LABELS)
    found = cl.load(cl.save(cl.audit(model, leaky, LABELS), tmp_path / "audit"))
    assert found.summary().startswith("The column “letters” looks like a leak")
    assert [each.names[0] for each in found.findings if each.family == "leak"] == ["letters"]
    assert set(found.to_frame()["kind"]) == {"column"}
    assert cl.check(model, leaky, LABELS, audit=found, forbid="letters").outcome == "failed"
    assert cl.check(boosted(TABLE, LABELS), TABLE, LABELS, audit=found, forbid="letters").passed
    with pytest.raises(cl.ConceptLensError, match="Drop “letters” from the table"):
        cl.repair(model, leaky, LABELS, audit=found, remove="letters")


def test_strong_columns_of_an_easy_task_are_no_leaks():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    table = pd.DataFrame(labels[:, None] * [4, 3.5, 3, 2.5, 2] + rng.normal(size=(400, 5)))
    found = cl.audit(LogisticRegression().fit(table, labels), table, labels)
    assert found.summary().startswith("No column that the model relies on looks like a leak")


def test_groups_get_their_error_rates_and_their_proxies():
    model = boosted(TABLE, LABELS)
    found = cl.audit(model, TABLE.assign(woman=IS_WOMAN), LABELS, groups="woman")
    rates = found.by_group().set_index(["label", "group"])["error_rate"]
    is_wrong = model.predict(TABLE) != LABELS
    assert rates["paid", "True"] == pytest.approx(is_wrong[~IS_LOST & IS_WOMAN].mean())
    proxies = found.proxies()
    scores = model.decision_function(TABLE)
    assert proxies["column"][0] == "hours" and proxies["higher"][0] == "False"
    assert proxies["share"].sum() == pytest.approx(
        scores[~IS_WOMAN].mean() - scores[IS_WOMAN].mean()
    )
    assert "through “hours”" in found.summary() and "stands in for" in cl.report(found).html


def test_a_column_of_groups_stays_if_the_model_takes_it():
    found = cl.audit(boosted(TABLE, LABELS), TABLE, LABELS, groups="city")
    assert set(found.by_group()["group"]) == {"Ayr", "Oban", "York"}


def test_a_column_that_acts_both_ways_fails_the_check():
    def model(rows):
        return np.c_[0 * rows["income"], 3 * rows["income"] + 3 * np.sin(9 * rows["noise"])]

    found = cl.audit(model, TABLE, 1 - IS_LOST)
    checked = cl.check(model, TABLE, 1 - IS_LOST, audit=found, forbid=["noise", "city"])
    assert checked.outcomes == ("failed", "passed")


def test_a_planted_slice_is_found_and_random_errors_give_none():
    found = alarms = 0
    for seed in range(60):
        table, _, _ = loans(3000, seed)
        columns = [Levels.of(column) for _, column in table.items()]
        chances = np.random.default_rng([seed, 1]).random(len(table))
        alarms += bool(weak_slices(columns, chances < 0.1, seed))
        is_weak = ((table["city"] == "Oban") & (table["noise"] > 0.6)).to_numpy()
        slices = weak_slices(columns, chances < np.where(is_weak, 0.4, 0.1), seed)
        said = " ".join(slices[0].conditions) if slices else ""
        found += "city = Oban" in said and "noise >" in said
    assert found >= 54 and alarms <= 3


def test_a_linear_model_is_refitted_without_a_leak():
    numbers = TABLE.drop(columns="city").assign(letters=LEAKS["by its values"])
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(numbers, LABELS)
    found = cl.audit(model, numbers, LABELS)
    weights = (
        cl.repair(model, numbers, LABELS, audit=found, remove="letters").candidate.model[-1].coef_
    )
    assert abs(weights[0, 3]) < 1e-3 < 0.5 < weights[0, 0]


@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.numpy])
def test_vectors_are_rows(form):
    vectors = torch.tensor(TABLE.drop(columns="city").to_numpy(), dtype=torch.float32)
    model = torch.nn.Linear(3, 2)
    model.weight.data = torch.tensor([[0.0, 0, 0], [1.5, 1, 0]])
    frame = cl.audit(model, form(vectors), 1 - IS_LOST, groups=IS_WOMAN).to_frame()
    assert frame.sort_values("importance")["name"].tolist() == ["x2", "x1", "x0"]
