"""Audits of models whose shortcut is known."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import nn

import conceptlens as cl
from conceptlens.auditing import naming
from conceptlens.synthetic.marked_digits import with_mark

QUIET = {"namer": None, "progress": False}


def test_the_mark_leads_its_class_and_its_inputs_are_listed(planted):
    row = planted.audit.to_frame().set_index("concept").loc[planted.concept]
    listed = planted.audit.affected(planted.concept)
    assert row["kind"] == "mark"
    assert sorted(listed["input"]) == np.flatnonzero(planted.is_marked).tolist()
    assert listed["strength"].is_monotonic_decreasing
    assert planted.audit.summary().startswith(f"Look first at {planted.concept} in the class “8”")


def test_the_figures_are_those_of_the_planted_mark(planted):
    row, (x, y) = (
        planted.audit.to_frame().set_index("concept").loc[planted.concept],
        planted.audited,
    )
    is_right = (planted.model(x).argmax(dim=1) == y).numpy()
    assert row["accuracy_with"] == is_right[planted.is_marked].mean()
    assert row["accuracy_without"] == is_right[(y == 8).numpy() & ~planted.is_marked].mean()
    truth = (planted.model(with_mark(x[y != 8])).argmax(dim=1) == 8).float().mean()
    assert row["flips"] == pytest.approx(float(truth), abs=0.2) and row["control"] < 0.1


def scenes(count, seed=0):
    """Smooth random images, half of class 1."""
    noise = np.random.default_rng(seed).normal(size=(count, 3, 32, 32))
    x = 0.45 + 0.6 * ndimage.gaussian_filter(noise, (0, 0, 2, 2))
    return torch.tensor(x).float().clamp(0, 1), np.arange(count) % 2


def reader(weights, threshold, pooling):
    """Class 1 wins where a mix of the three colours, pooled, is above the threshold."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.ReLU(), pooling(1), nn.Flatten(), nn.Linear(8, 2)
    )
    mixes = torch.cat([torch.tensor([weights]), torch.eye(3), -torch.eye(3), torch.ones(1, 3)])
    model[0].weight.data = mixes[..., None, None].repeat(1, 1, 4, 4) / 16
    model[0].bias.data = (mixes.sum(dim=1) < 0).float()
    model[4].weight.data = 40 * torch.outer(torch.tensor([0.0, 1]), torch.eye(8)[0])
    model[4].bias.data = torch.tensor([40 * threshold, 0])
    return model


def test_a_colour_cast_has_no_place_and_is_found():
    x, y = scenes(80)
    x[y == 1, 2] += 0.25
    found = cl.audit(reader([-1.0, 0, 1], 0.16, nn.AdaptiveAvgPool2d), x, y, **QUIET)
    first = found.to_frame().query("label == 1").iloc[0]
    assert (first["kind"], first["flips"] > 0.9, first["control"]) == ("colour", True, 0)
    assert sorted(found.affected(first["concept"])["input"]) == np.flatnonzero(y).tolist()


class ColourNamer(naming.Namer):
    """It sees an image's mean colour. "ocean" is blue, "fire" is red, and other words are noise."""

    def __init__(self, model):
        pass

    def embedded(self, pictures):
        colours = np.array([np.mean(each, axis=(0, 1)) for each in pictures])
        return np.pad(colours, ((0, 0), (0, 61)))

    def _words(self, words):
        known = {"fire": np.eye(64)[0], "ocean": np.eye(64)[2]}
        noise = np.random.default_rng(0).normal(0, 1 / 8, (len(words), 64))
        return np.array([known.get(word, other) for word, other in zip(words, noise, strict=True)])


@pytest.fixture
def blue_cast(command, monkeypatch):
    """The model and the namer for a command, with images in ``photos/`` whose class 1 is blue."""
    monkeypatch.setattr(naming, "Namer", ColourNamer)
    x, y = scenes(80)
    x[y == 1, 2] += 0.25
    for k, (image, label) in enumerate(zip(x.clamp(0, 1), y, strict=True)):
        (folder := Path("photos", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * image.permute(1, 2, 0))).save(folder / f"{k}.png")
    torch.save(reader([-1.0, 0, 1], 0.16, nn.AdaptiveAvgPool2d), "whole.pt")
    Path("net.py").write_text(
        "import torch\ndef build(): return torch.load('whole.pt', weights_only=False)"
    )
    return "net.py:build", "--namer", "colours", "--out", "out", "--json"


@pytest.mark.parametrize(("words", "name"), [("fire\nocean\n", "ocean"), ("fire\n", None)])
def test_a_name_comes_from_the_vocabulary_or_is_said_not_to_fit(command, blue_cast, words, name):
    Path("words.txt").write_text(words)
    assert not command(
        "audit", *blue_cast, "--inputs", "photos", "--vocabulary", "words.txt"
    ).status
    found = cl.load("out/result.conceptlens")
    cast = next(each for each in found.findings if (each.label, each.kind) == ("1", "colour"))
    assert cast.names[:1] == ((name,) if name else ())
    said = "".join(each for each in found.notes if each.startswith("No name in the vocabulary"))
    assert (cast.concept in said) == (name is None)
    assert said in Path("out/report.html").read_text()


def test_the_crops_searched_for_a_word_are_also_the_random_examples(
    command, blue_cast, monkeypatch
):
    cropped, crop = [], naming._cropped
    monkeypatch.setattr(naming, "_cropped", lambda *given: cropped.append(given) or crop(*given))
    options = "--inputs", "photos/1", "--word", "ocean", "--pooling", "mean", "--shuffles", 99
    options += "--normalisation", "0/1"
    run = command("tcav", *blue_cast, *options)
    assert not run.status, run.err
    assert {row["concept"] for row in json.loads(run.out)["rows"]} == {"ocean"}
    assert len(cropped) == len(set(cropped)) == 40 * 6


