"""The user's task: running plans in it, and sampling the states around them."""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import joblib
import numpy as np

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator

# Each step of a plan is taken this often. A coin toss in it then shows in 7 cases of 8.
_REPLAYS = 4


@dataclass(frozen=True, kw_only=True)
class Simulator:
    """A deterministic task that can be stepped from any state.

    Attributes:
        start: the first state.
        actions: every action; sentences show each as ``str(action)``.
        step: ``step(state, action)`` gives ``(next_state, cost)``, or None if the action fails.
            It gets a copy of the state, which it may change.
        is_goal: whether a state ends the task with success.
        observe: what concept detectors see of a state, such as pixels; by default the state.

    Examples:
        >>> def step(place, stride):  # Every action costs 1, however far it goes.
        ...     return place + stride, 1
        >>> road = cl.Simulator(start=0, actions=[1, 2], step=step, is_goal=lambda p: p >= 4)
        >>> why = cl.explain_plan(road, [2, 2], [1, 1, 2], concepts={"home": lambda p: p == 0})
        >>> why.plan_costs, why.alternative_costs
        ((1.0, 1.0), (1.0, 1.0, 1.0))
    """

    start: Any
    actions: Sequence[Any]
    step: Callable[[Any, Any], tuple[Any, float] | None]
    is_goal: Callable[[Any], bool]
    observe: Callable[[Any], Any] = lambda state: state


@dataclass(frozen=True)
class Run:
    """A plan, up to the goal or its first failure. Step k takes ``actions[k]`` in ``states[k]``.

    Actions are positions in the simulator's list. A step that fails has an infinite cost.
    """

    states: list[Any]
    actions: list[int]
    costs: list[float]
    reached: bool

    @property
    def cost(self) -> float:
        return math.fsum(self.costs)


@dataclass(frozen=True)
class Sample:
    """n distinct observations, and the ``(n, actions)`` least cost of each action in them.

    ``rows`` finds an observation by its fingerprint. An action that fails costs infinity.
    """

    observations: list[Any]
    costs: np.ndarray
    rows: dict[Hashable, int]


def fingerprint(value: Any) -> Hashable:
    """A key that is equal for equal contents, even of arrays and mutable objects."""
    if isinstance(value, int | float | str | bytes | frozenset | np.generic | None):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, Mapping):
        return frozenset((key, fingerprint(item)) for key, item in value.items())
    if isinstance(value, set):
        return frozenset(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype != object:
            return array.shape, array.tobytes()
    if dataclasses.is_dataclass(value):
        return fingerprint([getattr(value, field.name) for field in dataclasses.fields(value)])
    return joblib.hash(value)


def positions(simulator: Simulator, plan: Iterable[Any], role: str) -> list[int]:
    """Each action's place in the simulator's list."""
    if isinstance(plan, str) or not isinstance(plan, Iterable):
        raise ConceptLensError(f"The {role} is {plan!r}. Give a list of actions.")
    known = {fingerprint(action): place for place, action in enumerate(simulator.actions)}
    places = []
    for action in plan:
        place = known.get(fingerprint(action))
        if place is None:
            raise ConceptLensError(
                f"The {role} has the unknown action {action!r}. "
                f"{suggest(action, simulator.actions)}"
            )
        places.append(place)
    return places


def run(simulator: Simulator, actions: Sequence[int]) -> Run:
    """Follow ``actions`` from the start, replaying each step to catch a random simulator."""
    state = simulator.start
    states = []
    costs = []
    for action in actions:
        if simulator.is_goal(state):
            break
        outcomes = [_step(simulator, state, action) for _ in range(_REPLAYS)]
        if len(set(map(fingerprint, outcomes))) > 1:
            raise ConceptLensError(
                f"The action {simulator.actions[action]!r} gave different outcomes from one state. "
                "Turn the simulator's randomness off, and keep all that it remembers in the state."
            )
        states.append(state)
        state, cost = outcomes[0]
        costs.append(cost)
        if math.isinf(cost):
            break
    reached = math.inf not in costs and bool(simulator.is_goal(state))
    return Run(states, list(actions[: len(costs)]), costs, reached)


def explore(
    simulator: Simulator, origins: Sequence[Any], *, samples: int, seed: int, progress: bool
) -> Sample:
    """Try every action in ``origins`` and in up to ``samples`` more states, spreading at random.

    Unlike a random walk, this visits no state twice, and it ends once all have been seen. States
    that look alike count once, since a detector would only repeat its reading.
    """
    rng = generator(seed, "plan states")
    seen = {fingerprint(state): state for state in origins}
    required = list(seen.values())
    total = len(required) + samples
    frontier: list[Any] = []
    rows: dict[Hashable, int] = {}
    observations: list[Any] = []
    least = np.full((total, len(simulator.actions)), np.inf)
    with track("Sampling states", total, enabled=progress) as advance:
        while (required or frontier) and total:
            state = required.pop() if required else frontier.pop(rng.integers(len(frontier)))
            observation = simulator.observe(state)
            row = rows.setdefault(fingerprint(observation), len(rows))
            if row == len(observations):
                # A renderer may draw every frame into the same buffer.
                observations.append(copy.deepcopy(observation))
            for action in range(len(simulator.actions)):
                after, cost = _step(simulator, state, action)
                least[row, action] = min(least[row, action], cost)
                if math.isinf(cost):
                    continue
                key = fingerprint(after)
                if key not in seen:
                    seen[key] = after
                    if not simulator.is_goal(after):
                        frontier.append(after)
            total -= 1
            advance(1)
    return Sample(observations, least[: len(rows)], rows)


def _step(simulator: Simulator, state: Any, action: int) -> tuple[Any, float]:
    outcome = simulator.step(copy.deepcopy(state), simulator.actions[action])
    if outcome is None:
        return None, math.inf
    try:
        after, cost = outcome
        if math.isfinite(cost):
            return after, float(cost)
    except (TypeError, ValueError):
        pass
    raise ConceptLensError(
        f"step gave {outcome!r:.80} for the action {simulator.actions[action]!r}. "
        "Return (next_state, cost) with a finite cost, or None if the action fails."
    )
