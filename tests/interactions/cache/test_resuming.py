"""No finished work is lost: failing inputs, ``cache=`` and ``client=``."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.interactions.cache import keys
from conceptlens.storage.codec import encode

ROWS = np.random.default_rng(0).normal(size=(16, 20))
ASKED = {"baseline": 0, "batch_size": 32, "progress": False}
# The two ends and eight kept masks, and two checks of four that a batch equals single calls.
CHECKS = 2 + 8 + 8


def formula(z):
    return 2 + z.sum(axis=1) + 3 * z[:, 0] * z[:, 1]


class Service:
    """Counts the rows that it answers, and raises ``error`` once it has answered ``limit``."""

    def __init__(self, limit=np.inf, error=TimeoutError, function=formula):
        self.limit, self.error, self.function = limit, error, function
        self.rows = self.refusals = 0

    def __call__(self, z):
        if self.rows >= self.limit:
            self.refusals += 1
            raise self.error("no reply")
        self.rows += len(z)
        return self.function(z)


def remote_services():
    """As with a real service, nothing that a ``Service`` holds shows in its key."""
    parts = keys._parts
    return patch.object(keys, "_parts", lambda x: [] if isinstance(x, Service) else parts(x))


@pytest.fixture(autouse=True)
def services_are_remote():
    with remote_services():
        yield


def content(result):
    """Every stored field, but for what a cache adds to the notes."""
    if isinstance(result, cl.Explanations):
        # Whether a batch or a single call met the error first is an accident.
        failed = re.sub(r"shape \(\d+", "", str(result.failed))
        return [result.names, result.opposites, failed, *map(content, result)]
    notes, arrays = tuple(each for each in result.notes if "the cache" not in each), {}
    return encode(replace(result, notes=notes), arrays), [a.tobytes() for a in arrays.values()]


def spoilt(rows, how):
    """The formula, but for the masks of ``rows`` that keep column 0 and drop column 1."""

    def model(z):
        is_spoilt = np.isin(z[:, 0], ROWS[rows, 0]) & (z[:, 1] == 0)
        if how == "error" and is_spoilt.any():
            raise ValueError("<b>odd</b>")
        return np.where(is_spoilt, np.nan, formula(z))

    return model


@pytest.mark.parametrize(
    ("bad", "how", "cause"),
    [
        ([0], "error", "<b>odd</b>"),
        ([15], "nan", "NaN"),
        ([*range(10)], "nan", "NaN"),
        ([*range(2, 13)], "error", "<b>odd</b>"),
    ],
)
def test_failing_inputs_cost_only_themselves(bad, how, cause):
    model = Service(function=spoilt(bad, how))
    many = cl.explain_many(model, ROWS[:, :3], **ASKED)
    assert [(row, name) for row, name, _ in many.failed] == [(k, f"input {k}") for k in bad]
    good = np.delete(ROWS[:, :3], bad, axis=0)
    assert [each.prediction for each in many] == pytest.approx(formula(good))
    for said in (many.summary(), many.notes[0]):
        assert f"“input {bad[0]}”" in said and cause in said
    assert "ran alone" not in repr(many)


def test_failures_are_stored_and_reported_as_text(tmp_path):
    cl.save(cl.explain_many(spoilt([1], "error"), ROWS[:3, :3], **ASKED), tmp_path / "result")
    cl.report(cl.load(tmp_path / "result")).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Inputs with no explanation" in page and "&lt;b&gt;odd" in page and "<b>odd" not in page


def test_a_dead_service_is_not_asked_about_every_input():
    inputs, dead, dying = np.tile(ROWS[:, :3], (25, 1)), Service(0), Service(100)
    with pytest.raises(cl.ConceptLensError, match=r"“input 0”.*TimeoutError"):
        cl.explain_many(dead, inputs, **ASKED)
    many = cl.explain_many(dying, inputs, **ASKED)
    assert dead.refusals < 30 and dying.refusals < 30
    assert len(many) >= 8 and len(many) + len(many.failed) == 400
    assert "not tried" in many.failed[-1][2] and any("cache=" in note for note in many.notes)


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize(("players", "budget"), [(9, None), (10, 500)])
def test_one_input_resumes_part_way(tmp_path, players, budget, error):
    def explain(model, **options):
        return cl.explain(model, ROWS[0, :players], budget=budget, **ASKED, **options)

    whole, first, second, third = Service(), Service(300, error), Service(), Service()
    expected = explain(whole)
    with pytest.raises((cl.ConceptLensError, KeyboardInterrupt), match="same cache to resume"):
        explain(first, cache=tmp_path)
    found = explain(second, cache=tmp_path)
    assert content(found) == content(expected) == content(explain(third, cache=tmp_path))
    assert first.rows + second.rows <= whole.rows + CHECKS and third.rows == 10
    assert "assumed to be unchanged" in found.notes[-1]


@pytest.mark.parametrize(("rows", "players", "budget"), [(8, 4, None), (2, 7, None), (2, 8, 200)])
def test_many_inputs_resume(tmp_path, rows, players, budget):
    def explain(model, **options):
        return cl.explain_many(model, ROWS[:rows, :players], budget=budget, **ASKED, **options)

    expected = explain(whole := Service())
    broken = explain(first := Service(0.7 * whole.rows), cache=tmp_path)
    assert 0 < len(broken) < rows and any("same cache" in note for note in broken.notes)
    assert content(explain(second := Service(), cache=tmp_path)) == content(expected)
    assert first.rows + second.rows <= whole.rows + CHECKS + 5 * len(broken)


@pytest.mark.parametrize("saturates", [False, True])
def test_an_average_over_rows_resumes(tmp_path, saturates):
    def probabilities(z):
        is_certain = saturates & (z[:, 0] == ROWS[0, 0]) & (z[:, 1] == ROWS[9, 1])
        p = np.where(is_certain, 1, 0.5 + 0.4 * np.tanh(formula(z) / 5))
        return np.column_stack([1 - p, p])

    def explain(model, **options):
        asked = ASKED | {"baseline": "average", "reference": ROWS[1:10, :6]}
        return cl.explain(model, ROWS[0, :6], **asked, **options)

    expected = explain(whole := Service(function=probabilities))
    with pytest.raises(cl.ConceptLensError, match="resume"):
        explain(first := Service(0.8 * whole.rows, function=probabilities), cache=tmp_path)
    found = explain(second := Service(function=probabilities), cache=tmp_path)
    assert content(found) == content(expected)
    assert found.score == ("probability" if saturates else "log_odds")
    assert first.rows + second.rows <= whole.rows + CHECKS + 2 * 9


KILLED = """
import sys
import conceptlens as cl
from tests.interactions.cache.test_resuming import ASKED, ROWS, Service, remote_services

