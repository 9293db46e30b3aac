from itertools import permutations, product

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.directions.completeness.shapley import ExactDesign, SampledDesign


class Planted(nn.Module):
    """The input is the layer, and ``rule`` is the head."""

    def __init__(self, rule):
        super().__init__()
        self.layer, self.rule = nn.Identity(), rule

    def forward(self, x):
        return self.rule(self.layer(x))


def axes(count, width):
    return cl.Concepts(np.eye(width)[:count], layer="layer")


def patterns(count, repeats):
    return torch.tensor(list(product([0.0, 1.0], repeat=count))).repeat(repeats, 1)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def score(*arguments, **options):
    return cl.completeness(*arguments, **options, random_sets=0, progress=False).score


@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("has_model", [True, False])
def test_parity_needs_every_bit_and_shares_equally(count, has_model):
    x = patterns(count, 1024 >> count)
    model = Planted(lambda x: -4 * (1 - 2 * x).prod(dim=1)) if has_model else None
    y = x.sum(dim=1) % 2
    result = cl.concept_shap(model, x, y, concepts=axes(count, count))
    assert result.score == pytest.approx(1)
    assert result.values == pytest.approx(1 / count, abs=0.06)
    assert result.values.sum() == pytest.approx(result.score)
    assert abs(score(model, x, y, concepts=axes(count - 1, count))) < 0.2


def test_negative_scores_count_and_an_ignored_concept_does_not():
    x = normal(1500, 24) - 5
    model = Planted(lambda x: torch.stack([x[:, 0], x[:, 1]], dim=1).softmax(dim=1))
    result = cl.concept_shap(model, x, concepts=axes(3, 24))
    assert result.values == pytest.approx([0.5, 0.5, 0], abs=0.07)
    # Alone, either concept is right 3 times in 4, and the two disagree half the time.
    assert result.standard_errors[:2] == pytest.approx(np.sqrt(0.5 / result.held_out), rel=0.35)
    whole = cl.completeness(model, x, concepts=axes(3, 24))
    assert whole.score == pytest.approx(result.score, abs=0.01)
    assert whole.random_scores.max() < 0.6


def test_the_decoder_learns_what_no_linear_reconstruction_gives():
    bits = patterns(4, 20)
    odd = bits.sum(dim=1, keepdim=True) % 2
    x = torch.cat([bits, odd], dim=1)
    assert score(Planted(lambda x: 4 * x[:, 4] - 2), x, odd, concepts=axes(4, 5)) > 0.95


def test_directions_over_channels_keep_their_positions():
    x = normal(600, 3, 2, 2)
    model = Planted(lambda x: (x[:, 0, 0, 0] - x[:, 0, 1, 1]).sigmoid())
    assert cl.concept_shap(model, x, concepts=axes(2, 3)).values == pytest.approx([1, 0], abs=0.1)
    flat = cl.Concepts(np.eye(12)[[0, 3]], layer="layer")
    assert score(model, x, concepts=flat) > 0.9


def test_the_fifteen_labels_of_yeh_et_al_give_the_enumerated_values():
    x = patterns(5, 40)
    a, b, c, d, e = x.bool().T
    rules = [~(a & c) | d, b | c & d, d & e | b & c, a ^ b, b | e, ~(a | d | e), (b & c) ^ e]
    rules += [a & e | b, c, (a | b) ^ d, ~(c | e), a | d | e, b ^ c, ~(a & e | d), d ^ e]
    result = cl.concept_shap(None, x, torch.stack(rules, dim=1), concepts=axes(5, 5))
    assert result.chance == pytest.approx(0.6375, abs=0.005)
    assert result.values == pytest.approx([0.0996, 0.2730, 0.2117, 0.2117, 0.2040], abs=0.02)
    assert result.class_values.sum(axis=0) == pytest.approx(result.values)
    assert result.class_values[8].argmax() == 2


def test_each_label_of_a_multi_label_head_credits_its_own_concept():
    x = 2 * patterns(2, 200) - 1
    result = cl.concept_shap(Planted(lambda x: 3 * x), x, x > 0, concepts=axes(2, 2))
    assert result.class_values == pytest.approx(np.eye(2) / 2, abs=0.05)


def test_a_decoder_does_not_depend_on_those_beside_it():
    x, model = normal(300, 4), Planted(lambda x: x[:, :3])
    alone, together = (
        cl.concept_shap(
            model, x, concepts=axes(2, 4), training_steps=30, batch_size=size
        ).class_values
        for size in (64, None)
    )
    assert alone == pytest.approx(together)


def test_sampled_values_lie_within_their_errors_of_the_definition():
    def play(z):
        return np.stack([z[:, :3].all(axis=1), np.sqrt(z @ np.arange(1, 7))], axis=1)

    truth = np.zeros((2, 6))
    for order in permutations(range(6)):
        chain = np.argsort(order) < np.arange(7)[:, None]
        truth[:, order] += np.diff(play(chain), axis=0).T / 720
    exact = ExactDesign(6)
    assert exact.shapley(play(exact.coalitions)) == pytest.approx(truth)
    misses = []
    for seed in range(100):
        design = SampledDesign(6, 128, seed)
        values = play(design.coalitions)
        found = design.shapley(values)
        assert found.sum(axis=1) == pytest.approx(truth.sum(axis=1))
        misses.append((found - truth).sum(axis=0) ** 2 / design.variances(values.sum(axis=1)))
    assert 0.75 < np.sqrt(np.mean(misses)) < 1.25


def test_results_are_saved_plotted_and_reported(tmp_path):
    x, model = normal(200, 10), Planted(lambda x: x[:, :2])
    concepts = cl.Concepts(np.eye(10)[:9], names=["<b>$x$", *"bcdefghi"], layer="layer")
    sampled = cl.concept_shap(model, x, concepts=concepts, training_steps=10)
    assert sampled.method == "sampled"
    assert (sampled.standard_errors > 0).all()
    assert set(np.argsort(-sampled.values)[:2]) == {0, 1}
    for result in (sampled, cl.completeness(model, x, concepts=concepts, training_steps=10)):
        cl.save(result, tmp_path / "result")
        loaded = cl.load(tmp_path / "result")
        assert loaded.to_frame().equals(result.to_frame())
        assert "<b>$x$" not in cl.report(loaded).html
        assert len(cl.plot(loaded).axes[0].patches) == len(result.to_frame())


class Bypassed(Planted):
    def forward(self, x):
        return (self.layer(x) + x)[:, :2]


X = normal(200, 3)
Y = X[:, :2].argmax(dim=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": 1 - Y}, "do not fit the order"),
        ({"labels": 0 * Y}, "same label"),
        ({"labels": Y[:5]}, "one for each of the 200"),
        ({"labels": np.arange(200) % 3}, "2 is not one of the model"),
        ({"model": Bypassed(None)}, "bypass"),
        ({"concepts": np.eye(3)}, "is a ndarray"),
        ({"concepts": axes(2, 7)}, "7 wide"),
        ({"concepts": cl.Concepts(np.eye(3), layer="other")}, "another model"),
        ({"concepts": cl.Concepts([[1, 0, 0], [-2, 0, 0]], layer="layer")}, "duplicates"),
        ({"concepts": cl.Concepts([[1, 0, 0], [0, 1, 0], [1, 1, 0]], layer="layer")}, "collinear"),
    ],
)
def test_a_question_without_an_answer_is_refused(change, message):
    usual = {"model": Planted(lambda x: x[:, :2]), "inputs": X, "labels": Y, "concepts": axes(2, 3)}
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.completeness(**usual | change)
