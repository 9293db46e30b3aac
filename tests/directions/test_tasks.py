"""The methods that look into a layer score what the model's outputs mean."""

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch

with seeded_torch(0):
    X = torch.randn(400, 4)
AXES = cl.Concepts(np.eye(4)[:2], names=["a", "b"], layer="0")
QUIET = {"progress": False}
# Output 0 is 3a and output 1 is 2b, so a softmax over them would mix the two concepts.
WEIGHTS = torch.tensor([[3.0, 0, 0, 0], [0, 2, 0, 0]])


def model(outputs, *, width=2, sign=1):
    head = nn.Linear(4, width, bias=False)
    head.weight.data = sign * WEIGHTS[:width]
    ending = nn.Sigmoid() if outputs.endswith("probabilities") else nn.Identity()
    return cl.ModelBundle(
        model=nn.Sequential(nn.Identity(), head, ending), name=outputs, outputs=outputs
    )


# Each model, the target whose score follows a alone, and that score as a function of 3a.
KINDS = {
    "multi-label": (model("multi_label_logits"), 0, torch.sigmoid),
    "multi-label sigmoids": (model("multi_label_probabilities"), 0, torch.sigmoid),
    "one logit": (model("logits", width=1), 1, torch.sigmoid),
    "one probability": (model("probabilities", width=1), 1, torch.sigmoid),
    "regression": (model("values"), 0, lambda values: values),
}
CLASSIFIERS = [kind for kind in KINDS if kind != "regression"]


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_completeness_is_shared_by_the_labels_that_each_concept_settles(kind):
    bundle, options = KINDS[kind][0], {"training_steps": 50, **QUIET}
    shares = [0.5, 0.5] if kind.startswith("multi") else [1, 0]
    assert cl.concept_shap(bundle, X, concepts=AXES, **options).values == pytest.approx(
        shares, abs=0.12
    )
    alone = cl.completeness(bundle, X, concepts=AXES["a"], random_sets=0, **options)
    assert alone.score == pytest.approx(shares[0], abs=0.12)


@pytest.mark.parametrize(
    "call",
    [
        lambda bundle: cl.completeness(bundle, X, concepts=AXES),
        lambda bundle: cl.concept_shap(bundle, X, concepts=AXES),
        lambda bundle: cl.dissect(bundle, X),
    ],
)
def test_methods_that_need_classes_refuse_a_regression(call):
    with pytest.raises(cl.ConceptLensError, match="regressed values"):
        call(KINDS["regression"][0])


@pytest.mark.parametrize("kind", KINDS)
def test_discover_deletes_from_the_targets_own_score(kind):
    bundle, target, score = KINDS[kind]
    found = cl.discover(
        bundle, torch.full((8, 4), 0.5), concepts=AXES, target=target, score="probability", **QUIET
    )
    drop = float(score(torch.tensor(1.5)) - score(torch.tensor(0.0)))
    assert found.drops == pytest.approx([drop, 0], abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_causal_effect_is_on_each_outputs_own_score(kind):
    bundle, target, score = KINDS[kind]

    def set_a(batch, value):
        batch[:, 0] = value
        return batch

    effects = cl.causal_effect(bundle, X, intervene=set_a, values=[0, 1], **QUIET).effects[0, 0]
    change = float(score(torch.tensor(3.0)) - score(torch.tensor(0.0)))
    assert effects[target] == pytest.approx(change, abs=1e-6)
    assert effects[1 - target] == pytest.approx(-change if target else 0, abs=1e-6)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_dissect_reaches_the_targets_own_probability(kind):
    bundle, target, score = KINDS[kind]
    found = cl.dissect(bundle, X, target=target, count=1, training_steps=5, **QUIET)
    expected = score(3 * torch.from_numpy(found.trajectories[..., 0]))
    np.testing.assert_allclose(found.reached[: len(expected)], expected, atol=1e-5)


def test_a_lone_output_that_stays_in_the_unit_interval_is_said_to_be_a_probability():
    found = cl.dissect(lambda x: (1 + x[:, 0].tanh()) / 2, X, count=1, training_steps=5, **QUIET)
    expected = (1 + np.tanh(found.trajectories[..., 0])) / 2
    np.testing.assert_allclose(found.reached, expected, atol=1e-5)
    assert any("read as class 1's probability" in note for note in found.notes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_contrast_is_between_the_targets_own_scores(kind):
    bundle, target, _ = KINDS[kind]
    opposite = model(bundle.outputs, width=bundle.model[1].out_features, sign=-1)
    options = {"concepts": AXES, "second_concepts": AXES, "random": X, "shuffles": 19}
    options |= {"targets": (target, target), "score": "probability", "insignificant": "keep"}
    found = cl.model_contrast(bundle, opposite, X[:9], **options, **QUIET)
    assert found.contrasts[:, 0].tolist() == [1, 0]
