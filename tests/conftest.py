import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup():
    """A test's random weights must not depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which is not part of the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("CONCEPTLENS_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent: set CONCEPTLENS_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def hub():
    """``hub(spec)`` loads a pretrained model once, and skips when it cannot be downloaded."""
    from conceptlens import ConceptLensError, load_model

    loaded = {}

    def load(spec):
        pytest.importorskip("timm" if spec.startswith("timm:") else "transformers")
        if spec not in loaded:
            try:
                loaded[spec] = load_model(spec)
            except ConceptLensError as error:
                if not isinstance(error.__cause__, OSError):
                    raise
                pytest.skip(str(error))
        return loaded[spec]

    return load


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """``command(*arguments)`` runs the command line in a fresh folder."""
    from conceptlens.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code or 0, out=out, err=err)

    return run
