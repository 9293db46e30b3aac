"""The slices of a table in which a model errs most: sought on half the rows, tested on the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import hypergeom

from conceptlens.auditing.findings import Slice
from conceptlens.auditing.rows.levels import Levels
from conceptlens.core.seeding import generator

_MOST_CONDITIONS = 3
_MOST_SLICES = 5
_BEAM = 30  # The slices of one length that are extended.
_FEWEST_ROWS = 10  # Of a slice, in the half that is searched.
_MOST_SEARCHED = 20_000  # More rows would cost memory, and the test has all the others anyway.
_CELLS_AT_ONCE = 2**23  # Conditions times rows, which are 32 MB as floats.
# A further condition must raise the score by this many standard errors, or it is fitting noise.
_PRICE = 0.5
# The chance that a model whose errors fall at random gets any slice.
_FALSE_ALARMS = 0.02
_LEAST_RATIO = 1.5  # Of the error rates in and outside it. A judgement of what is worth a look.


@dataclass(frozen=True)
class _Conditions:
    """Each is some levels of a column. ``meets`` is boolean ``(conditions, rows searched)``."""

    parts: list[tuple[Levels, np.ndarray]]
    meets: np.ndarray

    def best(self, is_wrong: np.ndarray, among: np.ndarray) -> tuple[int, ...]:
        """By a beam search for the most errors beyond the mean, in standard errors."""
        rate = is_wrong[among].mean()
        beam: list[tuple[int, ...]] = [()]
        best: tuple[int, ...] = ()
        highest = 0.0
        for length in range(_MOST_CONDITIONS):
            members = np.array([among & self.meets[list(each)].all(axis=0) for each in beam])
            weights = np.vstack([members, members & is_wrong]).astype(np.float32)
            parts = np.array_split(self.meets, 1 + self.meets.size // _CELLS_AT_ONCE)
            sizes, errors = np.split(
                np.hstack([weights @ part.T.astype(np.float32) for part in parts]), 2
            )
            variances = sizes * (1 - sizes / among.sum()) * rate * (1 - rate)
            scores = (errors - rate * sizes) / np.sqrt(variances.clip(min=1e-9))
            scores[(sizes < _FEWEST_ROWS) | (sizes == members.sum(axis=1)[:, None])] = -np.inf
            places = np.argsort(-scores, axis=None, kind="stable")[: _MOST_CONDITIONS * _BEAM]
            longer = [
                tuple(sorted({*beam[a], int(b)}))
                for a, b in zip(*np.unravel_index(places, scores.shape), strict=True)
            ]
            beam = list(dict.fromkeys(longer))[:_BEAM]
            if scores.max() - _PRICE * length > highest:
                best, highest = beam[0], scores.max() - _PRICE * length
        return best


def weak_slices(columns: Sequence[Levels], is_wrong: np.ndarray, seed: int) -> tuple[Slice, ...]:
    """Each is sought and tested apart from those before it, so none merely repeats another.

    The test is Fisher's exact one. The search stops at the first slice that fails it, so a model
    with no weak slice is tested only once.
    """
    order = generator(seed, "slices").permutation(len(is_wrong))
    searched, held_out = np.split(order, [min(len(order) // 2, _MOST_SEARCHED)])
    parts = [(levels, chosen) for levels in columns for chosen in levels.simple()]
    conditions = _Conditions(parts, np.array([chosen[x.codes[searched]] for x, chosen in parts]))
    is_left = np.ones(len(is_wrong), dtype=bool)
    found: list[Slice] = []
    while len(found) < _MOST_SLICES and is_wrong[searched][is_left[searched]].any():
        best = [parts[k] for k in conditions.best(is_wrong[searched], is_left[searched])]
        if not best:
            break
        is_inside = np.all([chosen[levels.codes] for levels, chosen in best], axis=0)
        tested = held_out[is_left[held_out]]
        inside = is_wrong[tested[is_inside[tested]]]
        outside = is_wrong[tested[~is_inside[tested]]]
        if not len(inside) or not len(outside) or inside.mean() < _LEAST_RATIO * outside.mean():
            break
        chance = hypergeom.sf(inside.sum() - 1, len(tested), is_wrong[tested].sum(), len(inside))
        if not chance <= _FALSE_ALARMS:
            break
        all_inside = is_wrong[held_out[is_inside[held_out]]]
        found.append(
            Slice(
                conditions=tuple(str(levels.condition(chosen)) for levels, chosen in best),
                rows=int(is_inside.sum()),
                tested=len(all_inside),
                error_rate=float(all_inside.mean()),
                elsewhere=float(outside.mean()),
                p_value=float(chance),
            )
        )
        is_left &= ~is_inside
    return tuple(found)
