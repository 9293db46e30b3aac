"""The real inputs on which a repair is judged: those held out in turn, or the user's test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from conceptlens.auditing.repairing.choice import Refit, out_of_fold
from conceptlens.auditing.repairing.last_layer import Weights
from conceptlens.auditing.repairing.real_inputs import RealInputs
from conceptlens.auditing.repairing.removals import Concept, Presence

# A group contradicts the shortcut in a class that has under this share of its due of that group,
# or of an equal part.
_UNDER_REPRESENTED = 0.5
# A test set has the shortcut too if this share of the concepts' own classes holds it.
_MOSTLY_HELD = 0.5

# From the features of all the inputs to the logits of those that are judged.
_Logits = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Groups:
    """Each input's group, and the pairs of class and group that are rare in the repair's inputs."""

    names: Sequence[str]
    rare: frozenset[tuple[int, str]]

    @classmethod
    def of(cls, classes: np.ndarray, names: Sequence[str]) -> "Groups":
        counts = pd.crosstab(classes, np.array(names))
        due = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(classes)
        equal = counts.sum(axis=1).to_numpy()[:, None] / counts.shape[1]
        is_rare = (counts < _UNDER_REPRESENTED * np.maximum(due, equal)).stack()
        return cls(names, frozenset(is_rare.index[is_rare]))


def contradicting(presence: Presence, groups: Groups | None) -> np.ndarray:
    """Boolean ``(n,)``: by the concepts, or by being in a rare group."""
    if groups is None:
        return presence.contradicts
    cells = zip(presence.data.classes.tolist(), groups.names, strict=True)
    return np.asarray(presence.contradicts | [cell in groups.rare for cell in cells])


def cells_of(presence: Presence, groups: Groups | None) -> np.ndarray:
    """``(n,)``, the name of each input's class and group."""
    if groups is None:
        assert presence.holds is not None
        if len(presence.holds) == 1:
            names = np.where(presence.holds[0], "with it", "without it")
        else:
            cases = [~presence.holds.any(axis=0), presence.contradicts]
            names = np.select(cases, ["with none of them", "with another's"], "with its own")
    else:
        names = np.array(groups.names)
    labelled = zip(presence.data.labels, names.tolist(), strict=True)
    return np.array([f"class {label}, {group}" for label, group in labelled])


def held_out(
    presence: Presence,
    old: Weights,
    refit: Refit,
    groups: Groups | None,
    watched: Sequence[Concept],
) -> RealInputs:
    def before(rows: np.ndarray) -> np.ndarray:
        if refit.plain is None:
            return old.logits(rows[refit.is_tested])
        return out_of_fold(refit.plain, refit.folds, rows)

    after = partial(out_of_fold, refit.siblings, refit.folds)
    contradicts = contradicting(presence, groups)
    return _real(presence, before, after, refit.is_tested, contradicts, groups, watched)


def on_test(presence: Presence, old: Weights, new: Weights, groups: Groups | None) -> RealInputs:
    """Where holders are unknown, a set in which the shortcut is rare contradicts it as a whole."""
    everything = np.ones(len(presence.rows), dtype=bool)
    contradicts = contradicting(presence, groups)
    if presence.holds is None and groups is None:
        classes = presence.data.classes
        shares = [
            (presence.amounts(each)[classes == each.target] > 0).mean()
            for each in presence.concepts
            if each.target in classes
        ]
        contradicts = everything & bool(shares and np.mean(shares) < _MOSTLY_HELD)
    return _real(presence, old.logits, new.logits, everything, contradicts, groups, ())


def _real(
    presence: Presence,
    before: _Logits,
    after: _Logits,
    is_judged: np.ndarray,
    contradicts: np.ndarray,
    groups: Groups | None,
    watched: Sequence[Concept],
) -> RealInputs:
    data = presence.data
    classes = data.classes[is_judged]
    logits = np.array([before(presence.rows), after(presence.rows)])
    unaided = logits.argmax(axis=2) == classes
    if presence.deleted is not None:
        unaided = (
            np.array([each(presence.deleted).argmax(axis=1) for each in (before, after)]) == classes
        )
    elif presence.concepts:
        unaided[0] &= before(presence.estimated(aided=False)).argmax(axis=1) == classes
    elif groups is not None:  # The shortcut helps every group but those that contradict it.
        unaided[0] &= unaided[1] | contradicts[is_judged]

    named = {k: f"class {data.label_of(k)}" for k in np.unique(classes).tolist()}
    cells = np.array([], dtype=str)
    if groups is not None or presence.holds is not None:
        cells = cells_of(presence, groups)[is_judged]
    unhidden = {
        f"{named[each.target]} without {each.name}": (classes == each.target)
        & (presence.amounts(each)[is_judged] == 0)
        for each in watched
    }
    return RealInputs(
        classes=classes,
        logits=logits,
        unaided=unaided,
        is_deleted=presence.deleted is not None,
        contradicts=contradicts[is_judged],
        by_class={name: classes == k for k, name in named.items()},
        groups={name: cells == name for name in np.unique(cells).tolist()},
        unhidden=unhidden,
    )
