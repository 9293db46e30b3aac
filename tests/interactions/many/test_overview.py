from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import conceptlens as cl

RNG = np.random.default_rng(0)
SEX = pd.Series(RNG.choice(["F", "M"], 40), index=np.arange(40) + 100)
PEOPLE = pd.DataFrame(
    {
        "gain": np.where(np.arange(40) % 8, 0, 9000),
        "age": RNG.normal(40, 10, 40),
        "role": np.where((SEX == "F") ^ (np.arange(40) % 10 == 3), "wife", "husband"),
        "unread": RNG.random(40),
    },
    index=SEX.index,
)


def log_odds(rows):
    # As in the census, a gain near the mean speaks for a lower income than none does.
    gain = np.select([rows.gain > 5000, rows.gain > 0], [6, -3], 0)
    return gain + (rows.role == "husband") * (1 + (rows.gain > 5000)) - (rows.age - 30) / 20


MODEL = cl.ModelBundle(
    model=lambda rows: np.column_stack([0 * rows.age, log_odds(rows)]),
    name="income",
    class_names=("low", "high"),
    outputs="logits",
)


@pytest.fixture(scope="module")
def many():
    return cl.explain_many(MODEL, PEOPLE, baseline="average", reference=PEOPLE)


def test_the_summary_opens_with_the_columns_and_their_directions(many):
    summary = many.summary()
    assert summary.startswith(
        "Over 40 inputs, the log-odds of “high” depends most on “gain”, “role” and “age”."
    )
    assert "For “gain”, high values favour “high”" in summary and "(baseline" not in summary
    assert "For “age”, high values favour “low”" in summary
    assert "“husband” favours “high” and “wife” favours “low”" in summary
    assert "strongest interaction, “gain" in summary
    assert repr(many).index("importance") < repr(many).index("The strongest interactions:")
    assert "no effect" in next(line for line in repr(many).splitlines() if "unread" in line)


def test_the_mean_baseline_is_not_read_backwards():
    found = cl.explain_many(MODEL, PEOPLE[:9], reference=PEOPLE, baseline="mean")
    assert "For “gain”, high values favour “high”" in found.summary()
    assert found.to_frame().loc[0, "example"] == "gain = 0 (baseline 1125)"


def test_a_column_that_acts_at_both_ends_gets_no_direction():
    x = np.linspace(-1, 1, 15)[:, None]
    assert "no one direction" in cl.explain_many(lambda z: z[:, 0] ** 2, x, baseline=0).summary()


def test_the_gap_finds_the_proxy(many):
    gap, scores = many.gap(SEX), log_odds(PEOPLE).groupby(SEX).mean()
    assert gap["share"].sum() == pytest.approx(scores["M"] - scores["F"])
    assert gap.loc[0, ["player", "higher", "lower"]].tolist() == ["role", "M", "F"]
    age = (-PEOPLE.age / 20).groupby(SEX)
    expected = age.mean().diff().iloc[1], np.sqrt((age.sem() ** 2).sum())
    by_player = gap.set_index("player")[["share", "standard_error"]]
    np.testing.assert_allclose(by_player.loc[["age", "unread"]], [expected, (0, 0)], atol=1e-9)
    longer = pd.concat([SEX[::-1], pd.Series(["X"])])
    for groups in (longer, SEX.tolist(), SEX.to_numpy(), SEX.reset_index(drop=True)):
        pd.testing.assert_frame_equal(many.gap(groups), gap)


def test_groups_given_beforehand_reach_the_summary_or_are_refused_unrun():
    found = cl.explain_many(MODEL, PEOPLE[:10], reference=PEOPLE, groups=SEX.rename("sex"))
    size = np.ptp(log_odds(PEOPLE[:10]).groupby(SEX).mean())
    assert "By “sex”" in found.summary() and f"on average {size:.3g} higher" in found.summary()
    with pytest.raises(cl.ConceptLensError, match="2 groups for 3 inputs"):
        cl.explain_many(lambda x: pytest.fail("run"), np.eye(3), baseline=0, groups=[0, 1])
    kept = cl.explain_many(lambda x: x, np.eye(3), baseline=0, score="logit", groups=[0, 1, 1])
    assert len(kept) == 3 and any("no gap to show" in note for note in kept.notes)


def test_the_gap_in_probability_when_each_row_has_its_own_baseline():
    options = {"baseline": cl.Tau(0.5), "reference": PEOPLE, "score": "probability"}
    gap = cl.explain_many(MODEL, PEOPLE[:10], **options).gap(SEX)
    means = expit(log_odds(PEOPLE[:10])).groupby(SEX).mean()
    assert gap["share"].sum() == pytest.approx(np.ptp(means)) and "the baseline" in [*gap.player]


def test_failed_inputs_do_not_shift_the_groups(many):
    rest = replace(many, explanations=many.explanations[1:], names=many.names[1:])
    failed = replace(rest, failed=((0, many.names[0], "It failed."),))
    pd.testing.assert_frame_equal(failed.gap(SEX.tolist()), rest.gap(SEX[1:].tolist()))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("sex", "one group for each"),
        (["F", "M"], "2 groups for 40 inputs"),
        (["F"] * 40, "two groups"),
        (np.arange(40) % 3, "with the rest"),
        (SEX.where(SEX.index != 105), "“row 105” has no group"),
    ],
)
def test_bad_groups_are_refused(many, groups, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        many.gap(groups)


def test_what_has_no_one_reading_is_refused(many):
    shuffled = replace(many, names=tuple(f"row {39 - k}" for k in range(40)))
    with pytest.raises(cl.ConceptLensError, match="by label or by position"):
        shuffled.gap(SEX.reset_index(drop=True))
    three = cl.explain_many(lambda x: x, np.eye(3), baseline=0, score="logit")
    assert "targets differ" in three.summary()
    with pytest.raises(cl.ConceptLensError, match="one target="):
        three.gap([0, 1, 1])


def test_words_count_as_zero_where_they_are_absent():
    def model(texts):
        return [2.0 * t.lower().count("fun") - ("dull" in t) for t in texts]

    found = cl.explain_many(model, ["Fun fun", "dull", "dull film", "fun film"])
    assert "For “fun”, it favours “higher score” in 2 of 2" in found.summary()
    shares = found.gap(list("abba")).set_index("player")["share"]
    assert shares.to_dict() == pytest.approx({"fun": 3, "dull": 1, "film": 0})


def test_an_interaction_of_mixed_sign_says_which_values_pull_most():
    rows = pd.DataFrame({"a": [3.0, 3, 3, -1, -1], "b": [2.0, 2, 2, 1, 1]})
    (found,) = cl.explain_many(lambda t: t.a * t.b, rows, baseline=0).to_frame().itertuples()
    assert (found.concept, found.favours, found.when) == ("a AND b", "mixed", "")
    assert found.example == "a = 3 (baseline 0); b = 2 (baseline 0), which favours higher score"
