import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from tests.literal import all_coalitions, as_terms

X = torch.tensor([1.0, -2.0, 0.5, 3.0])


@pytest.fixture
def model():
    with seeded_torch(0):
        return nn.Sequential(
            nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.5), nn.Linear(16, 3)
        ).eval()


class Wrapped(nn.Module):
    def __init__(self, model, wrap):
        super().__init__()
        self.model, self.wrap = model, wrap

    def forward(self, x):
        return self.wrap(self.model(x))


def values(model, x=X, **options):
    return cl.explain(model, x, **{"baseline": 0.0, **options}).interactions.values


def test_a_planted_function_is_recovered():
    def model(x):
        return 1 + 2 * x[:, 0] * x[:, 1] - 3 * np.maximum(x[:, 2], x[:, 3])

    e = cl.explain(model, np.ones(5), baseline=0, players=list("abcde"))
    assert [(c.name, c.effect) for c in e.concepts] == [
        ("c OR d", pytest.approx(-3)),
        ("a AND b", pytest.approx(2)),
    ]
    assert (e.intercept, e.prediction, e.evaluations) == (1, 0, 32)
    assert e.fidelity == pytest.approx(1)


@pytest.mark.parametrize("score", ["log_odds", "logit", "probability", "log_probability"])
def test_values_equal_a_plain_loop(model, score):
    baseline = torch.tensor([0.1, 0.2, 0.3, 0.4])
    logits = model(torch.where(torch.tensor(all_coalitions(4)), X, baseline)).detach().double()
    p = logits.softmax(dim=1)[:, 2]
    expected = {
        "log_odds": p.logit(),
        "logit": logits[:, 2],
        "probability": p,
        "log_probability": p.log(),
    }[score]
    found = values(model, baseline=baseline, target=2, score=score, batch_size=3)
    assert found == pytest.approx(expected.numpy(), abs=1e-5)


def test_the_predicted_class_is_recorded_and_fidelity_is_r2(model):
    e = cl.explain(model, X, baseline=0.0, max_concepts=3)
    assert e.target == model(X[None]).argmax()
    assert e.intercept + sum(c.effect for c in e.concepts) == pytest.approx(e.prediction)
    truth = e.interactions.values
    error = truth - e.predict(all_coalitions(4))
    assert e.fidelity == pytest.approx(1 - np.mean(error**2) / truth.var())


def test_log_odds_survive_a_confident_model():
    found = values(lambda x: torch.stack([200 * x[:, 0], -200 * x[:, 0]], dim=1))
    assert found[1] == 400


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (y, y.sum()),
        lambda y: {"features": y * 2, "logits": y},
        lambda y: y.softmax(dim=1),
        lambda y: y.log_softmax(dim=1),
        lambda y: y[:, :, None, None],
    ],
)
def test_forms_of_output(model, wrap):
    assert values(Wrapped(model, wrap)) == pytest.approx(values(model), abs=1e-5)


def test_a_model_in_training_mode_is_left_as_it_was(model):
    expected = values(model)
    model.train()[1].eval()
    model[0].weight.requires_grad_(False)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert values(model) == pytest.approx(expected)
    assert [m.training for m in model] == [True, False, True, True, True]
    assert [p.requires_grad for p in model[0].parameters()] == [False, True]
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(random_state, torch.get_rng_state())


def test_data_follows_the_models_dtype(model):
    expected = values(model)
    assert values(model, X.double().numpy()) == pytest.approx(expected, abs=1e-5)
    assert values(model.double()) == pytest.approx(expected, abs=1e-5)


def test_every_pass_gets_all_arguments():
    class Two(nn.Module):
        def forward(self, a, b):
            return a[:, 0] * b[:, 1]

    a, b = torch.tensor([2.0, 1.0]), torch.tensor([1.0, 3.0])
    both = cl.explain(Two(), (a, b), baseline=(0.0, 0.0))
    assert as_terms(both.concepts) == pytest.approx({("and", (0, 3)): 6})
    one = cl.explain(Two(), {"b": b, "a": a}, baseline={"a": 0.0})
    assert as_terms(one.concepts) == pytest.approx({("and", (0,)): 6})
    assert "b" in one.notes[0]


