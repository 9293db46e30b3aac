"""A cache gives a model its own scores, and never those of an earlier version of it."""

import importlib.util
import sqlite3
import subprocess
import sys
import weakref
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression

import conceptlens as cl
from conceptlens.interactions.cache.keys import key_of
from conceptlens.interactions.study.protocol import Protocol

# ``rule`` acts on one mask in 256, which no probe is likely to draw. EDIT is 0 before and 5 after.
HEAD = """
import functools, numpy as np, torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.linear_model import LinearRegression
def rule(x):
    return x[:, :4].prod(1) * (1 - x[:, 4:]).prod(1)
class Base(torch.nn.Module):
    def forward(self, x):
        return x.sum(1)
score = None
"""
EDITS = {
    "forward": """
class Net(Base):
    def forward(self, x): return x.sum(1) + EDIT * rule(x)
model = Net()""",
    "helper": """
@functools.cache
def size(): return EDIT
class Net(Base):
    def forward(self, x): return x.sum(1) + size() * rule(x)
model = Net()""",
    "closure": """
def build(size): return lambda x: x.sum(1) + size * rule(x)
model = build(EDIT)""",
    "global": """
SETTINGS = {"sizes": [EDIT]}
def model(x): return x.sum(1) + SETTINGS["sizes"][0] * rule(x)""",
    "attribute": """
class Net(Base):
    def forward(self, x): return x.sum(1) + self.sizes[0] * rule(x)
model = Net()
model.sizes = [torch.tensor(EDIT)]""",
    "class attribute": """
class Model:
    size = EDIT
    def __call__(self, x): return x.sum(1) + self.size * rule(x)
model = Model()""",
    "hook": """
model = Base()
model.register_forward_hook(lambda module, given, output: output + EDIT * rule(given[0]))""",
    "score": """
model, size = torch.nn.Identity(), EDIT
def score(output): return output.sum(1) + size * rule(output)""",
    "estimator": """
def features(x): return (np.asarray(x).sum(1) + EDIT * rule(np.asarray(x)))[:, None]
last = LinearRegression().fit([[0], [1]], [0, 1])
model = make_pipeline(FunctionTransformer(features), last)""",
}
ASKED = {"baseline": 0, "progress": False}


def built(name, size):
    namespace = {"__name__": "notebook"}
    exec(HEAD + EDITS[name].replace("EDIT", str(size)), namespace)
    return namespace["model"], namespace["score"]


def stored(folder):
    with closing(sqlite3.connect(folder / "games.sqlite")) as database:
        return database.execute("SELECT SUM(LENGTH(content)) FROM batches_1").fetchone()[0]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_never_given_the_earlier_scores(name, tmp_path):
    sizes = []
    for size in (0, 5, 5):
        model, score = built(name, size)
        found = cl.explain(model, np.ones(8), score=score, cache=tmp_path, **ASKED)
        assert found.interactions.values[0b1111] == pytest.approx(4 + size)
        sizes.append(stored(tmp_path))
    assert sizes[0] < sizes[1] == sizes[2]


@pytest.mark.parametrize("name", ["helper", "global"])
def test_many_inputs_and_studies_know_a_model_in_the_same_way(name, tmp_path, monkeypatch):
    games, play = [], Protocol.play
    monkeypatch.setattr(Protocol, "play", lambda *given: games.append(1) or play(*given))
    for size in (0, 5, 5):
        model, inputs = built(name, size)[0], np.ones((1, 8))
        many = cl.explain_many(model, inputs, cache=tmp_path, **ASKED)
        assert many[0].interactions.values[0b1111] == pytest.approx(4 + size)
        study = cl.study(model, inputs, [1], noise=0, attack=None, cache=tmp_path, **ASKED)
        assert study.to_frame()["mean"].iloc[-1] == pytest.approx(size)
    assert len(games) == 2


def test_what_a_model_changes_in_itself_is_no_edit(tmp_path):
    calls = []

    def model(x):
        calls.append(len(x))
        return x.sum(1)

    for _ in range(3):
        cl.explain(model, np.ones(8), cache=tmp_path, **ASKED)
    assert sum(calls) < 256 + 50


