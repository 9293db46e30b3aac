"""A Gymnasium environment as a simulator."""

import copy
import random
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from conceptlens.core.errors import ConceptLensError, check_count, check_names, import_extra
from conceptlens.core.notes import note_assumption
from conceptlens.plans.simulator import Simulator, fingerprint

if TYPE_CHECKING:
    from gymnasium import Env

# Random generators are never rewound, so that a random environment is still noticed.
_GENERATORS = np.random.Generator | np.random.RandomState | random.Random


class _Snapshot(frozenset[tuple[str, Hashable]]):
    """Holds the attributes of an environment and its wrappers, and compares by their values."""

    attributes: list[dict[str, Any]]

    def __deepcopy__(self, memo: object) -> "_Snapshot":
        return self


class GymState(NamedTuple):
    """What restores the environment, what it showed, and whether the goal was reached."""

    saved: Any
    observation: Any
    goal: bool
    memory: _Snapshot


def gym_simulator(
    env: "Env[Any, Any]",
    *,
    actions: Sequence[str] | None = None,
    goal: Callable[[Any, float], bool] | None = None,
    idle_fails: bool = True,
    observe: Callable[[Any], Any] | None = None,
    get_state: Callable[[Any], Any] | None = None,
    set_state: Callable[[Any, Any], object] | None = None,
    seed: int = 0,
) -> Simulator:
    """Simulate a copy of a deterministic environment with discrete actions.

    It starts at ``reset(seed=seed)``. A cost is minus the reward, and time limits are ignored. An
    action fails if it ends the episode anywhere but at the goal.

    Args:
        actions: a name for each action, for plans to use in place of numbers.
        goal: ``goal(observation, reward)`` says whether the step that ends an episode is a success.
            By default a positive reward is a success, unless every first action earns as much.
        idle_fails: whether an action that leaves the state unchanged also fails.
        observe: turns the environment's observation into what detectors see.
        get_state: ``get_state(env)`` returns the environment's state. By default the state is the
            attribute ``s`` or ``state``, and all other attributes are restored with it.
        set_state: ``set_state(env, state)`` restores that state. Give both functions or neither.

    Examples:
        >>> import gymnasium
        >>> env = gymnasium.make("FrozenLake-v1", is_slippery=False)
        >>> lake = cl.gym_simulator(env, actions=["left", "down", "right", "up"])
        >>> plan = ["down", "down", "right", "down", "right", "right"]
        >>> holes = {"hole below": lambda cell: cell in (1, 3, 8)}
        >>> why = cl.explain_plan(lake, plan, ["right", "down"], concepts=holes)
        >>> why.reasons[0].action, why.reasons[0].condition
        ('down', {'hole below': False})
    """
    gymnasium = import_extra("gymnasium", extra="gym", purpose="gym_simulator")
    space = getattr(env, "action_space", None)
    if not isinstance(space, gymnasium.spaces.Discrete):
        raise ConceptLensError(
            f"The action space is {space}. Give an environment with Discrete actions, "
            "or write a Simulator that lists the actions to consider."
        )
    numbers = range(int(space.start), int(space.start + space.n))
    check_names("actions", actions)
    names: Sequence[Any] = numbers if actions is None else actions
    if not len(names) == len(set(names)) == len(numbers):
        raise ConceptLensError(f"Give {len(numbers)} different names, one for each action.")
    number_of = dict(zip(names, numbers, strict=True))
    env = copy.deepcopy(env)
    first, _ = env.reset(seed=check_count("seed", seed, least=0))
    save, restore = _access(env, get_state, set_state)

    attributes = _Attributes(env, gymnasium, active=get_state is None)

    def advance(state: GymState, number: int) -> tuple[GymState, float, bool]:
        attributes.restore(state.memory)
        restore(env, copy.deepcopy(state.saved))
        observation, reward, ended, _, _ = env.step(number)
        return snapshot(observation), float(reward), ended

    def snapshot(observation: Any) -> GymState:
        saved, observation = copy.deepcopy((save(env), observation))
        return GymState(saved, observation, goal=False, memory=attributes.save())

    start = snapshot(first)
    trials = [advance(start, number) for number in numbers]
    attributes.restore(start.memory)
    # A count of steps or a record of the last action would make every state a new one.
    logs = [
        {name for name, value in after.memory if (name, value) not in start.memory or value == k}
        for k, (after, _, _) in zip(numbers, trials, strict=True)
    ]
    attributes.ignored = set.intersection(*logs)
    usual = max(0, min(0 if ended else reward for _, reward, ended in trials))
    if usual and not goal:
        note_assumption(
            f"Every first action earns {usual:g} or more, so an episode that ends with no more "
            "than that is taken to have failed. Give goal= to say what success is."
        )

    def is_success(observation: Any, reward: float) -> bool:
        return goal(observation, reward) if goal else reward > usual

    def step(state: GymState, action: Any) -> tuple[GymState, float] | None:
        after, reward, ended = advance(state, number_of[action])
        won = bool(ended and is_success(after.observation, reward))
        same = fingerprint(after.saved) == fingerprint(state.saved) and after.memory == state.memory
        if (ended or (idle_fails and same)) and not won:
            return None
        return after._replace(goal=won), 0.0 - reward

    return Simulator(
        start=start._replace(memory=attributes.save()),
        actions=tuple(names),
        step=step,
        is_goal=lambda state: state.goal,
        observe=lambda state: observe(state.observation) if observe else state.observation,
    )