def test_a_segmenter_needs_and_takes_a_callable_score():
    def segmenter(x):
        return {"out": torch.cat([x, -x], dim=1)}

    image = torch.ones(1, 6, 8)
    with pytest.raises(cl.ConceptLensError, match="score="):
        cl.explain(segmenter, image, baseline=0.0)
    e = cl.explain(segmenter, image, baseline=0.0, score=lambda y: y["out"][:, 0, 0].sum(dim=1))
    assert as_terms(e.concepts) == pytest.approx({("and", (k,)): 2 for k in range(4)})


def test_players_at_their_baseline_cost_nothing(model):
    rows = []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    e = cl.explain(model, X, baseline=torch.tensor([0.0, -2.0, 0.0, 3.0]))
    assert e.evaluations == 4 and rows == [1, 1, 2, 1, 1]  # The ends, a batch, and its check.
    assert e.interactions[0, 1] == 0
    assert e.interactions[0, 2] != 0


def test_the_batch_is_halved_when_memory_runs_out(model):
    def small(x):
        if len(x) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return model(x)

    assert values(small) == pytest.approx(values(model), abs=1e-5)


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    job = rng.choice(["cook", "pilot"], 300, p=[0.7, 0.3])
    frame = pd.DataFrame({"age": rng.integers(20, 60, 300), "job": job, "pay": rng.random(300)})
    return frame, np.where((frame.age > 35) & (frame.job == "pilot"), "yes", "no")


def pipeline(last):
    encode = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    return make_pipeline(encode, last)


@pytest.mark.parametrize("form", [dict, pd.Series, lambda row: pd.DataFrame([row])])
def test_a_logistic_regression_has_its_own_coefficients_as_concepts(people, form):
    frame, labels = people
    model = pipeline(LogisticRegression(max_iter=500)).fit(frame, labels)
    row = form({"Pay": 0.9, "age": 55, "job": "pilot"})
    e = cl.explain(model, row, reference=frame, target="yes")
    cook, pilot, age, pay = model[-1].coef_[0]
    assert {c.name: c.effect for c in e.concepts} == pytest.approx(
        {
            "age": age * (55 - frame.age.mean()),
            "job": (pilot - cook) * (frame.job == "cook").mean(),
            "pay": pay * (0.9 - frame.pay.mean()),
        }
    )
    assert e.view.values[1] == "pilot"


def test_a_forest_that_is_certain_is_explained_by_probability(people):
    frame, labels = people
    model = pipeline(RandomForestClassifier(10, random_state=0)).fit(frame, labels)
    row = frame[labels == "yes"].iloc[[0]]
    e = cl.explain(model, row, reference=frame, baseline="mode")
    assert (e.score, e.prediction) == ("probability", model.predict_proba(row)[0, 1])
    with pytest.raises(cl.ConceptLensError, match="exactly 0 or 1"):
        cl.explain(model, row, reference=frame, baseline="mode", score="log_odds")


def test_groups_of_columns_and_a_regressor(people):
    frame = people[0][["age", "pay"]].assign(other=np.arange(300.0))
    model = LinearRegression().fit(frame, 2 * frame.age + 3 * frame.pay + frame.other)
    e = cl.explain(model, frame.iloc[5], baseline=0, players={"work": ["age", "pay"]})
    assert {c.name: c.effect for c in e.concepts} == pytest.approx(
        {"work": 2 * frame.age[5] + 3 * frame.pay[5], "other": 5}
    )


