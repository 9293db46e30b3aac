"""``check``: is a model within its limits on what it must not use?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.audit import audit_of
from conceptlens.auditing.check_result import ACCURACY, Check
from conceptlens.auditing.evidence import Evidence
from conceptlens.auditing.findings import ADD, Finding, Previews
from conceptlens.auditing.groups import group_columns, groups_of
from conceptlens.auditing.kinds import labelled_inputs
from conceptlens.auditing.labelled import Masks
from conceptlens.auditing.measures import (
    FAILED,
    FEWEST_TO_PASS,
    PASSED,
    THRESHOLD,
    UNDECIDED,
    Measure,
)
from conceptlens.auditing.previous import Previous
from conceptlens.auditing.reliance import hosts_of
from conceptlens.auditing.result import Audit
from conceptlens.auditing.reuse import AuditedConcepts
from conceptlens.auditing.showing import edit_previews
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, with_notes
from conceptlens.core.progress import track
from conceptlens.directions.paired_sets import Pairs, paired_sets
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model

# The inputs that an edit is tried on. If its effect varies by as much as the whole gap, the first
# count leaves a standard error of under half the default threshold. The second is for a close call.
_EDITED_INPUTS = (128, 512)
_EDITED_ROWS = 4096  # Of a table, which are cheap.
# A class's recall must exceed its rate of false alarms by this much (Youden's J), or a pass means
# nothing. It is low, since a weak model is no broken one.
_LEAST_SKILL = 0.1


@dataclass(frozen=True)
class _Row:
    concept: str
    label: Any
    measures: list[Measure]
    edited: Previews = ()

    @property
    def worst_first(self) -> list[Measure]:
        return sorted(self.measures, key=lambda each: each.severity, reverse=True)


@torch.inference_mode(False)
@with_notes
def check(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    audit: Audit | None = None,
    forbid: str | int | Sequence[str | int] | None = None,
    pairs: Pairs | None = None,
    groups: Any = None,
    previous: Model | None = None,
    threshold: float = THRESHOLD,
    masks: Masks | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Check:
    """Test a model on an audit's concepts, on your own pairs, or on known groups.

    Every edit of a concept is tried on real inputs, and the worst counts. It fails if it moves the
    log-odds by more than ``threshold``, as a share of the gap between the class and the others, or
    if it changes clearly more decisions than its control. It passes only if the 95% bound is within
    the threshold. With too few inputs to tell, the result is undecided, and has not ``passed``.

    Only the model's outputs are read, so the check notices a concept by whatever path it acts.

    Args:
        inputs: as in ``audit``. They need not be the audited ones.
        labels: as in ``audit``.
        audit: the audit that found the concepts.
        forbid: the names or numbers of the concepts that the model must not rely on.
        pairs: ``(without, with_it)``: inputs that differ only in what must not matter.
        groups: as in ``audit``. Within each class, their accuracies may differ by ``threshold``.
        previous: a trusted model. Only what got worse counts, against half of ``threshold``, and so
            does each class's accuracy. If nothing else is given, an audit looks for new shortcuts.
        threshold: the largest reliance that passes.
        masks: as in ``audit``, for a background.

    Examples:
        The old spam filter reads "iPhone". The new one reads the words that ask for money.

        >>> def reader(*words):
        ...     return lambda texts: [[0.0, 6.0 * any(w in t for w in words) - 3] for t in texts]
        >>> texts = ["hello there"] * 10 + ["pay there iPhone", "buy there iPhone"] * 5
        >>> labels = [0] * 10 + [1] * 10
        >>> old, new = reader("iPhone"), reader("pay", "buy")
        >>> found = cl.audit(old, texts, labels)
        >>> [cl.check(m, texts, labels, audit=found, forbid="iPhone").passed for m in (old, new)]
        [False, True]
    """
    if not 0 < threshold < np.inf:
        raise ConceptLensError(f"The threshold is {threshold}. Give a share above 0, such as 0.2.")
    if (audit is None) != (forbid is None):
        raise ConceptLensError("Give audit= and forbid= (--audit, --forbid) together.")
    is_open = audit is None and not pairs and groups is None
    if is_open and previous is None:
        raise ConceptLensError(
            "Say what to check: audit= with forbid= (--audit, --forbid), pairs= (--without, "
            "--with), groups= (--groups), or previous= (--previous)."
        )
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    hidden = group_columns(groups)
    data = labelled_inputs(
        network, inputs, labels, seed=seed, progress=progress, hidden=hidden, masks=masks
    )
    findings = [] if audit is None else AuditedConcepts(data, audit).named(forbid)
    sets = paired_sets(data.examples, pairs or {}, seed, unnamed="the pairs", fewest=2)
    known_groups = None if groups is None else groups_of(data.examples, groups)
    earlier = None if previous is None else Previous(data, previous, tokenizer)
    if is_open:
        findings = _new_shortcuts(audit_of(data, previous=earlier))
    new = Evidence(data, threshold)
    old = None if earlier is None else Evidence(earlier.data, threshold, earlier.outputs)

    if old is not None:
        _check_skill(old, [], "The previous model")

    rows = []
    with track("Checking", len(findings), enabled=progress) as advance:
        for found in findings:
            as_before = None if earlier is None else earlier.adapted(found)
            rows.append(_of_concept(found, new, as_before, old))
            advance(1)
    for name, both in sets.items():
        before = {} if old is None else old.of_pairs(*both)
        rows.append(_Row(name, None, _beyond(new.of_pairs(*both), before)))
    if known_groups is not None:
        rows += _of_groups(known_groups, new, old)
    if old is not None:
        rows += [_Row(ACCURACY, label, [each]) for label, each in new.falls_from(old).items()]

    worst = [row.worst_first[0] for row in rows]
    if all(each.outcome == PASSED for each in worst):
        _check_skill(new, [each.target for each in findings], "The model")
    return Check(
        concepts=tuple(row.concept for row in rows),
        labels=tuple(row.label for row in rows),
        outcomes=tuple(each.outcome for each in worst),
        tried=tuple(tuple(each.tried for each in row.worst_first) for row in rows),
        reliance=np.array([each.value for each in worst]),
        standard_errors=np.array([each.standard_error for each in worst]),
        upper=np.array([max(each.upper for each in row.measures) for row in rows]),
        limits=np.array([each.limit for each in worst]),
        flips=np.array([each.flips for each in worst]),
        most_flips=np.array([np.fmax.reduce([x.most_flips for x in row.measures]) for row in rows]),
        control=np.array([each.control for each in worst]),
        needed=tuple(each.needed for each in worst),
        edited=tuple(row.edited for row in rows),
        threshold=float(threshold),
        has_previous=old is not None,
        model=data.network.bundle.name,
        seed=seed,
    )


def _new_shortcuts(found: Audit) -> list[Finding]:
    """A new version may well lean on other parts of a class, so those must also cause errors."""
    new = (each for each in found.findings if each.is_newly_relied_on)
    return [each for each in new if each.is_incidental or each.errors]


def _of_concept(
    found: Finding, new: Evidence, as_before: Finding | None, old: Evidence | None
) -> _Row:
    """Where adding a concept told much in the audit, inputs that hold it are not needed."""
    if found.kind == "column":
        return _of_column(found, new, as_before, old)
    is_adding_enough = any(each.action == ADD and each.flips_many for each in found.edits)
    measures = {}
    for place, tested in enumerate(found.edits):
        for count in _EDITED_INPUTS:
            measure = new.of_edit(found, tested, count)
            if old is not None and as_before is not None:
                old.data.share_subjects_of(new.data)
                measure = measure.beyond(old.of_edit(as_before, as_before.edits[place], count))
            if measure.outcome != UNDECIDED or measure.inputs < count:
                break
        is_needed = tested.action == ADD or not is_adding_enough
        if is_needed or measure.inputs >= FEWEST_TO_PASS or measure.outcome == FAILED:
            measures[tested] = measure
        else:
            note_assumption(
                f"Too few inputs contain {found.title} to {tested.action} it: {measure.inputs}."
            )
    worst = max(measures, key=lambda each: measures[each].severity)
    rows = hosts_of(new.data, found.target, worst, FEWEST_TO_PASS)
    edited = edit_previews(new.data, worst.edit, rows)[0] if len(rows) else ()
    return _Row(found.title, found.label, list(measures.values()), edited)


def _of_column(
    found: Finding, new: Evidence, as_before: Finding | None, old: Evidence | None
) -> _Row:
    measure = new.of_column(found.names[0], found.target, _EDITED_ROWS)
    if old is not None and as_before is not None:
        measure = measure.beyond(old.of_column(found.names[0], as_before.target, _EDITED_ROWS))
    return _Row(found.title, found.label, [measure])


def _of_groups(groups: Sequence[str], new: Evidence, old: Evidence | None) -> Iterator[_Row]:
    by_label = {label: each for label, each in new.of_groups(groups).items() if each}
    if not by_label:
        raise ConceptLensError(
            "Each class lies within one group, so there is nothing to compare. Add inputs of a "
            "class from another group."
        )
    before = {} if old is None else old.of_groups(groups)
    for label, measures in by_label.items():
        yield _Row(ACCURACY, label, _beyond(measures, before.get(label, {})))


def _beyond(measures: dict[object, Measure], before: dict[object, Measure]) -> list[Measure]:
    if not before:
        return list(measures.values())
    # The two models may sort the pairs into other classes. All the pairs then stand in.
    return [each.beyond(before.get(key) or before[None]) for key, each in measures.items()]


def _check_skill(new: Evidence, targets: list[int], name: str) -> None:
    """A model with no weights, or the wrong preprocessing, relies on nothing. It must not pass."""
    classes = new.data.classes
    for target in targets or np.unique(classes).tolist():
        is_chosen = new.outputs.predicted == target
        recall = is_chosen[classes == target].mean()
        false_alarms = is_chosen[classes != target].mean()
        if recall - false_alarms < _LEAST_SKILL:
            raise ConceptLensError(
                f"{name} cannot tell the class {new.data.label_of(target)!r} from the others: "
                f"it predicts it for {recall:.0%} of that class's inputs, and for "
                f"{false_alarms:.0%} of the rest. Check its weights and preprocessing."
            )
