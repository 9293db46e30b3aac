"""The concepts that a repair removes or watches, and which real inputs hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conceptlens.auditing.holders import WithinClasses, cut_between, feature_shifts
from conceptlens.auditing.labelled import Labelled
from conceptlens.edits.base import CONTROL, EDITED, Edit
from conceptlens.edits.trial import Trial
from conceptlens.inputs.runner import Outputs, Runner


@dataclass(frozen=True, eq=False)
class Concept:
    """A concept of the class ``target``, as the last layer sees it.

    Attributes:
        trials: of its edits, with the layer's input as the features. The first adds it.
        deletion: really takes it out of any input, if that can be done.
        listed: boolean ``(n,)``, the repair's inputs that the audit listed for it, if it saw them.
    """

    name: str
    target: int
    trials: list[Trial]
    deletion: Edit | None = None
    listed: np.ndarray | None = None

    @property
    def shifts(self) -> list[np.ndarray]:
        """Also against any controls that were run, or a refit could offset an edit by its seam."""
        controlled = [each for each in self.trials if CONTROL in each.outputs]
        shifts = [feature_shifts(each) for each in self.trials]
        return shifts + [feature_shifts(each, against=CONTROL) for each in controlled]


class Presence:
    """Looks for concepts in a set, of which ``rows`` are the last layer's features.

    Args:
        is_audited: whether it is the repair's own set, of which a concept's ``listed`` speaks.
    """

    def __init__(
        self,
        data: Labelled,
        runner: Runner,
        outputs: Outputs,
        concepts: Sequence[Concept],
        *,
        is_audited: bool,
    ) -> None:
        self.data = data
        self.concepts = concepts
        self.rows = outputs.features
        self._runner = runner
        self._is_audited = is_audited
        self._known: dict[Concept, np.ndarray | None] = {}

    def holders(self, concept: Concept) -> np.ndarray | None:
        """Boolean ``(n,)``, only if it is known. A probe would often find the class instead."""
        if concept not in self._known:
            self._known[concept] = concept.listed if self._is_audited else None
            if concept.deletion is not None:
                self._known[concept] = self.data.may_hold(concept.deletion, concept.target)
        return self._known[concept]

    def amounts(self, concept: Concept) -> np.ndarray:
        """``(n,)``: how much of it each input has, from 0 to 1. It may be a probe's estimate."""
        holds = self.holders(concept)
        if holds is not None:
            return holds.astype(float)
        strengths = self._within_classes.probe(concept.trials[0])(self.rows)
        return np.where(strengths >= cut_between(strengths), strengths.clip(0, 1), 0)

    @cached_property
    def holds(self) -> np.ndarray | None:
        """Boolean ``(concepts, n)``, if the holders of all are known."""
        holders = [self.holders(each) for each in self.concepts]
        is_known = holders and all(each is not None for each in holders)
        return np.array(holders) if is_known else None

    @cached_property
    def contradicts(self) -> np.ndarray:
        """Boolean ``(n,)``: it lacks its class's concepts or, if that has none, it has one."""
        classes = self.data.classes
        if self.holds is None:
            return np.zeros(len(classes), dtype=bool)
        is_own = np.array([classes == each.target for each in self.concepts])
        lacks_its_own = ~(is_own & self.holds).any(axis=0)
        return np.where(is_own.any(axis=0), lacks_its_own, self.holds.any(axis=0))

    @cached_property
    def deleted(self) -> np.ndarray | None:
        """The features with the concepts deleted, if each of them can be."""
        deletions = [each.deletion for each in self.concepts if each.deletion is not None]
        if self.holds is None or len(deletions) < len(self.concepts):
            return None
        holders = np.flatnonzero(self.holds.any(axis=0))
        rows = self.rows.copy()
        if len(holders):
            inputs = self.data.take(holders)
            for deletion in deletions:
                inputs = deletion.version(EDITED, inputs)
            rows[holders] = self._runner(inputs).features
        return rows

    def estimated(self, *, aided: bool) -> np.ndarray:
        """The features with each concept's mean shift taken from its own class's inputs.

        If ``aided``, it is added to those instead, and taken from the others.
        """
        rows = self.rows.copy()
        for each in self.concepts:
            is_own = self.data.classes == each.target
            amounts = self.amounts(each)
            change = is_own - amounts if aided else -amounts * is_own
            rows += np.outer(change.astype(rows.dtype), each.shifts[0].mean(axis=0))
        return rows

    @cached_property
    def _within_classes(self) -> WithinClasses:
        return WithinClasses(self.rows, self.data.classes)
