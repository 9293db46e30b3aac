import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier

import conceptlens as cl
from conceptlens.interactions.single.options import Options
from conceptlens.network.network import Network

AVERAGE = {"baseline": "average"}


def people(count):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "gain": np.where(rng.random(count) < 0.15, rng.integers(5000, 9000, count), 0),
            "age": rng.normal(40, 10, count),
            "job": pd.Categorical(rng.choice(["cook", "pilot", "nurse"], count)),
            "city": rng.choice(["Oban", "Ayr"], count),
            "owner": rng.random(count) < 0.5,
        }
    )


def income(rows):
    is_pilot, age = rows["job"] == "pilot", rows["age"].fillna(18)
    return np.tanh(rows["gain"] / 4000 + is_pilot * age / 40) - rows["owner"] * (rows.city == "Ayr")


def transcription(score, row, reference):
    """The mean score of each coalition, by bitmask."""
    values = []
    for present in itertools.product([False, True], repeat=row.shape[1]):
        mixed = reference.copy()
        for name in itertools.compress(row, present[::-1]):
            mixed.loc[:, name] = row[name].item()
        values.append(np.mean(score(mixed)))
    return values


@pytest.mark.parametrize("pairs", [2**20, 100])
def test_mixed_columns_follow_the_definition(pairs, monkeypatch):
    monkeypatch.setattr("conceptlens.interactions.game.averaged_game._PAIRS_AT_ONCE", pairs)
    table, seen = people(41), []
    table.loc[[3, 7], "age"] = np.nan

    def model(rows):
        assert rows.dtypes.equals(table.dtypes)
        seen.append(len(rows))
        return income(rows)

    for x in (table.iloc[[0]], table.iloc[0]):
        seen.clear()
        e = cl.explain(model, x, reference=table[1:], **AVERAGE)
        expected = transcription(income, table[:1], table[1:])
        np.testing.assert_allclose(e.interactions.values, expected, atol=1e-12)
    assert (e.evaluations, e.baseline) == (32 * 40, "average over 40 reference rows")
    assert sum(seen) < e.evaluations / 2 and "no value in “age”" in e.notes[0]
    assert e.view.baselines[0] == f"mean {table.gain[1:].mean():.4g}"
    assert e.view.worded(0, "gain") == f"gain = {table.gain[0]}"


def test_shapley_values_are_those_of_shap():
    shap = pytest.importorskip("shap")
    table = people(300)
    labels = income(table) > 0.2
    numbers = table.assign(job=table.job.cat.codes, city=table.city == "Ayr").to_numpy(float)
    model = GradientBoostingClassifier(n_estimators=20, random_state=0).fit(numbers, labels)
    rows, reference = numbers[:3], numbers[150:]
    masker = shap.maskers.Independent(reference, max_samples=150)
    theirs = shap.TreeExplainer(model, masker, feature_perturbation="interventional")(rows)
    ours = cl.explain_many(model, rows, reference=reference, target=1, **AVERAGE)
    np.testing.assert_allclose([e.shapley() for e in ours], theirs.values, atol=1e-6)
    np.testing.assert_allclose([e.intercept for e in ours], theirs.base_values, atol=1e-6)


def test_an_estimator_keeps_its_categories_and_groups_move_together():
    table = people(200).drop(columns="city")
    model = HistGradientBoostingClassifier(max_iter=5, categorical_features="from_dtype")
    model.fit(table, table.job == "pilot")
    options = {"reference": table[:30], "target": 1, "players": {"rest": ["gain", "age", "owner"]}}
    e = cl.explain(model, table.iloc[40], **options, **AVERAGE)
    values = transcription(model.decision_function, table[40:41], table[:30])
    np.testing.assert_allclose(e.interactions.values, np.take(values, [0, 11, 4, 15]), atol=1e-9)


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_a_module_on_vectors(form):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    data = torch.randn(12, 3)
    data[:, 1] = 1

    def log_odds(rows):
        return model(torch.tensor(rows.to_numpy())).diff().detach().numpy()

    e = cl.explain(model, form(data[0]), reference=form(data[1:]), target=1, **AVERAGE)
    table = pd.DataFrame(data.numpy())
    expected = transcription(log_odds, table[:1], table[1:])
    np.testing.assert_allclose(e.interactions.values, expected, atol=1e-6)
    assert e.inert == (1,)


