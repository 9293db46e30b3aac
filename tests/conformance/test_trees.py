"""Each kind of tree model, read from its leaves, against masks that its own call has scored."""

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import conceptlens as cl

catboost, lightgbm, shap, xgboost = map(
    pytest.importorskip, ["catboost", "lightgbm", "shap", "xgboost"]
)

rng = np.random.default_rng(0)
NUMBERS = pd.DataFrame(rng.normal(size=(400, 4)).round(1), columns=[*"abcd"])
CITY = pd.Categorical(rng.choice(["York", "Bath", "Leeds", "Ayr"], 400))
VALUE = NUMBERS.a * NUMBERS.b + NUMBERS.c + 2 * (CITY == "Leeds") * (NUMBERS.d > 0)
GAPS = NUMBERS.mask(rng.random(NUMBERS.shape) < 0.15)
MIXED = GAPS.assign(city=CITY)
LABELS = {"two classes": (VALUE > 0.3) * 1, "three classes": pd.qcut(VALUE, 3, labels=False)}
FEW = {"n_estimators": 6, "random_state": 0}
QUIET = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}


def encoding(model):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer((OneHotEncoder(), ["city"]), (numbers, [*"dcba"]))
    return make_pipeline(columns, model)


# The classifier, the regressor and their table.
MODELS = {
    "tree": (tree.DecisionTreeClassifier(), tree.DecisionTreeRegressor(), GAPS),
    "forest": (ensemble.RandomForestClassifier(**FEW), ensemble.RandomForestRegressor(**FEW), GAPS),
    "extra trees, encoded": (
        encoding(ensemble.ExtraTreesClassifier(**FEW)),
        encoding(ensemble.ExtraTreesRegressor(**FEW)),
        MIXED,
    ),
    "boosting": (
        ensemble.GradientBoostingClassifier(**FEW),
        ensemble.GradientBoostingRegressor(**FEW),
        NUMBERS,
    ),
    "histograms": (
        ensemble.HistGradientBoostingClassifier(max_iter=6),
        ensemble.HistGradientBoostingRegressor(max_iter=6),
        MIXED,
    ),
    "xgboost": (
        xgboost.XGBClassifier(enable_categorical=True, n_jobs=1, **FEW),
        xgboost.XGBRegressor(enable_categorical=True, n_jobs=1, **FEW),
        MIXED,
    ),
    "xgboost, encoded": (
        encoding(xgboost.XGBClassifier(n_jobs=1, **FEW)),
        encoding(xgboost.XGBRegressor(n_jobs=1, **FEW)),
        MIXED,
    ),
    "lightgbm": (
        lightgbm.LGBMClassifier(verbose=-1, n_jobs=1, min_data_per_group=10, **FEW),
        lightgbm.LGBMRegressor(verbose=-1, n_jobs=1, zero_as_missing=True, **FEW),
        MIXED,
    ),
    "catboost": (
        catboost.CatBoostClassifier(8, cat_features=["city"], **QUIET),
        catboost.CatBoostRegressor(8, cat_features=["city"], **QUIET),
        MIXED,
    ),
}


def assert_as_by_masks(model, table, **options):
    options |= {"reference": table[100:130], "progress": False}
    many = cl.explain_many(model, table[:3], **options)
    for k, e in enumerate(many):
        plain = cl.explain(model, table.iloc[[k]], path="plain", **options)
        assert (e.path, plain.path, e.score, e.target) == (
            "trees",
            "plain",
            plain.score,
            plain.target,
        )
        assert np.ptp(plain.interactions.values) > 0
        np.testing.assert_allclose(e.interactions.values, plain.interactions.values, atol=1e-5)
        np.testing.assert_allclose(e.shapley(), plain.shapley(), atol=1e-5)
        assert dict(e.leading) == pytest.approx(dict(plain.leading), abs=1e-6)
        assert (e.view.values, e.inert) == (plain.view.values, plain.inert)
    return many


