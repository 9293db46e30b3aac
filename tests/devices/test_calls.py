"""Every public call that runs a model gives the CPU's numbers, wherever its data lies."""

import copy
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.layers import gathering
from tests.conformance.test_transformers import text_model, texts
from tests.test_api import RUNNING

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GRID = {"players": cl.Patches((2, 2))}
STUDY = GRID | {"draws": 2, "attack": cl.PGD(steps=1)}


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr("conceptlens.directions.tcav.probes._ADMM_STEPS", 5)
    monkeypatch.setattr("conceptlens.discovery.methods.complete._STEPS", 3)
    monkeypatch.setattr("conceptlens.trainable.bottleneck.fitting._HEAD_STEPS", 3)
    monkeypatch.setattr("conceptlens.trainable.bottleneck.fitting._FROZEN_STEPS", 3)


def setting(device="cpu", data="cpu"):
    """Images ``x`` of class ``y``, which are redder or greener as ``known`` says."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())]
    layers += [nn.Conv2d(8, 8, 3, 2), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 2)).eval()
    known = (torch.rand(64, 2) < 0.5).float()
    x = torch.rand(64, 3, 8, 8)
    x[:, :2] += known[..., None, None]
    model[-1].bias.data -= model(x).detach().mean(dim=0)
    sets = {name: x[known[:, k] > 0][:12].to(data) for k, name in enumerate(("red", "green"))}
    return SimpleNamespace(
        y=model(x).argmax(dim=1).to(data),
        concepts=cl.Concepts(torch.randn(2, 8), layer="1", pooling="mean"),
        random=torch.rand(40, 3, 8, 8).to(data),
        model=model.to(device),
        x=x.to(data),
        known=known.to(data),
        sets=sets,
        device=device,
    )


def tcav(s, **options):
    options = {"concepts": s.sets, "random": s.random, "layers": ["1", "3"]} | options
    return cl.tcav(s.model, s.x[:16], shuffles=19, progress=False, **options)


def text_tcav(s, layer):
    model, tokenizer = text_model("bert")
    options = {"concepts": {"some": texts(6, 1)}, "random": texts(12, 2), "tokenizer": tokenizer}
    return cl.tcav(model.to(s.device), texts(6, 0), layers=layer, shuffles=19, **options)


def discover(s, **options):
    return cl.discover(s.model, s.x[:8], count=2, random=s.random[:8], **options)


def counterfactuals(s):
    model, rows = nn.Linear(3, 2), s.x[:, :, 0, 0]
    model.bias.data -= model(rows.cpu()).detach().mean(dim=0)
    return cl.counterfactuals(model.to(s.device), rows[0], reference=rows)


def bottleneck(s):
    model = cl.ConceptBottleneck(s.model[:-1], features=72, concepts=["red", "green"], classes=2)
    return model.to(s.device)


def whitened(s):
    return cl.add_whitening(s.model, layers="1.0", concepts=s.sets)


def after(s, model, call, *arguments, **options):
    """What a model gives once ``call`` has changed it."""
    call(model, *arguments, **options)
    return model(s.x.to(s.device))


def recorded(s):
    recorder = cl.Recorder(s.x[:2], s.y[:2], reference=s.x, **STUDY)
    recorder.record(s.model, "first")
    return recorder.result()


def aligned(s):
    cl.align_whitening(model := whitened(s), concepts=s.sets)
    return cl.whitening_scores(model, s.x)


def paint(batch, value):
    batch[:, 0] = value
    return batch


def audited(s, call=None, **options):
    found = cl.audit(s.model, s.x, s.y, layer="1", namer=None)
    return found if call is None else call(s.model, s.x, s.y, audit=found, **options)


CALLS = {
    "audit": lambda s: audited(s).to_frame()[["importance", "flips", "control"]],
    "check": lambda s: audited(s, cl.check, forbid=1),
    "repair": lambda s: audited(s, cl.repair, remove=1),
    "discover in the input": lambda s: (
        discover(s, layer="1", mask_inputs=True).input_curves.keep_score
    ),
    "dissect by a GAN": lambda s: cl.dissect(
        s.model, torch.cat([s.x, s.x.flip(2), s.x.flip(3)]), method="gan", training_steps=2
    ).reached[:, 0],
    "ConceptBottleneck.calibrate": lambda s: after(
        s, bottleneck(s), cl.ConceptBottleneck.calibrate, s.x, s.known
    ),
    "Recorder": recorded,
    "align_whitening": aligned,
    "basis_decomposition": lambda s: cl.basis_decomposition(
        s.model, s.x[:4], concepts=s.concepts, approximate=True
    ),
    "causal_effect": lambda s: cl.causal_effect(s.model, s.x, intervene=paint),
    "causal_effect by a VAE": lambda s: cl.causal_effect(
        s.model,
        s.x,
        concept_labels=s.known[:, 0],
        labels=s.y,
        epochs=1,
        intervene=paint,
        methods=["intervention", "dec", "encdec"],
    ),
    "compare_baselines": lambda s: cl.compare_baselines(s.model, s.x[0], reference=s.x, **GRID),
    "counterfactuals": counterfactuals,
    "completeness": lambda s: cl.completeness(
        s.model, s.x, s.y, concepts=s.concepts, training_steps=3
    ),
    "concept_interactions": lambda s: cl.concept_interactions(
        s.model, s.x[0], concepts=s.concepts, reference=s.x
    ),
    "concept_shap": lambda s: cl.concept_shap(s.model, s.x, concepts=s.concepts, training_steps=3),
    "debiased_cavs": lambda s: (
        cl.debiased_cavs(s.model, s.x, s.known[:, 0], s.known[:, 0], layer="1").directions
    ),
    "discover": lambda s: discover(s, layer="1"),
    "discover by ACE": lambda s: discover(s, layer="1", method="ace"),
    # Under a linear head one gradient is zero but for rounding, and Adam makes a full step of it.
    "discover by completeness": lambda s: discover(s, layer="1", method="completeness"),
    "discover with concepts": lambda s: discover(s, concepts=s.concepts, name_from=s.sets),
    "dissect": lambda s: cl.dissect(
        s.model, torch.cat([s.x, s.x.flip(2), s.x.flip(3)]), training_steps=2
    ),
    "explain": lambda s: cl.explain(s.model, s.x[0], baseline=s.x[1], **GRID),
    "explain_bottleneck": lambda s: cl.explain_bottleneck(bottleneck(s), s.x[0]),
    "explain_many": lambda s: cl.explain_many(s.model, s.x[:2], reference=s.x, **GRID),
    "fit_bottleneck": lambda s: after(
        s, bottleneck(s), cl.fit_bottleneck, s.x, s.known, s.y, epochs=1
    ),
    "fit_whitening": lambda s: after(
        s, whitened(s), cl.fit_whitening, s.x, s.y, concepts=s.sets, epochs=1
    ),
    "harsanyi": lambda s: cl.harsanyi(s.model(s.x.to(s.device))[:, 0]),
    "integrated_sensitivity": lambda s: cl.integrated_sensitivity(
        s.model, s.x[:4], concepts=s.concepts, reference=s.random
    ),
    "integrated_sensitivity from a baseline": lambda s: cl.integrated_sensitivity(
        s.model, s.x[:4], concepts=s.concepts, baseline=s.random, steps=4
    ),
    "intervention_curve": lambda s: cl.intervention_curve(bottleneck(s), s.x, s.known, s.y),
    "label_interactions": lambda s: cl.label_interactions(
        s.model, s.x[0], cl.explain(s.model, s.x[0], **GRID), concepts=s.concepts, reference=s.x
    ),
    "measure_concepts": lambda s: cl.measure_concepts(
        s.model, s.x[:16], tcav(s, layers="1", pooling="mean"), measures=["ics"], random=s.random
    ),
    "model_contrast": lambda s: cl.model_contrast(
        s.model, copy.deepcopy(s.model), s.x[:8], concepts=s.sets, random=s.random, shuffles=19
    ),
    "posthoc_bottleneck": lambda s: cl.posthoc_bottleneck(s.model, s.x, s.y, concepts=s.concepts)(
        s.x.to(s.device)
    ),
    "propose_directions": lambda s: cl.propose_directions(s.model, s.x, layer="1", candidates=4),
    "rank_examples": lambda s: cl.rank_examples(s.model, s.x, concepts=s.concepts["concept 0"]),
    "regression_concepts": lambda s: cl.regression_concepts(
        s.model, s.x, measures={"red": s.known[:, 0]}
    ),
    "sensitivities": lambda s: cl.sensitivities(s.model, s.x, concepts=s.concepts),
    "study": lambda s: cl.study(s.model, s.x[:2], s.y[:2], reference=s.x, **STUDY),
    "tcav": tcav,
    "tcav by hinge": lambda s: tcav(s, method="hinge", layers="1", pooling="mean"),
    "tcav by means": lambda s: tcav(s, method="mean_difference", test="two_sample_t"),
    "tcav of directions": lambda s: tcav(s, concepts=s.concepts, layers=None),
    "tcav of few": lambda s: tcav(s, concepts={"few": s.x[:3]}, random=s.x),
    "tcav of text": lambda s: text_tcav(s, "bert.encoder.layer.0"),
    "tcav relative": lambda s: tcav(s, relative=True),
    "whitening_scores": lambda s: cl.whitening_scores(whitened(s), s.x),
}


def numbers(result):
    if torch.is_tensor(result):
        return result.numpy(force=True)
    table = result.to_frame() if hasattr(result, "to_frame") else result
    return pd.DataFrame(table).select_dtypes("number").to_numpy(float)


@cache
def on_the_cpu(name):
    return numbers(CALLS[name](setting()))


def test_no_call_is_left_out():
    assert {name.split()[0] for name in CALLS} == RUNNING - {"explain_plan"}  # It runs no network.


@pytest.mark.parametrize(
    ("name", "moves_data"),
    [(name, True) for name in CALLS] + [(name, False) for name in CALLS if " " not in name],
)
def test_a_call_agrees_with_the_cpu(device, name, moves_data):
    found = numbers(CALLS[name](setting(device, device if moves_data else "cpu")))
    assert np.isfinite(found).any()
    np.testing.assert_allclose(found, on_the_cpu(name), rtol=1e-3, atol=1e-4)


class ReadsFirstToken(nn.Linear):
    def forward(self, tokens):
        return super().forward(tokens[:, 0])


@pytest.mark.parametrize("moves_data", [False, True])
def test_more_batches_cost_tcav_only_the_uploads_of_their_inputs(device, counts, moves_data):
    s, seen = setting(device, device if moves_data else "cpu"), []
    tokens = nn.Sequential(nn.Flatten(2), nn.Linear(9, 5))
    s.model = nn.Sequential(*s.model[:3], tokens, ReadsFirstToken(5, 2)).to(device)
    for size in (64, 64, 4):  # The first call also sends what later ones reuse.
        counts.clear()
        assert tcav(s, batch_size=size, target=0).cavs["3"].pooling == "first"
        seen.append(counts.copy())
    more_batches = (16 + 12 + 12 + 40) // 4 - 4
    assert seen[2]["downloads"] == seen[1]["downloads"]
    assert seen[2]["uploads"] - seen[1]["uploads"] == (0 if moves_data else more_batches)


def test_tcav_fetches_less_than_its_activations(device, counts):
    s = setting(device, device)
    s.random = torch.rand(400, 3, 8, 8).to(device)
    tcav(s, layers="1")
    assert 0 < counts["downloaded bytes"] < 400 * 8 * 64 * 4 / 4


def test_discover_sends_no_activation_for_each_mask(device, counts):
    discover(setting(device), layer="1")
    assert counts["uploaded bytes"] < 512 * 4 * 8 * 64 * 4 / 4  # Sobol's 512 draws of 4 masks.


def test_a_set_too_large_for_the_device_spills(device, monkeypatch):
    monkeypatch.setattr(gathering, "memory_of", lambda _: 4 * 20 * (512 + 72) * 4)  # 20 examples.
    monkeypatch.setattr(gathering, "_BYTES_IN_MEMORY", 1000)
    np.testing.assert_allclose(numbers(tcav(setting(device))), on_the_cpu("tcav"), atol=1e-4)


@pytest.mark.parametrize(("owner", "name"), [(torch.Tensor, "new_empty"), (torch.linalg, "eigh")])
def test_tcav_falls_back_to_the_cpu_when_memory_runs_out(device, monkeypatch, owner, name):
    original, refused = getattr(owner, name), []

    def cramped(tensor, *arguments, **options):
        if not tensor.is_cpu:
            refused.append(name)
            raise torch.OutOfMemoryError
        return original(tensor, *arguments, **options)

    monkeypatch.setattr(owner, name, cramped)
    np.testing.assert_allclose(numbers(tcav(setting(device))), on_the_cpu("tcav"), atol=1e-4)
    assert refused


def test_tcav_names_the_example_that_holds_nan(device):
    s = setting(device)
    s.random[33, 0, 0, 0] = torch.nan
    with pytest.raises(cl.ConceptLensError, match="NaN in example 33 of the random"):
        tcav(s, batch_size=4)
