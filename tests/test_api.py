"""Conventions that every public name follows, and the exceptions to them."""

import inspect
import pkgutil
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import conceptlens as cl
from conceptlens.directions.paired_sets import Pairs
from tests.public import commands, public_objects

HEAVY = {"torch", "numpy", "scipy", "sklearn", "skimage", "pandas", "PIL", "matplotlib"}
HEAVY |= {"safetensors", "jinja2", "timm", "transformers"}

# What the call is about, and so may go by position although it has a default.
POSITIONAL = {
    "causal_effect": {"inputs"},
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
# The name of an idea, and others that no argument may have.
SYNONYMS = {
    "level": {"alpha", "false_discovery_rate", "significance"},
    "concept_activations": {"scores", "concept_scores"},
    "labels": {"y", "label"},
    "inputs": {"data", "dataset", "X"},
    "seed": {"random_state", "rng"},
    "progress": {"verbose"},
}
FUNCTIONS = {"causal": "causal_effect", "explain": "explain_many"}
FLAGS_OF_ANY_COMMAND = {"out", "json", "label_column"}
DEFAULTS_OF_THEIR_OWN = {
    "attack",  # A switch, where Python takes a PGD.
    "name",  # The command swaps only words, so it says "the word".
}
# These say where to read what Python is given as an object, or they make a further call.
FLAGS_OF_THEIR_OWN = {
    "audit": {"previous_weights"},
    "causal": set(),
    "check": {"with", "without", "previous_weights"},
    "discover": set(),
    "explain": {"text", "text_pair", "text_file", "chat", "source", "image", "table", "row"}
    | {"scheduler", "compare_baselines", "gap", "counterfactuals", "fixed"},
    "repair": {"with", "without"},
    "study": {"table", "images", "per_class", "scheduler", "compare", "compare_weights"},
    "tcav": {"with", "without", "word", "namer", "concept_column", "measure", "labelled"},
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


def test_no_idea_has_a_second_name():
    found = {word: taking(word) for words in SYNONYMS.values() for word in words}
    assert {word: calls for word, calls in found.items() if calls} == {}
    assert all(taking(name) for name in SYNONYMS)


def test_pairs_have_one_form():
    assert {PARAMETERS[name]["pairs"].annotation for name in taking("pairs")} == {Pairs | None}


def test_calls_that_report_p_values_take_a_level():
    def reports_p_values(call):
        result = inspect.signature(call).return_annotation
        return "p_values" in getattr(result, "__dataclass_fields__", ())

    assert taking("level") == {name for name, call in public_calls() if reports_p_values(call)}


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x, level: cl.tcav(model, x, pairs=(x, x + 1), shuffles=99, level=level),
        lambda model, x, level: cl.discover(model, x, count=3, level=level),
        lambda model, x, level: cl.propose_directions(model, x, candidates=4, level=level),
        lambda model, x, level: cl.model_contrast(
            model, model, x, concepts={"a": x[:20] + 1}, random=x, shuffles=99, level=level
        ),
    ],
    ids=["tcav", "discover", "propose_directions", "model_contrast"],
)
def test_the_level_reaches_the_verdict_and_the_report(call):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)
        model, x = torch.nn.Sequential(*layers), torch.randn(80, 16)
    strict, lax = call(model, x, 1e-9), call(model, x, 0.987)
    assert strict.summary() != lax.summary()
    assert re.search(r"q ≤ 0\.987|rate of 98\.7%", cl.report(lax).html)
    with pytest.raises(cl.ConceptLensError, match="between 0 and 1"):
        call(model, x, 5)


@pytest.mark.parametrize("name", sorted(FLAGS_OF_THEIR_OWN))
def test_a_flag_has_the_name_and_default_of_its_argument(name):
    """A repeatable flag is in the singular: --layer for layers."""
    arguments = {**PARAMETERS["load_model"], **PARAMETERS[FUNCTIONS.get(name, name)]}
    unmatched = set()
    for option in commands()[name].params:
        word = option.opts[0].removeprefix("--").replace("-", "_")
        argument = arguments.get(word) or (option.multiple and arguments.get(f"{word}s"))
        if not argument:
            unmatched.add(word)
        elif option.default and not option.required and word not in DEFAULTS_OF_THEIR_OWN:
            assert option.default == argument.default, word
    assert unmatched - FLAGS_OF_ANY_COMMAND <= FLAGS_OF_THEIR_OWN[name]


@pytest.mark.parametrize(("option", "default"), [("seed", 0), ("progress", True), ("level", 0.05)])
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
