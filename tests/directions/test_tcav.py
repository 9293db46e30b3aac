import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.stats import false_discovery_control
from torch import nn

import conceptlens as cl
from conceptlens.layers import gathering

COLUMNS = ["concept", "layer", "score", "effect", "p_value", "q_value", "accuracy"]


@pytest.mark.parametrize("method", ["ridge", "logistic", "hinge", "mean_difference"])
def test_a_planted_concept_is_found_with_its_sign(case, method):
    concepts = {"used": case.used, "against": -case.used}
    result = case.run(concepts=concepts, method=method)
    frame = result.to_frame()
    assert list(frame.columns[:7]) == COLUMNS
    assert frame.concept.tolist() == ["used", "against"]
    assert frame.score.tolist() == [1, 0]
    assert frame.effect[0] > 2 and frame.effect[1] < -2
    assert (frame.q_value <= 0.05).all()
    assert frame.q_value.tolist() == pytest.approx(false_discovery_control(frame.p_value))
    interval = (20 / (20 + stats.norm.ppf(0.975) ** 2), 1)  # Wilson's, for 20 of 20.
    assert (frame.score_low[0], frame.score_high[0]) == pytest.approx(interval)


@pytest.mark.parametrize("source", ["fresh", "pool"])
def test_meaningless_concepts_pass_about_one_time_in_twenty(case, source):
    passed = 0
    for _ in range(40):
        random = torch.randn(60, 24)
        concepts = {
            str(k): torch.randn(20, 24) if source == "fresh" else random[torch.randperm(60)[:20]]
            for k in range(10)
        }
        passed += (case.run(concepts=concepts, random=random, layers="1").p_values <= 0.05).sum()
    assert 0.02 <= passed / 400 <= 0.08


def test_a_concept_does_not_depend_on_its_company_or_the_order(case):
    alone = case.run().to_frame()
    concepts = {"other": torch.randn(12, 24), "used": case.used}
    together = case.run(concepts=concepts, layers=["1", "0"]).to_frame()
    columns = ["score", "effect", "p_value", "accuracy"]
    assert together.iloc[3][columns].tolist() == alone.iloc[0][columns].tolist()


def test_each_example_passes_once_and_only_inputs_reach_the_end(case):
    seen = {0: [], 2: []}
    for index, rows in seen.items():
        case.model[index].register_forward_hook(lambda m, x, y, rows=rows: rows.append(len(y)))
    case.run(concepts={"a": case.used, "b": -case.used}, layers=["0", "1"], batch_size=7)
    checks = 6 + 1  # Six rows check a batch, and one finds the weights for the fingerprint.
    assert (sum(seen[0]), sum(seen[2])) == (20 + 120 + 60 + checks, 20 + checks)


def test_sensitivities_equal_captums():
    pytest.importorskip("captum")
    from captum.attr import LayerGradientXActivation

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3)
    )
    inputs, concept, random = torch.randn(3, 12, 3, 8, 8)
    gradients = LayerGradientXActivation(model, model[0], multiply_by_inputs=False)
    expected = gradients.attribute(inputs, target=1).detach().double()
    model[1].inplace = True
    result = cl.tcav(model, inputs, concepts={"c": concept}, random=random, layers="0", target=1)
    cav = torch.tensor(result.cavs["0"].directions[0])
    np.testing.assert_allclose(result.sensitivities[0, 0], expected.flatten(1) @ cav, atol=1e-7)
    channel = cl.Concepts([[0, 1, 0, 0]], layer="0")
    slopes = cl.sensitivities(model, inputs[0], concepts=channel, target=1)
    np.testing.assert_allclose(slopes, [[expected[0, 1].sum()]], atol=1e-6)


