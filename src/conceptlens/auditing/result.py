"""What an audit found."""

import csv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.auditing.edits import Edit
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.files import PathLike, write_atomically
from conceptlens.core.result import Result
from conceptlens.core.version import versions

Previews = tuple[bytes | str, ...]

KINDS = {
    "mark": "a mark that recurs pixel for pixel",
    "region": "a kind of region",
    "colour": "the colours of the whole image",
    "texture": "the sharpness or grain of the whole image",
    "words": "a word or phrase",
}
# An edit deserves a look if it flips this share of the hosts more than its control does.
_MANY_FLIPS = 0.1
# So does a mark of this importance, since few classes have one by nature.
_NOTABLE_MARK = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Finding:
    """One concept of one class. ``Audit.to_frame`` describes the figures.

    Attributes:
        target: the class's index among the model's outputs.
        names: the best suggestions, if any fits.
        hosts: the number of inputs of other classes that it was added to.
        holders: the positions of the inputs that contain it, strongest first.
        strengths: how strongly each of those contains it.
        edit: adds it to an input.
        examples: previews of inputs that contain it.
        edited: previews of inputs of other classes, with it added.
        controls: previews of the same inputs, with the control edit.
    """

    concept: str
    label: Any
    target: int
    kind: str
    names: tuple[str, ...]
    importance: float
    flips: float
    control: float
    hosts: int
    cut_off: float
    holders: np.ndarray
    strengths: np.ndarray
    edit: Edit
    examples: Previews
    edited: Previews
    controls: Previews

    @property
    def title(self) -> str:
        """For example ``concept 3 (“watermark”)``."""
        return f"{self.concept} (“{self.names[0]}”)" if self.names else self.concept


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Audit(Result):
    """The concepts that each class relies on, the inputs that contain them, and their errors.

    Attributes:
        inputs: each input's file, or else its position among those given.
        texts: the inputs themselves, if they are texts.
        labels: each input's label, as it was given.
        classes: ``(n,)``, the index of each input's true class among the model's outputs.
        predicted: ``(n,)``, the index of each input's predicted class.
        findings: the record behind each row of ``to_frame``, with the edit that tests it.
        architecture: the model's number of outputs, and the width of ``layer``.
        layer: where the concepts of images were sought.
        normalisation: the model's normalisation of images, if it is known. The edits are in those
            units.
        levels: the mean and standard deviation of the images' values.
    """

    findings: tuple[Finding, ...]
    inputs: tuple[str | int, ...]
    texts: tuple[str, ...]
    labels: tuple[Any, ...]
    classes: np.ndarray
    predicted: np.ndarray
    architecture: tuple[int, ...]
    layer: str | None
    normalisation: Any
    levels: tuple[float, float] | None
    model: str
    seed: int
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def to_frame(self) -> pd.DataFrame:
        """One row per concept; within a class, the most relied on first.

        ``importance`` is the concept's share of the gap in log-odds between its class and the
        others. ``share`` is the share of the class's inputs that contain it. ``flips`` is the
        share of other classes' inputs that move to the class when it is added, and ``control`` is
        the same for a similar edit without it. ``errors`` adds two counts: inputs of other classes
        that contain it and are taken for the class, and the extra mistakes on the class's own
        inputs that lack it.
        """
        columns = ["label", "concept", "name", "kind", "importance", "share", "flips", "control"]
        columns += ["accuracy_with", "accuracy_without", "errors", "cut_off"]
        return pd.DataFrame([self._row(each) for each in self.findings], columns=columns)

    def affected(self, concept: str | int) -> pd.DataFrame:
        """The inputs of any class that contain a concept, strongest first.

        The columns are ``input`` (its path, else its position), ``label``, ``strength``,
        ``correct``, and for texts ``text``.
        """
        found = self._finding(concept)
        rows = found.holders.tolist()
        columns = {
            "input": [self.inputs[row] for row in rows],
            "label": [self.labels[row] for row in rows],
            "strength": found.strengths,
            "correct": (self.predicted == self.classes)[rows],
        }
        return pd.DataFrame(
            columns | ({"text": [self.texts[k] for k in rows]} if self.texts else {})
        )

    def to_csv(self, folder: PathLike) -> None:
        """Write ``concepts.csv`` and ``affected.csv``, with spreadsheet formulas escaped."""
        lists = {each.concept: self.affected(each.concept) for each in self.findings}
        affected = pd.concat(lists, names=["concept"]).reset_index(0) if lists else pd.DataFrame()
        for name, frame in (("concepts", self.to_frame()), ("affected", affected)):
            text = frame.map(_as_text).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
            write_atomically(Path(folder, f"{name}.csv"), text.encode("utf-8-sig", "replace"))

    def summary(self) -> str:
        accuracy = (self.predicted == self.classes).mean()
        scope = (
            f"The model is right on {accuracy:.0%} of {len(self.labels):,} inputs in "
            f"{len(np.unique(self.classes))} classes."
        )
        if not (suspects := self._suspects):
            return f"No concept flips other classes' inputs more than its control does. {scope}"
        first, row = suspects[0], self._row(suspects[0])
        others = f"{len(suspects) - 1} more concept{'s' * (len(suspects) > 2)}"
        more = f" {others} can flip other classes too." * (len(suspects) > 1)
        return (
            f"Look first at {first.title} in the class “{first.label}”: adding it to inputs of "
            f"other classes flips {first.flips:.0%} of them, while a control edit flips "
            f"{first.control:.0%}. It is {KINDS[first.kind]}, found in {row['share']:.0%} of the "
            f"class.{more} A real part of a class flips predictions too, so judge by the "
            f"examples. {scope}"
        )

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame().drop(columns=["accuracy_with", "accuracy_without", "cut_off"])

    @property
    def _suspects(self) -> list[Finding]:
        """Those whose edit flips many hosts. A region is the likeliest to be part of its class."""
        found = [
            each
            for each in self.findings
            if each.flips - each.control >= _MANY_FLIPS
            or (each.kind == "mark" and each.importance >= _NOTABLE_MARK)
        ]
        return sorted(found, key=lambda each: (each.kind == "region", -each.importance))

    def _finding(self, concept: str | int) -> Finding:
        """By ``concept 3``, 3, or a name that only one concept has."""
        named = [f for f in self.findings if f.concept in (str(concept), f"concept {concept}")]
        named = named or [each for each in self.findings if each.names[:1] == (concept,)]
        named = named or [each for each in self.findings if concept in each.names]
        if len(named) > 1:
            raise ConceptLensError(
                f"Several concepts are called {concept!r}. "
                f"Give one of {', '.join(each.concept for each in named)}."
            )
        if not named:
            known = [each.concept for each in self.findings]
            hint = suggest(concept, known) if known else "It found none."
            raise ConceptLensError(f"The audit has no concept {concept!r}. {hint}")
        return named[0]

    def _row(self, found: Finding) -> dict[str, Any]:
        holds = np.isin(np.arange(len(self.labels)), found.holders)
        is_own, is_chosen = self.classes == found.target, self.predicted == found.target
        having, lacking = is_chosen[is_own & holds], is_chosen[is_own & ~holds]
        rates = [float(each.mean()) if len(each) else np.nan for each in (having, lacking)]
        missed = np.nan_to_num((rates[0] - rates[1]) * len(lacking)).clip(min=0)
        shown = ("label", "concept", "kind", "importance", "flips", "control", "cut_off")
        return {name: getattr(found, name) for name in shown} | {
            "name": found.names[0] if found.names else None,
            "share": len(having) / is_own.sum(),
            "accuracy_with": rates[0],
            "accuracy_without": rates[1],
            "errors": int((holds & ~is_own & is_chosen).sum() + round(missed)),
        }


def _as_text(cell: object) -> object:
    """Spreadsheets run a cell that starts with one of these, quoted or not."""
    is_formula = isinstance(cell, str) and cell.lstrip(" \t\r\n").startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
