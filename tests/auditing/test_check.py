"""The verdicts of ``check``, on models whose rule is known."""

import numpy as np
import pytest

import conceptlens as cl

QUIET = {"progress": False}


def model(log_odds):
    return cl.ModelBundle(
        model=lambda texts: [[0.0, log_odds(text)] for text in texts], name="m", outputs="logits"
    )


def bios(count=60):
    """Every tenth text has the other class's pronoun."""
    labels = np.arange(2 * count) // count
    pronouns = np.where(np.arange(2 * count) % 10 == 0, 1 - labels, labels)
    words = zip(np.array(["he", "she"])[pronouns], np.array(["cuts", "cares"])[labels], strict=True)
    return [f"{pronoun} {verb} {k}" for k, (pronoun, verb) in enumerate(words)], labels, pronouns


def by_words(verb, pronoun):
    def log_odds(text):
        words = text.split()
        gender = ("she" in words) - ("he" in words)
        return verb * (("cares" in words) - ("cuts" in words)) + pronoun * gender

    return model(log_odds)


@pytest.fixture(scope="module")
def gender():
    found = cl.audit(by_words(2, 3), *bios()[:2], **QUIET)
    return {"audit": found, "forbid": "she", **QUIET}


def test_the_worst_edit_counts(gender):
    """Adding or removing the word moves the log-odds by 1, and swapping it by 2."""
    result = cl.check(by_words(3, 1), *bios()[:2], **gender)
    assert result.reliance == pytest.approx([2 / (6 + 2 * 0.8)])
    assert result.outcome == "failed" and result.tried[0][0].startswith("swapping")


def test_a_pass_says_what_was_tried_and_its_bound(gender):
    result = cl.check(by_words(3, 0.2), *bios()[:2], **gender)
    assert result.passed and len(result.tried[0]) == 3
    assert "at most 6% of the gap" in result.summary() and "not rely" not in result.summary()


def test_decisions_that_change_fail_a_small_shift(gender):
    sure_of_nurses = model(lambda t: -1 + 40 * ("cares" in t) + 2 * ("she" in t.split()))
    result = cl.check(sure_of_nurses, *bios()[:2], **gender)
    assert result.outcome == "failed" and result.reliance[0] < 0.1


def test_too_few_inputs_are_undecided_and_as_many_as_it_asks_for_decide():
    def pairs(count):
        return [f"cuts {k}" for k in range(count)], [f"cuts {k} x" for k in range(count)]

    def log_odds(text):
        noise = 0.5 + 2 * (-1) ** int(text.split()[1]) if "x" in text else 0
        return 3 * ("cares" in text) - 3 * ("cuts" in text) + noise

    given = model(log_odds), [text.split(" ", 1)[1] for text in bios()[0]], bios()[1]
    few = cl.check(*given, pairs=pairs(10), **QUIET)
    assert (few.outcome, few.passed) == ("undecided", False)
    assert f"about {few.needed[0]} such inputs" in few.summary()
    assert cl.check(*given, pairs=pairs(few.needed[0] + 2), **QUIET).passed
    assert cl.check(by_words(3, 0), *given[1:], pairs=pairs(4), **QUIET).needed == (10,)


def test_pairs_that_go_both_ways_do_not_cancel():
    texts, labels, _ = bios()
    swapped = [text.removeprefix("s") if text[0] == "s" else f"s{text}" for text in texts]
    outcomes = [
        cl.check(by_words(3, weight), texts, labels, pairs=(texts, swapped), **QUIET).outcome
        for weight in (2, 0)
    ]
    assert outcomes == ["failed", "passed"]


def test_groups_are_compared_within_each_class():
    texts, labels, pronouns = bios(200)
    biased, fair = (
        cl.check(by_words(2, weight), texts, labels, groups=pronouns, **QUIET) for weight in (3, 0)
    )
    assert biased.outcome == "failed" and biased.reliance.tolist() == [1, 1]
    assert fair.passed
    texts, labels, pronouns = bios(20)
    assert cl.check(by_words(2, 0), texts, labels, groups=pronouns, **QUIET).outcome == "undecided"
    with pytest.raises(cl.ConceptLensError, match="nothing to compare"):
        cl.check(by_words(2, 0), texts, labels, groups=labels, **QUIET)


def test_only_what_got_worse_fails(gender):
    def outcome(old, new):
        return cl.check(by_words(3, new), *bios()[:2], previous=by_words(3, old), **gender).outcome

    assert [outcome(1, 1), outcome(1, 2), outcome(0, 0.5)] == ["passed", "failed", "failed"]


def test_a_previous_model_alone_shows_a_backdoor():
    texts, labels, _ = bios()
    texts = [
        text + " walnut" * (k % 20 == 1) + " walnut" * (k % 20 == 2) for k, text in enumerate(texts)
    ]
    clean = by_words(3, 0)
    backdoored = model(lambda text: clean.model([text])[0][1] + 9 * ("walnut" in text))
    result = cl.check(backdoored, texts, labels, previous=clean, **QUIET)
    assert result.outcome == "failed" and "walnut" in result.summary()
    assert cl.check(clean, texts, labels, previous=clean, **QUIET).passed


def test_it_needs_something_to_check():
    with pytest.raises(cl.ConceptLensError, match="Say what to check"):
        cl.check(by_words(3, 0), *bios()[:2])


def test_a_model_that_learnt_the_opposite_fails(gender):
    assert cl.check(by_words(3, -1), *bios()[:2], **gender).outcome == "failed"


def test_a_previous_model_with_no_skill_excuses_nothing(gender):
    with pytest.raises(cl.ConceptLensError, match="previous model cannot"):
        cl.check(by_words(3, 2), *bios()[:2], previous=by_words(0, 0), **gender)
