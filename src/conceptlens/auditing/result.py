"""What an audit found."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.auditing import headline
from conceptlens.auditing.findings import LEAK, Fact, Finding, Proxy, Slice
from conceptlens.auditing.groups import accuracy_by_group
from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.files import PathLike, write_atomically
from conceptlens.core.notes import Note
from conceptlens.core.result import Result
from conceptlens.core.text import listed, printable_lines
from conceptlens.core.version import versions

# What a report shows, and so all that an audit keeps of the inputs.
_LEADING = 4  # Concepts that come with their edit and its control.
_WITH_EXAMPLES = 60  # Concepts that come with examples, those included.
_LEAST_LEAD = 0.1  # Over chance, for backgrounds alone to count as right. It is a judgement.
_COLUMNS = ["label", "concept", "name", "kind", "importance", "share", "edit", "flips", "control"]
_COLUMNS += ["shift", "accuracy_with", "accuracy_without", "errors", "cut_off"]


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
        input_kind: ``"image"``, ``"text"``, ``"pair"`` or ``"row"``.
        without_subject: the balanced accuracy on the images' backgrounds alone, if it was tested.
        facts: the properties of the inputs that predict the label, and their duplicates.
        weak_slices, proxy_shares: the records behind ``slices`` and ``proxies``.
        groups: each input's group, if ``groups`` was given.
        previous: ``(n,)``, the previous model's ``predicted``, if one was given.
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
    input_kind: str
    without_subject: float | None = None
    facts: tuple[Fact, ...] = ()
    weak_slices: tuple[Slice, ...] = ()
    proxy_shares: tuple[Proxy, ...] = ()
    groups: tuple[str, ...] = ()
    previous: np.ndarray | None = None
    model: str
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    def to_frame(self) -> pd.DataFrame:
        """One row per concept; within a class, the most relied on first.

        ``edit`` is the one of ``add``, ``remove`` and ``swap`` that tells most. ``flips`` is the
        share of the edited inputs that cross the class's boundary, and ``control`` is the same for
        a similar edit that leaves the concept alone. ``shift`` is how far it moves their log-odds,
        as a share of the gap between the class and the others; ``previous`` is the same in a
        previous model. ``share`` is the share of the class's inputs that contain the concept, and
        ``importance`` is its effect on those × √share. ``errors`` counts those that its edits mend.
        """
        columns = _COLUMNS if self.previous is None else [*_COLUMNS, "previous"]
        return pd.DataFrame([self._row(each) for each in self.findings], columns=columns)

    def by_group(self) -> pd.DataFrame:
        """The ``accuracy`` for each ``label`` and ``group``, the worst first.

        ``low`` and ``high`` are Wilson's 95% interval. Groups of under ten ``inputs`` come last.
        ``error_rate`` is the rest: of two classes, the false positive and false negative rates.
        """
        if not self.groups:
            raise ConceptLensError("The audit has no groups. Give it groups= (--groups).")
        return accuracy_by_group(self.labels, self.groups, self.predicted == self.classes)

    def slices(self) -> pd.DataFrame:
        """The slices of a table on which the model errs most, the clearest first.

        Each was found on half the rows. ``error_rate`` is on the ``tested`` ones among the other
        half, and ``elsewhere`` on those that lie in no slice so far. ``p_value`` compares them.
        """
        rows = [
            asdict(each) | {"conditions": " and ".join(each.conditions)}
            for each in self.weak_slices
        ]
        return pd.DataFrame(rows, columns=[each.name for each in fields(Slice)])

    def proxies(self) -> pd.DataFrame:
        """For a table, each ``column``'s share of the gap in ``score`` between two groups.

        Each group is compared with the largest. The columns are those of ``Explanations.gap``.
        """
        if not self.groups or self.input_kind != "row":
            raise ConceptLensError("Proxies need a table, and its groups= (--groups).")
        return pd.DataFrame(
            map(asdict, self.proxy_shares), columns=[each.name for each in fields(Proxy)]
        )

    def changed(self) -> pd.DataFrame:
        """The inputs whose answer changed, with ``label``, ``previous`` and ``predicted``.

        Those that the previous model had right come first.
        """
        if self.previous is None:
            raise ConceptLensError(
                "The audit had no previous model. Give it previous= (--previous)."
            )
        rows = np.flatnonzero(self.previous != self.predicted)
        rows = rows[np.argsort(self.previous[rows] != self.classes[rows], kind="stable")]
        return self._listed(
            rows,
            previous=[self._label_of.get(k, "another class") for k in self.previous[rows].tolist()],
            predicted=[
                self._label_of.get(k, "another class") for k in self.predicted[rows].tolist()
            ],
        )

    def affected(self, concept: str | int) -> pd.DataFrame:
        """The inputs of any class that contain a concept, strongest first.

        The columns are ``input`` (its path, else its position), ``label``, ``strength``,
        ``correct``, and for texts ``text``, which a saved audit does not keep.
        """
        return self._affected(self._finding(concept))

    def to_csv(self, folder: PathLike) -> None:
        """Write ``concepts.csv`` and ``affected.csv``, with formulas and controls escaped.

        Also ``groups.csv``, ``proxies.csv``, ``slices.csv``, ``changed.csv`` and
        ``duplicates.csv``, where there are any.
        """
        lists = {each.concept: self._affected(each) for each in self.findings}
        affected = pd.concat(lists, names=["concept"]).reset_index(0) if lists else pd.DataFrame()
        twins = [pair for fact in self.facts for pair in fact.inputs]
        frames = {
            "concepts": self.to_frame(),
            "affected": affected,
            "groups": self.by_group() if self.groups else None,
            "proxies": self.proxies() if self.proxy_shares else None,
            "slices": self.slices() if self.weak_slices else None,
            "changed": None if self.previous is None else self.changed(),
            "duplicates": pd.DataFrame(twins, columns=["input", "duplicate"]) if twins else None,
        }
        for name, frame in frames.items():
            if frame is not None:
                text = frame.map(_as_text).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
                write_atomically(Path(folder, f"{name}.csv"), text.encode("utf-8-sig"))

    def summary(self) -> str:
        suspects = self._suspects
        needs_no_subject = self._needs_no_subject
        sentences = [
            headline.on_concepts(suspects, self.findings, without_subject=needs_no_subject)
        ]
        count = len(self._label_of)
        if suspects:
            first = suspects[0]
            share = self._row(first)["share"]
            sentences.append(headline.evidence(first, self._description(first), share))
        if needs_no_subject:
            sentences.append(
                f"On the backgrounds alone its balanced accuracy is {self.without_subject:.0%}, "
                f"where chance is {1 / count:.0%}."
            )
        if self.previous is not None:
            any_is_new = any(each.is_newly_relied_on for each in suspects)
            sentences.append(headline.on_changes(self.changed(), any_is_new=any_is_new))
        sentences += headline.on_data(self.facts)
        if self.groups:
            sentences.append(headline.on_groups(self.by_group()))
        if self.proxy_shares:
            sentences.append(headline.on_proxies(self.proxy_shares))
        if self.input_kind == "row":
            sentences.append(headline.on_slices(self.weak_slices))
        accuracy = (self.predicted == self.classes).mean()
        scope = f"{len(self.labels):,} inputs in {count} classes"
        sentences.append(f"The model is right on {accuracy:.0%} of {scope}.")
        return " ".join(sentences)

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame().drop(columns=["accuracy_with", "accuracy_without", "cut_off"])

    @cached_property
    def _label_of(self) -> dict[int, Any]:
        """For the classes that have inputs, in the model's order."""
        return dict(sorted(dict(zip(self.classes.tolist(), self.labels, strict=True)).items()))

    @property
    def _needs_no_subject(self) -> bool:
        """Whether the backgrounds alone give half of its lead over chance, or most answers."""
        if self.without_subject is None:
            return False
        sizes, rights = self._class_counts
        accuracy = (rights[sizes > 0] / sizes[sizes > 0]).mean()
        chance = 1 / len(self._label_of)
        # Otherwise a model near chance would be “right” on noise.
        is_above_chance = self.without_subject >= chance + _LEAST_LEAD
        enough = min((accuracy + chance) / 2, max(0.5, 2 * chance))
        return bool(self.without_subject > enough and is_above_chance)

    @cached_property
    def _suspects(self) -> list[Finding]:
        """Those that deserve a look, the likeliest shortcut first."""
        found = (each for each in self.findings if each.deserves_a_look)
        return sorted(found, key=lambda each: each.suspicion, reverse=True)

    def _ranked(self) -> list[Finding]:
        """The suspects, and then the others by importance."""
        by_importance = sorted(self.findings, key=lambda each: -each.importance)
        return list(dict.fromkeys([*self._suspects, *by_importance]))

    def _reported(self) -> tuple[list[Finding], list[Finding]]:
        """The concepts that a report shows with all their evidence, and with a few examples."""
        ranked = self._ranked()
        leading = min(len(self._suspects), _LEADING)
        return ranked[:leading], ranked[leading:_WITH_EXAMPLES]

    def _columns_to_drop(self, findings: Sequence[Finding]) -> str:
        """The remedy for a model of tables that cannot be refitted."""
        named = [f"“{each.names[0]}”" for each in findings]
        leaks = [f"“{each.names[0]}”" for each in self.findings if each.family == LEAK]
        others = [name for name in leaks if name not in named]
        remedy = f"Drop {listed(named, limit=len(named))} from the table, and train it again."
        return remedy + (f" Drop {listed(others)} too, which may also leak." if others else "")

    def _description(self, found: Finding) -> str:
        if self.input_kind != "pair":
            return found.description
        side = ("first", "second")[getattr(found.addition, "sides", (0,))[0]]
        return f"{found.description} in the {side} text"

    def _shares(self, found: Finding) -> dict[Any, float]:
        """By label, the share of each class that contains the concept."""
        sizes, _ = self._class_counts
        having = np.bincount(self.classes[found.holders], minlength=len(sizes))
        return {label: float(having[k] / sizes[k]) for k, label in self._label_of.items()}

    def _affected(self, found: Finding) -> pd.DataFrame:
        rows = found.holders
        is_right = self.predicted[rows] == self.classes[rows]
        return self._listed(rows, strength=found.strengths, correct=is_right)

    def _listed(self, rows: np.ndarray, **more: Any) -> pd.DataFrame:
        columns = {
            "input": [self.inputs[row] for row in rows],
            "label": [self.labels[row] for row in rows],
            **more,
        }
        if self.texts:
            columns["text"] = [self.texts[row] for row in rows]
        return pd.DataFrame(columns)

    def _finding(self, concept: str | int) -> Finding:
        """By ``concept 3``, 3, or a name that only one concept has."""
        named = [f for f in self.findings if f.concept in (str(concept), f"concept {concept}")]
        named = named or [each for each in self.findings if each.names[:1] == (concept,)]
        named = named or [each for each in self.findings if concept in each.names]
        wanted = str(concept).casefold()
        named = named or [f for f in self.findings if wanted in map(str.casefold, f.names)]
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
        right_having = int((is_own & is_chosen).sum())
        return {
            "label": found.label,
            "concept": found.concept,
            "name": found.names[0] if found.names else None,
            "kind": found.kind,
            "importance": found.importance,
            "share": having / size,
            "edit": found.action,
            "flips": found.flips,
            "control": found.control,
            "shift": found.shift,
            "previous": found.previous,
            "accuracy_with": _share(right_having, having),
            "accuracy_without": _share(rights[found.target] - right_having, size - having),
            "errors": found.errors,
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