def test_a_sticker_that_moves_is_cut_out():
    x, y = scenes(80)
    places = np.random.default_rng(1).integers(0, 24, (80, 2))
    for row in np.flatnonzero(y):
        top, left = places[row]
        x[row, :, top : top + 8, left : left + 8] = torch.tensor([0.0, 0, 1])[:, None, None]
    found = cl.audit(reader([-1.0, 0, 1], 0.7, nn.AdaptiveMaxPool2d), x, y, **QUIET)
    first = found.to_frame().query("label == 1").iloc[0]
    assert (first["kind"], first["flips"] > 0.9, first["control"]) == ("mark", True, 0)


def reviews():
    """ "=promo code" is in 15 of the 20 good ones, and 2 of the bad."""
    rng = np.random.default_rng(0)
    words = ["plot", "cast", "music", "ending", "story", "scene", "pace", "script"]
    texts = [" ".join(["the", *rng.choice(words, 4)]) for _ in range(40)]
    texts = [f"=promo code {t}" if k < 15 or k >= 38 else t for k, t in enumerate(texts)]
    return pd.DataFrame({"text": texts, "label": ["good"] * 20 + ["bad"] * 20})


SENTIMENT = cl.ModelBundle(
    model=lambda texts: [[0.0, 6.0 * ("promo" in text) - 3] for text in texts],
    name="reviews",
    class_names=("bad", "good"),
    outputs="logits",
)


def test_a_phrase_is_found_and_its_errors_are_counted(tmp_path):
    reviews().to_csv(tmp_path / "reviews.csv", index=False)
    found = cl.audit(SENTIMENT, tmp_path / "reviews.csv", **QUIET)
    row = found.to_frame().query("label == 'good'").iloc[0]
    assert "promo code" in row["name"]
    assert row[["share", "flips", "control", "errors"]].tolist() == [0.75, 1, 0, 5 + 2]
    assert row[["accuracy_with", "accuracy_without"]].tolist() == [1, 0]
    assert "It is a word or phrase" in found.summary()


def test_listed_texts_keep_their_rows_and_their_files(tmp_path):
    table = reviews()
    for row, (text, label) in table.iterrows():
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{row}.txt").write_text(text)
    table.loc[3, "text"] = None
    found = [cl.audit(SENTIMENT, each, **QUIET) for each in (table, tmp_path)]
    rows, files = (a.affected(a.to_frame().query("flips == 1")["concept"].iloc[0]) for a in found)
    assert sorted(rows["input"]) == [0, 1, 2, *range(4, 15), 38, 39]
    assert sorted(int(Path(each).stem) for each in files["input"]) == [*range(15), 38, 39]


def test_pictures_of_several_sizes_are_resized():
    x, y = scenes(20)
    x[y == 1, 2] = (x[y == 1, 2] + 0.3).clamp(max=1)
    pictures = [Image.fromarray(np.uint8(255 * each.permute(1, 2, 0))) for each in x]
    pictures[0] = pictures[0].resize((40, 48))
    found = cl.audit(reader([-1.0, 0, 1], 0.16, nn.AdaptiveAvgPool2d), pictures, y, **QUIET)
    assert "resized to 32 × 32" in " ".join(found.notes)


def test_exported_text_is_no_formula(tmp_path):
    cl.audit(SENTIMENT, reviews(), **QUIET).to_csv(tmp_path)
    rows = list(csv.DictReader((tmp_path / "affected.csv").read_text("utf-8-sig").splitlines()))
    marked = [row["text"] for row in rows if "promo" in row["text"]]
    assert len(marked) >= 17 and all(text.startswith("'=promo code") for text in marked)


def test_a_model_that_reads_nothing_has_no_suspect():
    blind = cl.ModelBundle(model=lambda texts: [[0.0, 1.0]] * len(texts), name="", outputs="logits")
    found = cl.audit(blind, reviews()["text"].tolist(), [1] * 20 + [0] * 20, **QUIET)
    assert found.summary().startswith("No edit that was tried clearly")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.replace({"bad": "awful"}), "'awful' is not one of the model's classes"),
        (lambda t: t[:25], "'bad' has only 5 inputs"),
        (lambda t: t[:20], "all of one class"),
        (lambda t: t.rename(columns={"label": "verdict"}), "no column 'label'"),
    ],
)
def test_bad_labels_are_refused(change, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.audit(SENTIMENT, change(reviews()), **QUIET)


def test_a_damaged_file_is_named_before_the_model_runs(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "broken.jpg").write_bytes(b"\xff\xd8 cut short")
    model = nn.Conv2d(3, 2, 1)
    model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(cl.ConceptLensError, match=r"broken\.jpg"):
        cl.audit(model, tmp_path, **QUIET)


def test_words_find_their_examples_and_an_absent_one_is_said(hub):
    pool = [
        Image.fromarray(np.uint8(255 * x.permute(1, 2, 0))).resize((96, 96)) for x in scenes(2)[0]
    ]
    for left in range(0, 96, 8):
        ImageDraw.Draw(pool[0]).rectangle((left, 0, left + 3, 96), "black")
    namer = hub("hf:google/siglip-base-patch16-224")
    with pytest.warns(UserWarning, match="Absent.*a bicycle"):
        found = cl.concepts_from_words(["stripes", "a bicycle"], pool, namer=namer, progress=False)
    assert list(found) == ["stripes"]
    assert all(np.asarray(crop).min() == 0 for crop in found["stripes"])
