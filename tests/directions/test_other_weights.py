"""Concepts remember the weights on which they were found."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch

with seeded_torch(0):
    X, MARKS = torch.randn(60, 3, 8, 8), torch.eye(3)[:2, :, None, None]
LABELS = (X[:, 0].mean(dim=(1, 2)) > 0).long()
QUIET = {"progress": False}


def network(seed):
    with seeded_torch(seed):
        layers = nn.Conv2d(3, 6, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(6, 2)).eval()
    with torch.no_grad():  # Half of the inputs fall in each class.
        model[4].bias -= model(X).median(dim=0).values
    return model


def found(model):
    sets = {"red": X[:20] + MARKS[0], "green": X[:20] + MARKS[1]}
    options = {"layers": "1", "pooling": "mean", "shuffles": 19, "target": 1}
    return cl.tcav(model, X[:4], concepts=sets, random=X[20:], **options, **QUIET).cavs["1"]


def is_noticed(call, model, concepts):
    try:
        call(model, concepts=concepts, **QUIET)
    except cl.ConceptLensError as error:
        assert "other weights" in str(error) and "fingerprint=None" in str(error)
        return True
    return False


def on(function, *arguments, **options):
    return lambda model, **given: function(model, *arguments, **options, **given)


def labelled_regions(model, **options):
    explained = cl.explain(model, X[0], players=cl.Patches(2), baseline="zero", **QUIET)
    return cl.label_interactions(model, X[0], explained, reference=X[1:], **options)


def contrasted(model, *, concepts, **options):
    both = {"concepts": concepts, "second_concepts": concepts}
    return cl.model_contrast(network(0), model, X, random=X, shuffles=19, **both, **options)


def as_players(model, *, concepts, **options):
    return cl.explain_many(model, X[:2], players=cl.ConceptPlayers(concepts), **options)


CALLS = {
    "tcav": on(cl.tcav, X[:4], random=X, shuffles=19),
    "sensitivities": on(cl.sensitivities, X),
    "rank_examples": on(cl.rank_examples, X, concept="red"),
    "integrated_sensitivity": on(cl.integrated_sensitivity, X),
    "basis_decomposition": on(cl.basis_decomposition, X),
    "completeness": on(cl.completeness, X, training_steps=1, random_sets=0),
    "concept_shap": on(cl.concept_shap, X, training_steps=1),
    "model_contrast": contrasted,
    "discover": on(cl.discover, X[:8]),
    "concept_interactions": on(cl.concept_interactions, X[0]),
    "label_interactions": labelled_regions,
    "ConceptPlayers": as_players,
    "posthoc_bottleneck": on(cl.posthoc_bottleneck, X, LABELS),
}


@pytest.fixture(scope="module")
def concepts():
    return found(network(0))


@pytest.mark.parametrize("name", CALLS)
def test_every_call_refuses_other_weights_and_only_those(name, concepts):
    assert is_noticed(CALLS[name], network(1), concepts)
    assert not is_noticed(CALLS[name], network(0), concepts)


def with_idle_adapter(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))


def with_new_dora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], use_dora=True))


def with_new_ia3(model):
    peft = pytest.importorskip("peft")
    config = peft.IA3Config(target_modules=["0"], feedforward_modules=["0"], modules_to_save=["4"])
    return peft.get_peft_model(model, config)


def with_spare_head(model):
    model[1].spare = nn.Linear(6, 2)
    return model


def with_new_head(model):
    model[4] = network(1)[4]
    return model


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.double,
        nn.Module.bfloat16,
        lambda model: model.half().float(),
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        with_idle_adapter,
        with_new_dora,
        with_new_ia3,
        with_spare_head,
        with_new_head,
    ],
)
def test_a_cast_a_wrapper_or_a_later_layer_makes_no_other_weights(change, concepts):
    assert not is_noticed(CALLS["sensitivities"], change(network(0)), concepts)


@pytest.mark.parametrize("adapted", [with_idle_adapter, with_new_dora, with_new_ia3])
def test_a_trained_adapter_is_other_weights_until_it_is_switched_off(adapted, concepts):
    model = adapted(network(0))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * weight.requires_grad
    assert is_noticed(CALLS["sensitivities"], model, concepts)
    assert is_noticed(CALLS["sensitivities"], network(0), found(model))
    with model.disable_adapter():
        assert not is_noticed(CALLS["sensitivities"], model, concepts)


def test_a_head_that_does_not_run_may_change():
    concepts = found(with_spare_head(network(0)))
    assert not is_noticed(CALLS["sensitivities"], with_spare_head(network(0)), concepts)


def test_the_remedy_gives_the_derivative_along_the_same_directions(concepts):
    model, meant = network(1), replace(concepts, fingerprint=None)
    slopes = cl.sensitivities(model, X[:1], concepts=meant, target=1, **QUIET)
    expected = concepts.directions @ model[4].weight[1].detach().numpy()
    np.testing.assert_allclose(slopes[0], expected, atol=1e-6)


def test_a_fingerprint_without_the_column_of_idle_tensors_still_works(concepts):
    stored = replace(concepts, fingerprint=concepts.fingerprint[:, :-1])
    assert is_noticed(CALLS["sensitivities"], network(1), stored)
    assert not is_noticed(CALLS["sensitivities"], network(0), stored)


def test_a_little_training_is_noticed(concepts):
    model = network(0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    nn.functional.cross_entropy(model(X), LABELS).backward()
    optimizer.step()
    assert is_noticed(CALLS["sensitivities"], model, concepts)


@pytest.mark.parametrize(
    "find",
    [
        found,
        lambda model: cl.discover(model, X[:8], count=2, **QUIET).drop("concept 2").concepts,
        lambda model: cl.propose_directions(model, X, layer="1", **QUIET).candidates,
        lambda model: cl.debiased_cavs(model, X, LABELS, LABELS, layer="1", **QUIET),
        lambda model: (
            cl.regression_concepts(model, X, measures={"red": LABELS}, layer="1", **QUIET).concepts
        ),
    ],
)
def test_every_source_of_concepts_gives_a_fingerprint_that_is_saved(find, tmp_path):
    loaded = cl.load(cl.save(find(network(0)), tmp_path / "concepts"))
    assert is_noticed(CALLS["sensitivities"], network(1), loaded)
    assert not is_noticed(CALLS["sensitivities"], copy.deepcopy(network(0)), loaded)


def test_a_file_without_a_fingerprint_is_used_as_it_is():
    stored = cl.load(Path(__file__).parents[1] / "storage" / "format1" / "concepts.conceptlens")
    assert stored.fingerprint is stored.coding is None
    with seeded_torch(0):
        model = nn.Sequential(nn.Identity(), nn.Linear(stored.width, 2))
    concepts, inputs = replace(stored, layer="0"), torch.ones(2, stored.width)
    assert not is_noticed(on(cl.sensitivities, inputs), model, concepts)
    slopes = cl.sensitivities(model, inputs, concepts=concepts, target=1, **QUIET)
    expected = stored.directions @ model[1].weight[1].detach().numpy()
    np.testing.assert_allclose(slopes[0], expected, atol=1e-6)
