"""Why a plan, and not the user's alternative."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.plans.detectors import Detector, Readings, as_detectors, read
from conceptlens.plans.result import PlanExplanation, PlanReason
from conceptlens.plans.search import Candidate, cost_rules, preconditions
from conceptlens.plans.simulator import Run, Simulator, explore, fingerprint, positions, run

_TIE = 0.01
_KEPT = 10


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
        concepts: by name, exact functions of one observation, or detectors with error rates.
        samples: the most states to try, beyond those on the two plans.
        max_concepts: the most concepts in the condition of one cost.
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
        notes=tuple(
            f"The {role} reaches the goal at step {len(done.actions)}; the rest was not run."
            for role, done, given in (("plan", ours, asked[0]), ("alternative", theirs, asked[1]))
            if done.reached and len(done.actions) < len(given)
        ),
    )
    if result.verdict != "unexplained":
        return result
    origins = ours.states + theirs.states
    sample = explore(simulator, origins, samples=samples, seed=seed, progress=progress)
    readings = read(detectors, sample.observations, batch_size=batch_size, progress=progress)
    steps = []
    for index, (state, action) in enumerate(zip(theirs.states, theirs.actions, strict=True)):
        if (row := sample.rows.get(fingerprint(simulator.observe(state)))) is None:
            raise ConceptLensError(
                "observe gave two different observations of one state. Make it repeatable."
            )
        steps.append(_Step(index, names[action], row, sample.costs[:, action], readings))
    result = replace(result, states=len(sample.observations))
    if theirs.reached:
        return _explain_cost(result, steps, ours.cost, max_concepts)
    return _explain_failure(result, steps[-1])


@dataclass(frozen=True)
class _Step:
    """A step of the alternative: its row in the sample, and its action's cost in every row."""

    index: int
    action: str
    row: int
    costs: np.ndarray
    readings: Readings

    def reasons(self, found: list[Candidate]) -> list[PlanReason]:
        return [
            PlanReason(
                step=self.index,
                action=self.action,
                condition=dict(self.readings.literals[k] for k in one.literals),
                cost=one.cost,
                confidence=one.confidence,
                support=one.support,
                counterexamples=one.counterexamples,
            )
            for one in found[:_KEPT]
        ]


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


def _explain_failure(result: PlanExplanation, step: _Step) -> PlanExplanation:
    if np.isinf(step.costs).all():
        note = f"“{step.action}” worked in none of the sampled states."
        return replace(result, notes=(*result.notes, note))
    if math.isfinite(step.costs[step.row]):
        note = f"“{step.action}” works in a state that looks the same, so the cause is hidden."
        return replace(result, notes=(*result.notes, note))
    found = step.reasons(preconditions(step.readings, step.costs, step.row))
    result = replace(result, candidates=tuple(found))
    if not _likely(found):
        return result
    return replace(result, verdict="precondition", reasons=(found[0],), ties=_ties(found))


def _explain_cost(
    result: PlanExplanation, steps: list[_Step], plan_cost: float, max_concepts: int
) -> PlanExplanation:
    """Grow the conditions until the costs that they imply add up to more than the plan's."""
    least = [float(step.costs.min()) for step in steps]
    floor = math.fsum(least)
    costly = [step for step in steps if step.costs[step.row] > least[step.index]]

    for size in range(1, max_concepts + 1):
        groups = [
            step.reasons(cost_rules(step.readings, step.costs, step.row, max_literals=size))
            for step in costly
        ]
        result = replace(result, candidates=tuple(one for found in groups for one in found))
        bound, used = floor, []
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
    return bool(found) and found[0].confidence > 0.5


def _ties(found: list[PlanReason]) -> tuple[PlanReason, ...]:
    best, *rest = found
    return tuple(
        one
        for one in rest
        if one.cost == best.cost
        and one.confidence >= best.confidence - _TIE
        and not one.condition.items() >= best.condition.items()
    )
