import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch

MODELS = """
from torch import nn

def rows():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

def images():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 64, 2))
"""
ROWS = ("study", "m.py:rows", "--weights", "late.pt", "--table", "t.csv", "--label-column", "y")


@pytest.fixture(autouse=True)
def table(tmp_path):
    (tmp_path / "m.py").write_text(MODELS)
    for seed, name in enumerate(("early", "late")):
        with seeded_torch(seed):
            torch.save(
                cl.load_model(f"{tmp_path}/m.py:rows").model.state_dict(), tmp_path / f"{name}.pt"
            )
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 3)), columns=list("abc"))
    frame.assign(y=[0, 1] * 4).to_csv(tmp_path / "t.csv", index=False)
    return frame


def test_a_table_with_a_checkpoint_equals_the_library_and_resumes(command, table):
    found = pd.DataFrame(
        json.loads(command(*ROWS, "--checkpoint", "early.pt", "--json").out)["rows"]
    )
    inputs = torch.tensor(table.to_numpy())
    expected = cl.study(
        cl.load_model("m.py:rows", weights="late.pt"),
        inputs,
        [0, 1] * 4,
        baseline=cl.Tau(1),
        reference=inputs,
        checkpoints={"early": "early.pt"},
    ).to_frame()
    exact = ["checkpoint", "order", "consistency", "similarity", "adversarial"]
    pd.testing.assert_frame_equal(found[exact], expected[exact], rtol=1e-3)
    assert "0 of 56 sets of masks" in command(*ROWS).err


def test_two_models_side_by_side(command):
    rows = json.loads(command(*ROWS, "--compare-weights", "early.pt", "--json").out)["rows"]
    assert [row["model"] for row in rows] == ["late.pt"] * 3 + ["early.pt"] * 3


def test_folders_of_pictures(command):
    rng = np.random.default_rng(0)
    for number in range(6):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            f"images/{number % 2}/{number}.png"
        )
    options = ("--images", "images", "--players", "patches:2", "--per-class", 2, "--out", "out")
    options += ("--normalisation", "0/1")
    assert "Over 4 samples" in command("study", "m.py:images", *options).out
    assert cl.load("out/result.conceptlens").omitted == {}
