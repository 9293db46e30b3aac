"""Games on an accelerator: the CPU's scores, with few copies, few waits and one plan."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.interactions.game.evaluators import convolutions
from conceptlens.network.fast import run, tables
from tests.conformance.test_transformers import text_model

TEXT = "very good dog runs bad cat sleeps dog"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_cnn():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, 3)).eval()


def on_both(model, x, device, *, moves_input=False, **options):
    here = cl.explain(model, x, **options | {"path": "plain"})
    there = cl.explain(
        copy.deepcopy(model).to(device), x.to(device) if moves_input else x, **options
    )
    values = [(each.interactions or each.sampling).values for each in (here, there)]
    np.testing.assert_allclose(*values, atol=1e-4)
    assert here.notes == there.notes
    return there


@pytest.mark.parametrize("moves_input", [False, True])
@pytest.mark.parametrize("path", ["plain", "shared"])
@pytest.mark.parametrize("players", [cl.Patches(4, [0, 5, 6, 11, 15]), "patches:4"])
def test_an_image(device, players, path, moves_input):
    options = {"players": players, "path": path, "budget": 100, "moves_input": moves_input}
    assert on_both(small_cnn(), torch.rand(3, 16, 16), device, **options).path == path


@pytest.mark.parametrize("baseline", ["mask", "remove"])
def test_a_text_classifier(device, baseline):
    model, tokenizer = text_model("bert", hidden_size=64, initializer_range=0.1)
    on_both(model, TEXT, device, tokenizer=tokenizer, baseline=baseline, target=1)


@pytest.mark.parametrize("path", ["plain", "shared"])
@pytest.mark.parametrize("target", [7, "dog runs"])
def test_a_language_model(device, target, path):
    model, tokenizer = text_model("llama", "CausalLM")
    options = {"tokenizer": tokenizer, "baseline": "remove", "target": target, "path": path}
    assert on_both(model, TEXT, device, **options).path == path


def test_several_arguments(device):
    on_both(nn.Bilinear(3, 2, 3), (torch.randn(3), torch.randn(2)), device, baseline=(0, None))


def test_a_function_gets_tensors_on_the_device_of_its_input(device):
    weights = torch.arange(4.0).to(device)
    found = cl.explain(lambda x: x @ weights, torch.ones(4).to(device), baseline=0)
    np.testing.assert_allclose(found.shapley(), np.arange(4), atol=1e-6)


def test_more_batches_cost_no_more_copies_or_waits(device, counts, monkeypatch):
    monkeypatch.setattr("conceptlens.interactions.game.model_game.time.monotonic", lambda: 0)
    model, image, seen = small_cnn().to(device), torch.rand(3, 32, 32), []
    for size in (256, 8):
        counts.clear()
        cl.explain(model, image, players="patches:3", path="plain", batch_size=size)
        seen.append({key: counts[key] for key in ("uploads", "downloads", "uploaded bytes")})
    assert seen[0] == seen[1]
    assert seen[0]["downloads"] < 25 and seen[0]["uploaded bytes"] < 512 / 10 * image.nbytes


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_a_study_traces_and_plans_once(device, monkeypatch):
    traces, plans = (
        calls_of(monkeypatch, run, "trace"),
        calls_of(monkeypatch, tables.Layout, "rows_for"),
    )
    model, images = small_cnn().to(device), torch.rand(3, 3, 16, 16)
    options = {"players": cl.Patches((2, 3)), "path": "shared", "reference": images}
    cl.explain(model, images[0], **options)
    for_one_game = len(plans)
    cl.study(model, images, [0, 1, 2], **options)
    cl.explain_many(model, images, **options)
    cl.compare_baselines(model, images[0], **options)
    assert len(traces) == 4 and len(plans) == 4 * for_one_game > 0


def test_tables_shrink_when_memory_runs_out(device, monkeypatch):
    make, refused = tables.Workspace.table, []

    def cramped(space, layout, channels):
        if layout.rows * channels > 5_000:
            refused.append(layout)
            raise torch.OutOfMemoryError
        return make(space, layout, channels)

    monkeypatch.setattr(tables.Workspace, "table", cramped)
    monkeypatch.setattr(run, "_SMALLEST_TABLE", 1000)
    found = on_both(
        small_cnn(), torch.rand(3, 16, 16), device, players="patches:2x4", path="shared"
    )
    assert found.path == "shared" and refused


@pytest.mark.parametrize(("speed", "paths"), [(2e13, {"plain"}), (1e6, {"shared"})])
def test_work_is_shared_only_if_it_outweighs_the_launches(device, monkeypatch, speed, paths):
    monkeypatch.setattr(convolutions, "_GPU_SPEED", speed)
    many = cl.explain_many(small_cnn().to(device), torch.rand(2, 3, 72, 72), players="patches:3")
    assert {each.path for each in many.explanations} == paths
