import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.utils.data import DataLoader

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch


def confounded(count, *, values=2, seed=0):
    """Column 0 shows the label and column 1 the concept, which mostly follows the label."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % values
    concept = np.where(random.random(count) < 0.8, labels, random.integers(values, size=count))
    x = np.column_stack([labels, concept, np.zeros(count)]) + random.normal(0, 0.1, (count, 3))
    return torch.tensor(x).float(), concept, labels


def set_column(batch, value):
    batch[:, 1] = value
    return batch


def bars(count=400):
    """Class 0 lies and class 1 stands. Exactly 90% of class 1 is red, and 10% of class 0."""
    rows = torch.arange(count)
    labels, red = rows % 2, (rows // 2 % 10 == 0) ^ (rows % 2 == 1)
    shapes = torch.zeros(count, 1, 7, 7)
    shapes[rows, 0, rows // 20 % 7] = 1
    return paint(torch.where(labels[:, None, None, None] == 1, shapes.mT, shapes), red), red, labels


def paint(images, red):
    red = torch.as_tensor(red).float().reshape(-1, 1, 1, 1)
    return images.amax(1, keepdim=True) * torch.cat([red, 1 - red, 0 * red], 1)


def orientation(images):
    grey = images.amax(1)
    return (grey.sum(1).amax(1) > grey.sum(2).amax(1)).float()


def redness(images):
    return images[:, 0].sum((1, 2)) / images.sum((1, 2, 3))


def test_a_correlated_concept_that_is_ignored():
    images, red, _ = bars()
    result = cl.causal_effect(orientation, images, concept_labels=red, intervene=paint)
    assert result.methods == ("intervention", "observed")
    assert result.effects.ravel() == pytest.approx([0, 0.8])
    assert result.standard_errors.ravel() == pytest.approx([0, np.sqrt(2 * 0.9 * 0.1 / 199)])


@pytest.mark.parametrize("values", [2, 3])
@pytest.mark.parametrize("score", ["probability", "log_odds"])
def test_against_the_formulas(values, score):
    x, concept, _ = confounded(50, values=values)
    with seeded_torch(0):
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 4)).double()
    before = x.clone()
    result = cl.causal_effect(
        model, x, concept_labels=concept, intervene=set_column, score=score, batch_size=7
    )
    assert model.training and torch.equal(x, before)

    def f(batch):
        chances = model.eval()(batch.double()).softmax(1).detach()
        return (chances if score == "probability" else chances.logit()).numpy()

    for row, value in enumerate(map(int, result.rows)):
        others = [other for other in range(values) if other != value]
        rest = np.mean([f(set_column(x.clone(), other)) for other in others], axis=0)
        changes = f(set_column(x.clone(), value)) - rest
        assert result.effects[0, row] == pytest.approx(changes.mean(0))
        assert result.standard_errors[0, row] == pytest.approx(changes.std(0, ddof=1) / np.sqrt(50))
        seen = np.mean([f(x)[concept == other].mean(0) for other in others], axis=0)
        assert result.effect("observed")[row] == pytest.approx(
            f(x)[concept == value].mean(0) - seen
        )
    frame = result.to_frame().set_index(["value", "target", "method"])
    assert (
        frame.loc[("1", "2", "observed"), "effect"] == result.effects[1, result.rows.index("1"), 2]
    )
    one = cl.causal_effect(
        model, x, intervene=set_column, values=range(values), score=score, target=2
    )
    assert one.effects[0, :, 0] == pytest.approx(result.effects[0, :, 2])


def test_interventions_get_tables_text_and_arrays_as_they_came():
    table = pd.DataFrame({"age": [20.0, 40, 60], "sex": ["f", "m", "f"]})
    result = cl.causal_effect(
        lambda rows: (rows["age"] * (rows["sex"] == "f")).to_numpy(),
        table,
        intervene=lambda rows, value: rows.assign(sex=value),
        values=["m", "f"],
    )
    assert result.effects.item() == pytest.approx(40)
    result = cl.causal_effect(
        lambda texts: np.array([len(text) for text in texts], float),
        ["a film", "a good film"],
        intervene=lambda texts, negated: ["not " * negated + text for text in texts],
    )
    assert result.effects.item() == 4
    result = cl.causal_effect(
        lambda x: x.sum(1), np.ones((5, 3)), intervene=lambda x, v: x.astype(float) * v
    )
    assert result.effects.item() == 3


@pytest.mark.parametrize(("values", "comparator"), [(2, "original"), (3, "reconstruction")])
def test_the_vae_recovers_a_planted_effect_in_a_table(values, comparator):
    x, concept, labels = confounded(640, values=values)
    table = pd.DataFrame(x.numpy(), columns=["shape", "colour", "noise"])
    model = LinearRegression().fit(table, 3 * table["shape"] + table["colour"])
    state = torch.get_rng_state()
    result = cl.causal_effect(
        model, table, concept_labels=concept, labels=labels, comparator=comparator, epochs=30
    )
    assert torch.equal(state, torch.get_rng_state())
    truth = np.array([1] if values == 2 else [-1.5, 0, 1.5])[:, None]
    assert result.effect("dec") == pytest.approx(truth, abs=0.2)
    assert result.effect("encdec") == pytest.approx(truth, abs=0.2)
    assert result.effect("observed")[-1] > truth[-1] + 2
    assert result.leakage < 0.2


@pytest.mark.parametrize(("model", "truth"), [(orientation, 0), (redness, 1)])
def test_the_vae_recovers_a_planted_effect_in_pictures(model, truth):
    images, red, labels = bars()
    result = cl.causal_effect(model, images, concept_labels=red, labels=labels, epochs=60)
    assert result.effects[:2].ravel() == pytest.approx([truth, truth], abs=0.15)
    assert not result.notes


def test_the_reconstruction_cancels_an_untrained_vae():
    images, red, labels = bars()
    options = {"labels": labels, "methods": ["intervention", "encdec"], "epochs": 1}
    options["intervene"] = lambda batch, value: batch + value  # Alone, such a VAE is refused.
    rows = torch.arange(len(red))
    options["concept_labels"] = (
        rows % 7 == 0
    )  # It has no trace in the images, and is mostly absent.

    def sharpness(images):
        return images.amax((1, 2, 3))

    original, rebuilt = (
        cl.causal_effect(sharpness, images, **comparator, **options).size("encdec")
        for comparator in ({"comparator": "original"}, {})
    )
    assert rebuilt < original / 3


def test_doubts_are_noted_and_the_seed_fixes_the_answer():
    images, red, labels = bars(100)

    def sharp(images):
        return torch.stack([images.amax((1, 2, 3)), torch.full((len(images),), 0.99)], 1)

    options = {"methods": ["intervention", "dec", "encdec"], "intervene": lambda x, on: x + on}
    options |= {"concept_labels": red, "labels": labels, "epochs": 1}
    first, again, other = (
        cl.causal_effect(sharp, images, seed=seed, **options) for seed in (0, 0, 1)
    )
    doubts = [note for note in first.notes if note.kind == "doubt"]
    assert "2 of the 4 combinations" in doubts[0]
    assert "of the inputs' variance" in doubts[1]
    assert "keep the model's prediction" in doubts[2]
    assert np.array_equal(first.effects, again.effects)
    assert not np.array_equal(first.effects, other.effects)
    without_edit = {name: getattr(first, name)[1:] for name in ("effects", "standard_errors")}
    of_vae = dataclasses.replace(first, methods=first.methods[1:], **without_edit)
    assert f"by {first.effect('encdec')[0, 1]:+z.3g} " in of_vae.summary()


def test_saved_plotted_and_reported(tmp_path):
    x, concept, _ = confounded(30, values=3)
    names = ["<b>", "$a$_{", "c"]
    result = cl.causal_effect(
        lambda batch: batch,
        x,
        concept_labels=[names[value] for value in concept],
        intervene=lambda batch, name: set_column(batch, names.index(name)),
        name="<script>",
    )
    loaded = cl.load(cl.save(result, tmp_path / "effect"))
    assert repr(loaded) == repr(result) and loaded.previews == result.previews
    assert "class 1" in loaded.summary()
    cl.plot(loaded).savefig(tmp_path / "effect.png", dpi=30)
    page = cl.report(loaded).html
    assert "&lt;b&gt;" in page and "<script>" not in page


X, CONCEPT, LABELS = confounded(60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Nothing says what the concept is"),
        ({"concept_labels": CONCEPT[1:]}, "one for each of the"),
        ({"concept_labels": np.where(CONCEPT, 1, np.nan)}, "is missing"),
        ({"concept_labels": np.ones(60)}, "1 distinct values"),
        ({"concept_labels": np.arange(60) / 7}, "bins"),
        ({"concept_labels": CONCEPT, "values": [0, 2]}, "Add it to values"),
        ({"concept_labels": CONCEPT, "values": [0, 1, 2]}, "Only 0 of the inputs"),
        ({"concept_labels": LABELS, "labels": LABELS}, "only one value"),
        ({"concept_labels": CONCEPT, "methods": "intervention"}, "no function"),
        ({"concept_labels": CONCEPT, "methods": "encdek"}, "Did you mean 'encdec'"),
        ({"concept_labels": CONCEPT[:20], "inputs": X[:20]}, "too few to train a VAE"),
        ({"concept_labels": CONCEPT, "inputs": DataLoader(X, 8, shuffle=True)}, "shuffles"),
        ({"concept_labels": CONCEPT, "labels": LABELS, "inputs": ["text"] * 60}, "not text"),
        (
            {"concept_labels": CONCEPT, "labels": LABELS, "inputs": X / 0},
            "NaN or infinity in example 0",
        ),
        ({"intervene": lambda batch, value: batch}, "nothing was tested"),
        ({"intervene": lambda batch, value: None}, "returned a NoneType"),
        ({"intervene": lambda batch, value: batch[1:]}, "does not contain as many"),
        ({"intervene": lambda batch: batch}, r"intervene\(batch, value\)"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.causal_effect(lambda batch: torch.ones(len(batch)), **({"inputs": X} | options))
