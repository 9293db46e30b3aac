"""What an audit's files hold of the user's data."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import conceptlens as cl
from conceptlens.inputs.kinds.thumbnails import thumbnail

STORED = Path(__file__).parents[1] / "storage" / "added" / "text_audit.conceptlens"


def keyword_model(words, class_names=None):
    def model(texts):
        return [[6.0 * (word in text.split()) for word in words] for text in texts]

    return cl.ModelBundle(model=model, name="keywords", outputs="logits", class_names=class_names)


def test_a_saved_audit_holds_just_the_texts_that_its_report_shows(tmp_path):
    words = [f"topic{k}" for k in range(7)]
    texts = [f"{words[k % 7]} secret{k}x" for k in range(210)]
    found = cl.audit(keyword_model(words), texts, np.arange(210) % 7, progress=False)
    stored = cl.save(found, tmp_path / "audit").read_bytes()
    page = cl.report(cl.load(tmp_path / "audit")).html
    kept = {k for k in range(210) if f"secret{k}x".encode() in stored}
    assert kept == {k for k in range(210) if f"secret{k}x" in page}
    assert 0 < len(kept) <= 4 * (8 + 4) + 3 * 4
    assert page == cl.report(found).html
    assert sorted(found.affected("topic0")["text"]) == sorted(texts[::7])
    assert cl.load(tmp_path / "audit").affected("topic0")["input"].tolist() == [*range(0, 210, 7)]


def test_an_audit_that_was_stored_with_its_texts_still_lists_them():
    found = cl.load(STORED)
    assert len(found.texts) == len(found.labels)
    assert "text" in found.affected(1)


def test_a_phrase_does_not_quote_what_one_text_alone_says():
    letters = [f"Dear patient{k} has flu{k} Best wishes" for k in range(12)]
    notes = [f"nurse{k} has duty{k}" for k in range(12)]
    model = keyword_model(["never", "Dear"])
    found = cl.audit(model, notes + letters, [0] * 12 + [1] * 12, progress=False)
    (finding,) = (each for each in found.findings if each.target == 1)
    assert finding.edit.words == finding.names[0] == "Dear Best wishes"


def test_control_characters_are_spelt_out_in_the_tables(tmp_path):
    names = ["ham\x1b[2J", "spam\x9b\u202e"]
    texts = [f"{'offer' if k % 2 else 'hello'} a{k}\x07\rb\n\tc" for k in range(24)]
    model = keyword_model(["hello", "offer"], names)
    cl.audit(model, texts, names * 12, progress=False).to_csv(tmp_path)
    for name in ("concepts.csv", "affected.csv"):
        with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        assert {row["label"] for row in rows} == {r"ham\x1b[2J", r"spam\x9b\u202e"}
    assert rows[0]["text"] == "hello a0\\x07\\rb\n\tc"


@pytest.mark.parametrize(("given", "kept"), [((24, 16), (16, 24)), ((224, 448), (112, 56))])
def test_a_thumbnail_is_never_enlarged(given, kept):
    content = thumbnail(cl.ModelBundle(model=None, name=""), torch.full((3, *given), 0.5))
    assert Image.open(io.BytesIO(content)).size == kept


def test_no_file_of_a_command_holds_an_absolute_path(command, tmp_path):
    for k in range(24):
        file = tmp_path / "photos" / str(k % 2) / f"{k}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(k).integers(0, 100, (8, 8, 3)) + 150 * (k % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(file)
    Path("net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    )
    weights = {"0.weight": torch.tensor([0.0, 3]).view(2, 1, 1, 1).repeat(1, 3, 1, 1)}
    weights["0.bias"] = torch.tensor([4.0, 0])
    torch.save({"model": weights, "ema": weights}, "net.pt")  # A note says which was loaded.
    model = f"{tmp_path}/net.py:build", "--weights", tmp_path / "net.pt", "--normalisation", "0/1"
    model += "--layer", "0"
    run = command("audit", *model, "--inputs", tmp_path / "photos", "--namer", "none", "--out", "a")
    assert run.status == 0 and "net.pt" in run.out
    for file in Path("a").iterdir():
        assert tmp_path.name.encode() not in file.read_bytes(), file
    assert '"1/1.png"' in Path("a/affected.csv").read_text("utf-8-sig")
