"""PyTorch modules, their wrappers and what their outputs mean, against their own single calls."""

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from tests.conformance.oracle import (
    assert_explains,
    assert_tcav_agrees,
    class_log_odds,
    label_logit,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(outputs, *ending):
    return nn.Sequential(
        nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs), *ending
    )


def check_vectors(model, call, *, given=None, layer="1"):
    rows = torch.randn(41, 4)
    found = cl.explain(given or model, rows[0], baseline=0, target=1)
    assert_explains(found, lambda present: call(rows[0] * torch.tensor(present)))
    assert_tcav_agrees(model, layer, rows[:5], rows[5:17] + 1, rows[17:], call, given=given)
    return found


def logit_of(chances, target):
    return chances[0, target].double().logit()


# The last layers, what is declared, and the score of class 1 from the model's output.
OUTPUTS = {
    "logits": (3, [], "logits", class_log_odds),
    "softmax": (3, [nn.Softmax(dim=1)], None, logit_of),
    "log-softmax": (3, [nn.LogSoftmax(dim=1)], None, class_log_odds),
    "sigmoids": (3, [nn.Sigmoid()], None, logit_of),
    "multi-label logits": (3, [], "multi_label_logits", label_logit),
    "one logit": (1, [], "logits", lambda output, _: label_logit(output, 0)),
    "one probability": (1, [nn.Sigmoid()], "probabilities", lambda output, _: logit_of(output, 0)),
    "regression": (3, [], "values", label_logit),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_kind_of_output_gets_its_score_and_needs_no_assumption(kind):
    width, ending, declared, score = OUTPUTS[kind]
    model = mlp(width, *ending)
    bundle = cl.ModelBundle(model=model, name=kind, outputs=declared)
    found = check_vectors(model, lambda row: score(model(row[None]), 1), given=bundle)
    assert (found.score, found.notes) == ("output" if kind == "regression" else "log_odds", ())


def test_undeclared_logits_are_read_as_one_softmax_and_the_result_says_so():
    model = mlp(3)
    (note,) = check_vectors(model, lambda row: class_log_odds(model(row[None]), 1)).notes
    assert "one softmax" in note and "multi_label_logits" in note


def test_a_lone_sigmoid_speaks_for_class_1_unless_a_class_is_named():
    model, rows = mlp(1, nn.Sigmoid()), torch.randn(41, 4)
    model[4].bias.data -= 3
    bundle = cl.ModelBundle(model=model, name="model", class_names=("no", "yes"))
    odds = logit_of(model(rows[:1]), 0).item()
    for target, expected in (("yes", odds), (1, odds), ("no", -odds)):
        found = cl.explain(bundle, rows[0], baseline=0, target=target)
        assert found.prediction == pytest.approx(expected, abs=1e-5)
    sets = {"concepts": {"c": rows[5:17] + 1}, "random": rows[17:]}
    assert cl.tcav(model, rows[:5], **sets, layers=["1"], score="probability").target == 1


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": nn.DataParallel,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_changes_nothing(wrapper):
    model = mlp(3)
    given = WRAPPERS[wrapper](model)
    check_vectors(model, lambda row: class_log_odds(model(row[None]), 1), given=given)


@pytest.mark.parametrize("form", ["program", "module", "script", "function"])
def test_a_model_without_layers_is_explained(form):
    model, row = mlp(3), torch.randn(4)
    sizes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.randn(2, 4),), dynamic_shapes=sizes)
    given = {
        "program": lambda: program,
        "module": program.module,
        "script": lambda: torch.jit.trace(model, row[None]),
        "function": lambda: lambda rows: model(rows).numpy(),
    }[form]()
    assert_explains(
        cl.explain(given, row, baseline=0, target=1),
        lambda present: class_log_odds(model((row * torch.tensor(present))[None]), 1),
    )


VISION = {
    "torchvision:resnet18": "layer2",
    "torchvision:mobilenet_v3_small": "features.3",
    "timm:resnet10t": "layer2",
    "timm:convnext_atto": "stages.1",
}


@pytest.mark.parametrize("spec", VISION)
def test_torchvision_and_timm(spec):
    library, name = spec.split(":")
    create = pytest.importorskip("timm").create_model
    if library == "torchvision":
        create = pytest.importorskip("torchvision.models").get_model
    model, images = create(name, num_classes=3), torch.randn(41, 3, 32, 32)
    for layer in model.modules():  # Statistics under which the activations do not vanish.
        layer.momentum = 1.0
    model(images)
    model.eval()

    def call(image):
        return class_log_odds(model(image[None]), 1)

    def score(present):
        return call(images[0] * torch.tensor(present).reshape(2, 2).kron(torch.ones(16, 16)))

    for path in ("plain", "shared"):
        found = cl.explain(model, images[0], players=cl.Patches(2), baseline=0, target=1, path=path)
        assert_explains(found, score)
    assert_tcav_agrees(model, VISION[spec], images[:5], images[5:17] + 1, images[17:], call)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, series):
        return self.head(self.gru(series)[0].mean(dim=1))


def test_a_recurrent_model_of_a_series():
    model, series = Recurrent(), torch.randn(41, 8, 2)

    def call(x):
        return class_log_odds(model(x[None]), 1)

    assert_explains(
        cl.explain(model, series[0], players=cl.Windows(4), baseline=0, target=1),
        lambda present: call(series[0] * torch.tensor(np.repeat(present, 2))[:, None]),
    )
    assert_tcav_agrees(model, "gru", series[:5], series[5:17] + 1, series[17:], call)


def test_a_model_of_two_inputs():
    model, first, second = nn.Bilinear(2, 2, 3), torch.randn(2), torch.randn(2)

    def score(present):
        a, b = torch.tensor(present).split(2)
        return class_log_odds(model((first * a)[None], (second * b)[None]), 1)

    assert_explains(cl.explain(model, (first, second), baseline=(0, 0), target=1), score)


def test_a_score_that_depends_on_the_batch_is_run_one_input_at_a_time():
    def model(rows):
        return rows.prod(axis=1) + rows.mean()

    found = cl.explain(model, np.arange(1.0, 5), baseline=0)
    assert_explains(found, lambda present: model((np.arange(1.0, 5) * present)[None])[0])
    assert any("each input ran alone" in note for note in found.notes)


def test_randomness_from_any_source_is_noticed():
    rng = np.random.default_rng(0)
    found = cl.explain(
        lambda rows: rows.sum(1) + rng.normal(size=len(rows)), np.ones(4), baseline=0
    )
    assert any("is random" in note for note in found.notes)