def test_categories_keep_their_type(people):
    frame = people[0].astype({"job": "category"})
    e = cl.explain(lambda f: f.job.cat.codes, frame[frame.job == "pilot"].iloc[0], reference=frame)
    assert [(c.name, c.effect) for c in e.concepts] == [
        ("job", pytest.approx((frame.job == "cook").mean()))
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.tensor([1.0, torch.nan, 0, 0])}, r"NaN or infinity in the input.*\(1,\)"),
        ({"model": lambda x: x[:, 0] / x[:, 1]}, "output contains NaN"),
        ({"target": 3}, "no class 3"),
        ({"target": "zebra"}, "no class 'zebra'"),
        ({"baseline": torch.zeros(3)}, "baseline has shape"),
        ({"baseline": cl.Tau(1.0)}, "reference="),
        ({"baseline": "meen"}, "'mean'"),
        ({"baseline": "blur"}, "cannot be blurred"),
        ({"score": "logodds"}, "'log_odds'"),
        ({"players": cl.Patches(2)}, "image"),
        ({"players": ["a"]}, "1 names for 4"),
        ({"x": torch.ones(5)}, "model failed"),
        ({"x": torch.ones(1, 3, 8, 8)}, "batch axis"),
        ({"x": torch.ones(40), "method": "exact", "model": pytest.fail}, "2\\^40.*sample"),
        ({"max_concepts": 0}, "max_concepts"),
        ({"model": 3}, "model"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.explain(**{"model": model, "x": X, "baseline": 0.0, **options})


def test_a_regressors_outputs_and_a_sigmoids_are_not_logits(model):
    data = np.random.default_rng(0).normal(size=(20, 4))
    regressor = LinearRegression().fit(data, data[:, :2] * 50)
    e = cl.explain(regressor, data[0], reference=(data, data), target=1)
    assert e.prediction == pytest.approx(50 * data[0, 1])
    labels = nn.Sequential(model, nn.Sigmoid())
    assert values(labels, target=1) == pytest.approx(
        values(model, target=1, score="logit"), abs=1e-5
    )


def test_an_estimators_own_labels_columns_and_margin(people):
    frame = people[0][["age", "pay"]]
    model = LogisticRegression().fit(frame, np.where(frame.age * frame.pay > 20, 1.0, 2.0))
    e = cl.explain(model, frame.values[0], reference=frame[["pay", "age"]], target=1, score="logit")
    assert (e.players, e.target) == (("age", "pay"), 0)
    assert e.intercept == pytest.approx(-model.decision_function(frame).mean())


def test_integers_follow_the_model(model):
    assert values(model, np.arange(1, 5)) == pytest.approx(values(model, torch.arange(1.0, 5)))
    bag = nn.EmbeddingBag.from_pretrained(torch.arange(5.0)[:, None], mode="sum")
    assert values(bag, [1, 4], baseline=0) == pytest.approx([0, 1, 4, 5])


def test_an_overridden_train_is_respected_and_randomness_is_noted(model):
    class Scaled(nn.Module):
        scale = 5

        def train(self, mode=True):
            self.scale = 5 if mode else 1
            return super().train(mode)

        def forward(self, x):
            return self.scale * x[:, 0]

    scaled = Scaled()
    assert values(scaled)[1] == values(scaled.forward)[1] == 1
    assert scaled.scale == 5
    model.train()
    assert values(lambda x: model(x)) == pytest.approx(values(model), abs=1e-6)
    dropping = nn.Sequential(nn.Linear(4, 64), nn.Dropout(), nn.Linear(64, 2))
    assert "random" in cl.explain(lambda x: dropping.train()(x), X, baseline=0.0).notes[0]


def test_a_notebook_shows_the_finding_and_its_notes_as_text():
    e = cl.explain(lambda x: x[:, 0], np.ones(2), players=["<b>$a$", "b"])
    shown = e._repr_html_()
    assert shown.count("&lt;b&gt;$a$") == 3 and "<b>" not in shown and "mathjax_ignore" in shown
    assert "set to zero" in shown and "Note: With no reference" in repr(e)


def test_players_at_their_baseline_take_no_room_in_a_result(tmp_path):
    x = np.zeros(20)
    x[[2, 7, 19]] = 2, 3, 5
    e = cl.explain(lambda x: x[:, 2] * x[:, 19] + x[:, 7] + 1, x, baseline=0)
    assert cl.save(e, tmp_path / "result").stat().st_size < 10_000
    dividends = cl.load(tmp_path / "result").interactions.dividends
    found = {int(mask): dividends[mask] for mask in np.flatnonzero(dividends)}
    assert found == {0: 1, 1 << 7: 3, 1 << 2 | 1 << 19: 10}
    assert e.shapley().tolist() == e.interactions.shapley().tolist()


def test_indices_stay_exact_when_typical_values_take_the_players_past_25():
    x = np.zeros(30)
    x[1:12:2] = np.arange(1, 7) / 3
    wide, narrow = (
        cl.explain(lambda b: np.sin(2 * b.sum(axis=1)), each, baseline=0, max_concepts=2)
        for each in (x, x[1:12:2])
    )
    assert wide.banzhaf()[1:12:2] == pytest.approx(narrow.banzhaf())
    assert wide.index("FSII")[3, 11] == pytest.approx(narrow.index("FSII")[1, 5])
