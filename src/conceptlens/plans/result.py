"""The answer to "why this plan, and not mine?"."""

import math
from dataclasses import dataclass, field

import pandas as pd

from conceptlens.core.result import Result
from conceptlens.core.version import versions


@dataclass(frozen=True, kw_only=True)
class PlanReason:
    """A precondition that a step of the alternative lacks, or a condition that makes it costly.

    Attributes:
        step: the position in the alternative, from 0. Sentences and tables count from 1.
        condition: the value that each concept takes.
        cost: the least that the action costs under the condition; None for a precondition.
        support, counterexamples: the distinct sampled states that agree, and that disagree.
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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PlanExplanation(Result):
    """Why a plan beats an alternative, or that it does not.

    Attributes:
        verdict: ``precondition``, ``cost``, ``actions`` (they cost more in any state),
            ``unexplained``, ``incomplete`` (it misses the goal), ``equal`` or ``better``.
        plan, alternative: the actions that were run, up to the goal or the first failure.
        plan_costs, alternative_costs: the cost of each; infinite for a step that fails.
        reasons: what the sentence states.
        ties: other conditions with about the same confidence or more, at the same steps.
        candidates: the best surviving hypotheses, including those two groups.
        bound: the least cost of the alternative, by the reasons and its actions' least costs.
        states: the number of distinct observations sampled.
        error_rates: each detector's miss rate and false alarm rate.
    """

    verdict: str
    plan: tuple[str, ...]
    alternative: tuple[str, ...]
    plan_costs: tuple[float, ...]
    alternative_costs: tuple[float, ...]
    error_rates: dict[str, tuple[float, float]]
    seed: int
    reasons: tuple[PlanReason, ...] = ()
    ties: tuple[PlanReason, ...] = ()
    candidates: tuple[PlanReason, ...] = ()
    bound: float | None = None
    states: int = 0
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def confidence(self) -> float | None:
        """The chance that all the reasons hold; None if the answer names no concept."""
        return math.prod(reason.confidence for reason in self.reasons) if self.reasons else None

    def to_frame(self) -> pd.DataFrame:
        """One row for each candidate; ``cost`` only where the alternative runs to its end."""
        frame = pd.DataFrame(
            [
                (c.step + 1, c.action, c.phrase, c.cost, c.confidence, c.support, c.counterexamples)
                for c in self.candidates
            ],
            columns=[
                "step",
                "action",
                "condition",
                "cost",
                "confidence",
                "support",
                "counterexamples",
            ],
        )
        return frame.drop(columns="cost") if math.inf in self.alternative_costs else frame

    def summary(self) -> str:
        if self.confidence is None:
            return self._finding()
        sure = "above 0.99" if self.confidence > 0.99 else f"{self.confidence:.2f}"
        tied = "; ".join(f"{tie.phrase} (step {tie.step + 1})" for tie in self.ties[:3])
        more = f"; and {len(self.ties) - 3} more" if len(self.ties) > 3 else ""
        ties = f" At least as likely: {tied}{more}." if tied else ""
        return f"{self._finding()} Confidence is {sure}.{ties}"

    def _finding(self) -> str:
        ours, theirs = math.fsum(self.plan_costs), math.fsum(self.alternative_costs)
        totals = f"{theirs:.10g} against the plan's {ours:.10g}"
        if self.verdict == "incomplete":
            return "The alternative runs, but it does not reach the goal."
        if self.verdict == "equal":
            return f"The alternative is as good as the plan: both cost {ours:.10g}."
        if self.verdict == "better":
            return f"The alternative is better than the plan: it costs {totals}."
        if math.isinf(theirs):
            problem = f"fails at step {len(self.alternative)}, “{self.alternative[-1]}”"
        else:
            problem = f"costs {totals}"
        if self.verdict == "precondition":
            return f"The alternative {problem}, which works only when {self.reasons[0].phrase}."
        if self.verdict == "cost":
            rules = dict.fromkeys(
                f"“{reason.action}” costs at least {reason.cost:g} when {reason.phrase}"
                for reason in self.reasons
            )
            return f"The alternative {problem}, because {', and '.join(rules)}."
        if self.verdict == "actions":
            bound = self.bound or 0.0
            rest = f" These concepts cannot explain the other {theirs - bound:g}."
            return (
                f"The alternative {problem}, because its actions add up to at least "
                f"{bound:g} even where each is cheapest."
            ) + ("" if math.isclose(theirs, bound) else rest)
        return (
            f"The alternative {problem}, but these concepts cannot explain why. "
            "Add concepts, improve their detectors or sample more states."
        )
