"""Layers of models that are compiled, exported, wrapped, or shared between threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.network.modes import evaluating, exact_cuda

with seeded_torch(0):
    X = torch.randn(24, 6)
    DIRECTIONS = torch.randn(2, 8)


def mlp():
    with seeded_torch(0):
        first = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        return nn.Sequential(first, nn.Dropout(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def slopes(model, layer="0.1"):
    concepts = cl.Concepts(DIRECTIONS, layer=layer)
    return cl.sensitivities(model, X, concepts=concepts, target=1, progress=False)


def by_hand():
    model = mlp().eval()
    hidden = model[0](X).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(model[1:](hidden)[:, 1].sum(), hidden)
    return (gradient @ nn.functional.normalize(DIRECTIONS).T).numpy()


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def with_compiled_part(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


def in_inference_mode(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


def exported(model):
    return torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def unflattened(model):
    if torch.__version__ < "2.7":
        pytest.skip("this PyTorch cannot unflatten a nested Sequential")
    return torch.export.unflatten(exported(model))


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0.0", "2"]))


WRAPPED = {
    "compile": (lambda m: torch.compile(m, backend="eager"), "_orig_mod.0.1"),
    "in place": (compiled_in_place, "0.1"),
    "a part": (with_compiled_part, "0._orig_mod.1"),
    "parallel": (nn.DataParallel, "module.0.1"),
    "inference": (in_inference_mode, "0.1"),
    "unflattened": (unflattened, "0.1"),
    "lora": (with_lora, "base_model.model.0.1"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", WRAPPED)
def test_a_wrapped_model_has_the_gradients_and_the_layer_names_of_the_bare_one(kind):
    wrap, full_name = WRAPPED[kind]
    model = wrap(mlp().eval())
    with torch.no_grad():
        model(X)
    weights = list(model.parameters())
    for name in {"0.1", full_name}:
        np.testing.assert_allclose(slopes(model, name), by_hand(), atol=1e-6)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_exported_module_runs_and_says_how_to_reach_its_layers():
    module = exported(mlp().eval()).module()
    with pytest.raises(cl.ConceptLensError, match="unflatten"):
        slopes(module)
    outer = nn.Sequential(module, nn.Dropout())
    with evaluating(outer):
        assert not outer[1].training
    assert outer[1].training


def test_overlapping_calls_give_the_serial_result_and_restore_the_model():
    model, inside, first_ended = mlp(), threading.Barrier(2, timeout=30), threading.Event()
    local = threading.local()

    def overlap(module, arguments):
        if not hasattr(local, "met"):
            local.met = inside.wait()
            assert not local.is_second or first_ended.wait(30)

    def call(is_second):
        local.is_second = is_second
        found = slopes(model)
        first_ended.set()
        return found

    model.register_forward_pre_hook(overlap)
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(call, (False, True)))
    # Only now: ``by_hand`` draws its weights from the generator that a running call restores.
    np.testing.assert_allclose(results, [by_hand()] * 2, atol=1e-6)
    assert all(each.training for each in model.modules())
    assert all(each.requires_grad for each in model.parameters())


def test_another_threads_call_meets_no_hook():
    model, seen = mlp().eval(), []
    expected = model[0](X[:5]).detach()

    def call_elsewhere(module, arguments):
        with ThreadPoolExecutor(1) as thread:
            seen.append(thread.submit(model[0], X[:5]).result())

    model.register_forward_pre_hook(call_elsewhere)
    np.testing.assert_allclose(slopes(model), by_hand(), atol=1e-6)
    assert seen and all(torch.equal(each, expected) for each in seen)


def test_a_shared_part_stays_in_evaluation_mode_until_its_last_user_ends():
    shared = nn.Dropout()
    first, second = evaluating(nn.Sequential(shared)), evaluating(nn.Sequential(shared))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not shared.training
    second.__exit__(None, None, None)
    assert shared.training


def test_threads_that_draw_take_turns():
    def draws(seed):
        with seeded_torch(seed, wait=True):
            return [float(torch.rand(1000).sum()) for _ in range(300)]

    before = torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(draws, range(4))) == list(map(draws, range(4)))
    assert torch.equal(torch.get_rng_state(), before)


def test_tf32_is_switched_off_and_restored_by_default():
    with exact_cuda(nn.Identity(), gradients=False):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_tf32_is_switched_off_and_restored_through_either_interface(choose):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if not hasattr(cudnn, "conv"):
        pytest.skip("this PyTorch has only the older interface")

    def readable(read):
        try:
            return read()
        except RuntimeError:
            return None

    def switches():
        older = (lambda: matmul.allow_tf32, lambda: cudnn.allow_tf32)
        newer = [each.fp32_precision for each in (matmul, cudnn.conv, cudnn.rnn)]
        return [*newer, *map(readable, (*older, torch.get_float32_matmul_precision))]

    try:
        choose()
        before = switches()
        with exact_cuda(nn.Identity(), gradients=False):
            assert switches()[:4] == ["ieee", "ieee", "ieee", False]
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = True
