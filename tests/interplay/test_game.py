import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.network.network import Network

DIRECTIONS = torch.tensor([[1, 0, 0, 0], [0.6, 0.8, 0, 0], [0, 0.6, 0.8, 0]], dtype=torch.double)
CONCEPTS = cl.Concepts(DIRECTIONS, names=["striped", "four-legged", "wet"], layer="0")
SCORES = torch.tensor([1.5, 2.0, 3.0], dtype=torch.double)
X = SCORES @ DIRECTIONS + torch.tensor([0, 0, 0, 5.0])


class Product(nn.Module):
    """0.7·s₀·s₁ − s₂ + the residual, for the oblique coordinates s."""

    def forward(self, a):
        s = torch.linalg.solve(DIRECTIONS[:, :3].T, a[:, :3].T)
        return 0.7 * s[0] * s[1] - s[2] + a[:, 3]


def planted():
    return nn.Sequential(nn.Identity(), Product())


def network():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(128, 3)
    return nn.Sequential(*layers).double()


def test_oblique_concepts_give_the_planted_terms():
    e = cl.concept_interactions(planted(), X, concepts=CONCEPTS)
    found = {each.name: each.effect for each in e.concepts}
    assert found == pytest.approx({"wet": -3, "striped AND four-legged": 2.1})
    assert (e.intercept, e.prediction) == pytest.approx((5, 4.1))
    assert "zero" in e.notes[0]


@pytest.mark.parametrize(
    "options",
    [
        {"baseline": 1},
        {"baseline": torch.ones(3)},
        {"baseline": {"wet": 1, "striped": 1, "four-legged": 1}},
        {"reference": torch.tensor([[0.0, 3, -1], [2, -1, 3]]).double() @ DIRECTIONS},
    ],
)
def test_baselines(options):
    e = cl.concept_interactions(planted(), X, concepts=CONCEPTS, **options)
    assert e.interactions.dividends == pytest.approx([4.7, 0.35, 0.7, 0.35, -2, 0, 0, 0])
    assert not e.notes


@pytest.mark.parametrize("count", [3, 7])
@pytest.mark.parametrize("width", [8, 128])
def test_against_a_literal_transcription(count, width):
    model, x, baseline = network(), torch.randn(3, 6, 6).double(), torch.randn(count).double()
    concepts = cl.Concepts(torch.randn(count, width), layer="0")
    e = cl.concept_interactions(
        model, x, concepts=concepts, baseline=baseline, target=1, score="logit", batch_size=5
    )
    with torch.no_grad():
        a, basis = model[0](x).reshape(width, -1), torch.tensor(concepts.directions).T
        scores = torch.linalg.lstsq(basis, a).solution
        residual, values = a - basis @ scores, []
        for mask in range(1 << count):
            present = (mask >> torch.arange(count) & 1).bool()[:, None]
            moved = residual + basis @ torch.where(present, scores, baseline[:, None])
            values.append(model[1:](moved.reshape(1, 8, 4, 4))[0, 1].item())
        assert e.prediction == pytest.approx(model(x[None])[0, 1].item())
    assert e.interactions.dividends == pytest.approx(cl.harsanyi(values).dividends, abs=1e-9)
    assert not model[0]._forward_hooks


def test_many_concepts_are_sampled():
    class Pair(nn.Module):
        def forward(self, a):
            return 2 * a[:, 3] * a[:, 11]

    concepts = cl.Concepts(np.eye(20), layer="0")
    model = nn.Sequential(nn.Identity(), Pair())
    e = cl.concept_interactions(model, torch.ones(20), concepts=concepts, budget=512)
    assert e.method == "sampled" and e.evaluations <= 512
    assert (e.concepts[0].indices, e.concepts[0].effect) == ((3, 11), pytest.approx(2))


def test_text(text):
    options = {"concepts": text.concepts, "tokenizer": text.tokenizer, "reference": text.plain}
    for x in ("we saw a red zebra", text.tokenizer("a red zebra", return_tensors="pt")):
        (only,) = cl.concept_interactions(text.model, x, **options).concepts
        assert (only.name, only.effect) == ("animal AND colour", pytest.approx(6))
    s = cl.study(
        text.model,
        ["a red zebra", "red red zebra"],
        [1, 1],
        players=cl.ConceptPlayers(options.pop("concepts")),
        **options,
    )
    # The pair's dividends are 6 and 12, whose mean is 3 deviations.
    assert s.to_frame()["consistency"][1] == pytest.approx(3) and "stability" in s.omitted


