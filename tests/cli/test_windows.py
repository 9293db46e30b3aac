import json
import ntpath
import os
import sys
from types import SimpleNamespace

import pytest
import typer.core

from conceptlens import cli


@pytest.fixture
def typed(monkeypatch, tmp_path, capsys):
    """Run a command line as a shell of Windows hands it over, and give its players."""
    windows = SimpleNamespace(**vars(os) | {"name": "nt", "path": ntpath})
    monkeypatch.setattr(cli, "os", windows)
    monkeypatch.setattr(typer.core, "os", windows)
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setenv("MOOD", "awful")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text("def length():\n    return lambda ts: [len(t) for t in ts]")

    def run(*arguments):
        model = "%USERPROFILE%/m.py:length"
        monkeypatch.setattr(sys, "argv", ["conceptlens", "explain", model, "--json", *arguments])
        with pytest.raises(SystemExit, match="0"):
            cli.main()
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("text", ["nice but $$$", "a %MOOD% film", "~", "*"])
def test_a_text_stays_as_typed(typed, text):
    assert typed("--text", text)["prediction"] == len(text)
    assert typed(f"--text={text}")["prediction"] == len(text)


def test_paths_are_expanded(typed, tmp_path):
    (tmp_path / "reviews.txt").write_text("not bad\nfine")
    found = typed("--text-file", "rev*.txt", "--out", "~/kept")
    assert [each["prediction"] for each in found["explanations"]] == [7, 4]
    assert (tmp_path / "kept" / "report.html").exists()
