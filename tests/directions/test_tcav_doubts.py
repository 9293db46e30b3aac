"""Intervals, other concepts held fixed, pairs, style, and what the headline leads with."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.directions.tcav import probes
from conceptlens.directions.tcav.span import Span


def companions(count, lift, holding=None):
    """The class's features, and four that the model never reads, agree 80% of the time."""
    own = torch.rand(count, 1) < (0.5 if holding is None else 1)
    other = own == (torch.rand(count, 1) < 0.8)
    used, unused = (other, own) if holding == "unused" else (own, other)
    return torch.randn(count, 24) + 2 * (used * lift + unused * lift.roll(4))


@pytest.fixture
def accompanied(case):
    case.model[0].weight.data[:, 4:8] = 0

    def run():
        concepts = {name: companions(100, case.lift, name) for name in ("unused", "used")}
        inputs, random = companions(20, case.lift, "used"), companions(300, case.lift)
        return case.tcav(case.model, inputs, concepts=concepts, random=random)

    return run


def test_a_companion_passes_alone_but_not_with_the_used_concept_held_fixed(accompanied):
    results = [accompanied() for _ in range(25)]
    alone = np.mean([each.p_values[:, 0] <= 0.05 for each in results], axis=0)
    held = np.mean([each.conditional_p_values[:, 0] <= 0.05 for each in results], axis=0)
    assert alone[0] > 0.5
    assert held[0] <= 0.16  # 5% of 25 exceeds this less than one time in a hundred.
    assert held[1] >= 0.8
    # Half of the random examples show either concept, so accuracy is often too low to trust.
    trusted = [replace(each, accuracies=np.ones((2, 1))) for each in results]
    assert all(each.summary().startswith("“used” raises") for each in trusted)
    alone = replace(trusted[0], q_values=np.array([[0.01], [1]])).summary()
    assert alone.startswith("“unused” goes with a rise in")
    notes = " ".join(results[0].notes)
    assert "“unused” with “used”" in notes
    assert "correlated with the class" in notes


def test_separate_concepts_keep_their_effects_and_get_no_note(case):
    first = torch.arange(24) < 2
    lifts = {"a": 2 * case.lift * first, "b": 2 * case.lift * ~first}
    result = case.run(concepts={name: torch.randn(60, 24) + each for name, each in lifts.items()})
    assert (result.conditional_q_values < 0.01).all()
    assert not any("overlap" in note or "goes with" in note for note in result.notes)


@pytest.mark.parametrize("method", ["ridge", "mean_difference"])
def test_the_jackknife_matches_literal_refits(method):
    torch.manual_seed(0)
    labels = np.arange(40) < 12
    span = Span.of(torch.randn(40, 6) + torch.as_tensor(labels)[:, None])
    points, gradient = span.coordinates.numpy(), np.arange(6.0)

    def slope(kept):
        x, y = points[kept] - points[kept].mean(axis=0), labels[kept]
        cav = x.T @ y
        if method == "ridge":
            cav = np.linalg.solve(x.T @ x + float(probes.penalty(span)) * np.eye(6), cav)
        return cav @ gradient / np.linalg.norm(cav)

    slopes = np.array([slope(np.arange(40) != k) for k in range(40)])
    variance = sum(slopes[side].var() * (side.sum() - 1) for side in (labels, ~labels))
    error = probes.sampling_error(span, labels, method, torch.tensor(gradient), None)
    assert error == pytest.approx(np.sqrt(variance))


@pytest.mark.parametrize("method", ["ridge", "logistic"])
def test_intervals_are_as_wide_as_fresh_examples_scatter(case, method):
    def draw():
        concept, random = torch.randn(30, 24) + case.lift / 2, torch.randn(120, 24)
        inputs = torch.randn(20, 24)
        return case.tcav(
            case.model, inputs, concepts={"a": concept}, random=random, method=method, shuffles=19
        )

    results = [draw() for _ in range(25)]
    scatter = np.std([each.sensitivities.mean() for each in results], ddof=1)
    assert 0.7 < np.mean([each.margins for each in results]) / (1.96 * scatter) < 1.6


def test_pairs_cancel_what_they_share(case):
    case.model[0].weight.data[:, 4:8] = 0
    plain = 3 * torch.randn(30, 24)
    twins = plain + torch.randn(30, 24) / 10
    pairs = {"used": (plain, plain + case.lift), "unread": (plain, twins + case.lift.roll(4))}
    result = case.run(concepts=None, random=None, pairs=pairs)
    step = (case.model[0].weight @ case.lift).detach().numpy()
    assert result.cavs["0"].directions[0] == pytest.approx(step / np.linalg.norm(step), abs=1e-5)
    assert result.significant[:, 0].tolist() == [True, False]
    swapped = case.run(pairs={"removed": pairs["used"][::-1]})
    assert (swapped.names, swapped.paired) == (("used", "removed"), ("removed",))
    assert swapped.effects[1, 0] == pytest.approx(-result.effects[0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda x: {"pairs": {"a": x}}, "not two sets"),
        (lambda x: {"pairs": {"a": (x, x[:9])}}, "equally many"),
        (lambda x: {"pairs": {"a": (x, x)}}, "does not differ"),
        (lambda x: {"pairs": {"used": (x, x + 1)}}, "Rename one"),
        (lambda x: {"pairs": (x, x + 1), "relative": True}, "rather than pairs"),
    ],
)
def test_bad_pairs_are_refused(case, options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        case.run(**options(case.used))


def test_a_change_of_style_is_noted_and_a_mark_is_not():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2))
    inputs, dark, marked, random = torch.rand(110, 3, 16, 16).split([10, 20, 20, 60])
    marked[:, :, :5, :5] = 1
    concepts = {"dark": dark - 0.3, "marked": marked}
    options = {"layers": "1", "target": 0, "shuffles": 19, "progress": False}
    result = cl.tcav(model, inputs, concepts=concepts, random=random, **options)
    (note,) = [note for note in result.notes if "style" in note]
    assert "darker" in note
    assert "marked" not in note


def test_the_headline_passes_over_a_concept_that_the_inputs_lack(case):
    first = torch.arange(24) < 1
    shown, lacking = 3 * case.lift * first, 3 * case.lift * ~first
    concepts = {"lacking": torch.randn(60, 24) + lacking, "shown": torch.randn(60, 24) + shown}
    result = case.tcav(case.model, case.inputs + shown, concepts=concepts, shuffles=999)
    assert result.effects[0, 0] > result.effects[1, 0]
    assert result.presence[:, 0] == pytest.approx([0, 1], abs=0.3)
    assert result.summary().startswith("“shown” raises")
    assert "hardly show them: “lacking”" in result.summary()


def test_the_headline_passes_over_doubtful_layers(case):
    result = case.tcav(case.model, case.inputs + case.lift, layers=["0", "1"])
    assert result.significant.all()
    assert "effect at 0 " in result.summary()  # The model is linear after the layer "1".
    for doubt in ({"accuracies": np.array([[0.6, 0.9]])}, {"ranks": np.array([3, 40])}):
        assert "effect at 1 " in replace(result, **doubt).summary()
    doubted = replace(result, accuracies=np.full((1, 2), 0.6)).summary()
    assert doubted.startswith("No effect on the logit of class 0 is both significant and")
    chance = replace(result, q_values=np.full((1, 2), 0.06)).summary()
    assert "no proof of no effect" in chance
