"""Why a plan, and not the user's alternative."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import Note, note_assumption, note_doubt, with_notes
from conceptlens.core.result import Result
from conceptlens.core.version import versions
from conceptlens.plans.detectors import Detector, as_detectors, read
from conceptlens.plans.search import PRIOR, PlanReason, Step, cost_rules, preconditions
from conceptlens.plans.simulator import Run, Simulator, explore, fingerprint, positions, run

_TIE = 0.01  # Confidences are shown to two decimals, so closer ones look equal.
_HIGHEST_SHOWN = 0.99  # More could be rounded to 1.00, which no sample proves.
_NAMED_TIES = 3  # The summary names this many; the table has the rest.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PlanExplanation(Result):
    """Why a plan beats an alternative, or that it does not.

    Attributes:
        verdict: ``precondition``, ``cost``, ``actions`` (they cost more in any state),
            ``unexplained``, ``incomplete`` (it misses the goal), ``equal`` or ``better``.
        plan: the plan's actions, up to the goal.
        alternative: the alternative's actions, up to the goal or the first failure.
        plan_costs: the cost of each step of the plan.
        alternative_costs: the cost of each step of the alternative; infinite if the step fails.
        reasons: the conditions that the summary states.
        ties: other conditions with about the same confidence or more, at the same steps.
        candidates: the best conditions that were not ruled out, including the reasons and ties.
        bound: a lower bound on the alternative's cost, from the reasons and from the lowest cost
            seen for each of its actions.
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
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def confidence(self) -> float | None:
        """The chance that all the reasons hold; None if the answer names no concept."""
        return math.prod(reason.confidence for reason in self.reasons) if self.reasons else None

    def to_frame(self) -> pd.DataFrame:
        """One row per candidate. The column ``cost`` is left out if the alternative fails."""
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
        sure = f"{self.confidence:.2f}"
        if self.confidence > _HIGHEST_SHOWN:
            sure = f"above {_HIGHEST_SHOWN}"
        finding = f"{self._finding()} Confidence is {sure}."
        if not self.ties:
            return finding
        tied = [f"{tie.phrase} (step {tie.step + 1})" for tie in self.ties[:_NAMED_TIES]]
        if len(self.ties) > _NAMED_TIES:
            tied.append(f"and {len(self.ties) - _NAMED_TIES} more")
        return f"{finding} At least as likely: {'; '.join(tied)}."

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
            finding = (
                f"The alternative {problem}, because its actions add up to at least "
                f"{bound:g} even where each is cheapest."
            )
            if math.isclose(theirs, bound):
                return finding
            return f"{finding} These concepts cannot explain the other {theirs - bound:g}."
        return (
            f"The alternative {problem}, but these concepts cannot explain why. "
            "Add concepts, improve their detectors or sample more states."
        )


@with_notes
def explain_plan(
    simulator: Simulator,
    plan: Iterable[Any],
    alternative: Iterable[Any],
    *,
    concepts: Mapping[str, Detector | Callable[[Any], Any]],
    samples: int = 500,
    max_concepts: int = 2,
    seed: int = 0,
    batch_size: int = 256,
    progress: bool = True,
) -> PlanExplanation:
    """Say, in the given concepts, why ``alternative`` fails or costs more than ``plan``.

    Args:
        plan: actions that lead from the simulator's start to a goal.
        concepts: a dictionary from names to detectors. A plain function of one observation counts
            as a detector that is never wrong.
        samples: the most states to try, beyond those on the two plans.
        max_concepts: the most concepts in the condition of one cost.

    Examples:
        >>> def step(place, action):  # Every third place is muddy, and a jump from mud fails.
        ...     if action == "walk":
        ...         return place + 1, 1
        ...     return None if place % 3 == 1 else (place + 2, 2)
        >>> moves = ["walk", "jump"]
        >>> road = cl.Simulator(start=0, actions=moves, step=step, is_goal=lambda p: p > 8)
        >>> concepts = {"in mud": lambda p: p % 3 == 1, "near home": lambda p: p < 2}
        >>> why = cl.explain_plan(road, ["walk"] * 9, ["walk", "jump"], concepts=concepts)
        >>> why.verdict, why.reasons[0].action, why.reasons[0].condition
        ('precondition', 'jump', {'in mud': False})
    """
    if not isinstance(simulator, Simulator):
        raise ConceptLensError(
            f"The simulator is a {type(simulator).__name__}. "
            "Give a Simulator, or gym_simulator(env) for a Gymnasium environment."
        )
    detectors = as_detectors(concepts)
    check_count("samples", samples, least=0)
    check_count("max_concepts", max_concepts)
    check_count("seed", seed, least=0)
    check_count("batch_size", batch_size)
    asked = positions(simulator, plan, "plan"), positions(simulator, alternative, "alternative")
    ours, theirs = (run(simulator, actions) for actions in asked)
    names = [str(action) for action in simulator.actions]
    _check_plan(ours, names)
    result = PlanExplanation(
        verdict=_outcome(ours, theirs),
        plan=tuple(names[action] for action in ours.actions),
        alternative=tuple(names[action] for action in theirs.actions),
        plan_costs=tuple(ours.costs),
        alternative_costs=tuple(theirs.costs),
        error_rates={name: (d.miss_rate, d.false_alarm_rate) for name, d in detectors.items()},
        seed=seed,
    )
    for role, done, given in (("plan", ours, asked[0]), ("alternative", theirs, asked[1])):
        if done.reached and len(done.actions) < len(given):
            note_assumption(
                f"The {role} reaches the goal at step {len(done.actions)}; the rest was not run."
            )
    if result.verdict != "unexplained":
        return result
    origins = ours.states + theirs.states
    sample = explore(simulator, origins, samples=samples, seed=seed, progress=progress)
    readings = read(detectors, sample.observations, batch_size=batch_size, progress=progress)
    steps = []
    for index, (state, action) in enumerate(zip(theirs.states, theirs.actions, strict=True)):
        row = sample.rows.get(fingerprint(simulator.observe(state)))
        if row is None:
            raise ConceptLensError(
                "observe gave two different observations of one state. Make it repeatable."
            )
        steps.append(Step(index, names[action], row, sample.costs[:, action], readings))
    result = replace(result, states=len(sample.observations))
    if theirs.reached:
        return _explain_cost(result, steps, ours.cost, max_concepts)
    return _explain_failure(result, steps[-1])


