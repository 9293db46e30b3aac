"""What an experiment is given, what it returns, and how experiments are found."""

from __future__ import annotations

import ast
import importlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import conceptlens as cl

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_FOLDER = Path(os.environ.get("CONCEPTLENS_DATA", "../shared/data"))
PRESETS = ("smoke", "laptop", "paper")
T = TypeVar("T")


class MissingData(cl.ConceptLensError):
    """A data set is absent. The message says where to download it."""


@dataclass(frozen=True)
class Claim:
    """One statement of a paper, and the verdict of this run on it.

    Attributes:
        claim: a short name, unique within the experiment.
        measured: numbers, alone or in lists and dictionaries; if it was not run, the reason.
        holds: computed from ``measured``; None if it was not run.
        criterion: what ``measured`` must satisfy, fixed before the run.
    """

    claim: str
    measured: Any
    holds: bool | None
    criterion: str = ""

    @property
    def verdict(self) -> str:
        return "not run" if self.holds is None else "holds" if self.holds else "does not hold"

    def to_json(self) -> dict[str, Any]:
        return {
            "claim": self.claim,
            "measured": _plain(self.measured),
            "holds": None if self.holds is None else bool(self.holds),
            "criterion": self.criterion,
        }


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The preset, the folder of data sets, the folder for figures, and where to train."""

    preset: str
    data: Path
    out: Path
    seed: int = 0
    device: str = "cpu"

    def choose(self, *, smoke: T, laptop: T, paper: T) -> T:
        """The value for this run's preset."""
        return {"smoke": smoke, "laptop": laptop, "paper": paper}[self.preset]

    def seeds(self, count: int) -> range:
        """For an experiment that repeats itself. Runs with different seeds share none of them."""
        return range(self.seed * count, (self.seed + 1) * count)

    def path(self, name: str) -> Path:
        """Where to write the file ``name``."""
        self.out.mkdir(parents=True, exist_ok=True)
        return self.out / name

    def keep(self, figure: Figure, name: str) -> None:
        """Write ``figure`` as ``name.png``."""
        figure.savefig(self.path(f"{name}.png"), dpi=self.choose(smoke=30, laptop=90, paper=200))


def catalogue() -> dict[str, str]:
    """Each experiment's name and description, read without importing it."""
    found = {}
    for file in sorted((Path(__file__).parent / "catalogue").glob("[!_]*.py")):
        description = ast.get_docstring(ast.parse(file.read_bytes())) or ""
        found[file.stem.replace("_", "-")] = description.partition("\n")[0]
    return found


def run(name: str, setup: Setup) -> list[Claim]:
    """Run the experiment ``name``."""
    module = importlib.import_module(f"experiments.catalogue.{name.replace('-', '_')}")
    return list(module.run(setup))


def _plain(value: Any) -> Any:
    """``value`` in JSON's types, which have no NaN or infinity."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
