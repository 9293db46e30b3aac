"""Which inputs of a repair have a concept, and what the last layer sees of them without it."""

from dataclasses import dataclass

import numpy as np

from conceptlens.auditing.holders import WithinClasses, cut_between, feature_shifts
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.refit import LastLayer
from conceptlens.edits.base import EDITED, Edit
from conceptlens.edits.trial import Trial


@dataclass(frozen=True)
class Presence:
    """A concept of the class ``target`` among n inputs.

    Attributes:
        shifts: ``(pairs, d)``, what adding it does to the layer's input.
        amounts: ``(n,)``, how much of it each input has, from 0 to 1.
        deletion: really takes it out of an input. Without one, the amounts are a probe's estimates.
    """

    target: int
    shifts: np.ndarray
    amounts: np.ndarray
    deletion: Edit | None

    @property
    def holds(self) -> np.ndarray:
        return self.amounts > 0


class Presences:
    """Looks for concepts in the inputs, of which ``rows`` are the last layer's features."""

    def __init__(self, data: Labelled, last: LastLayer, rows: np.ndarray) -> None:
        self._data = data
        self._last = last
        self._rows = rows
        self._within_classes = WithinClasses(rows, data.classes)

    def of(self, target: int, trial: Trial, deletion: Edit | None) -> Presence:
        """For the concept that ``trial`` adds."""
        if deletion is None:
            strengths = self._within_classes.probe(trial)(self._rows)
            amounts = np.where(strengths >= cut_between(strengths), strengths.clip(0, 1), 0)
        else:
            texts = self._data.texts
            twins = zip(texts, deletion.version(EDITED, texts), strict=True)
            amounts = np.array([text != deleted for text, deleted in twins], dtype=float)
        return Presence(target, feature_shifts(trial), amounts, deletion)

    def deleted(self, concepts: list[Presence]) -> np.ndarray | None:
        """The features of the inputs with these concepts deleted, if each of them can be."""
        holders = np.flatnonzero(np.any([each.holds for each in concepts], axis=0))
        deletions = [each.deletion for each in concepts if each.deletion is not None]
        if len(deletions) < len(concepts):
            return None
        rows = self._rows.copy()
        if len(holders):
            inputs = self._data.take(holders)
            for deletion in deletions:
                inputs = deletion.version(EDITED, inputs)
            rows[holders] = self._last.runner(inputs).features
        return rows
