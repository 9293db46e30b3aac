"""A kind of input, a task and an evaluator each need one class and one entry in a table."""

from dataclasses import dataclass

import numpy as np
import pytest

import conceptlens as cl
from conceptlens.inputs import kinds
from conceptlens.interactions.game import model_game
from conceptlens.interactions.game.evaluators.plain import Plain
from conceptlens.network import tasks


class SetMasker(kinds.Kind):
    def __init__(self, x, network, masking):
        self.players, self.baseline = tuple(sorted(x)), "removal"
        self.inert = np.zeros(len(x), dtype=bool)

    @classmethod
    def takes(cls, x, network, masking):
        return isinstance(x, set)

    @classmethod
    def preview(cls, x, network):
        return ", ".join(sorted(x))

    def __call__(self, coalitions):
        return [set(np.array(self.players)[present]) for present in coalitions]


def test_a_kind_of_input(monkeypatch):
    def model(baskets):
        return np.array([3.0 * ({"gin", "tonic"} <= basket) for basket in baskets])

    monkeypatch.setattr(kinds, "KINDS", (SetMasker, *kinds.KINDS))
    (concept,) = cl.explain(model, {"gin", "milk", "tonic"}).concepts
    assert (concept.name, concept.effect) == ("gin AND tonic", pytest.approx(3))


@dataclass(frozen=True, kw_only=True)
class LogRates(tasks.Values):
    def scores(self, values, name, target):
        return values[:, target].exp()


def test_a_task(monkeypatch):
    monkeypatch.setitem(tasks.TASKS, "log_rates", (LogRates, tasks.output_matrix))
    monkeypatch.setattr("conceptlens.readers.bundle.OUTPUTS", ("log_rates",))
    bundle = cl.ModelBundle(model=lambda x: x.sum(axis=1), name="rates", outputs="log_rates")
    assert cl.explain(bundle, np.ones(2), baseline=0).prediction == pytest.approx(np.e**2)


class Careless(Plain):
    path = "careless"

    def outputs(self, coalitions):
        yield np.arange(len(coalitions)), coalitions.sum(axis=1).astype(float)

    def give_way(self, cause):
        pass


@pytest.mark.parametrize(("power", "path"), [(1, "careless"), (2, "plain")])
def test_an_evaluator_is_used_only_where_it_agrees_with_the_model(monkeypatch, power, path):
    monkeypatch.setattr(model_game, "EVALUATORS", (Careless, *model_game.EVALUATORS))
    found = cl.explain(lambda x: x.sum(axis=1) ** power, np.ones(4), baseline=0)
    assert found.path == path and found.shapley() == pytest.approx([4 ** (power - 1)] * 4)
