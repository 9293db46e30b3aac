"""The searches for a missing precondition and for a condition that raises a cost.

They follow Sreedharan et al., "Bridging the Gap: Providing Post-Hoc Symbolic Explanations for
Sequential Decision-Making Problems with Inscrutable Representations" (ICLR 2022). Each hypothesis
starts at even odds against the rival that the concept is independent of the action's outcome.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy.special import bdtrc, expit, xlogy

from conceptlens.plans.detectors import Readings

_DROPPED = 0.05
_IMPLAUSIBLE = 1e-3
_COST_LEVELS = 8
_KEPT = 10


@dataclass(frozen=True, kw_only=True)
class PlanReason:
    """A precondition that a step of the alternative lacks, or a condition that makes it costly.

    Attributes:
        step: the position in the alternative, from 0. Sentences and tables count from 1.
        condition: the value that each concept takes.
        cost: the least that the action costs under the condition; None for a precondition.
        support: the number of distinct sampled states that agree with it.
        counterexamples: the number of distinct sampled states that disagree with it.
    """

    step: int
    action: str
    condition: dict[str, bool]
    cost: float | None
    confidence: float
    support: int
    counterexamples: int

    @property
    def phrase(self) -> str:
        """The condition in words."""
        parts = self.condition.items()
        return " and ".join(f"“{name}” is {str(value).lower()}" for name, value in parts)


@dataclass(frozen=True)
class Step:
    """A step of the alternative, and its ``row`` in the sample.

    Attributes:
        costs: ``(n,)``, the action's cost in each observation; infinite where it fails.
    """

    index: int
    action: str
    row: int
    costs: np.ndarray
    readings: Readings

    def reason(
        self, literals: Sequence[int], confidence: float, support: int, against: int
    ) -> PlanReason:
        return PlanReason(
            step=self.index,
            action=self.action,
            condition=dict(self.readings.literals[k] for k in literals),
            cost=None,
            confidence=float(confidence),
            support=int(support),
            counterexamples=int(against),
        )


def preconditions(step: Step) -> list[PlanReason]:
    """Literals that hold wherever the action works but not in ``row``, best first.

    Each success multiplies the odds by P(reading | literal) / P(reading). With exact detectors, n
    successes and a base rate π, the confidence is 1 / (1 + πⁿ). Otherwise it is also multiplied by
    the chance that the literal is truly false in ``row``.
    """
    readings = step.readings
    worked = readings.read[np.isfinite(step.costs)]
    support = worked.sum(axis=0)
    against = len(worked) - support
    rate, miss = readings.read_rate, readings.miss
    absent = 1 - readings.truth(readings.read[step.row])
    found = []
    for k in np.flatnonzero(_explained_by_error(against, len(worked), miss)).tolist():
        odds = xlogy(support[k], 1 - miss[k]) + xlogy(against[k], miss[k])
        odds -= xlogy(support[k], rate[k]) + xlogy(against[k], 1 - rate[k])
        found.append((odds, step.reason([k], expit(odds) * absent[k], support[k], against[k])))
    return _ranked(found)


def cost_rules(step: Step, *, max_literals: int) -> list[PlanReason]:
    """Sets of literals, read in ``row``, under which the action costs more than its least.

    With q the share of states that cost at least c, and t the chance that a set which is read
    truly holds, a state with the set multiplies the odds by (t + (1 − t) q) / q if it costs that
    much and by 1 − t if not. With exact detectors the confidence is 1 / (1 + qⁿ). ``row`` is no
    evidence: it suggested the rule, and any set that singles it out would otherwise look certain.
    """
    readings, costs, row = step.readings, step.costs, step.row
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
                    reason = step.reason(literals, expit(odds) * t, support, against)
                    found.append((odds, replace(reason, cost=level)))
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


def _ranked(found: list[tuple[float, PlanReason]]) -> list[PlanReason]:
    """Likely ones first; then by cost; then by odds, which differ after confidence rounds to 1."""

    def rank(pair: tuple[float, PlanReason]) -> tuple[bool, float, float, int]:
        log_odds, reason = pair
        return reason.confidence <= 0.5, -(reason.cost or 0), -log_odds, len(reason.condition)

    return [each for _, each in sorted(found, key=rank) if each.confidence > _DROPPED][:_KEPT]