def _check_plan(plan: Run, names: list[str]) -> None:
    if plan.reached:
        return
    problem = "does not reach the goal"
    if math.isinf(plan.cost):
        problem = f"fails at step {len(plan.actions)}, {names[plan.actions[-1]]!r}"
    raise ConceptLensError(
        f"The plan itself {problem}. Give a working plan first and the alternative second, "
        "and check how the goal is recognised: is_goal, or goal= in gym_simulator."
    )


def _outcome(plan: Run, alternative: Run) -> str:
    """What simulation alone can say."""
    if not alternative.reached:
        return "unexplained" if math.isinf(alternative.cost) else "incomplete"
    if _exceeds(alternative.cost, plan.cost):
        return "unexplained"
    return "better" if _exceeds(plan.cost, alternative.cost) else "equal"


def _exceeds(cost: float, other: float) -> bool:
    return cost > other and not math.isclose(cost, other)


def _explain_failure(result: PlanExplanation, step: Step) -> PlanExplanation:
    if np.isinf(step.costs).all():
        note_doubt(f"“{step.action}” worked in none of the sampled states.")
        return result
    if math.isfinite(step.costs[step.row]):
        note_doubt(
            f"“{step.action}” works in another state with the same observation, so no detector can "
            "see the cause."
        )
        return result
    found = preconditions(step)
    result = replace(result, candidates=tuple(found))
    if not _likely(found):
        return result
    return replace(result, verdict="precondition", reasons=(found[0],), ties=_ties(found))


def _explain_cost(
    result: PlanExplanation, steps: list[Step], plan_cost: float, max_concepts: int
) -> PlanExplanation:
    """Grow the conditions until the costs that they imply add up to more than the plan's."""
    least = [float(step.costs.min()) for step in steps]
    floor = math.fsum(least)
    costly = [step for step in steps if step.costs[step.row] > least[step.index]]

    for size in range(1, max_concepts + 1):
        groups = [cost_rules(step, max_literals=size) for step in costly]
        result = replace(result, candidates=tuple(one for found in groups for one in found))
        bound = floor
        used = []
        # Surest first. By size, "no reward here" would outrank a real penalty and hide it.
        for found in sorted(filter(_likely, groups), key=lambda found: -found[0].confidence):
            bound += (found[0].cost or 0.0) - least[found[0].step]
            used.append(found)
            if _exceeds(bound, plan_cost):
                reasons = tuple(group[0] for group in used)
                ties = tuple(tie for group in used for tie in _ties(group))
                return replace(result, verdict="cost", reasons=reasons, ties=ties, bound=bound)
    if _exceeds(floor, plan_cost):
        return replace(result, verdict="actions", bound=floor)
    return result


def _likely(found: list[PlanReason]) -> bool:
    """Whether the best hypothesis has risen above its prior."""
    return bool(found) and found[0].confidence > PRIOR


def _ties(found: list[PlanReason]) -> tuple[PlanReason, ...]:
    best, *rest = found
    return tuple(
        one
        for one in rest
        if one.cost == best.cost
        and one.confidence >= best.confidence - _TIE
        and not one.condition.items() >= best.condition.items()
    )