def hang(reason):
    print("waiting", flush=True)
    sys.stdin.read()

with remote_services():
    cl.explain_many(Service(700, hang), ROWS[:2, :9], cache=sys.argv[1], **ASKED)
"""


def test_a_killed_process_resumes(tmp_path, request):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": request.config.rootpath}
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], **pipes) as process:
        assert process.stdout.readline() == b"waiting\n"
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    found = cl.explain_many(model := Service(), ROWS[:2, :9], cache=tmp_path, **ASKED)
    assert content(found) == content(cl.explain_many(Service(), ROWS[:2, :9], **ASKED))
    assert model.rows <= 1024 - 700 + 2 * CHECKS


def network():
    with seeded_torch(0):
        model = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    model.seen = []
    model.register_forward_pre_hook(lambda module, given: module.seen.append(len(given[0])))
    return model


def test_no_other_question_gets_the_scores(tmp_path):
    table = pd.DataFrame(ROWS[:, :7], columns=list("abcdefg"))
    asked = {"x": table.iloc[[0]], "reference": table, "target": 0}
    cl.explain(network(), **asked, cache=tmp_path)
    # Changes too slight for any check of the scores to notice.
    reweighted, hooked = network(), network()
    reweighted[0].weight.data[0, 0] += 1e-12
    hooked[1].register_forward_hook(lambda module, given, output: 2 * output)
    for model, changes, is_same in [
        (network(), {}, True),
        (network(), {"max_concepts": 3}, True),
        (reweighted, {}, False),
        (hooked, {}, False),
        (network(), {"x": table.iloc[[0]] + 1e-12}, False),
        (network(), {"reference": table + 1e-12}, False),
        (network(), {"baseline": "zero"}, False),
        (network(), {"players": {name: [name] for name in "bacdefg"}}, False),
        (network(), {"target": 1}, False),
        (network(), {"against": 1}, False),
        (network(), {"score": "logit"}, False),
        (network(), {"score": lambda output: output[:, 0]}, False),
        (network(), {"score": lambda output: output[:, 0] + 1e-12}, False),
        (network(), {}, True),
    ]:
        found = cl.explain(model, **asked | changes, cache=tmp_path)
        assert (sum(model.seen) < 64) == is_same, changes
        assert content(found) == content(cl.explain(model, **asked | changes))
        assert not any("assumed" in note for note in found.notes)


@pytest.mark.parametrize(
    "change",
    [
        lambda z: (z[:, 2] == 0) ^ (z[:, 3] == 0),  # Nothing at either end.
        lambda z: (z[:, 0] == ROWS[3, 0]) + (z[:, 0] == ROWS[0, 0]) * (z[:, 1:] == 0).all(axis=1),
    ],
    ids=["between the ends", "for the last input, and one mask of the first"],
)
def test_a_service_that_has_changed_is_found_out(tmp_path, change):
    def changed(z):
        return formula(z) + change(z)

    for function in (formula, changed, formula):
        found = cl.explain_many(Service(function=function), ROWS[:4, :8], cache=tmp_path, **ASKED)
        expected = cl.explain_many(Service(function=function), ROWS[:4, :8], **ASKED)
        assert content(found) == content(expected)


def test_a_noisy_service_resumes(tmp_path):
    rng = np.random.default_rng(0)
    for most in (600, 60):
        model = Service(function=lambda z: formula(z) + rng.normal(0, 0.01, len(z)))
        found = cl.explain(model, ROWS[0, :9], cache=tmp_path, **ASKED)
        assert model.rows < most and any("is random" in note for note in found.notes)


def test_scores_that_depended_on_their_batch_are_not_kept(tmp_path):
    def centred(z):
        return formula(z) + z[:, 2] - z[:, 2].mean()

    with pytest.raises(cl.ConceptLensError):
        cl.explain(Service(80, function=centred), ROWS[0, :7], cache=tmp_path, **ASKED)
    found = cl.explain(model := Service(function=centred), ROWS[0, :7], cache=tmp_path, **ASKED)
    assert content(found) == content(cl.explain(Service(function=centred), ROWS[0, :7], **ASKED))
    assert model.rows < 128 + 32


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-5000])


def one_bad_batch(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE batches_1 SET content = zeroblob(length(content)) WHERE rowid = 3")


@pytest.mark.parametrize(
    ("damage", "most"),
    [(one_bad_batch, 32), (cut_short, 4096)],
)
def test_what_is_damaged_is_scored_again(tmp_path, damage, most):
    expected = cl.explain(Service(), ROWS[0, :12], cache=tmp_path, **ASKED)
    damage(tmp_path / "games.sqlite")
    found = cl.explain(model := Service(), ROWS[0, :12], cache=tmp_path, **ASKED)
    assert found.interactions.values.tobytes() == expected.interactions.values.tobytes()
    assert 32 <= model.rows <= most + CHECKS


def test_shared_convolutions_resume(tmp_path):
    with seeded_torch(0):
        layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3), nn.AdaptiveAvgPool2d(1)
        model, image = nn.Sequential(*layers, nn.Flatten()), torch.rand(3, 12, 12)
    asked = {"players": cl.Patches(2), "path": "shared", "cache": tmp_path}
    first, second = (cl.explain(model, image, **asked) for _ in range(2))
    assert second.path == "shared" and content(first) == content(second)


def test_a_cluster_gives_the_local_result_and_fills_the_cache(tmp_path):
    distributed = pytest.importorskip("distributed")

    def explain(model, **options):
        return cl.explain_many(model, ROWS[:4, :7], **ASKED, **options)

    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(
            n_workers=1, processes=False, protocol="tcp", **loopback
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        assert content(explain(model := network(), client=client)) == content(explain(network()))
        assert not model.seen
        failing = Service(function=spoilt([2], "error"))
        found = explain(failing, client=cluster.scheduler_address, cache=tmp_path)
        assert content(found) == content(explain(failing)) and len(found) == 3
        # The worker's copy could not score one more game than the one that failed.
        mended = explain(Service(128 + 4 * CHECKS), client=client, cache=tmp_path)
        assert content(mended) == content(explain(Service()))
        with pytest.raises(cl.ConceptLensError, match="TimeoutError"):
            explain(Service(0), client=client)
    with pytest.raises(cl.ConceptLensError, match=r"Give a distributed\.Client"):
        explain(formula, client=4)


MODEL = """
import os

def build():
    def model(rows):
        if (rows.a == 3).any() and (error := os.environ.get("ERROR")):
            raise {"timeout": TimeoutError, "interrupt": KeyboardInterrupt}[error]
        return rows.a * rows.b
    return model
"""


def test_the_command_keeps_its_work_and_says_how_to_resume(command, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n3,7\n2,4.5\n")
    line = "explain model.py:build --table rows.csv --row all --baseline 0 --out out --cache kept"
    monkeypatch.setenv("ERROR", "interrupt")
    run = command(*line.split())
    assert run.status == 130 and "same cache to resume" in run.err
    monkeypatch.setenv("ERROR", "timeout")
    run = command(*line.split())
    assert run.status == 2 and "1 of 3 inputs" in run.err and "--cache kept" in run.err
    assert len(cl.load(tmp_path / "out" / "result.conceptlens")) == 2
    monkeypatch.delenv("ERROR")
    run = command(*line.split())
    assert run.status == 0 and "taken from the cache" in run.out
