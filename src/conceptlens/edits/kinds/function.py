"""The user's own function sets a concept."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from conceptlens.core.batching import is_out_of_memory
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import unique_names
from conceptlens.edits.base import Edit
from conceptlens.inputs.decoding import as_tensors
from conceptlens.network.batches import Batch, leaves, length
from conceptlens.readers.frames import as_given, as_table


@dataclass(frozen=True, eq=False)
class Intervention(Edit):
    """Has a version for each of ``values``, which ``intervene(batch, value)`` makes from a copy.

    Attributes:
        as_arrays: whether the user gave NumPy arrays, and so expects them.
    """

    intervene: Callable[[Any, Any], Any]
    values: Sequence[Any]
    as_arrays: bool = False

    @property
    def names(self) -> Sequence[str]:
        return unique_names(self.values)

    def __call__(self, inputs: Batch) -> list[Batch]:
        return [self._set_to(value, inputs) for value in self.values]

    def _set_to(self, value: Any, batch: Batch) -> Batch:
        try:
            given = batch.numpy().copy() if self.as_arrays else as_given(copy.deepcopy(batch))
            edited = as_table(self.intervene(given, value))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise ConceptLensError(
                f"intervene failed for the value {value!r} with {type(error).__name__}: {error}. "
                f"It is called as intervene(batch, value), with {length(batch)} examples at once."
            ) from error
        if not all(map(_has_rows, leaves(edited))) or length(edited) != length(batch):
            raise ConceptLensError(
                f"For {length(batch)} examples, intervene returned a {type(edited).__name__} that "
                "does not contain as many. Return the edited batch, in the form in which it came."
            )
        return as_tensors(edited)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0
