"""Inputs on which a plausible reading would be wrong: each gets the right one, or a refusal."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.network.tasks.placed import TokenLabels
from conceptlens.network.tokens import Prompt

ASKED = {"baseline": 0, "progress": False}


def test_a_module_inside_a_function_is_evaluated_and_left_as_it_was():
    with seeded_torch(0):
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    before = {name: each.clone() for name, each in net.state_dict().items()}
    found = cl.explain(lambda x: net(x), torch.ones(4), **ASKED)
    assert net.training and net[2].training and not found.notes
    assert all(before[name].equal(each) for name, each in net.state_dict().items())
    assert found.prediction == pytest.approx(net.eval()(torch.ones(1, 4)).item(), abs=1e-6)


def test_a_function_may_turn_dropout_on_itself():
    dropout = nn.Dropout()
    found = cl.explain(lambda x: dropout.train()(x.repeat(1, 99)).sum(1), torch.rand(4), **ASKED)
    assert any("is random" in note for note in found.notes)


def test_rounded_probabilities_are_not_taken_for_logits():
    def service(x):
        first = 0.3333 + 0.1889 * x.sum(1)
        return np.column_stack([first, (1 - first) / 2, (1 - first) / 2]).round(3)

    found = cl.explain(service, np.ones(3), **ASKED)
    assert found.prediction == pytest.approx(np.log(0.9 / 0.1))


def test_sigmoids_that_cannot_be_seen_are_not_taken_for_logits():
    def labels(x):
        return expit(x[:, :2] * 3)

    with pytest.raises(cl.ConceptLensError, match="multi_label_probabilities"):
        cl.explain(labels, np.ones(3), **ASKED)
    stated = cl.ModelBundle(model=labels, name="tags", outputs="multi_label_probabilities")
    assert cl.explain(stated, np.ones(3), **ASKED).prediction == pytest.approx(3)
    # These lie in [0, 1] at both ends, and outside it in between.
    logits = cl.explain(lambda x: np.diff(x) + np.array([0.5, 0.25]), np.ones(3), **ASKED)
    assert logits.prediction == 0.25


def test_class_zero_of_one_output_is_never_class_one():
    asked = {"x": np.ones(2), "target": 0, "score": "probability", **ASKED}
    with pytest.raises(cl.ConceptLensError, match="that output or class 0"):
        cl.explain(lambda x: x.sum(1), **asked)
    named = cl.ModelBundle(model=lambda x: x.sum(1), name="sum", class_names=("no", "yes"))
    found = cl.explain(named, **asked)
    assert (found.target_name, found.prediction) == ("no", pytest.approx(expit(-2)))


@pytest.mark.parametrize("shape", [(20, 6), (6, 6), (3, 6)])
@pytest.mark.parametrize("players", [None, cl.Windows()])
def test_the_first_layer_says_which_axis_is_time(shape, players):
    model = nn.Sequential(nn.Conv1d(shape[0], 1, 6), nn.Flatten())
    found = cl.explain(model, torch.ones(shape), players=players, **ASKED)
    assert found.players == tuple(f"step {k}" for k in range(6))
    assert found.shapley() == pytest.approx(model[0].weight.sum((0, 1)).tolist(), abs=1e-5)


def test_a_label_chooses_among_the_occurrences_of_an_entity():
    bundle = cl.ModelBundle(model=abs, name="tagger", class_names=("O", "B-PER", "B-LOC"))
    task = TokenLabels(bundle=bundle, width=3, precision=1e-7)
    prompt = Prompt("Paris in Paris", None, [(0, 5), (6, 8), (9, 14)], [0, 0, 0])
    output = {"logits": 9 * torch.eye(3)[[1, 0, 2]][None]}
    for target, number in (("Paris=LOC", 2), ("Paris=PER", 1), ("Paris", 1)):
        with pytest.warns(UserWarning, match=f"number {number} is explained"):
            scorer = task.scorer(output, 1, target=target, score="logit", prompt=prompt)
        assert scorer(output, 1).item() == 9


def test_the_clusters_of_different_clouds_are_not_pooled():
    clouds = np.random.default_rng(0).normal(size=(3, 20, 3))
    many = cl.explain_many(lambda x: (x**2).sum((1, 2)), clouds, players=cl.Clusters(2), **ASKED)
    frame = many.to_frame().set_index("concept")
    assert set(frame["found"]) == {1}
    assert frame.loc["cluster 1 of input 2", "effect"] == pytest.approx(many[2].shapley()[1])


def test_the_default_attack_needs_the_pixel_range():
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    images = torch.linspace(0, 255, 96).reshape(2, 3, 4, 4)
    asked = {"players": cl.Patches((1, 2)), "noise": 0, **ASKED}
    assert "normalisation=" in cl.study(model, images, [0, 1], **asked).omitted["adversarial"]
    stated = cl.ModelBundle(model=model, name="bytes", normalisation=((0,), (1 / 255,)))
    assert "adversarial" not in cl.study(stated, images, [0, 1], **asked).omitted


@pytest.mark.parametrize(
    "call",
    [
        lambda: cl.ModelBundle(model=abs, name="m", class_names="ab"),
        lambda: cl.Regions(np.eye(2, dtype=bool), names="ab"),
        lambda: cl.Channels("ab"),
        lambda: cl.harsanyi([0, 1, 2, 3], players="ab"),
    ],
)
def test_one_string_is_not_a_list_of_names(call):
    with pytest.raises(cl.ConceptLensError, match="single string 'ab'"):
        call()


def players_of(text, *phrases):
    asked = {"players": cl.Phrases(list(phrases)), "progress": False}
    return cl.explain(lambda texts: [*map(len, texts)], text, **asked).players


@pytest.mark.parametrize(
    ("text", "phrase", "players"),
    [
        ("New Yorkers love New York", "New York", ("New", "Yorkers", "love", "New York")),
        ("New York's New York", "New York", ("New", "York's", "New York")),
        ("New York's mayor", "New York", ("New York's", "mayor")),
        ("the U.S., too", "the U.S.", ("the U.S.,", "too")),
        ("我爱纽约人", "纽约", ("我", "爱", "纽约", "人")),
        ("New York市", "New York", ("New York", "市")),
        ("กินข้าวดี", "ข้าว", ("กิน", "ข้าว", "ดี")),
    ],
)
def test_a_phrase_is_whole_words(text, phrase, players):
    assert players_of(text, phrase) == players


@pytest.mark.parametrize(("text", "phrase"), [("New Yorkers", "New York"), ("No 3.5", "No 3")])
def test_a_phrase_does_not_end_inside_a_word(text, phrase):
    with pytest.raises(cl.ConceptLensError, match="is not in the text"):
        players_of(text, phrase)


@pytest.mark.parametrize("as_argument", [False, True])
def test_with_some_cells_as_players_the_target_is_that_of_the_whole_image(as_argument):
    def model(images, *_):  # Class 0 reads the top left pixel, and class 1 the bottom right one.
        return torch.stack([images[:, 0, 0, 0], 3 * images[:, 0, -1, -1]], dim=1)

    image = torch.ones(3, 4, 4)
    x = (image, torch.tensor([1])) if as_argument else image
    asked = {"players": cl.Patches(2, [0, 1]), "baseline": 0.0, "progress": False}
    e = cl.explain(model, x, **asked)
    assert (e.target, e.prediction, e.intercept) == (1, pytest.approx(-1), 0)
    assert e.leading[0] == ("class 1", pytest.approx(1 / (1 + np.exp(-2))))
    assert "with only the chosen cells shown" in e.summary()
    assert [each.target for each in cl.explain_many(model, [x, x], **asked)] == [1, 1]
    assert "for this input" in cl.explain(model, x, **asked | {"players": cl.Patches(2)}).summary()
