"""A model's measures on each kind of evidence: a concept's edits, the user's pairs, and groups."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from conceptlens.auditing.findings import ADD, REMOVE, SWAP, Finding, TestedEdit
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.measures import FAILED, FEWEST_TO_PASS, Measure
from conceptlens.auditing.reliance import ClassTrials, Reliance, gap_of, hosts_of
from conceptlens.auditing.rows.labelled import LabelledRows
from conceptlens.core.seeding import generator
from conceptlens.edits.base import EDITED, PLAIN
from conceptlens.edits.kinds.pairs import GivenPairs
from conceptlens.edits.kinds.refill import column_of, with_values
from conceptlens.edits.trial import paired_trial
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import Outputs

_TRIED = {
    ADD: "adding it to {:,} inputs of other classes",
    REMOVE: "removing it from {:,} inputs",
    SWAP: "swapping it in {:,} inputs",
}


class Evidence:
    """Measures one model on its labelled inputs, against the ``limit``."""

    def __init__(self, data: Labelled, limit: float, outputs: Outputs | None = None) -> None:
        self.data = data
        self._limit = limit
        self._runner = data.runner()
        self.outputs = self._runner(data.examples) if outputs is None else outputs

    def of_edit(self, found: Finding, tested: TestedEdit, count: int) -> Measure:
        rows = hosts_of(self.data, found.target, tested, count)
        tried = _TRIED[tested.action].format(len(rows))
        if len(rows) < 2:
            return Measure(tried, len(rows), 0.0, 0.0, self._limit)
        trials = ClassTrials(self.data, self._runner, self.outputs, found.target)
        away = tested.action != ADD
        drift = None
        if not away or found.kind == "frame":  # The edit applies on the other side too.
            others = self.data.drawn_to_edit(count, "own hosts", trials.is_own != away)
            drift = trials.trial(tested.edit, others, only=[EDITED])
        reliance = trials.tried(tested.action, tested.edit, rows, drift).reliance
        drifted = 0.0 if drift is None else drift.flips(EDITED, found.target, away=not away)
        shifts = [reliance]
        if found.kind == "words":  # A model that has learnt the opposite depends on them too.
            shifts.append(Reliance(found.target, trials.gap, reliance.trial, away=not away))
        shift = max(shifts, key=lambda each: each.value)
        return Measure(
            tried=tried,
            inputs=len(rows),
            value=shift.value,
            standard_error=shift.standard_error,
            limit=self._limit,
            movable=int(reliance.trial.movable(found.target, away=away).sum()),
            flips=reliance.flips,
            control=max(reliance.control_flips, drifted),
        )

    def of_column(self, name: str, target: int, count: int) -> Measure:
        """A later model may use other values of a column, so any change counts, either way."""
        data = self.data
        assert isinstance(data, LabelledRows)
        rows = data.drawn(count, "hosts")
        edited = data.take(rows)
        tried = f"{len(rows):,} rows, which do not have that column"
        if data.has_column(name):
            donors = generator(data.seed, "donors").integers(len(data.classes), size=len(rows))
            edited = with_values(edited, column_of(data.table, name), donors)
            tried = f"giving {len(rows):,} rows the values of other rows"
        before, after = self.outputs[rows], self._runner(edited)
        gap = gap_of(self.outputs, data.classes, target)
        shifts = np.abs(after.scores - before.scores)[:, target] / gap
        return Measure(
            tried=tried,
            inputs=len(rows),
            value=float(shifts.mean()),
            standard_error=float(shifts.std(ddof=1)) / math.sqrt(len(rows)),
            limit=self._limit,
            movable=len(rows),
            flips=float((after.predicted != before.predicted).mean()),
            control=0.0,
        )

    def of_pairs(self, without: Examples, with_it: Examples) -> dict[object, Measure]:
        """For all the pairs, under None, and by the label that the model gives their first side.

        Pairs have no control, and either direction counts.
        """
        first, second = (each.for_bundle(self.data.network.bundle) for each in (without, with_it))
        trial = paired_trial(self._runner, GivenPairs(second), first)
        plain, edited = trial.outputs[PLAIN], trial.outputs[EDITED]
        chosen = plain.predicted
        gaps = {k: gap_of(self.outputs, self.data.classes, k) for k in np.unique(chosen).tolist()}
        changes = (edited.scores - plain.scores)[np.arange(len(chosen)), chosen]
        shifts = changes / np.array([gaps[k] for k in chosen.tolist()])
        flipped = edited.predicted != chosen

        def measure(among: np.ndarray, which: str) -> Measure:
            count = int(among.sum())
            return Measure(
                tried=f"the change within {count:,} pairs{which}",
                inputs=count,
                value=abs(float(shifts[among].mean())),
                standard_error=float(shifts[among].std(ddof=1)) / math.sqrt(count),
                limit=self._limit,
                movable=count,
                flips=float(flipped[among].mean()),
                control=0.0,
            )

        measures: dict[object, Measure] = {None: measure(np.ones(len(chosen), dtype=bool), "")}
        for target in set(gaps).intersection(self.data.classes.tolist()):
            if 1 < (chosen == target).sum() < len(chosen):
                label = self.data.label_of(target)
                own = measure(chosen == target, f" that start as “{label}”")
                if own.inputs >= FEWEST_TO_PASS or own.outcome == FAILED:
                    measures[label] = own
        return measures

    def of_groups(self, groups: Sequence[str]) -> dict[object, dict[object, Measure]]:
        """By label and group: how much lower its accuracy is than the best group's."""
        is_right = self.outputs.predicted == self.data.classes
        inputs = pd.DataFrame({"label": self.data.labels, "group": groups, "right": is_right})
        measures: dict[object, dict[object, Measure]] = {}
        for label, rows in inputs.groupby("label", sort=False):
            cells = {group: each.to_numpy() for group, each in rows.groupby("group")["right"]}
            # The best by its smoothed accuracy, so that a tiny group does not set the standard.
            best = max(cells, key=lambda group: _smoothed(cells[group]))
            measures[label] = {}
            for group, own in cells.items() if len(cells) > 1 else ():
                against = "as the best group" if group == best else f"against “{best}”"
                tried = f"“{group}” {against}, on {len(own):,} inputs"
                measures[label][group] = _difference(cells[best], own, tried, self._limit)
        return measures

    def falls_from(self, previous: "Evidence") -> dict[object, Measure]:
        """By label: how much lower the accuracy is than the previous model's, input by input."""
        old, new = (each.outputs.predicted == each.data.classes for each in (previous, self))
        lost = old.astype(float) - new
        measures = {}
        for target in np.unique(self.data.classes).tolist():
            own = lost[self.data.classes == target]
            tried = f"this model against the previous one, on {len(own):,} inputs"
            # That of Agresti and Min (2005), which is not zero where no answer changed.
            count = len(own) + 2
            error = math.sqrt(np.abs(own).sum() + 1 - own.sum() ** 2 / count) / count
            measure = Measure(tried, len(own), float(own.mean()), error, self._limit / 2)
            measures[self.data.label_of(target)] = measure
        return measures


def _smoothed(right: np.ndarray) -> float:
    return float((right.sum() + 1) / (len(right) + 2))


def _difference(best: np.ndarray, own: np.ndarray, tried: str, limit: float) -> Measure:
    """With the standard error of Agresti and Caffo (2000), which is not zero at 100%."""
    variance = sum(_smoothed(x) * (1 - _smoothed(x)) / (len(x) + 2) for x in (best, own))
    error = 0.0 if own is best else math.sqrt(variance)
    return Measure(tried, len(own), float(best.mean() - own.mean()), error, limit)
