"""The paired trial, on models whose scores are known in closed form."""

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from conceptlens.edits.base import CONTROL, EDITED, Edit
from conceptlens.edits.kinds.pairs import GivenPairs
from conceptlens.edits.trial import mean_contrasts, paired_trial
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import Runner
from conceptlens.network.network import Network
from conceptlens.network.tasks import Scorer
from conceptlens.network.tasks.softmax import Softmax

X = torch.tensor([[-3.0], [-1], [-0.5], [1], [2]])


def runner_of(model, inputs, classes):
    network = Network(model, batch_size=2)
    task = Softmax(bundle=network.bundle, width=classes, precision=1e-7)
    examples = Examples(network, inputs, name="the inputs")
    return Runner(examples, Scorer(task, "log_odds", every_class=True), progress=False)


def cube(batch):
    """The log-odds of class 1 are x³."""
    return torch.cat([torch.zeros_like(batch), batch**3], dim=1)


class Shift(Edit):
    def __call__(self, inputs):
        return inputs + 2, inputs + 0.75


def test_a_trial_gives_each_change_with_its_mean_error_and_flips():
    runner = runner_of(cube, X, 2)
    trial = paired_trial(runner, Shift(), X, plain=runner(runner.examples))
    changes = ((X + 2) ** 3 - X**3)[:, 0].double().numpy()
    np.testing.assert_allclose(trial.changes(EDITED, 1), changes)
    effect = trial.effect(EDITED, 1)
    assert effect.mean == pytest.approx(changes.mean())
    assert effect.standard_error == pytest.approx(changes.std(ddof=1) / 5**0.5)
    assert (trial.flips(EDITED, 1), trial.flips(CONTROL, 1)) == (2 / 3, 1 / 3)


def test_given_pairs_keep_their_twins_from_batch_to_batch():
    runner = runner_of(cube, X, 2)
    twins = Examples(runner.network, X.flip(0), name="the twins")
    moments = mean_contrasts(runner, GivenPairs(twins), "Pairs")
    changes = (X.flip(0) ** 3 - X**3).double().numpy()
    assert moments.standard_error[0, 1] == pytest.approx(changes.std(ddof=1) / 5**0.5)


@pytest.mark.parametrize("scale", [1, 1000])
def test_the_log_odds_of_every_class_follow_their_definition(scale):
    logits = scale * np.random.default_rng(0).normal(size=(20, 5))
    logits[0] = 3
    runner = runner_of(lambda batch: batch, logits, 5)
    scores = runner(runner.examples).scores
    for k in range(5):
        expected = logits[:, k] - logsumexp(np.delete(logits, k, axis=1), axis=1)
        np.testing.assert_allclose(scores[:, k], expected, atol=1e-9)
