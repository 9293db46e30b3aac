import json

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import conceptlens as cl

ESTIMATORS = {
    "pipeline": lambda: make_pipeline(
        make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["job"])),
        LogisticRegression(),
    ),
    "calibrated": lambda: CalibratedClassifierCV(ESTIMATORS["pipeline"]()),
    "voting": lambda: VotingClassifier([("a", ESTIMATORS["pipeline"]())], voting="soft"),
    "histogram": lambda: HistGradientBoostingClassifier(
        max_iter=5, categorical_features="from_dtype"
    ),
    "lightgbm": lambda: pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=5, verbose=-1),
}


@pytest.mark.parametrize(
    "values", [[" nurse", " ?", " clerk"], ["007", "010", "300"], [7, 10, 300]]
)
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_model_gets_its_categories_as_it_knows_them(kind, values, command, tmp_path):
    jobs = np.resize([*values, values[1]], 400)
    lines = [f"{20 + k % 7},{job}" for k, job in enumerate(jobs)]
    (tmp_path / "people.csv").write_text("\n".join(["age,job", *lines]))
    trained_on = pd.DataFrame({"age": 20 + np.arange(400) % 7, "job": pd.Categorical(jobs)})
    model = ESTIMATORS[kind]().fit(trained_on, jobs == values[0])
    joblib.dump(model, tmp_path / "model.joblib")
    (tmp_path / "model.py").write_text(
        "import joblib\ndef build(): return joblib.load('model.joblib')"
    )
    expected = logit(model.predict_proba(trained_on[:3])[:, 1])

    options = ["--table", "people.csv", "--row", "0-2", "--target", 1, "--json"]
    run = command("explain", "model.py:build", *options)
    assert run.status == 0, run.err
    found = [each["prediction"] for each in json.loads(run.out)["explanations"]]
    assert found == pytest.approx(expected) and expected[0] > expected[1]
    # A code is masked by the commonest one, since its mean is no category at all.
    by_path = cl.explain(model, trained_on[:1], reference="people.csv", baseline="mean", target=1)
    assert by_path.view.baselines[1] == str(values[1])


def test_a_lightgbm_booster_gets_its_columns_in_its_own_order():
    lightgbm = pytest.importorskip("lightgbm")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=list("abc"))
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(table, table["a"] > 1), 3)
    shuffled = table[["c", "b", "a"]]
    e = cl.explain(booster, shuffled.loc[[table["a"].idxmax()]], reference=shuffled)
    assert [each.players for each in e.concepts] == [("a",)]
