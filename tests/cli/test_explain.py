import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import conceptlens as cl

MODELS = """
import torch

def table():
    print("a chatty model")
    return lambda rows: 2.0 * (rows["age"] > 45) * (rows["job"] == "pilot")

def words():
    return lambda texts: [float("not" in text and "bad" in text) for text in texts]

def image():
    return lambda images: images[:, 0, :4, :4].mean(dim=(1, 2))
"""
ROW = ("explain", "models.py:table", "--table", "people.csv", "--label-column", "rich", "--row")


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "people.csv").write_text("age,job,rich\n20,cook,no\n60,pilot,yes\n30,cook,no\n")


def test_a_row_as_json_and_its_report_again(command):
    found = json.loads(command(*ROW, 1, "--json", "--out", "first").out)
    effect = pytest.approx(2 - 2 / 3)  # One of the three reference rows is an old pilot too.
    assert found["concepts"] == [
        {"players": ["age", "job"], "indices": [0, 1], "kind": "and", "effect": effect}
    ]
    assert (found["players"], found["intercept"]) == (["age", "job"], pytest.approx(2 / 3))
    assert cl.load("first/result.conceptlens").fidelity == found["fidelity"] == pytest.approx(1)
    assert command("report", "first/result.conceptlens", "--out", "second").status == 0
    assert Path("second/report.html").read_text() == Path("first/report.html").read_text()


def test_an_image(command):
    picture = Image.new("RGB", (8, 8))
    picture.paste((255, 0, 0), (0, 0, 4, 4))
    picture.save("red.png")
    options = ("--image", "red.png", "--players", "patches:2", "--baseline", "0", "--json")
    assert "--normalisation 0/1" in command("explain", "models.py:image", *options).err
    options += ("--normalisation", "0/1")
    (concept,) = json.loads(command("explain", "models.py:image", *options).out)["concepts"]
    assert (concept["players"], concept["effect"]) == (["cell 0"], pytest.approx(1))


def test_text_stays_text_and_nothing_is_overwritten(command):
    for _ in range(2):
        run = command(
            "explain", "models.py:words", "--text", "[b]not \x1b bad", "--players", "phrases:9"
        )
        assert "[b]" in run.out
        assert "\x1b" not in run.out
    assert len(list(Path("conceptlens-out").glob("*/report.html"))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*ROW, 3), "no row 3"),
        ((*ROW, 1, "--label-column", "rick"), "'rich'"),
        ((*ROW, 1, "--players", "colums"), "'columns'"),
        ((*ROW, 1, "--out", "people.csv/out"), "writable"),
        (("explain", "models.py:table"), "one input"),
        (("explain", "missing.py:table", "--text", "a"), "missing.py"),
        (("report", "people.csv"), "not a conceptlens result"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(command, arguments, message):
    run = command(*arguments)
    assert (run.status, run.out) == (2, "")
    assert message in run.err
    assert not Path("conceptlens-out").exists()


def test_import_and_help_load_nothing_heavy():
    script = (
        "import sys, conceptlens.cli\n"
        "try: conceptlens.cli.main(['--help'])\n"
        "except SystemExit: pass\n"
        "sys.exit(str({'torch', 'numpy', 'pandas', 'matplotlib'} & set(sys.modules)))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stderr.strip() == "set()"
    assert "explain" in run.stdout


def test_the_demo_exposes_its_shortcut_and_removes_it(command):
    found = json.loads(command("demo", "--json").out)
    assert "in the class “8”" in found["audit"]["summary"]
    assert found["check"]["passed"] and not found["repair"]["problems"]
    strongest = found["explanation"]["concepts"][0]
    assert strongest["players"] == ["top left"]
    assert strongest["effect"] > 0
    for layer in ("shapes", "hidden"):
        rows = [row for row in found["tcav"]["rows"] if row["layer"] == layer]
        best = max(rows, key=lambda row: row["effect"])
        assert best["concept"] == "corner mark"
        assert best["q_value"] < 0.05


@pytest.mark.parametrize(("rows", "count"), [(("all",), 3), (("1-2",), 2), ((0, "--row", 1), 2)])
def test_many_rows(command, rows, count):
    found = json.loads(command(*ROW, *rows, "--baseline", "mean", "--json").out)
    assert len(found["explanations"]) == count
    assert (found["rows"][0]["concept"], found["rows"][0]["found"]) == ("age AND job", 1)


def test_a_file_of_texts(command):
    Path("texts.txt").write_text("not bad\nbad it is not\n")
    run = command("explain", "models.py:words", "--text-file", "texts.txt", "--text", "not good")
    assert "“not AND bad”, is in 2 of the 2 inputs" in run.out


def test_comparing_baselines(command):
    start = ("explain", "models.py:words", "--text", "not bad")
    found = json.loads(command(*start, "--baseline", "remove", "--baseline", "x", "--json").out)
    assert [row["verdict"] for row in found["rows"]] == ["keeps sign and size"]
    assert "Under 2 baselines" in command(*start, "--compare-baselines").out
    assert "one input" in command(*start, "--text", "b", "--compare-baselines").err
    assert "0-99" in command(*ROW, "2-1").err


def test_a_gap_by_a_column_that_the_model_never_sees(command):
    options = (*ROW[:4], "--row", "all", "--baseline", "average", "--gap")
    run = command(*options, "Rich", "--out", "gap")
    assert "on average 2 higher for “yes” than for “no”" in run.out and "Shares of" in run.out
    assert cl.load("gap/result.conceptlens")[0].players == ("age", "job")
    assert "The gap of 2 between" in Path("gap/report.html").read_text()
    shares = json.loads(command(*options, "rich=yes", "--json").out)["gap"]
    assert [(row["share"], row["lower"]) for row in shares] == [(pytest.approx(1), "not yes")] * 2
    assert "two groups" in command(*options, "age").err
    assert "has no value" in command(*options, "rich=maybe").err
