import dataclasses
import itertools

import numpy as np
import pytest
from scipy.integrate import quad

import conceptlens as cl

PLAN = ["walk"] * 10
CONCEPTS = {"even": lambda x: x % 2 == 0, "early": lambda x: x < 4}


def corridor(jump, **changes):
    """States 0 to 9, then the goal. ``jump(x)`` is the cost of moving two, or None."""

    def step(x, action):
        if action == "jump":
            return None if jump(x) is None else (x + 2, jump(x))
        return x + (action == "walk"), 1

    options = {"actions": ["walk", "jump", "wait"], "is_goal": lambda x: x >= 10, **changes}
    return cl.Simulator(start=0, step=step, **options)


EVEN = corridor(lambda x: None if x % 2 else 2)
TOLL = corridor(lambda x: 9 if x < 4 else 1)


def ask(simulator, alternative, concepts=CONCEPTS, **options):
    return cl.explain_plan(simulator, PLAN, alternative, concepts=concepts, **options)


@pytest.mark.parametrize("samples", [0, 5000])
def test_precondition_confidence_has_its_closed_form_however_long_it_samples(samples):
    answer = ask(EVEN, ["wait"] * 20 + ["walk", "jump"], samples=samples)
    assert (answer.verdict, answer.states) == ("precondition", 10)
    assert [(c.step, c.condition) for c in answer.candidates] == [(21, {"even": True})]
    assert answer.confidence == pytest.approx(1 / (1 + 0.5**5))
    assert "step 22, “jump”, which works only when “even” is true" in answer.summary()


def test_cost_confidence_has_its_closed_form():
    answer = ask(TOLL, ["jump"] + ["walk"] * 8)
    (reason,) = answer.reasons
    assert (reason.condition, reason.cost, answer.bound) == ({"early": True}, 9, 17)
    assert answer.confidence == pytest.approx(1 / (1 + 0.4**3))
    assert "costs 17 against the plan's 10" in answer.summary()


def test_states_that_look_alike_count_once():
    blurred = dataclasses.replace(EVEN, observe=lambda x: np.array([x % 2]))
    answer = ask(blurred, ["walk", "jump"], {"odd": lambda seen: seen[0] == 1})
    assert answer.reasons[0].condition == {"odd": False}
    assert answer.confidence == pytest.approx(1 / (1 + 0.5))


def test_one_counterexample_eliminates_a_candidate():
    failing = ask(corridor(lambda x: None if x in (1, 3, 5, 7) else 2), ["walk", "jump"])
    costly = ask(corridor(lambda x: 9 if x < 3 else 1), ["jump"] + ["walk"] * 8, max_concepts=1)
    for answer in (failing, costly):
        assert (answer.verdict, answer.confidence, answer.candidates) == ("unexplained", None, ())
        assert "cannot explain" in answer.summary()


def test_a_cost_that_needs_two_concepts():
    answer = ask(corridor(lambda x: 9 if x in (0, 2) else 1), ["jump"] + ["walk"] * 8)
    assert answer.reasons[0].condition == {"even": True, "early": True}


def test_a_missed_reward_does_not_hide_a_penalty():
    def step(x, action):
        return (x + 1, -20 if x == 9 else 1) if action == "walk" else (x, 9 if x < 4 else 1)

    simulator = dataclasses.replace(EVEN, step=step)
    concepts = {**CONCEPTS, "last": lambda x: x == 9}
    assert ask(simulator, ["wait", *PLAN], concepts).reasons[0].condition == {"early": True}


def test_ties_are_stated():
    answer = ask(EVEN, ["walk", "jump"], {**CONCEPTS, "odd": lambda x: x % 2})
    assert [tie.condition for tie in answer.ties] == [{"odd": False}]
    assert "as likely: “odd” is false" in answer.summary()


def test_noisy_confidence_follows_bayes_rule_and_survives_a_wrong_reading():
    def says(x):
        return x in (0, 2, 4, 6)

    miss, alarm = 0.2, 0.05
    detector = cl.Detector(lambda xs: [says(x) for x in xs], miss, alarm)
    rate, odds = (0.4 - alarm) / (1 - miss - alarm), 1.0
    for x in range(0, 10, 2):
        if_true, if_false = (1 - miss, alarm) if says(x) else (miss, 1 - alarm)
        odds *= if_true / (rate * if_true + (1 - rate) * if_false)

    def failures(share):  # In none of the five is "even" read; it is false in this share of them.
        return (share * (1 - alarm) + (1 - share) * miss) ** 5

    def truly(share):
        return share * (1 - alarm) * failures(share) ** (4 / 5)

    absent = (truly(1) + quad(truly, 0, 1)[0]) / (failures(1) + quad(failures, 0, 1)[0])
    answer = ask(EVEN, ["walk", "jump"], {"even": detector}, batch_size=3)
    assert answer.confidence == pytest.approx(odds / (1 + odds) * absent, rel=1e-4)
    assert ask(EVEN, ["walk", "jump"], {"even": says}).verdict == "unexplained"


