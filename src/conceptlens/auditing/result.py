"""What an audit found."""

import csv
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.files import PathLike, write_atomically
from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.text import printable_lines
from conceptlens.core.version import versions
from conceptlens.edits.base import Edit

Previews = tuple[bytes | str, ...]

KINDS = {
    "mark": "a mark that recurs pixel for pixel",
    "region": "a kind of region",
    "colour": "the colours of the whole image",
    "texture": "the sharpness or grain of the whole image",
    "words": "a word or phrase",
}
# An edit deserves a look if it flips this share of the inputs more than its control does.
# That is four of the 32 images that it is tried on, where one or two may flip by chance.
_MANY_FLIPS = 0.1
# So does a mark of this importance, since few classes have one by nature. It is a judgement.
_NOTABLE_MARK = 0.1
# What a report shows, and so all that an audit keeps of the inputs.
_LEADING = 4  # Concepts that come with their edit and its control.
_WITH_EXAMPLES = 60  # Concepts that come with examples, those included.
LEADING_EXAMPLES = 8  # The examples of a leading concept.
MINOR_EXAMPLES = 4  # The examples of any other.
EDITS_SHOWN = 4  # The inputs on which an edit is shown.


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
        examples: previews of inputs that contain it. Like the next two, only those that the
            report shows.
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
        inputs: each input's file, relative to the set's folder, or else its position.
        texts: the inputs themselves, if they are texts. They are not saved with the result.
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
    texts: tuple[str, ...] = field(default=(), metadata={"stored": False})
    labels: tuple[Any, ...]
    classes: np.ndarray
    predicted: np.ndarray
    architecture: tuple[int, ...]
    layer: str | None
    normalisation: Any
    levels: tuple[float, float] | None
    model: str
    seed: int
    notes: tuple[Note, ...] = ()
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
        ``correct``, and for texts ``text``, which a saved audit does not keep.
        """
        return self._affected(self._finding(concept))

    def to_csv(self, folder: PathLike) -> None:
        """Write ``concepts.csv`` and ``affected.csv``, with formulas and controls escaped."""
        lists = {each.concept: self._affected(each) for each in self.findings}
        affected = pd.concat(lists, names=["concept"]).reset_index(0) if lists else pd.DataFrame()
        for name, frame in (("concepts", self.to_frame()), ("affected", affected)):
            text = frame.map(_as_text).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
            write_atomically(Path(folder, f"{name}.csv"), text.encode("utf-8-sig"))

    def summary(self) -> str:
        accuracy = (self.predicted == self.classes).mean()
        scope = (
            f"The model is right on {accuracy:.0%} of {len(self.labels):,} inputs in "
            f"{len(np.unique(self.classes))} classes."
        )
        suspects = self._suspects
        if not suspects:
            return f"No concept flips other classes' inputs more than its control does. {scope}"
        first, *others = suspects
        row = self._row(first)
        more = ""
        if others:
            noun = "concept" if len(others) == 1 else "concepts"
            more = f" {len(others)} more {noun} can flip other classes too."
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
    def _input_kind(self) -> str:
        """The ``Examples.kind`` of the audited inputs. Only images are searched in a layer."""
        return "text" if self.layer is None else "image"

    @property
    def _suspects(self) -> list[Finding]:
        """Those whose edit flips many inputs. A region is the likeliest to be part of its class."""
        found = [
            each
            for each in self.findings
            if each.flips - each.control >= _MANY_FLIPS
            or (each.kind == "mark" and each.importance >= _NOTABLE_MARK)
        ]
        return sorted(found, key=lambda each: (each.kind == "region", -each.importance))

    def _ranked(self) -> list[Finding]:
        """The suspects, and then the others by importance."""
        by_importance = sorted(self.findings, key=lambda each: -each.importance)
        return list(dict.fromkeys([*self._suspects, *by_importance]))

    def _reported(self) -> tuple[list[Finding], list[Finding]]:
        """The concepts that a report shows with all their evidence, and with a few examples."""
        ranked = self._ranked()
        leading = min(len(self._suspects), _LEADING)
        return ranked[:leading], ranked[leading:_WITH_EXAMPLES]

    def _without_unreported(self) -> Self:
        """Without the previews that its report does not show, since its file gets passed on."""
        leading, minor = self._reported()

        def trimmed(found: Finding) -> Finding:
            examples = found.examples[:MINOR_EXAMPLES] if found in minor else ()
            return replace(found, examples=examples, edited=(), controls=())

        findings = (each if each in leading else trimmed(each) for each in self.findings)
        return replace(self, findings=tuple(findings))

    def _affected(self, found: Finding) -> pd.DataFrame:
        rows = found.holders
        columns = {
            "input": [self.inputs[row] for row in rows],
            "label": [self.labels[row] for row in rows],
            "strength": found.strengths,
            "correct": self.predicted[rows] == self.classes[rows],
        }
        if self.texts:
            columns["text"] = [self.texts[row] for row in rows]
        return pd.DataFrame(columns)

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

    @cached_property
    def _class_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each class, its inputs, and those of them that the model gets right."""
        is_right = self.predicted == self.classes
        return np.bincount(self.classes), np.bincount(self.classes, is_right)

    def _row(self, found: Finding) -> dict[str, Any]:
        sizes, rights = self._class_counts
        size = sizes[found.target]
        is_own = self.classes[found.holders] == found.target
        is_chosen = self.predicted[found.holders] == found.target
        having = int(is_own.sum())
        lacking = size - having
        right_having = int((is_own & is_chosen).sum())
        accuracy_with = _share(right_having, having)
        accuracy_without = _share(rights[found.target] - right_having, lacking)
        false_alarms = (~is_own & is_chosen).sum()
        extra_misses = np.nan_to_num((accuracy_with - accuracy_without) * lacking).clip(min=0)
        return {
            "label": found.label,
            "concept": found.concept,
            "name": found.names[0] if found.names else None,
            "kind": found.kind,
            "importance": found.importance,
            "share": having / size,
            "flips": found.flips,
            "control": found.control,
            "accuracy_with": accuracy_with,
            "accuracy_without": accuracy_without,
            "errors": int(false_alarms + round(extra_misses)),
            "cut_off": found.cut_off,
        }


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else np.nan


def _as_text(cell: object) -> object:
    """A cell that neither a spreadsheet runs, quoted or not, nor a terminal obeys."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip(" \t\r\n").startswith(("=", "+", "-", "@"))
    return printable_lines(f"'{cell}" if is_formula else cell)
