import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import conceptlens as cl

MODELS = """
import torch
from torch import nn

def images():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2))
    model[0].weight.data = torch.eye(3)[:, :, None, None]
    model[0].bias.data[:] = 0
    model[3].weight.data[1] = (torch.arange(48) < 16) * 1.0
    return model

def rows():
    model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 2))
    model[2].weight.data[1] = model[0].weight.data[:, 0]
    return model
"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "m.py").write_text(MODELS)
    random = np.random.default_rng(0)
    for name, count, red in (("inputs", 4, 0), ("red", 10, 120), ("random", 30, 0)):
        (tmp_path / name).mkdir()
        for k in range(count):
            pixels = random.integers(0, 120, (4, 4, 3)) + np.array([red, 0, 0])
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / name / f"{k}.png")
    table = pd.DataFrame(random.normal(size=(200, 12))).add_prefix("x")
    table.assign(large=table.x0 > 0.5).to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path


FOLDERS = ["tcav", "m.py:images", "--inputs", "inputs", "--random", "random", "--target", "1"]


def test_folders_of_pictures(command, files):
    done = command(
        *FOLDERS, "--normalisation", "0/1", "--concept", "red/", "--out", "out", "--json"
    )
    (row,) = json.loads(done.out)["rows"]
    assert (row["concept"], row["layer"], row["score"], row["accuracy"]) == ("red", "1", 1, 1)
    assert row["q_value"] < 0.01
    assert (
        cl.load(files / "out" / "result.conceptlens").concept_previews["red"][0][:2] == b"\xff\xd8"
    )
    assert "red" in (files / "out" / "report.html").read_text()


def test_a_concept_from_a_column(command, files):
    table = ["--inputs", "rows.csv", "--random", "rows.csv", "--label-column", "large"]
    done = command("tcav", "m.py:rows", *table, "--concept-column", "large", "--target", "1")
    assert done.out.startswith("“large” raises the logit of class 1")


def test_files_of_sentences_and_a_hugging_face_folder(command, tmp_path):
    pytest.importorskip("transformers")
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizerFast

    words = ["the", "film", "plot", "is", "was", "long", "new", "a", "bad"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert" / "vocab.txt").write_text("\n".join(vocabulary))
    tokenizer = BertTokenizerFast.from_pretrained(tmp_path / "bert")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    labels = {0: "negative", 1: "positive"}
    torch.manual_seed(0)
    model = BertForSequenceClassification(
        BertConfig(vocab_size=len(vocabulary), num_hidden_layers=2, id2label=labels, **sizes)
    ).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "bert")
    random = np.random.default_rng(0)
    for name, count, ending in (("inputs", 5, ""), ("rude", 15, " bad bad"), ("random", 50, "")):
        lines = [" ".join(random.choice(words[:-1], 2 + k % 5)) + ending for k in range(count)]
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))

    sets = ["--inputs", "inputs.txt", "--concept", "rude.txt", "--random", "random.txt"]
    done = command("tcav", "bert", *sets, "--target", "positive", "--out", "out")
    assert done.status == 0, done.err
    result = cl.load(tmp_path / "out" / "result.conceptlens")
    assert (result.names, result.target, result.sizes) == (("rude",), 1, (15,))
    assert result.concept_previews["rude"][0].endswith("bad bad")
    assert (result.accuracies > 0.9).all()

    # The shortest sentence was padded in its batch. Here it runs alone, shifted along the CAV.
    layer, sentence = result.layers[0], (tmp_path / "inputs.txt").read_text().splitlines()[0]
    step = torch.zeros((), requires_grad=True)
    shift = step * torch.tensor(result.cavs[layer].directions[0]).float()
    model.get_submodule(layer).register_forward_hook(
        lambda module, x, y: (y[0] + shift, *y[1:]) if isinstance(y, tuple) else y + shift
    )
    model(**tokenizer(sentence, return_tensors="pt")).logits[0, 1].backward()
    assert result.sensitivities[0, 0, 0] == pytest.approx(float(step.grad), rel=1e-3)


def test_an_empty_folder_is_named(command, files):
    (files / "empty").mkdir()
    done = command(*FOLDERS, "--concept", "empty")
    assert done.status == 2 and "empty contains no images" in done.err


def test_layers_with_and_without_an_input(command, files):
    rows = json.loads(command("layers", "m.py:rows", "--json").out)["rows"]
    assert [(row["layer"], row["shape"], row["default"]) for row in rows] == [
        ("0", [1, 32], False),
        ("1", [1, 32], True),
        ("2", [1, 2], False),
    ]
    assert "Give --inputs" in command("layers", "m.py:images").out
    options = "--inputs", "red", "--normalisation", "0/1"
    assert "1 × 3 × 4 × 4" in command("layers", "m.py:images", *options).out


def test_pairs_of_folders(command, files):
    (files / "reddened").mkdir()
    for path in (files / "random").iterdir():
        pixels = np.array(Image.open(path)) + np.uint8([100, 0, 0])
        Image.fromarray(pixels).save(files / "reddened" / path.name)
    start = ["tcav", "m.py:images", "--inputs", "red", "--target", "1", "--with", "reddened"]
    start += ["--normalisation", "0/1"]
    assert command(*start, "--without", "random").out.startswith("“reddened” raises")
    assert "one --without for each --with" in command(*start).err
    (files / "reddened" / "0.png").rename(files / "reddened" / "stray.png")
    assert "would be paired" in command(*start, "--without", "random").err
