"""``counterfactuals``: what would change this decision?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError, position
from conceptlens.core.notes import with_notes
from conceptlens.core.progress import Advance, track
from conceptlens.core.seeding import generator
from conceptlens.inputs.kinds import masker_of
from conceptlens.inputs.kinds.average import MOST_AVERAGED_ROWS, AveragedRow
from conceptlens.inputs.kinds.base import Masking
from conceptlens.inputs.masking import references
from conceptlens.inputs.types import Example, Inputs
from conceptlens.interactions.single.changes import Counterfactuals
from conceptlens.network.batches import pick
from conceptlens.network.network import Network
from conceptlens.network.tasks import Scorer, Target, Task, task_of
from conceptlens.readers.bundle import Model

_WAYS = 5  # As many as a reader compares.
_MOST_PASSES = 2**20  # For one size of set. A few seconds, for the usual models of tables.
_DONORS = 100  # The nearest rows of the wanted class, which give the values of several columns.
_ROWS_AT_ONCE = 2**14


@with_notes
def counterfactuals(
    model: Model,
    x: Example,
    *,
    reference: Inputs,
    target: Target | None = None,
    fixed: str | Sequence[str] = (),
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Counterfactuals:
    """Find the fewest columns of a row that change a classifier's decision.

    The new values of each way all come from one real row, so they occur together. Among equally
    few columns, the ways nearest to ``x`` come first.

    Args:
        x: one row of a table, or a vector.
        reference: the real rows. From over 1,000, that many are drawn.
        target: the class to reach. By default any other than the row's own.
        fixed: the columns that may not change.

    Examples:
        >>> def lender(rows):
        ...     return np.c_[0 * rows["age"], (rows["income"] > 50) + (rows["age"] > 60) - 0.5]
        >>> people = pd.DataFrame({"age": [30, 65, 40, 45], "income": [20, 30, 90, 55]})
        >>> cl.counterfactuals(lender, people.iloc[0], reference=people, fixed="age").changes
        ({'income': 55},)
    """
    network = Network(model, batch_size=batch_size)
    masker = _masker(network, x, reference, seed)
    names = masker.players
    held = sorted({position("column", str(each), names) for each in np.atleast_1d(fixed).tolist()})
    free = np.setdiff1d(masker.active, held)
    with network.running(), track("Changed rows", None, enabled=progress) as advance:
        search = _Search.of(network, masker, target, advance)
        found, searched = search.smallest(free)
        ways = search.confirmed(found)
    table = masker.table.astype(object)
    scorer = Scorer(search.task, "probability")

    def cells(row: int, places: np.ndarray) -> dict[str, Any]:
        return {names[k]: _plain(table.iat[row, k]) for k in places.tolist()}

    changed = np.flatnonzero(np.array([way.changed for way in ways]).any(axis=0))
    return Counterfactuals(
        changes=tuple(cells(way.donor, np.flatnonzero(way.changed)) for way in ways),
        values=cells(-1, changed),
        outcomes=tuple(scorer.label(way.outcome) for way in ways),
        probabilities=tuple(way.probability for way in ways),
        decision=scorer.label(search.decision),
        target=None if target is None else scorer.label(search.task.index(target)),
        fixed=tuple(names[k] for k in held),
        searched=searched,
        rows=masker.inputs_a_mask,
        model=network.bundle.name,
        seed=seed,
    )


def _masker(network: Network, x: Any, reference: Any, seed: int) -> AveragedRow:
    reference = references.loaded(reference, x, network, whole=True)
    if len(reference) > MOST_AVERAGED_ROWS:
        drawn = generator(seed, "donors").permutation(len(reference))[:MOST_AVERAGED_ROWS]
        reference = pick(reference, np.sort(drawn))
    masker = masker_of(x, network, Masking(baseline="average", reference=reference, seed=seed))
    assert isinstance(masker, AveragedRow)
    return masker


def _plain(value: Any) -> Any:
    """As a result can store it."""
    value = value.item() if isinstance(value, np.generic) else value
    if pd.isna(value):
        return math.nan
    return value if isinstance(value, bool | int | float | str) else str(value)


@dataclass(frozen=True)
class _Way:
    changed: np.ndarray
    donor: int
    outcome: int
    probability: float


# Boolean ``(m, n)``, the columns that change, and ``(m,)``, the row that gives their values.
_Changes = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Search:
    """``is_wanted`` is boolean ``(classes,)``, and ``distances`` is ``(reference rows, n)``."""

    network: Network
    masker: AveragedRow
    task: Task
    decision: int
    is_wanted: np.ndarray
    distances: np.ndarray
    advance: Advance

    @classmethod
    def of(
        cls, network: Network, masker: AveragedRow, target: Target | None, advance: Advance
    ) -> "_Search":
        own = masker(np.ones((1, len(masker.players)), dtype=bool))
        task = task_of(network, network(own), 1, classifies=True)
        if not task.has_classes or task.independent:
            raise ConceptLensError(
                "This needs a model that chooses one class. Give a function that turns its outputs "
                "into the probabilities of a decision."
            )
        decision = int(_decided(network, task, own, 1)[0][0])
        classes = np.arange(task.count)
        is_wanted = classes != decision if target is None else classes == task.index(target)
        if is_wanted[decision]:
            raise ConceptLensError(f"The model already gives {target!r}. Give another target.")
        return cls(network, masker, task, decision, is_wanted, _distances(masker.table), advance)

    def smallest(self, free: np.ndarray) -> tuple[_Changes, int]:
        """The changes that work, and the size up to which every set of columns was tried."""
        everyone = np.arange(self.masker.inputs_a_mask)
        is_free = np.isin(np.arange(len(self.masker.players)), free)
        whole = np.tile(is_free, (len(everyone), 1))
        # Rows that work with all their free columns go first, and among those the nearest.
        works = self._works(whole, everyone)
        donors = np.lexsort((self.distances @ is_free, ~works))[:_DONORS]
        for size in range(1, len(free) + 1):
            rows = everyone if size == 1 else donors
            if size > 1 and math.comb(len(free), size) * len(rows) > _MOST_PASSES:
                return self._shrunk(whole[donors[works[donors]]], donors[works[donors]]), size - 1
            sets = np.array(list(combinations(free.tolist(), size)))
            # A set with a value that the row has already was tried among the smaller ones.
            which, places = np.nonzero((self.distances[rows].T[sets] > 0).all(axis=1))
            changed = np.zeros((len(which), len(is_free)), dtype=bool)
            np.put_along_axis(changed, sets[which], True, axis=1)
            found = self._works(changed, rows[places])
            if found.any():
                return (changed[found], rows[places[found]]), size
        return (whole[:0], everyone[:0]), len(free)

    def confirmed(self, found: _Changes) -> list[_Way]:
        """The nearest way for each of a few sets of columns, if the model's own call agrees."""
        changed, donors = found
        ways: dict[bytes, _Way] = {}
        for k in np.lexsort(((changed * self.distances[donors]).sum(axis=1), changed.sum(axis=1))):
            if len(ways) < _WAYS and changed[k].tobytes() not in ways:
                batch = self.masker.mixed(~changed[[k]], -1, donors[[k]])
                (outcome,), matrix = _decided(self.network, self.task, batch, 1)
                chance = math.nan
                if self.task.has_probabilities:
                    chance = float(self.task.scores(matrix.double(), "probability", outcome))
                if self.is_wanted[outcome]:
                    ways[changed[k].tobytes()] = _Way(
                        changed[k], int(donors[k]), int(outcome), chance
                    )
        return list(ways.values())

    def _shrunk(self, changed: np.ndarray, donors: np.ndarray) -> _Changes:
        """Give each column back its own value, for as long as the decision stays changed."""
        changed = changed & (self.distances[donors] > 0)
        before = math.inf
        while changed.sum() < before:
            before = changed.sum()
            for column in np.flatnonzero(changed.any(axis=0)):
                fewer = changed.copy()
                fewer[:, column] = False
                changed = np.where(self._works(fewer, donors)[:, None], fewer, changed)
        return changed, donors

    def _works(self, changed: np.ndarray, donors: np.ndarray) -> np.ndarray:
        distinct, places = self.masker.one_to_one(~changed, donors)
        size = self.network.given_batch_size or _ROWS_AT_ONCE
        works = np.zeros(len(distinct), dtype=bool)
        for start in range(0, len(distinct), size):
            masks = distinct[start : start + size]
            classes, _ = _decided(self.network, self.task, self.masker(masks), len(masks))
            works[start : start + size] = self.is_wanted[classes]
            self.advance(len(masks))
        return np.asarray(works[places])


def _decided(
    network: Network, task: Task, batch: Any, count: int
) -> tuple[np.ndarray, torch.Tensor]:
    """The classes, by an estimator's own ``predict`` where it has one, and the task's matrix."""
    matrix = task.matrix(network(batch), count).cpu()
    labels = None if network.estimator is None else network.estimator.decisions(batch)
    if labels is None:
        return matrix.argmax(dim=1).numpy(), matrix
    return pd.Index(task.labels).get_indexer(labels), matrix


def _distances(table: pd.DataFrame) -> np.ndarray:
    """From the last row: the share of rows that lie between two numbers, or 1 for a category."""
    columns = []
    for _, column in table.items():
        codes, _ = pd.factorize(column, use_na_sentinel=False)
        distances = (codes != codes[-1]).astype(float)
        if column.dtype.kind in "iuf":
            ranks = column.astype(float).rank(pct=True).to_numpy()
            distances = np.fmin(distances, np.abs(ranks - ranks[-1]))
        columns.append(distances[:-1])
    return np.column_stack(columns)