class _Attributes:
    """Saves and restores whatever else an environment and its wrappers remember."""

    def __init__(self, env: Any, gymnasium: Any, *, active: bool) -> None:
        self.ignored: set[str] = set()
        self._layers = [env] if active else []
        while self._layers and isinstance(self._layers[-1], gymnasium.Wrapper):
            self._layers.append(self._layers[-1].env)
        fixed = gymnasium.Env | gymnasium.Space | gymnasium.envs.registration.EnvSpec | _GENERATORS
        # Objects that every snapshot shares, by their ids, as deepcopy's memo takes them.
        self._shared = {id(layer): layer for layer in self._layers}
        for layer in self._layers:
            for name, value in vars(layer).items():
                # P is the toy text tasks' large table of transitions.
                is_transitions = name == "P" and isinstance(value, dict)
                if is_transitions or isinstance(value, fixed) or not _is_data(value):
                    self._shared[id(value)] = value

    def save(self) -> _Snapshot:
        attributes = copy.deepcopy([vars(layer) for layer in self._layers], {**self._shared})
        memory = _Snapshot(
            (name, fingerprint(value))
            for own in attributes[-1:]
            for name, value in own.items()
            if id(value) not in self._shared and name not in self.ignored
        )
        memory.attributes = attributes
        return memory

    def restore(self, memory: _Snapshot) -> None:
        attributes = copy.deepcopy(memory.attributes, {**self._shared})
        for layer, own in zip(self._layers, attributes, strict=True):
            layer.__dict__ = own


def _is_data(value: object) -> bool:
    try:
        fingerprint(copy.deepcopy(value))
    except Exception:  # Such as a window.
        return False
    return not callable(value)


def _access(env: Any, get_state: Any, set_state: Any) -> tuple[Any, Any]:
    if get_state and set_state:
        return get_state, set_state
    name = next((name for name in ("s", "state") if hasattr(env.unwrapped, name)), None)
    if get_state or set_state or name is None:
        raise ConceptLensError(
            f"Cannot save and restore the state of {type(env.unwrapped).__name__}. "
            "Give both get_state(env) and set_state(env, state)."
        )
    return (
        lambda env: getattr(env.unwrapped, name),
        lambda env, state: setattr(env.unwrapped, name, state),
    )
