"""What every kind of edit is. Stored results hold edits, so this file imports no PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# The usual names of versions.
PLAIN = "plain"  # The inputs as they are.
EDITED = "edited"
CONTROL = "control"  # An edit like the real one, which should add nothing.


@dataclass(frozen=True)
class CloseUp:
    """What an edit adds, as a viewer should compare it.

    Attributes:
        masks: for images, boolean ``(m, h, w)``, if the change has a place.
    """

    with_it: Any
    without: Any
    masks: np.ndarray | None = None


class Edit(ABC):
    """Makes named versions of a batch of inputs, which differ in one concept and in nothing else.

    A new kind needs only ``__call__``. As a frozen dataclass with a line in ``storage/kinds.py`` it
    is saved with an audit, so that ``check`` and ``repair`` can apply it to later models.
    """

    @property
    def names(self) -> Sequence[str]:
        """The versions' names, in the order in which they are made."""
        return EDITED, CONTROL

    @abstractmethod
    def __call__(self, inputs: Any) -> Sequence[Any]:
        """One batch for each of ``names``, in the form and order of ``inputs``, which stay whole.

        An audit gives a list of texts or of pairs of texts, or an array of images
        ``(m, channels, h, w)`` in the model's input units.
        """

    def version(self, name: str, inputs: Any) -> Any:
        """One version of the inputs."""
        return self(inputs)[self.names.index(name)]

    def for_rows(self, rows: np.ndarray) -> "Edit":
        """The edit for these rows of its set. It differs only if it holds something for each."""
        return self

    def with_subjects(self, find: Callable[[], np.ndarray]) -> "Edit":
        """The edit for images whose subjects ``find`` gives. Only an edit that needs them asks."""
        return self

    def inverse(self) -> "Edit | None":
        """An edit that takes the concept out of any input that has it, if that can be done."""
        return None

    def close_up(self, inputs: Any) -> CloseUp:
        """What to look at in order to name the concept."""
        return CloseUp(self.version(EDITED, inputs), inputs)
