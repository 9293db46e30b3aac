"""An edit that the user has made already."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conceptlens.edits.base import EDITED, PLAIN, Edit
from conceptlens.inputs.examples import Examples


@dataclass(frozen=True, eq=False)
class GivenPairs(Edit):
    """Its inputs lack the concept, and ``with_it`` holds their twins, in the same order."""

    with_it: Examples

    names = (PLAIN, EDITED)

    def __call__(self, inputs: Any) -> tuple[Any, Examples]:
        return inputs, self.with_it

    def for_rows(self, rows: np.ndarray) -> "GivenPairs":
        return GivenPairs(self.with_it.subset(rows.tolist()))
