"""A concept for each column: the values of it that most raise some class."""

from functools import partial

import numpy as np

from conceptlens.auditing.candidates import Candidate, Search
from conceptlens.auditing.findings import LEAK, REMOVE, Previews, Proxy, Slice
from conceptlens.auditing.rows.labelled import LabelledRows
from conceptlens.auditing.rows.leaks import leaks_in
from conceptlens.auditing.rows.levels import Levels
from conceptlens.auditing.rows.proxies import proxies_of
from conceptlens.auditing.rows.slices import weak_slices
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.edits.kinds.refill import Condition, Refill, column_of, with_values
from conceptlens.inputs.masking.players import short_text
from conceptlens.layers.naming import LayerSpec

_PROBED = 64  # The rows that are given each level of a column in turn.
_EDITED = 256  # The rows that each concept is added to, and removed from. Rows are cheap.
_SHOWN = 3  # Of a column's values.
_DECIMALS = 6  # Of two classes, each has the same effect but for rounding.


class RowSearch(Search):
    """Every column is kept, so that ``check`` can forbid any of them."""

    _data: LabelledRows

    def __init__(self, data: LabelledRows, layer: LayerSpec | None) -> None:
        super().__init__(data, layer)
        if layer is not None:
            raise ConceptLensError("A table's concepts are its columns. Leave the layer out.")
        self.runner = data.runner()
        self.outputs = self.runner(data.examples)
        self._columns = [Levels.of(column) for _, column in data.table.items()]
        self._leaks = leaks_in(data, self._columns)
        self.facts = tuple(self._leaks.values())
        self._gaps = {k: self.trials(k).gap for k in np.unique(data.classes).tolist()}
        self._conditions: list[tuple[int, Condition]] = []
        with track("Trying the columns", len(self._columns), enabled=data.progress) as advance:
            for levels in self._columns:
                if np.ptp(levels.codes):
                    self._conditions.append(self._most_telling(levels))
                advance(1)

    def candidates(self, target: int) -> list[Candidate]:
        return [self._candidate(target, each) for own, each in self._conditions if own == target]

    def slices(self) -> tuple[Slice, ...]:
        is_wrong = self.outputs.predicted != self._data.classes
        return weak_slices(self._columns, is_wrong, self._data.seed)

    def proxies(self, groups: tuple[str, ...]) -> tuple[Proxy, ...]:
        return proxies_of(self._data, groups, self.outputs.scores) if groups else ()

    def _most_telling(self, levels: Levels) -> tuple[int, Condition]:
        """From the column's partial dependence. Of two classes, the one with the rarer values."""
        data = self._data
        counts = np.bincount(levels.codes, minlength=levels.count)
        present = np.flatnonzero(counts)
        rng = generator(data.seed, "levels", levels.column)
        hosts = data.drawn(_PROBED, "probed")
        donors = [rng.choice(np.flatnonzero(levels.codes == k), len(hosts)) for k in present]
        rows = data.take(np.tile(hosts, len(present))).reset_index(drop=True)
        edited = with_values(rows, column_of(data.table, levels.column), np.concatenate(donors))
        scores = self.runner(edited).scores
        effects = np.zeros((levels.count, scores.shape[1]))
        effects[present] = scores.reshape(len(present), len(hosts), -1).mean(axis=1)
        excess = counts[:, None] * (effects - counts @ effects / counts.sum())
        options = []
        for target, gap in self._gaps.items():
            chosen = levels.highest(excess[:, target])
            if not 0 < counts[chosen].sum() < counts.sum():  # The model does not read the column.
                chosen = np.arange(levels.count) == present[counts[present].argmin()]
            strength = round(excess[chosen, target].sum() / gap / counts.sum(), _DECIMALS)
            options.append((strength, -counts[chosen].sum(), target, chosen))
        *_, target, chosen = max(options, key=lambda each: each[:2])
        return target, levels.condition(chosen)

    def _candidate(self, target: int, condition: Condition) -> Candidate:
        trials = self.trials(target)
        holds = condition(self._data.table)
        edits = [trials.adding(Refill(condition, meets=True), _EDITED, holds)]
        holders = self._data.drawn(_EDITED, "holders", holds)
        if len(holders) > 1:
            edits.append(trials.tried(REMOVE, Refill(condition, meets=False), holders))
        return Candidate(
            "column",
            max(trials.importance(each, holds) for each in edits),
            tuple(edits),
            strengths=holds.astype(float),
            cut_off=1,
            show=partial(self._shown, condition.column),
            names=(condition.column, str(condition)),
            family=LEAK if condition.column in self._leaks else None,
        )

    def _shown(self, name: str, rows: np.ndarray) -> Previews:
        values = column_of(self._data.table, name).iloc[rows]
        return tuple(dict.fromkeys(f"{name} = {short_text(each)}" for each in values))[:_SHOWN]
