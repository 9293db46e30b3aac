"""How a model's predictions agree with labels, and whether something else agrees plainly better.

``classes`` and ``predicted`` are outputs' indices, ``(n,)``. People audit weak and biased models,
so each test asks for a large difference as well as for one that chance does not explain.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.stats import binom

_LEVEL = 0.05  # The conventional level of significance.
# Below this, Cohen's kappa is in the lower half of what Landis and Koch call "slight" agreement.
_LEAST_KAPPA = 0.1
# A weak class may lose this share of its inputs to a like class that has none here,
_LEAK = 0.75
# or only this share if the labels are 0, 1, 2..., as they are in a subset that was numbered anew.
_LEAK_IF_RENUMBERED = 0.5
_TIE_BREAK = 1e-9  # Added to a recall, and far less than one input's part in it.


def chance_of(classes: np.ndarray, predicted: np.ndarray) -> float:
    """The accuracy that the model's own answers would have in a random order."""
    size = max(classes.max(), predicted.max()) + 1
    shares = [np.bincount(each, minlength=size) / len(each) for each in (classes, predicted)]
    # One class alone cannot be shuffled against the answers, so it is held to a coin's toss.
    return float(shares[0] @ shares[1]) if len(np.unique(classes)) > 1 else 0.5


def is_above_chance(classes: np.ndarray, predicted: np.ndarray) -> bool:
    """Whether the model is right more often than chance, by more than a trifle."""
    chance = chance_of(classes, predicted)
    right = int((classes == predicted).sum())
    is_large = right / len(classes) - chance >= _LEAST_KAPPA * (1 - chance)
    return is_large and binom.sf(right - 1, len(classes), chance) < _LEVEL


def wins(right: np.ndarray, other: np.ndarray, *, tries: int = 1) -> bool:
    """Whether ``right`` is true of more inputs than ``other``, beyond chance.

    It is McNemar's exact test, with Bonferroni's correction for the best of several ``tries``.
    """
    won = int((right & ~other).sum())
    lost = int((other & ~right).sum())
    return bool(binom.sf(won - 1, won + lost, 0.5) < _LEVEL / tries)


def better_outputs(
    classes: np.ndarray, predicted: np.ndarray, *, factor: float, among_own: bool
) -> dict[int, int]:
    """The classes that plainly belong to other outputs, with those outputs.

    The assignment with the highest mean recall is cut into its cycles and chains, so that two
    exchanged classes show among many right ones. One counts if it is right ``factor`` times as
    often as the given outputs are, and as often as other classes get its outputs.

    Args:
        among_own: whether to exchange only the outputs of ``classes``, unless all of them move.
    """
    present, rows = np.unique(classes, return_inverse=True)
    outputs = np.union1d(present, predicted)
    counts = np.zeros((len(present), len(outputs)))
    np.add.at(counts, (rows, np.searchsorted(outputs, predicted)), 1)
    sizes = counts.sum(axis=1)
    own = np.searchsorted(outputs, present)
    merits = counts / sizes[:, None]
    merits[np.arange(len(present)), own] += _TIE_BREAK  # In a tie, a class stays.
    best = linear_sum_assignment(merits, maximize=True)[1]
    if among_own and (best == own).any():
        best = own[linear_sum_assignment(merits[:, own], maximize=True)[1]]
    links = coo_matrix((np.ones(len(own)), (own, best)), shape=(len(outputs), len(outputs)))
    cycles = connected_components(links, directed=False)[1][own]
    moves: dict[int, int] = {}
    for cycle in np.unique(cycles[best != own]):
        moved = np.flatnonzero(cycles == cycle)
        given = counts[moved, own[moved]].sum()
        better = counts[moved, best[moved]]
        other_inputs = np.maximum(len(classes) - sizes[moved], 1)
        strays = (counts.sum(axis=0)[best[moved]] - better) / other_inputs
        is_large = better.sum() >= factor * max(given, strays @ sizes[moved])
        if (best == own).any() and not np.isin(best[moved], own).all():
            is_gapless = present[-1] == len(present) - 1
            least = _LEAK_IF_RENUMBERED if is_gapless else _LEAK
            is_large &= better.sum() > least * sizes[moved].sum()
        # Any assignment of these classes to the outputs could have come out best.
        log_tries = len(moved) * np.log(len(outputs))
        log_p = binom.logsf(better.sum() - 1, better.sum() + given, 0.5)
        if is_large and log_p + log_tries < np.log(_LEVEL) and len(present) > 1:
            moves |= {int(present[row]): int(outputs[best[row]]) for row in moved}
    return moves
