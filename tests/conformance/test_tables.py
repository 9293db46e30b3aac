"""Each family of table models, against its own call on every masked row alone."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.special import logit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import conceptlens as cl

catboost, datasets, lightgbm, pl, xgboost = map(
    pytest.importorskip, ["catboost", "datasets", "lightgbm", "polars", "xgboost"]
)

rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "net income": rng.normal(size=400),
        "city": rng.choice(["York", "Bath", "Leeds"], 400, p=[0.5, 0.25, 0.25]),
        "region": rng.choice([2, 5, 9], 400, p=[0.5, 0.25, 0.25]),
    }
)
LABELS = (
    PEOPLE["net income"] + 2 * (PEOPLE["city"] == "Leeds") - 2 * (PEOPLE["region"] == 2)
    > rng.normal(size=400)
).astype(int)
ROW = int(PEOPLE.query("city == 'Leeds' and region == 9 and `net income` < -1").index[0])
# Not in the order of the alphabet, so that codes which are found anew differ from these.
CITIES = {"city": pd.CategoricalDtype(["York", "Leeds", "Bath"])}
BOTH = CITIES | {"region": pd.CategoricalDtype([9, 2, 5])}
CODED = PEOPLE.assign(city=PEOPLE["city"].map({"York": 0, "Bath": 1, "Leeds": 4}))


class Family(NamedTuple):
    model: Any
    table: pd.DataFrame
    call: Callable[[pd.DataFrame], float]


def fitted(model, table=PEOPLE, *, form=lambda rows: rows, **options):
    model.fit(form(table), LABELS, **options)
    return Family(model, table, lambda row: model.predict_proba(form(row))[0, 1])


def unnamed(model, **options):
    return fitted(model, CODED, form=lambda rows: rows.astype(object).to_numpy(), **options)


def encoded(columns=("city", "region")):
    encoder = (OneHotEncoder(handle_unknown="ignore"), list(columns))
    return make_pipeline(
        make_column_transformer(encoder, remainder="passthrough"), LogisticRegression()
    )


def scaled(model):
    columns = make_column_transformer((StandardScaler(), ["net income"]), remainder="passthrough")
    return make_pipeline(columns.set_output(transform="pandas"), model)


def histogram(**options):
    return HistGradientBoostingClassifier(max_iter=8, **options)


def xgb(**options):
    return xgboost.XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True, **options)


def lgb():
    return lightgbm.LGBMClassifier(n_estimators=8, n_jobs=1, verbose=-1, min_data_per_group=10)


def cat(*columns):
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    return catboost.CatBoostClassifier(20, cat_features=list(columns) or None, **quiet)


def xgboost_booster():
    model, table, _ = family("xgboost")
    booster = xgboost.Booster(model_file=model.get_booster().save_raw())

    def call(row):
        return booster.predict(xgboost.DMatrix(row, enable_categorical=True))[0]

    return Family(booster, table, call)


def lightgbm_booster():
    model, table, _ = family("lightgbm, both kinds")
    booster = lightgbm.Booster(model_str=model.booster_.model_to_string())
    return Family(booster, table, lambda row: booster.predict(row)[0])


def doubled_income(rows):
    return rows.assign(**{"net income": 2 * rows["net income"], "region": rows["region"] + 0})


FAMILIES = {
    "pipeline": lambda: fitted(encoded()),
    "pipeline, own step": lambda: fitted(
        make_pipeline(FunctionTransformer(doubled_income), encoded())
    ),
    "pipeline, unnamed": lambda: unnamed(encoded([1, 2])),
    "histogram": lambda: fitted(histogram(categorical_features=["city", "region"])),
    "histogram, unnamed": lambda: unnamed(histogram(categorical_features=[1, 2])),
    "xgboost": lambda: fitted(xgb(), PEOPLE.astype(BOTH)),
    "xgboost, codes": lambda: fitted(xgb(feature_types=["q", "c", "c"]), CODED),
    "xgboost, accents": lambda: fitted(
        xgb(),
        PEOPLE.replace({"Bath": "Åbo", "York": "Évora"}).astype(BOTH | {"city": "category"}),
    ),
    "xgboost, pipeline": lambda: fitted(scaled(xgb()), PEOPLE.astype(BOTH)),
    "xgboost, booster": xgboost_booster,
    "lightgbm": lambda: fitted(lgb(), PEOPLE.astype(BOTH)),
    "lightgbm, codes": lambda: fitted(lgb(), CODED, categorical_feature=["city", "region"]),
    "lightgbm, both kinds": lambda: fitted(
        lgb(), CODED.astype({"region": BOTH["region"]}), categorical_feature=["city", "region"]
    ),
    "lightgbm, unnamed": lambda: unnamed(lgb(), categorical_feature=[1, 2]),
    "lightgbm, pipeline": lambda: fitted(scaled(lgb()), PEOPLE.astype(BOTH)),
    "lightgbm, booster": lightgbm_booster,
    "catboost": lambda: fitted(cat("city", "region")),
    "catboost, unnamed": lambda: unnamed(cat(1, 2)),
    "catboost, pipeline": lambda: fitted(scaled(cat(1, 2))),
    "catboost, search": lambda: fitted(
        GridSearchCV(cat(), {"depth": [3]}, cv=2), cat_features=[1, 2]
    ),
    "calibrated": lambda: fitted(CalibratedClassifierCV(xgb(), cv=2), PEOPLE.astype(BOTH)),
    "voting": lambda: fitted(
        VotingClassifier([("a", lgb()), ("b", encoded())], voting="soft"), PEOPLE.astype(BOTH)
    ),
}


@cache
def family(name):
    return FAMILIES[name]()


def masked_scores(call, table, row, typical):
    """The score of each mask, with player k in bit k."""
    scores = []
    for mask in range(2 ** table.shape[1]):
        values = {
            name: [table[name].iloc[row] if mask >> k & 1 else typical[name]]
            for k, name in enumerate(table)
        }
        kinds = {name: kind for name, kind in table.dtypes.items() if kind == "category"}
        scores.append(call(pd.DataFrame(values).astype(kinds)))
    return np.array(scores)


@cache
def expected(name):
    _, table, call = family(name)
    typical = {
        "net income": table["net income"].mean(),
        "city": table["city"].mode()[0],
        "region": 2,
    }
    scores = masked_scores(call, table, ROW, typical)
    assert all(abs(scores[7] - scores[7 - player]) > 1e-4 for player in (1, 2, 4))
    return scores


def plain(name):
    """The table with no categories marked, and in another order if the model knows the names."""
    table = family(name).table
    table = pd.DataFrame({column: values.tolist() for column, values in table.items()})
    return table if "unnamed" in name else table.iloc[:, ::-1]


def scores_of(model, x, reference, **options):
    asked = {} if "Booster" in type(model).__name__ else {"target": 1, "score": "probability"}
    e = cl.explain(
        model, x, reference=reference, progress=False, **asked | {"baseline": "mean"} | options
    )
    return e.interactions.values


CONTAINERS = {
    "frame": lambda table: (table.iloc[[ROW]], table),
    "categories": lambda table: (
        (typed := table.astype({"city": "category", "region": "category"})).iloc[[ROW]],
        typed,
    ),
    "series": lambda table: (table.iloc[ROW], table),
    "dictionary": lambda table: (table.to_dict("records")[ROW], table),
    "nullable": lambda table: (table.convert_dtypes().iloc[[ROW]], table.convert_dtypes()),
    "arrow types": lambda table: (
        (typed := table.convert_dtypes(dtype_backend="pyarrow")).iloc[[ROW]],
        typed,
    ),
    "polars": lambda table: (pl.from_pandas(table)[ROW], pl.from_pandas(table).lazy()),
    "data set": lambda table: ((rows := datasets.Dataset.from_pandas(table))[ROW], rows),
}
OWN_CALL_FAILS = {("pipeline, own step", each) for each in ("polars", "categories")} | {
    (name, "arrow types") for name in FAMILIES if name.startswith(("lightgbm", "voting"))
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_mask_has_the_score_of_the_models_own_call(name, container):
    if (name, container) in OWN_CALL_FAILS:
        pytest.skip("The model's own call does not take this table.")
    x, reference = CONTAINERS[container](plain(name))
    assert scores_of(family(name).model, x, reference) == pytest.approx(expected(name), abs=1e-6)


NOT_TREES = ("pipeline", "calibrated", "voting")


@pytest.mark.parametrize("container", ["frame", "dictionary", "polars"])
@pytest.mark.parametrize("name", FAMILIES)
def test_by_default_every_mask_has_the_mean_score_over_real_rows(name, container):
    if (name, container) in OWN_CALL_FAILS:
        pytest.skip("The model's own call does not take this table.")
    model, table, call = family(name)
    rows = [*range(5), ROW]
    truth = [masked_scores(call, table, ROW, table.to_dict("records")[k]) for k in rows]
    x, _ = CONTAINERS[container](plain(name))
    asked = {} if "booster" in name else {"target": 1}
    e = cl.explain(model, x, reference=plain(name).iloc[rows], progress=False, **asked)
    truth = np.mean(truth if "booster" in name else logit(truth), axis=0)
    assert e.interactions.values == pytest.approx(truth, abs=1e-5)
    assert (e.path == "trees") != name.startswith(NOT_TREES)


@pytest.mark.parametrize("name", FAMILIES)
def test_arrays_in_the_models_order(name):
    model, table, _ = family(name)
    rows = table.to_numpy()
    assert scores_of(model, rows[ROW], rows) == pytest.approx(expected(name), abs=1e-6)
    asked = {} if "booster" in name else {"target": 1, "score": "probability"}
    many = cl.explain_many(
        model, rows[[ROW, 0]], reference=rows, baseline="mean", progress=False, **asked
    )
    assert many[0].interactions.values == pytest.approx(expected(name), abs=1e-6)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "own step" not in name])
def test_a_csv_on_the_command_line(name, command, tmp_path):
    plain(name).assign(label=LABELS).to_csv(tmp_path / "people.csv", index=False)
    joblib.dump(family(name).model, tmp_path / "model.joblib")
    (tmp_path / "m.py").write_text("import joblib\ndef build(): return joblib.load('model.joblib')")
    asked = [] if "booster" in name else ["--target", 1, "--score", "probability"]
    rows = ["--table", "people.csv", "--label-column", "label", "--row", f"{ROW},0"]
    run = command("explain", "m.py:build", *rows, *asked, "--baseline", "mean", "--out", "out")
    assert run.status == 0, run.err
    found = cl.load(next((tmp_path / "out").glob("*.conceptlens")))[0]
    assert found.interactions.values == pytest.approx(expected(name), abs=1e-6)


@pytest.mark.parametrize("name", ["pipeline", "xgboost", "lightgbm, codes", "catboost"])
def test_a_bound_method_is_read_like_its_estimator(name):
    found = scores_of(family(name).model.predict_proba, plain(name).iloc[ROW], plain(name))
    assert found == pytest.approx(expected(name), abs=1e-6)


@pytest.mark.parametrize(
    ("form", "intervene"),
    [
        (lambda table: table, lambda rows, city: rows.assign(city=city)),
        (pl.from_pandas, lambda rows, city: rows.with_columns(city=pl.lit(city))),
    ],
    ids=["pandas", "polars"],
)
@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost"])
def test_causal_effect(name, form, intervene):
    model, table, _ = family(name)
    moved = [table.assign(city=city).astype(table.dtypes) for city in ("York", "Leeds")]
    before, after = (model.predict_proba(rows)[:, 1].mean() for rows in moved)
    effect = cl.causal_effect(
        model,
        form(plain(name)),
        intervene=intervene,
        values=["York", "Leeds"],
        target=1,
        progress=False,
    )
    assert effect.effect("intervention").item() == pytest.approx(after - before, abs=1e-6)


def test_a_study_puts_no_noise_on_codes(monkeypatch):
    model, table, _ = family("lightgbm, codes")
    seen, own = set(), lightgbm.Booster.predict

    def watched(booster, rows, **options):
        seen.update(rows["region"])
        return own(booster, rows, **options)

    monkeypatch.setattr(lightgbm.Booster, "predict", watched)
    rows = pl.from_pandas(table)
    cl.study(model, rows[:20], pl.Series(LABELS[:20]), reference=rows, draws=2, progress=False)
    assert seen == {2, 5, 9}


@pytest.mark.parametrize("name", ["pipeline", "histogram", "xgboost", "lightgbm, pipeline"])
def test_a_category_that_the_model_never_saw_gets_a_note(name):
    def notes(city):
        row = plain(name).iloc[[ROW]].assign(city=city)
        return cl.explain(family(name).model, row, reference=plain(name), progress=False).notes

    assert any("'Hull' in city" in note for note in notes("Hull"))
    assert not any("fitted" in note for note in notes("Bath"))


def test_what_a_booster_cannot_take_is_refused_by_column():
    with pytest.raises(cl.ConceptLensError, match="'city' has a missing value"):
        scores_of(family("catboost").model, PEOPLE.iloc[[ROW]].assign(city=None), PEOPLE)
    model, table, _ = family("xgboost, accents")
    some = plain("xgboost, accents")[table["city"] != "Åbo"]
    with pytest.raises(cl.ConceptLensError, match="not kept the categories of 'city'"):
        scores_of(model, some.iloc[[0]], some)


@pytest.mark.parametrize("make", [histogram, xgb, lgb, cat])
@pytest.mark.parametrize("form", ["frame", "series", "dictionary", "polars"])
def test_missing_values_in_nullable_columns(make, form):
    table = pd.DataFrame({"kids": PEOPLE["region"], "age": PEOPLE["net income"]}).convert_dtypes()
    table.loc[(LABELS == 1) & (table.index % 2 == 0), "kids"] = pd.NA
    model, _, call = fitted(make(), table)
    row = int(table["kids"].isna().argmax())
    scores = masked_scores(call, table.astype(float), row, table.mean())
    x = {
        "frame": table.iloc[[row]],
        "series": table.iloc[row],
        "dictionary": table.iloc[row].to_dict(),
        "polars": pl.from_pandas(table)[row],
    }[form]
    assert scores_of(model, x, table) == pytest.approx(scores, abs=1e-6)


def test_a_function_gets_truth_values_and_dates_in_their_own_types():
    table = pd.DataFrame(
        {
            "owns": pd.array([None, True, True, False], dtype="boolean"),
            "retired": [True, False, False, False],
            "joined": pd.to_datetime(["2024-03-01", "2020-01-01", "2020-01-01", None]),
        }
    )

    def score(rows):
        assert rows.dtypes.equals(table.dtypes)
        return 10.0 * rows["owns"].isna() + 100 * rows["retired"] + rows["joined"].dt.year

    for x in (table.iloc[[0]], table.iloc[0], table.iloc[0].to_dict()):
        e = cl.explain(score, x, reference=table, progress=False)
        # The reference rows with gaps are left out, since one of them has no score.
        assert e.shapley() == pytest.approx([10, 100, 4])


def test_a_function_and_a_pipeline_get_polars_if_it_was_given():
    table = pl.DataFrame({"a": [1.0, 2.0, 6.0], "b": [10, 20, 60]})
    step = FunctionTransformer(lambda rows: rows.select(pl.col("a") + 2 * pl.col("b")))
    pipeline = make_pipeline(step, LinearRegression()).fit(table, [21, 42, 126])
    for model in (step.func, pipeline):
        assert cl.explain(model, table[0], reference=table).shapley() == pytest.approx([-2, -40])
        assert cl.explain_many(model, table, reference=table)[2].shapley() == pytest.approx([3, 60])


COUNTS = rng.poisson(0.8, (300, 3)) * rng.choice([-1.0, 1.0], (300, 3))


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csr_array])
@pytest.mark.parametrize("baseline", ["mean", "zero"])
@pytest.mark.parametrize("make", [LogisticRegression, xgb, lgb, cat])
def test_a_model_of_sparse_rows(make, baseline, form):
    matrix = form(COUNTS)
    model = make().fit(sparse.csr_matrix(COUNTS), (COUNTS[:, 0] == 0) ^ (COUNTS[:, 1] > 0))
    table = pd.DataFrame(COUNTS)
    row = int(np.argmax((COUNTS[:, 0] == 0) & COUNTS[:, 1:].all(axis=1)))

    def call(rows):
        return model.predict_proba(sparse.csr_matrix(rows.to_numpy()))[0, 1]

    scores = masked_scores(call, table, row, table.mean() * (baseline == "mean"))
    options = {"baseline": baseline, "target": 1, "score": "probability"}
    for x in (matrix[row], COUNTS[row]):
        assert scores_of(model, x, matrix, **options) == pytest.approx(scores, abs=1e-6)
    for inputs in (matrix[[row, 0]], COUNTS[[row, 0]]):
        many = cl.explain_many(model, inputs, reference=matrix, progress=False, **options)
        assert many[0].interactions.values == pytest.approx(scores, abs=1e-6)


def test_the_zeros_of_a_wide_sparse_row_are_one_player():
    matrix = sparse.random_array((40, 20_000), density=3e-4, format="csr", rng=rng)
    model = LinearRegression().fit(matrix, rng.normal(size=40))
    row = matrix[[0]].toarray()[0]
    effects = model.coef_ * (row - matrix.mean(axis=0))
    e = cl.explain(model, matrix[[0]], reference=matrix, progress=False)
    assert e.players == ("the zeros", *(f"x{k}" for k in np.flatnonzero(row)))
    assert e.shapley() == pytest.approx([effects[row == 0].sum(), *effects[row != 0]])


def test_columns_in_two_orders_are_refused_if_the_model_reads_them_by_position():
    table = pd.DataFrame({"a": [1.0, 2.0, 6.0], "b": [10.0, 20.0, 60.0]})
    named = LinearRegression().fit(table, table["a"] + table["b"])
    asked = {"x": table.iloc[0, ::-1], "reference": table, "progress": False}
    for model in (torch.nn.Linear(2, 1), lambda rows: rows.to_numpy() @ [1, 2]):
        with pytest.raises(cl.ConceptLensError, match="different orders"):
            cl.explain(model, **asked)
    for model in (named, lambda rows: rows["a"] + rows["b"]):
        found = cl.explain(model, **asked)
        assert found.prediction == pytest.approx(11)
        assert not any("orders" in note for note in found.notes)
