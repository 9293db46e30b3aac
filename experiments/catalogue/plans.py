"""Sreedharan et al.: a missing precondition or a higher cost explains why not another plan."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier

import conceptlens as cl
from experiments.dungeon import FIGHT, MOVES, Dungeon, State
from experiments.frame import Claim, Setup

_TAXI_ACTIONS = ("south", "north", "east", "west", "pick up", "drop off")
# What each action needs, written from the rules of each task. Taxi fines a pick-up or a drop-off
# that lacks it, so there the same table gives the true conditions of a cost.
_NEEDS = {
    **{side: {f"wall {side}": False, f"enemy {side}": False} for side in MOVES},
    "right": {"wall right": False, "enemy right": False, "door right": False},
    "take key": {"on key": True},
    "open door": {"has key": True, "door right": True},
    "attack": {"enemy near": False},
    **{side: {f"wall {side}": False} for side in _TAXI_ACTIONS[:4]},
    "pick up": {"at passenger": True},
    "drop off": {"carrying": True, "at stand": True},
}
# The route to a bad step may leave the passenger at another stand, which earns no fare.
_UNPAID_STOP = ("drop off", {"at destination": False}, 1)


@dataclass(frozen=True)
class _Task:
    """One problem, as exact and as learned detectors see it. ``facts`` reads the first."""

    exact: cl.Simulator
    seen: cl.Simulator
    facts: Callable[[Any], dict[str, bool]]
    kind: str


def run(setup: Setup) -> list[Claim]:
    problems = setup.choose(smoke=1, laptop=40, paper=500)
    claims = []
    for name, build in (("grid", _grid), ("taxi", _taxi)):
        rng = np.random.default_rng([setup.seed, len(claims)])
        tasks, learned = build(setup, problems, rng)
        rows: dict[str, list[tuple[str, bool, float | None]]] = {"exact": [], "learned": []}
        for task in tasks:
            if not (question := _question(task, rng)):
                continue
            plan, alternative, truths = question
            exact = {c: lambda seen, c=c, task=task: task.facts(seen)[c] for c in _names(task)}
            for how, simulator, concepts in (
                ("exact", task.exact, exact),
                ("learned", task.seen, learned),
            ):
                answer = cl.explain_plan(
                    simulator, plan, alternative, concepts=concepts, seed=setup.seed, progress=False
                )
                right = answer.verdict == task.kind and _is_right(answer, truths)
                rows[how].append((task.kind, right, answer.confidence))
        cl.report(answer).save(setup.path(f"plans-{name}.html"))
        sure, unsure = _measures(rows["exact"]), _measures(rows["learned"])
        unsure["mean_miss_rate"] = np.mean([d.miss_rate for d in learned.values()])
        unsure["mean_false_alarm_rate"] = np.mean([d.false_alarm_rate for d in learned.values()])
        excess = unsure["mean_confidence"] - unsure["accuracy_when_answered"]
        claims += [
            Claim(f"{name}, exact detectors", sure, sure["accuracy"] >= 0.95, "accuracy ≥ 0.95"),
            Claim(
                f"{name}, learned detectors",
                unsure,
                unsure["accuracy"] >= 0.9 and abs(excess) <= 0.1,
                "accuracy ≥ 0.9, and the mean confidence is within 0.1 of it",
            ),
        ]
    return claims


def _is_right(answer: cl.PlanExplanation, truths: list) -> bool:
    """It gives a true reason against the bad step, and any other reason is a rule of the task."""
    planted = [r for r in answer.reasons if (r.step, r.condition, r.cost) in truths]
    others = [(r.action, r.condition, r.cost) for r in answer.reasons if r not in planted]
    return bool(planted) and all(rule == _UNPAID_STOP for rule in others)


def _names(task: _Task) -> list[str]:
    return list(task.facts(task.exact.observe(task.exact.start)))


def _measures(rows: list[tuple[str, bool, float | None]]) -> dict[str, Any]:
    answered = [(right, confidence) for _, right, confidence in rows if confidence is not None]
    accuracy, confidence = np.mean(answered, axis=0) if answered else (np.nan, np.nan)
    return {
        "alternatives": len(rows),
        "of_which_costly": sum(kind == "cost" for kind, _, _ in rows),
        "accuracy": np.mean([right for _, right, _ in rows]),
        "answered": len(answered),
        "accuracy_when_answered": accuracy,
        "mean_confidence": confidence,
    }


def _routes(simulator: cl.Simulator, start: Any) -> Iterator[tuple[Any, list[str]]]:
    """Every reachable state with its cheapest route, by Dijkstra's method."""
    order, done = count(1), set()
    queue = [(0.0, 0, start, [])]
    while queue:
        cost, _, state, route = heapq.heappop(queue)
        if state in done:
            continue
        done.add(state)
        yield state, route
        for action in () if simulator.is_goal(state) else simulator.actions:
            if outcome := simulator.step(state, action):
                heapq.heappush(
                    queue, (cost + outcome[1], next(order), outcome[0], [*route, action])
                )


