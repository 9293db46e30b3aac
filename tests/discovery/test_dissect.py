import copy
import io

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import conceptlens as cl
from conceptlens.discovery.counterfactual import measures
from experiments.catalogue.dissect import read_factors, render

SCALES = np.array([1, 50, 1, 0.1, 1])
QUICK = {"training_steps": 2, "progress": False}


class EitherOf(nn.Module):
    """The logit of "feature 0 is high or feature 1 is high"."""

    def __init__(self):
        super().__init__()
        self.weight, self.dropout = nn.Parameter(torch.tensor(4 / SCALES[:2]).float()), nn.Dropout()

    def forward(self, x):
        return (self.dropout(x[:, :2]) * self.weight - 2.8).logsumexp(1)


@pytest.fixture(scope="module")
def rows():
    return torch.tensor(np.random.default_rng(0).normal(size=(1200, 5)) * SCALES).float()


@pytest.fixture(scope="module")
def found(rows):
    table = pd.DataFrame(rows.numpy(), columns=["<b>$x^$", *"bcde"])
    model = cl.ModelBundle(model=EitherOf(), name="either", outputs="logits")
    return cl.dissect(model, table, training_steps=300, progress=False)


def test_each_concept_of_a_or_b_moves_a_different_single_factor(found):
    paths = found.trajectories
    moves = np.abs(paths[:, :, -1] - paths[:, :, 0]).mean(0) / SCALES
    assert sorted(moves.argmax(1)) == [0, 1]
    *_, second, first = np.sort(moves).T
    assert (first > 1).all() and (second < 0.2 * first).all()
    assert (found.influence > 0.9).all() and (found.error < 0.1).all()
    assert (found.distinctness > 0.95).all() and (found.realism > 0.8).all()
    assert (found.error < found.uncorrected_error).all() and found.uncorrected_error.max() < 0.1
    assert found.notes == ()


def test_the_published_generator_leads_into_the_class_and_out_of_it(rows):
    result = cl.dissect(EitherOf(), rows, method="gan", training_steps=800, progress=False)
    np.testing.assert_allclose(result.error, result.uncorrected_error, atol=1e-5)
    unedited = np.abs(result.requested[:, 1:] - result.requested[:, :1]).mean()
    assert (result.error < unedited / 2).all() and (result.reverse_error < unedited / 2).all()
    assert result.changes[:, :2].max(axis=1).min() > 1 > 5 * np.abs(result.changes[:, 2:]).max()


def test_the_record_is_the_inputs_and_the_models_own_output(found, rows):
    np.testing.assert_array_equal(found.trajectories[:, 1, 0], rows[found.rows])
    chances = EitherOf().eval()(torch.tensor(found.trajectories).flatten(0, 2)).sigmoid().detach()
    np.testing.assert_allclose(found.reached.ravel(), chances, atol=1e-5)
    np.testing.assert_allclose(found.requested[:, 0], found.reached[:, 0, 0], atol=1e-5)


def test_two_concepts_of_a_model_with_one_factor_are_called_alike(rows):
    result = cl.dissect(lambda x: 4 * x[:, 0] - 2, rows, training_steps=150, progress=False)
    assert (result.overlap > 0.9).all() and "much alike" in " ".join(result.notes)


def test_a_request_that_the_model_cannot_meet_is_reported(rows):
    result = cl.dissect(lambda x: x[:, 0] / 100, rows[:300], count=1, **QUICK)
    assert result.error[0] > 0.2 and "does not follow" in result.notes[0]
    assert result.summary().startswith("0 of 1")


def test_an_oracle_has_influence_one_and_no_edit_has_none():
    own = np.random.default_rng(0).uniform(0, 0.5, (50, 1))
    requested = own + np.linspace(0.25, 1, 4) * (0.95 - own)
    reached = np.stack([requested, own + 0 * requested, 1 - requested], axis=1)
    np.testing.assert_allclose(measures.influence(requested, reached), [1, 0, -1], atol=1e-6)


