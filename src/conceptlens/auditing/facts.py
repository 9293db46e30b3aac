"""What the inputs show with no model: properties that predict the label, and duplicates."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.stats import hypergeom
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from conceptlens.auditing.findings import DUPLICATES, Fact
from conceptlens.auditing.labelled import Labelled
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting, note_doubt
from conceptlens.core.seeding import random_state
from conceptlens.core.significance import DEFAULT_LEVEL

# A property is reported if it tells a class from the rest this well: halfway from chance to always.
_LEAST_BALANCED_ACCURACY = 0.75
_FOLDS = 5
# Without the cause, which may quote a path of this machine or a text.
_UNREAD = "Not tested: duplicates in the other splits, as one cannot be read. Audit it to see why."
_LEAVES_FOR_A_CLASS = 2  # Enough for a range of values, and too few to learn single inputs.


def facts_of(data: Labelled) -> tuple[Fact, ...]:
    found = (_property(data, name, values) for name, values in data.properties().items())
    properties = sorted((each for each in found if each), key=lambda each: -round(each.value, 2))
    return (*properties, *_duplicates(data))


def _property(data: Labelled, name: str, values: np.ndarray) -> Fact | None:
    """A small tree predicts the class from the property alone, on inputs that it never saw."""
    if len(np.unique(values)) < 2:
        return None
    features = values[:, None] if values.dtype.kind in "iuf" else pd.get_dummies(values)
    targets, classes, sizes = np.unique(data.classes, return_inverse=True, return_counts=True)
    state = random_state(data.seed, "properties")
    tree = DecisionTreeClassifier(
        max_leaf_nodes=_LEAVES_FOR_A_CLASS * len(targets), class_weight="balanced", random_state=0
    )
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=state)
    predicted = cross_val_predict(tree, features, classes, cv=folds)
    chosen = np.bincount(predicted, minlength=len(targets))
    hits = np.bincount(classes, predicted == classes)
    accuracies = (hits / sizes + 1 - (chosen - hits) / (len(classes) - sizes)) / 2
    best = int(accuracies.argmax())
    # Fisher's exact test, with Bonferroni's correction for taking the best class.
    chance = hypergeom.sf(hits[best] - 1, len(classes), sizes[best], chosen[best]) * len(targets)
    if accuracies[best] < _LEAST_BALANCED_ACCURACY or chance > DEFAULT_LEVEL:
        return None
    sentence = (
        f"The {name} of an input alone tells “{data.label_of(targets[best])}” from the rest, with "
        f"a balanced accuracy of {accuracies[best]:.0%}. It is usually "
        f"{_usual(values[classes == best])} there, and {_usual(values[classes != best])} elsewhere."
    )
    return Fact(subject=name, sentence=sentence, value=float(accuracies[best]))


def _usual(values: np.ndarray) -> str:
    """The commonest name, or the middle half of the numbers."""
    if values.dtype.kind not in "iuf":
        return str(pd.Series(values).mode()[0])
    quartiles = np.quantile(values, [0.25, 0.75])
    written = (f"{each:,.2f}" if values.dtype.kind == "f" else f"{each:,.0f}" for each in quartiles)
    return " to ".join(dict.fromkeys(written))


def _duplicates(data: Labelled) -> Iterator[Fact]:
    try:
        with collecting({}):  # How a split that is only compared was read is of no interest.
            splits = {
                path.name: data.examples.split_at(path) for path in data.examples.other_splits
            }
            copies = data.copies([data.examples, *splits.values()])
    except ConceptLensError:
        note_doubt(_UNREAD)
        splits = {}
        copies = data.copies([data.examples])
    groups = np.split(copies, np.cumsum([len(data.classes), *map(len, splits.values())])[:-1])
    names = [str(each) for each in data.examples.origins]
    count = len(names)

    first_of_class: dict[int, dict[int, int]] = defaultdict(dict)
    members = list(zip(groups[0].tolist(), data.classes.tolist(), strict=True))
    for row, (group, target) in enumerate(members):
        first_of_class[group].setdefault(target, row)
    twins = [
        (name, names[next(row for each, row in first_of_class[group].items() if each != target)])
        for name, (group, target) in zip(names, members, strict=True)
        if len(first_of_class[group]) > 1
    ]
    if twins:
        sentence = f"{len(twins):,} of the {count:,} inputs have a duplicate in another class."
        yield Fact(
            subject=DUPLICATES, sentence=sentence, value=len(twins) / count, inputs=(*twins,)
        )

    for (split, examples), there in zip(splits.items(), groups[1:], strict=True):
        origins = dict(zip(there.tolist(), examples.origins, strict=True))
        twins = [
            (name, f"{split}/{origins[group]}")
            for name, (group, _) in zip(names, members, strict=True)
            if group in origins
        ]
        if twins:
            sentence = f"{len(twins):,} of the {count:,} inputs have a duplicate in {split}."
            share = len(twins) / count
            yield Fact(subject=DUPLICATES, sentence=sentence, value=share, inputs=(*twins,))
