"""Each example runs as a stranger would run it, and finds what was planted for it."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
NOTEBOOK = EXAMPLES / "explain_text.ipynb"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """``example(name, *arguments)`` runs a script in a fresh folder, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        script = str(EXAMPLES / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        before = set(tmp_path.iterdir())
        variables = runpy.run_path(script, run_name="__main__")
        assert set(tmp_path.iterdir()) - before == {tmp_path / "conceptlens-out"}
        assert (tmp_path / "conceptlens-out" / name / "report.html").is_file()
        return SimpleNamespace(**variables)

    return run


def test_a_loan_needs_income_and_job_together(example):
    explanation = example("explain_table").explanation
    strongest = explanation.concepts[0]
    assert (explanation.target_name, strongest.name) == ("approved", "income AND job")
    # The planted rule takes the chance of approval from 5% to 95%. The two columns gain that
    # only together against the reference rows that lack both.
    lack_both = (45 / 70) * 0.6
    assert strongest.effect == pytest.approx(2 * np.log(0.95 / 0.05) * lack_both, rel=0.25)


def test_the_table_may_be_ones_own(example, tmp_path):
    colours = ["green", "green", "red"] * 100
    fruit = {"ripe": [c == "red" for c in colours], "colour": colours, "grams": range(300)}
    pd.DataFrame(fruit).to_csv(tmp_path / "fruit.csv", index=False)
    run = example("explain_table", "fruit.csv", "--label-column", "ripe", "--row", "2")
    assert run.explanation.concepts[0].name == "colour"


def test_the_biographies_are_repaired(example, data):
    run = example("repair_biographies", str(data.resolve() / "bios"))
    assert (run.before.outcome, run.after.outcome) == ("failed", "passed")
    assert run.repair.is_proved and run.by_group["after"].min() >= 0.85


def test_the_notebook_finds_the_negation(hub, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    hub("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    probe = "print(*(e.concepts[0].name for e in [explanation, *recurring]), sep='\\n')"
    notebook.cells.append(nbformat.v4.new_code_cell(probe))
    nbclient.execute(notebook, cwd=str(tmp_path))

    printed = "".join(output.text for output in notebook.cells[-1].outputs)
    assert printed.splitlines() == ["not AND bad"] * 4
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert any("image/png" in data for data in shown)
    assert any("<iframe" in data.get("text/html", "") for data in shown)
    assert (tmp_path / "conceptlens-out/explain_text/report.html").is_file()


def test_the_notebook_is_stored_without_outputs():
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.parametrize("model", ["timm:resnet50.a1_in1k", "hf:google/vit-base-patch16-224"])
def test_zebras_are_known_by_stripes_more_than_dots(example, hub, model):
    hub(model)
    table = example("texture_concepts", "--model", model).result.to_frame()
    effects = table.groupby("concept")["effect"].mean()
    assert effects["striped"] > max(effects["dotted"], 0)


def test_a_knock_is_known_by_its_spike(example):
    run = example("series_concepts")
    table = run.result.to_frame().set_index("concept")
    assert table["effect"].idxmax() == "spike"
    assert table.loc["spike", "q_value"] <= 0.05 < table.loc["hum", "q_value"]
    window = run.knocks[0, :, 0].reshape(8, -1).sum(dim=1).argmax().item()
    assert window in run.explanation.concepts[0].indices


def test_the_leading_concept_is_the_watermark(example, hub):
    hub("timm:resnet18.a1_in1k")
    found = example("discover_shortcut").found
    assert found.importance[0] > 0.5
    assert found.q_values[0] <= 0.05
    # The mark lies in the bottom right sixth of each photo.
    heats = np.stack([firing.heat for firing in found.firings[0]])
    for heat in heats:
        row, column = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / heat.shape
        assert row > 2 / 3 and column >= 1 / 2