def test_scores_equal_captums_tcav_for_its_own_cav(case, tmp_path):
    pytest.importorskip("captum")
    from captum.concept import TCAV, Classifier, Concept

    direction = torch.nn.functional.normalize(torch.randn(1, 40))

    class Fixed(Classifier):
        def __init__(self):
            pass

        def train_and_eval(self, dataloader, **options):
            return {}

        def weights(self):
            return torch.cat([direction, -direction])

        def classes(self):
            return [0, 1]

    sets = [Concept(k, str(k), torch.utils.data.DataLoader(case.used, 30)) for k in (0, 1)]
    theirs = TCAV(case.model, ["0"], classifier=Fixed(), save_path=str(tmp_path))
    expected = theirs.interpret(case.inputs, [sets], target=1)["0-1"]["0"]
    ours = case.run(concepts=cl.Concepts(direction, layer="0"), target=1)
    assert ours.scores[0, 0] == pytest.approx(float(expected["sign_count"][0]))
    assert ours.sensitivities.mean() == pytest.approx(float(expected["magnitude"][0]), abs=1e-6)


def test_logit_and_log_probability_can_disagree(case):
    model = nn.Sequential(nn.Identity(), nn.Linear(24, 2))
    model[1].weight.data[:, 0] = torch.tensor([1.0, 2.0])
    given = cl.Concepts(np.eye(24)[:1], layer="0")
    for score, expected in (("logit", 1), ("log_probability", 0)):
        assert case.tcav(model, case.inputs, concepts=given, score=score).scores[0, 0] == expected


def test_a_linear_head_saturates_scores_but_effects_still_rank(case):
    weak = torch.randn(30, 24) + 0.3 * case.lift + 1.5 * case.lift.flip(0)
    result = case.run(concepts={"weak": weak, "used": case.used}, layers="1")
    assert result.scores.tolist() == [[1], [1]]
    assert result.effects[1, 0] > result.effects[0, 0]
    assert any("linear" in note for note in result.notes)
    assert result.summary().startswith("“used” raises the logit of class 0")


def test_saved_cavs_serve_new_examples(case, tmp_path):
    first = case.run()
    loaded = cl.load(cl.save(first, tmp_path / "result"))
    pd.testing.assert_frame_equal(loaded.to_frame(), first.to_frame())
    again = case.run(concepts=loaded.cavs, layers=None)
    np.testing.assert_allclose(again.sensitivities, first.sensitivities)
    assert again.test == "random_splits" and np.isnan(again.accuracies).all()
    assert any("weaker" in note for note in again.notes)
    examples = torch.stack([0 * case.lift, 2 * case.lift, -case.lift])
    ranked = cl.rank_examples(case.model, examples, concepts=loaded.cavs["0"])
    assert ranked.position.tolist() == [1, 0, 2]


def test_one_vector_and_lists_of_batches(case):
    whole = case.run()
    slopes = cl.sensitivities(case.model, case.inputs[3], concepts=whole.cavs["0"], target=0)
    np.testing.assert_allclose(slopes, whole.sensitivities[..., 3], rtol=1e-5)
    split = case.tcav(case.model, list(case.inputs.split(8)), random=case.random.split(16))
    np.testing.assert_allclose(split.effects, whole.effects, rtol=1e-5)
    assert whole.cavs["0"].summary() == "1 direction at 0."


def test_relative_cavs_oppose_each_other(case):
    result = case.run(concepts={"a": case.used, "b": case.random[:30]}, random=None, relative=True)
    first, second = result.cavs["0"].directions
    np.testing.assert_allclose(first, -second, atol=1e-9)
    assert result.effects[0, 0] > 0


@pytest.mark.parametrize("test", ["one_sample_t", "two_sample_t"])
def test_the_papers_t_tests_are_named_as_miscalibrated(case, test):
    result = case.run(test=test, random=torch.randn(600, 24))
    assert result.p_values[0, 0] < 0.05
    assert any("miscalibrated" in note for note in result.notes)


