"""Conventions that every public name follows, and the exceptions to them."""

import inspect
import pkgutil
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import conceptlens as cl
from tests.public import commands, public_objects

HEAVY = {"torch", "numpy", "scipy", "sklearn", "skimage", "pandas", "PIL", "matplotlib"}
HEAVY |= {"safetensors", "jinja2", "timm", "transformers"}

# What the call is about, and so may go by position although it has a default.
POSITIONAL = {
    "audit": {"labels"},
    "study": {"labels"},
    "Recorder": {"labels"},
    "check": {"labels"},
    "repair": {"labels"},
    "completeness": {"labels"},
    "concept_shap": {"labels"},
    "paste_objects": {"objects", "scenes"},
    "Channels": {"names"},
    "Clusters": {"count"},
    "Detector": {"miss_rate", "false_alarm_rate"},
    "InteractiveConcept": {"standard_error", "stability", "shares"},
    "Patches": {"grid", "cells"},
    "Phrases": {"phrases"},
    "Sentences": {"language"},
    "Study.concept_frame": {"checkpoint"},
    "Superpixels": {"count"},
    "Tau": {"tau"},
    "Windows": {"count"},
}
# These take a model and do not run it. Recorder.record has the options of its Recorder.
NOT_RUNNING = {"add_whitening", "ModelBundle", "Recorder.record"}
RUNNING_WITHOUT_A_MODEL_ARGUMENT = {
    "ConceptBottleneck.calibrate",
    "Recorder",
    "explain_plan",
    "harsanyi",
    "model_contrast",
}
# These run a model and draw nothing at random.
UNSEEDED = {
    "ConceptBottleneck.calibrate",
    "align_whitening",
    "explain_bottleneck",
    "harsanyi",
    "rank_examples",
    "sensitivities",
    "whitening_scores",
}
RANDOM_WITHOUT_A_MODEL = {
    "ConceptBottleneck",
    "concepts_from_words",
    "draw_shapes",
    "gym_simulator",
    "leakage",
    "learn_detector",
    "paste_objects",
    "theory.sampled_dividends",
}


def public_calls():
    """Functions, methods and constructors, except those of results, which users do not build."""
    for name, each in public_objects().items():
        if each is not cl.ConceptLensError and (
            each is cl.Concepts or not hasattr(each, "summary")
        ):
            yield name, each
        for method, member in inspect.getmembers(each, inspect.isfunction):
            is_own = member.__module__.startswith("conceptlens") and member.__name__ == method
            if is_own and not method.startswith("_"):
                yield f"{name}.{method}", member


PARAMETERS = {name: inspect.signature(each).parameters for name, each in public_calls()}
RUNNING = {name for name, some in PARAMETERS.items() if "model" in some} - NOT_RUNNING
RUNNING |= RUNNING_WITHOUT_A_MODEL_ARGUMENT


def taking(option):
    return {name for name, parameters in PARAMETERS.items() if option in parameters}


def test_importing_and_help_load_no_heavy_library():
    lines = [["--help"], ["--version"], *([name, "--help"] for name in commands())]
    code = f"""
import sys
import conceptlens
dir(conceptlens)
from conceptlens.cli import main
for line in {lines}:
    try:
        main(line)
    except SystemExit as stopped:
        assert not stopped.code, line
assert not {HEAVY} & set(sys.modules), {HEAVY} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_module_hides_a_public_name():
    modules = {module.name for module in pkgutil.iter_modules(cl.__path__)}
    assert modules & set(cl.__all__) == {"theory"}


def test_everything_public_is_documented():
    calls = dict(public_calls()) | public_objects()
    assert [name for name, each in calls.items() if not inspect.getdoc(each)] == []


def test_options_are_keyword_only():
    positional = {
        name: {
            p.name
            for p in parameters.values()
            if p.default is not p.empty and p.kind is not p.KEYWORD_ONLY
        }
        for name, parameters in PARAMETERS.items()
    }
    assert {name: some for name, some in positional.items() if some} == POSITIONAL


def test_calls_that_run_a_model_take_batch_size_and_progress():
    assert taking("batch_size") == RUNNING
    assert RUNNING - taking("progress") == set()


def test_calls_with_a_random_step_take_a_seed():
    assert taking("seed") == (RUNNING - UNSEEDED) | RANDOM_WITHOUT_A_MODEL


@pytest.mark.parametrize(("option", "default"), [("seed", 0), ("progress", True)])
def test_shared_options_have_one_default(option, default):
    assert {PARAMETERS[name][option].default for name in taking(option)} == {default}


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x, seed: cl.explain(model, x[0], baseline=0, budget=200, seed=seed),
        lambda model, x, seed: cl.tcav(
            model, x[:9], concepts={"a": x[:20] + 1}, random=x, shuffles=99, seed=seed
        ),
        lambda model, x, seed: cl.discover(model, x, count=3, seed=seed),
        lambda model, x, seed: cl.propose_directions(model, x, candidates=4, seed=seed),
    ],
    ids=["explain", "tcav", "discover", "propose_directions"],
)
def test_the_seed_alone_decides_and_global_generators_are_left_alone(call):
    def states():
        legacy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), legacy[1].tolist(), legacy[2], torch.get_rng_state().tolist()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)
        model, x = torch.nn.Sequential(*layers), torch.randn(80, 16)
        before = states()
        first = call(model, x, 1).to_frame()
        assert states() == before
        torch.manual_seed(1)
        assert call(model, x, 1).to_frame().equals(first)
        assert not call(model, x, 2).to_frame().equals(first)
