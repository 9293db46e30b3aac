"""The wheel, installed outside the checkout, with every optional library out of reach."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPTIONAL = "distributed gymnasium openpyxl pyarrow timm torchvision transformers shap shapiq"
COMMAND = """
import sys
site, optional, *arguments = sys.argv[1:]
sys.path.insert(0, site)
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in optional.split() else find(name, *rest)
import conceptlens.cli
assert conceptlens.cli.__file__.startswith(site)
conceptlens.cli.main(arguments)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT], check=True)
    return folder


def run(site, folder, *arguments):
    command = [sys.executable, "-I", "-c", COMMAND, site, OPTIONAL, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_wheel_holds_all_of_the_package_and_nothing_else(site):
    def files(package):
        found = (file for file in package.rglob("*.*") if file.suffix != ".pyc")
        return {file.relative_to(package) for file in found}

    assert files(site / "conceptlens") == files(ROOT / "src" / "conceptlens")
    assert {each.name.split("-")[0] for each in site.iterdir()} == {"bin", "conceptlens"}


def test_the_demo_needs_no_extra(site, tmp_path):
    done = run(site, tmp_path, "demo", "--json")
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert printed["explanation"]["concepts"][0]["players"] == ["top left"]
    assert "corner mark" in (tmp_path / printed["report"]).read_text(encoding="utf-8")


def test_a_missing_extra_gives_the_command_that_installs_it(site, tmp_path):
    done = run(site, tmp_path, "layers", "timm:resnet18")
    assert done.returncode == 2 and 'pip install "conceptlens[hub]"' in done.stderr
