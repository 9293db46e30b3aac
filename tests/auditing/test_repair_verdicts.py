"""What a repair claims, against its own answers on inputs that it never saw."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn

import conceptlens as cl
from conceptlens.auditing.repairing.last_layer import Weights
from conceptlens.auditing.repairing.refit import Recipe, Refitter


def pixels(count, agreement, seed):
    """Two pixels: a noisy one of the class, and a clean one that agrees with it this often."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 2
    cue = np.where(rng.random(count) < agreement, y, 1 - y)
    values = np.c_[0.35 + 0.3 * y + rng.normal(0, 0.12, count), cue]
    return torch.tensor(values).float().view(count, 1, 1, 2), y, cue


def reader(of_the_class, of_the_cue):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2))
    model[1].weight.data = torch.tensor([[0.0, 0], [of_the_class, of_the_cue]])
    model[1].bias.data = torch.tensor([(of_the_class + of_the_cue) / 2, 0])
    return cl.ModelBundle(model=model, name="reader", outputs="logits", normalisation=(0, 1))


def cue_pairs(x):
    return tuple(x.index_fill(3, torch.tensor(1), value) for value in (0, 1))


def accuracy(model, x, y):
    return (model(x).argmax(dim=1).numpy() == y).mean()


def test_the_refit_is_weighted_logistic_regression():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(90, 5)), np.arange(90) % 3, rng.uniform(0.2, 2, 90)
    x[:, 0] += y
    weights /= weights.mean()
    everything = np.ones(90, dtype=bool)
    old = Weights(np.zeros((3, 5)), np.zeros(3))
    refitter = Refitter(old, y, x, None, [], is_held=~everything, has_bias=True)
    ours = refitter.fitted(Recipe(weights, False, 0.3, 0), everything)
    peer = LogisticRegression(C=1 / (2 * 0.3 * x.var(axis=0).sum()), tol=1e-8).fit(x, y, weights)
    np.testing.assert_allclose(softmax(ours.logits(x), axis=1), peer.predict_proba(x), atol=1e-3)


def test_groups_alone_repair_it_and_that_is_proved_and_calibrated():
    x, y, cue = pixels(1200, 0.9, 0)
    result = cl.repair(reader(10, 8), x, y, groups=cue, progress=False)
    assert result.is_proved and result.summary().startswith("The repair worked on real inputs.")
    unseen, truth, _ = pixels(4000, 0.5, 1)
    assert accuracy(result.model, unseen, truth) > 0.87  # The first pixel allows 89%.
    confidence = result.model(unseen).softmax(dim=1).amax(dim=1).mean().item()
    assert confidence == pytest.approx(accuracy(result.model, unseen, truth), abs=0.03)


def test_with_no_contradicting_input_it_is_unproven_and_no_harm():
    x, y, _ = pixels(400, 1, 0)
    result = cl.repair(reader(10, 8), x, y, pairs=cue_pairs(x), progress=False)
    assert not result.problems and not result.is_proved
    assert "unproven" in result.summary() and "test=" in result.summary()
    assert accuracy(result.model, x, y) < 0.93  # All that it lost, the cue gave.


@pytest.mark.parametrize(("agreement", "is_proved"), [(0.1, True), (1, False)])
def test_a_test_set_has_the_last_word(agreement, is_proved):
    x, y, _ = pixels(400, 1, 0)
    unseen, truth, _ = pixels(400, agreement, 1)
    old = reader(10, 8)
    result = cl.repair(old, x, y, pairs=cue_pairs(x), test=(unseen, truth), progress=False)
    assert (result.is_proved, result.problems) == (is_proved, ())
    both = [accuracy(each, unseen, truth) for each in (old.model, result.model)]
    assert result.to_frame().iloc[0].tolist() == ["accuracy", "all", 400, *both]


def test_the_last_pair_that_flips_is_not_all_of_them():
    """The repair puts nearly every input without the cue in class 1, where it belongs."""
    x, y, _ = pixels(400, 1, 0)
    with_it = x[y == 1]
    without = with_it.index_fill(3, torch.tensor(1), 0)
    with_it[..., 0] = with_it[..., 0].clamp(min=0.55)
    result = cl.repair(reader(10, 8), x, y, pairs=(without, with_it), progress=False)
    flips = result.to_frame().set_index("measure").loc["flips"]
    assert flips["before"] == 1 and 0 < flips["after"] < 0.25 and not result.problems


def test_a_fall_on_the_test_set_is_harm():
    """There the first pixel is darker, and the old model's cue made up for that."""
    x, y, _ = pixels(400, 1, 0)
    unseen, truth, _ = pixels(400, 1, 1)
    unseen[..., 1] = 0.25 + 0.2 * unseen[..., 1]
    unseen[..., 0] += 0.12
    result = cl.repair(
        reader(10, 8), x, y, pairs=cue_pairs(x), test=(unseen, truth), progress=False
    )
    assert "did harm: on real inputs that contradict the shortcut" in result.summary()


def test_real_biographies_are_repaired_from_the_training_split(data):
    train, test = (pd.read_csv(data / f"bios/{split}.csv") for split in ("train", "test"))
    train = train[:1500]
    model = make_pipeline(TfidfVectorizer(min_df=5), LogisticRegression(C=30, max_iter=500))
    given = model.fit(train["text"], train["label"]), train["text"].tolist(), train["label"]
    found = cl.audit(*given, progress=False)
    what = {"audit": found, "progress": False}
    result = cl.repair(*given, remove=["she", "he"], **what)
    assert not result.problems and "trained on these inputs" in " ".join(result.notes)
    before, after = (
        (each.predict(test["text"]) == test["label"])
        .groupby([test["label"], test["gender"]])
        .mean()
        for each in (model, result.model)
    )
    assert after.min() > before.min() + 0.1
    outcomes = [
        cl.check(m, *given[1:], forbid="she", **what).outcome for m in (model, result.model)
    ]
    assert outcomes == ["failed", "passed"]