def test_a_module_that_is_imported_late_is_part_of_the_model(tmp_path, monkeypatch):
    def model(x):
        import late_helper

        return late_helper.SIZE * x

    monkeypatch.syspath_prepend(tmp_path)
    keys = set()
    for size in (1, 2, 1):
        (tmp_path / "late_helper.py").write_text(f"SIZE = {size}")
        keys.add(key_of(model))
    assert len(keys) == 2 and "late_helper" not in sys.modules


def test_a_patched_library_is_another_model(monkeypatch):
    model = torch.nn.Sequential(torch.nn.ReLU())
    before = key_of(model)
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda self, x: x)
    assert key_of(model) != before


def test_a_hook_on_all_modules_is_part_of_the_model(tmp_path):
    def hook(module, given, output):
        return output + 5 * given[0][:, :4].prod(1) * (1 - given[0][:, 4:]).prod(1)

    model = built("forward", 0)[0]
    cl.explain(model, np.ones(8), cache=tmp_path, **ASKED)
    with torch.nn.modules.module.register_module_forward_hook(hook):
        found = cl.explain(model, np.ones(8), cache=tmp_path, **ASKED)
    assert found.interactions.values[0b1111] == pytest.approx(9)


def test_a_model_that_cannot_be_read_is_never_given_cached_scores(tmp_path):
    sizes = [0]
    for _ in range(2):
        model = built("forward", 0)[0]
        model.gone = [weakref.proxy(set())]
        found = cl.explain(model, np.ones(8), cache=tmp_path, **ASKED)
        assert found.prediction == 8 and "could not be read" in found.notes[0]
        sizes.append(stored(tmp_path))
    assert sizes[2] == 2 * sizes[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiled_forms_show_their_code():
    def scripted(slope):
        return torch.jit.trace(torch.nn.LeakyReLU(slope), torch.ones(2))

    def exported(slope):
        return torch.export.export(torch.nn.LeakyReLU(slope), (torch.ones(2),)).module()

    for form in (scripted, exported):
        model = form(0.1)
        assert key_of(model) == key_of(model) != key_of(form(0.2))


def test_preprocessing_and_tokenizers_count():
    tokenizers = pytest.importorskip("tokenizers")

    def bundle(lowers, scale):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "A": 1}, "a"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowers)
        return cl.ModelBundle(model=abs, name="", tokenizer=tokenizer, preprocess=lambda x: scale)

    settings = [(True, 1), (True, 1), (False, 1), (True, 2)]
    first, same, *others = (key_of(bundle(*each)) for each in settings)
    assert first == same and first not in others


def keys_of_all():
    table = pd.DataFrame({"a": [1.0, 2.0], "b": [3, 5]})
    models = [built(name, 0) for name in EDITS]
    models += [LinearRegression().fit(table, [0, 1]), {"x", "y", "z"}, table]
    if importlib.util.find_spec("transformers"):
        from transformers import GenerationConfig, GPT2Config

        models.append(GenerationConfig.from_model_config(GPT2Config()))
    return [*map(key_of, models)]


def test_keys_are_the_same_in_another_process(request):
    program = (
        "from tests.interactions.cache.test_identity import keys_of_all; print(*keys_of_all())"
    )
    said = subprocess.check_output([sys.executable, "-c", program], cwd=request.config.rootpath)
    assert said.decode().split() == keys_of_all()


def test_the_tables_of_an_older_cache_are_left_as_they_are(tmp_path):
    with closing(sqlite3.connect(tmp_path / "games.sqlite")) as database, database:
        database.execute("CREATE TABLE games_1 (key TEXT PRIMARY KEY, scores BLOB NOT NULL)")
        database.execute("INSERT INTO games_1 VALUES ('key', x'01')")
    found = cl.explain(built("forward", 0)[0], np.ones(8), cache=tmp_path, **ASKED)
    assert found.prediction == 8 and not found.notes
    with closing(sqlite3.connect(tmp_path / "games.sqlite")) as database:
        assert database.execute("SELECT * FROM games_1").fetchall() == [("key", b"\x01")]
