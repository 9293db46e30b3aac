import numpy as np
import pytest

import conceptlens as cl


def planted(x):
    """x0 AND x1 is real; x2 matters only when masked by exactly 0; x3 is linear."""
    return 3.0 * (x[:, 0] > 0.9) * (x[:, 1] > 0.9) - 2.0 * (x[:, 2] == 0) + x[:, 3]


@pytest.mark.parametrize("players", [4, 30])
def test_a_real_concept_stays_and_an_artefact_goes(players, tmp_path):
    baselines = {"zero": 0.0, "near": 0.7}
    found = cl.compare_baselines(planted, np.ones(players), baselines=baselines, budget=600)
    cl.save(found, tmp_path / "result")
    frame = cl.load(tmp_path / "result").to_frame()
    assert frame["concept"].tolist() == ["x0 AND x1", "x2", "x3"]
    np.testing.assert_allclose(frame[["zero", "near"]], [[3, 3], [2, 0], [1, 0.3]], atol=1e-8)
    assert found.verdicts == ("keeps sign and size", "artefact of the baseline", "changes size")
    assert found.evaluations == 2 * found.explanation.evaluations


def test_what_only_another_baseline_has_does_not_disturb_the_rest():
    found = cl.compare_baselines(planted, np.ones(4), baselines=[0.7, 0])
    np.testing.assert_allclose(found.effects, [[3, 3], [0.3, 1]])
    assert "fit poorly" in found.notes[0]


def test_a_player_at_its_baseline_is_pointed_out():
    found = cl.compare_baselines(planted, np.ones(4), baselines=[0, [0, 0, 0, 1]])
    np.testing.assert_allclose(found.effects[:, 1], [3, 2, 0])
    assert "x3" in found.notes[0]


def test_defaults_suit_the_input():
    text = cl.compare_baselines(lambda texts: [len(t) for t in texts], "not bad")
    assert text.baselines == ("removal", "the word '_'")
    picture = np.random.default_rng(0).random((3, 8, 8))
    image = cl.compare_baselines(lambda x: x[:, 0, 0, 0], picture, players="patches:2")
    assert image.baselines == ("the input's own mean", "blur", "zero")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "reference="),
        ({"baselines": "zero"}, "at least two"),
        ({"baselines": [0, "meen"]}, "'mean'"),
        ({"baselines": [0, 1], "baseline": 2}, "not both"),
    ],
)
def test_mistakes_are_refused_before_the_model_runs(options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.compare_baselines(lambda x: pytest.fail("the model ran"), np.ones(3), **options)
