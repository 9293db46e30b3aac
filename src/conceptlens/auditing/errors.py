"""The model's errors that a concept's edits mend."""

from dataclasses import replace

import numpy as np

from conceptlens.auditing.findings import ADD, Finding
from conceptlens.auditing.reliance import ClassTrials
from conceptlens.edits.base import CONTROL, EDITED, Edit

_MOST_TRIED = 32  # Errors that each edit is tried on, which bounds the cost of a poor model.


def with_errors(found: Finding, trials: ClassTrials, unexplained: np.ndarray) -> Finding:
    """Add the concept to its class's misses, and take it from the inputs taken for that class.

    Args:
        unexplained: boolean ``(n,)``, the errors that no concept has mended yet. Those that this
            one mends are struck off, so that no error counts twice.
    """
    holds = np.zeros(len(unexplained), dtype=bool)
    holds[found.holders] = True
    misses = trials.is_own & ~holds
    false_alarms = holds & trials.outputs.chosen[:, found.target]
    tried = np.zeros_like(holds)
    mended = 0
    for each in found.edits:
        among = unexplained & (misses if each.action == ADD else false_alarms)
        rows = trials.data.drawn(_MOST_TRIED, "errors", among)
        tried[rows] = True
        rows = rows[_is_right(each.edit, rows, EDITED, trials)]
        rows = rows[~_is_right(each.edit, rows, CONTROL, trials)]
        unexplained[rows] = False
        mended += len(rows)
    return replace(found, errors=mended, errors_tried=int(tried.sum()))


def _is_right(edit: Edit, rows: np.ndarray, version: str, trials: ClassTrials) -> np.ndarray:
    if not len(rows):
        return np.zeros(0, dtype=bool)
    outputs = trials.trial(edit, rows, only=[version]).outputs[version]
    return np.asarray(outputs.predicted == trials.data.classes[rows])