@pytest.mark.parametrize("classes", LABELS)
@pytest.mark.parametrize("name", MODELS)
def test_a_classifier(name, classes):
    model, _, table = MODELS[name]
    model = model.copy() if name == "catboost" else model
    many = assert_as_by_masks(model.fit(table, LABELS[classes]), table)
    if classes == "three classes" and many[0].score == "log_odds":
        for options in ({"score": "logit"}, {"against": 1}):
            assert assert_as_by_masks(model, table, **options)[0].fit is None


@pytest.mark.parametrize("name", MODELS)
def test_a_regressor(name):
    _, model, table = MODELS[name]
    assert_as_by_masks(model.fit(table, VALUE), table)


def test_groups_of_columns_and_a_column_that_never_varies():
    table = MIXED.assign(d=1.0)
    model = MODELS["lightgbm"][0].fit(MIXED, LABELS["two classes"])
    assert assert_as_by_masks(model, table, players={"both": ["c", "a"]})[0].inert == (2,)


def test_xgboost_stops_at_its_best_round():
    model = xgboost.XGBRegressor(n_estimators=60, learning_rate=1, early_stopping_rounds=5)
    model.fit(GAPS[:200], VALUE[:200], eval_set=[(GAPS[200:], VALUE[200:])], verbose=False)
    assert model.best_iteration < model.get_booster().num_boosted_rounds() - 1
    assert_as_by_masks(model, GAPS)


def test_columns_that_a_pipeline_mixes_are_masked_instead():
    model = make_pipeline(PCA(2), tree.DecisionTreeRegressor(max_depth=4)).fit(NUMBERS, VALUE)
    e = cl.explain(model, NUMBERS[:1], reference=NUMBERS[1:30])
    assert e.path == "plain" and "read several columns" in e.notes[0]


def test_a_model_that_changes_its_trees_answer_is_masked_instead():
    class Capped(ensemble.RandomForestRegressor):
        def predict(self, rows):
            return super().predict(rows).clip(-0.5, 0.5)

    e = cl.explain(Capped(**FEW).fit(NUMBERS, VALUE), NUMBERS[:1], reference=NUMBERS[1:30])
    assert e.path == "plain" and "not a sum of its leaves" in e.notes[0]


def test_eighty_columns_are_exact(tmp_path):
    x = np.random.default_rng(1).normal(size=(1500, 80))
    y = 3 * (x[:, 70] > 0) * (x[:, 3] > 0) + x[:, :20].sum(axis=1) / 4
    model = lightgbm.LGBMRegressor(n_estimators=30, max_depth=4, verbose=-1, n_jobs=1).fit(x, y)
    rows, reference = np.abs(x[:40]), x[100:150]
    many = cl.explain_many(model, rows, reference=reference)
    peer = shap.TreeExplainer(model, reference, feature_perturbation="interventional")
    np.testing.assert_allclose([e.shapley() for e in many], peer.shap_values(rows), atol=1e-5)
    assert many.to_frame().query("order > 1")["concept"].iloc[0] == "x3 AND x70"

    e = cl.load(cl.save(many, tmp_path / "many"))[7]
    assert e.method == "exact" and e.fidelity > 0.95

    def value(*present):
        return model.predict(np.where(np.isin(np.arange(80), present), rows[7], reference)).mean()

    dividend = value(3, 70) - value(3) - value(70) + value()
    assert e.index("STII", order=3)[3, 70] == pytest.approx(dividend)
    one = cl.save(many[7], tmp_path / "one").stat().st_size
    assert (tmp_path / "many").stat().st_size < 10 * one


@pytest.mark.parametrize("kind", ["SII", "STII", "FSII"])
def test_indices_are_those_of_the_whole_table(kind):
    model = MODELS["lightgbm"][1].fit(MIXED, VALUE)
    e = cl.explain(model, MIXED[:1], reference=MIXED[1:60])
    sparse, whole = e.index(kind, order=3), e.interactions.index(kind, order=3)
    for players in whole.to_frame()["players"]:
        assert sparse[players] == pytest.approx(whole[players], abs=1e-12)
    np.testing.assert_allclose(e.banzhaf(), e.interactions.banzhaf(), atol=1e-12)
