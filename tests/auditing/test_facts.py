"""What an audit says of the data itself."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import conceptlens as cl

SPAM = cl.ModelBundle(
    model=lambda texts: [[0.0, 6.0 * ("win" in text) - 3] for text in texts],
    name="spam",
    outputs="logits",
)


def photo(seed, label, size):
    cells = np.random.default_rng(seed).integers(0, 120, (5, 5, 3)) + 130 * label
    return Image.fromarray(cells.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def audited_photos(root, size_of):
    for k in range(40):
        (root / "train" / str(k % 2)).mkdir(parents=True, exist_ok=True)
        photo(k, k % 2, size_of(k)).save(root / "train" / str(k % 2) / f"{k}.png")
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.tensor([0.0, 4]).view(2, 1, 1, 1).repeat(1, 3, 1, 1)
    model[0].bias.data = torch.tensor([6.0, 0])
    bundle = cl.ModelBundle(model=model, name="light", outputs="logits", normalisation=(0, 1))
    return cl.audit(bundle, root, layer="0", namer=None, progress=False)


def test_a_shape_that_gives_the_label_is_reported(tmp_path):
    found = audited_photos(tmp_path, lambda k: (24, 36) if k % 2 else (36, 24))
    assert [(each.subject.split()[0], each.value) for each in found.facts] == [("shape", 1)]
    assert "The shape" in found.summary()


def test_shapes_that_vary_alike_in_both_classes_are_not(tmp_path):
    assert not audited_photos(tmp_path, lambda k: (24 + k // 2, 30)).facts


def test_copies_are_found_across_classes_and_splits(tmp_path):
    (tmp_path / "train/1").mkdir(parents=True)
    (tmp_path / "test").mkdir()
    photo(0, 0, (32, 32)).save(tmp_path / "train/1/copy.png")
    photo(3, 1, (64, 64)).save(tmp_path / "test/again.jpg", quality=95)
    photo(99, 1, (32, 32)).save(tmp_path / "test/new.jpg")
    found = audited_photos(tmp_path, lambda k: (32, 32))
    assert [each.inputs for each in found.facts] == [
        (("train/0/0.png", "train/1/copy.png"), ("train/1/copy.png", "train/0/0.png")),
        (("train/1/3.png", "test/again.jpg"),),
    ]


def mail():
    """The model misses 4 of the 10 spams of the south."""
    texts = [f"{'win' if k >= 20 and k % 10 not in (7, 9) else 'see'} {k:02}" for k in range(40)]
    return pd.DataFrame({"text": texts, "label": [0] * 20 + [1] * 20, "site": ["N", "S"] * 20})


def test_groups_are_read_alike_in_every_form():
    table = mail()
    table.loc[0, "text"] = None
    table.loc[40] = [None, 0, "N"]
    inputs = table[["text", "label"]]
    forms = [(table, "site"), (table, ["Site"]), (inputs, table["site"]), (inputs, table[["site"]])]
    first, *others = (cl.audit(SPAM, x, groups=g, progress=False).by_group() for x, g in forms)
    assert all(each.equals(first) for each in others)
    # Wilson's interval for 6 of 10.
    assert first.iloc[0].tolist() == [
        1,
        "S",
        10,
        0.6,
        *map(pytest.approx, (0.312674, 0.83182, 0.4)),
    ]
    assert first.iloc[-1].tolist()[:3] == [0, "N", 9]


@pytest.mark.parametrize(
    ("groups", "message"), [("town", "no column 'town'"), ([1, 2], "2 groups")]
)
def test_groups_that_do_not_fit_are_refused(groups, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.audit(SPAM, mail(), groups=groups, progress=False)


def test_the_command_writes_groups_changes_and_duplicates(command):
    Path("data").mkdir()
    mail().to_csv("data/train.csv", index=False)
    mail()[:3].replace({"see 01": "SEE  01"}).to_csv("data/test.csv", index=False)
    Path("spam.py").write_text(
        "def reader(*words):\n"
        "    return lambda texts: [[0.0, 6.0 * any(w in t for w in words) - 3] for t in texts]\n"
        "def new(): return reader('win')\n"
        "def old(): return reader('win', '27')\n"
    )
    options = "--groups", "site", "--previous", "spam.py:old", "--outputs", "logits", "--out", "a"
    run = command("audit", "spam.py:new", "--inputs", "data", *options)
    assert "The worst group is “S” in the class “1”" in " ".join(run.out.split())
    assert len(pd.read_csv("a/groups.csv")) == 4
    assert pd.read_csv("a/changed.csv")["text"].tolist() == ["see 27"]
    assert pd.read_csv("a/duplicates.csv")["duplicate"].tolist() == [
        f"test.csv/{k}" for k in range(3)
    ]
