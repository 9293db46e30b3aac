"""An earlier version of the model, on the same inputs and the same edits."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from conceptlens.auditing.findings import Finding, TestedEdit
from conceptlens.auditing.kinds import labelled_set
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import ClassTrials
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting
from conceptlens.edits.kinds.converted import in_other_units
from conceptlens.inputs.types import Tokenizer
from conceptlens.readers.bundle import Model
from conceptlens.readers.models import as_bundle

_Tested = TypeVar("_Tested", bound=TestedEdit)


class Previous:
    """Its classes are matched to the labels apart, so it may order them differently.

    Attributes:
        scores: ``(n, classes)``, its log-odds in the new model's order, for classes with inputs.
        predicted: ``(n,)``, its answers in that order, or -1 for a class that has no inputs.
    """

    def __init__(self, data: Labelled, model: Model, tokenizer: Tokenizer | None) -> None:
        self._new = data
        try:
            with collecting({}):  # They would read as if they were about the new model.
                bundle = data.like_the_model(as_bundle(model, tokenizer=tokenizer))
                self._data = labelled_set(data.examples.for_bundle(bundle), progress=data.progress)
        except ConceptLensError as error:
            raise ConceptLensError(f"The previous model cannot be compared. {error}") from error
        self._runner = self._data.runner()
        self._outputs = self._runner(self._data.examples)
        self._targets = dict(zip(data.classes.tolist(), self._data.classes.tolist(), strict=True))
        new, old = list(self._targets), list(self._targets.values())
        self.scores = np.zeros((len(data.classes), data.task.count))
        self.scores[:, new] = self._outputs.scores[:, old]
        in_new_order = np.arange(self._data.task.count)
        if old != new or self._data.task.count != data.task.count:
            in_new_order[:] = -1
            in_new_order[old] = new
        self.predicted = in_new_order[self._outputs.predicted]

    def compared(self, found: Finding) -> Finding:
        """With the shift that each of its edits gives this model."""
        self._data.share_subjects_of(self._new)
        trials = ClassTrials(self._data, self._runner, self._outputs, self._targets[found.target])
        others = tuple(self._with_previous(each, trials) for each in found.other_edits)
        return replace(self._with_previous(found, trials), other_edits=others)

    def _with_previous(self, tested: _Tested, trials: ClassTrials) -> _Tested:
        assert tested.rows is not None
        made_in = self._new.network.bundle.normalisation
        edit = in_other_units(tested.edit, made_in, self._data.network.bundle.normalisation)
        return replace(
            tested, previous=trials.tried(tested.action, edit, tested.rows).reliance.value
        )
