import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import conceptlens as cl


def assert_same(many, alone):
    for ours, theirs in zip(many, alone, strict=True):
        same = ("target", "score", "baseline", "evaluations", "players", "notes")
        assert [getattr(ours, name) for name in same] == [getattr(theirs, name) for name in same]
        np.testing.assert_allclose(ours.interactions.values, theirs.interactions.values, atol=1e-9)


def test_two_classes_are_pooled_whatever_was_predicted(tmp_path):
    def model(texts):
        return np.array([[0, 3 * ("fun" in t.lower()) - 5 * ("dull" in t) + 0.5] for t in texts])

    (tmp_path / "texts.txt").write_text("Fun film\nfun but dull\ndull\na film\n")
    cl.save(cl.explain_many(model, tmp_path / "texts.txt"), tmp_path / "result")
    many = cl.load(tmp_path / "result")
    assert [each.target for each in many] == [1, 0, 0, 1]
    frame = many.to_frame().set_index("concept")
    assert frame["effect"].to_dict() == pytest.approx({"fun": 3, "dull": -5})
    assert frame["favours"].to_dict() == {"fun": "class 1", "dull": "class 0"}
    assert frame[["found", "possible", "consistency"]].to_numpy().tolist() == [[2, 2, 1]] * 2


def test_order_and_repeats_do_not_hide_a_concept():
    def model(texts):
        return [float(t.count("not") * t.count("bad")) for t in texts]

    frame = cl.explain_many(model, ["not bad", "bad not", "not not bad", "not"]).to_frame()
    assert frame[["concept", "found", "possible"]].to_numpy().tolist() == [["not AND bad", 3, 3]]
    frame = cl.explain_many(lambda ts: [1.0 * ("a" in t) for t in ts], ["a b a", "a"]).to_frame()
    assert frame[["concept", "found", "possible"]].to_numpy().tolist() == [["a", 2, 2]]


def test_three_classes_are_kept_apart_and_inert_players_are_not_counted():
    inputs = np.array([[2.0, 1, 0], [2, 0, 0], [1, 2, 0]])
    frame = cl.explain_many(lambda x: x, inputs, baseline="zero", score="logit").to_frame()
    found = frame[["concept", "favours", "found", "possible"]].to_numpy().tolist()
    assert found == [["x0", "class 0", 2, 2], ["x1", "class 1", 1, 1]]


@pytest.mark.parametrize("baseline", ["mean", "mode", cl.Tau(0.5)])
@pytest.mark.parametrize("score", [None, lambda output: output[:, 1] ** 2])
def test_small_games_share_a_batch_and_equal_explain(baseline, score):
    generator, calls = torch.Generator().manual_seed(0), []
    weights, inputs = torch.randn(2, 10, 4, generator=generator, dtype=torch.float64)

    def model(x):
        calls.append(len(x))
        return x.tanh() @ weights.T

    options = {"baseline": baseline, "score": score, "batch_size": 80}
    many = cl.explain_many(model, inputs, reference=iter(inputs + 1), **options)
    assert calls == [4, 1, 1, 80, 1, 1, 1, 1, 80]  # Two packs, and the checks around them.
    assert_same(many, [cl.explain(model, x, reference=inputs + 1, **options) for x in inputs])


@pytest.mark.parametrize("baseline", [None, "mode", cl.Tau(0.5)])
def test_rows_equal_explain(baseline):
    table = pd.DataFrame({"age": [20, 61, 30, 30], "job": ["cook", "pilot", "cook", "nurse"]})

    def model(rows):
        return rows["age"] * (1 + (rows["job"] == "pilot"))

    options = {"reference": table, "baseline": baseline}
    alone = [cl.explain(model, table.iloc[[k]], **options) for k in range(4)]
    assert_same(cl.explain_many(model, table, **options), alone)


def test_one_saturated_input_puts_all_on_one_scale():
    def model(x):
        return np.column_stack([0.75 - x[:, 0], 0.25 + x[:, 0]])

    many = cl.explain_many(model, np.array([[0.75], [0.5]]), baseline="zero")
    assert [each.score for each in many] == ["probability"] * 2
    assert many.to_frame()["effect"].tolist() == pytest.approx([0.625])


