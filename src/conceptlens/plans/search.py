"""The searches for a missing precondition and for a condition that raises a cost.

They follow Sreedharan et al., "Bridging the Gap: Providing Post-Hoc Symbolic Explanations for
Sequential Decision-Making Problems with Inscrutable Representations" (ICLR 2022). Each hypothesis
starts at even odds against the rival that the concept is independent of the action's outcome.

Both search for a *cause*: literals under which the action goes badly, by failing or costing much.
Unlike in the paper, a cause must also be there in the alternative's state, and must not be a mere
part of a broader cause. With exact detectors neither changes the best one's confidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, expit, logsumexp, softmax, xlogy

from conceptlens.plans.detectors import Readings

PRIOR = 0.5  # Every hypothesis starts at even odds, so one above this has gained from the sample.
# A hypothesis this unlikely is neither listed nor counted as a rival. It is a judgement.
_NEGLIGIBLE_CONFIDENCE = 0.05
# Counterexamples rule a hypothesis out if detector error gives as many with less than this chance.
# It is strict, because a true cause that is ruled out cannot come back.
_IMPLAUSIBLE = 1e-3
_MOST_COST_LEVELS = 8  # Each costs a whole search, and costs may all differ.
_MOST_LISTED = 10  # For each step, so that the table stays short.
# The share of the bad states that have a cause. At even odds it is all of them, or else any share,
# which is integrated by the midpoint rule.
_MIDPOINTS = 200
_SHARES = np.append((np.arange(_MIDPOINTS) + 0.5) / _MIDPOINTS, 1)
_SHARE_PRIOR = np.append(np.full(_MIDPOINTS, 0.5 / _MIDPOINTS), 0.5)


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


@dataclass(frozen=True)
class _Cause:
    """What the readings in the b bad states say about a set of literals.

    Attributes:
        read: ``(b,)``, whether the whole set is read in each.
        miss, false_alarm: the error rates of that reading.
        share: the expected share of the bad states in which it truly holds.
        here: the chance that it truly holds in the alternative's state, which is one of them.
        evidence: the log Bayes factor of all the readings, against independence of the outcome.
    """

    read: np.ndarray
    miss: float
    false_alarm: float
    share: float
    here: float
    evidence: float

    @classmethod
    def of(cls, step: Step, literals: Sequence[int], bad: np.ndarray) -> "_Cause":
        read = np.asarray(step.readings.read[:, literals].all(axis=1))
        miss, false_alarm = step.readings.error_rates(literals)
        rates = _SHARES * (1 - miss) + (1 - _SHARES) * false_alarm
        fits = _log_likelihood(read[bad], rates) + np.log(_SHARE_PRIOR)
        weights = softmax(fits)
        good = np.isfinite(step.costs) & ~bad
        independent = logsumexp(_log_likelihood(read[bad | good], rates), b=1 / len(rates))
        evidence = logsumexp(fits) + _log_likelihood(read[good], false_alarm) - independent
        truly = _SHARES * (1 - miss if read[step.row] else miss)
        falsely = (1 - _SHARES) * (false_alarm if read[step.row] else 1 - false_alarm)
        here = np.divide(truly, truly + falsely, out=np.zeros_like(truly), where=truly > 0)
        share = weights @ _SHARES
        return cls(read[bad], miss, false_alarm, share, min(weights @ here, 1), evidence)

    @property
    def read_rate(self) -> float:
        """The chance that it is read in a bad state."""
        return self.share * (1 - self.miss) + (1 - self.share) * self.false_alarm


def _log_likelihood(read: np.ndarray, rates: np.ndarray | float) -> np.ndarray:
    return np.asarray(xlogy(read.sum(), rates) + xlogy((~read).sum(), 1 - rates))


class _Hypothesis(NamedTuple):
    log_odds: float
    cause: _Cause
    reason: PlanReason


def preconditions(step: Step) -> list[PlanReason]:
    """Literals that hold wherever the action works but not in ``row``, best first.

    Each success multiplies the odds by P(reading | literal) / P(reading). With exact detectors, n
    successes and a base rate π, the confidence is 1 / (1 + πⁿ).
    """
    readings = step.readings
    fails = np.isinf(step.costs)
    worked = readings.read[~fails]
    support = worked.sum(axis=0)
    against = len(worked) - support
    rate, miss = readings.read_rate, readings.miss
    found = []
    for k in np.flatnonzero(_explained_by_error(against, len(worked), miss)).tolist():
        odds = xlogy(support[k], 1 - miss[k]) + xlogy(against[k], miss[k])
        odds -= xlogy(support[k], rate[k]) + xlogy(against[k], 1 - rate[k])
        cause = _Cause.of(step, [readings.negation(k)], fails)
        reason = step.reason([k], expit(odds) * cause.here, support[k], against[k])
        found.append(_Hypothesis(odds, cause, reason))
    return _ranked(_competing(found))


def cost_rules(step: Step, *, max_literals: int) -> list[PlanReason]:
    """Sets of literals, true in ``row``, under which the action costs more than its least.

    Let q be the share of states that cost at least c, and p the chance that a state in which the
    set is read costs that much, if the rule holds. Such a state multiplies the odds by p / q if it
    does, and by (1 − p) / (1 − q) if not. With exact detectors p is 1, and the confidence is
    1 / (1 + qⁿ). ``row`` is no evidence: it suggested the rule, and any set that singles it out
    would otherwise look certain.
    """
    readings, costs, row = step.readings, step.costs, step.row
    works = np.isfinite(costs)
    others = works & (np.arange(len(costs)) != row)
    present = np.flatnonzero(readings.read[row]).tolist()
    sets = [list(each) for size in range(max_literals) for each in combinations(present, size + 1)]
    # A literal that was not read may still hold, if its detector can miss.
    sets += [[k] for k in np.flatnonzero(~readings.read[row] & (readings.miss > 0)).tolist()]
    found = []
    for level in _levels(costs, costs[row]):
        costly = works & (costs >= level)
        q = costly.sum() / works.sum()
        rules = []
        for literals in sets:
            seen = others & readings.read[:, literals].all(axis=1)
            support, against = (seen & costly).sum(), (seen & ~costly).sum()
            false_alarm = readings.error_rates(literals)[1]
            cheap = (works & ~costly).sum()
            if not support or not _explained_by_error(against, cheap, false_alarm):
                continue
            cause = _Cause.of(step, literals, costly)
            p = q * cause.read_rate / (q * cause.read_rate + (1 - q) * false_alarm)
            odds = xlogy(support, p / q) + xlogy(against, (1 - p) / (1 - q))
            reason = step.reason(literals, expit(odds) * cause.here, support, against)
            rules.append(_Hypothesis(odds, cause, replace(reason, cost=level)))
        found += _competing(rules)
    return _ranked(found)


def _competing(found: list[_Hypothesis]) -> list[_Hypothesis]:
    """Scale each confidence by the chance that no broader cause accounts for the same states.

    "Enemy above" is a true rule wherever "enemy near" is, and may have the better detector.
    """
    found = [each for each in found if each.reason.confidence > _NEGLIGIBLE_CONFIDENCE]
    if not found:
        return []
    read = np.array([each.cause.read for each in found], dtype=float)
    shares = np.array([each.cause.share for each in found])
    misses = np.array([each.cause.miss for each in found])
    confidences = np.array([each.reason.confidence for each in found])
    evidences = np.array([each.cause.evidence for each in found])
    scaled = []
    for own, (odds, cause, reason) in zip(read, found, strict=True):
        misread = (1 - cause.share) * cause.false_alarm / cause.read_rate
        outside = ((1 - read) @ own).astype(int)
        contains = _explained_by_error(outside, int(own.sum()), misses + misread)
        rivals = confidences * expit(evidences - cause.evidence)
        broader = rivals[contains & (shares > cause.share)].max(initial=0)
        confidence = float(reason.confidence * (1 - broader))
        scaled.append(_Hypothesis(odds, cause, replace(reason, confidence=confidence)))
    return scaled


def _explained_by_error(
    against: np.ndarray | int, total: int, rate: np.ndarray | float
) -> np.ndarray:
    """Whether detector error alone could give that many counterexamples.

    The odds cannot tell: a concept that is merely correlated also beats independence.
    """
    return np.asarray(bdtrc(against - 1, total, np.clip(rate, 0, 1)) > _IMPLAUSIBLE)


def _levels(costs: np.ndarray, paid: float) -> list[float]:
    """A few of the costs above the least, up to and including ``paid``."""
    above_least = np.unique(costs[costs <= paid])[1:]
    levels = above_least[::-1]
    return list(levels[:: len(levels) // _MOST_COST_LEVELS + 1].tolist())


def _ranked(found: list[_Hypothesis]) -> list[PlanReason]:
    """Likely ones first; then by cost; then by odds, which differ after confidence rounds to 1."""

    def rank(each: _Hypothesis) -> tuple[bool, float, float, int]:
        log_odds, _, reason = each
        return reason.confidence <= PRIOR, -(reason.cost or 0), -log_odds, len(reason.condition)

    reasons = [each.reason for each in sorted(found, key=rank)]
    return [reason for reason in reasons if reason.confidence > _NEGLIGIBLE_CONFIDENCE][
        :_MOST_LISTED
    ]