def test_saved_and_reported(tmp_path):
    cl.save(cl.concept_interactions(planted(), X, concepts=CONCEPTS), tmp_path / "result")
    cl.report(cl.load(tmp_path / "result")).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "four-legged" in page and "+2.1" in page


def test_many_inputs_and_baselines():
    players = cl.ConceptPlayers(CONCEPTS)
    many = cl.explain_many(
        planted(), torch.stack([X, 2 * X]), players=players, reference=0 * X[None]
    )
    assert [e.interactions[0, 1] for e in many.explanations] == pytest.approx([2.1, 8.4])
    compared = cl.compare_baselines(planted(), X, players=players, baselines=[0, 1])
    assert compared.effects[0] == pytest.approx([-3, -2])


def test_study_of_axes_equals_the_study_of_the_columns():
    """With the axes of the input as concepts, the two games are the same, attack and all."""
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    inputs, labels = torch.randn(6, 4).double(), [0, 1] * 3
    players = cl.ConceptPlayers(cl.Concepts(np.eye(4), layer="0"))
    options = {"reference": 2 * torch.randn(50, 4).double() + 1, "draws": 60, "progress": False}
    inner = cl.study(model, inputs, labels, players=players, **options).to_frame()
    outer = cl.study(model, inputs, labels, **options).to_frame()
    for metric in ("consistency", "adversarial"):
        assert inner[metric].notna().any()
        np.testing.assert_allclose(inner[metric], outer[metric], rtol=1e-6)
    # The draws of noise differ.
    np.testing.assert_allclose(inner["variance"], outer["variance"], rtol=0.5)


def test_checkpoints_must_share_the_layer():
    model, inputs = network(), torch.rand(2, 3, 6, 6).double()
    options = {"players": cl.ConceptPlayers(cl.Concepts(torch.randn(2, 8), layer="0")), "draws": 2}
    early = copy.deepcopy(model)
    early[3].reset_parameters()
    s = cl.study(model, inputs, [0, 0], checkpoints={"early": early}, **options)
    assert s.to_frame()["similarity"].min() < 0.99
    with pytest.raises(cl.ConceptLensError, match="Study each alone"):
        cl.study(model, inputs, [0, 0], checkpoints={"other": network()}, **options)
    recorder = cl.Recorder(inputs, [0, 0], **options)
    recorder.record(model, 1)
    model[0].reset_parameters()
    with pytest.raises(cl.ConceptLensError, match="Study each alone"):
        recorder.record(model, 2)


def test_a_cache_tells_concepts_apart(tmp_path):
    def variance(concepts, **options):
        players = cl.ConceptPlayers(concepts)
        return cl.study(planted(), X[None], [1], players=players, **options).to_frame()["variance"]

    other = cl.Concepts(np.eye(4)[:3], names=CONCEPTS.names, layer="0")
    variance(CONCEPTS, cache=tmp_path)
    np.testing.assert_array_equal(variance(other, cache=tmp_path), variance(other))


def test_a_masker_can_be_sent_to_a_worker():
    model, coalitions = network(), np.eye(7, dtype=bool)
    players = cl.ConceptPlayers(cl.Concepts(torch.randn(7, 8), layer="0"))
    here = Network(model)
    masker = players._masker(here, torch.randn(3, 6, 6), baseline=0, reference=None)
    with here.running():
        expected = masker.outputs(here, coalitions, None)(slice(None))
        sent = pickle.loads(pickle.dumps(masker))
        assert torch.allclose(sent.outputs(Network(model), coalitions, None)(slice(None)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": cl.Concepts(DIRECTIONS[[0, 0]], layer="0")}, "duplicates"),
        ({"concepts": cl.Concepts([*np.eye(4)[:2], [1, 1, 0, 0]], layer="0")}, "collinear"),
        ({"concepts": cl.Concepts(DIRECTIONS, layer="layer3")}, "another model"),
        ({"concepts": cl.Concepts(np.eye(5), layer="0")}, "5 wide"),
        ({"concepts": DIRECTIONS}, "Give the Concepts"),
        ({"baseline": X}, "concept activations"),
        ({"baseline": "mean"}, "reference="),
        ({"baseline": "blur"}, "Unknown baseline"),
        ({"baseline": cl.Tau(1.0)}, "Cannot read the baseline"),
        ({"baseline": float("nan")}, "NaN"),
        ({"baseline": {"wet": 0}}, "lacks 'striped'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.concept_interactions(planted(), X, **{"concepts": CONCEPTS, **options})


def test_bare_concepts_as_players():
    with pytest.raises(cl.ConceptLensError, match="ConceptPlayers"):
        cl.study(planted(), X[None], [1], players=CONCEPTS)