def test_the_most_predicted_class_is_the_default_whatever_the_batches(case):
    inputs = torch.cat([-2 * case.lift.expand(3, -1), 2 * case.lift.expand(5, -1)])
    assert case.model(inputs[:3]).argmax(dim=1).min() > 0
    result = case.tcav(case.model, inputs, target=None, layers=None, batch_size=2)
    assert (result.target, result.layers) == (0, ("1",))


def test_one_output_and_a_callable_score(case):
    class Segmenter(nn.Sequential):
        def forward(self, x):
            return {"out": super().forward(x)[:, :, None, None].expand(-1, -1, 2, 2)}

    expected = case.run().sensitivities
    options = {"target": None, "score": lambda output: output["out"][:, 0].mean(dim=(1, 2))}
    custom = case.tcav(Segmenter(*case.model), case.inputs, **options)
    np.testing.assert_allclose(custom.sensitivities, expected, rtol=1e-5)
    head = case.model[2]
    head.weight, head.bias = nn.Parameter(head.weight[:1]), nn.Parameter(head.bias[:1])
    np.testing.assert_allclose(case.run(target=None).sensitivities, expected, rtol=1e-5)


def test_training_mode_frozen_weights_and_dtype_change_nothing(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(*copy.deepcopy(case.model), nn.Dropout(0.5)).double().train()
    model[0].requires_grad_(False)
    state = torch.get_rng_state()
    with torch.inference_mode():
        result = case.tcav(model, case.inputs)
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_allclose(result.effects, case.run().effects, rtol=1e-4)
    assert model[3].training and model[2].weight.requires_grad and model[2].weight.grad is None
    assert not model[0].weight.requires_grad
    assert not list(tmp_path.iterdir())


def test_nothing_is_cached_by_name(case):
    assert case.run().effects > 0 > case.run(concepts={"used": -case.used}).effects
    case.model[2].weight.data *= -1
    assert case.run().effects < 0


def test_wide_layers_spill_to_disk_with_the_same_result(case, monkeypatch):
    model = nn.Sequential(nn.Linear(24, 100_000), nn.ReLU(), nn.Linear(100_000, 2))
    options = {"random": case.random[:70], "layers": "1"}
    expected = case.tcav(model, case.inputs, **options)
    monkeypatch.setattr(gathering, "_BYTES_IN_MEMORY", 1000)
    np.testing.assert_array_equal(case.tcav(model, case.inputs, **options).null, expected.null)
    assert expected.accuracies[0, 0] > 0.7


def test_a_long_table_with_a_label_column(case):
    table = pd.DataFrame(torch.randn(50_000, 24).numpy()).add_prefix("x")
    inputs = table.head(20).copy()
    table["high"] = table.iloc[:, :4].sum(axis=1) > 1
    concepts = cl.concepts_by_label(table, "high")
    result = case.tcav(case.model, inputs, concepts=concepts, random=table.iloc[:, ::-1])
    assert result.significant[0, 0] and result.accuracies[0, 0] > 0.95
    assert result.concept_previews["high"][0].startswith("x0 = ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": {"lonely": torch.ones(1, 24)}}, "'lonely' has one example"),
        ({"concepts": {"none": []}}, "no examples in the concept 'none'"),
        ({"concepts": {"gaps": torch.full((3, 24), torch.nan)}}, "NaN in example 0 of the concept"),
        ({"concepts": cl.Concepts(np.ones(7), layer="0")}, "7 wide"),
        ({"concepts": cl.Concepts(np.ones(40), layer="1")}, "lie in '1'"),
        ({"concepts": {"same": torch.ones(3, 24)}, "random": torch.ones(9, 24)}, "not differ"),
        ({"target": 7}, "no class 7"),
        ({"random": None}, "no random examples"),
        ({"method": "rigde"}, "Did you mean 'ridge'"),
        ({"relative": True}, "Give two"),
        ({"test": "one_sample_t", "random": torch.ones(40, 24)}, "three random sets"),
        ({"score": lambda output: output.detach()[:, 0]}, "zero for every input"),
        ({"score": lambda output: output.numpy()[:, 0]}, "PyTorch operations"),
        ({"score": lambda output: np.asarray(output)[:, 0]}, "PyTorch operations"),
        ({"score": lambda output: (0 * output[:, 0]).sqrt()}, "gradients .* contain NaN"),
    ],
)
def test_mistakes_are_named(case, options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        case.run(**options)


def test_nan_in_the_output_is_named(case):
    case.model[2].bias.data[0] = torch.nan
    with pytest.raises(cl.ConceptLensError, match="output contains NaN"):
        case.run()


@pytest.mark.parametrize("end", ["first", "last"])
def test_a_sequence_is_pooled_at_the_one_end_that_the_model_reads(end):
    class ReadsOneEnd(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = nn.Identity()

        def forward(self, x, mask):
            last = mask.sum(dim=1) - 1
            return self.steps(x)[torch.arange(len(x)), last * (end == "last"), 0]

    random = torch.Generator().manual_seed(0)
    x = torch.randn(240, 9, 12, generator=random)
    lengths = torch.randint(4, 10, (240,), generator=random)
    mask, rows = torch.arange(9) < lengths[:, None], torch.arange(240)
    read = (lengths - 1) * (end == "last")
    x[:40, :, 1] += 5  # Everywhere but where the model looks, which would swamp a mean.
    x[rows[:40], read[:40], :2] += torch.tensor([3.0, -5.0])
    sets = {"concepts": {"a": (x[:40], mask[:40])}, "random": (x[40:], mask[40:])}
    options = {"layers": "steps", "method": "mean_difference"}
    result = cl.tcav(ReadsOneEnd(), (x[:5], mask[:5]), **sets, **options)
    at_end, cav = x[rows, read], result.cavs["steps"]
    gap = at_end[:40].mean(dim=0) - at_end[40:].mean(dim=0)
    assert cav.pooling == end and result.significant.all()
    assert cav.directions[0] == pytest.approx((gap / gap.norm()).numpy(), abs=1e-5)
    ranked = cl.rank_examples(ReadsOneEnd(), (x, mask), concepts=cav["a"])
    assert ranked["position"][0] == (at_end @ gap).argmax()
    # The head is linear, so against their own mean the inputs' contributions cancel.
    ics = cl.integrated_sensitivity(ReadsOneEnd(), (x, mask), concepts=cav, reference=(x, mask))
    assert ics.values == pytest.approx([0], abs=1e-5) and ics.local.std() > 0.5


@pytest.mark.parametrize("batch_size", [1, 8])
def test_every_input_has_a_say_in_the_pooling(batch_size):
    class ReadsPeak(nn.Sequential):
        def forward(self, x):
            return self[0](x)[..., 0].amax(dim=1)

    x = torch.randn(60, 5, 3, generator=torch.Generator().manual_seed(0))
    x[0, -1, 0] = x[1, 2, 0] = 9
    sets = {"concepts": {"a": x[:20] + 1}, "random": x[20:], "layers": "0"}
    result = cl.tcav(ReadsPeak(nn.Identity()), x[:2], **sets, batch_size=batch_size)
    assert result.cavs["0"].pooling == "mean"


def test_a_shuffled_loader_is_refused_wherever_labels_are_given_apart():
    model, x = nn.Sequential(nn.Identity(), nn.Linear(3, 2)), torch.eye(3).repeat(10, 1)
    loader, labels = torch.utils.data.DataLoader(x, 4, shuffle=True), x[:, 0].long()
    concepts = cl.Concepts(torch.eye(3), layer="0")
    for call in (
        lambda: cl.completeness(model, loader, labels, concepts=concepts),
        lambda: cl.regression_concepts(model, loader, measures={"a": labels}),
        lambda: cl.study(model, loader, labels),
    ):
        with pytest.raises(cl.ConceptLensError, match="shuffle=False"):
            call()
