"""The edits that a repair fits, and those that it holds out to be tested on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from conceptlens.auditing.findings import ADD, REMOVE, SWAP, Finding, TestedEdit
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import ClassTrials, hosts_of
from conceptlens.auditing.repairing.choice import FOLDS
from conceptlens.auditing.repairing.edited_inputs import HeldOutTrial
from conceptlens.auditing.repairing.last_layer import LastLayer, Weights
from conceptlens.auditing.repairing.removals import Concept
from conceptlens.auditing.reuse import AuditedConcepts
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.edits.base import EDITED, PLAIN, Edit
from conceptlens.edits.kinds.delete import deletion_between
from conceptlens.edits.kinds.pairs import GivenPairs
from conceptlens.edits.trial import Trial, paired_trial
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import Outputs

# The inputs that each edit is made on. The counts are judgements, which set the cost.
_EDITED_TO_FIT = 160
_EDITED_TO_TEST = 96
_EDITED_TO_WATCH = 24  # For a concept that is not removed, but may take over.
_MOST_WATCHED = 8
_DONE = {ADD: "", REMOVE: ", removed", SWAP: ", swapped"}


@dataclass(frozen=True)
class Trials:
    """Makes the edits, keeping the inputs that are held out apart from the rest.

    Attributes:
        concepts: those to remove, with the trials to fit.
        tested: their trials on held-out inputs.
        watched: other concepts of the audit, which may take over.
    """

    data: Labelled
    last: LastLayer
    outputs: Outputs
    is_held: np.ndarray
    concepts: list[Concept] = field(default_factory=list)
    tested: list[HeldOutTrial] = field(default_factory=list)
    watched: dict[Concept, HeldOutTrial] = field(default_factory=dict)

    def add_pairs(self, name: str, without: Examples, with_it: Examples) -> None:
        trial = paired_trial(self.last.runner, GivenPairs(with_it), without)
        is_tested = generator(self.data.seed, "pairs").permutation(len(trial)) % FOLDS == 0
        target = _favoured_class(self.last.weights, trial)
        deletion = _deletion(self.data, without, with_it)
        self.concepts.append(Concept(name, target, [trial[~is_tested]], deletion))
        self.tested.append(HeldOutTrial(name, target, trial[is_tested]))

    def add_findings(self, audited: AuditedConcepts, findings: Sequence[Finding]) -> None:
        others = audited.suspects(findings)[:_MOST_WATCHED]
        total = len(findings) + len(others)
        with track("Editing inputs", total, enabled=self.data.progress) as advance:
            for found in (*findings, *others):
                about = found.deletion, audited.holders(found)
                if found in findings:
                    self.concepts.append(
                        Concept(found.title, found.target, self._to_fit(found), *about)
                    )
                    tests = (self._held_out(found, each, _EDITED_TO_TEST) for each in found.edits)
                    self.tested.extend(filter(None, tests))
                else:
                    addition = next(each for each in found.edits if each.action == ADD)
                    held = self._held_out(found, addition, _EDITED_TO_WATCH)
                    if held is not None:
                        self.watched[Concept(found.title, found.target, [held.trial], *about)] = (
                            held
                        )
                advance(1)

    def _to_fit(self, found: Finding) -> list[Trial]:
        """The addition first. Words that are deleted are so in all the inputs, and not here."""
        edits = sorted(found.edits, key=lambda each: each.action != ADD)
        edits = [each for each in edits if each.edit is not found.deletion]
        hosts = [
            hosts_of(self.data, found.target, each, _EDITED_TO_FIT, ~self.is_held) for each in edits
        ]
        trials = self._trials(found)
        twins = zip(edits, hosts, strict=True)
        only = None if found.kind == "background" else [EDITED]
        return [trials.trial(each.edit, rows, only) for each, rows in twins if len(rows)]

    def _held_out(self, found: Finding, tested: TestedEdit, count: int) -> HeldOutTrial | None:
        rows = hosts_of(self.data, found.target, tested, count, self.is_held)
        if len(rows) < 2:
            return None
        trials = self._trials(found)
        drift = None
        if tested.action == ADD:
            own = self.data.drawn_to_edit(count, "own hosts", trials.is_own & self.is_held)
            drift = trials.trial(tested.edit, own, only=[EDITED])
        return HeldOutTrial(
            found.title + _DONE[tested.action],
            found.target,
            trial=trials.trial(tested.edit, rows),
            own_trial=drift,
            classes=self.data.classes[rows],
            is_mark=found.kind == "mark",
            away=tested.action != ADD,
        )

    def _trials(self, found: Finding) -> ClassTrials:
        return ClassTrials(self.data, self.last.runner, self.outputs, found.target)


def _favoured_class(weights: Weights, trial: Trial) -> int:
    """The class whose logit the edit raises most."""
    edited = weights.logits(trial.outputs[EDITED].features)
    plain = weights.logits(trial.outputs[PLAIN].features)
    return int((edited - plain).mean(axis=0).argmax())


def _deletion(data: Labelled, without: Examples, with_it: Examples) -> Edit | None:
    """For pairs of texts that differ only by added words, the edit that deletes those."""
    if data.examples.kind != "text":
        return None
    before, after = ([side[k] for k in range(len(side))] for side in (without, with_it))
    return deletion_between(before, after)
