import pytest

import conceptlens as cl
from conceptlens.plans.simulator import fingerprint

gymnasium = pytest.importorskip("gymnasium")

ACTIONS = ["left", "down", "right", "up"]
PLAN = ["down", "down", "right", "down", "right", "right"]
CONCEPTS = {"hole below": lambda s: s in (1, 3, 8), "top row": lambda s: s < 4}


def lake(slippery=False):
    return gymnasium.make("FrozenLake-v1", is_slippery=slippery)


def test_a_hole_is_a_failure_and_the_environment_is_left_alone():
    env = lake()
    env.reset(seed=0)
    env.step(2)
    concepts = {**CONCEPTS, "bottom row": lambda s: s > 11}
    simulator = cl.gym_simulator(env, actions=ACTIONS)
    answer = cl.explain_plan(simulator, PLAN, ["right", "down"], concepts=concepts)
    assert answer.reasons[0].condition == {"hole below": False}
    assert env.unwrapped.s == 1


def test_a_cliff_is_a_cost():
    name = max(name for name in gymnasium.registry if name.startswith("CliffWalking-"))
    simulator = cl.gym_simulator(
        gymnasium.make(name),
        goal=lambda observation, reward: True,
        get_state=lambda env: env.unwrapped.s,
        set_state=lambda env, state: setattr(env.unwrapped, "s", state),
    )
    plan = [0, *[1] * 11, 2]
    concepts = {"above cliff": lambda s: 25 <= s <= 34, "top row": lambda s: s < 12}
    (reason,) = cl.explain_plan(simulator, plan, [0, 1, 2, *plan], concepts=concepts).reasons
    assert (reason.step, reason.condition, reason.cost) == (2, {"above cliff": True}, 100)
    odd = {"odd": lambda s: s % 2 == 1}
    blind = cl.explain_plan(simulator, plan, [0, 1, 2, *plan], concepts=odd)
    assert blind.summary().endswith("These concepts cannot explain the other 99.")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Pendulum-v1", {}, "Discrete"),
        ("Blackjack-v1", {}, "get_state"),
        ("FrozenLake-v1", {"actions": ["left"]}, "4 different names"),
    ],
)
def test_unsuitable_environments_are_refused(name, options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.gym_simulator(gymnasium.make(name), **options)


def test_a_random_environment_is_refused():
    simulator = cl.gym_simulator(lake(slippery=True), actions=ACTIONS)
    with pytest.raises(cl.ConceptLensError, match="different outcomes"):
        cl.explain_plan(simulator, PLAN, ["up"], concepts=CONCEPTS)


class Corridor(gymnasium.Env):
    """The door after cell 2 opens with the key from cell 1, which ``state`` does not show."""

    action_space, observation_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.state, self.bag, self.steps, self.last = 0, [], 0, 0
        return 0, {}

    def step(self, action):
        self.steps, self.last = self.steps + 1, action
        if action == 2 and self.state == 1 and not self.bag:
            self.bag.append("key")
        elif action < 2:
            self.state = min(max(self.state + 2 * action - 1, 0), 2 + len(self.bag))
        return self.state, float(self.state == 3), self.state == 3, False, {}


def test_hidden_state_follows_each_branch_and_counters_make_no_new_states():
    simulator = cl.gym_simulator(Corridor(), actions=["left", "right", "take"])

    def after(*plan):
        state = simulator.start
        for action in plan:
            state = state and (simulator.step(state, action) or [None])[0]
        return state

    assert after("right", "take", "right", "right").goal
    assert after("right", "right", "right") is None
    assert after("take") is None
    assert fingerprint(after("right", "left")) == fingerprint(simulator.start)
    assert fingerprint(after("right", "take", "left")) != fingerprint(simulator.start)


def test_a_wrappers_memory_and_a_fall_agree_with_the_environment_itself():
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 2)
    with pytest.warns(UserWarning, match="goal="):
        simulator = cl.gym_simulator(env)
    state, _ = simulator.start, env.reset(seed=0)
    while not (true := env.step(1))[2]:
        simulator.step(state, 0)
        state, _ = simulator.step(state, 1)
        assert state.observation.tolist() == true[0].tolist()
    assert [simulator.step(state, 1) for _ in range(2)] == [None, None]
