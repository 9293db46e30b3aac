"""Columns that seem to give the label away, by their values or by where they are missing."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.stats import hypergeom
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from conceptlens.auditing.findings import LEAK, Fact
from conceptlens.auditing.rows.labelled import LabelledRows
from conceptlens.auditing.rows.levels import Levels
from conceptlens.core.seeding import random_state

# Both are judgements. A column alone must have at most this balanced error,
_MOST_ERROR = 0.1
# and at most this share of the error of any ordinary column, or the task is merely easy.
_SHARE_OF_OTHERS = 1 / 3
# Rows that have a value, or those that lack it, are this purely of one class,
_PURITY = 0.98
# with at most this share of the exceptions that the other rows have,
_SHARE_OF_EXCEPTIONS = 0.1
# and a random set of rows would be with this chance. It allows for a thousand columns.
_BY_CHANCE = 1e-6
_FOLDS = 5
_MOST_ROWS = 5000  # More would not change a balanced accuracy by a point.
_LEAVES_FOR_A_CLASS = 8  # A code may stand for each class in several ranges.


def leaks_in(data: LabelledRows, columns: Sequence[Levels]) -> dict[str, Fact]:
    """By column, the plainest first."""
    most = max(_MOST_ROWS // len(np.unique(data.classes)), _FOLDS)
    rows = np.array(data.examples.some_of_each_class(most))
    errors = {each.column: _error_alone(data, rows, each, k) for k, each in enumerate(columns)}
    ranked = sorted(errors.values())
    # Several columns may leak, so the leaks are those before a wide step in the errors.
    steps = [
        own
        for own, other in pairwise(ranked)
        if own <= min(_MOST_ERROR, _SHARE_OF_OTHERS * other) and other > _MOST_ERROR
    ]
    found = {}
    for levels in sorted(columns, key=lambda each: errors[each.column]):
        error = errors[levels.column]
        sentence = _by_what_is_missing(data, levels)
        if sentence is None and steps and error <= steps[0]:
            sentence = (
                f"“{levels.column}” alone gives the class with a balanced accuracy of "
                f"{1 - error:.0%}, and no ordinary column with over "
                f"{1 - min(each for each in ranked if each > steps[0]):.0%}."
            )
        if sentence is not None:
            found[levels.column] = Fact(subject=LEAK, sentence=sentence, value=1 - error)
    return found


def _error_alone(data: LabelledRows, rows: np.ndarray, levels: Levels, place: int) -> float:
    """Of a small tree on the column alone, for rows that it never saw."""
    classes = data.classes[rows]
    values = data.table.iloc[rows, place]
    if levels.cuts is None:
        features = pd.get_dummies(levels.codes[rows]).to_numpy()
    else:
        features = values.astype(float).rank(method="dense").fillna(-1).to_numpy()[:, None]
    leaves = _LEAVES_FOR_A_CLASS * len(np.unique(classes))
    tree = DecisionTreeClassifier(max_leaf_nodes=leaves, class_weight="balanced", random_state=0)
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=random_state(data.seed, "leaks"))
    return float(
        1 - balanced_accuracy_score(classes, cross_val_predict(tree, features, classes, cv=folds))
    )


def _by_what_is_missing(data: LabelledRows, levels: Levels) -> str | None:
    """A value that is recorded only after the outcome is there for one class alone."""
    is_missing = levels.codes == levels.count - 1
    if is_missing.all() or not is_missing.any():
        return None
    sizes = np.bincount(data.classes)
    for among, state in ((~is_missing, "has a value"), (is_missing, "is missing")):
        counts = np.bincount(data.classes[among], minlength=len(sizes))
        target = int(counts.argmax())
        share = counts[target] / among.sum()
        elsewhere = (sizes[target] - counts[target]) / (~among).sum()
        chance = hypergeom.sf(counts[target] - 1, len(among), sizes[target], among.sum())
        # Where one class is nearly everything, purity says nothing.
        is_telling = 1 - share <= _SHARE_OF_EXCEPTIONS * (1 - elsewhere)
        if share >= _PURITY and is_telling and chance < _BY_CHANCE:
            return (
                f"Of the {among.sum():,} rows where “{levels.column}” {state}, {share:.0%} are "
                f"“{data.label_of(target)}”, against {elsewhere:.0%} of the rest."
            )
    return None
