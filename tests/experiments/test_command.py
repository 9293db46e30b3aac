import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from experiments import __main__ as command
from experiments import records
from experiments.datasets import locate
from experiments.frame import DEFAULT_FOLDER, Claim, MissingData, Setup, catalogue, run


@pytest.mark.parametrize("name", catalogue())
def test_smoke_preset(name, tmp_path):
    try:
        claims = run(name, Setup(preset="smoke", data=DEFAULT_FOLDER, out=tmp_path))
    except MissingData as error:
        pytest.skip(str(error))
    assert catalogue()[name]
    assert len({claim.claim for claim in claims}) == len(claims)
    judged = [claim for claim in claims if claim.holds is not None]
    assert judged and all(claim.criterion and claim.measured is not None for claim in judged)
    json.dumps([claim.to_json() for claim in claims], allow_nan=False)


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """``toy(function, *options)`` runs ``function`` as the experiment ``a-toy``."""
    monkeypatch.setattr(command, "catalogue", lambda: {"a-toy": "A toy."})
    monkeypatch.chdir(tmp_path)

    def start(function, *options):
        module = SimpleNamespace(run=function)
        monkeypatch.setitem(sys.modules, "experiments.catalogue.a_toy", module)
        return command.main(["a-toy", *options])

    return start


def three_verdicts(setup):
    print("chatter")
    return [
        Claim("yes", {"preset": setup.preset, "curve": np.array([1, np.nan])}, np.True_),
        Claim("no", np.float32(0.5), False, "above 1"),
        Claim("absent", "no data", None),
    ]


def test_standard_output_holds_only_the_json(toy, capsys, tmp_path):
    assert toy(three_verdicts, "--json", "--out", "here") == 0
    record = json.loads(capsys.readouterr().out)
    assert [claim["holds"] for claim in record["claims"]] == [True, False, None]
    assert record["claims"][0]["measured"] == {"preset": "laptop", "curve": [1, None]}
    assert json.loads((tmp_path / "here/claims.json").read_text()) == record


def test_verdicts_in_words(toy, capsys):
    assert toy(three_verdicts) == 0
    lines = set(capsys.readouterr().out.splitlines())
    assert {"yes: holds", "no: does not hold", "absent: not run"} <= lines


def test_missing_data_gives_the_address(toy, capsys, tmp_path):
    assert toy(lambda setup: locate(setup.data, "adult/adult.data"), "--json", "--data", ".") == 2
    out, err = capsys.readouterr()
    assert not out and "https://archive.ics.uci.edu" in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", [("--out", "file/in"), ("--device", "abacus"), ("--seed", "-1")])
def test_a_bad_option_is_refused_before_the_work(toy, capsys, tmp_path, option):
    (tmp_path / "file").touch()
    assert toy(lambda setup: pytest.fail("the work began"), *option) == 2
    assert option[0] in capsys.readouterr().err


@pytest.fixture
def pages(monkeypatch, tmp_path):
    files = SimpleNamespace(tables=tmp_path / "tables.md", manual=tmp_path / "manual.md")
    files.tables.write_text("Before.\n<!-- claims: a-toy -->\nstale\n<!-- end -->\nAfter.\n")
    files.manual.write_text("<!-- failures: a-toy -->\nstale\n<!-- end -->\n")
    monkeypatch.setattr(records, "TABLES", files.tables)
    monkeypatch.setattr(records, "MANUAL", files.manual)
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    monkeypatch.setattr(records, "catalogue", lambda: {"a-toy": "A toy."})
    return files


def test_every_claim_reaches_the_tables_and_every_failure_the_manual(toy, pages):
    def claims(setup):
        extra = [Claim("late", 2, False)] if setup.seed == 2 else []
        shaky = Claim("shaky", {"a_b": 0.12345, "long": [0] * 9}, setup.seed != 1, "|x| < 1")
        return [*three_verdicts(setup), shaky, *extra]

    for seed in "2", "0", "1":
        assert toy(claims, "--record", "--seed", seed) == 0
    text = pages.tables.read_text()
    assert text.startswith("Before.") and text.endswith("After.\n") and "stale" not in text
    assert [line for line in text.splitlines() if line.startswith("| ")][1:] == [
        "| yes |  | preset: laptop, curve: (1, none) | holds |",
        "| no | above 1 | 0.5 | **fails** |",
        "| absent |  | no data | not run |",
        "| shaky | \\|x\\| < 1 | a b: 0.123 | **fails** with seed 1 |",
        "| late |  | in the record | **fails** |",
    ]
    assert [line for line in pages.manual.read_text("utf-8").splitlines() if "> " in line] == [
        "> `a-toy`, seeds 0, 1, 2: 1 of 5 claims hold.",
        "> - “no” **fails**",
        "> - “absent” not run",
        "> - “shaky” **fails** with seed 1",
        "> - “late” **fails**",
    ]


@pytest.mark.parametrize("page", ["tables", "manual"])
def test_an_experiment_cannot_be_left_out_of_a_page(pages, page):
    getattr(pages, page).write_text("Nothing.")
    with pytest.raises(ValueError, match="a-toy"):
        records.pages()


def test_a_smoke_run_is_not_recorded(toy, pages):
    assert toy(three_verdicts, "--record", "--preset", "smoke") == 2


def test_the_pages_have_the_recorded_claims():
    pages = records.pages().items()
    stale = [file.name for file, text in pages if file.read_text(encoding="utf-8") != text]
    assert stale == [], "Run python -m experiments.records"