def _solve(simulator: cl.Simulator, start: Any) -> list[str]:
    return next(route for state, route in _routes(simulator, start) if simulator.is_goal(state))


def _question(task: _Task, rng: np.random.Generator) -> tuple[list, list, list] | None:
    """The best plan, an alternative with one bad step, and the true reasons against that step.

    The bad action is drawn first and then its state, so that walls do not crowd out the rest.
    """
    simulator = task.exact
    bad: dict[str, list] = {}
    for state, route in _routes(simulator, simulator.start):
        # Every state after the fight would put that costly step in the route.
        if simulator.is_goal(state) or "attack" in route:
            continue
        for action in simulator.actions:
            outcome = simulator.step(state, action)
            if (outcome and outcome[1] > 1) if task.kind == "cost" else outcome is None:
                bad.setdefault(action, []).append((state, route, outcome))
    action = list(bad)[rng.integers(len(bad))]
    state, route, outcome = bad[action][rng.integers(len(bad[action]))]
    plan = _solve(simulator, simulator.start)
    if outcome and outcome[1] == FIGHT and "attack" in plan:
        return None  # The enemy blocks the door, so the best plan fights too.
    facts = task.facts(simulator.observe(state))
    truths = [
        (len(route), {name: facts[name] if outcome else value}, outcome[1] if outcome else None)
        for name, value in _NEEDS[action].items()
        if facts[name] != value
    ]
    return plan, [*route, action, *(_solve(simulator, outcome[0]) if outcome else [])], truths


def _learn(examples: list[tuple[Any, dict[str, bool]]], **options: Any) -> dict[str, cl.Detector]:
    return {
        name: cl.learn_detector(
            [seen for seen, facts in examples if facts[name]],
            [seen for seen, facts in examples if not facts[name]],
            **options,
        )
        for name in examples[0][1]
    }


def _grid(setup: Setup, problems: int, rng: np.random.Generator) -> tuple[list[_Task], dict]:
    """Detectors learn from the pixels of other layouts than those they are asked about."""
    examples = []
    for seed in rng.integers(2**31, size=setup.choose(smoke=40, laptop=200, paper=1000)).tolist():
        world = Dungeon(seed)
        for row, column in rng.integers((5, 4), size=(15, 2)).tolist():
            state = State((row, column), *(rng.random(3) < (0.5, 0.3, 0.2)).tolist())
            examples.append((world.render(state), world.facts(state)))
    tasks = [
        _Task(world.simulator(pixels=False), world.simulator(pixels=True), cache(world.facts), kind)
        for world in map(Dungeon, rng.integers(2**31, 2**32, size=problems).tolist())
        for kind in ("precondition", "precondition", "cost")
    ]
    return tasks, _learn(examples, seed=setup.seed)


def _taxi(setup: Setup, problems: int, rng: np.random.Generator) -> tuple[list[_Task], dict]:
    """Decision trees learn from 300 of the 500 states, given as four numbers each."""
    try:
        import gymnasium
    except ModuleNotFoundError as error:
        raise cl.ConceptLensError('Taxi needs Gymnasium: pip install ".[gym]"') from error

    env = gymnasium.make(max(name for name in gymnasium.registry if name.startswith("Taxi-")))
    taxi: Any = env.unwrapped

    @cache
    def facts(seen: tuple[int, ...]) -> dict[str, bool]:
        row, column, passenger, destination = seen
        return {
            "wall south": row == 4,
            "wall north": row == 0,
            "wall east": taxi.desc[row + 1, 2 * column + 2] == b"|",
            "wall west": taxi.desc[row + 1, 2 * column] == b"|",
            "carrying": passenger == 4,
            "at stand": (row, column) in taxi.locs,
            "at passenger": passenger < 4 and (row, column) == taxi.locs[passenger],
            "at destination": (row, column) == taxi.locs[destination],
        }

    def decode(observation: int) -> tuple[int, ...]:
        return tuple(map(int, taxi.decode(observation)))

    tasks = []
    for seed in rng.integers(2**31, size=problems).tolist():
        for kind in ("precondition", "cost"):
            simulator = cl.gym_simulator(
                env, actions=_TAXI_ACTIONS, idle_fails=kind != "cost", observe=decode, seed=seed
            )
            tasks.append(_Task(simulator, simulator, facts, kind))
    examples = [(seen, facts(seen)) for seen in map(decode, rng.permutation(500)[:300])]
    return tasks, _learn(examples, classifier=DecisionTreeClassifier(), seed=setup.seed)