@pytest.mark.parametrize("missed", [40, 10], ids=["elsewhere", "in the alternative"])
def test_a_narrow_rule_with_a_better_detector_does_not_displace_the_cause(missed):
    def step(x, action):
        return x + 1, 9 if action == "run" and x % 10 == 0 else 1

    def near(xs):  # It misses 1 of the 20 costly states, and sees 18 among the 180 others.
        return [x % 10 in (0, 5) and x != missed and x not in (5, 15) for x in xs]

    road = cl.Simulator(start=0, actions=["walk", "run"], step=step, is_goal=lambda x: x >= 200)
    concepts = {"near": cl.Detector(near, 0.1, 0.1), "above": lambda x: x in (10, 20, 30)}
    alternative = ["walk"] * 10 + ["run"] + ["walk"] * 189
    answer = cl.explain_plan(road, ["walk"] * 200, alternative, concepts=concepts)
    assert [reason.condition for reason in answer.reasons] == [{"near": True}]


@pytest.mark.parametrize(
    ("simulator", "alternative", "verdict"),
    [
        (EVEN, [], "incomplete"),
        (EVEN, ["jump"] * 5, "equal"),
        (TOLL, ["walk"] * 4 + ["jump"] * 9, "better"),
        (EVEN, ["wait", *PLAN], "actions"),
        (corridor(lambda x: None), ["jump"], "unexplained"),
        (TOLL, ["jump"] + ["walk"] * 8, "cost"),
        (EVEN, ["walk", "jump"], "precondition"),
    ],
)
def test_every_verdict_is_saved_and_shown(simulator, alternative, verdict, tmp_path):
    answer = ask(simulator, alternative, {f"<i>{name}": f for name, f in CONCEPTS.items()})
    assert answer.verdict == verdict
    cl.save(answer, tmp_path / "answer")
    loaded = cl.load(tmp_path / "answer")
    assert (repr(loaded), loaded.reasons) == (repr(answer), answer.reasons)
    cl.report(loaded).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Step by step" in page and "<i>e" not in page
    assert cl.plot(loaded).axes[0].lines[0].get_ydata()[-1] == 10


def test_a_step_may_change_its_state():
    def step(state, action):
        state["x"], cost = TOLL.step(state["x"], action)
        return state, cost

    simulator = cl.Simulator(
        start={"x": 0}, actions=TOLL.actions, step=step, is_goal=lambda state: state["x"] >= 10
    )
    answer = ask(simulator, ["jump"] + ["walk"] * 8, {"early": lambda state: state["x"] < 4})
    assert answer.verdict == "cost" and simulator.start == {"x": 0}


def test_bad_input_is_named():
    ticks = itertools.count()
    for message, call in {
        "Did you mean 'jump'": lambda: ask(EVEN, ["jumb"]),
        "list of actions": lambda: ask(EVEN, "jump"),
        "plan itself does not": lambda: cl.explain_plan(EVEN, [], PLAN, concepts=CONCEPTS),
        "different outcomes": lambda: ask(corridor(lambda x: next(ticks)), ["jump"]),
        "finite cost": lambda: ask(corridor(lambda x: np.nan), ["jump"]),
        "threshold": lambda: ask(EVEN, ["walk", "jump"], {"score": lambda x: x / 10}),
        "dictionary": lambda: ask(EVEN, [], {}),
        "beat chance": lambda: cl.Detector(list, 0.6, 0.5),
        "1 distinct positive": lambda: cl.learn_detector([[1]] * 50, np.arange(9)[:, None]),
    }.items():
        with pytest.raises(cl.ConceptLensError, match=message):
            call()


def test_learned_error_rates_are_those_of_overlapping_gaussians():
    rng = np.random.default_rng(0)
    detector = cl.learn_detector(rng.normal(1, size=(4000, 1)), rng.normal(-1, size=(4000, 1)))
    assert (detector.miss_rate, detector.false_alarm_rate) == pytest.approx([0.159] * 2, abs=0.04)
    assert detector.predict([[2], [-2]]).tolist() == [True, False]


def test_a_few_examples_never_make_a_perfect_detector():
    examples = np.arange(10.0, 20)[:, None]
    assert cl.learn_detector(examples, -examples).miss_rate == 0.5 / 4
