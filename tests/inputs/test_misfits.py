"""Labels and preprocessing that do not fit a model are refused. Weak and biased models are not."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import conceptlens as cl
from conceptlens.core.notes import collecting
from conceptlens.inputs.checks.agreement import better_outputs
from conceptlens.inputs.classes import match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network


def matched(model, inputs, labels=None, **options):
    with collecting({}):
        return match_classes(Examples.with_labels(Network(model), inputs, labels), **options)


def answering(count, names=None):
    """A model whose answer to each text is the number in it."""

    def model(texts):
        return np.eye(count)[list(map(int, texts))]

    return cl.ModelBundle(model=model, name="oracle", class_names=names, outputs="logits")


def answers(truth, count, accuracy, rng):
    wrong = (truth + rng.integers(1, count, len(truth))) % count
    return np.where(rng.random(len(truth)) < accuracy, truth, wrong)


def test_two_of_six_classes_exchanged():
    truth = np.repeat(range(6), 20)
    texts = list(map(str, answers(truth, 6, 0.8, np.random.default_rng(0))))
    with pytest.raises(cl.ConceptLensError, match="if 2 is output 4, 4 is output 2"):
        matched(answering(6), texts, np.array([0, 1, 4, 3, 2, 5])[truth])


def test_a_subset_of_classes_that_was_numbered_anew():
    with pytest.raises(cl.ConceptLensError, match="if 2 is output 5"):
        matched(answering(6), ["0", "1", "5"] * 12, [0, 1, 2] * 12)
    assert set(matched(answering(6), ["0", "1", "5"] * 12, [0, 1, 5] * 12).indices) == {0, 1, 5}


def test_labels_are_not_blamed_for_a_model_that_no_order_helps():
    truth = np.repeat(range(10), 30)
    predicted = np.full(300, 9)
    predicted[:12] = 1
    predicted[30:42] = 0
    assert better_outputs(truth, predicted, factor=2, among_own=False) == {0: 1, 1: 0}
    assert matched(answering(10), list(map(str, predicted)), truth).indices.tolist() == [*truth]


def test_names_in_the_wrong_order():
    with pytest.raises(cl.ConceptLensError, match="name the outputs dog,cat"):
        matched(answering(2, ("cat", "dog")), ["0", "1"] * 12, ["dog", "cat"] * 12)


@pytest.mark.parametrize("count", [2, 6, 30])
def test_a_model_at_chance_or_above_is_seldom_taken_for_another_order(count):
    rng, truth = np.random.default_rng(0), np.repeat(range(count), 12)
    refusals = sum(
        bool(better_outputs(truth, answers(truth, count, share, rng), factor=2, among_own=False))
        for share in np.linspace(1 / count, 1, 200)
    )
    assert refusals <= 2


@pytest.mark.parametrize(
    "predicted",
    [[0] * 60, [0, 1] * 30, [0] * 12 + [1] * 18 + [1] * 12 + [0] * 18],
    ids=["shortcut absent", "shortcut at random", "shortcut mostly contradicted"],
)
def test_a_biased_model_can_be_audited_but_not_refitted_at_chance(predicted):
    given = answering(2), list(map(str, predicted)), [0] * 30 + [1] * 30
    assert matched(*given).indices.tolist() == given[2]
    with pytest.raises(cl.ConceptLensError, match="no better than chance"):
        matched(*given, must_beat_chance=True)


def test_a_named_class_that_is_always_mistaken_for_an_absent_one_is_no_misfit():
    found = matched(answering(3, ("cow", "camel", "horse")), ["0", "2"] * 20, ["cow", "camel"] * 20)
    assert found.indices.tolist() == [0, 1] * 20


def brightness(mean, deviation):
    """Class 1 wins above a grey of 0.6, in an image with this normalisation."""
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.tensor([[0.0, 0, 0], [1, 0, 0]])[..., None, None]
    model[0].bias.data = torch.tensor([(0.6 - mean) / deviation, 0])
    return model


@pytest.fixture
def greys(tmp_path):
    """Class 0 is at 0.5, and class 1 at 0.7."""
    for k in range(24):
        (tmp_path / "greys" / str(k % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 128 + 50 * (k % 2)).save(tmp_path / f"greys/{k % 2}/{k}.png")
    return tmp_path / "greys"


def test_labels_vouch_for_plain_pixels(greys):
    assert matched(brightness(0, 1), greys).examples.network.bundle.normalisation == ((0,), (1,))


@pytest.mark.parametrize(("mean", "deviation"), [(0.5, 0.5), (0, 1 / 255)])
def test_a_missing_normalisation_is_named_for_files_and_tensors(greys, mean, deviation):
    model, said = brightness(mean, deviation), r"right on 50% .* and on 100%"
    with pytest.raises(cl.ConceptLensError, match=said + ".*--normalisation"):
        matched(model, greys)
    tensors = torch.tensor([0.5, 0.7] * 12).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    with pytest.raises(cl.ConceptLensError, match=said):
        matched(model, tensors, [0, 1] * 12)


def test_labels_at_chance_vouch_for_nothing(greys):
    blind = brightness(-1000, 1)
    with pytest.raises(cl.ConceptLensError, match=r"no better than chance.*--normalisation 0/1"):
        matched(blind, greys)
    assert len(matched(cl.ModelBundle(model=blind, name="", normalisation=(0, 1)), greys).labels)


def test_an_image_file_needs_a_stated_preprocessing(greys):
    model, file = brightness(0.5, 0.25), greys / "0" / "0.png"
    with pytest.raises(cl.ConceptLensError, match=r"normalisation=\(0, 1\)"):
        cl.explain(model, file)
    bundle = cl.ModelBundle(model=model, name="", normalisation=(0.5, [0.25] * 3))
    found = cl.explain(bundle, file, players=cl.Patches(1), progress=False)
    assert (found.target, found.prediction) == (0, pytest.approx((0.6 - 128 / 255) / 0.25))
    with pytest.raises(cl.ConceptLensError, match="standard deviation above 0"):
        cl.explain(cl.ModelBundle(model=model, name="", normalisation=(0.5, 0)), file)


def test_a_study_refuses_too_but_not_during_training():
    model, rows = nn.Identity(), torch.eye(2).repeat(10, 1)
    options = {"baseline": "zero", "noise": 0, "attack": None, "progress": False}
    with pytest.raises(cl.ConceptLensError, match="do not fit the order"):
        cl.study(model, rows, [1, 0] * 10, **options)
    recorder = cl.Recorder(rows, [1, 0] * 10, **options)
    recorder.record(model, "epoch 0")
    assert recorder.result().samples == 20


def test_the_remedy_on_the_command_line_works(command, greys):
    torch.save(brightness(0.5, 0.5), "whole.pt")
    Path("net.py").write_text(
        "import torch\ndef build(): return torch.load('whole.pt', weights_only=False)"
    )
    options = "study", "net.py:build", "--images", greys, "--players", "patches:1", "--no-attack"
    refused = command(*options)
    assert refused.status == 2
    assert not command(*options, *refused.err.split()[-2:-1], refused.err.split()[-1][:-1]).status
