import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl

AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]


@pytest.fixture
def curved():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1)).double()
    return model.requires_grad_(False), 2 * torch.randn(7, 4).double()


def ics(model, inputs, directions=AXES, **options):
    concepts = cl.Concepts(directions, layer="0")
    return cl.integrated_sensitivity(model, inputs, concepts=concepts, **options)


def literal(head, activations, baselines, direction):
    """The definition, by the midpoint rule."""
    alphas = (torch.arange(2000).double()[:, None, None] + 0.5) / 2000
    path = (baselines + alphas * (activations - baselines)).requires_grad_()
    (slopes,) = torch.autograd.grad(head(path).sum(), path)
    return (((activations - baselines) @ direction) * (slopes @ direction).mean(dim=0)).numpy()


def test_every_baseline_matches_the_definition(curved):
    model, inputs = curved
    a, c, others = model[0](inputs), torch.tensor(AXES[1]), torch.randn(5, 4).double() + 1
    mean = model[0](others).mean(dim=0)
    for options, b in (
        ({}, a - (a @ c)[:, None] * c),
        ({"shift": [9, 1.5]}, a - 1.5 * c),
        ({"reference": others}, a - ((a - mean) @ c)[:, None] * c),
        ({"baseline": others}, mean),
        ({"baseline": others[0]}, model[0](others[0])),
        ({"baseline_activations": 0}, 0 * mean),
        ({"baseline_activations": a.flip(0)}, a.flip(0)),
    ):
        result = ics(model, inputs, AXES[:2], batch_size=3, **options)
        expected = literal(model[1:], a, b, c)
        assert result.local[:, 1] == pytest.approx(expected, abs=1e-6)
        assert result.values[1] == pytest.approx(expected.mean(), abs=1e-6)
        assert not result.notes


def test_closed_forms_of_linear_and_sigmoid_heads():
    torch.manual_seed(0)
    head, inputs = nn.Linear(6, 1, bias=False).double().requires_grad_(False), torch.randn(4, 6)
    w, a = head.weight[0].numpy(), inputs.double().numpy()
    result = ics(nn.Sequential(nn.Identity(), head), inputs, baseline_activations=1.0)
    assert result.local == pytest.approx(((a - 1) @ AXES.T) * (AXES @ w))
    model = nn.Sequential(nn.Identity(), head, nn.Sigmoid())
    result = ics(model, inputs, baseline_activations=a - np.outer(a @ w, w) / (w @ w))
    above_half = model(inputs.double()).numpy() - 0.5
    assert result.local == pytest.approx(above_half * (AXES @ w) ** 2 / (w @ w))


def test_a_basis_of_channels_accounts_for_the_whole_change():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 6, 1), nn.Conv2d(6, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)]
    model, inputs, black = nn.Sequential(*layers), torch.randn(5, 3, 3, 4), torch.zeros(3, 3, 4)
    result = ics(model, inputs, baseline=black, target=2, score="probability")
    change = (model(inputs).softmax(1) - model(black[None]).softmax(1))[:, 2].tolist()
    assert result.local.sum(axis=1) == pytest.approx(change, abs=1e-6)
    rough = ics(model, 30 * inputs, baseline=black, target=2, steps=1)
    assert rough.steps > 1

    maps, c = model[0](inputs), torch.tensor(AXES[0]).float()
    without = maps - torch.einsum("nchw,c,d->ndhw", maps, c, c)
    change = (model(inputs) - model[1:](without))[:, 2].tolist()
    assert ics(model, inputs, target=2).local[:, 0] == pytest.approx(change, abs=1e-6)


def test_padded_sentences_get_what_they_get_alone(tmp_path):
    pytest.importorskip("transformers")
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "bad", "film"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    torch.manual_seed(0)
    sizes = {"hidden_size": 6, "num_attention_heads": 2, "intermediate_size": 8}
    config = BertConfig(vocab_size=8, num_hidden_layers=2, initializer_range=0.5, **sizes)
    model, sentences = BertForSequenceClassification(config), ["a bad bad film", "a film"]
    options = {
        "concepts": cl.Concepts(AXES[:2], layer="bert.encoder.layer.0"),
        "tokenizer": BertTokenizerFast(str(tmp_path / "vocab.txt")),
        "target": 1,
    }
    for baseline in ({}, {"baseline": ["a a a"], "steps": 4}):
        both, alone = (
            cl.integrated_sensitivity(model, each, **options, **baseline).local[-1]
            for each in (sentences, sentences[1:])
        )
        assert both == pytest.approx(alone, abs=1e-5) and np.abs(alone).max() > 1e-3
    basis = cl.basis_decomposition(model, sentences, approximate=True, **options)
    assert basis.tokens[1] == ("[CLS]", "a", "film", "[SEP]")
    assert "[CLS]" in cl.report(basis).html


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift": 1, "baseline_activations": 0}, "only one"),
        ({"shift": [1, 2]}, "each of the 6 concepts"),
        ({"shift": float("nan")}, "NaN"),
        ({"baseline": 0}, "baseline_activations"),
        ({"baseline_activations": np.zeros(5)}, r"shape \(5,\)"),
        ({"directions": AXES[[1, 1]]}, "duplicates"),
    ],
)
def test_bad_options(curved, options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        ics(*curved, **options)