def test_sampled_masks_and_their_progress():
    rng, steps = np.random.default_rng(0), []
    x, *reference = rng.normal(size=(8, 20))
    reference, network = np.array(reference), Network(lambda z: 3 * z[:, 0] * z[:, 1] + z[:, 5])
    options = Options(reference=reference, budget=400, **AVERAGE)
    e = options.answer(options.game(network, options.masker(network, x), steps.append))
    mixed = np.where(e.sampling.coalitions[:, None], x, reference)
    expected = (3 * mixed[..., 0] * mixed[..., 1] + mixed[..., 5]).mean(axis=1)
    np.testing.assert_allclose(e.sampling.values, expected, atol=1e-12)
    assert 7 * sum(steps) == 7 * len(expected) == e.evaluations


@pytest.mark.parametrize("certain", [(1, 0), (0, 0), (1, 1)])
def test_one_certain_row_turns_the_mean_into_one_of_probabilities(certain):
    def chance(rows):
        rows = np.asarray(rows)
        return np.where((rows == certain).all(axis=1), 1, 0.1 + rows @ [0.2, 0.05])

    model = cl.ModelBundle(
        model=lambda z: np.column_stack([1 - chance(z), chance(z)]),
        name="",
        outputs="probabilities",
    )
    table = pd.DataFrame([[1.0, 1], [0, 0], [2, 3]])
    e = cl.explain(model, np.ones(2), reference=table[1:].to_numpy(), target=1, **AVERAGE)
    assert e.score == "probability" and "exactly 0 or 1" in e.notes[0]
    np.testing.assert_allclose(e.interactions.values, transcription(chance, table[:1], table[1:]))


def test_a_large_reference_is_drawn_from_and_says_so():
    table = people(1001)
    whole = cl.explain(income, table[:1], reference=table[1:], **AVERAGE)
    assert whole.intercept == pytest.approx(income(table[1:]).mean()) and not whole.notes
    drawn = cl.explain(income, table[:1], reference=table, **AVERAGE)
    assert "100 of 1,001" in drawn.baseline and "100 rows drawn" in drawn.notes[0]
    many = cl.explain_many(income, table[:2], reference=table, **AVERAGE)
    assert (many[0].concepts, many.notes) == (drawn.concepts, drawn.notes)
    compared = cl.compare_baselines(
        income, table[:1], reference=table, baselines=["mode", "average"]
    )
    assert compared.baselines[1] == drawn.baseline


