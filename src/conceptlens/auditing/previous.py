"""An earlier version of the model, on the same inputs and the same edits."""

from dataclasses import replace

import numpy as np

from conceptlens.auditing.findings import Finding
from conceptlens.auditing.kinds import labelled_set
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import ClassTrials
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting, note_assumption
from conceptlens.inputs.types import Tokenizer
from conceptlens.readers.bundle import Model
from conceptlens.readers.models import as_bundle


class Previous:
    """Its classes are matched to the labels apart, so it may order them differently.

    Attributes:
        data: the inputs, matched to it.
        outputs: its own, for all of them.
        scores: ``(n, classes)``, its log-odds in the new model's order, for classes with inputs.
        predicted: ``(n,)``, its answers in that order, or -1 for a class that has no inputs.
    """

    def __init__(self, data: Labelled, model: Model, tokenizer: Tokenizer | None) -> None:
        self._new = data
        try:
            with collecting({}):  # They would read as if they were about the new model.
                given = as_bundle(model, tokenizer=tokenizer)
                bundle = data.like_the_model(given)
                self.data = labelled_set(data.examples.for_bundle(bundle), progress=data.progress)
        except ConceptLensError as error:
            raise ConceptLensError(f"The previous model cannot be compared. {error}") from error
        if (bundle.preprocess, bundle.normalisation) != (given.preprocess, given.normalisation):
            note_assumption("The previous model states no preprocessing, so it got this one's.")
        self.data.labels = data.labels  # Only one of the two may have names for its classes.
        self._runner = self.data.runner()
        self.outputs = self._runner(self.data.examples)
        self._targets = dict(zip(data.classes.tolist(), self.data.classes.tolist(), strict=True))
        new, old = list(self._targets), list(self._targets.values())
        self.scores = np.zeros((len(data.classes), data.task.count))
        self.scores[:, new] = self.outputs.scores[:, old]
        in_new_order = np.arange(self.data.task.count)
        if old != new or self.data.task.count != data.task.count:
            in_new_order[:] = -1
            in_new_order[old] = new
        self.predicted = in_new_order[self.outputs.predicted]

    def adapted(self, found: Finding) -> Finding:
        """The new model's concept, with this one's class and units."""
        units = self._new.network.bundle.normalisation, self.data.network.bundle.normalisation
        return found.for_model(self._targets[found.target], *units)

    def compared(self, found: Finding) -> Finding:
        """With the shift that each of its edits gives this model."""
        self.data.share_subjects_of(self._new)
        own = self.adapted(found)
        trials = ClassTrials(self.data, self._runner, self.outputs, own.target)
        shifts = []
        for each in own.edits:
            assert each.rows is not None
            shifts.append(trials.tried(each.action, each.edit, each.rows).reliance.value)
        twins = zip(found.other_edits, shifts[1:], strict=True)
        others = tuple(replace(each, previous=shift) for each, shift in twins)
        return replace(found, previous=shifts[0], other_edits=others)
