import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import conceptlens as cl
from conceptlens.interplay.measured import MEASURES, Column, Measure

MODELS = """
import torch
from torch import nn

def rows():
    model = nn.Sequential(nn.Identity(), nn.Tanh(), nn.Linear(8, 2))
    model[2].weight.data[:] = model[2].bias.data[:] = 0
    model[2].weight.data[1, 0] = 4
    return model

def images():
    model = nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[3].weight.data = torch.tensor([[0.0, 0, 0], [20, 0, 0]])
    model[3].bias.data = torch.tensor([9.0, 0])
    return model
"""
TABLE = ["tcav", "m.py:rows", "--inputs", "inputs.csv", "--random", "random.csv", "--target", "1"]
TABLE += ["--concept", "used.csv", "--concept", "idle.csv", "--shuffles", "99", "--out", "out"]


def measures(*names):
    return [word for name in names for word in ("--measure", name)]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "m.py").write_text(MODELS)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 8))).add_prefix("x")
    table[:300].to_csv(tmp_path / "random.csv", index=False)
    table[:300].assign(kind=(table.x0 > 0) * 1).to_csv(tmp_path / "labelled.csv", index=False)
    rest = table[300:]
    rest[rest.x0 > 1][:9].to_csv(tmp_path / "inputs.csv", index=False)
    rest[rest.x0 > 0.5].to_csv(tmp_path / "used.csv", index=False)
    rest[rest.x1 > 0.5].to_csv(tmp_path / "idle.csv", index=False)
    return tmp_path


def test_measures_join_one_table_report_and_file(command, files):
    options = ["--layer", "0", "--layer", "1", *measures("ics", "basis", "interactions"), "--json"]
    done = command(*TABLE, *options)
    assert done.status == 0, done.err
    printed = json.loads(done.out)
    rows = {(row["concept"], row["layer"]): row for row in printed["rows"]}
    assert rows["used", "1"]["basis_share"] > 0.9 > 0.1 > rows["idle", "1"]["basis_share"]
    assert rows["used", "0"]["ics"] > 5 * abs(rows["idle", "0"]["ics"])
    assert [rows["used", layer]["basis_linear"] for layer in "01"] == [False, True]
    assert rows["used", "1"]["interaction_effect"] == 0  # A linear head has no interactions.
    assert any("not linear after 0" in note for note in printed["notes"])
    result = cl.load(files / "out" / "result.conceptlens")
    assert result.measures["ics"]["0"].values[1] == rows["idle", "0"]["ics"]
    assert (files / "out" / "report.html").read_text().count("<article") == 8
    assert len(cl.plot(result).axes) == 4


def test_a_new_measure_needs_only_its_entry(command, files, monkeypatch):
    column = Column(lambda result: result.scores.max(), "Highest", "the highest logit")
    monkeypatch.setitem(MEASURES, "top", Measure("integrated_sensitivity", {"top": column}))
    done = command(*TABLE, "--layer", "1", *measures("top"), "--json")
    assert done.status == 0, done.err
    highest = 4 * np.tanh(pd.read_csv(files / "inputs.csv").x0.max())
    assert json.loads(done.out)["rows"][0]["top"] == pytest.approx(highest)
    assert "top: the highest logit" in (files / "out" / "report.html").read_text()
    drawn = cl.plot(cl.load(files / "out" / "result.conceptlens"))
    assert len(drawn.axes) == 2


@pytest.mark.parametrize("options", [[], ["--relative"]])
def test_python_gives_what_the_command_gives(command, files, options):
    done = command(*TABLE, *options, "--layer", "1", *measures("ics", "basis", "interactions"))
    assert done.status == 0, done.err
    printed = cl.load(files / "out" / "result.conceptlens")
    names = ["used.csv", "idle.csv"] if options else ["random.csv"]
    random = pd.concat([pd.read_csv(files / name) for name in names])
    measured = cl.measure_concepts(
        "m.py:rows", "inputs.csv", printed.tcav, measures=list(printed.measures), random=random
    )
    pd.testing.assert_frame_equal(measured.to_frame(), printed.to_frame())


def test_a_labelled_table(command, files):
    options = ["--labelled", "labelled.csv", "--label-column", "kind", "--layer", "1", "--json"]
    done = command(*TABLE, *options, *measures("completeness", "shap"))
    assert done.status == 0, done.err
    used, idle = json.loads(done.out)["rows"]
    assert used["completeness"] > 0.8 and used["shap"] > 0.6 > 0.2 > idle["shap"]


@pytest.mark.parametrize("labelled", [[], ["--labelled", "classes"]])
def test_folders_of_pictures(command, files, labelled):
    random = np.random.default_rng(0)
    for name, count, red in (("classes/1", 40, 120), ("red", 10, 120), ("classes/0", 40, 0)):
        (files / name).mkdir(parents=True)
        for k in range(count):
            pixels = random.integers(0, 120, (4, 4, 3)) + np.array([red, 0, 0])
            Image.fromarray(pixels.astype(np.uint8)).save(files / name / f"{k}.png")
    sets = ["--inputs", "classes/1", "--random", "classes/0", "--concept", "red"]
    sets += labelled or ["--normalisation", "0/1"]
    options = ["--layer", "0", "--pooling", "mean", "--shuffles", "99", "--json"]
    done = command(
        "tcav", "m.py:images", *sets, *options, *measures("completeness", "interactions")
    )
    assert done.status == 0, done.err
    printed = json.loads(done.out)
    assert printed["rows"][0]["completeness"] > 0.8
    assert any("no labelled set" in note for note in printed["notes"]) == (not labelled)


def test_a_measure_that_fails_loses_nothing_else(command, files):
    done = command(*TABLE, "--concept", "used.csv", "--layer", "1", *measures("ics"))
    assert done.status == 2 and "duplicates" in done.err and "report.html" in done.err
    assert len(cl.load(files / "out" / "result.conceptlens").tcav.names) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (measures("shapley"), "Did you mean 'shap'"),
        (["--labelled", "labelled.csv"], "--measure completeness"),
        (["--labelled", "labelled.csv", *measures("shap")], "--label-column"),
        (["--labelled", "nowhere", *measures("shap")], "nowhere"),
    ],
)
def test_mistakes_are_caught_before_the_test(command, files, options, message):
    done = command(*TABLE, *options)
    assert done.status == 2 and message in " ".join(done.err.split())
    assert not (files / "out").exists()