def test_the_fresh_measures_tell_good_trajectories_from_bad():
    random = np.random.default_rng(0)
    edits, real, training = (random.normal(size=s) for s in [(200, 2, 3, 4), (400, 4), (900, 4)])
    assert measures.distinctness(edits, 0).mean() == pytest.approx(0.5, abs=0.06)
    apart = edits + np.array([0, 10])[:, None, None]
    assert measures.distinctness(apart, 0).min() == 1
    np.testing.assert_allclose(measures.realism(apart, real, training), [0.95, 0], atol=0.04)
    reached, chances = random.random((200, 2, 3)), random.random(400)
    assert measures.detectability(edits, reached, real, chances, 0) == pytest.approx(0.5, abs=0.08)
    assert measures.detectability(edits + 10, reached, real, chances, 0) == 1
    assert np.isnan(measures.detectability(edits, reached, real, chances.round(), 0))


def test_the_experiment_reads_back_the_factors_that_it_rendered():
    factors = torch.tensor(np.random.default_rng(0).random((50, 4))).float()
    np.testing.assert_allclose(read_factors(render(factors)), factors, atol=0.02)


def test_the_model_and_the_global_generator_are_untouched_and_the_seed_decides(rows):
    model, state = EitherOf(), torch.get_rng_state()
    before = copy.deepcopy(model.weight)
    first, again, other = (cl.dissect(model, rows[:400], seed=s, **QUICK) for s in (0, 0, 1))
    assert model.training and model.weight.requires_grad and model.weight.grad is None
    assert torch.equal(model.weight, before) and torch.equal(state, torch.get_rng_state())
    np.testing.assert_array_equal(first.trajectories, again.trajectories)
    assert not np.array_equal(first.rows, other.rows)


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("form", ["logit", "probability", "logits", "softmax"])
def test_every_form_of_output_gives_the_same_probability(rows, form, target):
    def model(x):
        both = torch.stack([0 * x[:, 0], x[:, 0]], 1).double()
        forms = {"logit": x[:, 0], "probability": x[:, 0].sigmoid(), "softmax": both.softmax(1)}
        return forms.get(form, both)

    with torch.inference_mode():
        result = cl.dissect(model, rows[:200], target=target, count=1, **QUICK)
    truth = ((2 * target - 1) * rows[result.rows, 0]).sigmoid()
    np.testing.assert_allclose(result.reached[:, 0, 0], truth, atol=1e-5)


def test_results_survive_a_file_and_show_names_as_text(found, tmp_path):
    pictures = torch.tensor(np.random.default_rng(0).normal(size=(200, 1, 7, 10))).float()
    drawn = cl.dissect(lambda x: x.mean((1, 2, 3)) * 20, pictures, count=3, batch_size=7, **QUICK)
    assert drawn.pictures.shape == (4, 3, 5, 7, 10, 3)
    for result in (drawn, found):
        loaded = cl.load(cl.save(result, tmp_path / "result"))
        page = cl.report(loaded).html
        assert page == cl.report(result).html and repr(loaded) == repr(result)
        cl.plot(loaded).savefig(io.BytesIO(), dpi=30)
    assert "&lt;b&gt;$x^$" in page and "<b>$" not in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"inputs": x[:60]}, "at least 50 of each"),
        (lambda x: {"model": lambda x: x[:, :3]}, "Give target="),
        (lambda x: {"target": 2}, "index from 0 to 1"),
        (lambda x: {"count": 0}, "at least 1"),
        (lambda x: {"model": lambda x: x[:, 0].round()}, "gradient is zero"),
        (lambda x: {"model": lambda x: x[:, 0].detach()}, "none reaches"),
        (lambda x: {"model": LogisticRegression().fit(x, x[:, 0] > 0)}, "PyTorch"),
        (lambda x: {"inputs": ["a sentence", "another"]}, "not text"),
        (lambda x: {"inputs": x / (torch.arange(len(x)) != 7)[:, None]}, "example 7"),
        (lambda x: {"inputs": torch.zeros(2, 3, 224, 224)}, "smaller images"),
    ],
)
def test_bad_input_names_its_remedy(rows, change, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.dissect(**{"model": EitherOf(), "inputs": rows, **QUICK, **change(rows)})
