"""A kind of input or of edit, a task and an evaluator each need one class and one table entry."""

import importlib
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

import conceptlens as cl
from conceptlens.edits import kinds as edit_kinds
from conceptlens.inputs import kinds
from conceptlens.interactions.game import model_game
from conceptlens.interactions.game.evaluators.plain import Plain
from conceptlens.network import tasks
from conceptlens.storage import kinds as stored_kinds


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


SHOUT = """
from dataclasses import dataclass

from conceptlens.edits.base import Edit


@dataclass(frozen=True, eq=False)
class Shout(Edit):
    ending: str

    def __call__(self, inputs):
        return [text + self.ending for text in inputs], [text + "." for text in inputs]
"""


def test_a_kind_of_edit_is_saved_with_an_audit_and_used_by_check(monkeypatch, tmp_path):
    (tmp_path / "shout.py").write_text(SHOUT)
    monkeypatch.setattr(edit_kinds, "__path__", [*edit_kinds.__path__, str(tmp_path)])
    monkeypatch.setitem(stored_kinds._CLASSES, "audit_shout", "edits.kinds.shout.Shout")
    monkeypatch.setitem(stored_kinds._KINDS, "conceptlens.edits.kinds.shout.Shout", "audit_shout")
    shout = importlib.import_module("conceptlens.edits.kinds.shout").Shout("!")

    def reader(weight):
        return lambda texts: [[0.0, 6.0 * ("win" in t) + weight * ("!" in t) - 3] for t in texts]

    data = ["hello there"] * 10 + ["win there"] * 10, [0] * 10 + [1] * 10
    found = cl.audit(reader(0), *data, progress=False)
    finding = replace(found.findings[-1], edit=shout, other_edits=())
    found = cl.load(cl.save(replace(found, findings=(finding,)), tmp_path / "audit"))
    del sys.modules["conceptlens.edits.kinds.shout"]
    for weight, flips in ((0, 0), (4.5, 1)):
        result = cl.check(reader(weight), *data, audit=found, forbid="win", progress=False)
        assert (result.reliance[0], result.flips[0]) == (pytest.approx(weight / 6), flips)