def test_bad_inputs_are_named_before_the_model_runs():
    inputs = np.array([[1, 2], [np.nan, 1], [3, 4], [1, np.inf]])
    with pytest.raises(cl.ConceptLensError, match=r"2 of 4 inputs.*input 1.*NaN.*input 3"):
        cl.explain_many(lambda x: pytest.fail("the model ran"), inputs, baseline="zero")
    for inputs in ([], "one sentence", 3, {"a": 1}):
        with pytest.raises(cl.ConceptLensError, match="Give"):
            cl.explain_many(len, inputs)


def test_an_input_that_the_model_refuses_is_named():
    def model(texts):
        return [1 / ("odd" not in text) for text in texts]

    many = cl.explain_many(model, ["an odd one", "fine"])
    assert many.names == ("fine",) and many.failed[0][:2] == (0, "an odd one")
    with pytest.raises(cl.ConceptLensError, match=r"“an odd one”.*ZeroDivisionError"):
        cl.explain_many(model, ["an odd one", "odd too"])


def test_a_folder_gets_a_grid_and_superpixels_a_warning(tmp_path):
    for k in range(2):
        picture = Image.new("RGB", (48, 48))
        picture.paste((255, 0, 0), (0, 0, 12 + 20 * k, 16 + 9 * k))
        picture.save(tmp_path / f"{k}.png")

    def redness(images):
        return images[:, 0, :8, :8].mean(dim=(1, 2))

    model = cl.ModelBundle(model=redness, name="redness", normalisation=(0, 1))
    many = cl.explain_many(model, tmp_path, budget=200)
    assert (many.to_frame().loc[0, ["concept", "found"]].tolist(), many.notes) == (
        ["cell 0", 2],
        (),
    )
    assert "means nothing" in cl.explain_many(model, tmp_path, players="superpixels:3").notes[0]


def test_a_table_says_which_values_act_and_which_cannot_show():
    people = pd.DataFrame({"sex": list("FFFMMMMM"), "age": [20.0, 20, 20, 20, 20, 20, 20, 60]})

    def model(rows):
        return 0.01 * rows["age"] - 2 * (rows["sex"] == "F")

    found = cl.explain_many(model, people[:7], reference=people, baseline="mean")
    assert found.to_frame()[["concept", "when"]].values.tolist() == [["sex", "F"], ["age", "low"]]
    assert "“F” favours “lower score” more than “M” does (baseline M)" in found.summary()
    assert found[3].inert == (0,) and "even if the model uses it: “sex”" in repr(found[3])
    # Alone in the brief, the column also carries the −0.05 of age.
    assert ["sex", "-2.050", "F", "M"] in [line.split() for line in repr(found[0]).splitlines()]


def test_pictures_that_are_masked_in_groups_get_the_same_answers(monkeypatch):
    pictures = torch.from_numpy(np.random.default_rng(0).random((7, 3, 8, 8)))

    def model(batch):
        return batch.amax(dim=(1, 2, 3)) * batch[:, 0, 0, 0]

    monkeypatch.setattr("conceptlens.interactions.many.preflight._VALUES_IN_MEMORY", 3 * 3 * 8 * 8)
    found = cl.explain_many(model, pictures, players=cl.Patches(2))
    alone = [cl.explain(model, x, players=cl.Patches(2)) for x in pictures]
    assert [each.concepts for each in found] == [each.concepts for each in alone]


def test_sizes_past_the_limits_are_refused_before_the_model_runs():
    def model(batch):
        pytest.fail("The model ran.")

    pictures = [torch.rand(3, 1000, 1000)] * 1000
    with pytest.raises(cl.ConceptLensError, match=r"9\.0 GB.*at most 444 at a time"):
        cl.explain_many(model, pictures, players=cl.Patches(2), baseline=0)
    with pytest.raises(cl.ConceptLensError, match="at most 1,000,000"):
        cl.explain(model, np.ones(100), budget=10**9)
    with pytest.raises(cl.ConceptLensError, match="limit is 5,000"):
        cl.explain(model, np.ones(5001))