@pytest.mark.parametrize(
    ("x", "reference", "message"),
    [
        (np.ones(3), None, "needs rows"),
        (np.ones(3), np.ones((4, 2)), "has shape"),
        (people(1), people(0), "no rows"),
        ("a text", ["another"], "does not apply to text"),
        (np.ones((3, 8, 8)), np.ones((2, 3, 8, 8)), "for a row of a table"),
        ((np.ones(2), np.ones(2)), (np.ones((3, 2)), np.ones((3, 2))), "several arguments"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(x, reference, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.explain(lambda *_: pytest.fail("The model ran."), x, reference=reference, **AVERAGE)


def test_a_study_refuses_it():
    with pytest.raises(cl.ConceptLensError, match="one fixed baseline"):
        cl.study(torch.nn.Linear(2, 2), torch.eye(2), [0, 1], **AVERAGE)


def test_a_mean_that_hardly_occurs_is_named():
    table = people(200)
    (note,) = cl.explain(income, table[:1], reference=table, baseline="mean").notes
    assert "“gain” (" in note and "“age”" not in note and 'baseline="average"' in note
    assert (
        cl.explain_many(income, table[:2], reference=table[table.columns[::-1]], baseline="mean")[
            1
        ].notes[-1]
        == note
    )
    assert not cl.explain(income, table[:1], reference=table, baseline="mode").notes
    array = table[["age", "gain"]].to_numpy()
    for call, x in ((cl.explain, array[0]), (cl.explain_many, array[:2])):
        (note,) = call(
            lambda z: z[:, 0], x, reference=array, players=["a", "g"], baseline="mean"
        ).notes
        assert "“g” (" in note and "“a”" not in note


def test_repeated_values_keep_more_columns_exact():
    x, *reference = np.random.default_rng(0).integers(2, size=(6, 13))
    options = {"reference": np.array(reference), **AVERAGE}
    x[:] = 1 - np.median(reference, axis=0)
    e = cl.explain(lambda z: z[:, 0] * 1.0, x, **options)
    assert (e.method, e.evaluations) == ("exact", 5 * 2**13)


def test_a_row_with_a_reference_is_averaged_by_default():
    table = people(41)
    truth = transcription(income, table[:1], table[1:])
    np.testing.assert_allclose(
        cl.explain(income, table[:1], reference=table[1:]).interactions.values, truth, atol=1e-12
    )
    vectors = np.array([[0.0, 1], [0, 1], [9, 1]])
    assert (
        cl.explain(lambda z: 1.0 * (z[:, 0] > 1), vectors[0], reference=vectors).intercept == 1 / 3
    )


def bilinear(z):
    return 3 * z[:, 0] * z[:, 1] + 2 * z[:, 2] + 0.1 * z[:, 3:].sum(axis=1)


@pytest.fixture(scope="module")
def walked():
    """Rows of 16 columns against 100 others: too many passes to run every mask on all."""
    rng, seen = np.random.default_rng(0), []
    rows, reference = 2 + rng.random((12, 16)), rng.normal(size=(100, 16))

    def model(z):
        seen.append(len(z))
        return bilinear(z) + np.tanh(z[:, 4] * z[:, 5] * z[:, 6])

    return rows, reference, cl.explain_many(model, rows, reference=reference), sum(seen)


def test_masks_and_reference_rows_are_sampled_together(walked):
    rows, reference, many, passes = walked
    assert passes < 12 * 10_000 and all(each.fit is None for each in many)

    def model(z):
        return bilinear(z) + np.tanh(z[:, 4] * z[:, 5] * z[:, 6])

    exact = cl.explain(
        model, rows[0], reference=reference[:, :], method="exact", players={"rest": range(7, 16)}
    )
    e = many[0]
    errors = np.abs(e.shapley()[:7] - exact.shapley()[1:])
    assert (errors <= 4 * e.sampling.shapley_errors[:7] + 1e-9).all()
    assert errors[:4].max() < 1e-9  # Players in no interaction of over two are exact.
    assert e.shapley().sum() == pytest.approx(e.prediction - e.intercept)
    assert e.fidelity > 0.99 and e.brief().concepts[0].indices == (0, 1)
    tested = e.sampling.coalitions[e.sampling.held_out]
    truth = [model(np.where(mask, rows[0], reference)).mean() for mask in tested]
    np.testing.assert_allclose(e.sampling.values[e.sampling.held_out], truth)


def test_the_overview_of_sampled_rows_names_true_pairs_only(walked, tmp_path):
    rows, reference, many, _ = walked
    again = cl.load(cl.save(many, tmp_path / "many"))
    pairs = again.to_frame().query("order > 1")
    assert pairs["concept"].tolist() == ["x0 AND x1"]
    truth = 3 * ((rows[:, None, :2] - reference[:, :2]).prod(axis=2)).mean()
    assert pairs["effect"].item() == pytest.approx(truth, rel=0.05)
