"""The searches for a missing precondition and for a condition that raises a cost.

They follow Sreedharan et al., "Bridging the Gap: Providing Post-Hoc Symbolic Explanations for
Sequential Decision-Making Problems with Inscrutable Representations" (ICLR 2022). Each hypothesis
starts at even odds against the rival that the concept is independent of the action's outcome.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import bdtrc, expit, xlogy

from conceptlens.plans.detectors import Readings

_DROPPED = 0.05
_IMPLAUSIBLE = 1e-3
_COST_LEVELS = 8


@dataclass(frozen=True)
class Candidate:
    """Literals, by position, with the evidence for them. ``cost`` is None for a precondition."""

    literals: tuple[int, ...]
    log_odds: float
    confidence: float
    support: int
    counterexamples: int
    cost: float | None = None


def preconditions(readings: Readings, costs: np.ndarray, row: int) -> list[Candidate]:
    """Literals that hold wherever the action works but not in ``row``, best first.

    Each success multiplies the odds by P(reading | literal) / P(reading). With exact detectors, n
    successes and a base rate π, the confidence is 1 / (1 + πⁿ). Otherwise it is also multiplied by
    the chance that the literal is truly false in ``row``.

    Args:
        costs: ``(n,)``, the action's cost in each observation; infinite where it fails.
    """
    worked = readings.read[np.isfinite(costs)]
    if not len(worked):
        return []
    support = worked.sum(axis=0)
    against = len(worked) - support
    rate, miss = readings.read_rate, readings.miss
    absent = 1 - readings.truth(readings.read[row])
    found = []
    for k in np.flatnonzero(_explained_by_error(against, len(worked), miss)).tolist():
        odds = xlogy(support[k], 1 - miss[k]) + xlogy(against[k], miss[k])
        odds -= xlogy(support[k], rate[k]) + xlogy(against[k], 1 - rate[k])
        confidence = float(expit(odds) * absent[k])
        found.append(Candidate((k,), float(odds), confidence, int(support[k]), int(against[k])))
    return _ranked(found)


def cost_rules(
    readings: Readings, costs: np.ndarray, row: int, *, max_literals: int
) -> list[Candidate]:
    """Sets of literals, read in ``row``, under which the action costs more than its least.

    With q the share of states that cost at least c, and t the chance that a set which is read
    truly holds, a state with the set multiplies the odds by (t + (1 − t) q) / q if it costs that
    much and by 1 − t if not. With exact detectors the confidence is 1 / (1 + qⁿ). ``row`` is no
    evidence: it suggested the rule, and any set that singles it out would otherwise look certain.
    """
    works = np.isfinite(costs)
    others = works & (np.arange(len(costs)) != row)
    truth = readings.truth(readings.read[row])
    present = np.flatnonzero(readings.read[row]).tolist()
    levels = [(level, np.mean(costs[works] >= level)) for level in _levels(costs, costs[row])]
    found = []
    for size in range(1, max_literals + 1):
        for literals in combinations(present, size):
            seen = costs[others & readings.read[:, literals].all(axis=1)]
            t = truth[list(literals)].prod()
            for level, q in levels:
                support = int((seen >= level).sum())
                against = len(seen) - support
                if support and _explained_by_error(against, len(seen), 1 - t):
                    odds = float(xlogy(support, t / q + 1 - t) + xlogy(against, 1 - t))
                    confidence = float(expit(odds) * t)
                    found.append(Candidate(literals, odds, confidence, support, against, level))
    return _ranked(found)


def _explained_by_error(against: np.ndarray | int, total: int, rate: np.ndarray) -> np.ndarray:
    """Whether detector error alone could give that many counterexamples.

    The odds cannot tell: a concept that is merely correlated also beats independence.
    """
    return np.asarray(bdtrc(against - 1, total, np.clip(rate, 0, 1)) > _IMPLAUSIBLE)


def _levels(costs: np.ndarray, paid: float) -> list[float]:
    """A few of the costs above the least, up to and including ``paid``."""
    levels = np.unique(costs[costs <= paid])[:0:-1]
    return list(levels[:: len(levels) // _COST_LEVELS + 1].tolist())


def _ranked(found: list[Candidate]) -> list[Candidate]:
    """Likely ones first; then by cost; then by odds, which differ after confidence rounds to 1."""
    kept = [one for one in found if one.confidence > _DROPPED]
    return sorted(
        kept,
        key=lambda one: (one.confidence <= 0.5, -(one.cost or 0), -one.log_odds, len(one.literals)),
    )
